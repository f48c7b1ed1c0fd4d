"""Which image files a model has trained on, so that none of them is taken for evidence of what it still knows."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save

from ..core.storage import sha256_of
from . import manifest as files
from .manifest import ModelFolder


def image_keys(paths: Sequence[Path]) -> np.ndarray:
    """The first 60 bits of each file's SHA-256. They hold nothing of the picture."""
    return np.array([int(sha256_of(path)[:15], 16) for path in paths], np.int64)


def keys_as_file(keys: np.ndarray) -> bytes:
    return save({"keys": keys})


def trained_on(model: ModelFolder) -> np.ndarray:
    """Empty for a model that does not say."""
    return load_file(model.file(files.TRAINED_ON))["keys"] if model.has(files.TRAINED_ON) else image_keys([])
