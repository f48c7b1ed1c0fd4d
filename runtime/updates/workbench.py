"""The folder of an update that has begun and not ended. It is how one goes on after a power cut, and is cancelled."""

import time
from contextlib import suppress

import msgspec

from ...core.errors import RoadsceneError
from ...core.storage import PARTIAL, DamagedError, read_record, remove, write_atomic, write_record
from ..versions.line import Line

FORMAT = 1
EMBEDDINGS = "seen-"  # how their files' names begin


class Assignment(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    state: str
    line: str | None = None  # None is the one in use
    backend: str
    parent: int  # the version to start from
    newest_label: int
    set_aside: list[tuple[int, int]]  # labels of versions that were rolled back
    scheduled: bool = False
    may_teach: bool = False  # the vehicle stands, or a person asked


class Workbench:
    def __init__(self, line: Line) -> None:
        self.line, self.path = line, line.path / "unfinished"
        self._assignment, self._stage, self._cancel = (self.path / name for name in ("update.json", "stage", "cancel"))

    def unfinished(self) -> Assignment | None:
        with suppress(DamagedError):
            return read_record(self._assignment, Assignment, FORMAT)
        return None

    def begin(self, task: Assignment) -> None:
        write_record(self._assignment, task)
        remove(self._cancel)
        self.tell_stage("starting")

    def clear(self) -> None:
        remove(self.path)

    def remove_embeddings(self) -> None:
        """The teacher's, of single frames. It looks at those that are left again."""
        for file in (*self.path.glob(f"{EMBEDDINGS}*"), *self.path.glob(f"{PARTIAL}*")):
            if file.name.startswith(EMBEDDINGS) or not self.line.is_updating:
                remove(file)

    def tell_stage(self, stage: str) -> None:
        write_atomic(self._stage, stage.encode())

    def stage(self) -> tuple[str | None, float | None]:
        """Of a running update, with the seconds since it began or went on."""
        try:
            return self._stage.read_text(errors="replace"), round(
                max(time.time() - self._assignment.stat().st_mtime, 0)
            )
        except OSError:
            return None, None

    def cancel(self) -> None:
        if not self._assignment.exists():
            raise RoadsceneError("no update is running")
        write_atomic(self._cancel, b"")

    @property
    def is_cancelled(self) -> bool:
        return self._cancel.exists()
