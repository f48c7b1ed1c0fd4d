"""The record of a line of versions: which exist, which is current, and what has happened. Pure data and rules."""

import msgspec

from ..messages import Outcome, SetAside

FORMAT = 1
FACTORY = 0  # the number of the version that the line began with
HISTORY_LENGTH = 200


class Version(msgspec.Struct):
    parent: int
    labels_through: int  # the newest label that it could have learned from


class Ledger(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    current: int = FACTORY
    highest: int = FACTORY
    versions: dict[int, Version] = {}  # less the factory's
    attempted_through: int = 0  # the newest label at the last update or rollback
    set_aside: list[tuple[int, int]] = []  # labels (after, through] that were rolled back; the schedule skips them
    attempt_time: float | None = None  # wall clock, so it may be wrong
    running_s: float = 0.0  # that the daemon has run since
    history: list[Outcome] = []
    tries: int = 0  # candidates tested since one was last promoted
    frames_through: int = 0  # the newest frame at the last update or rollback
    cameras_rolled_back: list[str] = []  # whose alignment was undone; the schedule leaves them as they are
    batches_set_aside: list[SetAside] = []
    batches_put_back: list[int] = []  # which count as new, and are not doubted again, until they are learned

    @property
    def last(self) -> Outcome | None:
        return msgspec.structs.replace(self.history[-1], trials=[]) if self.history else None

    @property
    def newest_label(self) -> int:
        """The highest number that it refers to."""
        learned = [version.labels_through for version in self.versions.values()]
        batches = [*self.batches_put_back, *(entry.batch for entry in self.batches_set_aside)]
        return max([self.attempted_through, *learned, *batches, *(through for _, through in self.set_aside)])

    def labels_through(self, number: int) -> int:
        return 0 if number == FACTORY else self.versions[number].labels_through

    def lineage(self, number: int) -> list[int]:
        """That version, its parent, and so on to the factory's."""
        numbers = [number]
        while numbers[-1] != FACTORY:
            numbers.append(self.versions[numbers[-1]].parent)
        return numbers

    def is_consistent(self) -> bool:
        known = {FACTORY, *self.versions}
        has_parents = all(v.parent in known and v.parent < number for number, v in self.versions.items())
        return has_parents and self.current in known

    def note(self, outcome: Outcome) -> Outcome:
        self.history = [*self.history, outcome][-HISTORY_LENGTH:]
        return outcome

    def set_aside_labels(self, undone: int, kept: int) -> None:
        """Those that the undone version had learned, and the kept one had not."""
        after, through = self.labels_through(kept), self.labels_through(undone)
        if after < through:
            self.set_aside.append((after, through))

    def prune(self, keep: int) -> list[int]:
        """Forgets the oldest versions beyond `keep`, but never the current one or its parent. Returns them."""
        spared = set(self.lineage(self.current)[:2]) - {FACTORY}
        others = sorted(self.versions.keys() - spared, reverse=True)
        pruned = sorted(others[max(keep - len(spared), 0) :])
        for number in pruned:
            grandparent = self.versions.pop(number).parent
            for version in self.versions.values():
                if version.parent == number:
                    version.parent = grandparent
        return pruned
