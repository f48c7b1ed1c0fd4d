"""Simulated cameras, as functions from one BGR picture to another."""

from collections.abc import Callable

import cv2
import numpy as np

Camera = Callable[[np.ndarray], np.ndarray]


def _bytes(values: np.ndarray) -> np.ndarray:
    return np.clip(values, 0, 255).astype(np.uint8)


def monochrome(image: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_BGR2GRAY), cv2.COLOR_GRAY2BGR)


def washed_out(image: np.ndarray) -> np.ndarray:
    return _bytes(0.3 * image + 0.3 * monochrome(image) + 60)


def noisy(image: np.ndarray) -> np.ndarray:
    return _bytes(image + np.random.default_rng(int(image.sum())).normal(0, 10, image.shape))


def vignetted_and_sharpened(image: np.ndarray) -> np.ndarray:
    y, x = _coordinates(image)
    sharpened = 2.5 * image - 1.5 * cv2.GaussianBlur(image, (0, 0), 1.5)
    return _bytes(sharpened * (1 - 0.4 * (x**2 + y**2))[..., None])


def fisheye(image: np.ndarray) -> np.ndarray:
    y, x = _coordinates(image)
    stretch = 0.75 + 0.35 * (x**2 + y**2)
    height, width = image.shape[:2]
    return cv2.remap(image, (x * stretch + 1) * width / 2, (y * stretch + 1) * height / 2, cv2.INTER_LINEAR)


def compressed(image: np.ndarray) -> np.ndarray:
    return cv2.imdecode(cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 15])[1], cv2.IMREAD_COLOR)


def _coordinates(image: np.ndarray) -> list[np.ndarray]:
    """From -1 to 1, down and across."""
    return np.meshgrid(*(np.linspace(-1, 1, size, dtype=np.float32) for size in image.shape[:2]), indexing="ij")


# Alignment was developed on the first kinds alone, and is scored on the second.
TUNED_ON: dict[str, Camera] = {
    "washed out": washed_out,
    "noisy": noisy,
    "vignetted and sharpened": vignetted_and_sharpened,
    "red and blue swapped": lambda image: image[..., ::-1].copy(),
}
SCORED_ON: dict[str, Camera] = {
    "tint": lambda image: _bytes(image * np.array([0.65, 1.0, 1.25])),
    "gamma": lambda image: _bytes(255 * (image / 255) ** 0.5),
    "softness": lambda image: cv2.GaussianBlur(image, (0, 0), 1.5),
    "monochrome": monochrome,
    "fisheye": fisheye,
    "compression": compressed,
}
