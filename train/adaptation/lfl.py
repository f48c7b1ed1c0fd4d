"""Less-Forgetful Learning on the tip, from cached trunk features."""

import copy
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...models.network import Output, Tip
from .. import equations, machine
from ..inputs import InMemory
from ..loop import Pass, Trainer, predict, seed_for, shuffled

PEAK_RATE = 3e-4
RATE_WITHOUT_REPLAY = 1e-4
WEIGHT_DECAY = 0.01
BATCH = 16
REPLAYED = 8  # old features that join each batch
REPLAY_WEIGHT = 4.0
HOLD_WEIGHT = 2.0
FEWEST_STEPS = 40


class Replay(NamedTuple):
    """Old features, and the logits that the factory model gives them."""

    features: list[np.ndarray]
    logits: Tensor

    def chances(self, sizes: list[int]) -> np.ndarray:
        """Of being drawn. What shows a rare class is drawn more often, since such classes are the first to go."""
        guesses = [part.argmax(1).numpy() for part in self.logits.split(sizes, 1)]
        rarity = np.min([np.bincount(guess)[guess] for guess in guesses], 0) ** -0.5
        return rarity / rarity.sum()


class LflTrainer:
    """New labelled features, with what the tip made of them before. Each strength starts again from that tip."""

    def __init__(self, tip: Tip, features: list[np.ndarray], labels: np.ndarray, replay: Replay | None = None) -> None:
        self.tip, self.replay, self.count = tip, replay, len(features)
        self.inputs = InMemory([*features, *(replay.features if replay else ())])
        self.labels = torch.from_numpy(labels).to(machine.device())
        self.answers, self.before = (part.to(machine.device()) for part in predict(tip, InMemory(features)))

    def learn(self, strength: float, epochs: int, seed: int = 0) -> Tip:
        """The task loss plus `strength` times the embedding's drift, with every head frozen.

        An attribute that a frame does not label is held to its present answer.
        """
        tip = copy.deepcopy(self.tip).eval().requires_grad_(True)  # no stochastic depth, so drift starts at zero
        tip.heads.requires_grad_(False)
        sizes, device = tip.schema.sizes, machine.device()

        def objective(output: Output, _: Tensor, rows: np.ndarray) -> Tensor:
            new, old = rows[rows < self.count], rows[rows >= self.count] - self.count
            task = equations.focal_loss(output.logits[: len(new)], self.labels[new], sizes, gamma=0)
            drift = equations.embedding_drift(output.embeddings[-1][: len(new)], self.before[new])
            held = equations.divergence(output.logits[: len(new)], self.answers[new], sizes) * (self.labels[new] < 0)
            loss = (task + strength * drift + HOLD_WEIGHT * held.sum(1)).mean()
            if self.replay:
                lost = equations.divergence(output.logits[len(new) :], self.replay.logits[old].to(device), sizes)
                loss = loss + REPLAY_WEIGHT * lost.sum(1).mean()
            return loss

        trainer = Trainer(tip, PEAK_RATE if self.replay else RATE_WITHOUT_REPLAY, WEIGHT_DECAY)
        epochs = max(epochs, min(FEWEST_STEPS * BATCH // self.count, FEWEST_STEPS))
        for epoch in range(epochs):
            its_seed = seed_for(seed, epoch)
            plan = shuffled(np.arange(self.count), BATCH, its_seed)
            if self.replay:
                chances = self.replay.chances(sizes)
                drawn = np.random.default_rng(its_seed).choice(len(chances), (len(plan), REPLAYED), p=chances)
                plan = [np.concatenate(pair) for pair in zip(plan, self.count + drawn)]
            trainer.run(self.inputs, Pass("update", plan, its_seed, (epoch / epochs, (epoch + 1) / epochs)), objective)
        return tip
