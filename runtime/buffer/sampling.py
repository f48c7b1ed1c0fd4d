"""Which of a camera's frames are worth keeping."""

from collections import deque
from typing import NamedTuple

import numpy as np

DUPLICATE_LEVELS = 1.5  # mean difference between two thumbnails
INTERESTING = 0.35  # worth from which frames are kept at the closest spacing
DULL_SPACINGS = 3
REMEMBERED = 256


class Look(NamedTuple):
    """What a frame is compared by."""

    thumbnail: np.ndarray
    signature: np.ndarray  # its mean trunk features, of length one

    @classmethod
    def of(cls, thumbnail: np.ndarray, features: np.ndarray) -> "Look":
        mean = features.mean(0)
        return cls(thumbnail.astype(np.int16), mean / max(np.linalg.norm(mean), 1e-9))


class Sampler:
    def __init__(self, spacing_s: float) -> None:
        self.spacing_ns = spacing_s * 1e9
        self._kept: deque[tuple[int, Look]] = deque(maxlen=REMEMBERED)

    def duplicate_of(self, look: Look) -> int | None:
        if not self._kept:
            return None
        differences = np.abs(np.stack([kept.thumbnail for _, kept in self._kept]) - look.thumbnail).mean((1, 2, 3))
        return self._kept[int(differences.argmin())][0] if differences.min() < DUPLICATE_LEVELS else None

    def worth(self, look: Look, uncertainty: float) -> float:
        """From 0 to 2: how unlike the kept frames it is, and how unsure the model is."""
        likeness = max((float(kept.signature @ look.signature) for _, kept in self._kept), default=0.0)
        return min(5 * (1 - likeness), 1.0) + uncertainty

    def is_due(self, since_ns: int, worth: float) -> bool:
        return since_ns >= self.spacing_ns * (1 if worth >= INTERESTING else DULL_SPACINGS)

    def remember(self, frame: int, look: Look) -> None:
        self._kept.append((frame, look))

    def forget(self, frame: int) -> None:
        self._kept = deque((entry for entry in self._kept if entry[0] != frame), maxlen=REMEMBERED)
