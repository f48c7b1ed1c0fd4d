"""The vehicle as the console shows it, whether or not its daemon runs."""

import threading
import time
from collections import deque
from contextlib import AbstractContextManager

import msgspec

from ...core.errors import RoadsceneError
from ...core.threads import background
from ..client import Control
from ..control.commands import Commands
from ..messages import View, ViewRequest
from ..state import State

TIMELINE_S = 300
SAMPLE_EVERY_S = 0.5


class Sample(msgspec.Struct):
    age_s: float
    labels: dict[str, str | None]  # by attribute; none at all while the camera is not valid


class Vehicle:
    def __init__(self, state: State) -> None:
        self.state, self.commands = state, Commands(state)
        self._control = Control(state.path, timeout_s=2)
        self._samples: deque[tuple[float, View]] = deque(maxlen=int(TIMELINE_S / SAMPLE_EVERY_S))

    def view(self, picture_of: str | None = None) -> View | None:
        """None while the daemon is away."""
        try:
            return self._control.send(ViewRequest(picture_of), View)
        except RoadsceneError:
            return None

    def timeline(self, camera: str) -> list[Sample]:
        now, samples = time.monotonic(), []
        for at, view in self._samples.copy():
            if now - at < TIMELINE_S and (frame := view.frames.get(camera)):
                labels = {name: reading.label for name, reading in frame.attributes.items() if frame.valid}
                samples.append(Sample(round(now - at, 1), labels))
        return samples

    def sampling(self) -> AbstractContextManager[None]:
        def loop(stop: threading.Event) -> None:
            while not stop.wait(SAMPLE_EVERY_S):
                if view := self.view():
                    self._samples.append((time.monotonic(), view))

        return background({"timeline": loop})
