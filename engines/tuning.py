"""Chooses the tiling of each Triton launch by timing it, and keeps the timings so that a restart needs none."""

import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import msgspec

from ..core.errors import RoadsceneError
from .cache import recall, remember

if TYPE_CHECKING:
    from .triton_graph import Launch, Tiling

Trials = list[tuple["Launch", "Tiling"]]
Measure = Callable[[Trials], list[float]]  # compiles them all at once, then times each; infinite where it cannot run


def tune(launches: "list[Launch]", measure: Measure, machine: object, budget_s: float | None) -> None:
    """Leaves each launch with its fastest tiling alone.

    Tilings are tried in rounds, the likeliest of every shape first. With a budget, no round starts after that time, and
    a shape that has ever been given a tiling that runs is not tried further. Without one, all are tried.
    """
    deadline = math.inf if budget_s is None else time.monotonic() + budget_s
    known = msgspec.msgpack.decode(recall("tilings", machine) or b"\x80", type=dict[str, float])
    by_shape = {launch.shape: launch for launch in launches}

    def cost(launch: "Launch", tiling: "Tiling") -> float:
        return known.get(f"{launch.shape} {tiling}", math.inf)

    def untried(launch: "Launch") -> "list[Tiling]":
        return [tiling for tiling in launch.tilings if f"{launch.shape} {tiling}" not in known]

    def can_run(launch: "Launch") -> bool:
        return any(cost(launch, tiling) < math.inf for tiling in launch.tilings)

    open_shapes = [launch for launch in by_shape.values() if budget_s is None or not can_run(launch)]
    while True:
        in_time = time.monotonic() < deadline
        wanted = [launch for launch in open_shapes if untried(launch) and (in_time or not can_run(launch))]
        if not wanted:
            break
        trials = [(launch, untried(launch)[0]) for launch in wanted]
        for (launch, tiling), milliseconds in zip(trials, measure(trials)):
            known[f"{launch.shape} {tiling}"] = milliseconds
        remember(msgspec.msgpack.encode(known), "tilings", machine)

    if too_large := [launch for launch in by_shape.values() if not can_run(launch)]:
        raise RoadsceneError(f"no tiling of {too_large[0].shape} fits this GPU; use another --backend")
    best = {shape: min(one.tilings, key=lambda tiling, one=one: cost(one, tiling)) for shape, one in by_shape.items()}
    for launch in launches:
        launch.tilings = [best[launch.shape]]
