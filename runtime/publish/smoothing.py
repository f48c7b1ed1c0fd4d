"""From each frame's probabilities to a label that does not flicker."""

import math

from ..messages import Reading
from ..settings import SmoothingSettings

MARGIN = 0.05  # of probability: nearer than this to a tie or to the threshold, the present label stays


class Smoother:
    """One attribute of one camera. It goes by time, not by frames, so the frame rate does not matter."""

    def __init__(self, settings: SmoothingSettings) -> None:
        self.settings = settings
        self._smoothed: dict[str, float] = {}
        self._label: str | None = None
        self._at_ns = self._since_ns = 0
        self._challenged_ns: int | None = None

    def reset(self) -> None:
        self._smoothed = {}

    def update(self, probs: dict[str, float], now_ns: int) -> Reading:
        is_first = not self._smoothed
        kept = 0.0 if is_first else self._share_kept(now_ns)
        self._smoothed = {name: new + kept * (self._smoothed.get(name, new) - new) for name, new in probs.items()}
        self._at_ns = now_ns
        leader = max(self._smoothed, key=self._smoothed.__getitem__)
        confidence = self._smoothed[leader]
        wanted = leader if confidence >= self.settings.min_confidence else None
        is_challenged = wanted != self._label and self._beaten(confidence)
        if is_first or self._outlasts(is_challenged, now_ns):
            self._label, self._since_ns, self._challenged_ns = wanted, now_ns, None
        return Reading(self._label, round(confidence, 5), probs, self._since_ns)

    def _share_kept(self, now_ns: int) -> float:
        """Of the moving average so far."""
        elapsed_s = (now_ns - self._at_ns) / 1e9
        return math.exp(-elapsed_s / self.settings.time_constant_s) if self.settings.time_constant_s else 0.0

    def _beaten(self, confidence: float) -> bool:
        if self._label is None:
            return True
        return self._smoothed[self._label] < max(confidence, self.settings.min_confidence) - MARGIN

    def _outlasts(self, challenged: bool, now_ns: int) -> bool:
        if not challenged:
            self._challenged_ns = None
            return False
        if self._challenged_ns is None:
            self._challenged_ns = now_ns
        return now_ns - self._challenged_ns >= self.settings.hold_s * 1e9
