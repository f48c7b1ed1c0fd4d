"""How good a model's probabilities are."""

from collections.abc import Iterator

import msgspec
import numpy as np

from ..models.schema import NO_LABEL, Schema

CALIBRATION_BINS = 15


class Scores(msgspec.Struct):
    accuracy: float
    macro_f1: float
    auroc: float | None  # None where only one class is present
    count: int
    calibration_error: float
    recall: dict[str, float]  # of the classes that are present
    confusion: list[list[int]]  # [true class][predicted class]


def by_attribute(schema: Schema, probs: np.ndarray, labels: np.ndarray) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Each attribute that has labels, with the probabilities and labels of its labelled rows."""
    for (name, columns), truth in zip(schema.columns.items(), labels.T):
        known = truth != NO_LABEL
        if known.any():
            yield name, probs[known, columns], truth[known]


def hits(schema: Schema, probs: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
    return {name: part.argmax(1) == truth for name, part, truth in by_attribute(schema, probs, labels)}


def accuracies(schema: Schema, probs: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    return {name: float(right.mean()) for name, right in hits(schema, probs, labels).items()}


def calibration_error(probs: np.ndarray, truth: np.ndarray) -> float:
    """The expected gap between confidence and accuracy, over bins of equal width."""
    confidence = probs.max(1)
    bins = np.minimum((confidence * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)
    is_right = probs.argmax(1) == truth
    gap_by_bin = np.bincount(bins, weights=confidence - is_right)
    return float(np.abs(gap_by_bin).sum() / len(truth))


def macro_f1(guesses: np.ndarray, truth: np.ndarray, classes: np.ndarray) -> float:
    is_guessed, is_true = guesses[:, None] == classes, truth[:, None] == classes  # [images, classes]
    return float(np.mean(2 * (is_guessed & is_true).sum(0) / (is_guessed.sum(0) + is_true.sum(0))))


def score(schema: Schema, probs: np.ndarray, labels: np.ndarray) -> dict[str, Scores]:
    """Macro averages are over the classes that the labels hold."""
    from sklearn.metrics import roc_auc_score

    result = {}
    for name, part, truth in by_attribute(schema, probs, labels):
        classes, present = schema.attributes[name], np.unique(truth)
        confusion = np.zeros((len(classes), len(classes)), int)
        np.add.at(confusion, (truth, part.argmax(1)), 1)
        right = confusion.diagonal()[present]
        actual = confusion.sum(1)[present]
        areas = [roc_auc_score(truth == c, part[:, c]) for c in present] if len(present) > 1 else None
        result[name] = Scores(
            accuracy=float(right.sum() / len(truth)),
            macro_f1=macro_f1(part.argmax(1), truth, present),
            auroc=float(np.mean(areas)) if areas else None,
            count=len(truth),
            calibration_error=calibration_error(part, truth),
            recall={classes[c]: float(value) for c, value in zip(present, right / actual)},
            confusion=confusion.tolist(),
        )
    return result


def uncertainty(schema: Schema, probs: np.ndarray) -> np.ndarray:
    """From 0 to 1 for each image: one less the lead of the first class over the second, averaged over attributes."""
    doubts = []
    for columns in schema.columns.values():
        second, first = np.sort(probs[:, columns], 1)[:, -2:].T
        doubts.append(1 - (first - second))
    return np.mean(doubts, 0)
