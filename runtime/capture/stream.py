"""One connection to a live camera, through OpenCV."""

import resource
import time
from pathlib import Path

import cv2
import numpy as np

from .backlog import Backlog
from .sources import Source


class Stream:
    """It sets no timeouts, since drivers ignore them and older OpenCVs refuse them. Run it where it can be killed."""

    def __init__(self, source: Source, one_thread: bool) -> None:
        """Each further decoder thread holds back a frame, so `one_thread` is for as long as that keeps up."""
        self._backlog = Backlog()
        self._has_stamps = self._sees_waits = True
        if source.kind == "gstreamer":
            self._capture = cv2.VideoCapture(source.address, cv2.CAP_GSTREAMER)
            self._sees_waits = False  # it always waits, for the pipeline's own threads
        elif source.kind == "url" or Path(source.address).is_fifo():
            can_choose = hasattr(cv2, "CAP_PROP_N_THREADS")  # from OpenCV 4.7
            options = [cv2.CAP_PROP_N_THREADS, 1] if one_thread and can_choose else []
            self._capture = cv2.VideoCapture(source.address, cv2.CAP_FFMPEG, options)
            self._has_stamps = source.address.lower().startswith("rtsp")  # FFmpeg makes them up for MJPEG and the like
            self._sees_waits = bool(options)
        else:
            device = int(source.address) if source.kind == "index" else source.address
            self._capture = cv2.VideoCapture(device, cv2.CAP_V4L2)
            # Two cameras that send raw pixels can fill a USB bus. One that has no MJPG keeps its format.
            self._capture.set(cv2.CAP_PROP_FOURCC, cv2.VideoWriter.fourcc(*"MJPG"))

    def grab(self) -> int | None:
        """Decodes the next frame, and returns when it arrived on the monotonic clock. None means that it has ended."""
        sleeps_before, idle_before_ns = _sleeps(), _idle_ns()
        if not self._capture.grab():
            return None
        now_ns = time.monotonic_ns()
        waited_ns = max(_idle_ns() - idle_before_ns, 1) if _sleeps() > sleeps_before else 0
        stamp_ns = round(1e6 * max(self._capture.get(cv2.CAP_PROP_POS_MSEC), 0)) if self._has_stamps else 0
        if stamp_ns and not self._sees_waits:
            waited_ns = 0
        return now_ns - self._backlog.age_ns(now_ns, stamp_ns, waited_ns)

    def image(self) -> np.ndarray | None:
        """The grabbed frame in BGR. None where it is damaged."""
        whole, image = self._capture.retrieve()
        if not whole:
            return None
        return cv2.cvtColor(image, cv2.COLOR_GRAY2BGR) if image.ndim == 2 else image[..., :3]

    def close(self) -> None:
        self._capture.release()


def _idle_ns() -> int:
    """A clock that goes on only while this thread does not run."""
    return time.monotonic_ns() - time.thread_time_ns()


def _sleeps() -> int:
    """How often this thread has had to wait for something."""
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
