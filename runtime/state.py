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
from ..core.storage import DamagedError, read_mirrored, remove, write_atomic, write_mirrored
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


_LineId = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]+\Z")]


class Earlier(msgspec.Struct, frozen=True):
    """A model that `load` replaced."""

    line: _LineId
    source: str | None
    arrived_at: int


class StateRecord(msgspec.Struct, frozen=True, kw_only=True):
    """The line of versions in use, and what commands need of the last run's settings while it is stopped."""

    format: int = FORMAT
    line: _LineId
    source: str | None = None  # the MODEL that it came from
    arrived_at: int = 0  # the version that it was at when it was loaded
    earlier: tuple[Earlier, ...] = ()  # newest first
    run_model: str | None = None  # the MODEL that `run` was given, once `load` has replaced it
    run_model_mark: str | None = None
    trusted_keys: tuple[str, ...] = ()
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
        self.logbook = self.path / "logbook"
        self._pause_file = self.path / "paused"
        self._record_file = self.path / "state.json"
        self._lock_file = self.path / "daemon.lock"
        self._lock: ExitStack | None = None

    @classmethod
    def existing(cls, path: str | Path | None) -> "State":
        state = cls(path)
        if state.record() is None:
            if state.claimed:
                raise RoadsceneError(
                    f"the daemon on {state.path} is still preparing its first model; try again shortly"
                )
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

    def remember(
        self, line: Line, settings: DaemonSettings, cameras: Sequence[str] = ("front",), is_resumed: bool = False
    ) -> None:
        """At a start. `is_resumed` says that the line is the one last in use, and not the one that MODEL names."""
        record = self.record()
        if record is None or record.line != line.id:
            record = StateRecord(line=line.id)
        if settings.model and not is_resumed:
            source = as_remembered(settings.model)
            record = msgspec.structs.replace(record, source=source, run_model=None, run_model_mark=None)
        of_this_run = {
            "trusted_keys": tuple(str(Path(key).resolve()) for key in settings.trusted_keys),
            "backend": settings.backend,
            "cameras": len(cameras),
            "camera_names": tuple(cameras),
            "buffer": settings.buffer,
            "update": settings.update,
        }
        self.write_record(msgspec.structs.replace(record, **of_this_run))

    def write_record(self, record: StateRecord) -> None:
        write_mirrored(self._record_file, msgspec.structs.replace(record, format=FORMAT))

    @property
    def is_paused(self) -> bool:
        """Whether the buffer has been told to keep no new frame. That outlasts a restart."""
        return self._pause_file.exists()

    def set_paused(self, paused: bool) -> None:
        if paused:
            write_atomic(self._pause_file, b"")
        else:
            remove(self._pause_file)

    def line(self, name: str | None = None) -> Line:
        """By default, the one in use."""
        return Line(self.lines / (name or self.settings().line))

    def way_back(self) -> list[Line]:
        """The models that a rollback can return to, newest first."""
        lines = [self.line(earlier.line) for earlier in self.settings().earlier]
        return [line for line in lines if line.factory_path.exists()]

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


def as_remembered(model: str) -> str:
    return model if model in STARTERS else str(Path(model).resolve())
