"""Buffered frames as a model sees them."""

from collections.abc import Iterable, Iterator

import numpy as np

from ...data.images import from_png
from ...engines.backend import Backend
from ...models.manifest import Architecture
from ...models.prepare import prepare
from .buffer import Buffer

_WRITTEN_TOGETHER = 32


def features_of(
    buffer: Buffer, frames: Iterable[int], backend: Backend, architecture: Architecture
) -> Iterator[tuple[int, np.ndarray]]:
    """What is missing, or came from another trunk, is computed and stored. A frame that has gone is left out."""
    computed: dict[int, bytes] = {}

    def store() -> None:
        for frame, float16 in computed.items():
            buffer.frames.set_features(frame, backend.features_key, float16)

    for frame in frames:
        float16 = buffer.frames.features(frame, backend.features_key)
        if float16 is None and (png := buffer.frames.picture(frame)):
            float16 = computed[frame] = computed_features(png, backend, architecture)
        float16 = float16 or buffer.frames.features_in_any_precision(frame, backend.features_key)
        if float16 is None:
            continue
        if len(computed) >= _WRITTEN_TOGETHER:
            buffer.db.write(store)
            computed.clear()
        features = np.frombuffer(float16, np.float16).reshape(architecture.feature_shape)
        if np.isfinite(features).all():
            yield frame, features
    if computed:
        buffer.db.write(store)


def computed_features(png: bytes, backend: Backend, architecture: Architecture) -> bytes:
    return backend.trunk(prepare(from_png(png), architecture.size)[None]).astype(np.float16).tobytes()
