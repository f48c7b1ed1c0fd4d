"""Old scenes to go over while new ones are learned.

A few hundred summaries would soon be known by heart, and the space between them forgotten. So each step makes up fresh
ones around them, and asks the factory model what it says of those.
"""

import numpy as np
import torch
from torch import Tensor

from ...models.network import Tip
from .. import equations, machine
from .summaries import logits_of

SPREAD = 0.7  # the most that is added of the difference between two other summaries
NOISE = 0.5  # of each channel's deviation


class Rehearsal:
    def __init__(self, factory: Tip, own: np.ndarray, factorys: np.ndarray) -> None:
        """The same scenes as the learner's blocks summarise them, and as the factory's do."""
        self.factory = factory
        classes = [part.argmax(1).numpy() for part in logits_of(factory, factorys).split(factory.schema.sizes, 1)]
        chances = equations.rarity(classes)  # rare classes are the first to be forgotten
        self.own, self.factorys, self._chances = (
            torch.from_numpy(array).to(machine.device()) for array in (own, factorys, chances)
        )

    def draw(self, count: int, new: Tensor) -> tuple[Tensor, Tensor]:
        """Summaries, and the factory model's logits for them. They also vary in the ways that the `new` ones do."""
        rows = torch.multinomial(self._chances, count, replacement=True)
        change = variation(self.own, count) + differences(new, count)
        with torch.no_grad(), machine.mixed_precision():
            return self.own[rows] + change, self.factory(self.factorys[rows] + change).logits


def differences(summaries: Tensor, count: int) -> Tensor:
    """Each is a random share of the way from one summary to another."""
    first, second = torch.randint(len(summaries), (2, count), device=summaries.device)
    return SPREAD * torch.rand(count, 1, device=summaries.device) * (summaries[first] - summaries[second])


def variation(summaries: Tensor, count: int) -> Tensor:
    """What might set one frame of such scenes apart from another."""
    noise = torch.randn(count, summaries.shape[1], device=summaries.device)
    return differences(summaries, count) + NOISE * noise * summaries.std(0, correction=0)
