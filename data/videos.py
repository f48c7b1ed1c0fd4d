"""Video files."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from ..core.errors import RoadsceneError

VIDEO_SUFFIXES = frozenset({".avi", ".h264", ".m4v", ".mjpeg", ".mkv", ".mov", ".mp4", ".mpg", ".ts", ".webm", ".wmv"})
_SHORTEST_S, _USUAL_S, _LONGEST_S = 1 / 250, 1 / 30, 5.0  # between a recording's frames


class TimedFrame(NamedTuple):
    """A frame that has been decoded but not yet converted, so that passing over it costs little."""

    image: Callable[[], np.ndarray | None]  # BGR, or None if it is damaged; call it before asking for the next frame
    interval_s: float  # since the frame before


def grabbed_frames(path: Path) -> Iterator[TimedFrame]:
    capture = cv2.VideoCapture(str(path.resolve()), cv2.CAP_FFMPEG)
    try:
        capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
        rate, before_s = capture.get(cv2.CAP_PROP_FPS), None
        while capture.grab():
            at_s = capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
            stamped_s = 0 if before_s is None else at_s - before_s
            yield TimedFrame(lambda: capture.retrieve()[1], frame_interval(stamped_s, rate))
            before_s = at_s
        if before_s is None:
            raise RoadsceneError(f"{path} is damaged, or is not a video or an image that OpenCV reads")
    finally:
        capture.release()


def video_frames(path: Path) -> Iterator[tuple[np.ndarray, float]]:
    """Every image, with the seconds since the one before."""
    for frame in grabbed_frames(path):
        if (image := frame.image()) is not None:
            yield image, frame.interval_s


def frame_interval(stamped_s: float, rate: float) -> float:
    """By the timestamps, else by the header's rate: recorders get each of them wrong."""
    for interval in (stamped_s, 1 / rate if rate > 0 else 0):
        if _SHORTEST_S <= interval <= _LONGEST_S:
            return interval
    return _USUAL_S
