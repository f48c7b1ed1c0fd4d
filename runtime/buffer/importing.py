"""Labelled images into the buffer, as one batch."""

import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import NamedTuple

import msgspec

from ...core.errors import RoadsceneError, refuse_if_any
from ...core.progress import track
from ...core.storage import fingerprint
from ...data.examples import Example, read_for, take_split
from ...data.images import read_image, to_png
from ...engines.backend import Backend
from ...engines.choice import open_backend
from ...models.manifest import ModelFolder
from ...models.prepare import prepare
from .buffer import Buffer
from .checksums import digest_of
from .exporting import ExportedAnswer, ExportedFrame, read_exported
from .features import computed_features
from .frames import NewFrame
from .labels import Answer, Batch
from .origins import IMPORT_PREFIX, PERSON, TEACHER_ORIGIN
from .shapes import with_aspect

_TOGETHER = 64  # short transactions, so that the daemon's labels never wait long

_Speaker = tuple[str, float | None]  # an origin, and when it spoke; None is now


class Imported(msgspec.Struct):
    batch: int | None = None
    labelled: int = 0  # frames that gained a label
    unchanged: int = 0  # frames that had these labels already
    still_withdrawn: int = 0  # frames whose exported label has been withdrawn since


class _Entry(NamedTuple):
    """One image of the table."""

    example: Example
    exported: ExportedFrame | None
    edits: dict[str, str | None]  # what the person who filled in the table says; None is "cannot tell"
    carried: dict[str, ExportedAnswer]  # cells that are as the export wrote them


def import_data(
    buffer: Buffer, model: ModelFolder, data: Path, split: str | None = None, backend: str = "auto"
) -> Imported:
    """All of it, or none. Features wait for the next update, unless the buffer keeps no pictures."""
    exported_in = cache(read_exported)
    entries = [_entry(e, exported_in(e.path.parent).get(e.path.name)) for e in _importable(model, data, split)]
    entries = [entry for entry in entries if entry.edits or entry.carried]
    if not entries:
        attributes = ", ".join(model.schema.attributes)
        raise RoadsceneError(f"{data} has no image outside its test split with a label for any of: {attributes}")
    opened = None if buffer.settings.pictures else open_backend(backend, model)[0]
    return _Import(buffer, model, entries, f"{IMPORT_PREFIX}{data.name}", opened).run()


def _importable(model: ModelFolder, data: Path, split: str | None) -> list[Example]:
    examples = read_for(model.schema, data)
    if split is None:
        return [example for example in examples if example.split != "test"]
    examples = take_split(examples, split, data)
    if any(example.split == "test" for example in examples):
        raise RoadsceneError("a test split is never imported, since the model would train on it")
    return examples


def _entry(example: Example, exported: ExportedFrame | None) -> _Entry:
    """An empty cell says nothing, unless the export had filled it: then the person has taken that class back."""
    edits: dict[str, str | None] = {**example.labels, **dict.fromkeys(example.cannot_tell)}
    carried = {}
    for attribute, answer in exported.answers.items() if exported else ():
        if attribute not in edits and attribute not in example.empty:  # its column has been removed
            continue
        cell = edits.pop(attribute, None)
        if cell == answer.name:
            carried[attribute] = answer
        else:
            edits[attribute] = cell
    return _Entry(example, exported, edits, carried)


class _Import:
    def __init__(
        self, buffer: Buffer, model: ModelFolder, entries: list[_Entry], source: str, backend: Backend | None
    ) -> None:
        self.buffer, self.model, self.entries, self.backend = buffer, model, entries, backend
        self.batch = Batch(source)
        self._features: dict[bytes, bytes] = {}  # by PNG, of the part that is being written

    def run(self) -> Imported:
        self._refuse_bad_entries_and_overflow()
        outcomes: list[str] = []
        try:
            for part in self._with_frames("importing"):
                if self.backend:
                    pngs = [frame.png for _, frame in part if isinstance(frame, NewFrame)]
                    self._features = {
                        png: computed_features(png, self.backend, self.model.architecture) for png in pngs
                    }
                outcomes += self.buffer.db.write(lambda part=part: self._write(part))
        except BaseException:
            self._take_back()
            raise
        counts = (outcomes.count(outcome) for outcome in ("labelled", "unchanged", "withdrawn"))
        return Imported(self.batch.id, *counts)

    def _with_frames(self, description: str) -> Iterator[list[tuple[_Entry, NewFrame | RoadsceneError]]]:
        """A few at a time, since all the pictures might not fit in memory."""
        starts = range(0, len(self.entries), _TOGETHER)
        with ThreadPoolExecutor() as pool:
            for start in track(starts, len(starts), description):
                part = self.entries[start : start + _TOGETHER]
                yield list(zip(part, pool.map(self._frame_or_problem, part)))

    def _frame_or_problem(self, entry: _Entry) -> NewFrame | RoadsceneError:
        example, exported, architecture = entry.example, entry.exported, self.model.architecture
        try:
            self.model.schema.checked(entry.edits)
            image = read_image(example.path)
        except RoadsceneError as error:
            return RoadsceneError(f"{example.where}: {error}")
        # An exported picture keeps its bytes, since they are what its frame is found by.
        png = example.path.read_bytes() if exported else b""
        if not exported or digest_of(png) != exported.digest:
            png = with_aspect(to_png(prepare(image, architecture.size)), image.shape[1] / image.shape[0])
        group = example.named_group or fingerprint(example.path)[:12]
        frame = NewFrame(group, png, architecture.feature_bytes)
        return frame._replace(camera=exported.camera, time=exported.time) if exported else frame

    def _refuse_bad_entries_and_overflow(self) -> None:
        """Before anything is written. It stops at the first image that does not fit."""
        problems: list[str] = []
        sizes: dict[object, int] = {}  # of the frames that would be newly labelled
        room, seen = self._room(), 0
        for part in self._with_frames("checking"):
            for entry, frame in part:
                if isinstance(frame, RoadsceneError):
                    problems.append(str(frame))
                elif self._would_become_labelled(entry, frame):
                    sizes[digest_of(frame.png), frame.time, frame.camera] = self.buffer.frames.bytes_for(frame)
            seen += len(part)
            needed = sum(sizes.values())
            if needed > max(room, 0):
                raise self._does_not_fit(needed * len(self.entries) / seen, room)
        refuse_if_any(problems)

    def _room(self) -> int:
        """An import may push out unlabelled frames, but never labelled ones."""
        quota = self.buffer.quota
        return min(quota.labelled_limit(), quota.capacity()) - quota.labelled_bytes()

    def _does_not_fit(self, needed: float, room: int) -> RoadsceneError:
        return RoadsceneError(
            f"nothing was imported: these {len(self.entries)} images need about {needed / 1e6:.1f} MB, and the "
            f"buffer has {max(room, 0) / 1e6:.1f} MB left for labelled frames; import fewer, free some disk, or run "
            "with a larger buffer.quota_mb"
        )

    def _write(self, part: list[tuple[_Entry, NewFrame | RoadsceneError]]) -> list[str]:
        self.buffer.quota.adopt()
        room = self._room()
        outcomes = []
        for entry, frame in part:
            if isinstance(frame, RoadsceneError):  # the file has changed since it was checked
                raise frame
            outcomes.append(self._label(entry, frame))
        if self._room() < min(room, 0):  # other labels have taken the room meanwhile
            raise self._does_not_fit(room - self._room(), room)
        self.buffer.quota.make_room(time.monotonic_ns(), may_drop_labelled=False)
        return outcomes

    def _label(self, entry: _Entry, frame: NewFrame) -> str:
        number = self.buffer.frames.find(frame)
        present = self.buffer.labels.answers(number) if number else {}
        new_labels = self._new_labels(entry, present)
        if not new_labels:
            return "unchanged" if entry.carried.keys() <= present.keys() else "withdrawn"
        number = number or self.buffer.frames.add(frame)
        if self.backend:
            self.buffer.frames.set_features(number, self.backend.features_key, self._features[frame.png])
        for (origin, given_at), classes in new_labels.items():
            self.buffer.labels.add([number], classes, origin, self.batch, given_at)
        return "labelled"

    def _new_labels(self, entry: _Entry, present: dict[str, Answer]) -> dict[_Speaker, dict[str, str | None]]:
        """An unchanged cell only fills a gap, in its first origin's name. An edited one is a new label by a person."""
        new_labels: dict[_Speaker, dict[str, str | None]] = defaultdict(dict)
        for attribute, carried in entry.carried.items():
            if attribute not in present and not self.buffer.labels.was_withdrawn(carried.key):
                new_labels[carried.origin, carried.time][attribute] = carried.name
        for attribute, name in entry.edits.items():
            answer = present.get(attribute)
            is_teachers = attribute in entry.example.model_labelled and not entry.exported
            said_already = answer is not None and answer.name == name and (is_teachers or answer.rank == PERSON)
            if not said_already:
                new_labels[TEACHER_ORIGIN if is_teachers else self.batch.source, None][attribute] = name
        return new_labels

    def _would_become_labelled(self, entry: _Entry, frame: NewFrame) -> bool:
        number = self.buffer.frames.find(frame)
        is_labelled = number is not None and bool(self.buffer.labels.answers(number))
        return not is_labelled and bool(self._new_labels(entry, {}))

    def _take_back(self) -> None:
        labels = self.buffer.labels
        written = [
            batch.id for batch in labels.batches() if (batch.id, batch.source) == (self.batch.id, self.batch.source)
        ]
        if written:
            self.buffer.db.write(lambda: labels.withdraw(batches=written))
