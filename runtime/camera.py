"""One camera, read on its own thread so that the newest frame is always at hand."""

import logging
import threading
import time
from typing import NamedTuple

import cv2
import numpy as np

from ..models.errors import RoadsceneError
from ..models.prepare import prepare
from .settings import DaemonSettings
from .sources import Read, Source

log = logging.getLogger(__name__)

FLAT_DEVIATION = 1.5  # grey levels across a picture of a covered lens
FIRST_RETRY_S, LONGEST_RETRY_S = 0.1, 2.0
ABANDON_S = 8.0  # longer than OpenCV's own timeouts, which some drivers ignore
MAX_READERS = 8  # a blocked thread cannot be killed, only left behind


class Capture(NamedTuple):
    camera: str
    seq: int
    captured_ns: int
    frame: np.ndarray  # prepared
    fault: str | None


def thumbnail(frame: np.ndarray) -> np.ndarray:
    return cv2.resize(frame, (16, 16), interpolation=cv2.INTER_AREA)


def is_covered(frame: np.ndarray) -> bool:
    """Averaging takes out the sensor noise that a blind camera amplifies."""
    small = cv2.resize(frame, (32, 32), interpolation=cv2.INTER_AREA)
    return float(cv2.meanStdDev(small)[1].max()) < FLAT_DEVIATION


class Camera:
    def __init__(self, source: Source, read: Read, size: int, settings: DaemonSettings, wake: threading.Event) -> None:
        self.source, self.read, self.size, self.wake = source, read, size, wake
        self.settings, self.loop = settings.camera, settings.loop
        self.image: np.ndarray | None = None  # the newest, as it came
        self.name = source.camera
        self.seq = 0
        self.failure: RoadsceneError | None = None
        self._newest: Capture | None = None
        self._taken = 0
        self._played = False
        self._changed_ns = 0
        self._active_ns = self._started_ns = time.monotonic_ns()
        self._readers: list[threading.Thread] = []
        self._retired = threading.Event()

    @property
    def ended(self) -> bool:
        return self._played and self._taken == self.seq

    def start(self) -> None:
        """Starts a reader, and retires any before it."""
        self._retired.set()
        self._retired = threading.Event()
        self._active_ns = time.monotonic_ns()
        read = self._watch if self.source.live else self._play
        reader = threading.Thread(target=read, args=(self._retired,), name=f"camera {self.name}", daemon=True)
        self._readers = [*(thread for thread in self._readers if thread.is_alive()), reader]
        reader.start()

    def stop(self) -> None:
        self._retired.set()

    def take(self) -> Capture | None:
        newest = self._newest
        if newest is None or newest.seq == self._taken:
            return None
        self._taken = newest.seq
        return newest

    def absence(self, now_ns: int) -> str | None:
        """Why no frame is coming, if that is a fault. A reader that hangs is replaced."""
        hung = self.source.live and now_ns - self._active_ns > ABANDON_S * 1e9
        if hung and sum(thread.is_alive() for thread in self._readers) < MAX_READERS:
            self.start()
        if self.ended:
            return "ended"
        quiet_s = (now_ns - (self._newest.captured_ns if self._newest else self._started_ns)) / 1e9
        return "no_signal" if self.source.live and quiet_s > self.settings.stall_s else None

    def _deliver(self, image: np.ndarray) -> None:
        now_ns = time.monotonic_ns()
        frame = prepare(image, self.size)
        if not (self.source.live and self._newest and cv2.norm(frame, self._newest.frame, cv2.NORM_INF) == 0):
            self._changed_ns = now_ns
        frozen = now_ns - self._changed_ns > self.settings.frozen_s * 1e9
        self.seq += 1
        fault = "covered" if is_covered(frame) else "frozen" if frozen else None
        self._newest = Capture(self.name, self.seq, now_ns, frame, fault)
        self.wake.set()
        self.image = image

    def _watch(self, retired: threading.Event) -> None:
        retry_s = FIRST_RETRY_S
        while not retired.is_set():
            self._active_ns = opened_ns = time.monotonic_ns()
            try:
                for image, _ in self.read(self.source, 0):
                    if retired.is_set():
                        return
                    self._deliver(image)
                    self._active_ns, retry_s = time.monotonic_ns(), FIRST_RETRY_S
                    if self._active_ns - max(self._changed_ns, opened_ns) > ABANDON_S * 1e9:
                        break  # opening it again often thaws a frozen camera
            except cv2.error as error:
                log.debug("camera %s: %s", self.name, error)
            self._active_ns = time.monotonic_ns()
            retired.wait(retry_s)
            retry_s = min(2 * retry_s, LONGEST_RETRY_S)

    def _play(self, retired: threading.Event) -> None:
        due = time.monotonic()
        try:
            while self.loop or not self.seq:
                for image, interval_s in self.read(self.source, self.settings.folder_fps):
                    due = max(due + interval_s, time.monotonic() - 0.1)  # a hold-up is not made up for in a burst
                    if retired.wait(max(due - time.monotonic(), 0)):
                        return
                    self._deliver(image)
        except (RoadsceneError, OSError, cv2.error) as error:
            self.failure = RoadsceneError(f"camera {self.name}: {error}")
        finally:
            self._played = True
            self.wake.set()
