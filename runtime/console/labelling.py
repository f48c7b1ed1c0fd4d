"""What a person is asked to label: frames of the vehicle's buffer, or the images of a `refine` round."""

from pathlib import Path
from typing import Protocol

import msgspec

from ...core.errors import RoadsceneError
from ...data.guesses import read_guesses
from ...data.images import from_png, read_image, to_jpeg
from ...data.tables import read_table, write_table
from ...models.schema import Schema, canonical
from ..buffer.exchange import queue
from ..state import State

ORIGIN = "console"
BUDGET = 100
_PICTURE_WIDTH = 896


class Question(msgspec.Struct):
    id: int
    probs: dict[str, dict[str, float]]  # the model's guess
    labels: dict[str, str]  # that it has already


class Labelling(Protocol):
    def questions(self) -> list[Question]: ...

    def picture(self, number: int) -> bytes: ...

    def answer(self, number: int, labels: dict[str, str]) -> None:
        """An attribute that is left out is one that the person cannot tell. It is on disk when this returns."""
        ...

    def undo(self, number: int) -> None: ...


class BufferLabelling:
    def __init__(self, state: State) -> None:
        self.state = state
        self._answered: dict[int, int | None] = {}  # each frame's label, if it got one

    def questions(self) -> list[Question]:
        buffer, schema = self.state.buffer(), self.state.versions().factory.schema
        known = buffer.labelled()
        seen = {*self._answered, *(number for number, frame in known.items() if ORIGIN in frame.origins)}
        return [
            Question(frame, schema.named(probs.tolist()), known[frame].labels if frame in known else {})
            for frame, probs in queue(self.state, buffer, BUDGET, seen).items()
        ]

    def picture(self, number: int) -> bytes:
        png = self.state.buffer().picture(number)
        if not png or (frame := from_png(png)) is None:
            raise RoadsceneError(f"frame {number} has left the buffer")
        return to_jpeg(frame, _PICTURE_WIDTH)

    def answer(self, number: int, labels: dict[str, str]) -> None:
        buffer, labels = self.state.buffer(), self.state.versions().factory.schema.checked(labels)
        with buffer.db.writing():
            if labels and not buffer.picture(number):
                raise RoadsceneError(f"frame {number} has left the buffer; skip it")
            self._answered[number] = buffer.label([number], labels, ORIGIN).id if labels else None

    def undo(self, number: int) -> None:
        if (label := self._answered.pop(number, None)) is not None:
            self.state.buffer().withdraw(label)


class RoundLabelling:
    """The table is read again for each answer, so that edits made elsewhere are kept."""

    def __init__(self, table: Path) -> None:
        self.table, self.guesses = table, read_guesses(table)
        self.paths = list(self.guesses)
        self.schema = Schema.of(self.guesses[self.paths[0]])
        self._skipped: set[int] = set()

    def questions(self) -> list[Question]:
        empty = {
            row["path"] for row in self._rows() if not any(canonical(row.get(a, "")) for a in self.schema.attributes)
        }
        return [
            Question(number, self.guesses[path], {})
            for number, path in enumerate(self.paths)
            if path in empty and number not in self._skipped
        ]

    def picture(self, number: int) -> bytes:
        return to_jpeg(read_image(self.table.parent / self._path(number)), _PICTURE_WIDTH)

    def answer(self, number: int, labels: dict[str, str]) -> None:
        cells = dict.fromkeys(self.schema.attributes, "") | self.schema.checked(labels)
        rows = [row | cells if row["path"] == self._path(number) else row for row in self._rows()]
        header = list(dict.fromkeys(name for row in rows for name in row))
        write_table(self.table, header, [[row.get(name, "") for name in header] for row in rows])
        self._skipped.add(number)

    def undo(self, number: int) -> None:
        self.answer(number, {})
        self._skipped.remove(number)

    def _rows(self) -> list[dict[str, str]]:
        return [cells for _, cells in read_table(self.table)]

    def _path(self, number: int) -> str:
        if not 0 <= number < len(self.paths):
            raise RoadsceneError(f"{self.table} has no image {number}")
        return self.paths[number]
