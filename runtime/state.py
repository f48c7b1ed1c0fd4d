"""A daemon's state folder."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import msgspec

from ..core.errors import RoadsceneError
from ..core.storage import DamagedError, read_mirrored, write_mirrored
from .buffer.buffer import Buffer
from .client.commands import CONTROL_SOCKET, default_state, is_running
from .settings import BufferSettings, DaemonSettings, UpdateSettings
from .versions.line import Versions

FORMAT = 1


class StateRecord(msgspec.Struct, frozen=True, kw_only=True):
    """The line of versions in use, and what commands need of the last run's settings while it is stopped."""

    format: int = FORMAT
    line: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]+\Z")]
    source: str | None = None  # the MODEL that it came from
    backend: str = "auto"
    cameras: int = 1
    buffer: BufferSettings = BufferSettings()
    update: UpdateSettings = UpdateSettings()


class State:
    def __init__(self, path: str | Path | None) -> None:
        self.path = Path(path or default_state()).expanduser().absolute()
        self.lines = self.path / "lines"
        self.buffer_file = self.path / "buffer.sqlite"
        self.control_socket = self.path / CONTROL_SOCKET
        self._record_file = self.path / "state.json"

    @classmethod
    def existing(cls, path: str | Path | None) -> "State":
        state = cls(path)
        if state.record() is None:
            raise RoadsceneError(f"{state.path} is not a state folder; check --state, or let `roadscene run` make it")
        return state

    @classmethod
    @contextmanager
    def claim(cls, path: str | Path | None) -> Iterator["State"]:
        """Makes the folder if need be, and holds it against a second daemon."""
        state = cls(path)
        if state.path.is_dir() and not state.lines.is_dir() and any(state.path.iterdir()):
            raise RoadsceneError(f"{state.path} holds other files; give --state a new or empty folder")
        state.lines.mkdir(parents=True, exist_ok=True)
        if state.path.stat().st_mode & 0o077:
            state.path.chmod(0o700)
        folder = os.open(state.path, os.O_RDONLY)  # locking the folder itself needs no write
        try:
            try:
                fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise RoadsceneError(
                    f"a daemon already runs on {state.path}; stop it, or give another --state"
                ) from None
            yield state
        finally:
            os.close(folder)

    @property
    def running(self) -> bool:
        return is_running(self.path)

    @property
    def claimed(self) -> bool:
        """Whether a daemon holds it, even without a control socket. To try the lock could refuse one that starts."""
        stat = self.path.stat()
        return (
            f" {os.major(stat.st_dev):02x}:{os.minor(stat.st_dev):02x}:{stat.st_ino} "
            in Path("/proc/locks").read_text()
        )

    def record(self) -> StateRecord | None:
        """None until a model has been installed. With both copies lost, the line that was last written to."""
        try:
            return read_mirrored(self._record_file, StateRecord, FORMAT)
        except DamagedError:
            lines = [factory.parent for factory in self.lines.glob("*/factory")]
            return StateRecord(line=max(lines, key=lambda line: line.stat().st_mtime).name) if lines else None

    def settings(self) -> StateRecord:
        record = self.record()
        if record is None:
            raise RoadsceneError(f"{self.path} holds no model; start `roadscene run` on it")
        return record

    def remember(self, line: str, settings: DaemonSettings) -> None:
        before, model = self.record(), settings.model
        source = (model if model == "starter" else str(Path(model).resolve())) if model else before and before.source
        record = StateRecord(
            line=line,
            source=source,
            backend=settings.backend,
            cameras=len(settings.sources),
            buffer=settings.buffer,
            update=settings.update,
        )
        write_mirrored(self._record_file, record)

    def versions(self) -> Versions:
        return Versions(self.lines / self.settings().line)

    def buffer(self, settings: BufferSettings | None = None) -> Buffer:
        def known_label() -> int:
            return max(Versions(line).ledger().attempted_through for line in self.lines.iterdir())

        return Buffer(self.buffer_file, settings or self.settings().buffer, known_label)
