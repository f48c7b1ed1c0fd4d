"""One line of versions on disk: a factory bundle, the tips that updates made, and their ledger.

This class alone reads and writes the ledger. A version exists because its folder does. Each folder also holds what the
ledger says of it, so a lost ledger is rebuilt and costs no version.
"""

import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from ...core.errors import NewProcessNeededError, RoadsceneError
from ...core.locks import is_locked, locked
from ...core.storage import (
    DamagedError,
    read_mirrored,
    read_record,
    remove,
    rename,
    write_atomic,
    write_mirrored,
    write_record,
)
from ...models.manifest import ModelFolder
from ..messages import Outcome
from .ledger import FACTORY, FORMAT, Ledger, Version

log = logging.getLogger(__name__)

FACTORY_FOLDER = "factory"
ALREADY_CURRENT = "it is the current version already, so nothing has changed"
_VERSION_FOLDER = re.compile(r"v([1-9][0-9]{0,8})")
_LINE_FOLDER = re.compile(r"[0-9a-f]+")
_PROVENANCE = "version.json"
_ROLLED_BACK = "rolled-back"  # an empty file in each version that is newer than the current one

T = TypeVar("T")


class _Provenance(msgspec.Struct):
    format: int
    ancestors: list[int]  # its parent first
    labels_through: int
    outcome: Outcome | None = None  # that promoted it


class Loaded(msgspec.Struct, Generic[T]):
    number: int
    value: T
    passed_over: str | None  # which newer versions could not be loaded, and why


def lines_in(folder: Path) -> list["Line"]:
    """The one that was last written to comes first. Anything else in the folder is left alone."""
    paths = [path for path in folder.glob("*") if path.is_dir() and _LINE_FOLDER.fullmatch(path.name)]
    return [Line(path) for path in sorted(paths, key=lambda path: path.stat().st_mtime, reverse=True)]


class Line:
    def __init__(self, path: Path, factory_path: Path | None = None) -> None:
        """`factory_path` is for a bundle that has yet to take its place."""
        self.path, self.id = path, path.name
        self.factory_path = factory_path or path / FACTORY_FOLDER
        self.candidate_path = path / "candidate"  # where an update leaves its tip, until that is promoted
        self._ledger_file = path / "ledger.json"

    @cached_property
    def factory(self) -> ModelFolder:
        return ModelFolder(self.factory_path)

    def name(self, number: int) -> str:
        return f"{self.id}-v{number}"

    def current_name(self) -> str:
        return self.name(self.ledger().current)

    def path_of(self, number: int) -> Path:
        return self.factory_path if number == FACTORY else self.path / f"v{number}"

    def folder(self, number: int) -> ModelFolder:
        return self.factory if number == FACTORY else ModelFolder(self.path_of(number))

    def ledger(self) -> Ledger:
        """A fresh copy, which is the caller's own."""
        ledger = self._stored_ledger() or self._rebuilt_ledger()
        self._add_unlisted_folders(ledger)
        return ledger

    def load_current(self, load: Callable[[ModelFolder], T]) -> Loaded[T]:
        """The current version, or else its nearest ancestor that loads. Nothing on disk changes."""
        ledger = self.ledger()
        problems = []
        for number in ledger.lineage(ledger.current)[:-1]:
            try:
                return Loaded(number, load(self.folder(number).verified()), "; ".join(problems) or None)
            except NewProcessNeededError:
                raise
            except (RoadsceneError, OSError) as error:
                problems.append(f"{self.name(number)} cannot be used now, and is kept: {error}")
        return Loaded(FACTORY, load(self.factory), "; ".join(problems) or None)

    def updating(self) -> AbstractContextManager[None]:
        """Held for the length of an update. It raises `LockedError` while another runs."""
        return locked(self.path.parent / "update.lock", wait_s=0)

    @property
    def is_updating(self) -> bool:
        return is_locked(self.path.parent / "update.lock")

    def repair(self) -> str | None:
        """Writes a ledger that had to be rebuilt, and says so. Versions of format 1 are given their provenance."""
        was_lost = self._stored_ledger() is None
        if not self._numbers_on_disk():
            return None
        with suppress(OSError), self._editing() as ledger:  # on a read-only disk it can wait
            for number in self._numbers_on_disk():
                if self._provenance(number) is None:
                    ancestors = ledger.lineage(number)[1:]
                    provenance = _Provenance(FORMAT, ancestors, ledger.labels_through(number))
                    write_record(self.path_of(number) / _PROVENANCE, provenance)
            self._mark_rolled_back(ledger)
        return f"{self._ledger_file} was lost, and has been rebuilt from the versions' folders" if was_lost else None

    def add_running_time(self, seconds: float) -> None:
        with self._editing() as ledger:
            ledger.attempt_time = ledger.attempt_time or time.time()
            ledger.running_s += seconds

    def record_attempt(self, outcome: Outcome, newest_label: int) -> Outcome:
        """Of an update that promoted nothing."""
        with self._editing() as ledger:
            return self._note_attempt(ledger, outcome, newest_label)

    def record_pause(self, outcome: Outcome) -> None:
        """Of an update that was cut off, and will go on. Several in a row are one entry."""
        with self._editing() as ledger:
            if not ledger.history or ledger.history[-1].reason != outcome.reason:
                ledger.note(outcome)

    def note(self, outcome: Outcome) -> None:
        with self._editing() as ledger:
            ledger.note(outcome)

    def mark_frames_seen(self, newest_frame: int) -> None:
        with self._editing() as ledger:
            ledger.frames_through = newest_frame

    def put_back(self, batch: int) -> int:
        """With the other batches that were set aside for the same reason. Returns how many."""
        with self._editing() as ledger:
            reasons = [entry.reason for entry in ledger.batches_set_aside if entry.batch == batch]
            if not reasons:
                raise RoadsceneError(f"batch {batch} is not set aside; `roadscene status` lists those that are")
            back = [entry for entry in ledger.batches_set_aside if entry.reason == reasons[0]]
            ledger.batches_set_aside = [entry for entry in ledger.batches_set_aside if entry not in back]
            ledger.batches_put_back += [entry.batch for entry in back]
            return len(back)

    def promote(
        self, outcome: Outcome, parent: int, before: Ledger, newest_label: int, keep: int, relearned: bool
    ) -> Outcome:
        """Makes the candidate the current version, unless a rollback has come since the ledger was `before`.

        `relearned` says that it learned from the labels that were rolled back, too.
        """
        with self._editing() as ledger:
            if ledger.current != before.current:
                reason = "a rollback came while it trained"
                rejected = msgspec.structs.replace(outcome, outcome="rejected", reason=reason, strength=None)
                rejected.version = self.name(ledger.current)
                return self._note_attempt(ledger, rejected, newest_label)
            number = ledger.highest + 1
            only_aligned = bool(outcome.aligned) and outcome.strength is None
            learned_through = ledger.labels_through(parent) if only_aligned else newest_label
            ledger.versions[number] = Version(parent, learned_through)
            ledger.current = ledger.highest = number
            ledger.cameras_rolled_back = [name for name in ledger.cameras_rolled_back if name not in outcome.aligned]
            if relearned and not only_aligned:
                ledger.set_aside = []
            pruned = ledger.prune(keep)
            outcome = msgspec.structs.replace(outcome, version=self.name(number), pruned=list(map(self.name, pruned)))
            provenance = _Provenance(FORMAT, ledger.lineage(number)[1:], learned_through, outcome)
            write_record(self.candidate_path / _PROVENANCE, provenance)
            rename(self.candidate_path, self.path_of(number))
            self._note_attempt(ledger, outcome, newest_label)
            if not only_aligned:
                ledger.tries = 0
                ledger.batches_put_back = [b for b in ledger.batches_put_back if b not in before.batches_put_back]
        self._delete(pruned)
        return outcome

    def rollback_target(self, version: str | None) -> int:
        """A named version, or the one that the current one was made from."""
        ledger = self.ledger()
        if version is None:
            if ledger.current == FACTORY:
                raise RoadsceneError(f"{self.name(FACTORY)} is the factory version, so there is nothing to roll back")
            return ledger.versions[ledger.current].parent
        kept = [FACTORY, *sorted(ledger.versions)]
        for number in kept:
            if version in (self.name(number), f"v{number}", str(number)):
                return number
        if version == FACTORY_FOLDER:
            return FACTORY
        raise RoadsceneError(f"there is no version {version!r}; use one of: {', '.join(map(self.name, kept))}")

    def rollback(self, target: int, newest_label: int) -> Outcome:
        """To the current version, it changes nothing and leaves no trace."""
        outcome = Outcome(outcome="rollback", reason=ALREADY_CURRENT, version=self.name(target), time=time.time())
        if self.ledger().current == target:
            return outcome
        with self._editing() as ledger:
            if target != FACTORY:
                self.folder(target).verified()
            outcome.reason = f"rolled back from {self.name(ledger.current)}"
            ledger.set_aside_labels(undone=ledger.current, kept=target)
            undone = [self._provenance(number) for number in ledger.lineage(ledger.current) if number > target]
            cameras = [camera for made in undone if made and made.outcome for camera in made.outcome.aligned]
            ledger.cameras_rolled_back = sorted({*ledger.cameras_rolled_back, *cameras})
            ledger.current, ledger.attempted_through = target, newest_label
            self._mark_rolled_back(ledger)
            return ledger.note(outcome)

    def retire(self) -> list[str]:
        """Frees a line that has long been out of use. Returns the versions pruned.

        Its copy of the factory bundle goes, since starting with that model brings it back. What it learned stays.
        """
        if not self._numbers_on_disk():
            remove(self.path)
            return []
        with self._editing() as ledger:
            pruned = ledger.prune(keep=0)
        self._delete(pruned)
        remove(self.factory_path)
        return list(map(self.name, pruned))

    def _numbers_on_disk(self) -> list[int]:
        matches = (_VERSION_FOLDER.fullmatch(path.name) for path in self.path.glob("v*"))
        return sorted(int(match[1]) for match in matches if match)

    def _delete(self, pruned: list[int]) -> None:
        """The one place where a version is deleted."""
        for number in pruned:
            remove(self.path_of(number))

    @contextmanager
    def _editing(self) -> Iterator[Ledger]:
        """The ledger is written when the block ends well. Writing it is what commits a change."""
        with locked(self.path / "ledger.lock"):
            if self._stored_ledger() is None and self._numbers_on_disk():
                log.warning("%s was lost; rebuilding it from the versions' folders", self._ledger_file)
            ledger = self.ledger()
            yield ledger
            write_mirrored(self._ledger_file, ledger)

    def _note_attempt(self, ledger: Ledger, outcome: Outcome, newest_label: int) -> Outcome:
        """Only an update that tried its labels uses them up."""
        if outcome.trials or outcome.set_aside or (outcome.outcome == "promoted" and not outcome.aligned):
            ledger.attempted_through = max(ledger.attempted_through, newest_label)
        ledger.tries += any(not trial.harmed for trial in outcome.trials)
        ledger.batches_set_aside += outcome.set_aside
        ledger.attempt_time, ledger.running_s = time.time(), 0.0
        return ledger.note(outcome)

    def _mark_rolled_back(self, ledger: Ledger) -> None:
        for number in self._numbers_on_disk():
            marker = self.path_of(number) / _ROLLED_BACK
            if number > ledger.current:
                write_atomic(marker, b"")
            elif number == ledger.current:
                remove(marker)

    def _stored_ledger(self) -> Ledger | None:
        """None if it was never written, or both copies are damaged. One that cannot be read now raises."""
        try:
            ledger = read_mirrored(self._ledger_file, Ledger, FORMAT)
        except DamagedError:
            return None
        return ledger if ledger.is_consistent() else None

    def _rebuilt_ledger(self) -> Ledger:
        ledger = Ledger()
        self._add_unlisted_folders(ledger)
        in_use = [number for number in ledger.versions if not (self.path_of(number) / _ROLLED_BACK).exists()]
        ledger.current = max(in_use, default=FACTORY)
        ledger.attempted_through = ledger.newest_label
        ledger.set_aside_labels(undone=max(ledger.versions, default=FACTORY), kept=ledger.current)
        provenances = [self._provenance(number) for number in ledger.versions]
        ledger.history = [provenance.outcome for provenance in provenances if provenance and provenance.outcome]
        return ledger

    def _add_unlisted_folders(self, ledger: Ledger) -> None:
        """Such as a version whose promotion a power cut interrupted. It can be chosen, but does not become current."""
        for number in self._numbers_on_disk():
            if number not in ledger.versions:
                older = sorted((other for other in ledger.versions if other < number), reverse=True)
                provenance = self._provenance(number) or _Provenance(FORMAT, older, labels_through=0)
                parent = next((ancestor for ancestor in provenance.ancestors if ancestor in older), FACTORY)
                ledger.versions[number] = Version(parent, provenance.labels_through)
                ledger.highest = max(ledger.highest, number)

    def _provenance(self, number: int) -> _Provenance | None:
        try:
            return read_record(self.path_of(number) / _PROVENANCE, _Provenance, FORMAT)
        except (DamagedError, OSError):
            return None
