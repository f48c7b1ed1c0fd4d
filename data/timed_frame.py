"""A frame of a video, a recording or a folder, with its place in time."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

SHORTEST_INTERVAL_S, LONGEST_INTERVAL_S = 1 / 250, 5.0  # that a camera's own timestamps are believed between
USUAL_INTERVAL_S = 1 / 30
EARLIEST_DATE_S = 1e9  # the year 2001; a smaller stamp counts from a boot or the start of a simulation

Complain = Callable[[str], None]  # hears of what could not be read, while the reading goes on


class TimedFrame(NamedTuple):
    """It has not been converted yet, so passing over it costs little."""

    image: Callable[[], np.ndarray | None]  # BGR, or None if it is damaged
    interval_s: float  # since its camera's frame before; 0 for a still image
    number: int = 0  # among its camera's frames in this file
    seconds: float = 0.0  # from the start of its file
    stamp_ns: int | None = None  # the source's own time for it
    camera: str | None = None  # in a recording, which may hold several
    position: tuple[float, float] | None = None  # latitude and longitude
    logged_ns: int | None = None  # when a recorder wrote it down, which is what a player goes by


def believable_interval(*intervals_s: float) -> float:
    """The first that a camera could have. Recorders get their timestamps wrong, and their headers too."""
    return next((s for s in intervals_s if SHORTEST_INTERVAL_S <= s <= LONGEST_INTERVAL_S), USUAL_INTERVAL_S)
