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
        self.tip, self.probes, replay = tip, list(probes), []
        self.scored = LabelledFeatures([], np.zeros((0, len(tip.schema.attributes)), np.int64))
        if retention:
            features, replayed = retention.unpack(), _replayed_rows(retention.labels)
            self.scored = LabelledFeatures(list(features[~replayed]), retention.labels[~replayed])
            replay = list(features[replayed])
        self.replay = Replay(replay, _logits(tip, replay)) if replay else None
        self.on_scored, self.on_probes = _probs(self.tip, self.scored.features), _probs(self.tip, self.probes)

    @classmethod
    def of(cls, factory: ModelFolder) -> "FactoryKnowledge":
        retention = PackedFeatures.load(factory.file(files.RETENTION)) if factory.has(files.RETENTION) else None
        return cls(load_tip(factory), load_probes(factory), retention)


def search(
    memory: FactoryKnowledge, current: Tip, data: UpdateData, settings: SearchSettings, seed: int = 0
) -> tuple[Verdict, Tip | None]:
    """Tries the strengths from weak to strong, for as long as a stronger one could have more merit."""
    new = EvaluationSet(data.new.labels, _probs(current, data.new.features))
    earlier = EvaluationSet(data.earlier.labels, _probs(memory.tip, data.earlier.features))
    retention = EvaluationSet(memory.scored.labels, memory.on_scored)
    gate = Gate(current.schema, new, earlier, retention, memory.on_probes, settings.max_loss_points)
    if lack := gate.missing_evidence():
        return Verdict("skipped", lack), None
    lesson = LflTrainer(current, data.train.features, data.train.labels, memory.replay)
    trials: list[Trial] = []
    best: tuple[Trial, Tip] | None = None
    for strength in sorted(settings.strengths):
        candidate = lesson.learn(strength, settings.epochs, seed)
        trials.append(trial := gate.judge(strength, calibrated_predictions(candidate, memory, data)))
        if best and merit(trial) <= merit(best[0]):
            break
        if not trial.objections:
            best = trial, candidate
        if is_final(trial):
            break
    if best is None:
        nearest = min(trials, key=lambda trial: len(trial.objections))
        return Verdict("rejected", "; ".join(nearest.objections), None, trials), None
    gains = ", ".join(f"{name} {c.before:.1%} to {c.after:.1%}" for name, c in best[0].new.items())
    return Verdict("promoted", f"better on held-out new frames: {gains}", best[0].strength, trials), best[1]


def calibrated_predictions(candidate: Tip, memory: FactoryKnowledge, data: UpdateData) -> Predictions:
    """Sets each temperature by all the evidence: the held-out labels, and the factory's confidence on old data."""
    exams = (data.new, data.earlier, memory.scored)
    logits = [_logits(candidate, features) for features in (*(exam.features for exam in exams), memory.probes)]
    labels = torch.from_numpy(np.concatenate([data.new.labels, data.earlier.labels]))
    labelled, old = torch.cat(logits[:2]), torch.cat(logits[2:])
    factory = torch.from_numpy(np.concatenate([memory.on_scored, memory.on_probes]))
    for index, columns in enumerate(candidate.schema.columns.values()):
        known = torch.nonzero(labels[:, index] >= 0)[: len(old) // 2, 0]  # new labels may be wrong, so they never rule
        targets = label_targets(labels[known, index], columns.stop - columns.start)
        candidate.temperature[index] = fit_temperature(
            torch.cat([labelled[known, columns], old[:, columns]]), torch.cat([targets, factory[:, columns]])
        )
    return Predictions(*(candidate.probabilities(part).numpy() for part in logits))


def _replayed_rows(labels: np.ndarray) -> np.ndarray:
    """The same rows in every update, since what was ever replayed cannot be scored. Scoring is served first."""
    spare = np.maximum((labels >= 0).sum(0) - FEWEST_RETENTION_LABELS, 0)
    spare[(labels >= 0).sum(0) < FEWEST_RETENTION_LABELS] = len(labels)  # such an attribute is not scored here
    replayed = np.zeros(len(labels), bool)
    for row in np.random.default_rng(0).permutation(len(labels))[: int(REPLAY_SHARE * len(labels))]:
        if (spare[labels[row] >= 0] > 0).all():
            spare -= labels[row] >= 0
            replayed[row] = True
    return replayed


def _logits(tip: Tip, features: list[np.ndarray]) -> torch.Tensor:
    return predict(tip, InMemory(features)).logits if features else torch.empty(0, sum(tip.schema.sizes))


def _probs(tip: Tip, features: list[np.ndarray]) -> np.ndarray:
    return tip.probabilities(_logits(tip, features)).numpy()
