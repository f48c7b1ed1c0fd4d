"""Faults that the daemon works around, for `status` and `event` to name."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..core.errors import NewProcessNeededError, RoadsceneError

Announce = Callable[[str, dict[str, object]], None]

SURVIVABLE = (RoadsceneError, OSError, sqlite3.Error)


class Troubles:
    def __init__(self, announce: Announce) -> None:
        self.announce = announce
        self.current: dict[str, str] = {}
        self.fatal: NewProcessNeededError | None = None  # the frame loop ends once there is one

    @contextmanager
    def watching(self, part: str) -> Iterator[None]:
        """A failure inside is recorded and goes no further. A success clears the record."""
        try:
            yield
        except SURVIVABLE as error:
            self.report(part, str(error))
            if isinstance(error, NewProcessNeededError):
                self.fatal = error
        else:
            self.clear(part)

    def report(self, part: str, reason: str) -> None:
        if part not in self.current:
            self.announce("trouble", {"part": part, "reason": reason})
        self.current[part] = reason

    def clear(self, part: str) -> None:
        if self.current.pop(part, None):
            self.announce("recovered", {"part": part})
