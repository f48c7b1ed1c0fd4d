"""The bundle's teacher in an update: it labels the frames that the model is weakest on, and gives second opinions."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from ...core.storage import write_atomic
from ...data.metrics import uncertainty
from ...models.familiarity import UNFAMILIAR_FROM
from ...train.adaptation.doubts import Opinions
from ...train.teaching.on_board import TeacherOnBoard
from ..buffer.labels import Batch
from ..buffer.origins import TEACHER_ORIGIN
from .view import ModelsView, opinion
from .workbench import EMBEDDINGS

NEWEST_CONSIDERED = 3000
LABELS_FROM = 0.7  # the teacher's probability
UNSURE_FROM = 0.5  # the model's uncertainty, on a picture that it is familiar with
_TOGETHER = 16


class Teaching:
    def __init__(self, view: ModelsView, folder: Path, tell_stage: Callable[[str], None]) -> None:
        """Embeddings are kept in `folder`, so that they outlast a power cut."""
        self.view, self.folder, self.tell_stage = view, folder, tell_stage
        self.teacher = TeacherOnBoard(view.factory)

    def label(self, most: int) -> int:
        """As one batch. Returns how many frames gained a label."""
        buffer = self.view.buffer
        frames, probs = self._probabilities(self._worth_labelling(most))
        answers = {frame: {} for frame in frames}
        for attribute, own in probs.items():
            for frame, row in zip(frames, own):  # where it is unsure it says so, and so is not asked again
                is_sure = row.max() >= LABELS_FROM
                answers[frame][attribute] = self.teacher.schema.attributes[attribute][row.argmax()] if is_sure else None

        def write() -> int:
            batch, present = Batch(TEACHER_ORIGIN), [frame for frame in frames if buffer.frames.exists(frame)]
            buffer.quota.adopt()
            for frame in present:
                buffer.labels.add([frame], answers[frame], TEACHER_ORIGIN, batch)
            return sum(any(answers[frame].values()) for frame in present)

        return buffer.db.write(write) if frames else 0

    def opinions(self, frames: list[int]) -> Opinions:
        found, probs = self._probabilities(frames)
        classes = self.teacher.schema.attributes
        return {
            frame: {name: opinion(classes[name], own[row]) for name, own in probs.items()}
            for row, frame in enumerate(found)
        }

    def _worth_labelling(self, most: int) -> list[int]:
        """On a familiar picture that the model is sure of, it is as good as the teacher."""
        answered = self.view.buffer.labels.answered_in_full(self.teacher.schema, by_anyone=True)
        candidates = [frame for frame in self.view.buffer.frames.with_picture() if frame not in answered][
            -NEWEST_CONSIDERED:
        ]
        familiarity, worths = self.view.tip.familiarity, {}
        for frame, (probs, distance) in self.view.judged(candidates).items():
            doubt = float(uncertainty(self.view.factory.schema, probs[None])[0])
            is_road = familiarity is None or distance < familiarity.unrecognised_from
            if is_road and (distance > UNFAMILIAR_FROM or doubt >= UNSURE_FROM):
                worths[frame] = min(distance, 2 * UNFAMILIAR_FROM) + doubt
        return sorted(sorted(worths, key=lambda frame: -worths[frame])[:most])

    def _probabilities(self, frames: Sequence[int]) -> tuple[list[int], dict[str, np.ndarray]]:
        embeddings: dict[int, np.ndarray] = {}
        for file in self.folder.glob(f"{EMBEDDINGS}*"):
            with suppress(FileNotFoundError):  # a deletion may remove it
                rows = np.frombuffer(file.read_bytes(), np.float64).reshape(int(file.suffix[1:]), -1)
                embeddings |= {int(row[0]): row[1:].astype(np.float32) for row in rows}
        missing = [frame for frame in frames if frame not in embeddings]
        for start in range(0, len(missing), _TOGETHER):
            self.tell_stage(
                f"the teacher is looking at frame {len(frames) - len(missing) + start + 1} of {len(frames)}"
            )
            if pictures := self.view.pictures(missing[start : start + _TOGETHER]):
                seen = self.teacher.see(list(pictures.values()))
                rows = np.column_stack([list(pictures), seen]).astype(np.float64)  # the frame, and its embedding
                write_atomic(self.folder / f"{EMBEDDINGS}{missing[start]}.{len(rows)}", rows.tobytes())
                embeddings |= dict(zip(pictures, seen))
        found = [frame for frame in frames if frame in embeddings]
        return found, self.teacher.probabilities(np.stack([embeddings[frame] for frame in found])) if found else {}
