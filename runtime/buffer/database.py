"""The buffer's SQLite file: its connections, its transactions, and its replacement when it is damaged or purged."""

import gc
import logging
import os
import shutil
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

from ...core.errors import RoadsceneError
from ...core.locks import locked
from ...core.storage import PARTIAL, atomic, give_to_folders_owner, refuse_newer
from . import tables

log = logging.getLogger(__name__)

JOURNAL_BYTES = 2 << 20
_WAIT_S = 20

T = TypeVar("T")


def is_damage(error: BaseException) -> bool:
    """A file that is full, locked or read-only raises a subclass, and is whole."""
    return type(error) is sqlite3.DatabaseError or "Could not decode to UTF-8" in str(error)


class Database:
    """Several threads and processes may share the file. Whoever meets damage salvages it, and tries again.

    Salvage puts a new file in its place. So a writer first takes the lock, and then checks that its connection is to
    the file that has the name; otherwise it could write into one that nobody will read.
    """

    def __init__(
        self, path: Path, on_salvage: Callable[[str], None] = lambda report: log.warning("%s", report)
    ) -> None:
        self.path, self.on_salvage = path, on_salvage
        self._lock_file = path.with_suffix(".lock")
        self._local = threading.local()
        self._raw_descriptors: list[int] = []

    @property
    def identity(self) -> int | None:
        """It changes when the file is replaced."""
        try:
            return self.path.stat().st_ino
        except FileNotFoundError:
            return None

    def query(self, statement: str, *values: object) -> list[Any]:
        return self.read(lambda: self.execute(statement, *values).fetchall())

    def value(self, statement: str, *values: object) -> Any:
        """The first column of the first row, or None."""
        rows = self.query(statement, *values)
        return rows[0][0] if rows else None

    def execute(self, statement: str, *values: object) -> sqlite3.Cursor:
        """Inside `read` or `write`."""
        return self._connection().execute(statement, values)

    def read(self, action: Callable[[], T]) -> T:
        if getattr(self._local, "busy", False):  # the outermost call deals with damage
            return action()
        try:
            return self._busy_with(action)
        except sqlite3.DatabaseError as error:
            if not is_damage(error):
                raise
            self._salvage(str(error), getattr(self._local, "identity", None))
        return self._busy_with(action)

    def write(self, action: Callable[[], T]) -> T:
        """One transaction, which is on disk when the outermost call returns. After damage, `action` runs again."""
        if getattr(self._local, "locked", False):
            return action()
        return self.read(lambda: self._transaction(action))

    @contextmanager
    def no_writer(self) -> Iterator[None]:
        """Nobody else writes to the file, or replaces it, within this block."""
        if getattr(self._local, "locked", False):
            yield
            return
        with locked(self._lock_file, _WAIT_S):
            self._local.locked = True
            try:
                yield
            finally:
                self._local.locked = False

    def counter(self, name: str) -> int | None:
        return self.value("SELECT value FROM counters WHERE name = ?", name)

    def set_counter(self, name: str, value: int) -> None:
        self.execute("REPLACE INTO counters VALUES (?, ?)", name, value)

    def close(self) -> None:
        """This thread's connection. The next call opens another."""
        if connection := self._local.__dict__.pop("connection", None):
            connection.close()

    def checkpoint(self) -> None:
        """Moves the write-ahead log into the file, where damage to one page costs no more than that page."""
        self.query("PRAGMA wal_checkpoint(TRUNCATE)")

    def empty_the_journal(self) -> None:
        """The file has zeros where rows were deleted. The write-ahead log has the rows, until this returns."""
        with self.no_writer():
            ((is_held_up, _, _),) = self.query("PRAGMA wal_checkpoint(TRUNCATE)")
        if is_held_up:
            raise RoadsceneError(
                f"another program is reading {self.path}, so its journal may hold deleted frames; "
                "close it, and delete again"
            )

    def remove_damaged_copies(self, older_than_s: float | None = None) -> int:
        """Returns how many."""
        with self.no_writer():
            self._remove_unfinished_copies()
            copies = list(self.path.parent.glob(f"{self.path.name}.damaged*"))
            if older_than_s is not None:
                copies = [copy for copy in copies if time.time() - copy.stat().st_mtime > older_than_s]
            for copy in copies:
                copy.unlink()
        return len(copies)

    def shrink(self) -> None:
        """Gives the room of deleted frames back to the disk."""
        with self.no_writer():
            self.query("VACUUM")
            self.checkpoint()

    def purge(self) -> int | None:
        """Deletes the file, and every damaged or unfinished copy of it. Only the numbering goes on.

        It needs neither a readable file nor free disk. Returns how many frames there were, if that could be read.
        """
        with self.no_writer():
            sequences, frames = [], None
            with suppress(sqlite3.Error, OSError):
                sequences = self.execute("SELECT name, seq FROM sqlite_sequence").fetchall()
                (frames,) = self.execute("SELECT count(*) FROM frames").fetchone()
            self.close()
            for file in self.path.parent.glob(f"{self.path.name}*"):
                file.unlink()
            with self._replacement() as new:
                new.executemany("INSERT INTO sqlite_sequence VALUES (?, ?)", sequences)
        return frames

    def _busy_with(self, action: Callable[[], T]) -> T:
        self._local.busy = True
        try:
            return action()
        finally:
            self._local.busy = False

    def _transaction(self, action: Callable[[], T]) -> T:
        with self.no_writer():
            try:
                with self._connection() as connection:
                    connection.execute("BEGIN IMMEDIATE")
                    return action()
            except sqlite3.OperationalError as error:
                if "readonly" in str(error):
                    self._drop_every_connection()
                raise

    def _drop_every_connection(self) -> None:
        """After a disk was read-only. SQLite goes on thinking so for as long as this process has any connection."""
        self.close()
        self._local = threading.local()
        gc.collect()  # a connection refers to itself, so dropping it does not close it

    def _connection(self) -> sqlite3.Connection:
        connection = getattr(self._local, "connection", None)
        if connection and (connection.in_transaction or self._local.identity == self.identity):
            return connection
        self.close()
        if self.identity is None:
            self._create()
        identity = self._local.identity = self.identity
        connection = self._open()
        if identity != self.identity:  # replaced just then
            connection.close()
            return self._connection()
        self._local.__dict__.update(connection=connection, identity=identity)
        return connection

    def _open(self) -> sqlite3.Connection:
        if not self.path.stat().st_size:  # SQLite would take it for a new one, and delete its write-ahead log
            raise sqlite3.DatabaseError("it is empty")
        connection = sqlite3.connect(self.path, timeout=_WAIT_S, isolation_level=None)
        try:
            found = _format_of(connection)
            refuse_newer(self.path, found, tables.FORMAT)
            if found < 1:
                raise sqlite3.DatabaseError("it has no format number")
            connection.executescript(
                f"""PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON;
                PRAGMA wal_autocheckpoint = {JOURNAL_BYTES // 4096}; PRAGMA journal_size_limit = {JOURNAL_BYTES};"""
            )
            if found == 1:
                with self.no_writer():
                    if _format_of(connection) == 1:
                        tables.migrate_format_1(connection)
            connection.execute("PRAGMA foreign_keys = ON")
        except BaseException:
            connection.close()
            raise
        return connection

    def _create(self) -> None:
        with self.no_writer():
            if self.identity is None:
                with self._replacement():
                    pass

    @contextmanager
    def _replacement(self) -> Iterator[sqlite3.Connection]:
        """A new file with empty tables, to fill. It takes the buffer's name when the block ends well."""
        self._remove_unfinished_copies()
        with atomic(self.path) as partial:
            partial.touch(0o600)
            give_to_folders_owner(partial)
            with closing(sqlite3.connect(partial)) as new:
                new.executescript(
                    f"PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA secure_delete = ON; {tables.CREATE}"
                )
                yield new
                new.commit()
                new.execute("PRAGMA journal_mode = WAL")
            for suffix in ("-wal", "-shm"):  # the old file's, which would damage the new
                Path(f"{self.path}{suffix}").unlink(missing_ok=True)

    def _salvage(self, cause: str, damaged_identity: int | None) -> None:
        from .pages import Pages
        from .salvage import Salvage

        with self.no_writer():
            if self.identity != damaged_identity:  # another thread or process was first
                return
            self._remove_unfinished_copies()
            needed = self.path.stat().st_size + 2 * JOURNAL_BYTES
            if shutil.disk_usage(self.path.parent).free < needed:
                raise RoadsceneError(
                    f"{self.path} is damaged ({cause}); free {needed // 10**6 + 1} MB of disk, and it will be salvaged"
                )
            # Closing any descriptor of a file drops SQLite's locks on it, so this stays open until the file has gone.
            self._raw_descriptors.append(os.open(self.path, os.O_RDWR))
            wal = Path(f"{self.path}-wal")
            pages = Pages(self._raw_descriptors[-1], wal.read_bytes() if wal.exists() else b"")
            pages.write_back_wal()
            report = f"{self.path} was damaged ({cause})"
            with self._replacement() as new:
                salvaged = Salvage(pages, new).run()
                report += f"; {salvaged.frames} frames were salvaged"
                report += f", and {salvaged.lost_frames} lost, {salvaged.lost_labelled_frames} of them labelled"
                if pages.count and (salvaged.lost_labelled_frames or not salvaged.frames):
                    report += f"; the damaged file is kept as {self._keep_a_copy().name}"
            self.close()
            while self._raw_descriptors:
                os.close(self._raw_descriptors.pop())
        self.on_salvage(report)

    def _remove_unfinished_copies(self) -> None:
        """A power cut during a salvage leaves one."""
        for file in self.path.parent.glob(f"{PARTIAL}*{self.path.suffix}*"):
            file.unlink()

    def _keep_a_copy(self) -> Path:
        names = (Path(f"{self.path}.damaged-{number}") for number in count(1))
        copy = next(name for name in names if not name.exists())
        os.link(self.path, copy)
        return copy


def _format_of(connection: sqlite3.Connection) -> int:
    return connection.execute("PRAGMA user_version").fetchone()[0]
