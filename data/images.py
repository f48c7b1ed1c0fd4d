"""Image files, and the folders that hold them."""

import re
from pathlib import Path

import cv2
import numpy as np

from ..core.errors import RoadsceneError

IMAGE_SUFFIXES = frozenset({".bmp", ".jpe", ".jpeg", ".jfif", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"})
MAX_IMAGE_BYTES = 128 << 20
_JPEG_START, _JPEG_SCAN, _JPEG_END = b"\xff\xd8", b"\xda", b"\xff\xd9"


def read_image(path: Path) -> np.ndarray:
    """Upright BGR bytes."""
    try:
        if path.stat().st_size > MAX_IMAGE_BYTES:
            raise RoadsceneError(f"{path} is over the 128 MiB limit for an image")
        content = path.read_bytes()
        image = None if _is_cut_jpeg(content) else cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR)
    except OSError as error:
        raise RoadsceneError(f"cannot read the image {path}: {error.strerror}") from error
    except cv2.error:
        image = None
    if image is None:
        raise RoadsceneError(f"{path} is damaged, too large or not an image; replace or remove it")
    return image


def to_png(frame: np.ndarray) -> bytes:
    """Lossless, so that a stored frame gives the tensor that the live one gave."""
    return cv2.imencode(".png", frame)[1].tobytes()


def to_jpeg(image: np.ndarray, width: int) -> bytes:
    """For a person to look at."""
    size = (width, max(width * image.shape[0] // image.shape[1], 1))
    return cv2.imencode(".jpg", cv2.resize(image, size), [cv2.IMWRITE_JPEG_QUALITY, 80])[1].tobytes()


def from_png(png: bytes) -> np.ndarray:
    """Of a picture that `to_png` wrote."""
    return np.asarray(cv2.imdecode(np.frombuffer(png, np.uint8), cv2.IMREAD_COLOR))


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def files_in(folder: Path) -> list[Path]:
    """Every visible file below a folder, with frame2 before frame10."""
    found = []
    for path in sorted(folder.iterdir(), key=_natural_order):
        if not path.name.startswith((".", "__MACOSX")):
            found += files_in(path) if path.is_dir() else [path]
    return found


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
