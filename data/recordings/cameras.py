"""A recording's image topics as cameras."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from ...core.errors import RoadsceneError
from ...core.progress import warn_once
from ...models.schema import canonical
from ..timed_frame import LONGEST_INTERVAL_S, SHORTEST_INTERVAL_S, Complain, TimedFrame, believable_interval
from .containers import Message, messages_in
from .decoding import Picture, kind_of, picture_in, position_in
from .names import camera_name

POSITION_GOOD_FOR_NS = 5 * 10**9


@dataclass
class _Camera:
    name: str
    seconds: float  # of its newest frame, from the start of the recording
    logged_ns: int
    stamp_ns: int
    frames: int = 0
    damaged: int = 0


def recorded_frames(recording: Path, complain: Complain, topics: Collection[str] = ()) -> Iterator[TimedFrame]:
    """Every camera's frames, as they were logged. `topics` picks some, by the topic's name or the camera's."""
    wanted = {canonical(topic) for topic in topics}
    cameras: dict[str, _Camera] = {}
    others: dict[str, str] = {}  # why each is passed over, by topic
    position, position_ns, first_ns = None, 0, None
    for message in messages_in(recording, complain):
        topic, kind = message.topic.name, kind_of(message.topic)
        first_ns = message.logged_ns if first_ns is None else first_ns
        if kind is None or topic in others:
            continue
        if kind == "position":
            position, position_ns = _position_or_none(message), message.logged_ns
        elif wanted and not wanted & {canonical(topic), camera_name(topic)}:
            others[topic] = "not asked for"
        elif kind == "video":
            others[topic] = "a video stream, which is not read"
            warn_once(f"{recording}: passing over {topic}, which is {others[topic]}")
        elif picture := _picture_or_none(message, recording, complain):
            if picture.image is None:
                others[topic] = f"{picture.encoding.strip()}, which is no picture"
                warn_once(f"{recording}: passing over {topic}, which holds {others[topic]}")
                continue
            if topic not in cameras:
                name = camera_name(topic, [camera.name for camera in cameras.values()])
                seconds = max(message.logged_ns - first_ns, 0) / 1e9
                cameras[topic] = _Camera(name, seconds, message.logged_ns, picture.stamp_ns)
            frame = _next_frame(cameras[topic], message, picture, partial(_complain_of, recording, topic, complain))
            is_recent = abs(message.logged_ns - position_ns) <= POSITION_GOOD_FOR_NS
            yield frame._replace(position=position if is_recent else None, logged_ns=message.logged_ns)

    found = {name for topic in cameras for name in (canonical(topic), camera_name(topic))}
    missing = [topic for topic in topics if canonical(topic) not in found]
    if missing or not cameras:
        listed = [*cameras, *(f"{topic} ({why})" for topic, why in others.items())]
        problem = f"{recording} has no pictures{' on ' if missing else ''}{', '.join(missing)}"
        problem += f"; its image topics are: {', '.join(listed) or 'none'}"
        if not cameras:
            raise RoadsceneError(problem)
        complain(problem)


def _next_frame(camera: _Camera, message: Message, picture: Picture, complain: Complain) -> TimedFrame:
    """Time goes by the camera's own stamps where they make sense, since messages are logged in bursts."""
    stamped_s, logged_s = (picture.stamp_ns - camera.stamp_ns) / 1e9, (message.logged_ns - camera.logged_ns) / 1e9
    camera.seconds += stamped_s if SHORTEST_INTERVAL_S <= stamped_s <= LONGEST_INTERVAL_S else max(logged_s, 0)
    camera.stamp_ns, camera.logged_ns = picture.stamp_ns, message.logged_ns
    camera.frames += 1

    def image() -> np.ndarray | None:
        try:
            return picture.image and picture.image()
        except RoadsceneError as error:
            camera.damaged += 1
            if camera.damaged == 1:
                complain(str(error))
            return None

    interval_s, stamp_ns = believable_interval(stamped_s, logged_s), picture.stamp_ns or message.logged_ns
    return TimedFrame(image, interval_s, camera.frames - 1, camera.seconds, stamp_ns, camera.name)


def _picture_or_none(message: Message, recording: Path, complain: Complain) -> Picture | None:
    try:
        return picture_in(message)
    except RoadsceneError as error:
        _complain_of(recording, message.topic.name, complain, str(error))
        return None


def _position_or_none(message: Message) -> tuple[float, float] | None:
    try:
        return position_in(message)
    except RoadsceneError:
        return None


def _complain_of(recording: Path, topic: str, complain: Complain, problem: str) -> None:
    complain(f"{recording}: passing over a message on {topic}: {problem}")
