"""Commands on a state folder: through its daemon, or on the folder itself while that is stopped."""

import logging
import os
import time
from contextlib import suppress

import msgspec

from ...core.locks import LockedError
from ..buffer.labels import Batch
from ..client import Control
from ..messages import (
    BufferStatus,
    Deleted,
    DeleteRequest,
    Labelled,
    LabelRequest,
    Loaded,
    Outcome,
    PauseRequest,
    ResumeRequest,
    Status,
    UpdateStatus,
    WithdrawRequest,
)
from ..state import State
from ..troubles import Troubles
from ..updates.status import stored_update_status
from ..updates.workbench import Workbench
from ..versions.install import tidy
from ..versions.ledger import FACTORY

log = logging.getLogger(__name__)


class History(msgspec.Struct):
    current: str
    versions: list[str]  # that a rollback can go to
    history: list[Outcome]
    earlier_models: list[str] = []  # the version of each that `load` replaced, newest first


class Commands:
    def __init__(self, state: State) -> None:
        self.state, self.control = state, Control(state.path)

    def label(self, request: LabelRequest) -> Labelled:
        if self.state.running:
            return self.control.send(request, Labelled)
        return self.state.buffer().label_span(request, self.state.line().factory.schema, time.monotonic_ns())

    def withdraw(self, request: WithdrawRequest) -> Labelled:
        return self.state.buffer().withdraw(request)

    def label_spans(self, requests: list[LabelRequest], source: str) -> list[Labelled | None]:
        schema = self.state.line().factory.schema
        return self.state.buffer().label_spans(requests, schema, time.monotonic_ns(), Batch(source))

    def put_back(self, batches: list[int]) -> int:
        return sum(self.state.line().put_back(batch) for batch in batches)

    def cancel_update(self) -> None:
        """One that was cut off, and waits to go on, is dropped."""
        line = self.state.line()
        Workbench(line).cancel()
        with suppress(LockedError), line.updating():
            Workbench(line).clear()

    def update(self) -> Outcome:
        if self.state.running:
            return self.control.update()

        from ..updates.child import run_update

        line = self.state.line()
        parent = line.load_current(lambda model: model).number
        return run_update(self.state, line, self.state.settings().backend, parent)

    def rollback(self, version: str | None) -> Outcome:
        if self.state.running:
            return self.control.rollback(version)

        from ..loading import switch

        if earlier := switch.earlier_line_for(self.state, version):
            with State.claim(self.state.path):
                keys = self.state.settings().trusted_keys
                return switch.go_back(self.state, earlier, version, lambda _: None, _log_event, keys)[1]
        line = self.state.line()
        return line.rollback(line.rollback_target(version), self.state.buffer().labels.newest())

    def load(self, model: str) -> Loaded:
        if self.state.running:
            return self.control.load(model)

        from ..loading import switch
        from ..loading.trial import try_out

        with State.claim(self.state.path):
            record = self.state.settings()
            _, loaded = switch.load(
                self.state,
                model,
                lambda line: try_out(line.factory, record.backend, record.cameras),
                _log_event,
                record.trusted_keys,
            )
            tidy(self.state.line(), _log_event, [line.id for line in self.state.way_back()])
        return loaded

    def set_paused(self, paused: bool) -> None:
        if self.state.running:
            self.control.send(PauseRequest() if paused else ResumeRequest(), dict)
            return
        with State.claim(self.state.path):  # a daemon that is starting would not hear of it
            self.state.set_paused(paused)

    def delete(self, request: DeleteRequest) -> Deleted:
        if self.state.running:
            return self.control.send(request, Deleted)

        from ..privacy.erasing import erase_span

        return erase_span(self.state, self.state.buffer(), request)

    def history(self) -> History:
        line = self.state.line()
        ledger = line.ledger()
        versions = [line.name(number) for number in (FACTORY, *sorted(ledger.versions))]
        earlier = [other.current_name() for other in self.state.way_back()]
        return History(line.name(ledger.current), versions, ledger.history, earlier)

    def status(self) -> Status:
        if self.state.running:
            return self.control.status()

        line, buffer, troubles = self.state.line(), self.state.buffer(), Troubles(lambda *_: None)
        ledger = line.ledger()
        status = Status(
            running=self.state.claimed,
            model=line.name(ledger.current),
            buffer=BufferStatus(),
            update=UpdateStatus(last=ledger.last),
            troubles=troubles.current,
            paused=self.state.is_paused,
        )
        with troubles.watching("model"):
            status.release = line.factory.manifest.release
        with troubles.watching("buffer"):
            status.buffer, status.losses = buffer.status(), buffer.losses()
            status.update = stored_update_status(line, buffer)
            with troubles.watching("quota"):
                buffer.refuse_if_over_quota()
            with troubles.watching("pictures"):
                buffer.refuse_if_pictures_are_left()
        if not os.access(self.state.path, os.W_OK):
            troubles.report("control", "the state folder is read-only, so a daemon on it cannot be seen or reached")
        elif status.running:
            troubles.report("control", "the daemon has no control socket yet; it is starting")
        return status


def _log_event(kind: str, detail: dict[str, object]) -> None:
    log.warning("%s: %s", kind.replace("_", " "), detail["reason"])
