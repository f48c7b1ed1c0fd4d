"""What a `--source` names, and how to read frames from it."""

import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import cv2
import numpy as np

from ...core.errors import RoadsceneError
from ...data import rendered_drive
from ...data.images import images_in, is_image, read_image
from ...data.videos import TimedFrame, grabbed_frames, video_frames
from ...models.schema import canonical
from ..settings import DaemonSettings

log = logging.getLogger(__name__)

RENDERED = "rendered:"
MAX_CAMERAS = 16

Kind = Literal["index", "device", "url", "gstreamer", "video", "images", "rendered"]


class Source(NamedTuple):
    camera: str
    kind: Kind
    address: str

    @property
    def live(self) -> bool:
        return self.kind in ("index", "device", "url", "gstreamer")


Read = Callable[[Source, float], Iterator[TimedFrame]]


def parse_sources(texts: Sequence[str]) -> list[Source]:
    if not 0 < len(texts) <= MAX_CAMERAS:
        raise RoadsceneError(f"give 1 to {MAX_CAMERAS} cameras with --source, such as `--source 0` or `--source a.mp4`")
    sources = []
    for number, text in enumerate(texts, 1):
        camera = "front" if number == 1 else f"camera{number}"
        named = re.fullmatch(r"\s*([^\W_][\w-]*)\s*=(.*)", text, re.DOTALL)
        if named and not _exists(text):
            camera, text = canonical(named[1]), named[2]
        if not _exists(text):
            text = text.strip()
        if camera in (source.camera for source in sources):
            raise RoadsceneError(f"two cameras are named {camera!r}; name each, as in `--source rear=1`")
        sources.append(Source(camera, _kind(text), text))
    return sources


def cameras_of(settings: DaemonSettings) -> list[Source]:
    sources = parse_sources(settings.sources)
    names = [source.camera for source in sources]
    if unknown := [name for name in settings.cameras if canonical(name) not in names]:
        raise RoadsceneError(f"[cameras.{unknown[0]}] names no camera; the cameras are: {', '.join(names)}")
    return sources


def without_secrets(text: str) -> str:
    """Hides whatever could be a password, in an address or a pipeline that may be mistyped."""
    text = re.sub(r"(?s)(^|:/+)?[^\s/:=]*:(?!/).*@", r"\1***@", text)
    return re.sub(r"""(?is)(pass\w*|pw\w*|token|key|secret|auth\w*)"?\s*(=|to ").*""", r"\1=***", text)


def frames(source: Source, folder_fps: float) -> Iterator[TimedFrame]:
    """Of a source that is not live."""
    path = Path(source.address)
    if source.kind == "video":
        return grabbed_frames(path)
    if source.kind == "images":
        files = images_in(path) if path.is_dir() else [path]
        return (TimedFrame(partial(_image_if_whole, file), 1 / folder_fps) for file in files)
    interval_s, count = 1 / rendered_drive.FPS, int(rendered_drive.DURATION_S * rendered_drive.FPS)
    return (
        TimedFrame(partial(rendered_drive.render, number / rendered_drive.FPS), interval_s) for number in range(count)
    )


def _image_if_whole(file: Path) -> np.ndarray | None:
    try:
        return read_image(file)
    except RoadsceneError as error:
        log.warning("%s", error)
        return None


def _exists(text: str) -> bool:
    """False too for what could not be a path, such as a long pipeline."""
    return os.path.exists(text)  # noqa: PTH110 - `Path.exists` raises for a name that is too long


def _kind(text: str) -> Kind:
    path = Path(text)
    if text == RENDERED:
        return "rendered"
    if re.fullmatch(r"[0-9]{1,4}", text):
        return "index"
    if _exists(text):
        if path.is_dir() or is_image(path):
            if all(frame.image() is None for frame in frames(Source("", "images", text), 1)):
                raise RoadsceneError(f"{path} holds no image that can be read")
            return "images"
        if path.is_file():
            next(video_frames(path))
            return "video"
        return "device"
    if text.startswith("/dev/"):  # it may be plugged in later
        return "device"
    if re.match(r"\w+://", text):
        return "url"
    if "!" in text:
        if not cv2.videoio_registry.hasBackend(cv2.CAP_GSTREAMER):
            raise RoadsceneError("this OpenCV has no GStreamer (PyPI's never has); use JetPack's or your system's")
        return "gstreamer"
    raise RoadsceneError(
        f"no source {without_secrets(text)!r}; give a camera index, device, URL, GStreamer pipeline, video or folder"
    )
