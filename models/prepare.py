"""From a picture to the network's input. The trainer, the buffer and the daemon all come through here."""

import cv2
import numpy as np

PIXEL_MEAN = (123.675, 116.28, 103.53)  # ImageNet's, in RGB order
PIXEL_STD = (58.395, 57.12, 57.375)


def prepare(image: np.ndarray, size: int) -> np.ndarray:
    """BGR bytes of any shape to [size, size, 3]. Colour order and normalisation belong to the network."""
    if max(image.shape[:2]) <= 2 * size:
        return cv2.resize(image, (size, size), interpolation=cv2.INTER_LINEAR)
    # Sixteen samples a pixel: close to an area average, at a tenth of its cost from 1080p.
    doubled = cv2.resize(image, (2 * size, 2 * size), interpolation=cv2.INTER_LINEAR)
    return cv2.resize(doubled, (size, size), interpolation=cv2.INTER_AREA)
