"""Video files, through FFmpeg's libraries, which say what they could not decode."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timezone
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from ..core.errors import RoadsceneError
from .timed_frame import Complain, TimedFrame, believable_interval

if TYPE_CHECKING:
    import av
    from av.container import InputContainer

VIDEO_SUFFIXES = {".264", ".265", ".3gp", ".asf", ".avi", ".flv", ".h264", ".h265", ".hevc", ".m2ts", ".m4v", ".mjpeg"}
VIDEO_SUFFIXES |= {".mjpg", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".mxf", ".ogv", ".ts", ".webm", ".wmv"}
_PLAYLISTS = {"concat", "dash", "hls"}  # formats that would lead FFmpeg to other files
_INDEXED = {"matroska", "mp4"}
_LONGEST_GAP_S = 3600  # a longer step in the timestamps is a new clock, and no pause
_KEY_FRAME_SLACK = 1.05  # at 29.97 fps, a key frame "every second" comes a little late
_MOST_PACKETS_AHEAD = 1000

_LeftOut = Literal["DEFAULT", "NONREF", "NONKEY"]  # nothing, frames that no other refers to, or all but key frames


def video_frames(path: Path, complain: Complain, every_s: float = 0.0, from_s: float = 0.0) -> Iterator[TimedFrame]:
    """All that can be decoded. With `every_s`, it may leave out frames, as long as about one comes in that time."""
    with _opened(path) as container, _decoding_on_threads(container):
        stream = container.streams.video[0]
        usual_s = believable_interval(1 / float(stream.average_rate or stream.guessed_rate or 30))
        started_ns = _creation_time_ns(container)
        damage, origin_s = _Damage(), _seek(container, from_s) if from_s else None
        number, seconds, before_s = -1, 0.0, None
        for frame in _decoded(container, every_s, damage):
            step_s = 0.0 if frame.time is None or before_s is None else frame.time - before_s
            interval_s = believable_interval(step_s, usual_s)
            if number >= 0:
                seconds += step_s if interval_s < step_s < _LONGEST_GAP_S else interval_s
            elif origin_s is not None and frame.time is not None:
                seconds = frame.time - origin_s
            number = max(number + 1, round(seconds / usual_s)) if every_s or from_s else number + 1
            stamp_ns = None if started_ns is None else started_ns + round(seconds * 1e9)
            yield TimedFrame(partial(_upright_bgr, frame), interval_s, number, seconds, stamp_ns)
            before_s, damage.seconds = frame.time, seconds
        if number < 0:
            raise RoadsceneError(f"{path} is damaged: none of its frames can be decoded")
        if damage.packets < stream.frames - 1 and not from_s:
            damage.note(stream.frames - damage.packets)
        if damage.frames:
            complain(f"{path} is damaged from {damage.first_s:.1f} s; {damage.frames} of its frames are lost or spoilt")


def claimed_length(path: Path) -> tuple[int, float]:
    """Frames and seconds, by its header, which may be wrong or silent."""
    with suppress(RoadsceneError), _opened(path) as container:
        return container.streams.video[0].frames, (container.duration or 0) / 1e6
    return 0, 0.0


class _Damage:
    def __init__(self) -> None:
        self.packets = self.frames = 0  # that were read, and that are lost
        self.seconds = self.first_s = 0.0  # of the last good frame, and of the last before the first fault

    def note(self, frames: int = 1) -> None:
        if not self.frames:
            self.first_s = self.seconds
        self.frames += frames


def _opened(path: Path) -> "InputContainer":
    import av

    # Python 3.10 cannot have PyAV 19, and before that version a tag that is not UTF-8 is an error by default.
    lenient: dict[str, Any] = {"metadata_errors": "replace"} if int(av.__version__.partition(".")[0]) < 19 else {}
    try:
        container = av.open(f"file:{path.resolve()}", options={"protocol_whitelist": "file"}, **lenient)
    except av.FFmpegError as error:
        raise RoadsceneError(f"{path} is damaged, or is no video, image or recording ({error.strerror})") from error
    streams = container.streams.video
    if not streams or streams[0].codec_context is None or container.format.name in _PLAYLISTS:
        container.close()
        raise RoadsceneError(f"{path} holds no video that can be decoded")
    return container


@contextmanager
def _decoding_on_threads(container: "InputContainer") -> Iterator[None]:
    """It stops the threads before the decoder is freed, which an older PyAV does with Python's lock held.

    A thread that logs needs that lock once torchvision has switched PyAV's log on, so both would wait for ever.
    """
    decoder = container.streams.video[0].codec_context
    decoder.thread_type = "AUTO"
    try:
        yield
    finally:
        decoder.flush_buffers()


def _seek(container: "InputContainer", seconds: float) -> float | None:
    """To a key frame before that time. Returns the stamp of the file's start, or None where it stays at the start.

    Only formats with an index land where they are told.
    """
    import av

    stream = container.streams.video[0]
    if stream.start_time is None or stream.time_base is None or not _INDEXED & set(container.format.name.split(",")):
        return None
    with suppress(av.FFmpegError):
        container.seek(stream.start_time + int(seconds / stream.time_base), stream=stream)
    return float(stream.start_time * stream.time_base)


def _decoded(container: "InputContainer", every_s: float, damage: _Damage) -> "Iterator[av.VideoFrame]":
    import av

    decoder = container.streams.video[0].codec_context
    for packets, left_out in _packet_runs(container, every_s, damage):
        decoder.skip_frame = left_out
        for packet in packets:
            try:
                frames = decoder.decode(packet)
            except av.FFmpegError:
                damage.note()
                continue
            for frame in frames:
                if frame.is_corrupt:
                    damage.note()
                yield frame


def _packet_runs(
    container: "InputContainer", every_s: float, damage: _Damage
) -> "Iterator[tuple[list[av.Packet], _LeftOut]]":
    """Packets, with the kind of frame that the decoder may leave out of them.

    Where the next key frame comes within `every_s`, nothing between the two is needed. That is most of the work.
    """
    run: list[av.Packet] = []  # from a key frame on
    for packet in _packets(container, damage):
        if not every_s or packet.pts is None:  # as the last packet's is
            if run:
                yield run, "NONREF"
            yield [packet], "DEFAULT"
            run = []
            continue
        ticks = packet.pts - (run[0].pts or 0) if run else 0
        is_soon = 0 <= ticks * packet.time_base <= every_s * _KEY_FRAME_SLACK
        if packet.is_keyframe or len(run) >= _MOST_PACKETS_AHEAD:
            yield run, "NONKEY" if is_soon and packet.is_keyframe else "NONREF"
            run = []
        run.append(packet)


def _packets(container: "InputContainer", damage: _Damage) -> "Iterator[av.Packet]":
    """The last is empty, and makes the decoder give up the frames that it holds."""
    import av

    stream = container.streams.video[0]
    try:
        for packet in container.demux(stream):
            damage.packets += packet.size > 0
            yield packet
    except av.FFmpegError:
        damage.note()
        yield av.Packet()


def _upright_bgr(frame: "av.VideoFrame") -> np.ndarray:
    image = frame.to_ndarray(format="bgr24")
    return np.ascontiguousarray(np.rot90(image, round(frame.rotation / 90))) if frame.rotation else image


def _creation_time_ns(container: "InputContainer") -> int | None:
    with suppress(KeyError, ValueError):
        created = datetime.fromisoformat(container.metadata["creation_time"].replace("Z", "+00:00"))
        return round(created.replace(tzinfo=created.tzinfo or timezone.utc).timestamp()) * 10**9
    return None
