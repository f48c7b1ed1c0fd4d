"""Uncompressed pictures in the encodings of ROS's `sensor_msgs/Image`, as BGR bytes."""

import cv2
import numpy as np

from ..core.errors import RoadsceneError
from .images import to_eight_bits

_CHANNELS_AND_CONVERSION: dict[str, tuple[int, int | None]] = {
    "bgr": (3, None),
    "rgb": (3, cv2.COLOR_RGB2BGR),
    "bgra": (4, cv2.COLOR_BGRA2BGR),
    "rgba": (4, cv2.COLOR_RGBA2BGR),
    "mono": (1, cv2.COLOR_GRAY2BGR),
    # OpenCV names a Bayer pattern by its second row and column.
    "bayer_rggb": (1, cv2.COLOR_BayerBG2BGR),
    "bayer_bggr": (1, cv2.COLOR_BayerRG2BGR),
    "bayer_gbrg": (1, cv2.COLOR_BayerGR2BGR),
    "bayer_grbg": (1, cv2.COLOR_BayerGB2BGR),
}
_ENCODINGS = {  # bytes a value, channels, and OpenCV's conversion
    f"{name}{8 * size}": (size, *rest) for name, rest in _CHANNELS_AND_CONVERSION.items() for size in (1, 2)
}
_ENCODINGS |= {"8uc1": _ENCODINGS["mono8"], "8uc3": _ENCODINGS["bgr8"], "8uc4": _ENCODINGS["bgra8"]}
_ENCODINGS |= dict.fromkeys(("yuv422", "uyvy"), (1, 2, cv2.COLOR_YUV2BGR_UYVY))
_ENCODINGS |= dict.fromkeys(("yuv422_yuy2", "yuyv"), (1, 2, cv2.COLOR_YUV2BGR_YUY2))


def is_picture(encoding: str) -> bool:
    """Depth, such as 16UC1, is not."""
    return encoding.lower() in _ENCODINGS


def raw_to_bgr(data: object, encoding: str, width: int, height: int, step: int, big_endian: bool = False) -> np.ndarray:
    """`data` is any buffer, and `step` the bytes of a row with its padding."""
    if not is_picture(encoding):
        raise RoadsceneError(f"the encoding {encoding!r} is no picture; use one of: {', '.join(_ENCODINGS)}")
    size, channels, conversion = _ENCODINGS[encoding.lower()]
    content, row_bytes = np.frombuffer(data, np.uint8), width * channels * size  # pyright: ignore
    if min(width, height) < 2 or step < row_bytes or len(content) < step * height:
        raise RoadsceneError(f"{len(content)} bytes in rows of {step} are no {width} x {height} picture in {encoding}")
    rows = content[: step * height].reshape(height, step)[:, :row_bytes]
    if size == 2:
        rows = to_eight_bits(np.ascontiguousarray(rows).view(">u2" if big_endian else "<u2"))
    image = rows.reshape(height, width, channels)
    try:
        return image if conversion is None else cv2.cvtColor(image, conversion)
    except cv2.error as error:
        raise RoadsceneError(f"{width} x {height} is no size for a picture in {encoding}") from error
