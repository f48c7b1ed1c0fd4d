"""The vehicle's buffer, as the console labels it."""

from collections.abc import Iterable

from ...core.errors import RoadsceneError
from ...core.storage import fingerprint
from ...data.images import from_png, to_jpeg
from ..buffer.buffer import Buffer
from ..buffer.labelling_queue import Guesses, labelling_queue
from ..buffer.labels import Batch, Mark
from ..buffer.origins import CONSOLE, PERSON, PROGRAM
from ..buffer.shapes import aspect_of
from ..state import State
from .store import Answer, Attribute, Label, Picture, refuse_if_answered_meanwhile

BUDGET = 240


class BufferStore:
    """All that is answered while this console runs is one batch."""

    def __init__(self, state: State) -> None:
        self.state, self.name = state, fingerprint(state.path.resolve())[:12]
        self._sitting = Batch(CONSOLE)
        self._guesses: dict[str, Guesses] = {}  # of the version in use

    def attributes(self) -> list[Attribute]:
        return [Attribute(*entry) for entry in self.state.line().factory.schema.attributes.items()]

    def questions(self) -> list[Picture]:
        buffer, line = self.state.buffer(), self.state.line()
        factory, version = line.factory, line.current_name()
        self._guesses = {version: (known := self._guesses.get(version, {}))}
        queue = labelling_queue(buffer, factory, *self.state.open_model(), BUDGET, known)
        return [
            Picture(_key(frame, digest), _labels_on(buffer, frame), factory.schema.named(probs.tolist()))
            for frame, probs in queue.items()
            if (digest := buffer.frames.digest(frame))
        ]

    def picture(self, key: str) -> Picture:
        buffer = self.state.buffer()
        return Picture(key, _labels_on(buffer, _frame(buffer, key)))

    def labelled(self) -> list[Picture]:
        labels: dict[str, list[Label]] = {}
        for mark in self.state.buffer().labels.marks():
            labels.setdefault(_key(mark.frame, mark.digest), []).append(_as_label(mark))
        return [Picture(*entry) for entry in labels.items()]

    def jpeg(self, key: str, width: int) -> bytes:
        buffer = self.state.buffer()
        png = buffer.frames.picture(_frame(buffer, key))
        if png is None:
            raise RoadsceneError("This frame is kept without its picture.")
        return to_jpeg(from_png(png), width, aspect_of(png))

    def answer(self, answer: Answer) -> None:
        buffer, line = self.state.buffer(), self.state.line()
        if any(entry.batch == self._sitting.id for entry in line.ledger().batches_set_aside):
            self._sitting = Batch(CONSOLE)  # or updates would pass over the corrections too

        def write() -> None:
            if buffer.labels.given_at(CONSOLE, answer.given_at) or buffer.labels.was_withdrawn(
                _undone(answer.given_at)
            ):
                return
            buffer.quota.adopt()
            for picture in answer.pictures:
                frame, classes = _frame(buffer, picture.key), line.factory.schema.checked(picture.classes)
                refuse_if_answered_meanwhile(picture, _labels_on(buffer, frame))
                buffer.labels.add([frame], classes, CONSOLE, self._sitting, answer.given_at)

        buffer.db.write(write)

    def undo(self, given_at: float) -> None:
        buffer = self.state.buffer()

        def write() -> None:
            buffer.labels.note_withdrawn(_undone(given_at))
            if labels := buffer.labels.given_at(CONSOLE, given_at):
                buffer.labels.withdraw(labels)

        buffer.db.write(write)

    def withdraw(self, labels: Iterable[tuple[str, int]]) -> None:
        buffer, chosen = self.state.buffer(), list(labels)
        buffer.db.write(lambda: [buffer.labels.withdraw_from(_frame(buffer, key), label) for key, label in chosen])


def _key(frame: int, digest: str) -> str:
    """A number alone can come again, in a buffer that has been replaced."""
    return f"{frame}-{digest[:12]}"


def _frame(buffer: Buffer, key: str) -> int:
    number = key.partition("-")[0]
    if not (
        number.isdecimal() and len(number) < 19 and key == _key(int(number), buffer.frames.digest(int(number)) or "?")
    ):
        raise RoadsceneError("This picture has left the buffer.")
    return int(number)


def _undone(given_at: float) -> str:
    return f"{CONSOLE}@{given_at!r}"


def _labels_on(buffer: Buffer, frame: int) -> list[Label]:
    return [_as_label(mark) for mark in buffer.labels.marks(frame)]


def _as_label(mark: Mark) -> Label:
    by = "person" if mark.rank == PERSON else "program" if mark.rank == PROGRAM else "teacher"
    return Label(mark.label, mark.classes, mark.origin, by, mark.batch, mark.source, mark.time)
