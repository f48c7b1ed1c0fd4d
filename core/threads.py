"""Background loops that last as long as a `with` block."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

Loop = Callable[[threading.Event], None]  # is given an event that says when to stop

_JOIN_S = 0.5


@contextmanager
def background(loops: Mapping[str, Loop]) -> Iterator[None]:
    """Each runs on a thread with its name. One that is stuck on a dead disk is not waited for."""
    stop = threading.Event()
    threads = [threading.Thread(target=loop, args=(stop,), name=name, daemon=True) for name, loop in loops.items()]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        deadline = time.monotonic() + _JOIN_S
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))
