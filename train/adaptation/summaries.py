"""Frames as summaries. An update leaves the tip's blocks alone, so each frame passes through them once."""

from collections.abc import Sequence

import numpy as np
import torch

from ...models.network import Tip
from .. import machine
from ..inputs import InMemory, batches, in_batches
from ..loop import predict

_TOGETHER = 32

Frames = Sequence[np.ndarray] | np.ndarray  # each frame's trunk features, or its summary


def summarised(tip: Tip, frames: Frames) -> np.ndarray:
    """[frames, channels]."""
    if len(frames) == 0:
        return np.zeros((0, tip.norm.weight.numel()), np.float32)
    if frames[0].ndim == 1:
        return np.stack(list(frames))
    tip.eval().to(machine.device())
    plan = in_batches(np.arange(len(frames)), _TOGETHER)
    with torch.no_grad(), machine.mixed_precision():
        return np.concatenate([tip.summarise(part).cpu().numpy() for _, part in batches(InMemory(frames), plan, None)])


def logits_of(tip: Tip, frames: Frames) -> torch.Tensor:
    return predict(tip, InMemory(frames)).logits if len(frames) else torch.empty(0, sum(tip.schema.sizes))


def probabilities(tip: Tip, frames: Frames) -> np.ndarray:
    return tip.probabilities(logits_of(tip, frames)).numpy()
