"""Which buffered frames a person should label first."""

from collections.abc import Iterator

import numpy as np

from ...core.progress import track
from ...data.metrics import uncertainty
from ...engines.backend import Backend, LoadedTip
from ...models.familiarity import pooled
from ...models.manifest import ModelFolder
from ...train import selection
from .buffer import Buffer
from .features import features_of

_NEWEST_CONSIDERED = 5000

Guesses = dict[int, np.ndarray]  # by the hash of a frame's pooled features


def labelling_queue(
    buffer: Buffer, factory: ModelFolder, backend: Backend, tip: LoadedTip, budget: int, known: Guesses | None = None
) -> dict[int, np.ndarray]:
    """Frames that lack some answer, most useful first, each with the model's guess.

    The newest frames stand for the deployment, as CAL's targets. `known` keeps this tip's guesses for the next call.
    """
    done, known = buffer.labels.answered_in_full(factory.schema), {} if known is None else known
    cameras = {frame.id: frame.camera for frame in buffer.frames.listed()}

    def aligned(frames: list[int], description: str) -> Iterator[tuple[int, np.ndarray]]:
        for frame, features in features_of(
            buffer, track(frames, len(frames), description), backend, factory.architecture
        ):
            yield frame, features.astype(np.float32) - tip.shift_of(cameras.get(frame))

    candidates = [frame for frame in buffer.frames.with_picture() if frame not in done][-_NEWEST_CONSIDERED:]
    means = {frame: pooled(features) for frame, features in aligned(candidates, "reading")}
    if not means:
        return {}
    done_means = [pooled(features) for _, features in aligned(sorted(done)[-selection.MAX_TARGETS :], "reading")]
    pool, frames = np.stack(list(means.values())), list(means)
    keys = [hash(mean.tobytes()) for mean in pool]

    def doubt_of(rows: np.ndarray) -> np.ndarray:
        unknown = {frames[row]: keys[row] for row in rows if keys[row] not in known}
        for frame, features in aligned(list(unknown), "scoring"):
            known[unknown[frame]] = tip(features[None])[0]
        has_gone = np.zeros(sum(factory.schema.sizes))
        return uncertainty(factory.schema, np.stack([known.get(keys[row], has_gone) for row in rows]))

    rows = selection.near_and_unsure(pool, doubt_of, pool[-selection.MAX_TARGETS :], np.array(done_means), budget)
    return {frames[row]: known[keys[row]] for row in rows if keys[row] in known}
