"""The one training loop, and its counterpart for inference."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..core.errors import RoadsceneError
from ..core.progress import track
from ..models.network import Output
from . import machine
from .equations import learning_rate, trunk_rate_share
from .inputs import Inputs, batches, in_batches

MAX_GRADIENT_NORM = 5.0
_INFERENCE_BATCH = {"cpu": 16, "cuda": 128}

Objective = Callable[[Output, Tensor, np.ndarray], Tensor]  # from a batch's output, inputs and rows


class Pass(NamedTuple):
    """One pass over some rows."""

    name: str
    plan: Sequence[np.ndarray]  # rows by batch
    seed: int
    span: tuple[float, float]  # the part of the whole run that it covers, from 0 to 1


class Prediction(NamedTuple):
    logits: Tensor
    embeddings: Tensor


class Trainer:
    def __init__(self, network: nn.Module, peak_rate: float, weight_decay: float) -> None:
        self.network = network.to(machine.device())
        self.peak_rate = peak_rate
        self.parameters = {name: value for name, value in network.named_parameters() if value.requires_grad}
        alike: dict[tuple[float, bool], list[nn.Parameter]] = defaultdict(list)
        for name, value in self.parameters.items():
            decay = weight_decay if value.dim() > 1 and "bias" not in name else 0.0
            alike[decay, name.startswith("trunk.")].append(value)
        groups = [
            {"params": values, "weight_decay": decay, "in_trunk": in_trunk}
            for (decay, in_trunk), values in alike.items()
        ]
        self.optimizer = torch.optim.AdamW(groups, fused=True)
        self.scaler = torch.amp.GradScaler(enabled=machine.half_precision() == torch.float16)
        self._forward = DistributedDataParallel(network) if machine.processes() > 1 else network

    def run(self, inputs: Inputs, part: Pass, objective: Objective, idle: Iterable[nn.Parameter] = ()) -> float:
        """Returns the mean loss. `idle` parameters feel neither momentum nor weight decay."""
        torch.manual_seed(part.seed + machine.rank())
        idle = list(idle)
        count = machine.processes()
        padded = [np.resize(rows, max(len(rows), count)) for rows in part.plan]  # each process needs a row
        shares = [rows[machine.rank() :: count] for rows in padded]
        start, end = part.span
        total = torch.zeros((), device=machine.device())
        for step, (rows, batch) in enumerate(track(batches(inputs, shares, part.seed), len(shares), part.name)):
            rate = learning_rate(start + (end - start) * (step + 0.5) / len(shares), self.peak_rate)
            trunk_rate = rate * trunk_rate_share(len(shares) / (end - start))
            for group in self.optimizer.param_groups:
                group["lr"] = trunk_rate if group["in_trunk"] else rate
            with machine.mixed_precision():
                output = self._forward(batch)
            loss = objective(output, batch, rows)
            self.scaler.scale(loss).backward()
            for parameter in idle:
                parameter.grad = None
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.parameters.values(), MAX_GRADIENT_NORM, foreach=True)
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.optimizer.zero_grad()
            total += loss.detach()
        if not machine.summed(total).isfinite():
            raise RoadsceneError(f"the loss stopped being finite in {part.name}; lower peak_rate")
        return total.item() / max(len(shares) * count, 1)


def minimise(loss: Callable[[], Tensor], unknowns: list[Tensor]) -> None:
    """For a small convex fit, with all of its data at once."""
    optimizer = torch.optim.LBFGS(unknowns, max_iter=120, line_search_fn="strong_wolfe")

    def with_gradients() -> Tensor:
        optimizer.zero_grad()
        (value := loss()).backward()
        return value

    optimizer.step(with_gradients)


def shuffled(rows: np.ndarray, batch_size: int, seed: int) -> list[np.ndarray]:
    return in_batches(np.random.default_rng(seed).permutation(rows), batch_size)


def seed_for(*parts: int) -> int:
    """A pass draws all its randomness from this, so a resumed run needs no generator state."""
    return int(np.random.SeedSequence(parts).generate_state(1)[0])


def predict(network: nn.Module, inputs: Inputs) -> Prediction:
    network.eval().to(machine.device())
    plan = in_batches(np.arange(len(inputs)), _INFERENCE_BATCH[machine.device().type])
    logits, embeddings = torch.empty(0), torch.empty(0)
    with torch.no_grad(), machine.mixed_precision():
        for rows, batch in track(batches(inputs, plan, None), len(plan), "predicting"):
            output = network(batch)
            if rows[0] == 0:
                logits = torch.empty(len(inputs), output.logits.shape[1])
                embeddings = torch.empty(len(inputs), output.embeddings[-1].shape[1])
            logits[rows], embeddings[rows] = output.logits.cpu(), output.embeddings[-1].cpu()
    return Prediction(logits, embeddings)
