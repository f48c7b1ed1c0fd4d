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
        if float16 is None:
            png = buffer.frames.picture(frame)
            if png is None:
                continue
            prepared = prepare(from_png(png), architecture.size)
            float16 = computed[frame] = backend.trunk(prepared[None]).astype(np.float16).tobytes()
        if len(computed) >= _WRITTEN_TOGETHER:
            buffer.db.write(store)
            computed.clear()
        features = np.frombuffer(float16, np.float16).reshape(architecture.feature_shape)
        if np.isfinite(features).all():
            yield frame, features
    if computed:
        buffer.db.write(store)
