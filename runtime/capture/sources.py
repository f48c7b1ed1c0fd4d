"""What a `--source` names, and how to read frames from it."""

import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import cv2

from ...core.errors import RoadsceneError
from ...data import rendered_drive
from ...data.timed_frame import TimedFrame
from ...models.schema import canonical
from ..settings import DaemonSettings
from .stored import Stored, stored_cameras, stored_frames

RENDERED, PUSHED = "rendered:", "pushed:"
MAX_CAMERAS = 16
_INDEX = r"[0-9]{1,4}"

Kind = Literal["index", "device", "url", "gstreamer", "pushed", "video", "images", "recording", "rendered"]


class Source(NamedTuple):
    camera: str
    kind: Kind
    address: str

    @property
    def live(self) -> bool:
        return self.kind in ("index", "device", "url", "gstreamer", "pushed")


class Opened(NamedTuple):
    source: Source
    stored: Stored | None = None  # where it lies in files


Read = Callable[[Opened, float, float], Iterator[TimedFrame]]


def parse_sources(texts: Sequence[str], topics: Collection[str] = ()) -> list[Opened]:
    """A recording, or a dashcam's card, may give several cameras."""
    _refuse_bad_count(len(texts))
    cameras: dict[str, Opened] = {}
    for number, text in enumerate(texts, 1):
        given_name = None
        named = re.fullmatch(r"\s*([^\W_][\w-]*)\s*=(.*)", text, re.DOTALL)
        if named and not _exists(text):
            given_name, text = canonical(named[1]), named[2]
        if not _exists(text):
            text = text.strip()
        is_stored = _exists(text) and not re.fullmatch(_INDEX, text) and (Path(text).is_dir() or Path(text).is_file())
        found = stored_cameras(Path(text), topics) if is_stored else [None]
        for stored in found:
            own_name = stored and stored.own_name
            name = given_name or own_name or ("front" if number == 1 else f"camera{number}")
            if given_name and len(found) > 1:
                name = f"{given_name}_{own_name}"
            if name in cameras:
                raise RoadsceneError(f"two cameras are named {name!r}; name each, as in `--source rear=1`")
            cameras[name] = Opened(Source(name, stored.kind if stored else _kind(text), text), stored)
    if topics and not any(opened.source.kind == "recording" for opened in cameras.values()):
        raise RoadsceneError("--topic picks among a recording's cameras, and no source is a recording")
    _refuse_bad_count(len(cameras))
    return list(cameras.values())


def _refuse_bad_count(cameras: int) -> None:
    if not 0 < cameras <= MAX_CAMERAS:
        raise RoadsceneError(f"give 1 to {MAX_CAMERAS} cameras with --source, such as `--source 0` or `--source a.mp4`")


def cameras_of(settings: DaemonSettings) -> list[Opened]:
    cameras = parse_sources(settings.sources, settings.topics)
    names = [opened.source.camera for opened in cameras]
    if unknown := [name for name in settings.cameras if canonical(name) not in names]:
        raise RoadsceneError(f"[cameras.{unknown[0]}] names no camera; the cameras are: {', '.join(names)}")
    return cameras


def without_secrets(text: str) -> str:
    """Hides whatever could be a password, in an address or a pipeline that may be mistyped."""
    text = re.sub(r"(?s)(^|:/+)?[^\s/:=]*:(?!/).*@", r"\1***@", text)
    return re.sub(r"""(?is)(pass\w*|pw\w*|token|key|secret|auth\w*)"?\s*(=|to ").*""", r"\1=***", text)


def frames(opened: Opened, folder_fps: float, every_s: float = 0.0) -> Iterator[TimedFrame]:
    """Of a source that is not live."""
    if opened.stored:
        return stored_frames(opened.stored, folder_fps, every_s)
    interval_s, count = 1 / rendered_drive.FPS, int(rendered_drive.DURATION_S * rendered_drive.FPS)
    return (
        TimedFrame(partial(rendered_drive.render, number / rendered_drive.FPS), interval_s) for number in range(count)
    )


def _exists(text: str) -> bool:
    """False too for what could not be a path, such as a long pipeline."""
    return os.path.exists(text)  # noqa: PTH110 - `Path.exists` raises for a name that is too long


def _kind(text: str) -> Kind:
    """Of anything but a file or a folder."""
    if text in (RENDERED, PUSHED):
        return "rendered" if text == RENDERED else "pushed"
    if re.fullmatch(_INDEX, text):
        return "index"
    if _exists(text) or text.startswith("/dev/"):  # it may be plugged in later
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
