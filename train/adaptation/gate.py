"""Whether a candidate may take the place of the version in use. It must gain on new frames, and keep what was known."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...data.metrics import by_attribute, calibration_error, hits, macro_f1
from ...data.trials import Change, Trial
from ...models.schema import NO_LABEL, Schema
from .significance import allowed_chance, chance_of_gain

FEWEST_RETENTION_LABELS = 100  # an attribute with fewer is judged on the probes
FEWEST_PROBES = 12
FEWEST_FOR_RECALL = 5
FEW_PROBES, FEWEST_TO_RELEARN = 2, 5  # that show a class, and held-out new frames of it
FEWEST_FOR_F1 = 20  # retention images of a class; with fewer, one image would move macro F1 by a point
SHIFT_PER_POINT = 0.01  # the shift on the probes that stands for one point of accuracy
ODDS_SHIFT_PER_POINT = 0.3  # the move of a class's threshold, in logits, that stands for one point of macro F1
MAX_RECALL_LOSS = 0.15
MAX_PROBE_CLASS_LOSS = 0.5
MAX_CALIBRATION_LOSS = 0.05
NOT_SURE = "is not surely better"


class EvaluationSet(NamedTuple):
    """Some features' labels, and the probabilities that a candidate is compared with."""

    labels: np.ndarray
    before: np.ndarray
    groups: Sequence[str] = ()


class Probes(NamedTuple):
    """The factory model's probabilities on the probes, and then on roughened copies of them."""

    probs: np.ndarray
    plain: int  # how many are the probes themselves


class Predictions(NamedTuple):
    """A candidate's probabilities on each set."""

    new: np.ndarray
    earlier: np.ndarray
    retention: np.ndarray
    probes: np.ndarray


class Objection(NamedTuple):
    attribute: str
    text: str  # which goes on from "it"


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
        probes: Probes,
        max_loss_points: float,
        earlier_tries: int = 0,
        is_merge: bool = False,
    ) -> None:
        """A merge's gains are not tested, since each has passed that test on its own vehicle."""
        self.is_merge = is_merge
        self.schema, self.new, self.earlier, self.retention = schema, new, earlier, retention
        self.probes, self.plain_probes = probes
        self.max_loss, self.earlier_tries = max_loss_points / 100, earlier_tries
        counts = (retention.labels != NO_LABEL).sum(0)
        self.on_probes = [name for name, count in zip(schema.attributes, counts) if count < FEWEST_RETENTION_LABELS]

    def missing_evidence(self) -> str | None:
        if self.on_probes and self.plain_probes < FEWEST_PROBES:
            return (
                f"nothing could show what it forgets of {', '.join(self.on_probes)}: the model has only "
                f"{self.plain_probes} probes to score; export it with --retention"
            )
        return None

    def judge(self, strength: float, predictions: Predictions, crossed_gains: Sequence[int] = ()) -> Trial:
        """`crossed_gains` come from a cross-check: a net gain for each group that the candidate trained on."""
        new = self._compare(self.new, predictions.new)
        earlier = self._compare(self.earlier, predictions.earlier)
        retention = self._compare(self.retention, predictions.retention)
        retention = [comparison for comparison in retention if comparison.attribute not in self.on_probes]
        f1 = dict(self._macro_f1(predictions.retention))
        shifts = {}
        for attribute in self.on_probes:
            columns = self.schema.columns[attribute]
            shifts[attribute] = probe_shift(self.probes[:, columns], predictions.probes[:, columns])
        harms = [
            *self._classes_lost(predictions),
            *self._forgotten(retention, f1),
            *self._shifted(shifts),
            *self._thresholds_moved(predictions.probes),
            *self._miscalibrated(predictions.retention),
            *self._surely_worse(earlier, "frames that earlier updates held out"),
        ]
        own_gains = net_gains(self.schema, self.new, predictions.new)
        gains = [*own_gains, *crossed_gains]
        chance = 0.0 if self.is_merge else chance_of_gain(gains)
        is_sure = chance <= allowed_chance(self.earlier_tries, cross_checked=bool(crossed_gains))
        doubts = [
            *([] if is_sure else [_not_surely_better(gains)]),
            *self._surely_worse(new, "the vehicles' averages" if self.is_merge else "the held-out new frames"),
        ]
        return Trial(
            strength=strength,
            new=_changes(new),
            earlier=_changes(earlier),
            retention=_changes(retention),
            probe_shift=shifts,
            objections=[objection.text for objection in (*harms, *doubts)],
            retention_f1=f1,
            harmed=list(dict.fromkeys(harm.attribute for harm in harms)),
            frames=len(self.new.labels),
            groups=len(own_gains),
            crossed_groups=len(crossed_gains),
            chance=float(f"{chance:.3g}"),
        )

    def _compare(self, evaluation: EvaluationSet, probs: np.ndarray) -> list[_Comparison]:
        before = hits(self.schema, evaluation.before, evaluation.labels)
        after = hits(self.schema, probs, evaluation.labels)
        return [_Comparison(attribute, before[attribute], after[attribute]) for attribute in before]

    def _surely_worse(self, comparisons: list[_Comparison], where: str) -> Iterator[Objection]:
        """These sets are small, so a loss counts only where it passes the bound by a standard error."""
        for comparison in comparisons:
            loss, error = comparison.loss()
            if loss - error > self.max_loss:
                name = comparison.attribute
                yield Objection(name, f"would lose {100 * loss:.1f} points of {name} on {where}")

    def _macro_f1(self, probs: np.ndarray) -> Iterator[tuple[str, Change]]:
        for attribute, probs_before, probs_after, truth in self._on_retention(probs):
            classes = np.flatnonzero(np.bincount(truth) >= FEWEST_FOR_F1)
            if len(classes):
                before, after = (macro_f1(part.argmax(1), truth, classes) for part in (probs_before, probs_after))
                yield attribute, Change(round(before, 4), round(after, 4), len(truth))

    def _forgotten(self, comparisons: list[_Comparison], f1: dict[str, Change]) -> Iterator[Objection]:
        """The retention set is a sample too. For accuracy, the doubt counts against the candidate."""
        limit = f"on the retention set, where the limit is {100 * self.max_loss:g}"
        for comparison in comparisons:
            name, (loss, error) = comparison.attribute, comparison.loss()
            if loss + error > self.max_loss:
                yield Objection(name, f"would lose {100 * loss:.1f} ± {100 * error:.1f} points of {name} {limit}")
            elif name in f1 and (f1_loss := f1[name].before - f1[name].after) > self.max_loss:
                yield Objection(name, f"would lose {100 * f1_loss:.1f} points of {name}'s macro F1 {limit}")

    def _miscalibrated(self, probs: np.ndarray) -> Iterator[Objection]:
        for attribute, probs_before, probs_after, truth in self._on_retention(probs):
            growth = calibration_error(probs_after, truth) - calibration_error(probs_before, truth)
            if not growth <= MAX_CALIBRATION_LOSS:  # NaN fails too
                text = f"would be wrongly sure or unsure of {attribute} on the retention set, by {growth:.0%} more"
                yield Objection(attribute, text)

    def _on_retention(self, probs: np.ndarray) -> Iterator[tuple[str, np.ndarray, np.ndarray, np.ndarray]]:
        """For each attribute that it can judge: the probabilities before and after, and the labels."""
        before = by_attribute(self.schema, self.retention.before, self.retention.labels)
        after = by_attribute(self.schema, probs, self.retention.labels)
        for (attribute, probs_before, truth), (_, probs_after, _) in zip(before, after):
            if attribute not in self.on_probes:
                yield attribute, probs_before, probs_after, truth

    def _shifted(self, shifts: dict[str, float]) -> Iterator[Objection]:
        for attribute, shift in shifts.items():
            points = shift / SHIFT_PER_POINT
            if not points <= 100 * self.max_loss:  # NaN fails too
                text = f"would change its answers for {attribute} on familiar scenes, by the probes"
                yield Objection(attribute, f"{text}, {points / (100 * self.max_loss or 1):.1f} times as much as it may")

    def _thresholds_moved(self, probs: np.ndarray) -> Iterator[Objection]:
        """A rare class can lose a third of its recall while the mean shift stays small."""
        for attribute in self.on_probes:
            for column, name in enumerate(self.schema.attributes[attribute], self.schema.columns[attribute].start):
                move = odds_shift(self.probes[:, column], probs[:, column])
                if abs(move) > 100 * self.max_loss * ODDS_SHIFT_PER_POINT and not self._is_relearned(attribute, name):
                    how = "more" if move > 0 else "less"
                    yield Objection(attribute, f"would say {attribute}={name} {how} readily than before, by the probes")

    def _classes_lost(self, predictions: Predictions) -> Iterator[Objection]:
        """Each class is judged on its retention images. Where those are too few, it is judged on the probes."""
        for (attribute, columns), truth in zip(self.schema.columns.items(), self.retention.labels.T):
            classes = self.schema.attributes[attribute]
            guesses_before = self.retention.before[:, columns].argmax(1)
            guesses_after = predictions.retention[:, columns].argmax(1)
            for index, name in enumerate(classes):
                is_this_class = truth == index
                images = int(is_this_class.sum())
                if images >= FEWEST_FOR_RECALL:
                    found_before = np.sum(guesses_before[is_this_class] == index)
                    found_after = np.sum(guesses_after[is_this_class] == index)
                    lost = int(found_before - found_after)
                    if lost > max(MAX_RECALL_LOSS * images, 1):
                        instead = _taken_for(predictions.retention[is_this_class, columns], index, classes)
                        text = f"would take {lost} of the {images} retention images of {attribute}={name} for {instead}"
                        yield Objection(attribute, text)
                showing = self._probes_showing(attribute, name)
                is_on_probes = images < FEWEST_FOR_RECALL or attribute in self.on_probes
                if len(showing) and is_on_probes and not self._is_relearned(attribute, name):
                    before, after = self.probes[showing, columns], predictions.probes[showing, columns]
                    if 1 - after[:, index].sum() / before[:, index].sum() > MAX_PROBE_CLASS_LOSS:
                        instead = _taken_for(after, index, classes)
                        yield Objection(attribute, f"would take most {attribute}={name} for {instead}, by the probes")

    def _probes_showing(self, attribute: str, name: str) -> np.ndarray:
        """Their rows. A rough copy may show a class by chance, so those are left out."""
        column = self.schema.columns[attribute].start + self.schema.attributes[attribute].index(name)
        return np.flatnonzero(self.probes[: self.plain_probes, column] > 0.5)

    def _is_relearned(self, attribute: str, name: str) -> bool:
        """Of a class that it hardly saw, the factory knows a few images by heart. New labels know it better."""
        new_labels = self.new.labels[:, list(self.schema.attributes).index(attribute)]
        new_frames = np.sum(new_labels == self.schema.attributes[attribute].index(name))
        return len(self._probes_showing(attribute, name)) <= FEW_PROBES and new_frames >= FEWEST_TO_RELEARN


def net_gains(schema: Schema, evaluation: EvaluationSet, probs: np.ndarray) -> list[int]:
    """For each group, the labels that these probabilities gain less those that they lose."""
    gains: Counter[str] = Counter(dict.fromkeys(evaluation.groups, 0))
    for columns, truth in zip(schema.columns.values(), evaluation.labels.T):
        right_before = evaluation.before[:, columns].argmax(1) == truth
        right_after = probs[:, columns].argmax(1) == truth
        for group, gain in zip(evaluation.groups, right_after.astype(int) - right_before, strict=True):
            gains[group] += int(gain)
    return list(gains.values())


def _not_surely_better(gains: list[int]) -> Objection:
    better, worse = sum(gain > 0 for gain in gains), sum(gain < 0 for gain in gains)
    counts = f"it does better in {better} of {len(gains)} held-out groups of frames and worse in {worse}"
    return Objection("", f"{NOT_SURE}: {counts}")


def _changes(comparisons: list[_Comparison]) -> dict[str, Change]:
    return {comparison.attribute: comparison.change() for comparison in comparisons}


def _taken_for(probs: np.ndarray, true_class: int, classes: list[str]) -> str:
    return next(classes[index] for index in np.argsort(-probs.sum(0)) if index != true_class)


def probe_shift(factory: np.ndarray, candidate: np.ndarray) -> float:
    """The mean KL divergence of one attribute's probabilities, [probes, classes], from the factory model's.

    Total variation would not tell scatter, which is harmless, from belief in a class that the factory had ruled out.
    """
    divergences = np.sum(candidate * np.log((candidate + 1e-6) / (factory + 1e-6)), 1)
    return round(float(divergences.mean()), 4)


def odds_shift(factory: np.ndarray, candidate: np.ndarray) -> float:
    """How far one class's log odds have moved, on the probes that lie near its threshold."""
    factory, candidate = np.clip(factory, 1e-4, 1 - 1e-4), np.clip(candidate, 1e-4, 1 - 1e-4)
    nearness = factory * (1 - factory)
    moves = np.log(candidate / (1 - candidate)) - np.log(factory / (1 - factory))
    return float(np.sum(nearness * moves) / (nearness.sum() + 1))  # the 1 keeps a lone probe from deciding


def losses_in_points(retention: dict[str, Change], probe_shifts: dict[str, float]) -> dict[str, float]:
    """Each attribute's loss on old data, from whichever of the two measures it."""
    on_retention = {name: 100 * (change.before - change.after) for name, change in retention.items()}
    return {name: shift / SHIFT_PER_POINT for name, shift in probe_shifts.items()} | on_retention


def cost_in_points(trial: Trial) -> float:
    """Its worst loss on old data."""
    return max([0, *losses_in_points(trial.retention, trial.probe_shift).values()])
