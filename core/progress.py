"""Progress bars on standard error, where that is a terminal."""

import os
import sys
from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")


def track(items: Iterable[T], total: int | None, description: str) -> Iterable[T]:
    if total == 0 or not sys.stderr.isatty() or os.environ.get("RANK", "0") != "0":
        return items
    from rich.console import Console
    from rich.progress import Progress

    def tracked() -> Iterable[T]:
        with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
            yield from progress.track(items, total, description=description)

    return tracked()
