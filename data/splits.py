"""Holding out data by whole groups."""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ..core.errors import RoadsceneError
from ..core.storage import fingerprint
from .examples import Example, free_text_in, merged, read_examples, without_attributes

log = logging.getLogger(__name__)

VALIDATION_SHARE = 0.15
_NEVER = float("-inf")


class Splits(NamedTuple):
    train: list[Example]
    val: list[Example]
    test: list[Example]  # known only so that nothing picks them


def hold_out(
    items: Iterable[tuple[str, Mapping[str, str]]], share: float, settled: Mapping[str, bool] | None = None
) -> dict[str, bool]:
    """For each group among (group, labels), whether it is held out.

    About `share` of every class is, and never all of one. Groups in `settled` stay on their side.
    """
    settled = settled or {}
    counts: dict[str, Counter[tuple[str, str]]] = defaultdict(Counter)  # of each class, by group
    for group, labels in items:
        counts[group].update(labels.items())
    is_held_out = {group: settled.get(group, False) for group in counts}
    total, held_out = Counter(), Counter()
    for group, count in counts.items():
        total.update(count)
        if is_held_out[group]:
            held_out.update(count)

    def gain(group: str) -> float:
        """How much nearer to their share this group's classes would come, were it held out."""
        gains = []
        for key, count in counts[group].items():
            if held_out[key] + count == total[key]:
                return _NEVER
            shortfall = share * total[key] - held_out[key]
            gains.append((abs(shortfall) - abs(shortfall - count)) / total[key])
        return sum(gains)

    free_groups = sorted(counts.keys() - settled.keys(), key=fingerprint)
    for group in free_groups:
        if gain(group) > 0:
            is_held_out[group] = True
            held_out.update(counts[group])
    if free_groups and not held_out:  # every group overshoots: take the nearest fit
        nearest = max(free_groups, key=gain)
        is_held_out[nearest] = gain(nearest) > _NEVER
    return is_held_out


def carved(examples: Sequence[Example]) -> Splits:
    held = hold_out(((example.group, example.labels) for example in examples), VALIDATION_SHARE)
    return Splits([e for e in examples if not held[e.group]], [e for e in examples if held[e.group]], [])


def training_splits(
    data: Sequence[Path], *, keep_undefined: bool = False, ignore: Collection[str] = (), known: Collection[str] = ()
) -> Splits:
    """The labelled images of all sources. A source without `val` gives up some groups of `train`.

    `known` attributes are never taken for free text.
    """
    sources = [read_examples(path, keep_undefined=keep_undefined, ignore=ignore) for path in data]
    everything = [example for source in sources for example in source]
    if free_text := [name for name in free_text_in(everything) if name not in known]:
        log.info("passing over %s: nearly every value differs, so it holds no classes", ", ".join(free_text))
    everything = merged(without_attributes(everything, free_text))
    examples = [example for example in everything if example.labels and example.split != "test"]
    if data and not examples:
        raise RoadsceneError(f"{', '.join(map(str, data))}: no labelled image outside the test split")
    sources_with_val = [source for source in sources if any(example.split == "val" for example in source)]
    already_split = {example.path for source in sources_with_val for example in source}
    rest = carved([example for example in examples if example.path not in already_split])
    return Splits(
        train=[example for example in examples if example.path in already_split and example.split != "val"]
        + rest.train,
        val=[example for example in examples if example.split == "val"] + rest.val,
        test=[example for example in everything if example.split == "test"],
    )
