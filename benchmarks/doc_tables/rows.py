"""What every table is made with."""

from collections.abc import Callable, Iterator
from statistics import mean, stdev
from typing import Any

import rig
from matplotlib.figure import Figure

DOCS = rig.HERE.parent / "docs"
WITH_VNNI, WITHOUT_VNNI = "amd-epyc-2-cores-avx512-vnni", "amd-epyc-2-cores-avx2"  # the machines that the docs name

Rows = Iterator[list[object]]
TABLES: dict[str, Callable[[], Rows]] = {}


def table(make: Callable[[], Rows]) -> Callable[[], Rows]:
    TABLES[make.__name__] = make
    return make


def recorded(name: str, machine: str = WITH_VNNI) -> dict[str, Any]:
    return rig.results(name, machine)


def points(*shares: float) -> list[str]:
    return [f"{100 * share:.1f}" for share in shares]


def spread(shares: list[float]) -> str:
    return f"{100 * mean(shares):.1f}" + (f" ± {100 * stdev(shares):.1f}" if len(shares) > 1 else "")


def save(figure: Figure, name: str) -> None:
    figure.savefig(DOCS / "pictures" / name, dpi=90)
