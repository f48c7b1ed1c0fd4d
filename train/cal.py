"""One round of selection, from a network's view of the pool."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..data.metrics import uncertainty
from ..models.network import SceneNet
from . import selection
from .equations import ranking_loss
from .inputs import Inputs
from .loop import predict
from .settings import Selector

_LOSS_PREDICTOR_STEPS = 300


class Learned(NamedTuple):
    """The images that the network has been fine-tuned on, and the mean loss of each."""

    inputs: Inputs
    losses: np.ndarray


def select(
    selector: Selector, network: SceneNet, pool: Inputs, targets: Inputs, learned: Learned, budget: int, seed: int
) -> np.ndarray:
    """Rows of the pool. Core-Set and learning-loss start from a random round, as their papers do."""
    if selector == "random" or (selector in ("coreset", "learning_loss") and not len(learned.inputs)):
        return np.random.default_rng(seed).permutation(len(pool))[:budget]
    logits, embeddings = predict(network, pool)
    if selector == "cal":
        guessed = predict(network, targets)
        classes = [part.argmax(1).numpy() for part in guessed.logits.split(network.schema.sizes, 1)]
        wanted = guessed.embeddings.numpy()[selection.stratified(classes, budget, seed)]
        return selection.nearest_to_targets(embeddings.numpy(), wanted, budget)
    labelled = predict(network, learned.inputs).embeddings
    if selector == "coreset":
        return selection.core_set(embeddings.numpy(), labelled.numpy(), budget)
    if selector == "learning_loss":
        expected = _predicted_losses(labelled, torch.from_numpy(learned.losses), embeddings, seed)
        return expected.argsort(descending=True)[:budget].numpy()
    doubt = uncertainty(network.schema, network.tip.probabilities(logits).numpy())
    wanted = predict(network, targets).embeddings.numpy()
    return selection.near_and_unsure(embeddings.numpy(), doubt.take, wanted, labelled.numpy(), budget)


def _predicted_losses(labelled: Tensor, losses: Tensor, pool: Tensor, seed: int) -> Tensor:
    """Learning-loss's module, fitted to the embeddings after fine-tuning."""
    torch.manual_seed(seed)
    module = nn.Sequential(nn.Linear(pool.shape[1], 128), nn.ReLU(), nn.Linear(128, 1), nn.Flatten(0))
    optimizer = torch.optim.AdamW(module.parameters(), 1e-3)
    for _ in range(_LOSS_PREDICTOR_STEPS):
        rows = torch.randperm(len(labelled))[:64]
        optimizer.zero_grad()
        ranking_loss(module(labelled[rows]), losses[rows]).backward()
        optimizer.step()
    with torch.no_grad():
        return torch.cat([module(chunk) for chunk in pool.split(65536)])
