"""Whether a candidate may take the place of the version in use."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...data.metrics import by_attribute, calibration_error, hits
from ...data.trials import Change, Trial
from ...models.schema import NO_LABEL, Schema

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
    """A candidate's probabilities on each set."""

    new: np.ndarray
    earlier: np.ndarray
    retention: np.ndarray
    probes: np.ndarray


class _Comparison(NamedTuple):
    """For one attribute: which labelled frames the model had right before, and which the candidate has right."""

    attribute: str
    right_before: np.ndarray
    right_after: np.ndarray

    def change(self) -> Change:
        before, after = float(self.right_before.mean()), float(self.right_after.mean())
        return Change(round(before, 4), round(after, 4), len(self.right_before))

    def loss(self) -> tuple[float, float]:
        """The fall in accuracy, and its standard error."""
        differences = self.right_before.astype(float) - self.right_after
        return float(differences.mean()), float(differences.std() / math.sqrt(len(differences)))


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
        counts = (retention.labels != NO_LABEL).sum(0)
        self.on_probes = [name for name, count in zip(schema.attributes, counts) if count < FEWEST_RETENTION_LABELS]

    def missing_evidence(self) -> str | None:
        if self.on_probes and len(self.probes) < FEWEST_PROBES:
            return (
                f"nothing could show what it forgets of {', '.join(self.on_probes)}: the model has only "
                f"{len(self.probes)} probes; export it with --retention"
            )
        return None

    def judge(self, strength: float, predictions: Predictions) -> Trial:
        new = self._compare(self.new, predictions.new)
        earlier = self._compare(self.earlier, predictions.earlier)
        retention = self._compare(self.retention, predictions.retention)
        retention = [comparison for comparison in retention if comparison.attribute not in self.on_probes]
        shifts = {}
        for attribute in self.on_probes:
            columns = self.schema.columns[attribute]
            shifts[attribute] = probe_shift(self.probes[:, columns], predictions.probes[:, columns])
        objections = [
            *self._not_better(new),
            *self._surely_worse(new, "the held-out new frames"),
            *self._forgotten(retention),
            *self._miscalibrated(predictions.retention),
            *self._surely_worse(earlier, "earlier held-out frames"),
            *self._classes_lost(predictions),
            *self._shifted(shifts),
        ]
        return Trial(strength, _changes(new), _changes(earlier), _changes(retention), shifts, objections)

    def _compare(self, evaluation: EvaluationSet, probs: np.ndarray) -> list[_Comparison]:
        before = hits(self.schema, evaluation.before, evaluation.labels)
        after = hits(self.schema, probs, evaluation.labels)
        return [_Comparison(attribute, before[attribute], after[attribute]) for attribute in before]

    def _not_better(self, comparisons: list[_Comparison]) -> Iterator[str]:
        """A sign test: the labels it gains must outnumber those it loses by more than chance."""
        gained = lost = 0
        for _, right_before, right_after in comparisons:
            gained += int(np.sum(right_after & ~right_before))
            lost += int(np.sum(right_before & ~right_after))
        if gained - lost <= SURE_GAIN * math.sqrt(gained + lost):
            yield f"it is no better on the held-out new frames ({gained} labels gained, {lost} lost)"

    def _surely_worse(self, comparisons: list[_Comparison], where: str) -> Iterator[str]:
        """These sets are small, so a loss counts only where it passes the bound by a standard error."""
        for comparison in comparisons:
            loss, error = comparison.loss()
            if loss - error > self.max_loss:
                yield f"{comparison.attribute} loses {100 * loss:.1f} points on {where}"

    def _forgotten(self, comparisons: list[_Comparison]) -> Iterator[str]:
        """The retention set is a sample too. Here the doubt counts against the candidate."""
        for comparison in comparisons:
            loss, error = comparison.loss()
            if loss + error > self.max_loss:
                yield (
                    f"{comparison.attribute} loses {100 * loss:.1f} ± {100 * error:.1f} points on the retention set, "
                    f"and the limit is {100 * self.max_loss:g}"
                )

    def _miscalibrated(self, probs: np.ndarray) -> Iterator[str]:
        before = by_attribute(self.schema, self.retention.before, self.retention.labels)
        after = by_attribute(self.schema, probs, self.retention.labels)
        for (attribute, probs_before, truth), (_, probs_after, _) in zip(before, after):
            growth = calibration_error(probs_after, truth) - calibration_error(probs_before, truth)
            if attribute not in self.on_probes and not growth <= MAX_CALIBRATION_LOSS:  # NaN fails too
                yield f"{attribute}'s calibration error grows by {growth:.2f} on the retention set"

    def _shifted(self, shifts: dict[str, float]) -> Iterator[str]:
        limit = 100 * self.max_loss * SHIFT_PER_POINT
        for attribute, shift in shifts.items():
            if not shift <= limit:  # NaN fails too
                yield f"{attribute} shifts {shift:.3f} on the probes, and the limit is {limit:.3f}"

    def _classes_lost(self, predictions: Predictions) -> Iterator[str]:
        """Each class is judged on its retention images. Where those are too few, it is judged on the probes."""
        for (attribute, columns), truth in zip(self.schema.columns.items(), self.retention.labels.T):
            guesses_before = self.retention.before[:, columns].argmax(1)
            guesses_after = predictions.retention[:, columns].argmax(1)
            for index, name in enumerate(self.schema.attributes[attribute]):
                is_this_class = truth == index
                images = int(is_this_class.sum())
                if images >= FEWEST_FOR_RECALL:
                    found_before = np.sum(guesses_before[is_this_class] == index)
                    found_after = np.sum(guesses_after[is_this_class] == index)
                    lost = int(found_before - found_after)
                    if lost > max(MAX_RECALL_LOSS * images, 1):
                        yield f"{attribute}={name} loses {lost} of its {images} retention images"
                if images < FEWEST_FOR_RECALL or attribute in self.on_probes:
                    column = columns.start + index
                    share_lost = _probability_lost(self.probes[:, column], predictions.probes[:, column])
                    if share_lost > MAX_PROBE_CLASS_LOSS:
                        yield f"{attribute}={name} loses {share_lost:.0%} of its probability on the probes"


def _changes(comparisons: list[_Comparison]) -> dict[str, Change]:
    return {comparison.attribute: comparison.change() for comparison in comparisons}


def _probability_lost(before: np.ndarray, after: np.ndarray) -> float:
    """The share that one class loses, on the probes where it had better than even odds."""
    showing = before > 0.5
    return float(1 - after[showing].sum() / before[showing].sum()) if showing.any() else 0.0


def probe_shift(factory: np.ndarray, candidate: np.ndarray) -> float:
    """The mean KL divergence of one attribute's probabilities, [probes, classes], from the factory model's.

    Total variation would not tell scatter, which is harmless, from belief in a class that the factory had ruled out.
    """
    divergences = np.sum(candidate * np.log((candidate + 1e-6) / (factory + 1e-6)), 1)
    return round(float(divergences.mean()), 4)


def merit(trial: Trial) -> float:
    """What it gains, less what it costs. Ranking by gain alone would pick whichever stands nearest the bound."""
    return _gain(trial) - OLD_POINT_WORTH * _worst_loss(trial)


def is_final(trial: Trial) -> bool:
    """A stronger penalty is of no use where nothing is gained, or nothing forgotten. It can make a noisy gain sure."""
    forgets_nothing = not trial.objections and _worst_loss(trial) <= SLIGHT_LOSS
    return _gain(trial) <= 0 or forgets_nothing


def _gain(trial: Trial) -> float:
    changes = trial.new.values()
    gains = [change.after - change.before for change in changes]
    return float(np.average(gains, weights=[change.count for change in changes]))


def _worst_loss(trial: Trial) -> float:
    on_retention = [change.before - change.after for change in trial.retention.values()]
    on_probes = [shift / SHIFT_PER_POINT / 100 for shift in trial.probe_shift.values()]
    return max([0, *on_retention, *on_probes])
