"""Less-Forgetful Learning on the tip, from cached trunk features."""

import copy
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...models.network import Output, Tip
from ...models.schema import NO_LABEL
from .. import equations, machine
from ..inputs import InMemory
from ..journal import Journal
from ..loop import Pass, Trainer, predict, seed_for, shuffled

PEAK_RATE = 3e-4
RATE_WITHOUT_REPLAY = 1e-4
WEIGHT_DECAY = 0.01
BATCH = 16
REPLAYED = 8  # old features that join each batch
REPLAY_WEIGHT = 4.0
HOLD_WEIGHT = 2.0
LOGIT_WEIGHT = 0.5
FEWEST_STEPS = 40


class Replay(NamedTuple):
    """Old features, and the logits that the factory model gives them."""

    features: list[np.ndarray]
    logits: Tensor

    def chances(self, sizes: list[int]) -> np.ndarray:
        """Of being drawn. What shows a rare class is drawn more often, since such classes are the first to go."""
        return equations.rarity([part.argmax(1).numpy() for part in self.logits.split(sizes, 1)])


class LflTrainer:
    """New labelled features, with what the tip made of them before. Each strength starts again from that tip."""

    def __init__(self, tip: Tip, features: list[np.ndarray], labels: np.ndarray, replay: Replay | None = None) -> None:
        self.tip, self.replay, self.count = tip, replay, len(features)
        self.inputs = InMemory([*features, *(replay.features if replay else ())])
        self.labels = torch.from_numpy(labels).to(machine.device())
        before = predict(tip, InMemory(features))
        self.logits_before = before.logits.to(machine.device())
        self.embeddings_before = before.embeddings.to(machine.device())

    def learn(self, strength: float, epochs: int, seed: int = 0, journal: Journal | None = None) -> Tip:
        """The task loss plus `strength` times the embedding's drift, with every head frozen.

        An attribute that a frame does not label is held to its present answer.
        """
        tip = copy.deepcopy(self.tip).eval().requires_grad_(True)  # no stochastic depth, so drift starts at zero
        tip.heads.requires_grad_(False)
        sizes, device = tip.schema.sizes, machine.device()

        def objective(output: Output, _: Tensor, rows: np.ndarray) -> Tensor:
            new = rows[rows < self.count]  # a batch has these first, then the replayed ones
            replayed = rows[rows >= self.count] - self.count
            logits, embeddings = output.logits[: len(new)], output.embeddings[-1][: len(new)]
            task = equations.focal_loss(logits, self.labels[new], sizes, gamma=0)
            drift = equations.embedding_drift(embeddings, self.embeddings_before[new])
            is_unlabelled = self.labels[new] == NO_LABEL
            change = HOLD_WEIGHT * equations.divergence(logits, self.logits_before[new], sizes)
            change = change + LOGIT_WEIGHT * equations.logit_distance(logits, self.logits_before[new], sizes)
            loss = (task + strength * drift + (change * is_unlabelled).sum(1)).mean()
            if self.replay:
                factorys_logits = self.replay.logits[replayed].to(device)
                forgotten = equations.divergence(output.logits[len(new) :], factorys_logits, sizes)
                moved = equations.logit_distance(output.logits[len(new) :], factorys_logits, sizes)
                loss = loss + (REPLAY_WEIGHT * forgotten + LOGIT_WEIGHT * moved).sum(1).mean()
            return loss

        trainer = Trainer(tip, PEAK_RATE if self.replay else RATE_WITHOUT_REPLAY, WEIGHT_DECAY)
        epochs_for_fewest_steps = min(FEWEST_STEPS * BATCH // self.count, FEWEST_STEPS)
        epochs = max(epochs, epochs_for_fewest_steps)
        for epoch in range(journal.resume(trainer) if journal else 0, epochs):
            its_seed = seed_for(seed, epoch)
            plan = shuffled(np.arange(self.count), BATCH, its_seed)
            if self.replay:
                chances = self.replay.chances(sizes)
                drawn = np.random.default_rng(its_seed).choice(len(chances), (len(plan), REPLAYED), p=chances)
                plan = [np.concatenate(pair) for pair in zip(plan, self.count + drawn)]
            trainer.run(self.inputs, Pass("update", plan, its_seed, (epoch / epochs, (epoch + 1) / epochs)), objective)
            if journal and epoch + 1 < epochs:
                journal.record("update", {}, trainer)
        return tip
