"""What a vehicle learned from, as averages of several frames each. No frame is in two of them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from safetensors.numpy import load_file, save

from . import manifest as files
from .manifest import ModelFolder
from .schema import NO_LABEL

MEMBERS = 8  # the fewest frames in one
MOST = 512  # the newest stay
AGREEING = 0.75  # of its frames must have one class, for an average to have it


class Averages(NamedTuple):
    pooled: np.ndarray  # [averages, channels] of trunk features
    summaries: np.ndarray  # by the blocks of the version that learned from them
    factorys_summaries: np.ndarray
    labels: np.ndarray  # [averages, attributes]
    taught: np.ndarray  # [averages, attributes]: whether any of its frames had a label

    @classmethod
    def of(cls, model: ModelFolder) -> "Averages | None":
        return cls(**load_file(model.file(files.AVERAGES))) if model.has(files.AVERAGES) else None

    @classmethod
    def of_frames(
        cls, pooled: np.ndarray, summaries: np.ndarray, factorys_summaries: np.ndarray, labels: np.ndarray
    ) -> "Averages | None":
        """None with too few frames."""
        groups = _like_frames(summaries, labels)
        if not groups:
            return None

        def means(part: np.ndarray) -> np.ndarray:
            return np.stack([part[rows].mean(0) for rows in groups])

        agreed = np.array([[_agreed_class(column) for column in labels[rows].T] for rows in groups], np.int64)
        taught = np.stack([(labels[rows] != NO_LABEL).any(0) for rows in groups])
        return cls(means(pooled), means(summaries), means(factorys_summaries), agreed, taught).after(None)

    @classmethod
    def joined(cls, several: "Sequence[Averages]") -> "Averages":
        return cls(*(np.concatenate(parts) for parts in zip(*several)))

    def after(self, earlier: "Averages | None") -> "Averages":
        return Averages(*(part[-MOST:] for part in (Averages.joined([earlier, self]) if earlier else self)))

    def sample(self, most: int, seed: int = 0) -> "Averages":
        rows = np.random.default_rng(seed).permutation(len(self.labels))[:most]
        return Averages(*(part[rows] for part in self))

    def as_file(self) -> bytes:
        return save({name: np.ascontiguousarray(value) for name, value in self._asdict().items()})


def remembered_by(model: ModelFolder) -> np.ndarray | None:
    """Summaries of the averages that a model has learned from on vehicles. Its later updates rehearse them."""
    return load_file(model.file(files.REMEMBERED))["summaries"] if model.has(files.REMEMBERED) else None


def _like_frames(summaries: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
    """Again and again, the outermost frame takes those that are most like it: first in labels, then in looks."""
    left, groups = np.arange(len(summaries)), []
    squares = np.square(summaries).sum(1)
    outermost_first = np.square(summaries - summaries.mean(0)).sum(1) if len(left) else squares
    while len(left) >= MEMBERS:
        seed = left[outermost_first[left].argmax()]
        distances = squares[left] - 2 * (summaries @ summaries[seed])[left]
        order = np.lexsort((distances, (labels[left] != labels[seed]).sum(1)))
        size = MEMBERS if len(left) >= 2 * MEMBERS else len(left)
        groups.append(left[order[:size]])
        left = left[order[size:]]
    return groups


def _agreed_class(labels: np.ndarray) -> int:
    classes, counts = np.unique(labels, return_counts=True)
    return int(classes[counts.argmax()]) if counts.max() >= AGREEING * len(labels) else NO_LABEL
