"""The frames that the vehicle keeps, with their features and their labels."""

import hashlib
import json
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from ...core.errors import RoadsceneError
from ...models.schema import Schema, canonical
from ..messages import BufferStatus, Labelled, LabelRequest
from ..settings import BufferSettings
from .database import JOURNAL_BYTES, Database
from .eviction import RECENT_S, RECENT_SHARE, commonest_first

ROW_BYTES = 6000  # a frame's rows, index entries and part-filled pages
LONG_OVERLAP_S = 3
_AGEING = 1 / 20_000  # worth gained with each later frame, so that nothing unlabelled stays for ever


class NewFrame(NamedTuple):
    group: str
    png: bytes
    feature_bytes: int
    worth: float = 0.0

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.png).hexdigest()[:32]


class LabelledFrame(NamedTuple):
    id: int
    group: str
    labels: dict[str, str]
    origins: set[str]
    newest_label: int


class LabelRecord(NamedTuple):
    id: int
    origin: str
    time: float
    labels: dict[str, str]
    frames: int


@cache
def boot() -> str:
    """Monotonic times can be compared only within one boot."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


class Buffer:
    """`known_label` is the newest label that the ledger knows of. Numbers go on from it if the file was replaced."""

    def __init__(self, path: Path, settings: BufferSettings, known_label: Callable[[], int] = lambda: 0) -> None:
        self.db, self.settings, self.known_label = Database(path), settings, known_label

    def status(self) -> BufferStatus:
        counts = self.db.execute("SELECT count(*), count(newest_label), total(bytes) FROM frames").fetchone()
        return BufferStatus(*map(int, counts))

    def labelled_bytes(self) -> int:
        return int(self.db.execute("SELECT total(bytes) FROM frames WHERE newest_label > 0").fetchone()[0])

    def newest_label(self) -> int:
        return self.db.execute("SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = 'labels'").fetchone()[0]

    def labelled_since(self, label: int) -> int:
        return self.db.execute("SELECT count(*) FROM frames WHERE newest_label > ?", label).fetchone()[0]

    def capacity(self) -> int:
        """Bytes. At the free-disk floor the file stops growing, and new frames reuse its pages."""
        quota = self.settings.quota_mb * 10**6
        pages, page_size = (self.db.execute(f"PRAGMA {name}").fetchone()[0] for name in ("page_count", "page_size"))
        spare = shutil.disk_usage(self.db.path.parent).free - self.settings.free_floor_mb * 10**6
        return min(quota - min(2 * JOURNAL_BYTES, quota // 2), pages * page_size + max(spare, 0))

    def add(self, frame: NewFrame) -> int:
        """Call `make_room` in the same transaction."""
        size = len(frame.png) + frame.feature_bytes + ROW_BYTES
        insert = "INSERT INTO frames (grp, digest, worth, bytes) VALUES (?, ?, ?, ?) RETURNING id"
        (number,) = self.db.execute(insert, frame.group, frame.digest, frame.worth, size).fetchall()[0]
        self.db.execute("UPDATE frames SET worth = worth + id * ? WHERE id = ?", _AGEING, number)
        self.db.execute("INSERT INTO pictures VALUES (?, ?)", number, frame.png)
        return number

    def find(self, frame: NewFrame) -> int | None:
        """The same picture, so that an exported frame can come back with labels."""
        return self.db.execute("SELECT max(id) FROM frames WHERE digest = ?", frame.digest).fetchone()[0]

    def picture(self, frame: int) -> bytes | None:
        row = self.db.execute("SELECT png FROM pictures WHERE frame = ?", frame).fetchone()
        return row and row[0]

    def features(self, frame: int, trunk: str) -> bytes | None:
        row = self.db.execute("SELECT float16 FROM features WHERE frame = ? AND trunk = ?", frame, trunk).fetchone()
        return row and row[0]

    def set_features(self, frame: int, trunk: str, float16: bytes) -> None:
        self.db.execute("REPLACE INTO features SELECT id, ?, ? FROM frames WHERE id = ?", trunk, float16, frame)
        resize = "UPDATE frames SET bytes = (SELECT length(png) FROM pictures WHERE frame = id) + ? WHERE id = ?"
        self.db.execute(resize, len(float16) + ROW_BYTES, frame)

    def sight(self, frame: int, camera: str, at_ns: int) -> int | None:
        """Starts a span that the frame stands for. None if the frame has gone."""
        insert = "INSERT INTO sightings SELECT NULL, id, ?, ?, ?, ? FROM frames WHERE id = ?"
        cursor = self.db.execute(insert, boot(), camera, at_ns, at_ns, frame)
        return cursor.lastrowid if cursor.rowcount else None

    def extend(self, sighting: int, to_ns: int) -> bool:
        return bool(self.db.execute("UPDATE sightings SET to_ns = ? WHERE id = ?", to_ns, sighting).rowcount)

    def label_span(self, request: LabelRequest, schema: Schema, now_ns: int) -> Labelled:
        labels = schema.checked(request.labels)
        if request.last_s is not None and request.from_ns is None and request.to_ns is None:
            start, end = now_ns - int(request.last_s * 1e9), now_ns
        elif request.last_s is None and request.from_ns is not None and request.to_ns is not None:
            start, end = request.from_ns, request.to_ns
        else:
            raise RoadsceneError("give either last_s, or both from_ns and to_ns")
        if start > end:
            raise RoadsceneError("from_ns is after to_ns")
        with self.db.writing():
            frames = self._frames_in(start, end, request.camera and canonical(request.camera))
            if not frames:
                whose = f" of camera {request.camera!r}" if request.camera else ""
                raise RoadsceneError(
                    f"no buffered frame{whose} lies in that span; label a time when the daemon saw one"
                )
            return self.label(frames, labels, request.origin)

    def label(self, frames: Sequence[int], labels: Mapping[str, str], origin: str) -> Labelled:
        """A later label overrules an earlier one for the attributes that it names."""
        insert = "INSERT INTO labels VALUES (?, ?, ?, ?)"
        number = (self.newest_label() or self.known_label()) + 1
        self.db.execute(insert, number, origin, time.time(), json.dumps(labels))
        self.db.connection.executemany("INSERT INTO marks VALUES (?, ?)", ((frame, number) for frame in frames))
        return Labelled(number, len(frames))

    def withdraw(self, label: int) -> Labelled:
        """What the label overruled holds again."""
        with self.db.writing():
            frames = self.db.execute("DELETE FROM marks WHERE label = ?", label).rowcount
        if not frames:
            raise RoadsceneError(f"there is no label {label}; `roadscene buffer labels` lists them")
        return Labelled(label, frames)

    def label_records(self) -> list[LabelRecord]:
        rows = self.db.execute(
            "SELECT id, origin, time, classes, count(*) FROM labels JOIN marks ON label = id GROUP BY id"
        )
        return [LabelRecord(number, origin, at, json.loads(classes), n) for number, origin, at, classes, n in rows]

    def labelled(self, without: Sequence[tuple[int, int]] = ()) -> dict[int, LabelledFrame]:
        """By frame. `without` lists spans of labels, as (after, through], to pass over."""
        frames: dict[int, LabelledFrame] = {}
        for frame, group, label, origin, classes in self.db.execute(
            """SELECT frame, grp, label, origin, classes FROM marks
            JOIN frames ON frames.id = frame JOIN labels ON labels.id = label ORDER BY frame, label"""
        ):
            if not any(after < label <= through for after, through in without):
                before = frames.get(frame) or LabelledFrame(frame, group, {}, set(), 0)
                labels = before.labels | json.loads(classes)
                frames[frame] = LabelledFrame(frame, group, labels, before.origins | {origin}, label)
        return frames

    def groups(self) -> dict[int, str]:
        """Of every frame, oldest first."""
        return dict(self.db.execute("SELECT id, grp FROM frames ORDER BY id"))

    def sides(self) -> dict[str, bool]:
        return {group: bool(held_out) for group, held_out in self.db.execute("SELECT * FROM sides")}

    def settle_sides(self, held_out: Mapping[str, bool]) -> None:
        """A group never changes sides, so no version has trained on what a later one is judged by."""
        with self.db.writing():
            self.db.connection.executemany("INSERT OR IGNORE INTO sides VALUES (?, ?)", held_out.items())
            self.db.execute("DELETE FROM sides WHERE grp NOT IN (SELECT grp FROM frames)")

    def make_room(self, now_ns: int) -> None:
        capacity = self.capacity()
        excess = self.status().bytes - capacity
        if excess <= 0:
            return
        excess += capacity // 200  # so that the next frames need not look again
        for frame in self._leaving_order(now_ns, capacity):
            excess -= sum(size for (size,) in self.db.execute("DELETE FROM frames WHERE id = ? RETURNING bytes", frame))
            if excess <= 0:
                break

    def purge(self) -> int:
        """Removes every frame and label, and gives the disk space back."""
        with self.db.writing():
            count = self.db.execute("DELETE FROM frames").rowcount
            self.db.execute("DELETE FROM sides")
        self.db.execute("VACUUM")
        self.db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        return count

    def _frames_in(self, start: int, end: int, camera: str | None) -> list[int]:
        """A frame from just before the span may show another scene, so it counts only for want of any other."""
        select = "SELECT frame, camera, from_ns, to_ns FROM sightings WHERE boot = ? AND to_ns >= ? AND from_ns <= ?"
        rows = [row for row in self.db.execute(select, boot(), start, end) if camera in (None, row[1])]
        sure = [row for row in rows if row[2] >= start or min(row[3], end) - start >= LONG_OVERLAP_S * 1e9]
        served = {row[1] for row in sure}
        return sorted({row[0] for row in sure} | {row[0] for row in rows if row[1] not in served})

    def _leaving_order(self, now_ns: int, capacity: int) -> Iterator[int]:
        """Unlabelled frames by worth, then labelled ones of common classes, and only then the most recent."""
        recent: dict[int, None] = {}
        room = RECENT_SHARE * capacity
        for frame, size in self.db.execute(
            "SELECT frame, bytes FROM sightings JOIN frames ON frames.id = frame WHERE boot = ? AND to_ns > ? "
            "ORDER BY to_ns DESC",
            boot(),
            now_ns - RECENT_S * 10**9,
        ).fetchall():
            if room > 0 and frame not in recent:
                recent[frame], room = None, room - size

        def labelled() -> Iterator[int]:
            yield from commonest_first({number: frame.labels for number, frame in self.labelled().items()})

        unlabelled = self.db.execute("SELECT id FROM frames WHERE newest_label IS NULL ORDER BY worth").fetchall()
        yield from (frame for frame in chain((row[0] for row in unlabelled), labelled()) if frame not in recent)
        yield from reversed(recent)
