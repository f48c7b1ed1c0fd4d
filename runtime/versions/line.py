"""One line of versions: a factory bundle, the tips that updates made, and the ledger that says which is in use."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import msgspec

from ...core.errors import RoadsceneError
from ...core.storage import DamagedError, read_mirrored, remove, write_mirrored
from ...models.manifest import ModelFolder
from ..messages import Outcome

FORMAT = 1
FACTORY = "factory"
HISTORY_LENGTH = 200


class Version(msgspec.Struct):
    parent: int
    labels_through: int  # the newest label that it could have learned from


class Ledger(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    current: int = 0  # 0 is the factory version
    highest: int = 0
    versions: dict[int, Version] = {}  # those on disk, less the factory's
    attempted_through: int = 0  # the newest label at the last update or rollback
    set_aside: list[tuple[int, int]] = []  # labels (after, through] that were rolled back; the schedule skips them
    attempt_time: float | None = None  # wall clock, so it may be wrong
    running_s: float = 0.0  # that the daemon has run since
    history: list[Outcome] = []

    @property
    def last(self) -> Outcome | None:
        return msgspec.structs.replace(self.history[-1], trials=[]) if self.history else None

    def labels_through(self, number: int) -> int:
        return self.versions[number].labels_through if number else 0

    def note(self, outcome: Outcome) -> Outcome:
        self.history = [*self.history, outcome][-HISTORY_LENGTH:]
        return outcome

    def forget(self, number: int) -> None:
        parent = self.versions.pop(number).parent
        for version in self.versions.values():
            version.parent = parent if version.parent == number else version.parent
        self.current = parent if self.current == number else self.current


class Versions:
    def __init__(self, path: Path) -> None:
        self.path, self.line = path, path.name
        self._ledger_file = path / "ledger.json"

    @cached_property
    def factory(self) -> ModelFolder:
        return ModelFolder(self.path / FACTORY)

    def name(self, number: int) -> str:
        return f"{self.line}-v{number}"

    def tip_path(self, number: int) -> Path:
        return self.path / f"v{number}"

    def folder(self, number: int) -> ModelFolder:
        return ModelFolder(self.tip_path(number)) if number else self.factory

    def ledger(self) -> Ledger:
        try:
            return read_mirrored(self._ledger_file, Ledger, FORMAT)
        except DamagedError:  # never written, or both copies lost: the factory version is the one known to be good
            return Ledger(highest=max((int(path.name[1:]) for path in self.path.glob("v[0-9]*")), default=0))

    @contextmanager
    def editing(self) -> Iterator[Ledger]:
        """The ledger is written when the block ends well. Writing it is what commits a change."""
        folder = os.open(self.path, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            ledger = self.ledger()
            yield ledger
            write_mirrored(self._ledger_file, ledger)
            for path in self.path.glob("v[0-9]*"):
                if int(path.name[1:]) <= ledger.highest and int(path.name[1:]) not in ledger.versions:
                    remove(path)
        finally:
            os.close(folder)

    def rollback(self, version: str | None, newest_label: int) -> Outcome:
        """To a named version, or to the one that the current one was made from."""
        with self.editing() as ledger:
            if version is None and ledger.current == 0:
                raise RoadsceneError(f"{self.name(0)} is the factory version, so there is nothing to roll back")
            target = ledger.versions[ledger.current].parent if version is None else self._number(version, ledger)
            if target:
                self.folder(target).verified()
            undone = (ledger.labels_through(target), ledger.labels_through(ledger.current))
            ledger.set_aside = [span for span in (*ledger.set_aside, undone) if undone[0] < span[1] or span != undone]
            reason = f"rolled back from {self.name(ledger.current)}"
            ledger.current, ledger.attempted_through = target, newest_label
            return ledger.note(Outcome(outcome="rollback", reason=reason, version=self.name(target), time=time.time()))

    def discard(self, number: int, why: str) -> Outcome:
        with self.editing() as ledger:
            if number in ledger.versions:
                ledger.forget(number)
            reason, version = f"{self.name(number)} cannot be used: {why}", self.name(ledger.current)
            return ledger.note(Outcome(outcome="rollback", reason=reason, version=version, time=time.time()))

    def _number(self, version: str, ledger: Ledger) -> int:
        kept = [0, *ledger.versions]
        for number in kept:
            if version in (self.name(number), f"v{number}", str(number), FACTORY):
                return number
        raise RoadsceneError(f"there is no version {version!r}; use one of: {', '.join(map(self.name, kept))}")
