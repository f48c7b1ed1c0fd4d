"""Labelled frames of the buffer, in the form that an update learns from. It needs torch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...models.averages import Averages
from ...models.familiarity import pooled
from ...models.network import Tip
from ...train.adaptation.factory import LabelledFeatures, have_same_blocks
from ...train.adaptation.summaries import summarised
from ..buffer.labels import LabelledFrame
from .view import ModelsView

_TOGETHER = 256  # only so many frames' features are in memory at once


class Lesson(NamedTuple):
    frames: list[LabelledFrame]  # those that still had a picture or features
    pooled: np.ndarray
    summaries: np.ndarray
    factorys_summaries: np.ndarray
    labels: np.ndarray

    @classmethod
    def of(cls, view: ModelsView, chosen: Sequence[LabelledFrame], current: Tip, factory: Tip) -> "Lesson":
        schema, is_alike = view.factory.schema, have_same_blocks(current, factory)
        found: set[int] = set()
        parts = [np.zeros((3, 0, view.factory.architecture.feature_shape[1]), np.float32)]
        for start in range(0, len(chosen), _TOGETHER):
            if by_frame := view.aligned(frame.id for frame in chosen[start : start + _TOGETHER]):
                found.update(by_frame)
                features = np.stack(list(by_frame.values()))
                own = summarised(current, features)
                parts.append(np.stack([pooled(features), own, own if is_alike else summarised(factory, features)]))
        frames = [frame for frame in chosen if frame.id in found]
        labels = np.array([schema.indices(frame.labels) for frame in frames], np.int64)
        means, summaries, factorys_summaries = np.concatenate(parts, 1)
        return cls(frames, means, summaries, factorys_summaries, labels.reshape(-1, len(schema.attributes)))

    @property
    def labelled(self) -> LabelledFeatures:
        return LabelledFeatures(list(self.summaries), self.labels, tuple(frame.group for frame in self.frames))

    def joined(self, other: "Lesson") -> "Lesson":
        return Lesson(self.frames + other.frames, *(np.concatenate(pair) for pair in zip(self[1:], other[1:])))

    def averages(self) -> Averages | None:
        return Averages.of_frames(self.pooled, self.summaries, self.factorys_summaries, self.labels)
