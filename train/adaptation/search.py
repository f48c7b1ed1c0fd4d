"""One update, from labelled features to the best candidate that passes the gate."""

from typing import NamedTuple, Protocol

import numpy as np
import torch

from ...data.trials import Trial
from ...models import manifest as files
from ...models.checkpoint import load_probes, load_tip
from ...models.features import PackedFeatures
from ...models.manifest import ModelFolder
from ...models.network import Tip
from ...models.schema import NO_LABEL
from ..calibration import fit_temperature, label_targets
from ..inputs import InMemory
from ..loop import predict
from .gate import FEWEST_RETENTION_LABELS, EvaluationSet, Gate, Predictions, is_final, merit
from .lfl import LflTrainer, Replay
from .verdict import Verdict

REPLAY_SHARE = 0.4


class SearchSettings(Protocol):
    """The part of the daemon's `[update]` settings that the search reads."""

    @property
    def strengths(self) -> tuple[float, ...]: ...

    @property
    def epochs(self) -> int: ...

    @property
    def max_loss_points(self) -> float: ...


class LabelledFeatures(NamedTuple):
    features: list[np.ndarray]
    labels: np.ndarray


class UpdateData(NamedTuple):
    train: LabelledFeatures
    new: LabelledFeatures  # held out, and labelled since the version in use was made
    earlier: LabelledFeatures  # held out, from before


class FactoryKnowledge:
    """What the factory model knew: its probes, and its retention set in a part to replay and a part to score.

    No probe is replayed. A tip learns to tell averaged features from real ones, and then the rest show nothing.
    """

    def __init__(self, tip: Tip, probes: np.ndarray, retention: PackedFeatures | None) -> None:
        self.tip, self.probes = tip, list(probes)
        self.scored = LabelledFeatures([], np.zeros((0, len(tip.schema.attributes)), np.int64))
        self.replay = None
        if retention:
            features, is_replayed = retention.unpack(), _replayed_rows(retention.labels)
            self.scored = LabelledFeatures(list(features[~is_replayed]), retention.labels[~is_replayed])
            if replayed := list(features[is_replayed]):
                self.replay = Replay(replayed, _logits(tip, replayed))
        self.scored_probs = _probs(tip, self.scored.features)
        self.probe_probs = _probs(tip, self.probes)

    @classmethod
    def of(cls, factory: ModelFolder) -> "FactoryKnowledge":
        retention = PackedFeatures.load(factory.file(files.RETENTION)) if factory.has(files.RETENTION) else None
        return cls(load_tip(factory), load_probes(factory), retention)


def search(
    factory: FactoryKnowledge, current: Tip, data: UpdateData, settings: SearchSettings, seed: int = 0
) -> tuple[Verdict, Tip | None]:
    """Tries the strengths from weak to strong, for as long as a stronger one could have more merit."""
    new = EvaluationSet(data.new.labels, _probs(current, data.new.features))
    earlier = EvaluationSet(data.earlier.labels, _probs(factory.tip, data.earlier.features))
    retention = EvaluationSet(factory.scored.labels, factory.scored_probs)
    gate = Gate(current.schema, new, earlier, retention, factory.probe_probs, settings.max_loss_points)
    if lack := gate.missing_evidence():
        return Verdict("skipped", lack), None
    trainer = LflTrainer(current, data.train.features, data.train.labels, factory.replay)
    trials: list[Trial] = []
    best: tuple[Trial, Tip] | None = None
    for strength in sorted(settings.strengths):
        candidate = trainer.learn(strength, settings.epochs, seed)
        trial = gate.judge(strength, calibrated_predictions(candidate, factory, data))
        trials.append(trial)
        if best and merit(trial) <= merit(best[0]):
            break
        if not trial.objections:
            best = trial, candidate
        if is_final(trial):
            break
    if best is None:
        nearest = min(trials, key=lambda trial: len(trial.objections))
        return Verdict("rejected", "; ".join(nearest.objections), None, trials), None
    trial, tip = best
    gains = ", ".join(f"{name} {change.before:.1%} to {change.after:.1%}" for name, change in trial.new.items())
    return Verdict("promoted", f"better on held-out new frames: {gains}", trial.strength, trials), tip


def calibrated_predictions(candidate: Tip, factory: FactoryKnowledge, data: UpdateData) -> Predictions:
    """Sets each temperature by all the evidence: the held-out labels, and the factory's confidence on old data."""
    new, earlier = _logits(candidate, data.new.features), _logits(candidate, data.earlier.features)
    retention, probes = _logits(candidate, factory.scored.features), _logits(candidate, factory.probes)
    held_out_logits = torch.cat([new, earlier])
    held_out_labels = torch.from_numpy(np.concatenate([data.new.labels, data.earlier.labels]))
    old_logits = torch.cat([retention, probes])
    old_targets = torch.from_numpy(np.concatenate([factory.scored_probs, factory.probe_probs]))
    most_labels = len(old_logits) // 2  # new labels may be wrong, so they never outnumber the old data

    for index, columns in enumerate(candidate.schema.columns.values()):
        rows = torch.nonzero(held_out_labels[:, index] != NO_LABEL)[:most_labels, 0]
        targets = label_targets(held_out_labels[rows, index], classes=columns.stop - columns.start)
        candidate.temperature[index] = fit_temperature(
            torch.cat([held_out_logits[rows, columns], old_logits[:, columns]]),
            torch.cat([targets, old_targets[:, columns]]),
        )
    return Predictions(*(candidate.probabilities(logits).numpy() for logits in (new, earlier, retention, probes)))


def _replayed_rows(labels: np.ndarray) -> np.ndarray:
    """The same rows in every update, since what was ever replayed cannot be scored.

    A row is replayed only if that leaves each of its attributes enough labels to be scored.
    """
    has_label = labels != NO_LABEL  # [rows, attributes]
    spare = has_label.sum(0) - FEWEST_RETENTION_LABELS
    spare[spare < 0] = len(labels)  # such an attribute is judged on the probes, so it needs none
    is_replayed = np.zeros(len(labels), bool)
    for row in np.random.default_rng(0).permutation(len(labels))[: int(REPLAY_SHARE * len(labels))]:
        if (spare[has_label[row]] > 0).all():
            spare -= has_label[row]
            is_replayed[row] = True
    return is_replayed


def _logits(tip: Tip, features: list[np.ndarray]) -> torch.Tensor:
    return predict(tip, InMemory(features)).logits if features else torch.empty(0, sum(tip.schema.sizes))


def _probs(tip: Tip, features: list[np.ndarray]) -> np.ndarray:
    return tip.probabilities(_logits(tip, features)).numpy()
