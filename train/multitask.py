"""Multitask fine-tuning of the tip, on all of an image's labels at once."""

from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor

from ..models.network import Output, SceneNet
from ..models.schema import NO_LABEL
from . import equations, machine
from .job import Labelled, validate
from .journal import Journal
from .loop import Pass, Trainer, predict, seed_for, shuffled
from .settings import TrainSettings

_VALIDATE_AFTER = 5  # validation sets' worth of training images


def default_epochs(images: int) -> int:
    return min(max(round(16_000 / images), 4), 20)


def fine_tune(
    network: SceneNet,
    train: Labelled,
    settings: TrainSettings,
    *,
    known: Collection[str] = (),
    val: Labelled | None = None,
    journal: Journal | None = None,
) -> np.ndarray:
    """Returns each image's mean loss over the run.

    A `known` attribute that these images do not label is held to its present answers, so that it is not forgotten.
    """
    schema, device = network.schema, machine.device()
    epochs = settings.refine.epochs or default_epochs(len(train.inputs))
    network.requires_grad_(False).tip.requires_grad_(True)
    labels = torch.from_numpy(train.labels).to(device)
    unlabelled = (train.labels == NO_LABEL).all(0)
    held = [index for index, name in enumerate(schema.attributes) if name in known and unlabelled[index]]
    anchor = predict(network, train.inputs).logits.to(device) if held else None
    mean_losses = torch.zeros(len(labels), device=device)

    def objective(output: Output, _: Tensor, rows: np.ndarray) -> Tensor:
        losses = equations.focal_loss(output.logits, labels[rows], schema.sizes, settings.refine.focus)
        mean_losses[rows] += losses.detach() / epochs
        if anchor is not None:
            losses = losses + equations.divergence(output.logits, anchor[rows], schema.sizes)[:, held].sum(1)
        return losses.mean()

    share = equations.refine_rate_share(epochs * len(labels) / settings.batch_size)
    trainer = Trainer(network, share * settings.refine.peak_rate, settings.weight_decay)
    for epoch in range(journal.resume(trainer, [mean_losses]) if journal else 0, epochs):
        seed = seed_for(settings.seed, epoch)
        plan = shuffled(np.arange(len(labels)), settings.batch_size, seed)
        name = f"epoch {epoch + 1}/{epochs}"
        network.tip.train()
        loss = trainer.run(train.inputs, Pass(name, plan, seed, (epoch / epochs, (epoch + 1) / epochs)), objective)
        if journal:
            values = {"loss/all attributes": loss}
            if val and epoch + 1 < epochs:  # the last epoch's model is validated as it is saved
                epochs_between = _VALIDATE_AFTER * len(val.inputs) // len(labels) + 1
                if (epoch + 1) % epochs_between == 0:
                    values |= validate(network, val)
            journal.record(name, values, trainer, [mean_losses])
    network.eval()
    return mean_losses.cpu().numpy()
