"""The buffer's frames: their pictures, their features, and when they were seen."""

import json
import sqlite3
import zlib
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

from .checksums import digest_of, features_are_whole, is_whole_png
from .database import Database

ROW_BYTES = 6000  # a frame's rows, index entries and part-filled pages
_AGEING = 1 / 20_000  # worth gained with each later frame, so that nothing unlabelled stays for ever


class NewFrame(NamedTuple):
    group: str
    png: bytes
    feature_bytes: int
    worth: float = 0.0
    camera: str | None = None
    time: float | None = None  # of its capture, in Unix seconds


class FrameInfo(NamedTuple):
    id: int
    group: str
    camera: str | None
    time: float | None


@cache
def boot() -> str:
    """Monotonic times can be compared only within one boot."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def _by_camera(rows: Iterable[tuple[str, int]]) -> dict[str, set[int]]:
    frames: dict[str, set[int]] = {}
    for camera, frame in rows:
        frames.setdefault(camera, set()).add(frame)
    return frames


class FrameStore:
    """The methods that change something run inside `Database.write`."""

    def __init__(self, db: Database, keeps_pictures: bool = True) -> None:
        """A frame that is kept without its picture has an empty one."""
        self.db, self.keeps_pictures = db, keeps_pictures

    def bytes_for(self, frame: NewFrame) -> int:
        return len(frame.png) * self.keeps_pictures + frame.feature_bytes + ROW_BYTES

    def add(self, frame: NewFrame) -> int:
        """Call `Quota.make_room` in the same transaction."""
        insert = "INSERT INTO frames (grp, digest, worth, bytes, camera, time) VALUES (?, ?, ?, ?, ?, ?) RETURNING id"
        values = (frame.group, digest_of(frame.png), frame.worth, self.bytes_for(frame), frame.camera, frame.time)
        number = self.db.value(insert, *values)
        self.db.execute("UPDATE frames SET worth = worth + id * ? WHERE id = ?", _AGEING, number)
        self.db.execute("INSERT INTO pictures VALUES (?, ?)", number, frame.png if self.keeps_pictures else b"")
        return number

    def delete(self, frames: Iterable[int]) -> int:
        """Returns how many of them had a label."""
        delete = "DELETE FROM frames WHERE id IN (SELECT value FROM json_each(?)) RETURNING newest_label"
        return sum(label is not None for (label,) in self.db.query(delete, json.dumps(list(frames))))

    def drop_pictures(self, frames: Iterable[int]) -> None:
        shrink = "UPDATE frames SET bytes = bytes - (SELECT length(png) FROM pictures WHERE frame = id) WHERE id = ?"
        for frame in frames:
            self.db.execute(shrink, frame)
            self.db.execute("UPDATE pictures SET png = x'' WHERE frame = ?", frame)

    def with_picture(self) -> list[int]:
        return [frame for (frame,) in self.db.query("SELECT frame FROM pictures WHERE length(png) ORDER BY frame")]

    def has_any_picture(self) -> bool:
        return bool(self.db.query("SELECT 1 FROM pictures WHERE length(png) LIMIT 1"))

    def count_without_picture(self) -> int:
        return self.db.value("SELECT count(*) FROM pictures WHERE NOT length(png)")

    def numbers(self) -> list[int]:
        """Oldest first."""
        return [frame for (frame,) in self.db.query("SELECT id FROM frames ORDER BY id")]

    def find(self, frame: NewFrame) -> int | None:
        """The newest frame with this picture. Where the time of its capture is known, that must match too."""
        select = "SELECT max(id) FROM frames WHERE digest = ? AND (? OR (time = ? AND camera IS ?))"
        return self.db.value(select, digest_of(frame.png), frame.time is None, frame.time, frame.camera)

    def exists(self, frame: int) -> bool:
        return bool(self.db.query("SELECT 1 FROM frames WHERE id = ?", frame))

    def digest(self, frame: int) -> str | None:
        return self.db.value("SELECT digest FROM frames WHERE id = ?", frame)

    def count_seen(self, after: int = 0) -> int:
        """Frames that came from a camera, later than that one."""
        return self.db.value("SELECT count(*) FROM frames WHERE id > ? AND camera IS NOT NULL", after)

    def newest(self) -> int:
        return self.db.value("SELECT max(id) FROM frames") or 0

    def listed(self) -> list[FrameInfo]:
        """Oldest first."""
        return [FrameInfo(*row) for row in self.db.query("SELECT id, grp, camera, time FROM frames ORDER BY id")]

    def picture(self, frame: int) -> bytes | None:
        """A PNG. None if the frame has gone, or is kept without one."""

        def checked() -> bytes | None:
            rows = self.db.query("SELECT png FROM frames LEFT JOIN pictures ON frame = id WHERE id = ?", frame)
            if not rows or rows == [(b"",)]:
                return None
            ((png,),) = rows
            if not isinstance(png, bytes) or not is_whole_png(png):
                raise sqlite3.DatabaseError(f"the picture of frame {frame} fails its checksum")
            return png

        return self.db.read(checked)

    def features(self, frame: int, trunk: str) -> bytes | None:
        """None where they are missing, damaged or another trunk's."""
        rows = self.db.query("SELECT float16, crc FROM features WHERE frame = ? AND trunk = ?", frame, trunk)
        return rows[0][0] if rows and features_are_whole(*rows[0]) else None

    def features_in_any_precision(self, frame: int, trunk: str) -> bytes | None:
        """For a frame with no picture to compute them from again."""
        stored_for = self.db.value("SELECT trunk FROM features WHERE frame = ?", frame) or ""
        return self.features(frame, stored_for) if stored_for.split()[:1] == trunk.split()[:1] else None

    def set_features(self, frame: int, trunk: str, float16: bytes) -> None:
        replace = "REPLACE INTO features SELECT id, ?, ?, ? FROM frames WHERE id = ?"
        self.db.execute(replace, trunk, float16, zlib.crc32(float16), frame)
        resize = "UPDATE frames SET bytes = (SELECT length(png) FROM pictures WHERE frame = id) + ? WHERE id = ?"
        self.db.execute(resize, len(float16) + ROW_BYTES, frame)

    def add_sighting(self, frame: int, camera: str, at_ns: int) -> int | None:
        """Records that the camera showed this frame's picture then. None if the frame has gone."""
        insert = "INSERT INTO sightings SELECT NULL, id, ?, ?, ?, ? FROM frames WHERE id = ? RETURNING id"
        return self.db.value(insert, boot(), camera, at_ns, at_ns, frame)

    def extend_sighting(self, sighting: int, to_ns: int) -> bool:
        """Records that it still does. False if the frame has gone."""
        return bool(self.db.execute("UPDATE sightings SET to_ns = ? WHERE id = ?", to_ns, sighting).rowcount)

    def seen_in(self, from_ns: int, to_ns: int) -> dict[str, set[int]]:
        """By camera, the frames whose picture it showed in this span."""
        select = "SELECT camera, frame FROM sightings WHERE boot = ? AND to_ns >= ? AND from_ns <= ?"
        return _by_camera(self.db.query(select, boot(), from_ns, to_ns))

    def captured_in(self, from_ns: int, to_ns: int) -> dict[str, set[int]]:
        """The same by the date of their capture, so in any boot."""
        select = "SELECT camera, id FROM frames WHERE time BETWEEN ? AND ?"
        return _by_camera(self.db.query(select, from_ns / 10**9, to_ns / 10**9))

    def sides(self) -> dict[str, bool]:
        """By group, whether it is held out."""
        return {group: bool(held_out) for group, held_out in self.db.query("SELECT grp, held_out FROM sides")}

    def settle_sides(self, held_out: Mapping[str, bool]) -> None:
        """A group never changes sides, so no version has trained on what a later one is judged by."""
        for group, side in held_out.items():
            self.db.execute("INSERT OR IGNORE INTO sides (grp, held_out) VALUES (?, ?)", group, side)
        self.db.execute("DELETE FROM sides WHERE grp NOT IN (SELECT grp FROM frames)")
