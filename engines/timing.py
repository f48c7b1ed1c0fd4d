"""How fast each back end runs a bundle on this machine."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence

import msgspec
import numpy as np
import psutil

from ..core.errors import RoadsceneError
from ..models import manifest as files
from ..models.manifest import ModelFolder
from ..models.reference import Reference
from .backend import NAMES, Backend, LoadedTip
from .cache import remember
from .choice import open_backend, timings_key
from .engine import UnavailableError

log = logging.getLogger(__name__)

RANKING_ROUNDS, RUNS_A_ROUND = 3, 4
SHORTEST_RANKING_S = 0.3  # the kernel counts processor time in hundredths of a second
BUSY_SHARE = 0.15  # of the machine's processor time, taken by others


class Latency(msgspec.Struct):
    median_ms: float
    p99_ms: float

    @classmethod
    def of(cls, milliseconds: Sequence[float]) -> "Latency":
        median, p99 = np.percentile(milliseconds, [50, 99])
        return cls(round(float(median), 3), round(float(p99), 3))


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
    """Builds and checks each engine that this machine can run, and tells `auto` which is fastest.

    They take turns, and each is judged by its best round. Timings from a busy machine are not kept.
    """
    opened = list(runnable(bundle, NAMES))
    if not opened:
        raise RoadsceneError("no back end on this machine runs the model; install the `cpu` or `gpu` extra")
    rounds: dict[str, list[float]] = {backend.name: [] for backend, _ in opened}
    started, others_before_s = time.monotonic(), _others_processor_s()
    while len(rounds[opened[0][0].name]) < RANKING_ROUNDS or time.monotonic() - started < SHORTEST_RANKING_S:
        for backend, tip in opened:
            rounds[backend.name].append(time_model(bundle, tip, RUNS_A_ROUND).median_ms)
    available_s = (time.monotonic() - started) * (psutil.cpu_count() or 1)
    was_busy = _others_processor_s() - others_before_s > BUSY_SHARE * available_s

    timings = {name: min(medians) for name, medians in rounds.items()}
    for backend, _ in opened:
        log.info("%s matches the reference, and takes %.1f ms a frame", backend, timings[backend.name])
    if was_busy:
        log.info("this machine was busy, so `auto` will not go by these timings")
    else:
        remember(msgspec.json.encode(timings), *timings_key(bundle))


def _others_processor_s() -> float:
    """So far, of other processes, and of other guests on a virtual machine's host."""
    machine = psutil.cpu_times()
    return machine.user + machine.nice + machine.system + machine.steal - time.process_time()
