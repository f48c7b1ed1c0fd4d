"""Whether a candidate may take the place of the version in use."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...data.metrics import by_attribute, calibration_error, hits
from ...data.trials import Change, Trial
from ...models.schema import Schema

FEWEST_HELD_OUT = 10
FEWEST_RETENTION_LABELS = 100  # an attribute with fewer is judged on the probes
FEWEST_PROBES = 16
FEWEST_FOR_RECALL = 5
SHIFT_PER_POINT = 0.0175  # the shift on the probes that stands for one point of accuracy
MAX_RECALL_LOSS = 0.15
MAX_PROBE_CLASS_LOSS = 0.5
MAX_CALIBRATION_LOSS = 0.05
SURE_GAIN = 1.645  # standard errors: one chance in twenty
SLIGHT_LOSS = 0.005
OLD_POINT_WORTH = 4  # new points, when passing candidates are ranked


class EvaluationSet(NamedTuple):
    """Some features' labels, and the probabilities that a candidate is compared with."""

    labels: np.ndarray
    before: np.ndarray


class Predictions(NamedTuple):
    new: np.ndarray
    earlier: np.ndarray
    retention: np.ndarray
    probes: np.ndarray


class Gate:
    """`new` is judged against the version in use. The rest is judged against the factory's, so losses cannot add up."""

    def __init__(
        self,
        schema: Schema,
        new: EvaluationSet,
        earlier: EvaluationSet,
        retention: EvaluationSet,
        probes: np.ndarray,
        max_loss_points: float,
    ) -> None:
        self.schema, self.new, self.earlier, self.retention, self.probes = schema, new, earlier, retention, probes
        self.max_loss = max_loss_points / 100
        counts = (retention.labels >= 0).sum(0)
        self.on_probes = [name for name, count in zip(schema.attributes, counts) if count < FEWEST_RETENTION_LABELS]

    def missing_evidence(self) -> str | None:
        if self.on_probes and len(self.probes) < FEWEST_PROBES:
            return (
                f"nothing could show what it forgets of {', '.join(self.on_probes)}: the model has only "
                f"{len(self.probes)} probes; export it with --retention"
            )
        return None

    def judge(self, strength: float, answers: Predictions) -> Trial:
        guarded = {name: self.schema.columns[name] for name in self.on_probes}
        shift = {name: probe_shift(self.probes[:, own], answers.probes[:, own]) for name, own in guarded.items()}
        retention = self._changes(self.retention, answers.retention)
        objections = [
            *self._not_better(answers.new),
            *self._forgotten(answers.retention),
            *self._earlier_lost(answers.earlier),
            *self._classes_lost(answers),
        ]
        limit = 100 * self.max_loss * SHIFT_PER_POINT
        for name, moved in shift.items():
            if not moved <= limit:
                objections.append(f"{name} shifts {moved:.3f} on the probes, and the limit is {limit:.3f}")
        new, earlier = self._changes(self.new, answers.new), self._changes(self.earlier, answers.earlier)
        retention = {name: change for name, change in retention.items() if name not in shift}
        return Trial(strength, new, earlier, retention, shift, objections)

    def _changes(self, exam: EvaluationSet, probs: np.ndarray) -> dict[str, Change]:
        return {
            name: Change(round(float(before.mean()), 4), round(float(after.mean()), 4), len(before))
            for name, before, after in self._paired(exam, probs)
        }

    def _paired(self, exam: EvaluationSet, probs: np.ndarray) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
        after = hits(self.schema, probs, exam.labels)
        return ((name, before, after[name]) for name, before in hits(self.schema, exam.before, exam.labels).items())

    def _not_better(self, probs: np.ndarray) -> Iterator[str]:
        """A sign test: the labels it gains must outnumber those it loses by more than chance."""
        pairs = [(before, after) for _, before, after in self._paired(self.new, probs)]
        gained, lost = (sum(int((a & ~b).sum()) for b, a in sides) for sides in (pairs, [pair[::-1] for pair in pairs]))
        if gained - lost <= SURE_GAIN * math.sqrt(gained + lost):
            yield f"it is no better on the held-out new frames ({gained} labels gained, {lost} lost)"
        yield from self._surely_worse(self.new, probs, "the held-out new frames")

    def _earlier_lost(self, probs: np.ndarray) -> Iterator[str]:
        return self._surely_worse(self.earlier, probs, "earlier held-out frames")

    def _surely_worse(self, exam: EvaluationSet, probs: np.ndarray, what: str) -> Iterator[str]:
        """These sets are small, so a loss counts only where it passes the bound by a standard error."""
        for name, before, after in self._paired(exam, probs):
            loss, error = _paired_loss(before, after)
            if loss - error > self.max_loss:
                yield f"{name} loses {100 * loss:.1f} points on {what}"

    def _forgotten(self, probs: np.ndarray) -> Iterator[str]:
        """The retention set is a sample too. Here the doubt counts against the candidate."""
        for name, before, after in self._paired(self.retention, probs):
            loss, error = _paired_loss(before, after)
            if name not in self.on_probes and loss + error > self.max_loss:
                yield (
                    f"{name} loses {100 * loss:.1f} ± {100 * error:.1f} points on the retention set, "
                    f"and the limit is {100 * self.max_loss:g}"
                )
        old = {name: part for name, part, _ in by_attribute(self.schema, self.retention.before, self.retention.labels)}
        for name, part, truth in by_attribute(self.schema, probs, self.retention.labels):
            worse = calibration_error(part, truth) - calibration_error(old[name], truth)
            if name not in self.on_probes and not worse <= MAX_CALIBRATION_LOSS:
                yield f"{name}'s calibration error grows by {worse:.2f} on the retention set"

    def _classes_lost(self, answers: Predictions) -> Iterator[str]:
        """Each class on its retention images, or where those are too few, on the probes that gave it even odds."""
        for (name, columns), truth in zip(self.schema.columns.items(), self.retention.labels.T):
            for index, label in enumerate(self.schema.attributes[name]):
                own, showing = truth == index, self.probes[:, columns][:, index] > 0.5
                if own.sum() >= FEWEST_FOR_RECALL:
                    before, after = (
                        p[own, columns].argmax(1) == index for p in (self.retention.before, answers.retention)
                    )
                    if (lost := int(before.sum() - after.sum())) > max(MAX_RECALL_LOSS * own.sum(), 1):
                        yield f"{name}={label} loses {lost} of its {own.sum()} retention images"
                if showing.any() and (name in self.on_probes or own.sum() < FEWEST_FOR_RECALL):
                    before, after = (p[showing, columns][:, index].sum() for p in (self.probes, answers.probes))
                    if 1 - after / before > MAX_PROBE_CLASS_LOSS:
                        yield f"{name}={label} loses {1 - after / before:.0%} of its probability on the probes"


def probe_shift(factory: np.ndarray, candidate: np.ndarray) -> float:
    """The mean KL divergence of one attribute's probabilities, [probes, classes], from the factory model's.

    Total variation would not tell scatter, which is harmless, from belief in a class that the factory had ruled out.
    """
    return round(float((candidate * np.log((candidate + 1e-6) / (factory + 1e-6))).sum(1).mean()), 4)


def merit(trial: Trial) -> float:
    """What it gains, less what it costs. Ranking by gain alone would pick whichever stands nearest the bound."""
    return _gain(trial) - OLD_POINT_WORTH * _worst_loss(trial)


def is_final(trial: Trial) -> bool:
    """A stronger penalty is of no use where nothing is gained, or nothing forgotten. It can make a noisy gain sure."""
    return _gain(trial) <= 0 or (not trial.objections and _worst_loss(trial) <= SLIGHT_LOSS)


def _gain(trial: Trial) -> float:
    changes = trial.new.values()
    return float(np.average([c.after - c.before for c in changes], weights=[c.count for c in changes]))


def _worst_loss(trial: Trial) -> float:
    losses = [change.before - change.after for change in trial.retention.values()]
    return max(0, *losses, *(shift / SHIFT_PER_POINT / 100 for shift in trial.probe_shift.values()))


def _paired_loss(before: np.ndarray, after: np.ndarray) -> tuple[float, float]:
    """The fall in accuracy, and its standard error."""
    differences = before.astype(float) - after
    return float(differences.mean()), float(differences.std() / math.sqrt(len(differences)))
