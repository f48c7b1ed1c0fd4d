"""Fills a new buffer with all that can be read of a damaged one, in either format."""

import json
import re
import sqlite3
from collections import Counter, defaultdict
from typing import Any, NamedTuple

from . import tables
from .checksums import digest_of, features_are_whole, is_whole_png
from .frames import ROW_BYTES
from .pages import Pages, Row

SALVAGED = "salvaged"  # the group of a frame whose own is lost

# Each table's columns, one letter each: null, integer, float, text or blob. Those that format 2 added may be absent.
_SHAPES = {
    "frames": r"ntt[if]i[in]([tn][ifn])?",
    "pictures": r"nb",
    "features": r"ntb[in]?",
    "sightings": r"nittii",
    "labels": r"nt[if]tiit[if]",
    "format 1 labels": r"nt[if]t",
    "marks": r"ii",
    "answers": r"iiit[tn]t[if]",
    "withdrawn": r"t",
    "sides": r"it",
    "counters": r"ti",  # SQLite's own sqlite_sequence looks the same
}
_LETTERS = {type(None): "n", int: "i", float: "f", str: "t", bytes: "b"}
_SEQUENCES = ("frames", "sightings", "labels")


class Salvaged(NamedTuple):
    frames: int
    lost_frames: int
    lost_labelled_frames: int


class Salvage:
    """Pictures and features go straight into the new file. The small rows wait for all that they refer to."""

    def __init__(self, pages: Pages, new: sqlite3.Connection) -> None:
        self.pages, self.new = pages, new
        self.found: dict[str, list[list[Any]]] = defaultdict(list)  # by table
        self.index_entries: list[Row] = []
        self.picture_digests: dict[int, str] = {}  # by frame

    def run(self) -> Salvaged:
        for row in self.pages.rows():
            self._sort(row)
        self._restore_empty_pictures()
        known_frames = {row[0]: row for row in self.found["frames"]}
        kept = self._restore_frames(known_frames)
        labelled = self._restore_labels(known_frames, kept)
        self._restore_the_rest(kept)
        lost = (known_frames.keys() | self._frames_with("features") | labelled) - kept
        salvaged = Salvaged(len(kept), len(lost), len(lost & labelled))
        self._restore_counters(salvaged)
        return salvaged

    def _sort(self, row: Row) -> None:
        if row.rowid is None:
            if len(row.values) == 2:
                self.index_entries.append(row)
            return
        table = _table_of(row.values)
        values = [row.rowid, *row.values[1:]] if row.values[:1] == [None] else row.values
        if table == "pictures":
            if is_whole_png(values[1]) or values[1] == b"":
                self._insert("pictures", [values])
                self.picture_digests[row.rowid] = digest_of(values[1])
        elif table == "features":
            frame, trunk, float16, crc = _padded(values, 4)
            self.found[table].append([frame])
            if crc is not None and features_are_whole(float16, crc):  # others are computed again when wanted
                self._insert("features", [[frame, trunk, float16, crc]])
        elif table:
            self.found[table].append(values)

    def _restore_empty_pictures(self) -> None:
        """Hundreds fit on a page, and the frames that had them have lost nothing with it."""
        of_features = dict(self.new.execute("SELECT frame, length(float16) FROM features"))
        for frame, _, _, _, size, *_ in self.found["frames"]:
            if frame not in self.picture_digests and size == of_features.get(frame, -1) + ROW_BYTES:
                self._insert("pictures", [[frame, b""]])
                self.picture_digests[frame] = digest_of(b"")

    def _restore_frames(self, known_frames: dict[int, list[Any]]) -> set[int]:
        """A frame is its picture, or its features if it was kept without one. A lost row is made again."""
        is_bare = "NOT length(png) AND frame NOT IN (SELECT frame FROM features)"
        for (frame,) in self.new.execute(f"DELETE FROM pictures WHERE {is_bare} RETURNING frame").fetchall():
            del self.picture_digests[frame]
        usual_bytes = max((row[4] for row in known_frames.values()), default=0) or self._largest_frame_bytes()
        for frame, digest in self.picture_digests.items():
            row = known_frames.get(frame, [frame, SALVAGED, digest, 0.0, usual_bytes, None])
            _, group, known_digest, worth, size, _, camera, time = _padded(row, 8)
            digest = known_digest if digest == digest_of(b"") else digest
            self._insert("frames", [[frame, group, digest, worth, size, None, camera, time]])
        self.new.execute("DELETE FROM features WHERE frame NOT IN (SELECT id FROM frames)")
        return set(self.picture_digests)

    def _restore_labels(self, known_frames: dict[int, list[Any]], kept: set[int]) -> set[int]:
        """Returns the frames that had a label, kept or not."""
        labels = {row[0]: row for row in tables.in_batches(list(map(tuple, self.found["format 1 labels"])))}
        labels |= {row[0]: tuple(row) for row in self.found["labels"]}
        labels = {number: row for number, row in labels.items() if _is_json_object(row[3])}
        labels = self._labels_from_answers() | labels
        marks = {(frame, label) for frame, label, *_ in self.found["marks"] + self.found["answers"]}
        marks |= {(frame, row[5]) for frame, row in known_frames.items() if row[5]}
        if self.found["format 1 labels"]:
            marks |= self._format_1_marks(known_frames)

        usable = sorted((frame, label) for frame, label in marks if frame in kept and label in labels)
        self._insert("labels", [labels[label] for label in sorted({label for _, label in usable})])
        self._insert("marks", usable)
        self.new.execute(tables.SETTLE_ALL)
        self.found["counters"].append(["labels", max([*labels, *(label for _, label in marks)], default=0)])
        return {frame for frame, _ in marks}

    def _labels_from_answers(self) -> dict[int, tuple[Any, ...]]:
        """The second copy. It has all that still holds of each label, but not its batch."""
        classes: dict[int, dict[str, str | None]] = defaultdict(dict)
        given: dict[int, tuple[int, str, float]] = {}
        for _, label, rank, attribute, name, origin, time in self.found["answers"]:
            classes[label][attribute] = name
            given[label] = rank, origin, time
        return {
            label: (label, origin, time, json.dumps(classes[label]), rank, label, origin, time)
            for label, (rank, origin, time) in given.items()
        }

    def _format_1_marks(self, known_frames: dict[int, list[Any]]) -> set[tuple[int, int]]:
        """They are pairs of integers on index pages, as two indexes' entries are. A page counts if all of it fits."""
        sightings = {(row[1], row[0]) for row in self.found["sightings"]}
        labels = {row[0] for row in self.found["format 1 labels"]}
        by_page: dict[int, set[tuple[Any, ...]]] = defaultdict(set)
        for entry in self.index_entries:
            by_page[entry.page].add(tuple(entry.values))

        def fits(pairs: set[tuple[Any, ...]]) -> bool:
            newest = {frame: known_frames[frame][5] or 0 for frame, _ in pairs if frame in known_frames}
            possible = all(label in labels and label <= newest.get(frame, 0) for frame, label in pairs)
            has_a_newest = any(label == newest.get(frame) for frame, label in pairs)
            return possible and has_a_newest and not pairs <= sightings

        return {pair for pairs in by_page.values() if fits(pairs) for pair in pairs}

    def _restore_the_rest(self, kept: set[int]) -> None:
        self._insert("sightings", [row for row in self.found["sightings"] if row[1] in kept])
        self._insert("withdrawn", self.found["withdrawn"])
        groups = {row[1] for row in self.found["frames"]}
        in_index_or_format_1 = [entry.values for entry in self.index_entries if entry.values[0] in groups]
        sides = [[held_out, group] for group, held_out in in_index_or_format_1 if self.found["format 1 labels"]]
        # A version may have trained on a frame of an unknown group, so none may judge one.
        self._insert("sides", [[0, SALVAGED], *self.found["sides"], *sides])

    def _restore_counters(self, salvaged: Salvaged) -> None:
        counters: Counter[str] = Counter()
        for name, value in self.found["counters"]:
            counters[name] = max(counters[name], value)
        counters.update(lost_frames=salvaged.lost_frames, lost_labelled_frames=salvaged.lost_labelled_frames)
        for name in _SEQUENCES:
            highest = self.new.execute(f"SELECT coalesce(max(id), 0) FROM {name}").fetchone()[0]
            self.new.execute("DELETE FROM sqlite_sequence WHERE name = ?", (name,))
            self._insert("sqlite_sequence", [[name, max(highest, counters.pop(name, 0))]])
        self._insert("counters", list(counters.items()))

    def _frames_with(self, table: str) -> set[int]:
        return {row[0] for row in self.found[table]}

    def _largest_frame_bytes(self) -> int:
        sizes = "SELECT (SELECT max(length(png)) FROM pictures), (SELECT max(length(float16)) FROM features)"
        return sum(size or 0 for size in self.new.execute(sizes).fetchone())

    def _insert(self, table: str, rows: list[Any]) -> None:
        if rows:
            self.new.executemany(f"INSERT OR IGNORE INTO {table} VALUES ({', '.join('?' * len(rows[0]))})", rows)


def _table_of(values: list[Any]) -> str | None:
    shape = "".join(_LETTERS[type(value)] for value in values)
    return next((table for table, pattern in _SHAPES.items() if re.fullmatch(pattern, shape)), None)


def _padded(values: list[Any], columns: int) -> list[Any]:
    return values + [None] * (columns - len(values))


def _is_json_object(text: Any) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except ValueError:
        return False
