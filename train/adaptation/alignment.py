"""Fitting a camera to the model with no labels: one vector, which is taken off every token of its features."""

from typing import NamedTuple

import numpy as np

from ...models.familiarity import Familiarity
from ...models.schema import Schema

FEWEST_FRAMES, MOST_FRAMES = 100, 300
NEIGHBOURS, ROUNDS = 2, 6
STRANGE_FROM = 0.68  # a camera's median distance; the training data's own is near 0.57
LEAST_GAIN = 0.04  # in median distance
SCENE_SHARE, SCENE_TIMES_USUAL, SCENE_KEPT = 0.2, 3.0, 0.95


class Fit(NamedTuple):
    shift: np.ndarray
    distance_before: float  # medians
    distance_after: float


def fit_camera(familiarity: Familiarity, pooled: np.ndarray, present: np.ndarray) -> Fit | None:
    """None where the `present` shift will do. Frames that are no road scene have no say."""
    distances = familiarity.distances(pooled - present)
    is_road = distances < familiarity.unrecognised_from
    if is_road.sum() < FEWEST_FRAMES or np.median(distances[is_road]) < STRANGE_FROM:
        return None
    shift = _shift_from_nearest(familiarity.centres, pooled[is_road])
    fit = Fit(
        shift, float(np.median(distances[is_road])), float(np.median(familiarity.distances(pooled[is_road] - shift)))
    )
    return fit if fit.distance_before - fit.distance_after >= LEAST_GAIN else None


def scene_explained_away(schema: Schema, usual: np.ndarray, before: np.ndarray, after: np.ndarray) -> str | None:
    """A week of snow is unfamiliar too. It shows as a rare class in many frames, which the shift would take away.

    The arguments are probabilities: on the factory's scenes, and on this camera's frames without and with the shift.
    """
    for attribute, columns in schema.columns.items():
        classes = schema.attributes[attribute]
        shares = (np.bincount(p[:, columns].argmax(1), minlength=len(classes)) / len(p) for p in (usual, before, after))
        for name, usual_share, share_before, share_after in zip(classes, *shares):
            stands_out = share_before >= max(SCENE_SHARE, SCENE_TIMES_USUAL * usual_share)
            if stands_out and share_after < SCENE_KEPT * share_before:
                return f"{attribute}={name}"
    return None


def _shift_from_nearest(centres: np.ndarray, pooled: np.ndarray) -> np.ndarray:
    """Each frame is compared with the factory's scenes that are most like it, so that a run of nights moves nothing."""
    shift = np.zeros(pooled.shape[1], np.float32)
    for _ in range(ROUNDS):
        distances = np.square(centres).sum(1) - 2 * (pooled - shift) @ centres.T
        shift = (pooled - centres[distances.argsort(1)[:, :NEIGHBOURS]].mean(1)).mean(0)
    return shift
