"""How far a picture lies from what a model has learned from, and the vector that fits a camera to that model.

Both go by a frame's pooled features: the mean of the trunk's tokens.
"""

from typing import NamedTuple

import numpy as np
from safetensors.numpy import load_file, save

from . import manifest as files
from .manifest import ModelFolder

UNFAMILIAR_FROM = 1.0  # a distance; 99% of held-out pictures of the training data's kind lie nearer

Alignment = dict[str, np.ndarray]  # by camera, the vector that is taken off each token of its features


class Familiarity(NamedTuple):
    mean: np.ndarray  # [channels]
    whitening: np.ndarray  # [channels, channels]
    centres: np.ndarray  # [clusters, channels]: means of many images each, so that none can be told from them
    unrecognised_from: float  # the distance at which a picture is no road scene; infinite where that is not known

    @classmethod
    def of(cls, model: ModelFolder) -> "Familiarity | None":
        if not model.has(files.FAMILIARITY):
            return None
        stored = {name: value.astype(np.float32) for name, value in load_file(model.file(files.FAMILIARITY)).items()}
        whitening = stored["whitening"] * stored["scale"]
        return cls(stored["mean"], whitening, stored["centres"], float(stored["unrecognised_from"][0]))

    def as_file(self) -> bytes:
        scale = np.abs(self.whitening).max(keepdims=True)
        in_16_bits = {"whitening": self.whitening / scale, "centres": self.centres}
        in_32_bits = {"mean": self.mean, "scale": scale, "unrecognised_from": np.array([self.unrecognised_from])}
        return save(
            {name: np.ascontiguousarray(value, np.float16) for name, value in in_16_bits.items()}
            | {name: np.ascontiguousarray(value, np.float32) for name, value in in_32_bits.items()}
        )

    def distances(self, pooled: np.ndarray) -> np.ndarray:
        """Squared Mahalanobis distances, in units of `UNFAMILIAR_FROM`."""
        # einsum, since a product would wake BLAS's threads, which then spin on the model's cores
        whitened = np.einsum("ij,jk->ik", pooled - self.mean, self.whitening, optimize=len(pooled) > 16)
        return np.square(whitened).sum(1)


class Recognition(NamedTuple):
    familiar: bool | None  # None where the model cannot say
    is_road: bool


def recognitions(familiarity: Familiarity | None, distances: np.ndarray | None, count: int) -> list[Recognition]:
    if familiarity is None or distances is None:
        return [Recognition(None, True)] * count
    return [Recognition(far <= UNFAMILIAR_FROM, far < familiarity.unrecognised_from) for far in distances.tolist()]


def pooled(features: np.ndarray) -> np.ndarray:
    """From [..., tokens, channels]."""
    return features.mean(-2, dtype=np.float32)


def alignment_of(model: ModelFolder) -> Alignment:
    return load_file(model.file(files.ALIGNMENT)) if model.has(files.ALIGNMENT) else {}
