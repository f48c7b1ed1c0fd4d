"""A background loop that lasts as long as a `with` block."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_JOIN_S = 0.5


@contextmanager
def background(name: str, loop: Callable[[threading.Event], None]) -> Iterator[None]:
    """The loop is given an event that says when to stop. One stuck on a dead disk is not waited for."""
    stop = threading.Event()
    thread = threading.Thread(target=loop, args=(stop,), name=name, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join(_JOIN_S)
