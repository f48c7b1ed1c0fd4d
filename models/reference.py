"""The FP32 outputs that a model is stored with, and how far an engine may stray from them."""

from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from safetensors.numpy import load_file, save

from ..core.storage import write_atomic

Precision = Literal["fp32", "fp16", "int8"]

FEATURE_TOLERANCE: dict[Precision, float] = {"fp32": 0.002, "fp16": 0.03, "int8": 0.25}  # relative, for each frame
PROBABILITY_TOLERANCE: dict[Precision, float] = {"fp32": 0.002, "fp16": 0.02, "int8": 0.05}


class Reference(NamedTuple):
    frames: np.ndarray
    features: np.ndarray  # of the frames, then some probes
    probs: np.ndarray  # of the features

    @classmethod
    def load(cls, path: Path) -> "Reference":
        return cls(**load_file(path))

    def save(self, path: Path) -> None:
        write_atomic(path, save(self._asdict()))

    def feature_error(self, features: np.ndarray) -> float:
        expected = self.features[: len(self.frames)]
        relative_errors = np.linalg.norm(features - expected, axis=(1, 2)) / np.linalg.norm(expected, axis=(1, 2))
        return float(relative_errors.max())

    def probability_error(self, probs: np.ndarray) -> float:
        return float(np.abs(probs - self.probs).max())
