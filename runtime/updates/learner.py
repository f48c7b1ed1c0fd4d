"""The daemon's side of learning: it keeps the schedule, starts updates and follows the ledger."""

import threading
import time
from concurrent.futures import Future
from contextlib import AbstractContextManager

import msgspec

from ...core.threads import background
from ..buffer.buffer import Buffer
from ..messages import BufferStatus, Outcome, UpdateStatus
from ..state import State
from ..troubles import SURVIVABLE, Troubles
from ..versions.live_model import LiveModel
from .child import Interrupted, run_update
from .schedule import Schedule

POLL_S = 0.1
REFRESH_S = 1.0
SAVE_RUNNING_TIME_S = 60.0
RETRY_S = 60.0  # after an update that could not even be recorded


class Learner:
    def __init__(self, state: State, buffer: Buffer, model: LiveModel, schedule: Schedule, troubles: Troubles) -> None:
        self.state, self.buffer, self.model, self.schedule, self.troubles = state, buffer, model, schedule, troubles
        self.versions = model.versions
        self.parked = False
        self.buffer_status = BufferStatus()
        self._status = UpdateStatus()
        self._asked: Future[Outcome] | None = None
        self._asking = threading.Lock()
        self._saved_at = self._retry_at = self._kept_up_at = time.monotonic()
        self.refresh()

    @property
    def status(self) -> UpdateStatus:
        return msgspec.structs.replace(self._status, parked=self.parked)

    def update_now(self) -> Future[Outcome]:
        """Joins the update that is running, if there is one."""
        with self._asking:
            self._asked = self._asked or Future()
            return self._asked

    def rollback(self, version: str | None) -> Outcome:
        return self._take_effect(self.versions.rollback(version, self.buffer.newest_label()))

    def refresh(self) -> None:
        """Reads the disk for `status`, which the frame loop must be able to send without waiting."""
        self._ledger = self.versions.ledger()
        self._status.last = self._ledger.last
        with self.troubles.watching("labels"):
            self.buffer_status = self.buffer.status()
            self._status.new_labels = self.buffer.labelled_since(self._ledger.attempted_through)

    def running(self) -> AbstractContextManager[None]:
        return background({"learner": self._loop})

    def _loop(self, stop: threading.Event) -> None:
        while not stop.wait(POLL_S):
            if self._asked:
                self._update(stop, scheduled=False)
            elif self._keep_up() and self._is_due():
                self._update(stop, scheduled=True)
        self._save_running_time()

    def _keep_up(self) -> bool:
        """Whether it was time to."""
        if time.monotonic() - self._kept_up_at < REFRESH_S:
            return False
        self._kept_up_at = time.monotonic()
        self.refresh()
        if self.versions.name(self._ledger.current) != self.model.version:  # another process changed it
            with self.troubles.watching("versions"):
                self.model.follow()
        return True

    def _is_due(self) -> bool:
        now = time.monotonic()
        unsaved = self._ledger.attempt_time is None or "state" in self.troubles.current
        if unsaved or now - self._saved_at >= SAVE_RUNNING_TIME_S:
            self._save_running_time()
        began, running_s = self._ledger.attempt_time, self._ledger.running_s + now - self._saved_at
        if began is None or now < self._retry_at:
            return False
        return self.schedule.is_due(began, time.time(), running_s, self._status.new_labels, self.parked)

    def _save_running_time(self) -> None:
        with self.troubles.watching("state"), self.versions.editing() as self._ledger:
            now = time.monotonic()
            self._ledger.attempt_time = self._ledger.attempt_time or time.time()
            self._ledger.running_s, self._saved_at = self._ledger.running_s + now - self._saved_at, now

    def _update(self, stop: threading.Event, scheduled: bool) -> None:
        was_parked = False

        def may_run() -> bool:
            """An update that was asked for starts anywhere, but it too pauses when the vehicle drives off."""
            nonlocal was_parked
            if stop.is_set():
                raise Interrupted("the daemon stopped during the update")
            self._keep_up()
            was_parked |= self.parked or scheduled
            allowed = self.parked or not (self.schedule.settings.only_parked and was_parked)
            self._status.state = "running" if allowed else "paused"
            return allowed

        self._status.state = "running"
        self.troubles.announce("update_started", {"reason": "scheduled" if scheduled else "asked for"})
        result: Outcome | BaseException
        try:
            outcome = run_update(self.state, self.model.backend.name, scheduled=scheduled, may_run=may_run)
            result = self._take_effect(outcome)
        except SURVIVABLE as error:
            result, self._retry_at = error, time.monotonic() + RETRY_S
            self.troubles.announce("update_skipped", {"reason": str(error), "version": self.model.version})
        self._status.state, self._saved_at = "idle", time.monotonic()
        with self._asking:
            asked, self._asked = self._asked or Future(), None
        if isinstance(result, BaseException):
            asked.set_exception(result)
        else:
            asked.set_result(result)

    def _take_effect(self, outcome: Outcome) -> Outcome:
        self.model.follow()
        self.refresh()
        if outcome.outcome == "promoted" and outcome.version != self.model.version:
            reason = self._ledger.history[-1].reason
            outcome = msgspec.structs.replace(outcome, outcome="rejected", reason=reason, version=self.model.version)
        kind = "rollback" if outcome.outcome == "rollback" else f"update_{outcome.outcome}"
        self.troubles.announce(kind, msgspec.to_builtins(outcome))
        return outcome
