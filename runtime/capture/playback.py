"""Plays videos, a recording, an image folder or the rendered drive as if it were a camera."""

import threading
import time

import cv2

from ...core.errors import RoadsceneError
from .camera import Camera
from .intake import hand_over
from .pace import Pace
from .sources import Opened, Read

LONGEST_CATCH_UP_S = 0.1  # a hold-up is not made up for in a burst
DECODE_LESS_FROM_S = 0.25  # between labels; then the frames that others refer to come often enough


class Playback:
    def __init__(self, camera: Camera, opened: Opened, read: Read, loop: bool) -> None:
        self.camera, self.opened, self.read, self.loop = camera, opened, read, loop
        self._due = 0.0
        self._pace = Pace(camera.own_settings.rate)

    def run(self, stop: threading.Event) -> None:
        self._due = time.monotonic()
        try:
            self._play_once(stop)
            while self.loop and not stop.is_set():
                self._play_once(stop)
        except (RoadsceneError, OSError, cv2.error) as error:
            self.camera.end(RoadsceneError(f"camera {self.camera.name}: {error}"))
        else:
            self.camera.end()

    def _play_once(self, stop: threading.Event) -> None:
        camera = self.camera
        interval_s = self._pace.interval_s
        every_s = interval_s / 4 if interval_s >= DECODE_LESS_FROM_S else 0.0
        for frame in self.read(self.opened, camera.settings.folder_fps, every_s):
            self._due = max(self._due + frame.interval_s, time.monotonic() - LONGEST_CATCH_UP_S)
            image = frame.image() if self._pace.is_due(self._due) else None  # ahead of its time, as a camera's would be
            if stop.wait(max(self._due - time.monotonic(), 0)):
                return
            if image is None:
                continue
            self._pace.taken(self._due)
            hand_over(camera, image, time.monotonic_ns(), frame.stamp_ns)
