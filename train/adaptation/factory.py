"""What the factory model knew, in parts with one use each: to rehearse, or to score."""

from typing import NamedTuple

import numpy as np

from ...models import manifest as files
from ...models.averages import remembered_by
from ...models.checkpoint import load_probes, load_tip, weights_digest
from ...models.familiarity import pooled
from ...models.features import PackedFeatures
from ...models.manifest import ModelFolder
from ...models.network import Tip
from ...models.schema import NO_LABEL
from .gate import FEWEST_RETENTION_LABELS, Probes
from .rehearsal import Rehearsal
from .summaries import probabilities, summarised

REPLAY_SHARE = 0.4
REHEARSED_EVERY = 3  # probes
ROUGH_COPIES = 2  # of each probe
GRAIN, GRAIN_OF_THE_MEAN = 2.0, 1.5  # times the difference between two probes
_NEIGHBOURS = 8


class LabelledFeatures(NamedTuple):
    features: list[np.ndarray]  # the trunk's, or summaries
    labels: np.ndarray
    groups: tuple[str, ...] = ()


class FactoryKnowledge:
    """As summaries, made by the blocks of `current`: the version that an update starts from."""

    def __init__(
        self,
        tip: Tip,
        probes: np.ndarray,
        retention: PackedFeatures | None,
        current: Tip | None = None,
        remembered: np.ndarray | None = None,
    ) -> None:
        """`remembered` are summaries of what vehicles had taught the factory model."""
        self.tip = tip
        # The updates of release 0.1.0 changed the blocks too.
        other_blocks = None if current is None or have_same_blocks(tip, current) else current

        def by_both(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            factorys = summarised(tip, features)
            return summarised(other_blocks, features) if other_blocks else factorys, factorys

        plain, factorys_plain = by_both(probes)
        is_scored = _scored_probes(probabilities(tip, factorys_plain))
        rough, factorys_rough = by_both(_roughened(probes[is_scored]))
        self.probes = list(np.concatenate([plain[is_scored], rough]))
        self.probe_probs = Probes(
            probabilities(tip, np.concatenate([factorys_plain[is_scored], factorys_rough])), int(is_scored.sum())
        )

        images, labels = probes[:0], np.zeros((0, len(tip.schema.attributes)), np.int64)
        is_replayed = np.zeros(0, bool)
        if retention:
            images, labels, is_replayed = retention.unpack(), retention.labels, replayed_rows(retention)
        scored, factorys_scored = by_both(images[~is_replayed])
        self.scored = LabelledFeatures(list(scored), labels[~is_replayed])
        self.scored_probs = probabilities(tip, factorys_scored)

        rehearsed = np.concatenate([images[is_replayed], probes[~is_scored], _roughened(probes[~is_scored])])
        own, factorys = by_both(rehearsed)
        if remembered is not None:
            own, factorys = np.concatenate([own, remembered]), np.concatenate([factorys, remembered])
        self.rehearsal = Rehearsal(tip, own, factorys) if len(own) else None

    @classmethod
    def of(cls, factory: ModelFolder, current: Tip | None = None) -> "FactoryKnowledge":
        retention = PackedFeatures.load(factory.file(files.RETENTION)) if factory.has(files.RETENTION) else None
        return cls(load_tip(factory), load_probes(factory), retention, current, remembered_by(factory))


def have_same_blocks(tip: Tip, other: Tip) -> bool:
    digests = [(weights_digest(one.blocks), weights_digest(one.norm)) for one in (tip, other)]
    return digests[0] == digests[1]


def _scored_probes(probs: np.ndarray) -> np.ndarray:
    """Each class's best probe is its guard, and its next best is there to be rehearsed."""
    is_scored, by_probability = np.arange(len(probs)) % REHEARSED_EVERY != 0, probs.argsort(0)
    is_scored[by_probability[-2:-1].ravel()] = False
    is_scored[by_probability[-1:].ravel()] = True
    return is_scored


def _roughened(probes: np.ndarray) -> np.ndarray:
    """Copies with the grain that averaging took out. The difference between two like probes is mostly such grain.

    A tip easily tells smooth probes from real frames. It could then keep its answers on those, and forget all else.
    """
    if len(probes) < 2:
        return probes[:0]
    random, means, count = np.random.default_rng(0), pooled(probes), ROUGH_COPIES * len(probes)
    distances = np.square(means).sum(1) - 2 * means @ means.T
    neighbours = distances.argsort(1)[:, 1 : _NEIGHBOURS + 1]
    first = random.integers(len(probes), size=count)
    second = neighbours[first, random.integers(neighbours.shape[1], size=count)]
    grain = probes[first].astype(np.float32) - probes[second]
    its_mean = grain.mean(1, keepdims=True)
    rough = np.tile(probes, (ROUGH_COPIES, 1, 1)) + GRAIN * (grain - its_mean) + GRAIN_OF_THE_MEAN * its_mean
    return rough.astype(np.float16)


def replayed_rows(retention: PackedFeatures) -> np.ndarray:
    """What was ever rehearsed cannot be scored. So each row goes by its own image, whatever else the set holds."""
    if retention.keys is None:
        return _replayed_rows_without_keys(retention.labels)
    return (retention.keys < 0) | (retention.keys % 1000 < 1000 * REPLAY_SHARE)


def _replayed_rows_without_keys(labels: np.ndarray) -> np.ndarray:
    """For a bundle of format 1, whose vehicles have rehearsed just these rows."""
    has_label = labels != NO_LABEL  # [rows, attributes]
    spare = has_label.sum(0) - FEWEST_RETENTION_LABELS
    spare[spare < 0] = len(labels)  # such an attribute is judged on the probes, so it needs none
    is_replayed = np.zeros(len(labels), bool)
    for row in np.random.default_rng(0).permutation(len(labels))[: int(REPLAY_SHARE * len(labels))]:
        if (spare[has_label[row]] > 0).all():
            spare -= has_label[row]
            is_replayed[row] = True
    return is_replayed
