"""A daemon's state folder."""

import errno
import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec

from ..core.errors import RoadsceneError
from ..core.locks import LockedError, is_locked, locked
from ..core.storage import DamagedError, read_mirrored, write_mirrored
from ..models.manifest import STARTERS
from .buffer.buffer import Buffer
from .client.commands import CONTROL_SOCKET, default_state, is_running
from .settings import BufferSettings, DaemonSettings, UpdateSettings
from .versions.line import Line, lines_in

if TYPE_CHECKING:
    from ..engines.backend import Backend, LoadedTip

log = logging.getLogger(__name__)

FORMAT = 2
_FILE_SYSTEMS_OWN = "lost+found"  # in the top folder of a partition


class StateRecord(msgspec.Struct, frozen=True, kw_only=True):
    """The line of versions in use, and what commands need of the last run's settings while it is stopped."""

    format: int = FORMAT
    line: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]+\Z")]
    source: str | None = None  # the MODEL that it came from
    backend: str = "auto"
    cameras: int = 1
    camera_names: tuple[str, ...] = ()
    buffer: BufferSettings = BufferSettings()
    update: UpdateSettings = UpdateSettings()


class State:
    def __init__(self, path: str | Path | None) -> None:
        self.path = Path(path or default_state()).expanduser().absolute()
        self.lines = self.path / "lines"
        self.buffer_file = self.path / "buffer.sqlite"
        self.control_socket = self.path / CONTROL_SOCKET
        self._record_file = self.path / "state.json"
        self._lock_file = self.path / "daemon.lock"
        self._lock: ExitStack | None = None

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
        if not state.lines.is_dir() and any(file.name != _FILE_SYSTEMS_OWN for file in state.path.glob("*")):
            raise RoadsceneError(f"{state.path} holds other files; give --state a new or empty folder")
        state.lines.mkdir(parents=True, exist_ok=True)
        if state.path.stat().st_mode & 0o077:
            state.path.chmod(0o700)
        try:
            state.hold()
        except OSError as error:
            if error.errno != errno.EROFS:  # the daemon can label without writing, and calls `hold` again later
                raise
        try:
            yield state
        finally:
            if state._lock:
                state._lock.close()

    def hold(self) -> None:
        if self._lock is None:
            lock = ExitStack()
            try:
                lock.enter_context(locked(self._lock_file, wait_s=0))
            except LockedError:
                raise RoadsceneError(
                    f"a daemon already runs on {self.path}; stop it, or give another --state"
                ) from None
            self._lock = lock

    @property
    def running(self) -> bool:
        return is_running(self.path)

    @property
    def claimed(self) -> bool:
        """Whether a daemon holds it, even one that has no control socket yet."""
        return is_locked(self._lock_file)

    def record(self) -> StateRecord | None:
        """None until a model has been installed. With both copies lost, the line that was last written to."""
        try:
            return read_mirrored(self._record_file, StateRecord, FORMAT)
        except DamagedError:
            lines = [line for line in lines_in(self.lines) if line.factory_path.exists()]
            return StateRecord(line=lines[0].id) if lines else None

    def settings(self) -> StateRecord:
        record = self.record()
        if record is None:
            raise RoadsceneError(f"{self.path} holds no model; start `roadscene run` on it")
        return record

    def remember(self, line: Line, settings: DaemonSettings, cameras: Sequence[str] = ("front",)) -> None:
        if settings.model is None:
            before = self.record()
            source = before.source if before else None
        else:
            source = settings.model if settings.model in STARTERS else str(Path(settings.model).resolve())
        record = StateRecord(
            line=line.id,
            source=source,
            backend=settings.backend,
            cameras=len(cameras),
            camera_names=tuple(cameras),
            buffer=settings.buffer,
            update=settings.update,
        )
        write_mirrored(self._record_file, record)

    def line(self) -> Line:
        return Line(self.lines / self.settings().line)

    def buffer(self, settings: BufferSettings | None = None) -> Buffer:
        return Buffer(self.buffer_file, settings or self.settings().buffer, self._newest_label_in_ledgers)

    def open_model(self, backend: str | None = None, batch: int = 1) -> "tuple[Backend, LoadedTip]":
        """The version that a daemon would use now, for a command to run."""
        from ..engines.choice import open_backend

        line = self.line()
        opened, factory_tip = open_backend(backend or self.settings().backend, line.factory, cameras=batch)
        loaded = line.load_current(lambda model: factory_tip if model is line.factory else opened.load_tip(model))
        if loaded.passed_over:
            log.warning("%s. Using %s.", loaded.passed_over, line.name(loaded.number))
        return opened, loaded.value

    def _newest_label_in_ledgers(self) -> int:
        newest = 0
        for line in lines_in(self.lines):
            with suppress(OSError):  # a ledger that cannot be read must not stop the labelling
                newest = max(newest, line.ledger().newest_label)
        return newest
