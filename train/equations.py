"""The papers' equations. Numbers are those of the KAA-CAL paper."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..models.schema import NO_LABEL

PAPER_CYCLES = 100
FIRST_RATE, LAST_RATE, WARM_UP_SHARE = 1e-6, 1e-5, 0.1
FULL_RATE_STEPS = 2000


def learning_rate(progress: float, peak: float) -> float:
    """Section V: a linear rise over the first tenth of the run, then a cosine fall."""
    if progress < WARM_UP_SHARE:
        return FIRST_RATE + (peak - FIRST_RATE) * progress / WARM_UP_SHARE
    fall = (progress - WARM_UP_SHARE) / (1 - WARM_UP_SHARE)
    return LAST_RATE + (peak - LAST_RATE) * (1 + math.cos(math.pi * fall)) / 2


def trunk_rate_share(steps: float) -> float:
    """The paper warms up over thousands of steps. Its rate, reached in a few dozen, wrecks a pretrained trunk."""
    return min(steps / FULL_RATE_STEPS, 1.0)


def refine_rate_share(steps: float) -> float:
    """A few dozen steps at the paper's full rate undo more than they teach."""
    return min(max(steps / 150, 0.3), 1.0)


def _per_cycle(retained: float, cycles: int) -> float:
    """One cycle of a shorter run forgets as much as the paper's cycles that it stands for."""
    return retained ** (PAPER_CYCLES / cycles)


def stability(cycle: int, cycles: int) -> float:
    """Equation 12, for the cycle (from 1) that has just ended. It is the paper's at 100 cycles."""
    stands_for = PAPER_CYCLES / cycles
    middle = (cycle - 0.5) * stands_for + 0.5
    return _per_cycle(0.9 + 0.05 * (1 - math.cos(middle * math.pi / PAPER_CYCLES)), cycles)


@torch.no_grad()
def consolidate(teacher: Sequence[Tensor], student: Sequence[Tensor], alpha: float) -> None:
    """Equation 11."""
    for kept, learned in zip(teacher, student, strict=True):
        kept.lerp_(learned, 1 - alpha)


def consistency_loss(student: Sequence[Tensor], teacher: Sequence[Tensor]) -> Tensor:
    """Equations 13 and 14."""
    return torch.stack([functional.mse_loss(s, t) for s, t in zip(student, teacher, strict=True)]).sum()


def total_loss(classification: Tensor, consistency: Tensor, beta: float) -> Tensor:
    """Equation 15."""
    return beta * classification + (1 - beta) * consistency


def acquisition_weight(estimated_accuracy: float) -> float:
    """Equation 16, with psi = 4."""
    return (1 - estimated_accuracy**4) ** 0.25


def estimate_accuracy(estimate: float, achieved: float, cycles: int) -> float:
    """Equation 17, with omega = 0.9 at 100 cycles."""
    omega = _per_cycle(0.9, cycles)
    return omega * estimate + (1 - omega) * achieved


def focal_loss(logits: Tensor, labels: Tensor, sizes: Sequence[int], gamma: float) -> Tensor:
    """Equation 26 for each image, with unknown labels masked. A gamma of 0 gives equation 8."""
    losses = []
    for part, label in zip(logits.split(list(sizes), 1), labels.T):
        surprise = functional.cross_entropy(part, label, ignore_index=NO_LABEL, reduction="none")
        losses.append((-torch.expm1(-surprise)).clamp(min=1e-12) ** gamma * surprise)
    return torch.stack(losses).sum(0)


def divergence(logits: Tensor, anchor: Tensor, sizes: Sequence[int]) -> Tensor:
    """KL from the anchor's probabilities, as [images, attributes]."""
    pairs = zip(logits.split(list(sizes), 1), anchor.split(list(sizes), 1))
    return torch.stack([(old.softmax(1) * (old.log_softmax(1) - new.log_softmax(1))).sum(1) for new, old in pairs], 1)


def logit_distance(logits: Tensor, anchor: Tensor, sizes: Sequence[int]) -> Tensor:
    """The variance of the logits' moves, as [images, attributes]. Unlike KL, it notices a class that is unlikely."""
    return torch.stack([part.var(1, correction=0) for part in (logits - anchor).split(list(sizes), 1)], 1)


def rarity(classes: Sequence[np.ndarray]) -> np.ndarray:
    """Each image's chance of being drawn, from its class of each attribute. The rarest of them decides."""
    sizes = [np.bincount(own)[own] for own in classes]  # [attributes, images]
    weights = np.min(sizes, 0) ** -0.5
    return weights / weights.sum()


def embedding_drift(new: Tensor, old: Tensor) -> Tensor:
    """LFL's penalty for each image: half the unsquared distance. The epsilon gives it a gradient at zero."""
    return 0.5 * ((new - old).square().sum(1) + 1e-8).sqrt()


def ranking_loss(predicted: Tensor, losses: Tensor) -> Tensor:
    """Learning-loss (Yoo and Kweon): of each pair, the higher loss must be predicted higher by a margin of 1."""
    order = (losses - losses.flip(0)).sign()
    return functional.relu(1 - order * (predicted - predicted.flip(0))).mean()
