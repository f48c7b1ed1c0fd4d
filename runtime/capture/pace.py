"""Which of a camera's frames to label, when it is not to be all of them."""


class Pace:
    def __init__(self, rate: float | None) -> None:
        """At most `rate` frames a second. None is every frame."""
        self.interval_s = 1 / rate if rate else 0.0
        self._due_s = float("-inf")

    def is_due(self, now_s: float) -> bool:
        return now_s >= self._due_s

    def taken(self, now_s: float) -> None:
        """Frames come a little after they are due. That must not add up, nor may a pause be made up for."""
        is_on_schedule = now_s - self._due_s < self.interval_s / 2
        self._due_s = (self._due_s if is_on_schedule else now_s) + self.interval_s
