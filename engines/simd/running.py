"""Runs a program on a few threads."""

import threading
import weakref
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue

import numpy as np

from .code import CACHE_LINE
from .compiling import Function
from .plan import ENTRY, Program


class Team:
    """The caller's thread and its helpers all run the same code, and share out its tasks as they go."""

    def __init__(self, program: Program, source: np.ndarray, result_shape: tuple[int, ...], threads: int) -> None:
        """`source` is the array that the program reads."""
        shared = _aligned(bytes(program.shared_bytes))
        areas = source, _aligned(program.weights), _aligned(program.constants), shared
        self._source, self._counters = source, program.counters
        self._result = np.ndarray(result_shape, np.float32, shared.data, program.result_offset)
        function = Function(bytes(program.machine_code), ENTRY)
        self._work, *others = (
            partial(function, *areas, _aligned(bytes(program.scratch_bytes))) for _ in range(threads)
        )
        self._inboxes: list[SimpleQueue[np.ndarray | None]] = [SimpleQueue() for _ in others]
        for inbox, work in zip(self._inboxes, others):
            threading.Thread(target=_help, args=(inbox, work), name="kernels", daemon=True).start()
            weakref.finalize(self, inbox.put, None)

    def __call__(self, batch: np.ndarray) -> np.ndarray:
        """Each call has new counters, so a helper that wakes too late for it finds nothing left to do."""
        self._source[:] = batch
        counters = np.zeros(self._counters, np.int32)
        for inbox in self._inboxes:
            inbox.put(counters)
        self._work(counters)
        return self._result


def _help(inbox: SimpleQueue[np.ndarray | None], work: Callable[[np.ndarray], None]) -> None:
    while (counters := inbox.get()) is not None:
        work(counters)


def _aligned(content: bytes | memoryview) -> np.ndarray:
    """A copy that begins on a cache line. NumPy asks for huge pages, which speed up reading the weights."""
    memory = np.empty(len(content) + CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE
    memory[start : start + len(content)] = np.frombuffer(content, np.uint8)
    return memory[start : start + len(content)]
