"""How fast each back end runs a bundle on this machine."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence

import msgspec
import numpy as np

from ..core.errors import RoadsceneError
from ..models import manifest as files
from ..models.manifest import ModelFolder
from ..models.reference import Reference
from .backend import NAMES, Backend, LoadedTip
from .cache import remember
from .choice import open_backend, timings_key
from .engine import UnavailableError

log = logging.getLogger(__name__)

_RANKING_RUNS = 9


class Latency(msgspec.Struct):
    median_ms: float
    p99_ms: float

    @classmethod
    def of(cls, milliseconds: Sequence[float]) -> "Latency":
        return cls(*(round(float(value), 3) for value in np.percentile(milliseconds, [50, 99])))


def runnable(bundle: ModelFolder, names: Sequence[str], cameras: int = 1) -> Iterator[tuple[Backend, LoadedTip]]:
    """Those that this machine has, and that match the reference."""
    for name in names:
        try:
            yield open_backend(name, bundle, cameras=cameras, thorough=True)
        except RoadsceneError as error:
            log.log(logging.DEBUG if isinstance(error, UnavailableError) else logging.WARNING, "%s", error)


def timed(run: Callable[[], object], count: int) -> list[float]:
    times = []
    for _ in range(count):
        started = time.perf_counter()
        run()
        times.append(1000 * (time.perf_counter() - started))
    return times


def time_model(bundle: ModelFolder, tip: LoadedTip, count: int, cameras: int = 1) -> Latency:
    frames = Reference.load(bundle.file(files.REFERENCE)).frames[:1].repeat(cameras, 0)
    return Latency.of(timed(lambda: tip.classify(frames), count))


def rank_backends(bundle: ModelFolder) -> None:
    """Builds and checks each engine that this machine can run, and tells `auto` which is fastest."""
    timings = {}
    for backend, tip in runnable(bundle, NAMES):
        timings[backend.name] = time_model(bundle, tip, _RANKING_RUNS).median_ms
        log.info("%s matches the reference, and takes %.1f ms a frame", backend, timings[backend.name])
    if not timings:
        raise RoadsceneError("no back end on this machine runs the model; install the `cpu` or `gpu` extra")
    remember(msgspec.json.encode(timings), *timings_key(bundle))
