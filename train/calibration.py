"""One temperature per attribute, so that confidence means accuracy."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..models.network import Tip
from ..models.schema import NO_LABEL

FEWEST_LABELS = 10
_TEMPERATURES = torch.logspace(-0.6, 1, 161)  # 0.25 to 10


def fit_temperature(logits: Tensor, targets: Tensor) -> float:
    """The temperature of least cross-entropy against target probabilities."""
    losses = torch.stack([functional.cross_entropy(logits / t, targets) for t in _TEMPERATURES])
    return _TEMPERATURES[losses.argmin()].item()


def label_targets(truth: Tensor, classes: int) -> Tensor:
    """One-hot, softened by the rule of succession: a few labels, all met, do not earn full confidence."""
    doubt = 1 / (len(truth) + 2)
    return functional.one_hot(truth, classes) * (1 - doubt) + doubt / classes


def calibrate(tip: Tip, logits: Tensor, labels: np.ndarray) -> None:
    """An attribute with too few labels keeps its temperature."""
    for index, (part, truth) in enumerate(zip(logits.split(tip.schema.sizes, 1), torch.from_numpy(labels).T)):
        known = truth != NO_LABEL
        if known.sum() >= FEWEST_LABELS:
            tip.temperature[index] = fit_temperature(part[known], label_targets(truth[known], part.shape[1]))
