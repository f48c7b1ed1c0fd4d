"""Trunk features packed as bytes: a model's probes and a bundle's retention set."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors.numpy import load_file, save

from ..core.storage import write_atomic


class PackedFeatures(NamedTuple):
    values: np.ndarray  # int8 [count, tokens, channels]
    scale: np.ndarray  # float16 [count, 1, channels]
    labels: np.ndarray  # [count, attributes]; probes have no columns
    keys: np.ndarray | None = None  # of a retention set's image files; negative where the model trained on one

    @classmethod
    def pack(cls, features: np.ndarray, labels: np.ndarray | None = None) -> "PackedFeatures":
        scale = np.maximum(np.abs(features).max(1, keepdims=True) / 127, 1e-4).astype(np.float16)
        values = np.clip(np.rint(features / scale), -127, 127).astype(np.int8)
        return cls(values, scale, np.zeros((len(values), 0), np.int64) if labels is None else labels)

    @classmethod
    def load(cls, path: Path) -> "PackedFeatures":
        return cls(**load_file(path))

    def save(self, path: Path) -> None:
        write_atomic(path, save({name: array for name, array in self._asdict().items() if array is not None}))

    def unpack(self) -> np.ndarray:
        return np.multiply(self.values, self.scale, dtype=np.float16)
