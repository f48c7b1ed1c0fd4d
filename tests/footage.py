"""Videos and bags of the tiny pictures, written by other projects' libraries."""

import os

import av
import cv2
import numpy as np
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_typestore
from support import picture

START_NS, STEP_NS, FRAMES = 1_700_000_000 * 10**9, 100_000_000, 20
ROS2_FORMS = {
    "sqlite": {},
    "mcap": {"storage_plugin": rosbag2.StoragePlugin.MCAP},
    "sqlite, each message compressed": {"mode": rosbag2.CompressionMode.MESSAGE},
    "sqlite, the file compressed": {"mode": rosbag2.CompressionMode.FILE},
}


def write_video(path, frames, codec="libx264", **options):
    with av.open(os.fsdecode(path), "w", format={".MTS": "mpegts"}.get(path.suffix)) as container:
        quiet = {"x265-params": "log-level=none"} if codec == "libx265" else {}
        stream = container.add_stream(codec, 25, options={"g": "25", **quiet, **options})
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        for image in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "bgr24")))
        container.mux(stream.encode())
    return path


def ros_messages(types, first=0):
    """A raw camera that sees red, a JPEG one that sees blue, depth, and a position."""
    kinds = {
        name.rpartition("/")[2]: kind for name, kind in types.types.items() if name.startswith(("sensor", "std_m"))
    }
    for number in range(first, first + FRAMES):
        at_ns = START_NS + number * STEP_NS
        stamp = types.types["builtin_interfaces/msg/Time"](*divmod(at_ns, 10**9))
        header = kinds["Header"](*[0] * ("seq" in kinds["Header"].__annotations__), stamp, "camera")
        status = kinds["NavSatStatus"](0, 1)
        yield "/fix", at_ns, kinds["NavSatFix"](header, status, 48.0, 11.0 + number / 1000, 0, np.zeros(9), 0)
        rgb = picture("red", seed=number)[..., ::-1].ravel()
        yield "/front/image_raw", at_ns, kinds["Image"](header, 72, 96, "rgb8", 0, 288, rgb)
        jpeg = cv2.imencode(".jpg", picture("blue", seed=number))[1].ravel()
        yield "/rear/image/compressed", at_ns, kinds["CompressedImage"](header, "jpeg", jpeg)
        yield "/depth", at_ns, kinds["Image"](header, 4, 4, "16UC1", 0, 8, np.zeros(32, np.uint8))


def write_bag(path, form, first=0):
    is_ros1 = form.startswith("ros1")
    types = get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.ROS2_HUMBLE)
    if is_ros1:
        writer = rosbag1.Writer(path)
        writer.chunk_threshold = 50_000
        if form != "ros1":
            writer.set_compression(rosbag1.Writer.CompressionFormat[form.split()[1]])
    else:
        how = dict(ROS2_FORMS[form])
        mode = how.pop("mode", None)
        writer = rosbag2.Writer(path, version=8, **how)
        if mode:
            writer.set_compression(mode, rosbag2.CompressionFormat.ZSTD)
    serialize, connections = types.serialize_ros1 if is_ros1 else types.serialize_cdr, {}
    with writer:
        for topic, at_ns, message in ros_messages(types, first):
            if topic not in connections:
                connections[topic] = writer.add_connection(topic, message.__msgtype__, typestore=types)
            writer.write(connections[topic], at_ns + 5, serialize(message, message.__msgtype__))
    return path
