"""Vehicles whose labels are contradicted by other vehicles that met the same scenes.

Rain and fog look much alike, and both labels can be right. So two claims clash only where neither their summaries
nor the factory model can tell their scenes apart.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..models.averages import Averages
from ..models.schema import Schema

FEWEST_AVERAGES = 3  # in a claim
SAME_SCENES_WITHIN = 0.1  # the squared gap between two claims' centres, as a share of their spread
TOLD_APART_FROM = 0.7  # the area under the ROC curve of the factory model's odds between their classes
OUTVOTED_SHARE = 0.3  # of a vehicle's averages that have a label for the attribute


class Claim(NamedTuple):
    """That these scenes are of this class."""

    vehicle: str
    attribute: str
    name: str  # of the class
    centre: np.ndarray
    spread: float  # the variance of its averages, summed over the channels
    lifts: dict[str, np.ndarray]  # by class, for each average: the log of the factory's probability over its usual one

    @property
    def size(self) -> int:
        return len(self.lifts[self.name])


def claims_of(vehicle: str, schema: Schema, averages: Averages, lifts: np.ndarray) -> Iterator[Claim]:
    for (attribute, classes), labels in zip(schema.attributes.items(), averages.labels.T):
        for index, name in enumerate(classes):
            rows = np.flatnonzero(labels == index)
            if len(rows) >= FEWEST_AVERAGES:
                summaries = averages.factorys_summaries[rows]
                by_class = dict(zip(classes, lifts[rows, schema.columns[attribute]].T))
                yield Claim(
                    vehicle, attribute, name, summaries.mean(0), float(summaries.var(0, ddof=1).sum()), by_class
                )


def why_outvoted(own: Sequence[Claim], witnesses: Sequence[Claim]) -> str | None:
    """Each vehicle that met a claim's scenes has one vote on them. The factory model breaks a tie."""
    claimed, lost = Counter(), Counter()
    for claim in own:
        claimed[claim.attribute] += claim.size
    for claim in sorted(own, key=lambda one: one.size):
        voters = [other for other in witnesses if other.vehicle != claim.vehicle and _met_the_same(claim, other)]
        votes = Counter([claim.name, *(voter.name for voter in voters)])
        winner = max(votes, key=lambda name: (votes[name], claim.lifts[name].mean()))
        lost[claim.attribute] += claim.size * (winner != claim.name)
        if lost[claim.attribute] >= OUTVOTED_SHARE * claimed[claim.attribute]:
            others = ", ".join([voter.vehicle for voter in voters if voter.name == winner][:3])
            return f"it says {claim.attribute}={claim.name} of the scenes that others call {winner} ({others})"
    return None


def _met_the_same(claim: Claim, other: Claim) -> bool:
    if claim.attribute != other.attribute:
        return False
    by_chance = claim.spread / claim.size + other.spread / other.size
    gap = np.square(claim.centre - other.centre).sum() - by_chance
    if gap > SAME_SCENES_WITHIN * (claim.spread + other.spread):
        return False
    own_odds, others_odds = (one.lifts[claim.name] - one.lifts[other.name] for one in (claim, other))
    return bool(np.mean(own_odds[:, None] > others_odds) < TOLD_APART_FROM)
