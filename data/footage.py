"""The one reader of frames from files: images, videos and recordings, and the folders that hold them."""

import logging
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from ..core.errors import RoadsceneError
from .images import files_in, is_image, read_image
from .recordings.formats import is_bag_folder, is_recording
from .timed_frame import Complain, TimedFrame
from .videos import VIDEO_SUFFIXES, video_frames

log = logging.getLogger(__name__)

_NAMES_SHOWN = 5
_EARLY_S = 0.015  # a frame may come this much before its time, as timestamps jitter


def footage_in(paths: Sequence[Path]) -> list[Path]:
    """Each image, video and recording, once and in order. A folder that is a ROS 2 bag is one recording."""
    found: dict[Path, Path] = {}
    for path in paths:
        if not path.exists():
            raise RoadsceneError(f"{path} does not exist; give an image, a video, a recording or a folder")
        inside = _footage_below(path) if path.is_dir() and not is_bag_folder(path) else [path]
        found |= {file.resolve(): file for file in inside if file.resolve() not in found}
    return list(found.values())


def by_kind(footage: Sequence[Path]) -> tuple[list[Path], list[Path], list[Path]]:
    """The images, the videos and the recordings."""
    images, videos, recordings = [], [], []
    for path in footage:
        (images if is_image(path) else recordings if is_recording(path) else videos).append(path)
    return images, videos, recordings


def frames_of(
    path: Path, complain: Complain, topics: Collection[str] = (), every_s: float = 0.0, from_s: float = 0.0
) -> Iterator[TimedFrame]:
    """Of one entry of `footage_in`. With `every_s`, one frame in that time for each camera.

    With `from_s`, it may skip what lies before that. It raises only where nothing at all can be read.
    """
    if is_image(path):
        return iter([TimedFrame(partial(read_image, path), interval_s=0.0)])
    if is_recording(path):
        from .recordings.cameras import recorded_frames

        frames = recorded_frames(path, complain, topics)
    else:
        frames = video_frames(path, complain, every_s, from_s)
    return _spaced(frames, every_s) if every_s else frames


def pictures_in(
    files: Sequence[Path], complain: Complain, topics: Collection[str] = (), every_s: float = 0.0
) -> Iterator[tuple[Path, TimedFrame, np.ndarray]]:
    """Each frame of these files, decoded. What cannot be read goes to `complain`, and the rest goes on."""
    for file in files:
        try:
            for frame in frames_of(file, complain, topics, every_s):
                if (image := frame.image()) is not None:
                    yield file, frame, image
        except RoadsceneError as error:
            complain(str(error))


def tell_passed_over(files: Sequence[Path], why: str) -> None:
    if files:
        more = f" and {len(files) - _NAMES_SHOWN} more" if len(files) > _NAMES_SHOWN else ""
        log.warning("passing over %s%s: %s", ", ".join(map(str, files[:_NAMES_SHOWN])), more, why)


def _footage_below(folder: Path) -> list[Path]:
    files = files_in(folder, is_whole=is_bag_folder)
    is_footage = {file: is_image(file) or file.suffix.lower() in VIDEO_SUFFIXES or is_recording(file) for file in files}
    if not any(is_footage.values()):
        raise RoadsceneError(f"{folder} holds no images, videos or recordings")
    tell_passed_over([file for file in files if not is_footage[file]], "not an image, a video or a recording")
    return [file for file in files if is_footage[file]]


def _spaced(frames: Iterator[TimedFrame], every_s: float) -> Iterator[TimedFrame]:
    last_step: dict[str | None, int] = defaultdict(lambda: -1)
    for frame in frames:
        step = math.floor((frame.seconds + _EARLY_S) / every_s)
        if step > last_step[frame.camera]:
            last_step[frame.camera] = step
            yield frame
