"""What a person is asked to label: frames of the vehicle's buffer, or the images of a `refine` round."""

from pathlib import Path
from typing import Protocol

import msgspec

from ...core.errors import RoadsceneError
from ...data.guesses import read_guesses
from ...data.images import from_png, read_image, to_jpeg
from ...data.tables import read_table, write_table
from ...models.schema import Schema, canonical
from ..buffer.labelling_queue import labelling_queue
from ..buffer.labels import Batch
from ..buffer.origins import CONSOLE
from ..messages import WithdrawRequest
from ..state import State

BUDGET = 100
_PICTURE_WIDTH = 896


class Question(msgspec.Struct):
    id: int
    probs: dict[str, dict[str, float]]  # the model's guess
    labels: dict[str, str]  # that it has already


class Labelling(Protocol):
    def questions(self) -> list[Question]: ...

    def picture(self, number: int) -> bytes: ...

    def answer(self, number: int, labels: dict[str, str | None]) -> None:
        """None is "cannot tell", and no attribute at all skips the picture. It is on disk when this returns."""
        ...

    def undo(self, number: int) -> None: ...


class BufferLabelling:
    """All that is answered while this console runs is one batch."""

    def __init__(self, state: State) -> None:
        self.state = state
        self._sitting = Batch(CONSOLE)
        self._answered: dict[int, int | None] = {}  # each frame's label; None where it was skipped

    def questions(self) -> list[Question]:
        buffer, factory = self.state.buffer(), self.state.line().factory
        queue = labelling_queue(buffer, factory, *self.state.open_model(), BUDGET, skipped=self._answered)
        questions = []
        for frame, probs in queue.items():
            known = {attribute: answer.name for attribute, answer in buffer.labels.answers(frame).items()}
            usable = {a: name for a, name in known.items() if name and name in factory.schema.attributes.get(a, ())}
            questions.append(Question(frame, factory.schema.named(probs.tolist()), usable))
        return questions

    def picture(self, number: int) -> bytes:
        png = self.state.buffer().frames.picture(number)
        if png is None:
            raise RoadsceneError(f"frame {number} has left the buffer")
        return to_jpeg(from_png(png), _PICTURE_WIDTH)

    def answer(self, number: int, labels: dict[str, str | None]) -> None:
        buffer, classes = self.state.buffer(), self.state.line().factory.schema.checked(labels)

        def label() -> int:
            if not buffer.frames.exists(number):
                raise RoadsceneError(f"frame {number} has left the buffer; skip it")
            return buffer.labels.add([number], classes, CONSOLE, self._sitting).id

        self._answered[number] = buffer.db.write(label) if classes else None

    def undo(self, number: int) -> None:
        if (label := self._answered.pop(number, None)) is not None:
            self.state.buffer().withdraw(WithdrawRequest(label))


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

    def answer(self, number: int, labels: dict[str, str | None]) -> None:
        classes = self.schema.checked(labels)
        cells = {attribute: classes.get(attribute) or "" for attribute in self.schema.attributes}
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
