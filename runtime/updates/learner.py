"""The daemon's side of learning: it keeps the schedule, starts updates and follows the ledger."""

import threading
import time
from concurrent.futures import Future
from typing import Literal, NamedTuple

import msgspec

from ...core.errors import RoadsceneError
from ...models import manifest as files
from ..buffer.buffer import Buffer
from ..messages import BufferStatus, Losses, Outcome, UpdateStatus
from ..state import State
from ..troubles import SURVIVABLE, Troubles
from ..versions.ledger import Ledger
from ..versions.line import ALREADY_CURRENT, Line
from ..versions.live_model import LiveModel
from .child import Interrupted, run_update
from .schedule import Schedule
from .status import stored_update_status
from .workbench import Workbench

POLL_S = 0.1
REFRESH_S = 1.0
SAVE_RUNNING_TIME_S = 60.0
NEW_FRAMES = 300  # that make an update worth trying with no labels
RETRY_S = 60.0  # after an update that could not even be recorded


class Summary(NamedTuple):
    """What `status` says of the disk. The frame loop must be able to send it without waiting."""

    buffer: BufferStatus
    losses: Losses
    update: UpdateStatus


class Learner:
    def __init__(self, state: State, buffer: Buffer, model: LiveModel, schedule: Schedule, troubles: Troubles) -> None:
        self.state, self.buffer, self.model, self.schedule, self.troubles = state, buffer, model, schedule, troubles
        self.parked = False
        self.summary = Summary(BufferStatus(), Losses(), UpdateStatus())
        self._activity: Literal["idle", "running", "paused"] = "idle"
        self._asked: Future[Outcome] | None = None
        self._asking = threading.Lock()
        self._saved_at = self._retry_at = time.monotonic()
        self._kept_up_at = float("-inf")

    @property
    def line(self) -> Line:
        return self.model.line

    @property
    def status(self) -> UpdateStatus:
        stored = self.summary.update
        state = stored.state if self._activity == "idle" else self._activity
        return msgspec.structs.replace(stored, state=state, parked=self.parked)

    @property
    def is_working(self) -> bool:
        return self._activity == "running"

    def cancel(self) -> None:
        Workbench(self.line).cancel()

    def update_now(self) -> Future[Outcome]:
        """Joins the update that is running, if there is one."""
        with self._asking:
            self._asked = self._asked or Future()
            return self._asked

    def rollback(self, version: str | None) -> Outcome:
        target = self.line.rollback_target(version)
        outcome = self.line.rollback(target, self.buffer.labels.newest())
        self.model.follow()
        self.refresh()
        if self.model.number != target:
            raise RoadsceneError(self.troubles.current.get("version", "another rollback came at the same time"))
        if outcome.reason != ALREADY_CURRENT:
            self.troubles.announce("rollback", msgspec.to_builtins(outcome))
        return outcome

    def refresh(self) -> None:
        """Reads the disk for `status`. Any thread may call it."""
        buffer, losses, update = self.summary
        with self.troubles.watching("labels"):
            buffer, losses = self.buffer.status(), self.buffer.losses()
            with self.troubles.watching("quota"):
                self.buffer.refuse_if_over_quota()
            with self.troubles.watching("pictures"):
                self.buffer.refuse_if_pictures_are_left()
            with self.troubles.watching("ledger"):
                update = stored_update_status(self.line, self.buffer)
        self.summary = Summary(buffer, losses, update)

    def run(self, stop: threading.Event) -> None:
        while not stop.is_set():
            if self._asked:
                self._update(stop, scheduled=False)
            elif self._keep_up() and self._is_due():
                self._update(stop, scheduled=True)
            stop.wait(POLL_S)
        self._save_running_time()

    def _keep_up(self) -> bool:
        """With the disk, once a second. Returns whether it was time to."""
        if time.monotonic() - self._kept_up_at < REFRESH_S:
            return False
        self._kept_up_at = time.monotonic()
        self.refresh()
        if "ledger" not in self.troubles.current:
            with self.troubles.watching("tip"):
                self.model.follow()  # another process may have changed the current version
        return True

    def _is_due(self) -> bool:
        if "ledger" in self.troubles.current or time.monotonic() < self._retry_at:
            return False
        with self.troubles.watching("ledger"):
            ledger, unsaved_s = self.line.ledger(), time.monotonic() - self._saved_at
            if ledger.attempt_time is None or unsaved_s >= SAVE_RUNNING_TIME_S or "state" in self.troubles.current:
                self._save_running_time()
            if Workbench(self.line).unfinished() and not self.line.is_updating:
                return self.parked or not self.schedule.settings.only_parked
            if ledger.attempt_time is not None:
                times = ledger.attempt_time, time.time(), ledger.running_s + unsaved_s
                new_labels = self.summary.update.new_labels
                return self.schedule.is_due(*times, new_labels, self.parked, self._has_work_without_labels(ledger))
        return False

    def _has_work_without_labels(self, ledger: Ledger) -> bool:
        """Batches that were put back, or enough new frames to align a camera on or to show the teacher."""
        settings, factory = self.schedule.settings, self.line.factory
        may_align = settings.align and factory.has(files.FAMILIARITY)
        may_teach = self.parked and settings.teacher_frames and factory.has(files.TEACHER)
        has_frames = bool(may_align or may_teach) and self.buffer.frames.count_seen(ledger.frames_through) >= NEW_FRAMES
        return has_frames or bool(ledger.batches_put_back)

    def _save_running_time(self) -> None:
        with self.troubles.watching("state"):
            now = time.monotonic()
            self.line.add_running_time(now - self._saved_at)
            self._saved_at = now

    def _update(self, stop: threading.Event, scheduled: bool) -> None:
        """Whoever asked for it gets an answer, whatever happens."""
        self._activity = "running"
        self.troubles.announce("update_started", {"reason": "scheduled" if scheduled else "asked for"})
        try:
            outcome = self._run_and_swap(stop, scheduled)
        except BaseException as error:
            self._retry_at = time.monotonic() + RETRY_S
            self.troubles.announce("update_skipped", {"reason": str(error), "version": self.model.version})
            self._finish().set_exception(error)
            if not isinstance(error, SURVIVABLE):
                raise
        else:
            for reason in dict.fromkeys(entry.reason for entry in outcome.set_aside):
                self.troubles.announce("labels_set_aside", {"reason": reason})
            self.troubles.announce(f"update_{outcome.outcome}", msgspec.to_builtins(outcome))
            self._finish().set_result(outcome)

    def _finish(self) -> Future[Outcome]:
        self._activity, self._saved_at = "idle", time.monotonic()
        with self._asking:
            asked, self._asked = self._asked or Future(), None
        return asked

    def _run_and_swap(self, stop: threading.Event, scheduled: bool) -> Outcome:
        has_been_parked, model = scheduled and self.schedule.settings.only_parked, self.model

        def may_run() -> bool:
            """An update that was asked for starts anywhere, but it too pauses when the vehicle drives off."""
            nonlocal has_been_parked
            if stop.is_set():
                raise Interrupted("the daemon stopped during the update")
            if self.model is not model:
                raise Interrupted("another model was loaded during the update")
            self._keep_up()
            has_been_parked = has_been_parked or self.parked
            has_driven_off = has_been_parked and not self.parked
            is_teaching = "teacher" in (self.summary.update.stage or "")
            should_pause = has_driven_off and (self.schedule.settings.only_parked or is_teaching)
            self._activity = "paused" if should_pause else "running"
            return not should_pause

        model.follow()
        how = {"scheduled": scheduled, "standing": self.parked}
        outcome = run_update(self.state, model.line, model.backend.name, model.number, may_run=may_run, **how)
        self.model.follow()
        self.refresh()
        return outcome
