"""Attributes, their classes, and how their names are spelled."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate

import msgspec

from ..core.errors import RoadsceneError

NO_LABEL = -1
CANNOT_TELL = "?"  # in a table's cell, and on the command line

_DECIMAL = re.compile(r"[-\u2212]?\d+(\.\d+|,\d\d?)")  # 1,000 is a thousand
_NUMBER_FOLLOWS = r"(?=\s*[-\u2212]?\.?\d)"
_SIGNS = (  # that tell two classes apart
    (f"(<=|≤){_NUMBER_FOLLOWS}", "at most"),
    (f"(>=|≥){_NUMBER_FOLLOWS}", "at least"),
    (f"<{_NUMBER_FOLLOWS}", "under"),
    (f">{_NUMBER_FOLLOWS}", "over"),
    (r"(?<!\S)[-\u2212](?=\d)", "minus"),
    (r"(?<=[^\W_])\+$", "plus"),
)


@lru_cache(maxsize=4096)
def canonical(name: str) -> str:
    """`Time of Day` is `time_of_day`, `dawn/dusk` is `dawn_dusk`, `<100m` is `under_100m`, and `1.0` is `1`."""
    name = unicodedata.normalize("NFKC", name).lower().strip()
    if _DECIMAL.fullmatch(name):
        name = name.rstrip("0")
    for sign, words in _SIGNS:
        name = re.sub(sign, f" {words} ", name)
    return re.sub(r"[\W_]+", "_", name).strip("_")


class Schema(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A model's outputs are every attribute's classes, side by side in this order."""

    attributes: dict[str, list[str]]

    @classmethod
    def of(cls, attributes: Mapping[str, Iterable[str]]) -> "Schema":
        return cls({}).extended(attributes)

    def extended(self, attributes: Mapping[str, Iterable[str]]) -> "Schema":
        """New attributes and classes go last, so that existing ones keep their indices."""
        merged = dict(self.attributes)
        for name, classes in attributes.items():
            name = canonical(name)
            merged[name] = list(dict.fromkeys([*merged.get(name, []), *map(canonical, classes)]))
            if not name or "" in merged[name]:
                raise RoadsceneError("every attribute and class needs a letter or a digit in its name")
        return Schema(merged)

    @property
    def sizes(self) -> list[int]:
        return [len(classes) for classes in self.attributes.values()]

    @property
    def columns(self) -> dict[str, slice]:
        ends = accumulate(self.sizes)
        return {name: slice(end - size, end) for name, size, end in zip(self.attributes, self.sizes, ends)}

    def checked(self, labels: Mapping[str, str | None]) -> dict[str, str | None]:
        """In their published spelling. An unknown name is refused with the valid ones. None is "cannot tell"."""
        result: dict[str, str | None] = {}
        for given_attribute, given_class in labels.items():
            attribute = canonical(given_attribute)
            if attribute not in self.attributes:
                raise RoadsceneError(f"unknown attribute {attribute!r}; use one of: {', '.join(self.attributes)}")
            result[attribute] = name = None if given_class is None else canonical(given_class)
            if name is not None and name not in self.attributes[attribute]:
                valid = ", ".join(self.attributes[attribute])
                raise RoadsceneError(f"unknown {attribute} class {name or given_class!r}; use one of: {valid}")
        return result

    def indices(self, labels: Mapping[str, str]) -> list[int]:
        """One class index per attribute. A label that this schema lacks counts as none."""
        return [
            classes.index(labels[name]) if labels.get(name) in classes else NO_LABEL
            for name, classes in self.attributes.items()
        ]

    def named(self, probs: Sequence[float]) -> dict[str, dict[str, float]]:
        values = iter(probs)
        return {name: {c: round(next(values), 5) for c in classes} for name, classes in self.attributes.items()}
