"""The cameras that a file or a folder holds, and their frames."""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from ...core.errors import RoadsceneError
from ...core.progress import warn_once
from ...data import segments
from ...data.footage import by_kind, footage_in, frames_of, tell_passed_over
from ...data.images import read_image
from ...data.timed_frame import TimedFrame
from ...data.videos import video_frames

CAMERAS_BEGIN_WITHIN_S = 10  # of a recording's first picture

_ReadFile = Callable[[Path], Iterator[TimedFrame]]


class Stored(NamedTuple):
    """One camera's files, in the order that they are played."""

    kind: Literal["images", "video", "recording"]
    files: tuple[Path, ...]
    own_name: str | None = None  # where the files name their cameras
    all_names: tuple[str, ...] = ()  # of the recording's cameras that are played
    topics: tuple[str, ...] = ()  # that were asked for


def stored_cameras(path: Path, topics: Collection[str]) -> list[Stored]:
    images, videos, recordings = by_kind(footage_in([path]))
    if not segments.are_thumbnails(images, [*videos, *recordings]):
        tell_passed_over([*videos, *recordings], "this folder is played as images")
        if all(_image_if_whole(image) is None for image in images):
            raise RoadsceneError(f"{path} holds no image that can be read")
        return [Stored("images", tuple(images))]
    if recordings:
        tell_passed_over(videos, "this folder is played as recordings")
        names = _recorded_cameras(tuple(recordings), topics)
        return [Stored("recording", tuple(recordings), name, names, tuple(topics)) for name in names]
    cameras = [Stored("video", tuple(files), name) for name, files in segments.by_camera(videos).items()]
    for camera in cameras:
        next(stored_frames(camera, folder_fps=1))
    return cameras


def stored_frames(stored: Stored, folder_fps: float, every_s: float = 0.0) -> Iterator[TimedFrame]:
    """With `every_s`, a video may leave out frames, as long as about one comes in that time."""
    if stored.kind == "images":
        yield from (TimedFrame(partial(_image_if_whole, file), 1 / folder_fps) for file in stored.files)
        return
    read_video = partial(video_frames, complain=warn_once, every_s=every_s)
    read = read_video if stored.kind == "video" else _recorded(stored.topics)
    for frame in _one_after_another(stored.files, read):
        if frame.camera is None or frame.camera == stored.own_name:
            yield frame
        elif frame.camera not in stored.all_names:
            warn_once(f"passing over the camera {frame.camera}, which begins late; name every topic with --topic")


def _recorded(topics: Collection[str]) -> _ReadFile:
    return partial(frames_of, complain=warn_once, topics=topics)


def _one_after_another(files: tuple[Path, ...], read: _ReadFile) -> Iterator[TimedFrame]:
    """A segment that cannot be read, as the last often cannot, does not end the drive."""
    failures = []
    for file in files:
        try:
            yield from read(file)
        except RoadsceneError as error:
            failures.append(error)
            if len(failures) == len(files):
                raise
            warn_once(str(error))


def _recorded_cameras(recordings: tuple[Path, ...], topics: Collection[str]) -> tuple[str, ...]:
    first_s: dict[str, float] = {}
    for frame in _one_after_another(recordings, _recorded(topics)):
        first_s.setdefault(frame.camera or "", frame.seconds)
        is_long_after = frame.seconds > min(first_s.values()) + CAMERAS_BEGIN_WITHIN_S
        if len(first_s) == len(topics) or (is_long_after and not topics):
            break
    return tuple(first_s)


def _image_if_whole(file: Path) -> np.ndarray | None:
    try:
        return read_image(file)
    except RoadsceneError as error:
        warn_once(str(error))
        return None
