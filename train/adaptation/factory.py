"""What the factory model knew, in parts with one use each: to rehearse, to calibrate on, or to score."""

from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from ...models import manifest as files
from ...models.checkpoint import load_probes, load_tip
from ...models.features import PackedFeatures
from ...models.manifest import ModelFolder
from ...models.network import Tip
from ...models.schema import NO_LABEL
from ..inputs import InMemory
from ..loop import minimise, predict
from .gate import FEWEST_RETENTION_LABELS
from .lfl import Replay

REPLAY_SHARE = 0.4
CALIBRATING_EVERY = 4  # probes
_MOST_CALIBRATING_ROWS = 200  # of the retention set


class LabelledFeatures(NamedTuple):
    features: list[np.ndarray]
    labels: np.ndarray
    groups: tuple[str, ...] = ()


class FactoryKnowledge:
    """No probe is rehearsed. A tip learns to tell averaged features from real ones, and then the rest show nothing."""

    def __init__(self, tip: Tip, probes: np.ndarray, retention: PackedFeatures | None) -> None:
        self.tip = tip
        probs = probabilities(tip, list(probes))
        is_calibrating = np.arange(len(probes)) % CALIBRATING_EVERY == 0
        is_calibrating[probs.argsort(0)[-1:].ravel()] = False  # each class's best probe is its guard
        self.probes, self.probe_probs = list(probes[~is_calibrating]), probs[~is_calibrating]
        self._calibrating = list(probes[is_calibrating])

        self.scored = LabelledFeatures([], np.zeros((0, len(tip.schema.attributes)), np.int64))
        self.replay = None
        if retention:
            features, is_replayed = retention.unpack(), replayed_rows(retention)
            self.scored = LabelledFeatures(list(features[~is_replayed]), retention.labels[~is_replayed])
            if replayed := list(features[is_replayed]):
                self.replay = Replay(replayed, logits_of(tip, replayed))
                self._calibrating += replayed[:_MOST_CALIBRATING_ROWS]
        self.scored_probs = probabilities(tip, self.scored.features)
        self._calibrating_probs = torch.from_numpy(probabilities(tip, self._calibrating))

    @classmethod
    def of(cls, factory: ModelFolder) -> "FactoryKnowledge":
        retention = PackedFeatures.load(factory.file(files.RETENTION)) if factory.has(files.RETENTION) else None
        return cls(load_tip(factory), load_probes(factory), retention)

    def calibrate(self, candidate: Tip) -> None:
        """Sets each head's temperature and biases so that, on old scenes, it is as sure of each class as the factory.

        New frames mostly show a few classes, and without this the others would pay for that. Where old scenes are
        rehearsed, that holds the biases already, and moving them back would only undo a part of the gain.
        """
        if not self._calibrating:
            return
        sizes = candidate.schema.sizes
        parts = zip(logits_of(candidate, self._calibrating).split(sizes, 1), self._calibrating_probs.split(sizes, 1))
        for index, (logits, wanted) in enumerate(parts):
            present = float(self.tip.temperature[index])
            factor, shift = _matching(logits / present, wanted, may_shift=self.replay is None)
            candidate.temperature[index] = present / factor
            bias = candidate.heads[index].get_parameter("bias").data
            bias += (shift * present / factor).to(bias)


def _matching(logits: torch.Tensor, wanted: torch.Tensor, may_shift: bool) -> tuple[float, torch.Tensor]:
    """The factor and the shift that bring the logits nearest to these probabilities. Without evidence, 1 and 0."""
    log_factor, shift = torch.zeros((), requires_grad=True), torch.zeros(logits.shape[1], requires_grad=True)

    def loss() -> torch.Tensor:
        mismatch = functional.cross_entropy(logits * log_factor.exp() + shift, wanted, reduction="sum")
        return mismatch + log_factor.square() + 0.1 * shift.square().sum()

    minimise(loss, [log_factor, shift] if may_shift else [log_factor])
    return float(log_factor.detach().exp()), shift.detach()


def replayed_rows(retention: PackedFeatures) -> np.ndarray:
    """What was ever rehearsed cannot be scored. So each row goes by its own image, whatever else the set holds."""
    if retention.keys is None:
        return _replayed_rows_without_keys(retention.labels)
    return (retention.keys < 0) | (retention.keys % 1000 < 1000 * REPLAY_SHARE)


def _replayed_rows_without_keys(labels: np.ndarray) -> np.ndarray:
    """For a bundle of format 1, whose vehicles have rehearsed just these rows."""
    has_label = labels != NO_LABEL  # [rows, attributes]
    spare = has_label.sum(0) - FEWEST_RETENTION_LABELS
    spare[spare < 0] = len(labels)  # such an attribute is judged on the probes, so it needs none
    is_replayed = np.zeros(len(labels), bool)
    for row in np.random.default_rng(0).permutation(len(labels))[: int(REPLAY_SHARE * len(labels))]:
        if (spare[has_label[row]] > 0).all():
            spare -= has_label[row]
            is_replayed[row] = True
    return is_replayed


def logits_of(tip: Tip, features: list[np.ndarray]) -> torch.Tensor:
    return predict(tip, InMemory(features)).logits if features else torch.empty(0, sum(tip.schema.sizes))


def probabilities(tip: Tip, features: list[np.ndarray]) -> np.ndarray:
    return tip.probabilities(logits_of(tip, features)).numpy()
