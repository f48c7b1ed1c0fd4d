"""The tables of the buffer's SQLite file, and the migration from format 1.

Salvage tells a row's table from its number of columns and their types, so no two tables may be alike in both.
"""

import sqlite3
from typing import Any

from .origins import PROGRAM

FORMAT = 2

# Format 1 had no batches. Labels of one origin that follow each other this closely are taken for one.
_IMPORT_GAP_S, _SITTING_GAP_S = 5, 1800

_FRAMES = """
CREATE TABLE frames (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    grp TEXT NOT NULL,          -- a stretch of time, or an imported group
    digest TEXT NOT NULL,       -- of the picture
    worth REAL NOT NULL,        -- the least goes first
    bytes INTEGER NOT NULL,     -- with its features, even before they are computed
    newest_label INTEGER,       -- null while it has none
    camera TEXT,
    time REAL                   -- of its capture, in Unix seconds
);
CREATE INDEX frames_by_label ON frames (newest_label, worth, bytes);
CREATE INDEX frames_by_digest ON frames (digest);
-- Pictures and features have tables of their own, so that looking over the frames does not read them.
CREATE TABLE pictures (frame INTEGER PRIMARY KEY REFERENCES frames ON DELETE CASCADE, png BLOB NOT NULL);
CREATE TABLE features (
    frame INTEGER PRIMARY KEY REFERENCES frames ON DELETE CASCADE,
    trunk TEXT NOT NULL,        -- what computed them
    float16 BLOB NOT NULL,
    crc INTEGER                 -- null for those of format 1
);
CREATE TABLE sightings (        -- the spans of time in which a camera showed a frame's picture
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    frame INTEGER NOT NULL REFERENCES frames ON DELETE CASCADE,
    boot TEXT NOT NULL,
    camera TEXT NOT NULL,
    from_ns INTEGER NOT NULL,
    to_ns INTEGER NOT NULL
);
CREATE INDEX sightings_by_time ON sightings (boot, to_ns);
CREATE INDEX sightings_by_frame ON sightings (frame);
"""

_LABELS = """
CREATE TABLE labels (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    origin TEXT NOT NULL,       -- who says so
    time REAL NOT NULL,         -- when they said it
    classes TEXT NOT NULL,      -- JSON: class by attribute, where null is "cannot tell"
    rank INTEGER NOT NULL,      -- of its origin
    batch INTEGER NOT NULL,     -- the first label of its import or sitting
    source TEXT NOT NULL,       -- of its batch
    added REAL NOT NULL         -- when it came into this buffer
);
CREATE INDEX labels_by_batch ON labels (batch);
CREATE TABLE marks (
    frame INTEGER NOT NULL REFERENCES frames ON DELETE CASCADE,
    label INTEGER NOT NULL REFERENCES labels ON DELETE CASCADE,
    UNIQUE (frame, label)
);
CREATE INDEX marks_by_label ON marks (label);
CREATE TRIGGER marked AFTER INSERT ON marks BEGIN
    UPDATE frames SET newest_label = max(coalesce(newest_label, 0), NEW.label) WHERE id = NEW.frame;
END;
CREATE TRIGGER unmarked AFTER DELETE ON marks BEGIN
    UPDATE frames SET newest_label = (SELECT max(label) FROM marks WHERE frame = OLD.frame) WHERE id = OLD.frame;
    DELETE FROM labels WHERE id = OLD.label AND NOT EXISTS (SELECT 1 FROM marks WHERE label = OLD.label);
END;
-- What holds for each attribute of each frame. It follows from the labels, and is their second copy.
CREATE TABLE answers (
    frame INTEGER NOT NULL REFERENCES frames ON DELETE CASCADE,
    label INTEGER NOT NULL,
    rank INTEGER NOT NULL,
    attribute TEXT NOT NULL,
    class TEXT,
    origin TEXT NOT NULL,
    time REAL NOT NULL,
    UNIQUE (frame, attribute)
);
CREATE INDEX answers_by_label ON answers (label);
CREATE TABLE withdrawn (key TEXT NOT NULL UNIQUE);  -- so that an exported table cannot bring a label back
CREATE TABLE sides (held_out INTEGER NOT NULL, grp TEXT NOT NULL UNIQUE);
CREATE TABLE counters (name TEXT NOT NULL UNIQUE, value INTEGER NOT NULL);
"""

CREATE = f"{_FRAMES} {_LABELS} PRAGMA user_version = {FORMAT};"

# A label overrules those before it, unless their origin outranks its own.
_SETTLE_ANSWERS = """
INSERT INTO answers
SELECT frame, label, rank, said.key, said.value, origin, time
FROM marks JOIN labels ON labels.id = label, json_each(classes) AS said
WHERE {marks} ORDER BY label
ON CONFLICT (frame, attribute) DO UPDATE
SET label = excluded.label, rank = excluded.rank, class = excluded.class, origin = excluded.origin, time = excluded.time
WHERE excluded.rank >= rank
"""
SETTLE_LABEL = _SETTLE_ANSWERS.format(marks="label = ?")
SETTLE_FRAME = _SETTLE_ANSWERS.format(marks="frame = ?")
SETTLE_ALL = _SETTLE_ANSWERS.format(marks="true")

_SET_FORMAT_1_ASIDE = """
BEGIN IMMEDIATE;
ALTER TABLE frames ADD COLUMN camera TEXT;
ALTER TABLE frames ADD COLUMN time REAL;
ALTER TABLE features ADD COLUMN crc INTEGER;
UPDATE frames SET camera = (SELECT min(camera) FROM sightings WHERE frame = frames.id);
DROP TRIGGER marked;
DROP TRIGGER unmarked;
DROP INDEX marks_by_label;
ALTER TABLE labels RENAME TO old_labels;
ALTER TABLE marks RENAME TO old_marks;
ALTER TABLE sides RENAME TO old_sides;
"""

FormatOneLabel = tuple[int, str, float, str]  # id, origin, time, classes


def migrate_format_1(connection: sqlite3.Connection) -> None:
    """In one transaction, and without rewriting a picture."""
    with connection:
        connection.executescript(_SET_FORMAT_1_ASIDE + _LABELS)
        old_labels = connection.execute("SELECT * FROM old_labels").fetchall()
        connection.executemany("INSERT INTO labels VALUES (?, ?, ?, ?, ?, ?, ?, ?)", in_batches(old_labels))
        for statement in (
            "DELETE FROM sqlite_sequence WHERE name = 'labels'",
            "UPDATE sqlite_sequence SET name = 'labels' WHERE name = 'old_labels'",
            "INSERT INTO marks SELECT frame, label FROM old_marks",
            "INSERT INTO sides SELECT held_out, grp FROM old_sides",
            SETTLE_ALL,
            "DROP TABLE old_marks",
            "DROP TABLE old_labels",
            "DROP TABLE old_sides",
            f"PRAGMA user_version = {FORMAT}",
        ):
            connection.execute(statement)


def in_batches(old_labels: list[FormatOneLabel]) -> list[tuple[Any, ...]]:
    """Format 1's labels as rows of today's table.

    There a later label always overruled an earlier one. They all get one rank, so that the same answers hold.
    """
    rows = []
    latest: dict[str, tuple[int, float]] = {}  # by origin: its batch, and when that last grew
    for number, origin, time, classes in sorted(old_labels):
        gap_s = _IMPORT_GAP_S if origin.startswith("import:") else _SITTING_GAP_S if origin == "console" else -1
        batch, grew_at = latest.get(origin, (number, time))
        if abs(time - grew_at) > gap_s:
            batch = number
        latest[origin] = batch, time
        rows.append((number, origin, time, classes, PROGRAM, batch, origin, time))
    return rows
