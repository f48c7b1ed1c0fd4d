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
        with buffer.db.writing():
            for frame, values in computed.items():
                buffer.set_features(frame, backend.features_key, values)
        computed.clear()

    for frame in frames:
        values = buffer.features(frame, backend.features_key)
        if values is None:
            png = buffer.picture(frame)
            picture = from_png(png) if png else None
            if picture is None:
                continue
            values = computed[frame] = (
                backend.trunk(prepare(picture, architecture.size)[None]).astype(np.float16).tobytes()
            )
        if len(computed) >= _WRITTEN_TOGETHER:
            store()
        features = np.frombuffer(values, np.float16).reshape(architecture.feature_shape)
        if np.isfinite(features).all():
            yield frame, features
    if computed:
        store()
