"""Less-Forgetful Learning on the tip's projector, from the frames' summaries."""

import copy
import math

import numpy as np
import torch
from torch import Tensor

from ...models.network import Output, Tip
from ...models.schema import NO_LABEL
from .. import equations, machine
from ..inputs import InMemory
from ..journal import Journal
from ..loop import Pass, Trainer, predict, seed_for
from .rehearsal import Rehearsal
from .summaries import Frames, summarised

PEAK_RATE = 5e-4
RATE_FOR_WIDTH = 256  # a wider projector learns at a rate that is lower in proportion
WEIGHT_DECAY = 0.01
BATCH = 32
REHEARSED = 128  # old scenes that join each batch
REHEARSAL_WEIGHT = 4.0
HOLD_WEIGHT = 2.0
LOGIT_WEIGHT = 0.5
UNTAUGHT_LOGIT_WEIGHT = 50.0  # an attribute that no frame labels has no reason to move at all
STEPS_A_PASS, FEWEST_PASSES = 100, 3


class LflTrainer:
    """New labelled frames, with what the tip made of them before. Each strength starts again from that tip."""

    def __init__(self, tip: Tip, frames: Frames, labels: np.ndarray, rehearsal: Rehearsal | None = None) -> None:
        self.tip, self.rehearsal = tip, rehearsal
        summaries = summarised(tip, frames)
        self.inputs = InMemory(summaries)
        before = predict(tip, self.inputs)
        self.summaries, self.labels, self.logits_before, self.embeddings_before = (
            torch.as_tensor(array, device=machine.device()) for array in (summaries, labels, *before)
        )
        is_taught = (self.labels != NO_LABEL).any(0)
        self._logit_weights = torch.where(is_taught, LOGIT_WEIGHT, UNTAUGHT_LOGIT_WEIGHT)  # by attribute

    def learn(self, strength: float, epochs: int, seed: int = 0, journal: Journal | None = None) -> Tip:
        """The task loss plus `strength` times the embedding's drift, with every head frozen."""
        tip = copy.deepcopy(self.tip).eval().requires_grad_(False)
        tip.projector.requires_grad_(True)

        def objective(output: Output, _: Tensor, rows: np.ndarray) -> Tensor:
            return self._loss_on_new_frames(output, rows, strength) + self._loss_on_old_scenes(tip)

        trainer, count = Trainer(tip, PEAK_RATE * min(RATE_FOR_WIDTH / tip.width, 1), WEIGHT_DECAY), len(self.inputs)
        passes = max(math.ceil(epochs * count / (BATCH * STEPS_A_PASS)), FEWEST_PASSES)
        for number in range(journal.resume(trainer) if journal else 0, passes):
            its_seed, span = seed_for(seed, number), (number / passes, (number + 1) / passes)
            plan = np.random.default_rng(its_seed).integers(count, size=(STEPS_A_PASS, BATCH))
            trainer.run(self.inputs, Pass("update", list(plan), its_seed, span), objective)
            if journal and number + 1 < passes:
                journal.record("update", {}, trainer)
        return tip

    def _loss_on_new_frames(self, output: Output, rows: np.ndarray, strength: float) -> Tensor:
        """An attribute that a frame does not label is held to its present answer."""
        sizes, labels, before = self.tip.schema.sizes, self.labels[rows], self.logits_before[rows]
        task = equations.focal_loss(output.logits, labels, sizes, gamma=0)
        drift = equations.embedding_drift(output.embeddings[-1], self.embeddings_before[rows])
        change = HOLD_WEIGHT * equations.divergence(output.logits, before, sizes)
        change = change + LOGIT_WEIGHT * equations.logit_distance(output.logits, before, sizes)
        return (task + strength * drift + (change * (labels == NO_LABEL)).sum(1)).mean()

    def _loss_on_old_scenes(self, tip: Tip) -> Tensor | float:
        if self.rehearsal is None:
            return 0.0
        sizes, (summaries, factorys_logits) = tip.schema.sizes, self.rehearsal.draw(REHEARSED, self.summaries)
        with machine.mixed_precision():
            logits = tip(summaries).logits
        forgotten = REHEARSAL_WEIGHT * equations.divergence(logits, factorys_logits, sizes)
        moved = self._logit_weights * equations.logit_distance(logits, factorys_logits, sizes)
        return (forgotten + moved).sum(1).mean()
