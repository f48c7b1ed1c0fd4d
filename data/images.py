"""Image files, and the folders that hold them."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

import cv2
import numpy as np

from ..core.errors import RoadsceneError
from ..core.progress import warn_once

IMAGE_SUFFIXES = frozenset({".bmp", ".jpe", ".jpeg", ".jfif", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"})
MAX_IMAGE_BYTES = 128 << 20
_JPEG_START, _JPEG_SCAN, _JPEG_END = b"\xff\xd8", b"\xda", b"\xff\xd9"


def read_image(path: Path) -> np.ndarray:
    """Upright BGR bytes."""
    try:
        if path.stat().st_size > MAX_IMAGE_BYTES:
            raise RoadsceneError(f"{path} is over the 128 MiB limit for an image")
        content = path.read_bytes()
    except OSError as error:
        raise RoadsceneError(f"cannot read the image {path}: {error.strerror}") from error
    return decode_image(content, str(path))


def decode_image(content: bytes, name: str) -> np.ndarray:
    flags = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH
    try:
        image = None if _is_cut_jpeg(content) else cv2.imdecode(np.frombuffer(content, np.uint8), flags)
    except cv2.error:
        image = None
    if image is None:
        raise RoadsceneError(f"{name} is damaged, too large or not an image; replace or remove it")
    if image.dtype not in (np.uint8, np.uint16):
        raise RoadsceneError(f"{name} holds {image.dtype} values; save it with 8 or 16 bits")
    return image if image.dtype == np.uint8 else to_eight_bits(image)


def to_eight_bits(values: np.ndarray) -> np.ndarray:
    """Cameras put 10, 12 or 14 bits in 16, and do not say so. The brightest value tells which."""
    brightest = int(values.max())
    bits = next(bits for bits in (8, 10, 12, 14, 16) if brightest < 1 << bits)
    if bits < 16:
        warn_once(f"a 16-bit picture uses only {bits} bits, and is read so; if it is just very dark, save it with 8")
    return (values >> (bits - 8)).astype(np.uint8)


def to_png(frame: np.ndarray) -> bytes:
    """Lossless, so that a stored frame gives the tensor that the live one gave."""
    return cv2.imencode(".png", frame)[1].tobytes()


def to_jpeg(image: np.ndarray, width: int, aspect: float | None = None) -> bytes:
    """For a person to look at. It is no higher than twice `width`. `aspect` is in place of the image's own."""
    shape = aspect or float(image.shape[1] / image.shape[0])
    height = min(width / shape, 2 * width)
    size = max(round(height * shape), 1), max(round(height), 1)
    how = cv2.INTER_AREA if size[0] < image.shape[1] else cv2.INTER_LINEAR
    return cv2.imencode(".jpg", cv2.resize(image, size, interpolation=how), [cv2.IMWRITE_JPEG_QUALITY, 80])[1].tobytes()


def from_png(png: bytes) -> np.ndarray:
    """Of a picture that `to_png` wrote."""
    return np.asarray(cv2.imdecode(np.frombuffer(png, np.uint8), cv2.IMREAD_COLOR))


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def files_in(folder: Path, is_whole: Callable[[Path], bool] = lambda _: False) -> list[Path]:
    """Every visible file below a folder, with frame2 before frame10. A folder that `is_whole` counts as a file."""
    visited = set()  # links can lead to one folder again and again

    def below(parent: Path) -> Iterator[Path]:
        visited.add(parent.resolve())
        for path in sorted(parent.iterdir(), key=_natural_order):
            if path.name.startswith((".", "__MACOSX")):
                continue
            if not path.is_dir() or is_whole(path):
                yield path
            elif path.resolve() not in visited and not folder.resolve().is_relative_to(path.resolve()):
                yield from below(path)

    return list(below(folder))


def images_in(folder: Path) -> list[Path]:
    images = [path for path in files_in(folder) if is_image(path)]
    if not images:
        raise RoadsceneError(f"{folder} holds no images")
    return images


def _is_cut_jpeg(content: bytes) -> bool:
    """OpenCV 4 would make up the missing part. Headers are stepped over, since they may hold a whole thumbnail."""
    if not content.startswith(_JPEG_START):
        return False
    at = len(_JPEG_START)
    while content[at : at + 1] == b"\xff" and content[at + 1 : at + 2] not in (b"\xff", _JPEG_SCAN):
        at += 2 + int.from_bytes(content[at + 2 : at + 4], "big")
    return content.find(_JPEG_END, at) < 0


def _natural_order(path: Path) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name)
