"""Why a camera gives nothing usable, in words that end with the mend."""

import os
import re
from pathlib import Path

import msgspec

from .sources import Source, without_secrets


class Problem(msgspec.Struct, frozen=True, tag=True):
    reason: str  # as published
    detail: str


def no_signal(detail: str) -> Problem:
    return Problem("no_signal", detail)


ENDED = Problem("ended", "its recording has ended")
COVERED = Problem("covered", "its picture is blank; uncover the lens")
FROZEN = Problem("frozen", "it repeats one picture; restart the camera")
UNRECOGNISED = Problem("unrecognised", "its picture is no road scene; check its aim, its focus and its lens")
LATE = Problem("late", "its frames arrive faster than this machine decodes them; lower its resolution or frame rate")
NO_ANSWER = no_signal("it has not answered yet; if this lasts, check its power, its address and the network")
UNEXPLAINED = no_signal("it gives no video; check its address and its settings")
SILENT = no_signal("it has stopped sending frames; check its power and its cable")

# What FFmpeg and GStreamer log, and what that means. Their own words may hold the password.
_LOGGED = {
    r"\b401 |Unauthorized|Not authorized": "it refused the user name or password; correct them in its address",
    r"\b403 |Forbidden": "it forbids this user to see the stream; check the camera's accounts",
    r"\b404 |Not [fF]ound \(404|reported: Not found": "it has no stream at that path; correct its address",
    r"Connection refused": "it refused the connection; check that it has started, and its port",
    r"No route to host|Network is unreachable": "it cannot be reached; check its power and the network",
    r"Failed to resolve": "its host name is unknown; correct its address",
    r"Protocol not found": "its address starts with an unknown protocol; write it like rtsp://HOST/PATH",
    r"Invalid data found": "what it sends is no video that FFmpeg reads; check its address and its format",
    r"cannot find appsink": "GStreamer could not build its pipeline; check each name in it, and end it with appsink",
}
_GSTREAMER_ERROR = re.compile(r"Error opening bin: (.*)|module (\S+ reported: .*)")


def diagnose(source: Source, log: str, gave_frames: bool) -> Problem:
    """After a camera failed to open or stopped. `log` is what OpenCV and its libraries printed meanwhile."""
    if gave_frames:
        return no_signal("its stream ended; check its power and its cable")
    if source.kind in ("index", "device"):
        return no_signal(_device_problem(source))
    for pattern, meaning in _LOGGED.items():
        if re.search(pattern, log):
            return no_signal(meaning)
    if error := _GSTREAMER_ERROR.search(log):
        said = without_secrets(error[1] or error[2]).rstrip(". ")
        return no_signal(f"GStreamer says: {said}; try the pipeline with gst-launch-1.0")
    return UNEXPLAINED


def _device_problem(source: Source) -> str:
    path = Path(f"/dev/video{source.address}" if source.kind == "index" else source.address)
    if not path.exists():
        return f"there is no {path}; plug the camera in"
    if not os.access(path, os.R_OK | os.W_OK):
        return f"this user may not open {path}; add the user to the `video` group"
    return f"{path} gives no video; check that no other program holds it, and that its USB bus is not full"
