"""What a long job says on standard error as it goes."""

import logging
import os
import sys
from collections.abc import Iterable
from functools import lru_cache
from typing import TypeVar

T = TypeVar("T")


@lru_cache(maxsize=1024)
def warn_once(message: str) -> None:
    """For a file that is read several times: by each of its cameras, or in a loop."""
    logging.getLogger("roadscene").warning("%s", message)


def track(items: Iterable[T], total: int | None, description: str) -> Iterable[T]:
    """With a progress bar, where standard error is a terminal."""
    if total == 0 or not sys.stderr.isatty() or os.environ.get("RANK", "0") != "0":
        return items
    from rich.console import Console
    from rich.progress import Progress

    def tracked() -> Iterable[T]:
        with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
            yield from progress.track(items, total, description=description)

    return tracked()
