"""One camera as the frame loop sees it: its newest frame, or why there is none."""

import threading
import time
from typing import NamedTuple

import cv2
import numpy as np

from ...core.errors import RoadsceneError
from ..settings import DaemonSettings
from . import problems
from .mount import Mount
from .problems import Problem
from .sources import Source

FLAT_DEVIATION = 1.5  # grey levels across a picture of a covered lens
PREVIEW_WITHIN_S = 0.15
_CELLS = 32  # along each side


class Capture(NamedTuple):
    camera: str
    seq: int
    captured_ns: int
    frame: np.ndarray  # prepared
    fault: Problem | None
    stamp_ns: int | None = None  # the source's own time for it
    note: object = None  # that a program pushed with it, to have back with its labels
    aspect: float | None = None  # width over height, before it was prepared


def is_covered(frame: np.ndarray) -> bool:
    """Averaging takes out the sensor noise that a blind camera amplifies."""

    def deviation(pixels: np.ndarray, rows: int) -> float:
        return float(cv2.meanStdDev(cv2.resize(pixels, (_CELLS, rows), interpolation=cv2.INTER_AREA))[1].max())

    middle = frame[len(frame) // 2 :][: len(frame) // _CELLS]
    if deviation(middle, 1) >= FLAT_DEVIATION * _CELLS**0.5:  # one row of cells settles nearly every frame
        return False
    return deviation(frame, _CELLS) < FLAT_DEVIATION


class Camera:
    """A feed, on a thread of its own, delivers frames. The frame loop takes only the newest."""

    def __init__(self, source: Source, size: int, settings: DaemonSettings, wake: threading.Event) -> None:
        self.source, self.size, self.wake = source, size, wake
        self.name = source.camera
        self.settings = settings.camera
        self.own_settings = settings.of_camera(source.camera)
        self.mount = Mount(self.own_settings)
        self.problem: Problem | None = problems.NO_ANSWER  # the feed's, since its last frame
        self.resolution: tuple[int, int] | None = None
        self.failure: RoadsceneError | None = None  # what cut a recording short
        self.unchanged_s = 0.0
        self.wants_preview = False
        self._preview: bytes | None = None
        self._preview_came = threading.Event()
        self._newest: Capture | None = None
        self._seq = self._taken = self._changed_ns = 0
        self._played = False
        self.seen_ns = time.monotonic_ns()  # when its last frame came, labelled or not

    @property
    def ended(self) -> bool:
        return self._played and self._taken == self._seq

    def take(self) -> Capture | None:
        newest = self._newest
        if newest is None or newest.seq == self._taken:
            return None
        self._taken = newest.seq
        return newest

    def absence(self, now_ns: int) -> Problem | None:
        """Why no frame is coming, if that is a fault."""
        if self.ended:
            return problems.ENDED
        if self.source.live and now_ns - self.seen_ns > self.settings.stall_s * 1e9:
            return self.problem or problems.SILENT
        return None

    def preview(self) -> bytes | None:
        """A JPEG of the next frame, or the last one made if none comes soon."""
        self._preview_came.clear()
        self.wants_preview = True
        if self.problem is None:
            self._preview_came.wait(PREVIEW_WITHIN_S)
        return self._preview

    def deliver(
        self, frame: np.ndarray, captured_ns: int, dropped: int = 0, stamp_ns: int | None = None, note: object = None
    ) -> None:
        """`dropped` frames came since the last, and were due, but too late. Those that the rate leaves out are not."""
        last = self._newest and self._newest.frame
        repeated = last is not None and last.shape == frame.shape and cv2.norm(frame, last, cv2.NORM_INF) == 0
        if not (repeated and self.source.live):
            self._changed_ns = captured_ns
        self.unchanged_s = (captured_ns - self._changed_ns) / 1e9
        fault = None
        if is_covered(frame):
            fault = problems.COVERED
        elif self.unchanged_s > self.settings.frozen_s:
            fault = problems.FROZEN
        self._seq += 1 + dropped
        aspect = self.resolution and self.mount.aspect(*self.resolution)
        self._newest = Capture(self.name, self._seq, captured_ns, frame, fault, stamp_ns, note, aspect or None)
        self.seen_ns, self.problem = captured_ns, None
        self.wake.set()

    def offer_preview(self, jpeg: bytes) -> None:
        self._preview, self.wants_preview = jpeg, False
        self._preview_came.set()

    def end(self, failure: RoadsceneError | None = None) -> None:
        self.failure, self._played = failure, True
        self.wake.set()
