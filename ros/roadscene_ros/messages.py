"""Between ROS's messages and the daemon's."""

from collections.abc import Iterator

import numpy as np
from diagnostic_msgs.msg import DiagnosticStatus, KeyValue
from sensor_msgs.msg import CompressedImage, Image
from std_msgs.msg import Header
from vision_msgs.msg import Classification, ObjectHypothesis

from roadscene.data.images import decode_image
from roadscene.data.raw_pictures import raw_to_bgr
from roadscene.runtime.messages import Reading, Status


def picture_of(message: Image | CompressedImage) -> np.ndarray:
    if isinstance(message, CompressedImage):
        return decode_image(bytes(message.data), "its picture")
    size = (message.width, message.height, message.step)
    return raw_to_bgr(message.data, message.encoding, *size, bool(message.is_bigendian))


def stamp_ns_of(header: Header) -> int | None:
    return header.stamp.sec * 10**9 + header.stamp.nanosec or None


def classification(header: Header, reading: Reading) -> Classification:
    """It has no result where the model is unsure or the frame is not valid."""
    results = [ObjectHypothesis(class_id=reading.label, score=reading.confidence)] if reading.label else []
    return Classification(header=header, results=results)


def diagnostics(node: str, status: Status, unreadable: dict[str, str]) -> Iterator[DiagnosticStatus]:
    """`unreadable` says, by camera, why its last message was no picture."""
    problems = "; ".join(f"{part}: {reason}" for part, reason in status.troubles.items())
    figures = {"model": status.model, "backend": status.backend, "update": status.update.stage or status.update.state}
    figures |= {"buffered frames": status.buffer.frames, "labelled frames": status.buffer.labelled}
    yield _status(f"{node}: daemon", DiagnosticStatus.WARN, problems, figures)
    for name, camera in status.cameras.items():
        problem = unreadable.get(name) or camera.detail or ("it has sent no picture yet" if not camera.frames else "")
        figures = {"state": camera.state, "rate": camera.rate, "dropped": camera.drops}
        figures |= {"median latency, ms": camera.latency_ms.get("p50"), "unfamiliar share": camera.shares.unfamiliar}
        yield _status(f"{node}: camera {name}", DiagnosticStatus.ERROR, problem, figures)


def _status(name: str, level_if_bad: bytes, problem: str, figures: dict[str, object]) -> DiagnosticStatus:
    values = [KeyValue(key=key, value=str(value)) for key, value in figures.items()]
    level = level_if_bad if problem else DiagnosticStatus.OK
    return DiagnosticStatus(level=level, name=name, message=problem or "ok", hardware_id="roadscene", values=values)
