"""Commands on a state folder: through its daemon, or on the folder itself while that is stopped."""

import time

import msgspec

from ..client import Control
from ..messages import BufferStatus, Labelled, LabelRequest, Outcome, Status, UpdateStatus
from ..state import State
from ..troubles import Troubles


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
        return self.state.buffer().label_span(request, self.state.versions().factory.schema, time.monotonic_ns())

    def withdraw(self, label: int) -> Labelled:
        return self.control.withdraw(label) if self.state.running else self.state.buffer().withdraw(label)

    def update(self) -> Outcome:
        if self.state.running:
            return self.control.update()

        from ..updates.child import run_update

        return run_update(self.state)

    def rollback(self, version: str | None) -> Outcome:
        if self.state.running:
            return self.control.rollback(version)
        return self.state.versions().rollback(version, self.state.buffer().newest_label())

    def history(self) -> History:
        versions = self.state.versions()
        ledger = versions.ledger()
        return History(versions.name(ledger.current), [versions.name(n) for n in (0, *ledger.versions)], ledger.history)

    def status(self) -> Status:
        if self.state.running:
            return self.control.status()

        versions, buffer, troubles = self.state.versions(), self.state.buffer(), Troubles(lambda *_: None)
        ledger = versions.ledger()
        status = Status(
            running=self.state.claimed,
            model=versions.name(ledger.current),
            buffer=BufferStatus(),
            update=UpdateStatus(last=ledger.last),
            troubles=troubles.current,
        )
        with troubles.watching("buffer"):
            status.buffer, status.update.new_labels = buffer.status(), buffer.labelled_since(ledger.attempted_through)
        if status.running:
            status.troubles["control"] = "the daemon has no control socket: it is starting, or the folder is read-only"
        return status
