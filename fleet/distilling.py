"""Made-up frames that carry one vehicle's learning over to the merged model.

Averaging the vehicles' weights dilutes what only one of them knows. So each vehicle's tip labels summaries that are
scattered around its averages, and the merged model learns from those as an update learns from frames.
"""

import numpy as np
import torch

from ..models.averages import Averages
from ..models.network import Tip
from ..models.schema import NO_LABEL
from ..train.adaptation.factory import LabelledFeatures
from ..train.adaptation.summaries import probabilities

OLD_SPREAD, OWN_SPREAD = 0.5, 1.0  # the most that is added of the difference between two scenes of each kind
NOISE = 0.4  # of each channel's deviation over the old scenes


def made_up_frames(tip: Tip, averages: Averages, old: np.ndarray, count: int, seed: int) -> LabelledFeatures:
    """As the factory's blocks summarise them. They have labels only for what the vehicle was taught."""
    random = np.random.default_rng(seed)
    rows = random.integers(len(averages.labels), size=count)
    change = _differences(old, count, OLD_SPREAD, random) + _differences(averages.summaries, count, OWN_SPREAD, random)
    change += NOISE * old.std(0) * random.standard_normal(change.shape, np.float32)
    probs = probabilities(tip, averages.summaries[rows] + change)
    labels = np.stack([probs[:, columns].argmax(1) for columns in tip.schema.columns.values()], 1)
    labels[~averages.taught[rows]] = NO_LABEL
    return LabelledFeatures(list(averages.factorys_summaries[rows] + change), labels)


def changed_by(tip: Tip, factorys: dict[str, np.ndarray], change: dict[str, np.ndarray]) -> Tip:
    """The same tip, with its last layers set to the factory's plus the change."""
    tip.load_state_dict(
        {name: torch.from_numpy(value + change[name]) for name, value in factorys.items()}, strict=False
    )
    return tip


def _differences(summaries: np.ndarray, count: int, spread: float, random: np.random.Generator) -> np.ndarray:
    first, second = random.integers(len(summaries), size=(2, count))
    return spread * random.random((count, 1), np.float32) * (summaries[first] - summaries[second])
