"""Background loops that last as long as a `with` block, and errands for the thread that started them."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any, TypeVar

from .errors import RoadsceneError

log = logging.getLogger(__name__)

Loop = Callable[[threading.Event], None]  # is given an event that says when to stop
OnCrash = Callable[[str, str], None]  # is given the loop's name, and what happened

FIRST_RESTART_S, LONGEST_RESTART_S = 0.5, 60.0
_JOIN_S = 0.5

T = TypeVar("T")


class Errands:
    """What other threads need one thread to do for them, between two of its own steps."""

    def __init__(self, wake: threading.Event) -> None:
        self._wake, self._is_closed = wake, False
        self._waiting: deque[tuple[Callable[[], Any], Future[Any]]] = deque()

    def ask(self, action: Callable[[], T]) -> T:
        answer: Future[T] = Future()
        self._waiting.append((action, answer))
        self._wake.set()
        while not wait([answer], timeout=0.1).done:
            if self._is_closed:
                raise RoadsceneError("the daemon is stopping")
        return answer.result()

    def run(self) -> None:
        while self._waiting:
            action, answer = self._waiting.popleft()
            try:
                answer.set_result(action())
            except Exception as error:  # noqa: BLE001 - it is raised again on the thread that asked
                answer.set_exception(error)

    def close(self) -> None:
        self._is_closed = True


@contextmanager
def background(loops: Mapping[str, Loop], on_crash: OnCrash = lambda *_: None) -> Iterator[None]:
    """Each runs on a thread with its name, and is started again if it crashes.

    One that is stuck on a dead disk is not waited for.
    """
    stop = threading.Event()
    threads = [
        threading.Thread(target=_keep_running, args=(name, loop, stop, on_crash), name=name, daemon=True)
        for name, loop in loops.items()
    ]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        deadline = time.monotonic() + _JOIN_S
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))


def _keep_running(name: str, loop: Loop, stop: threading.Event, on_crash: OnCrash) -> None:
    delay_s = FIRST_RESTART_S
    while True:
        try:
            return loop(stop)
        except Exception as error:  # a bug, of any kind: nobody else would hear of it
            log.exception("the %s thread crashed", name)
            on_crash(f"{name} thread", f"it crashed, and was started again: {error!r}")
        if stop.wait(delay_s):
            return
        delay_s = min(2 * delay_s, LONGEST_RESTART_S)
