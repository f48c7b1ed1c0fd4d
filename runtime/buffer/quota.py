"""Keeps the buffer within its quota. Unlabelled frames go freely, and labelled ones only at their own stated limit."""

import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator

from ..settings import BufferSettings
from .database import JOURNAL_BYTES, Database
from .eviction import commonest_first
from .frames import boot

LABELLED_SHARE = 0.8  # of the quota. The rest is for recent frames, or a full buffer could never be given a new label.
RECENT_S = 600
_DROPPED = "dropped_labelled_frames"
_AGREED_QUOTA = "agreed_quota_mb"
_SLACK = 200  # a 200th more than is needed goes, so that the next frames need not look again


class Quota:
    """The methods that change something run inside `Database.write`."""

    def __init__(self, db: Database, settings: BufferSettings) -> None:
        self.db, self.settings = db, settings

    def capacity(self) -> int:
        """Bytes. At the free-disk floor the file stops growing, and new frames reuse its pages."""
        file_bytes = self.db.value("PRAGMA page_count") * self.db.value("PRAGMA page_size")
        spare_disk = shutil.disk_usage(self.db.path.parent).free - self.settings.free_floor_mb * 10**6
        return min(_room_for_frames(self.settings.quota_mb), file_bytes + max(spare_disk, 0))

    def labelled_limit(self) -> int:
        return int(LABELLED_SHARE * _room_for_frames(self.settings.quota_mb))

    def used_bytes(self) -> int:
        return int(self.db.value("SELECT total(bytes) FROM frames"))

    def labelled_bytes(self) -> int:
        return int(self.db.value("SELECT total(bytes) FROM frames WHERE newest_label > 0"))

    def dropped(self) -> int:
        """How many labelled frames have gone for want of room, since the buffer was made or purged."""
        return self.db.counter(_DROPPED) or 0

    def awaits_consent(self) -> bool:
        """Whether labelled frames take more than their share only because the quota was lowered."""
        agreed_mb = self.db.counter(_AGREED_QUOTA)
        was_lowered = agreed_mb is None or self.settings.quota_mb < agreed_mb
        return was_lowered and self.labelled_bytes() > self.labelled_limit()

    def adopt(self) -> None:
        """Takes this quota as the user's will, unless that would cost labels which an earlier one had room for."""
        if self.db.counter(_AGREED_QUOTA) != self.settings.quota_mb and not self.awaits_consent():
            self.db.set_counter(_AGREED_QUOTA, self.settings.quota_mb)

    def trim(self, now_ns: int) -> int:
        """The user agrees to the quota. Returns how many labelled frames that cost."""
        self.db.set_counter(_AGREED_QUOTA, self.settings.quota_mb)
        before = self.dropped()
        self._drop_labelled(self.labelled_bytes() - self.labelled_limit())
        self.make_room(now_ns)
        return self.dropped() - before

    def make_room(self, now_ns: int, may_drop_labelled: bool = True) -> None:
        """Older unlabelled frames go first, then labelled ones beyond their share, and only then recent ones."""
        self.adopt()
        capacity = self.capacity()
        excess = self.used_bytes() - capacity
        if excess <= 0:
            return
        excess += capacity // _SLACK
        older, recent = self._unlabelled(now_ns, recent_bytes=(1 - LABELLED_SHARE) * capacity)
        excess -= self._delete(older, excess)[1]
        if may_drop_labelled and not self.awaits_consent():
            excess -= self._drop_labelled(min(excess, self.labelled_bytes() - self.labelled_limit()))
        self._delete(recent, excess)

    def _unlabelled(self, now_ns: int, recent_bytes: float) -> tuple[list[int], list[int]]:
        """The older frames from the least worth, and the recent ones from the oldest."""
        newest_first = """SELECT frame, bytes FROM sightings JOIN frames ON frames.id = frame
            WHERE boot = ? AND to_ns > ? AND newest_label IS NULL GROUP BY frame ORDER BY max(to_ns) DESC"""
        recent = []
        for frame, size in self.db.query(newest_first, boot(), now_ns - RECENT_S * 10**9):
            if recent_bytes <= 0:
                break
            recent.append(frame)
            recent_bytes -= size
        spared = set(recent)
        by_worth = self.db.query("SELECT id FROM frames WHERE newest_label IS NULL ORDER BY worth")
        return [frame for (frame,) in by_worth if frame not in spared], recent[::-1]

    def _drop_labelled(self, wanted_bytes: int) -> int:
        """Returns the bytes freed. `status` shows the count, and the daemon announces it."""
        if wanted_bytes <= 0:
            return 0
        frames, freed = self._delete(self._labelled_in_leaving_order(), wanted_bytes)
        self.db.set_counter(_DROPPED, self.dropped() + frames)
        return freed

    def _labelled_in_leaving_order(self) -> Iterator[int]:
        """Those that a person labelled go last."""
        classes: dict[int, dict[str, str]] = defaultdict(dict)
        ranks: dict[int, int] = defaultdict(int)
        for frame, attribute, name, rank in self.db.query("SELECT frame, attribute, class, rank FROM answers"):
            classes[frame][attribute] = name or ""
            ranks[frame] = max(ranks[frame], rank)
        for rank in sorted(set(ranks.values())):
            yield from commonest_first({frame: classes[frame] for frame in classes if ranks[frame] == rank})

    def _delete(self, frames: Iterable[int], wanted_bytes: int) -> tuple[int, int]:
        """From the first on, until enough is freed. Returns how many frames went, and their bytes."""
        count = freed = 0
        for frame in frames:
            if freed >= wanted_bytes:
                break
            freed += self.db.value("DELETE FROM frames WHERE id = ? RETURNING bytes", frame)
            count += 1
        return count, freed


def _room_for_frames(quota_mb: int) -> int:
    """The quota counts the journal too."""
    quota = quota_mb * 10**6
    return quota - min(2 * JOURNAL_BYTES, quota // 2)
