"""Which of a camera's frames are worth keeping."""

import math
from collections import deque
from typing import NamedTuple

import cv2
import numpy as np

ALIKE_LEVELS = 1.5  # mean difference between two thumbnails
CHANGED_LEVELS = 12  # more than a sensor's noise, once a frame has been scaled down
CHANGED_SHARE = 0.001  # of a picture's values: the first streaks of rain change more than this
INTERESTING = 0.35  # novelty plus uncertainty, from which frames are kept at the closest spacing
DULL_SPACINGS = 3
REMEMBERED = 256


def thumbnail(frame: np.ndarray) -> np.ndarray:
    return cv2.resize(frame, (16, 16), interpolation=cv2.INTER_AREA).astype(np.int16)


def signature(features: np.ndarray) -> np.ndarray:
    """A frame's mean trunk features, of length one."""
    mean = features.mean(0, np.float32)
    return mean / max(np.linalg.norm(mean), 1e-9)


def is_same_picture(frame: np.ndarray, other: np.ndarray) -> bool:
    """Whether what is true of one is true of the other, so that one can carry the other's label."""
    if frame.shape != other.shape:
        return False
    difference = cv2.absdiff(frame, other)
    few_changes = np.count_nonzero(difference > CHANGED_LEVELS) < CHANGED_SHARE * difference.size
    return bool(few_changes and np.abs(thumbnail(frame) - thumbnail(other)).mean() < ALIKE_LEVELS)


class _KeptFrame(NamedTuple):
    id: int
    thumbnail: np.ndarray
    signature: np.ndarray


class Sampler:
    """For one camera."""

    def __init__(self, spacing_s: float) -> None:
        self.spacing_ns = spacing_s * 1e9
        self._kept: deque[_KeptFrame] = deque(maxlen=REMEMBERED)
        self._taken_ns = -math.inf
        self._last_novelty = 1.0

    def lookalike_of(self, frame: np.ndarray) -> int | None:
        """The kept frame that is likeliest to be the same picture, if any is near."""
        if not self._kept:
            return None
        thumbnails = np.stack([kept.thumbnail for kept in self._kept])
        differences = np.abs(thumbnails - thumbnail(frame)).mean((1, 2, 3))
        return self._kept[int(differences.argmin())].id if differences.min() < ALIKE_LEVELS else None

    def novelty(self, features: np.ndarray) -> float:
        """From 0 to 1: how unlike the kept frames this one is."""
        own = signature(features)
        likeness = max((float(kept.signature @ own) for kept in self._kept), default=0.0)
        return min(5 * (1 - likeness), 1.0)

    def may_be_due(self, now_ns: int) -> bool:
        return now_ns - self._taken_ns >= self.spacing_ns

    def take_if_due(self, now_ns: int, uncertainty: float) -> bool:
        """The scene is taken to be as novel as it was at the last kept frame, so that no features are needed."""
        spacings = 1 if self._last_novelty + uncertainty >= INTERESTING else DULL_SPACINGS
        if now_ns - self._taken_ns < spacings * self.spacing_ns:
            return False
        self._taken_ns = now_ns
        return True

    def remember(self, number: int, frame: np.ndarray, features: np.ndarray) -> None:
        self._last_novelty = self.novelty(features)
        self._kept.append(_KeptFrame(number, thumbnail(frame), signature(features)))

    def forget_kept(self) -> None:
        self._kept.clear()
