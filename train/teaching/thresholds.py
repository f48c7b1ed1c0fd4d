"""Where a head draws its lines: between missing a rare class and raising false alarms."""

import numpy as np

DEFAULT_POINTS = 2.0
_STRENGTHS = np.linspace(-0.75, 1.25, 41)
_FEWEST_IMAGES = 3
_SOFTNESS = 0.2  # logits; near ties count in part, or single images would decide


def shift_for_rare_classes(logits: np.ndarray, truth: np.ndarray, shares: np.ndarray, points: float) -> np.ndarray:
    """What to add to one attribute's logits, for the best mean recall that costs at most `points` of accuracy.

    `truth` is probabilities on held-out images, and `shares` the classes' shares in the pool. The shift is a multiple
    of minus their logarithms (Menon et al., 2021), so there is one number to fit, and few images suffice.
    """
    rarity = -np.log(shares + 1e-4)
    rarity -= rarity.min()
    is_present = truth.sum(0) >= 1
    if np.sum(truth.sum(0) >= _FEWEST_IMAGES) < 2:  # nothing shows what a shift would win or cost
        return np.zeros_like(rarity)
    accuracies, recalls = [], []
    for strength in _STRENGTHS:
        shifted = logits + strength * rarity
        leads = np.exp((shifted - shifted.max(1, keepdims=True)) / _SOFTNESS)
        found = (leads / leads.sum(1, keepdims=True) * truth).sum(0)
        accuracies.append(found.sum() / len(truth))
        recalls.append(np.mean(found[is_present] / truth.sum(0)[is_present]))
    is_affordable = np.array(accuracies) >= max(accuracies) - points / 100
    best = max(np.flatnonzero(is_affordable), key=lambda step: (recalls[step], -abs(_STRENGTHS[step])))
    return _STRENGTHS[best] * rarity
