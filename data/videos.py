"""Video files."""

from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

from ..core.errors import RoadsceneError

VIDEO_SUFFIXES = frozenset({".avi", ".h264", ".m4v", ".mjpeg", ".mkv", ".mov", ".mp4", ".mpg", ".ts", ".webm", ".wmv"})
_SHORTEST_S, _USUAL_S, _LONGEST_S = 1 / 250, 1 / 30, 5.0  # between a recording's frames
TimedImages = Iterator[tuple[np.ndarray, float]]  # each image, and the seconds from the one before it


def video_frames(path: Path) -> TimedImages:
    capture = cv2.VideoCapture(str(path.resolve()), cv2.CAP_FFMPEG)
    try:
        capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
        rate, before_s = capture.get(cv2.CAP_PROP_FPS), None
        while (read := capture.read())[0]:
            at_s = capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
            yield read[1], frame_interval(0 if before_s is None else at_s - before_s, rate)
            before_s = at_s
        if before_s is None:
            raise RoadsceneError(f"{path} is damaged, or is not a video or an image that OpenCV reads")
    finally:
        capture.release()


def frame_interval(stamped_s: float, rate: float) -> float:
    """By the timestamps, else by the header's rate: recorders get each of them wrong."""
    for interval in (stamped_s, 1 / rate if rate > 0 else 0):
        if _SHORTEST_S <= interval <= _LONGEST_S:
            return interval
    return _USUAL_S
