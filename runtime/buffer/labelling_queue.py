"""Which buffered frames a person should label first."""

import numpy as np

from ...core.progress import track
from ...data.metrics import uncertainty
from ...engines.backend import Backend, LoadedTip
from ...models.manifest import ModelFolder
from ...train import selection
from .buffer import Buffer
from .features import features_of

_NEWEST_CONSIDERED = 5000


def labelling_queue(
    buffer: Buffer, factory: ModelFolder, backend: Backend, tip: LoadedTip, budget: int
) -> dict[int, np.ndarray]:
    """Frames that lack some answer, most useful first, each with the model's guess.

    The newest frames stand for the deployment, as CAL's targets.
    """
    done = buffer.labels.answered_in_full(factory.schema)
    cameras = {frame.id: frame.camera for frame in buffer.frames.listed()}
    candidates = [frame for frame in buffer.frames.with_picture() if frame not in done][-_NEWEST_CONSIDERED:]
    considered = [*candidates, *sorted(done)[-selection.MAX_TARGETS :]]

    guesses: dict[int, np.ndarray] = {}
    candidate_means, done_means = [], []
    progress = track(considered, len(considered), "scoring")
    for frame, unaligned in features_of(buffer, progress, backend, factory.architecture):
        features = unaligned - tip.shift_of(cameras.get(frame))
        if frame in done:
            done_means.append(features.mean(0, np.float32))
        else:
            candidate_means.append(features.mean(0, np.float32))
            guesses[frame] = tip(features[None].astype(np.float32))[0]
    if not guesses:
        return {}

    pool, frames = np.stack(candidate_means), list(guesses)
    doubt = uncertainty(factory.schema, np.stack(list(guesses.values())))
    rows = selection.near_and_unsure(pool, doubt, pool[-selection.MAX_TARGETS :], np.array(done_means), budget)
    return {frames[row]: guesses[frames[row]] for row in rows}
