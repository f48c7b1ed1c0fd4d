"""From a recorded message to a picture or a position, whichever of ROS's or Foxglove's encodings it is in."""

import base64
import math
from collections.abc import Callable
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np

from ...core.errors import RoadsceneError
from ..images import decode_image
from ..raw_pictures import is_picture, raw_to_bgr
from .containers import Message, Topic

Kind = Literal["raw", "compressed", "position", "video"]

_KINDS: dict[tuple[str, str], Kind] = {
    ("sensor_msgs", "Image"): "raw",
    ("sensor_msgs", "CompressedImage"): "compressed",
    ("sensor_msgs", "NavSatFix"): "position",
    ("foxglove", "RawImage"): "raw",
    ("foxglove", "CompressedImage"): "compressed",
    ("foxglove", "LocationFix"): "position",
    ("foxglove", "CompressedVideo"): "video",
    ("ffmpeg_image_transport_msgs", "FFMPEGPacket"): "video",
}
_DEPTH_FORMATS = ("16uc1", "32fc1", "compresseddepth")


class Picture(NamedTuple):
    image: Callable[[], np.ndarray] | None  # None for depth, or any other encoding that is no picture
    encoding: str
    stamp_ns: int  # 0 where the camera gave none


def kind_of(topic: Topic) -> Kind | None:
    parts = topic.type.replace(".", "/").split("/")
    return _KINDS.get((parts[0].replace("foxglove_msgs", "foxglove"), parts[-1]))


def picture_in(message: Message) -> Picture:
    def read(fields: Any) -> Picture:
        data = base64.b64decode(fields.data) if isinstance(fields.data, str) else fields.data
        if kind_of(message.topic) == "compressed":
            is_depth = any(name in fields.format.lower() for name in _DEPTH_FORMATS)
            image = partial(decode_image, bytes(data), "its picture")
            return Picture(None if is_depth else image, fields.format, _stamp_ns(fields))
        size = (fields.width, fields.height, fields.step)
        image = partial(raw_to_bgr, data, fields.encoding, *size, bool(getattr(fields, "is_bigendian", False)))
        return Picture(image if is_picture(fields.encoding) else None, fields.encoding, _stamp_ns(fields))

    return _read(message, read)


def position_in(message: Message) -> tuple[float, float] | None:
    """None while the receiver has no fix."""

    def read(fields: Any) -> tuple[float, float] | None:
        has_fix = not hasattr(fields, "status") or fields.status.status >= 0
        position = float(fields.latitude), float(fields.longitude)
        return position if has_fix and all(map(math.isfinite, position)) else None

    return _read(message, read)


def _read(message: Message, read: Callable[[Any], Any]) -> Any:
    try:
        return read(_decoder(message.topic)(message.data))
    except Exception as error:  # Each of the four decoders has errors of its own, with no narrower base class.
        raise RoadsceneError(f"it cannot be decoded as {message.topic.type} ({type(error).__name__})") from error


def _stamp_ns(fields: Any) -> int:
    stamp = fields.header.stamp if hasattr(fields, "header") else getattr(fields, "timestamp", None)
    seconds = getattr(stamp, "sec", getattr(stamp, "seconds", 0))
    return int(seconds) * 10**9 + sum(int(getattr(stamp, name, 0)) for name in ("nanosec", "nsec", "nanos"))


@cache
def _decoder(topic: Topic) -> Callable[[bytes], Any]:
    if topic.encoding == "json":
        return lambda data: _with_attributes(msgspec.json.decode(data))
    if topic.encoding == "protobuf":
        return _protobuf_decoder(topic)

    from rosbags.typesys import Stores, get_types_from_msg, get_typestore

    package, *_, name = topic.type.split("/")
    full_name = f"{package}/msg/{name}"
    types = get_typestore(Stores.ROS1_NOETIC if topic.encoding == "ros1" else Stores.ROS2_HUMBLE)
    if full_name not in types.types:
        described = get_types_from_msg(topic.schema.decode(), full_name)
        types.register({name: fields for name, fields in described.items() if name not in types.types})
    deserialize = types.deserialize_ros1 if topic.encoding == "ros1" else types.deserialize_cdr
    return lambda data: deserialize(data, full_name)


def _protobuf_decoder(topic: Topic) -> Callable[[bytes], Any]:
    from google.protobuf import descriptor_pb2, message_factory

    files = descriptor_pb2.FileDescriptorSet.FromString(topic.schema).file
    return message_factory.GetMessages(list(files))[topic.type].FromString


def _with_attributes(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return SimpleNamespace(**{name: _with_attributes(field) for name, field in value.items()})
