"""Commands on a state folder: through its daemon, or on the folder itself while that is stopped."""

import os
import time
from contextlib import suppress

import msgspec

from ...core.locks import LockedError
from ..buffer.labels import Batch
from ..client import Control
from ..messages import BufferStatus, Labelled, LabelRequest, Outcome, Status, UpdateStatus, WithdrawRequest
from ..state import State
from ..troubles import Troubles
from ..updates.status import stored_update_status
from ..updates.workbench import Workbench
from ..versions.ledger import FACTORY


class History(msgspec.Struct):
    current: str
    versions: list[str]  # that a rollback can go to
    history: list[Outcome]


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

        parent = self.state.line().load_current(lambda model: model).number
        return run_update(self.state, self.state.settings().backend, parent)

    def rollback(self, version: str | None) -> Outcome:
        if self.state.running:
            return self.control.rollback(version)
        line = self.state.line()
        return line.rollback(line.rollback_target(version), self.state.buffer().labels.newest())

    def history(self) -> History:
        line = self.state.line()
        ledger = line.ledger()
        versions = [line.name(number) for number in (FACTORY, *sorted(ledger.versions))]
        return History(line.name(ledger.current), versions, ledger.history)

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
        )
        with troubles.watching("buffer"):
            status.buffer, status.losses = buffer.status(), buffer.losses()
            status.update = stored_update_status(line, buffer)
            with troubles.watching("quota"):
                buffer.refuse_if_over_quota()
        if not os.access(self.state.path, os.W_OK):
            troubles.report("control", "the state folder is read-only, so a daemon on it cannot be seen or reached")
        elif status.running:
            troubles.report("control", "the daemon has no control socket yet; it is starting")
        return status
