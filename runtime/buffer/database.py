"""The buffer's SQLite file."""

import gc
import logging
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ...core.storage import refuse_newer

log = logging.getLogger(__name__)

FORMAT = 1
JOURNAL_BYTES = 2 << 20
_BUSY_TIMEOUT_S = 20

# Pictures and features have tables of their own, so that looking over the frames does not read them.
_TABLES = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS frames (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    grp TEXT NOT NULL,          -- a stretch of time, or an imported group
    digest TEXT NOT NULL,       -- of the picture
    worth REAL NOT NULL,        -- the least goes first
    bytes INTEGER NOT NULL,     -- with its features, even before they are computed
    newest_label INTEGER        -- null while it has none
);
CREATE INDEX IF NOT EXISTS frames_by_label ON frames (newest_label, worth, bytes);
CREATE INDEX IF NOT EXISTS frames_by_digest ON frames (digest);
CREATE TABLE IF NOT EXISTS pictures (frame INTEGER PRIMARY KEY REFERENCES frames ON DELETE CASCADE, png BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS features (
    frame INTEGER PRIMARY KEY REFERENCES frames ON DELETE CASCADE,
    trunk TEXT NOT NULL,        -- what computed them
    float16 BLOB NOT NULL
);
CREATE TABLE IF NOT EXISTS sightings (  -- the spans of time that a frame stands for
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    frame INTEGER NOT NULL REFERENCES frames ON DELETE CASCADE,
    boot TEXT NOT NULL,
    camera TEXT NOT NULL,
    from_ns INTEGER NOT NULL,
    to_ns INTEGER NOT NULL
);
CREATE INDEX IF NOT EXISTS sightings_by_time ON sightings (boot, to_ns);
CREATE INDEX IF NOT EXISTS sightings_by_frame ON sightings (frame);
CREATE TABLE IF NOT EXISTS labels (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    origin TEXT NOT NULL,
    time REAL NOT NULL,
    classes TEXT NOT NULL       -- JSON: class by attribute
);
CREATE TABLE IF NOT EXISTS marks (
    frame INTEGER REFERENCES frames ON DELETE CASCADE,
    label INTEGER REFERENCES labels ON DELETE CASCADE,
    PRIMARY KEY (frame, label)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS marks_by_label ON marks (label);
CREATE TRIGGER IF NOT EXISTS marked AFTER INSERT ON marks BEGIN
    UPDATE frames SET newest_label = NEW.label WHERE id = NEW.frame;
END;
CREATE TRIGGER IF NOT EXISTS unmarked AFTER DELETE ON marks BEGIN
    UPDATE frames SET newest_label = (SELECT max(label) FROM marks WHERE frame = OLD.frame) WHERE id = OLD.frame;
    DELETE FROM labels WHERE id = OLD.label AND NOT EXISTS (SELECT 1 FROM marks WHERE label = OLD.label);
END;
CREATE TABLE IF NOT EXISTS sides (grp TEXT PRIMARY KEY, held_out INTEGER NOT NULL) WITHOUT ROWID;
PRAGMA user_version = {FORMAT};
COMMIT;
"""


def is_damage(error: BaseException) -> bool:
    """A file that is full, locked or read-only raises a subclass, and is whole."""
    return type(error) is sqlite3.DatabaseError


class Database:
    """One connection for each thread, opened when first used. Several processes may share the file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._local = threading.local()
        self._was_empty = path.exists() and not path.stat().st_size

    @property
    def connection(self) -> sqlite3.Connection:
        if not hasattr(self._local, "connection"):
            self._local.connection = self._open()
        return self._local.connection

    def execute(self, statement: str, *values: object) -> sqlite3.Cursor:
        return self.connection.execute(statement, values)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """One transaction, which is on disk when the outermost block ends."""
        if self.connection.in_transaction:
            yield
            return
        try:
            with self.connection:
                self.execute("BEGIN IMMEDIATE")
                yield
        except sqlite3.OperationalError as error:
            if "readonly" in str(error):  # SQLite would go on thinking so, for as long as any connection is open
                self._local = threading.local()
                gc.collect()  # a connection refers to itself, so dropping it does not close it
            raise

    def set_aside_if_damaged(self) -> str | None:
        """For the daemon's start. Returns what happened, if anything did."""
        try:
            self.execute("SELECT count(*) FROM frames")
        except sqlite3.DatabaseError as error:
            if not is_damage(error):
                raise
            return self.set_aside(error)
        return f"{self.path} was empty" if self._was_empty else None

    def set_aside(self, error: BaseException) -> str:
        """The file is kept under another name, for whatever can be salvaged, and every thread starts on a new one."""
        for suffix in ("-wal", "-shm", ""):
            if (file := Path(f"{self.path}{suffix}")).exists():
                file.replace(f"{self.path}.damaged{suffix}")
        self._local = threading.local()
        return f"{self.path} was damaged ({error}), and is kept as {self.path.name}.damaged"

    def _open(self) -> sqlite3.Connection:
        connection = sqlite3.connect(self.path, timeout=_BUSY_TIMEOUT_S, isolation_level=None)
        found = connection.execute("PRAGMA user_version").fetchone()[0]
        refuse_newer(self.path, found, FORMAT)
        connection.executescript(
            f"""PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON;
            PRAGMA wal_autocheckpoint = {JOURNAL_BYTES // 4096}; PRAGMA journal_size_limit = {JOURNAL_BYTES};"""
        )
        if not found:
            connection.executescript(_TABLES)
        return connection
