"""Faults that the daemon works around, for `status` and `event` to name."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..models.errors import RoadsceneError

Announce = Callable[[str, dict[str, object]], None]

SURVIVABLE = (RoadsceneError, OSError, sqlite3.Error)


class Troubles:
    def __init__(self, announce: Announce) -> None:
        self.announce = announce
        self.current: dict[str, str] = {}

    @contextmanager
    def watching(self, part: str) -> Iterator[None]:
        """A failure inside is recorded and goes no further. A success clears the record."""
        try:
            yield
        except SURVIVABLE as error:
            if part not in self.current:
                self.announce("trouble", {"part": part, "reason": str(error)})
            self.current[part] = str(error)
        else:
            if self.current.pop(part, None):
                self.announce("recovered", {"part": part})
