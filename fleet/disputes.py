"""Vehicles whose labels are contradicted by other vehicles that met the same scenes."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..models.schema import NO_LABEL, Schema

NEAR = 1.3  # times the usual distance from one of a vehicle's averages to the next
OUTVOTED_SHARE, FEWEST_OUTVOTED = 0.3, 3  # of its averages that have a label for the attribute


class Testimony(NamedTuple):
    """Averages of frames, from many vehicles."""

    vehicles: np.ndarray  # the number of each one's
    summaries: np.ndarray
    labels: np.ndarray
    lifts: np.ndarray  # the factory model's probabilities, over its usual ones


class Dispute(NamedTuple):
    vehicle: int
    attribute: str
    share: float  # of its averages that were outvoted
    said: str  # the class, most often
    others_said: str
    others: list[int]


def disputes(schema: Schema, testimony: Testimony) -> Iterator[Dispute]:
    """Each vehicle that met a scene has one vote on it. The factory model breaks a tie."""
    for position, (attribute, classes) in enumerate(schema.attributes.items()):
        labelled = Testimony(*(part[testimony.labels[:, position] != NO_LABEL] for part in testimony))
        labels, lifts = labelled.labels[:, position], labelled.lifts[:, schema.columns[attribute]]
        for vehicle in np.unique(labelled.vehicles).tolist():
            outvoted, opponents = Counter(), Counter()
            for row, witnesses in _witnesses(labelled, vehicle):
                votes = np.bincount(labels[[row, *witnesses]], minlength=len(classes))
                winner = np.lexsort((lifts[row], votes))[-1]
                if winner != labels[row]:
                    outvoted[classes[labels[row]], classes[winner]] += 1
                    opponents.update(labelled.vehicles[witnesses[labels[witnesses] == winner]].tolist())
            share = outvoted.total() / np.sum(labelled.vehicles == vehicle)
            if outvoted.total() >= FEWEST_OUTVOTED and share >= OUTVOTED_SHARE:
                (said, others_said), _ = outvoted.most_common(1)[0]
                others = [other for other, _ in opponents.most_common(3)]
                yield Dispute(vehicle, attribute, float(share), said, others_said, others)


def _witnesses(testimony: Testimony, vehicle: int) -> Iterator[tuple[int, np.ndarray]]:
    """Each row of this vehicle, with the nearest row of every other vehicle that has one near it."""
    is_own, summaries = testimony.vehicles == vehicle, testimony.summaries
    own = np.flatnonzero(is_own)
    if len(own) < FEWEST_OUTVOTED:
        return
    squares = np.square(summaries).sum(1)
    distances = np.sqrt(np.maximum(squares[own, None] + squares - 2 * summaries[own] @ summaries.T, 0))
    reach = NEAR * np.median(np.sort(distances[:, own], 1)[:, 1])
    for row, its_distances in zip(own.tolist(), distances):
        near = np.flatnonzero((its_distances <= reach) & ~is_own)
        near = near[its_distances[near].argsort()]
        _, first_of_each = np.unique(testimony.vehicles[near], return_index=True)
        yield row, near[first_of_each]
