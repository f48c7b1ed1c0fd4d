"""Fitting a model's familiarity to its training data, and widening it to what the model learns later."""

import math

import numpy as np

from ..models.familiarity import UNFAMILIAR_FROM, Familiarity

FEWEST_HELD_OUT = 10
FEWEST_FOR_UNRECOGNISED = 1000  # training images; a model that has seen fewer would refuse many a real road
UNRECOGNISED_FROM = 5.0
MOST_IMAGES = 8000
CENTRES, MOST_CENTRES = 256, 512
IMAGES_PER_CENTRE = 8
FAMILIAR_SHARE = 0.97  # of the images that it is widened to
_WIDENINGS = (0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
_LEAST_SHRINKAGE = 0.002
_SCATTER = 3.0  # times the difference between two averages


def fit(train: np.ndarray, held_out: np.ndarray) -> Familiarity | None:
    """From pooled features. The held-out ones set the unit, since the others lie nearer than any new picture would."""
    from sklearn.covariance import ledoit_wolf_shrinkage, shrunk_covariance

    if len(held_out) < FEWEST_HELD_OUT or len(np.unique(train, axis=0)) < 2 * IMAGES_PER_CENTRE:
        return None
    shrinkage = max(ledoit_wolf_shrinkage(train), _LEAST_SHRINKAGE)
    whitening = _whitening(shrunk_covariance(np.cov(train.T), shrinkage))
    unrecognised_from = UNRECOGNISED_FROM if len(train) >= FEWEST_FOR_UNRECOGNISED else math.inf
    unscaled = Familiarity(train.mean(0), whitening, _centres(train, CENTRES), unrecognised_from)
    unit = np.percentile(unscaled.distances(held_out), 99) / UNFAMILIAR_FROM
    return unscaled._replace(whitening=(whitening / np.sqrt(unit)).astype(np.float32))


def widened(before: Familiarity, learned: np.ndarray) -> Familiarity:
    """As little as makes these pooled features familiar. Whatever was familiar stays so."""
    strange = learned[before.distances(learned) > UNFAMILIAR_FROM]
    if len(strange) <= (1 - FAMILIAR_SHARE) * len(learned):
        return before
    whitened = ((strange - before.mean) @ before.whitening).astype(np.float64)
    spread = whitened.T @ whitened * len(before.mean) / len(strange)  # the factory's own pictures have about 1
    centres = np.concatenate([before.centres, _centres(strange, CENTRES // 8)])
    if len(centres) > MOST_CENTRES:  # the factory's stay, and the newest
        centres = np.concatenate([centres[:CENTRES], centres[CENTRES - MOST_CENTRES :]])
    after = before
    for share in _WIDENINGS:
        narrowing = _whitening(np.eye(len(spread)) + share * spread)
        after = before._replace(whitening=before.whitening @ narrowing, centres=centres)
        if np.mean(after.distances(learned) <= UNFAMILIAR_FROM) >= FAMILIAR_SHARE:
            break
    return after


def widened_to_averages(before: Familiarity, averages: np.ndarray) -> Familiarity:
    """Single frames lie further out than their averages, so each average stands for a few that are scattered again."""
    random, count = np.random.default_rng(0), min(IMAGES_PER_CENTRE * len(averages), MOST_IMAGES)
    rows, first, second = random.integers(len(averages), size=(3, count))
    return widened(before, averages[rows] + _SCATTER * (averages[first] - averages[second]))


def _whitening(covariance: np.ndarray) -> np.ndarray:
    variances, directions = np.linalg.eigh(covariance)
    return (directions / np.sqrt(variances)).astype(np.float32)


def _centres(pooled: np.ndarray, most: int) -> np.ndarray:
    """Each is the mean of at least `IMAGES_PER_CENTRE` images."""
    from sklearn.cluster import KMeans

    count = min(most, len(np.unique(pooled, axis=0)) // IMAGES_PER_CENTRE)
    if not count:
        return pooled[:0]
    clusters = KMeans(count, max_iter=20, random_state=0).fit(pooled)
    nearest = clusters.transform(pooled).argsort(0).T  # [clusters, images]
    sizes = np.maximum(np.bincount(clusters.labels_, minlength=count), IMAGES_PER_CENTRE)  # pyright: ignore
    return np.stack([pooled[rows[:size]].mean(0) for rows, size in zip(nearest, sizes)])
