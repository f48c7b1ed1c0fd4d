"""The tip as the teacher's student."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ...models.network import Output, Tip
from .. import equations, machine
from ..inputs import Inputs, in_batches
from ..journal import Journal
from ..loop import Pass, Trainer, seed_for
from ..settings import TrainSettings

EMBEDDING_WEIGHT = 6.0
HOLD_WEIGHT = 4.0
RARE_SHARE = 0.25  # of an epoch's length, added to it in images of rare classes


class Lesson(NamedTuple):
    inputs: Inputs
    targets: np.ndarray  # probabilities [images, all classes]: a real label, or the teacher's, or the present answer
    weights: np.ndarray  # [images, attributes]
    embeddings: np.ndarray  # the teacher's


class _WithReadout(nn.Module):
    """The tip also learns to give the teacher's embedding, which says far more about a picture than its classes do."""

    def __init__(self, tip: Tip, width: int) -> None:
        super().__init__()
        self.tip, self.readout = tip, nn.Linear(tip.width, width)
        nn.init.zeros_(self.readout.weight)
        nn.init.zeros_(self.readout.bias)

    def forward(self, features: Tensor) -> Output:
        logits, (embedding,) = self.tip(features)
        return Output(logits, [self.readout(embedding).float()])


def default_epochs(images: int) -> int:
    return min(max(round(4000 / images), 3), 12)


def learn(tip: Tip, lesson: Lesson, peak_rate: float, settings: TrainSettings, journal: Journal) -> None:
    sizes, device, count = tip.schema.sizes, machine.device(), len(lesson.inputs)
    epochs = settings.teach.epochs or default_epochs(count)
    targets, weights = torch.from_numpy(lesson.targets).to(device), torch.from_numpy(lesson.weights).to(device)
    centred = torch.from_numpy(lesson.embeddings - lesson.embeddings.mean(0)).to(device)
    centred /= centred.square().mean().sqrt().clamp(min=1e-6)
    student = _WithReadout(tip, centred.shape[1]).requires_grad_(True)

    def objective(output: Output, _: Tensor, rows: np.ndarray) -> Tensor:
        pairs = zip(output.logits.split(sizes, 1), targets[rows].split(sizes, 1))
        losses = torch.stack([functional.cross_entropy(own, wanted, reduction="none") for own, wanted in pairs], 1)
        unlike_the_teacher = functional.mse_loss(output.embeddings[0], centred[rows])
        return (losses * weights[rows]).sum(1).mean() + EMBEDDING_WEIGHT * unlike_the_teacher

    chances = equations.rarity([part.argmax(1).cpu().numpy() for part in targets.split(sizes, 1)])
    trainer = Trainer(student, peak_rate, settings.weight_decay)
    for epoch in range(journal.resume(trainer), epochs):
        seed, name = seed_for(settings.seed, epoch), f"epoch {epoch + 1}/{epochs}"
        random = np.random.default_rng(seed)
        rare = random.choice(count, int(RARE_SHARE * count), p=chances**2 / np.sum(chances**2))
        plan = in_batches(random.permutation(np.concatenate([np.arange(count), rare])), settings.batch_size)
        student.train()
        loss = trainer.run(lesson.inputs, Pass(name, plan, seed, (epoch / epochs, (epoch + 1) / epochs)), objective)
        journal.record(name, {"loss/all attributes": loss}, trainer)
    tip.eval()
