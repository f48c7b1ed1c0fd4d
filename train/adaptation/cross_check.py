"""More evidence for a candidate whose gain looks real, but is too small for the held-out quarter to prove.

The frames that it trained on are parted into folds. Each fold tests a sibling, which is trained just as the candidate
was on all the other frames. The siblings are then thrown away.
"""

from collections.abc import Callable

import numpy as np

from ...core.storage import fingerprint
from ...models.network import Tip
from .factory import LabelledFeatures
from .gate import EvaluationSet, net_gains
from .summaries import probabilities, summarised

FOLDS = 3

Learn = Callable[[np.ndarray, np.ndarray], Tip]  # from summaries and labels


def crossed_gains(
    current: Tip, train: LabelledFeatures, new_count: int, held_out: LabelledFeatures, learn: Learn
) -> list[int]:
    """Each group's net gain. Only the first `new_count` frames of `train` are tested: `current` has seen the rest."""
    summaries = np.concatenate([summarised(current, part.features) for part in (train, held_out)])
    labels = np.concatenate([train.labels, held_out.labels])
    groups = sorted(set(train.groups[:new_count]), key=fingerprint)
    every_group = np.array([*train.groups, *held_out.groups])
    gains = []
    for fold in range(min(FOLDS, len(groups))):
        is_left_out = np.isin(every_group, groups[fold::FOLDS])
        sibling = learn(summaries[~is_left_out], labels[~is_left_out])
        rows = np.flatnonzero(is_left_out[:new_count])
        before, after = (probabilities(tip, summaries[rows]) for tip in (current, sibling))
        gains += net_gains(current.schema, EvaluationSet(labels[rows], before, every_group[rows].tolist()), after)
    return gains
