"""Holding out data by whole groups."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ..core.errors import RoadsceneError
from ..core.storage import fingerprint
from .examples import Example, merged, read_examples

VALIDATION_SHARE = 0.15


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
    counts: dict[str, Counter[tuple[str, str]]] = defaultdict(Counter)
    for group, labels in items:
        counts[group].update(labels.items())
    sides = {group: (settled or {}).get(group, False) for group in counts}
    total, held = Counter(), Counter()
    for group, count in counts.items():
        total.update(count)
        held.update(count if sides[group] else ())

    def gain(group: str) -> float:
        if any(held[key] + n == total[key] for key, n in counts[group].items()):
            return float("-inf")
        short = {key: share * total[key] - held[key] for key in counts[group]}
        return sum((abs(short[key]) - abs(short[key] - n)) / total[key] for key, n in counts[group].items())

    free = sorted(counts.keys() - (settled or {}).keys(), key=fingerprint)
    for group in free:
        if gain(group) > 0:
            sides[group] = True
            held.update(counts[group])
    if free and not held:  # every group overshoots: take the nearest fit
        nearest = max(free, key=gain)
        sides[nearest] = gain(nearest) > float("-inf")
    return sides


def carved(examples: Sequence[Example]) -> Splits:
    held = hold_out(((example.group, example.labels) for example in examples), VALIDATION_SHARE)
    return Splits([e for e in examples if not held[e.group]], [e for e in examples if held[e.group]], [])


def training_splits(data: Sequence[Path], *, keep_undefined: bool = False) -> Splits:
    """The labelled images of all sources. A source without `val` gives up some groups of `train`."""
    sources = [read_examples(path, keep_undefined=keep_undefined) for path in data]
    everything = merged(example for source in sources for example in source)
    examples = [example for example in everything if example.labels and example.split != "test"]
    if data and not examples:
        raise RoadsceneError(f"{', '.join(map(str, data))}: no labelled image outside the test split")
    has_val = {e.path for source in sources if any(e.split == "val" for e in source) for e in source}
    rest = carved([example for example in examples if example.path not in has_val])
    return Splits(
        [e for e in examples if e.path in has_val and e.split != "val"] + rest.train,
        [e for e in examples if e.split == "val"] + rest.val,
        [e for e in everything if e.split == "test"],
    )
