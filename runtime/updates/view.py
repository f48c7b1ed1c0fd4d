"""The buffer's frames as the version that an update starts from sees them."""

from collections.abc import Iterable, Sequence

import numpy as np

from ...data.images import from_png
from ...engines.choice import open_backend
from ...models.familiarity import UNFAMILIAR_FROM, pooled
from ...train.adaptation.doubts import Opinion, Opinions
from ..buffer.features import features_of
from ..state import State
from .workbench import Assignment

SURE_FROM = 0.6
_TOGETHER = 32


class ModelsView:
    def __init__(self, state: State, task: Assignment) -> None:
        line = state.line(task.line)
        self.buffer, self.factory, self.parent = state.buffer(), line.factory, line.folder(task.parent)
        self.backend, tip = open_backend(task.backend, self.factory, cameras=state.settings().cameras)
        self.tip = tip if self.parent is self.factory else self.backend.load_tip(self.parent)
        self.cameras = {frame.id: frame.camera for frame in self.buffer.frames.listed()}

    def unaligned(self, frames: Iterable[int]) -> dict[int, np.ndarray]:
        """Features, of those that are still in the buffer."""
        return dict(features_of(self.buffer, frames, self.backend, self.factory.architecture))

    def aligned(self, frames: Iterable[int]) -> dict[int, np.ndarray]:
        return {
            frame: (features - self.tip.shift_of(self.cameras.get(frame))).astype(np.float16)
            for frame, features in self.unaligned(frames).items()
        }

    def probabilities(self, features: np.ndarray) -> np.ndarray:
        parts = (features[start : start + _TOGETHER] for start in range(0, len(features), _TOGETHER))
        return np.concatenate([self.tip(part.astype(np.float32)) for part in parts])

    def judged(self, frames: Sequence[int]) -> dict[int, tuple[np.ndarray, float]]:
        """Each frame's probabilities and distance. That is 0 where the model cannot say."""
        result = {}
        for start in range(0, len(frames), _TOGETHER):
            if features := self.aligned(frames[start : start + _TOGETHER]):
                stacked, familiarity = np.stack(list(features.values())), self.tip.familiarity
                distances = familiarity.distances(pooled(stacked)) if familiarity else np.zeros(len(stacked))
                result |= dict(zip(features, zip(self.probabilities(stacked), distances.tolist())))
        return result

    def opinions(self, frames: Sequence[int]) -> Opinions:
        """It is never sure of a picture that it is not familiar with."""
        schema = self.factory.schema
        return {
            frame: {
                name: opinion(schema.attributes[name], probs[columns], distance <= UNFAMILIAR_FROM)
                for name, columns in schema.columns.items()
            }
            for frame, (probs, distance) in self.judged(frames).items()
        }

    def pictures(self, frames: Iterable[int]) -> dict[int, np.ndarray]:
        return {frame: from_png(png) for frame in frames if (png := self.buffer.frames.picture(frame))}


def opinion(classes: list[str], probs: np.ndarray, may_be_sure: bool = True) -> Opinion:
    return Opinion(classes[probs.argmax()], may_be_sure and bool(probs.max() >= SURE_FROM))
