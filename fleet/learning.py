"""What one vehicle has learned: the change to its tip after the blocks, and averages of the frames behind that."""

from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, load_file, save

from ..core.errors import RoadsceneError
from ..models import manifest as files
from ..models.averages import MOST, Averages
from ..models.manifest import ModelFolder
from ..models.schema import NO_LABEL

Weights = dict[str, np.ndarray]

_AFTER_THE_BLOCKS = ("projector.", "heads.", "temperature")
_CHANGE, _AVERAGES = "change/", "averages/"
LARGEST_CHANGE = 1.0  # of a layer, as a share of the factory's weights; an update stays far below it
LARGEST_FEATURE = 1e4


class Learning(NamedTuple):
    change: Weights
    averages: Averages

    @classmethod
    def of_version(cls, factory: ModelFolder, version: ModelFolder) -> "Learning | None":
        """None where it has learned from no label."""
        averages = Averages.of(version)
        if averages is None:
            return None
        before, after = last_layers(factory), last_layers(version)
        with np.errstate(over="ignore", invalid="ignore"):
            return cls({name: (after[name] - value).astype(np.float16) for name, value in before.items()}, averages)

    def as_file(self) -> bytes:
        tensors = {_CHANGE + name: value for name, value in self.change.items()}
        return save(tensors | {_AVERAGES + name: value for name, value in self.averages._asdict().items()})

    @classmethod
    def from_file(cls, content: bytes, model: ModelFolder, factorys: Weights) -> "Learning":
        """Refuses what no update of this model could have made. `factorys` are the model's `last_layers`."""
        try:
            tensors = load(content)
            change = {name: tensors[_CHANGE + name].astype(np.float32) for name in factorys}
            averages = Averages(*(tensors[_AVERAGES + name] for name in Averages._fields))
        except (SafetensorError, KeyError, TypeError) as error:
            raise RoadsceneError(f"what it learned is damaged ({error})") from error
        if any(change[name].shape != value.shape for name, value in factorys.items()) or not _fit(averages, model):
            raise RoadsceneError("what it learned does not have this model's shapes")
        if not all(np.isfinite(value).all() for value in (*change.values(), *averages)):
            raise RoadsceneError("its weights or features are not finite")
        for name, value in factorys.items():
            times = np.linalg.norm(change[name].astype(np.float64)) / max(float(np.linalg.norm(value)), 1.0)
            if times > LARGEST_CHANGE:
                raise RoadsceneError(f"its weights are huge: it changes {name} by {times:.3g} times that layer's size")
        if max(np.abs(part).max() for part in averages[:3]) > LARGEST_FEATURE:
            raise RoadsceneError("its features are huge")
        return cls(change, averages)


def last_layers(model: ModelFolder) -> Weights:
    weights = load_file(model.file(files.TIP_WEIGHTS))
    return {name: value for name, value in weights.items() if name.startswith(_AFTER_THE_BLOCKS)}


def _fit(averages: Averages, model: ModelFolder) -> bool:
    count, channels, sizes = averages.pooled.shape[:1], model.architecture.feature_shape[1], model.schema.sizes
    expected = [((*count, channels), np.float32)] * 3 + [((*count, len(sizes)), kind) for kind in (np.int64, np.bool_)]
    if [(part.shape, part.dtype) for part in averages] != expected or not 0 < sum(count) <= MOST:
        return False
    return bool(((averages.labels >= NO_LABEL) & (averages.labels < sizes)).all() and averages.taught.any())
