"""Undoes the way that a camera is mounted: rotation, then flip, then crop."""

import math

import cv2
import numpy as np

from ...data.images import to_jpeg
from ...models.prepare import prepare
from ..settings import MountSettings

PREVIEW_WIDTH = 720


class Mount:
    def __init__(self, settings: MountSettings) -> None:
        self.settings = settings
        self._is_square = not settings.rotate and not settings.flip and settings.crop == MountSettings().crop

    def prepare(self, image: np.ndarray, size: int) -> np.ndarray:
        """The network's input. One warp takes the place of `prepare`'s first resize, so it costs little."""
        if not self._is_square:
            width, height = self._corrected_size(image.shape[1], image.shape[0])
            image = self._warp(image, min(width, 2 * size), min(height, 2 * size))
        return prepare(image, size)

    def preview(self, image: np.ndarray) -> bytes:
        """The same view as a JPEG, for a person."""
        if not self._is_square:
            image = self._warp(image, *self._corrected_size(image.shape[1], image.shape[0]))
        return to_jpeg(image, PREVIEW_WIDTH)

    def aspect(self, width: int, height: int) -> float:
        """Width over height of that view, for a camera of this resolution."""
        width, height = self._corrected_size(width, height)
        return width / height

    def _upright_size(self, width: int, height: int) -> tuple[float, float]:
        """Of the largest level picture with no blank corner. It keeps the camera's proportions."""
        quarter_turns = round(self.settings.rotate / 90)
        if quarter_turns % 2:
            width, height = height, width
        tilt = math.radians(abs(self.settings.rotate - 90 * quarter_turns))
        scale = 1 / (math.cos(tilt) + math.sin(tilt) * max(width / height, height / width))
        return scale * width, scale * height

    def _corrected_size(self, width: int, height: int) -> tuple[int, int]:
        upright_width, upright_height = self._upright_size(width, height)
        left, top, right, bottom = self.settings.crop
        return max(round(upright_width * (right - left)), 1), max(round(upright_height * (bottom - top)), 1)

    def _warp(self, image: np.ndarray, width: int, height: int) -> np.ndarray:
        """Each step maps a point of the result back towards the camera's own picture."""
        left, top, right, bottom = self.settings.crop
        upright_width, upright_height = self._upright_size(image.shape[1], image.shape[0])
        mirror_x = -1 if self.settings.flip == "horizontal" else 1
        mirror_y = -1 if self.settings.flip == "vertical" else 1
        cos, sin = math.cos(math.radians(self.settings.rotate)), math.sin(math.radians(self.settings.rotate))

        to_pixel_centre = _scale_and_shift(1, 1, 0.5, 0.5)
        uncrop = _scale_and_shift((right - left) / width, (bottom - top) / height, left - 0.5, top - 0.5)
        unflip = _scale_and_shift(mirror_x * upright_width, mirror_y * upright_height, 0, 0)
        unrotate = np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])
        from_centre = _scale_and_shift(1, 1, (image.shape[1] - 1) / 2, (image.shape[0] - 1) / 2)
        matrix = from_centre @ unrotate @ unflip @ uncrop @ to_pixel_centre
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(image, matrix[:2], (width, height), flags=flags, borderMode=cv2.BORDER_REPLICATE)


def _scale_and_shift(scale_x: float, scale_y: float, shift_x: float, shift_y: float) -> np.ndarray:
    return np.array([[scale_x, 0, shift_x], [0, scale_y, shift_y], [0, 0, 1]])
