"""The table of a `refine` round or of `teach`, as the console labels it.

The table is read again for every request, so that edits made in a spreadsheet count. A journal beside it has each of
the console's answers with the cells that it replaced, which is what undoing one needs.
"""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from ...core.errors import RoadsceneError
from ...core.locks import locked
from ...core.storage import fingerprint, read_record, write_record
from ...data.examples import NO_LABEL_CELLS, NOT_ATTRIBUTES
from ...data.guesses import read_guesses
from ...data.images import read_image, to_jpeg
from ...data.tables import edit_table, read_table
from ...models.schema import CANNOT_TELL, Schema, canonical
from ..buffer.origins import CONSOLE
from .store import Answer, Attribute, Classes, Label, Picture, refuse_if_answered_meanwhile

FORMAT = 1
IN_THE_TABLE, AT_THE_CONSOLE = 0, 1  # the two labels that a row can have

Row = dict[str, str]


class _Change(msgspec.Struct):
    given_at: float
    path: str
    attribute: str
    before: str
    after: str

    @property
    def cell(self) -> tuple[str, str]:
        return self.path, self.attribute


class _Journal(msgspec.Struct):
    format: int = FORMAT
    changes: list[_Change] = []  # oldest first
    undone: list[float] = []

    def latest(self) -> dict[tuple[str, str], _Change]:
        return {change.cell: change for change in self.changes}

    def take_out(self, change: _Change) -> bool:
        """Returns whether it was its cell's last change. If not, undoing the next goes back to before both."""
        position = self.changes.index(change)
        del self.changes[position]
        later = [other for other in self.changes[position:] if other.cell == change.cell]
        if later and later[0].before == change.after:
            later[0].before = change.before
        return not later


class RoundStore:
    def __init__(self, table: Path) -> None:
        self.table, self.guesses = table, read_guesses(table)
        self.name = fingerprint(table.resolve(), self.guesses)[:12]
        self._schema = Schema.of(next(iter(self.guesses.values())))
        self._journal_file = table.with_suffix(".answers.json")
        self._rows()  # so that a broken table is refused at the start

    def attributes(self) -> list[Attribute]:
        """A column that has been added has the classes in its cells, and takes others."""
        rows = self._rows()
        attributes = [Attribute(*entry) for entry in self._schema.attributes.items()]
        for name in self._attribute_names(rows)[len(attributes) :]:
            classes = {_classes_in(row, [name]).get(name) for row in rows}
            attributes.append(Attribute(name, sorted(filter(None, classes)), takes_new_classes=True))
        return attributes

    def questions(self) -> list[Picture]:
        rows = self._rows()
        count, pictures = len(self._attribute_names(rows)), self._pictures(rows, self._journal())
        return [one for one in pictures.values() if sum(len(label.classes) for label in one.labels) < count]

    def picture(self, key: str) -> Picture:
        return self._pictures([self._row(self._rows(), key)], self._journal())[key]

    def labelled(self) -> list[Picture]:
        return [picture for picture in self._pictures(self._rows(), self._journal()).values() if picture.labels]

    def jpeg(self, key: str, width: int) -> bytes:
        path = self._row(self._rows(), key)["path"].replace("\\", "/")
        return to_jpeg(read_image(self.table.resolve().parent / path), width)

    def answer(self, answer: Answer) -> None:
        with self._editing() as (rows, journal):
            if answer.given_at in journal.undone or any(one.given_at == answer.given_at for one in journal.changes):
                return
            before = self._pictures(rows, journal)
            for picture in answer.pictures:
                row = self._row(rows, picture.key)
                refuse_if_answered_meanwhile(picture, before[picture.key].labels)
                for attribute, name in self._checked(picture.classes, rows).items():
                    cell = name or CANNOT_TELL
                    journal.changes.append(
                        _Change(answer.given_at, row["path"], attribute, row.get(attribute, ""), cell)
                    )
                    row[attribute] = cell

    def undo(self, given_at: float) -> None:
        """A cell that has been changed since stays as it is."""
        with self._editing() as (rows, journal):
            journal.undone.append(given_at)
            for change in [change for change in journal.changes if change.given_at == given_at]:
                if not journal.take_out(change):
                    continue
                for row in rows:
                    if row["path"] == change.path and row.get(change.attribute) == change.after:
                        row[change.attribute] = change.before

    def withdraw(self, labels: Iterable[tuple[str, int]]) -> None:
        with self._editing() as (rows, journal):
            pictures = self._pictures(rows, journal).values()
            classes = {(one.key, label.id): label.classes for one in pictures for label in one.labels}
            for key, label in labels:
                self._row(rows, key).update(dict.fromkeys(classes.get((key, label), ()), ""))

    @contextmanager
    def _editing(self) -> Iterator[tuple[list[Row], _Journal]]:
        """The table is written first: an answer that a power cut keeps out of the journal is still a label."""
        with locked(self.table.with_suffix(".lock")):
            before, journal = dict(read_table(self.table)), self._journal()
            after = {line: dict(row) for line, row in before.items()}
            yield list(after.values()), journal
            changes = {line: dict(row.items() - before[line].items()) for line, row in after.items()}
            if any(changes.values()):
                edit_table(self.table, changes)
            write_record(self._journal_file, journal)

    def _pictures(self, rows: list[Row], journal: _Journal) -> dict[str, Picture]:
        """By key."""
        latest, attributes, pictures = journal.latest(), self._attribute_names(rows), {}
        for row in rows:
            typed = Label(IN_THE_TABLE, {}, "the table", "person")
            answered = Label(AT_THE_CONSOLE, {}, CONSOLE, "person")
            for attribute, name in _classes_in(row, attributes).items():
                change = latest.get((row["path"], attribute))
                if change and change.after == row[attribute]:
                    answered.classes[attribute], answered.time = name, max(answered.time or 0, change.given_at)
                else:
                    typed.classes[attribute] = name
            labels = [label for label in (typed, answered) if label.classes]
            pictures.setdefault(_key(row), Picture(_key(row), labels, self.guesses.get(row["path"], {})))
        return pictures

    def _checked(self, classes: Classes, rows: list[Row]) -> Classes:
        added = self._attribute_names(rows)[len(self._schema.attributes) :]
        return self._schema.extended({name: filter(None, [classes.get(name)]) for name in added}).checked(classes)

    def _attribute_names(self, rows: list[Row]) -> list[str]:
        columns = [name for row in rows[:1] for name in row if name not in NOT_ATTRIBUTES]
        return list(dict.fromkeys([*self._schema.attributes, *columns]))

    def _rows(self) -> list[Row]:
        return [cells for _, cells in read_table(self.table)]

    def _row(self, rows: list[Row], key: str) -> Row:
        for row in rows:
            if _key(row) == key:
                return row
        raise RoadsceneError(f"This picture is no longer in {self.table.name}.")

    def _journal(self) -> _Journal:
        return read_record(self._journal_file, _Journal, FORMAT) if self._journal_file.exists() else _Journal()


def _key(row: Row) -> str:
    return hashlib.sha256(row["path"].encode()).hexdigest()[:16]


def _classes_in(row: Row, attributes: list[str]) -> Classes:
    cells = {name: row[name] for name in attributes if row.get(name, "") not in NO_LABEL_CELLS}
    return {name: None if cell == CANNOT_TELL else canonical(cell) for name, cell in cells.items()}
