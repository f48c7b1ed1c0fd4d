"""The buffer's labels.

A label is what one origin said about some frames. A batch is the labels of one import, one span or one sitting at the
console. An answer is what holds for one attribute of one frame, once later labels have overruled earlier ones.
"""

import json
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...core.errors import RoadsceneError
from ...models.schema import Schema
from ...train.adaptation.doubts import Statement
from ..messages import Labelled
from . import tables
from .database import Database
from .origins import TEACHER, rank_of

Classes = Mapping[str, str | None]  # class by attribute; None is "cannot tell"


@dataclass
class Batch:
    source: str
    id: int | None = None  # that of its first label, once there is one


class Answer(NamedTuple):
    name: str | None  # of the class
    label: int
    rank: int
    origin: str
    time: float
    key: str  # tells this label from any in another buffer


class LabelledFrame(NamedTuple):
    id: int
    group: str
    labels: dict[str, str]
    newest_label: int
    batches: frozenset[int]


class LabelRecord(NamedTuple):
    id: int
    origin: str
    time: float
    labels: dict[str, str | None]
    frames: int
    batch: int


class Mark(NamedTuple):
    """One label on one frame."""

    frame: int
    digest: str
    label: int
    classes: dict[str, str | None]
    origin: str
    rank: int
    batch: int
    source: str
    time: float


class BatchRecord(NamedTuple):
    id: int
    source: str
    time: float
    labels: int
    frames: int


_KEY = "labels.id || '@' || added"


class LabelStore:
    """The methods that change something run inside `Database.write`."""

    def __init__(self, db: Database, newest_in_ledgers: Callable[[], int]) -> None:
        """The ledgers refer to labels by number. No number may come twice, even after the file was lost."""
        self.db, self._newest_in_ledgers = db, newest_in_ledgers

    def newest(self) -> int:
        return max(self._newest_in_file(), self._newest_in_ledgers())

    def add(
        self, frames: Collection[int], classes: Classes, origin: str, batch: Batch, given_at: float | None = None
    ) -> Labelled:
        """`given_at` is for a label that was first given to another buffer."""
        now = time.time()
        if self.db.query("SELECT 1 FROM labels WHERE batch = ? AND source = ? LIMIT 1", batch.id, batch.source):
            number = self._newest_in_file() + 1  # the batch's first label has already gone past the ledgers' numbers
        else:
            number = batch.id = self.newest() + 1
        values = (number, origin, given_at or now, json.dumps(classes), rank_of(origin), batch.id, batch.source, now)
        self.db.execute("INSERT INTO labels VALUES (?, ?, ?, ?, ?, ?, ?, ?)", *values)
        for frame in frames:
            self.db.execute("INSERT INTO marks VALUES (?, ?)", frame, number)
        self.db.execute(tables.SETTLE_LABEL, number)
        holding = "SELECT count(*) FROM (SELECT 1 FROM answers WHERE label = ? GROUP BY frame HAVING count(*) = ?)"
        return Labelled(number, len(frames), outranked=len(frames) - self.db.value(holding, number, len(classes)))

    def withdraw(
        self, labels: Iterable[int] = (), batches: Iterable[int] = (), origins: Iterable[str] = ()
    ) -> Labelled:
        """All of them, or none if one does not exist. What they overruled holds again."""
        chosen: set[int] = set()
        for column, kind, values in (
            ("id", "label", labels),
            ("batch", "batch", batches),
            ("origin", "origin", origins),
        ):
            for value in values:
                found = self.db.query(f"SELECT id FROM labels WHERE {column} = ?", value)
                if not found:
                    listing = "labels" if kind == "label" else "batches"
                    raise RoadsceneError(f"there is no {kind} {value!r}; `roadscene buffer {listing}` lists them")
                chosen.update(number for (number,) in found)
        if not chosen:
            raise RoadsceneError("give a label, a batch or an origin to withdraw")

        frames: set[int] = set()
        for label in chosen:
            self.db.execute(f"INSERT OR IGNORE INTO withdrawn SELECT {_KEY} FROM labels WHERE id = ?", label)
            frames.update(
                frame for (frame,) in self.db.query("DELETE FROM marks WHERE label = ? RETURNING frame", label)
            )
        self._settle_again(frames)
        return Labelled(min(chosen), len(frames))

    def withdraw_from(self, frame: int, label: int) -> None:
        """The label stays on its other frames."""
        self.db.execute(f"INSERT OR IGNORE INTO withdrawn SELECT {_KEY} FROM labels WHERE id = ?", label)
        self.db.execute("DELETE FROM marks WHERE frame = ? AND label = ?", frame, label)
        self._settle_again([frame])

    def given_at(self, origin: str, given_at: float) -> list[int]:
        """The labels that this origin gave in that very instant."""
        return [
            label for (label,) in self.db.query("SELECT id FROM labels WHERE origin = ? AND time = ?", origin, given_at)
        ]

    def note_withdrawn(self, key: str) -> None:
        self.db.execute("INSERT OR IGNORE INTO withdrawn VALUES (?)", key)

    def marks(self, frame: int | None = None) -> list[Mark]:
        """Of one frame, or of all. Of those on one frame, a later one overrules an earlier."""
        select = f"""SELECT frame, digest, label, classes, origin, rank, batch, source, labels.time
            FROM marks JOIN labels ON labels.id = label JOIN frames ON frames.id = frame
            {"" if frame is None else "WHERE frame = ?"} ORDER BY rank, label"""
        rows = self.db.query(select, *([] if frame is None else [frame]))
        return [
            Mark(number, digest, label, json.loads(classes), *rest) for number, digest, label, classes, *rest in rows
        ]

    def was_withdrawn(self, key: str) -> bool:
        return bool(self.db.query("SELECT 1 FROM withdrawn WHERE key = ?", key))

    def answers(self, frame: int) -> dict[str, Answer]:
        """By attribute."""
        select = f"""SELECT attribute, class, label, answers.rank, answers.origin, answers.time, {_KEY}
            FROM answers JOIN labels ON labels.id = label WHERE frame = ?"""
        return {attribute: Answer(*rest) for attribute, *rest in self.db.query(select, frame)}

    def labelled_frames(
        self, without: Sequence[tuple[int, int]] = (), without_batches: Collection[int] = ()
    ) -> dict[int, LabelledFrame]:
        """Those that have a class, by ID, as if some labels had never been given.

        `without` lists spans of labels, as (after, through].
        """
        holding: dict[tuple[int, str], tuple[int, Statement]] = {}
        for label, statement in self.statements(without, without_batches):
            holding[statement.frame, statement.attribute] = label, statement
        frames: dict[int, LabelledFrame] = {}
        for label, (frame, group, attribute, name, batch, *_) in holding.values():
            if name:
                _, _, labels, newest, batches = frames.get(frame, (frame, group, {}, 0, frozenset()))
                frames[frame] = LabelledFrame(
                    frame, group, labels | {attribute: name}, max(newest, label), batches | {batch}
                )
        return frames

    def statements(
        self, without: Sequence[tuple[int, int]] = (), without_batches: Collection[int] = ()
    ) -> list[tuple[int, Statement]]:
        """All that has been said, each with its label. Of those on one thing, the last holds. "Cannot tell" is ""."""
        select = """SELECT label, frame, grp, said.key, coalesce(said.value, ''), batch, origin, source
            FROM marks JOIN labels ON labels.id = label JOIN frames ON frames.id = frame, json_each(classes) AS said
            ORDER BY frame, rank, label"""
        said = ((label, Statement(*rest)) for label, *rest in self.db.query(select))
        return [
            (label, statement)
            for label, statement in said
            if statement.batch not in without_batches
            and not any(after < label <= through for after, through in without)
        ]

    def answered_in_full(self, schema: Schema, by_anyone: bool = False) -> set[int]:
        """The frames with an answer for each attribute: one of this schema's classes, or "cannot tell".

        The teacher's answers count only `by_anyone`, since a person can still do better.
        """
        usable = [f"{attribute}=" for attribute in schema.attributes] + _attribute_class_pairs(schema)
        select = """SELECT frame FROM answers
            WHERE attribute || '=' || coalesce(class, '') IN (SELECT value FROM json_each(?)) AND (? OR rank > ?)
            GROUP BY frame HAVING count(*) = ?"""
        found = self.db.query(select, json.dumps(usable), by_anyone, TEACHER, len(schema.attributes))
        return {frame for (frame,) in found}

    def count_labelled(self) -> int:
        return self.db.value("SELECT count(DISTINCT frame) FROM answers WHERE class IS NOT NULL")

    def count_learnable_since(
        self, label: int, schema: Schema, without_batches: Collection[int] = (), with_batches: Collection[int] = ()
    ) -> int:
        """Frames whose newer labels a model of this schema could learn from. `with_batches` count at any age."""
        select = """WITH counted AS (
                SELECT id FROM labels WHERE id > ? AND batch NOT IN (SELECT value FROM json_each(?))
                UNION SELECT id FROM labels WHERE batch IN (SELECT value FROM json_each(?))
            )
            SELECT count(DISTINCT frame) FROM answers
            WHERE label IN counted AND attribute || '=' || class IN (SELECT value FROM json_each(?))"""
        lists = (list(without_batches), list(with_batches), _attribute_class_pairs(schema))
        return self.db.value(select, label, *map(json.dumps, lists))

    def existing_batches(self, batches: Collection[int]) -> set[int]:
        select = "SELECT DISTINCT batch FROM labels WHERE batch IN (SELECT value FROM json_each(?))"
        return {batch for (batch,) in self.db.query(select, json.dumps(list(batches)))}

    def records(self) -> list[LabelRecord]:
        select = "SELECT id, origin, time, classes, count(*), batch FROM labels JOIN marks ON label = id GROUP BY id"
        return [
            LabelRecord(number, origin, given_at, json.loads(classes), frames, batch)
            for number, origin, given_at, classes, frames, batch in self.db.query(select)
        ]

    def batches(self) -> list[BatchRecord]:
        select = """SELECT batch, source, min(added), count(DISTINCT id), count(DISTINCT frame)
            FROM labels JOIN marks ON label = id GROUP BY batch"""
        return [BatchRecord(*row) for row in self.db.query(select)]

    def _settle_again(self, frames: Iterable[int]) -> None:
        for frame in frames:
            self.db.execute("DELETE FROM answers WHERE frame = ?", frame)
            self.db.execute(tables.SETTLE_FRAME, frame)

    def _newest_in_file(self) -> int:
        return self.db.value("SELECT seq FROM sqlite_sequence WHERE name = 'labels'") or 0


def _attribute_class_pairs(schema: Schema) -> list[str]:
    return [f"{attribute}={name}" for attribute, classes in schema.attributes.items() for name in classes]
