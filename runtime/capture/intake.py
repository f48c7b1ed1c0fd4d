"""Where a decoded picture enters a camera, from a file or from another program."""

import time
from collections.abc import Callable

import numpy as np

from ...core.errors import RoadsceneError
from .camera import Camera
from .pace import Pace


def hand_over(camera: Camera, image: np.ndarray, captured_ns: int, stamp_ns: int | None, note: object = None) -> None:
    camera.resolution = image.shape[1], image.shape[0]
    camera.deliver(camera.mount.prepare(image, camera.size), captured_ns, stamp_ns=stamp_ns, note=note)
    if camera.wants_preview:
        camera.offer_preview(camera.mount.preview(image))


class PushedFeed:
    """A camera whose frames another part of this process supplies. It has no thread."""

    def __init__(self, camera: Camera) -> None:
        self.camera, self._pace = camera, Pace(camera.own_settings.rate)

    def push(self, image: np.ndarray | Callable[[], np.ndarray], stamp_ns: int | None, note: object) -> None:
        captured_ns = self.camera.seen_ns = time.monotonic_ns()
        if not self._pace.is_due(captured_ns / 1e9):
            return
        image = image() if callable(image) else image
        if not isinstance(image, np.ndarray) or image.dtype != np.uint8 or image.shape[2:] != (3,) or not image.size:
            raise RoadsceneError("a pushed image must be a NumPy array of BGR bytes, shaped [height, width, 3]")
        self._pace.taken(captured_ns / 1e9)
        hand_over(self.camera, image, captured_ns, None if stamp_ns is None else int(stamp_ns), note)
