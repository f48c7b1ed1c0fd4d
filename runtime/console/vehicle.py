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
from ..troubles import SURVIVABLE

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

    def jpeg(self, camera: str) -> bytes | None:
        view = self.view(camera)
        return view.jpeg if view else None

    def start_update(self) -> None:
        """With the daemon stopped it runs under this console. Either way `status` gives its stage."""
        if self.state.running:
            self.commands.control.start_update()
            return
        failures: list[BaseException] = []

        def update() -> None:
            try:
                self.commands.update()
            except SURVIVABLE as error:
                failures.append(error)

        thread = threading.Thread(target=update, name="update", daemon=True)
        thread.start()
        while thread.is_alive() and self.commands.status().update.state == "idle":
            thread.join(0.05)
        if failures:
            raise failures[0]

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
