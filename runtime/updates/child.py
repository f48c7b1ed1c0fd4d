"""Runs one update in a disposable process, within its caps, and records what came of it."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable

import msgspec
import psutil

from ...core.errors import RoadsceneError
from ...core.locks import LockedError
from ...core.processes import module_command
from ...core.storage import remove
from ...train.adaptation.verdict import Verdict
from ..messages import Outcome, SetAside
from ..state import State
from ..versions.ledger import Ledger
from ..versions.line import Line
from .workbench import Assignment, Workbench

POLL_S = 0.1
CUT_OFF = (
    "the update was cut off by a stop, a load or a loss of power, and goes on from where it was at the next chance"
)

MayRun = Callable[[], bool]  # asked many times a second: False pauses the update, and `Interrupted` abandons it


class Interrupted(RoadsceneError):
    pass


def run_update(
    state: State,
    line: Line,
    backend: str,
    parent: int,
    *,
    scheduled: bool = False,
    standing: bool = False,
    may_run: MayRun = lambda: True,
) -> Outcome:
    """`parent` is the version in use. An update that was cut off goes on where it was.

    A scheduled update passes over the labels of versions that were rolled back, and teaches only while `standing`.
    """
    started = time.monotonic()
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(line.updating())
        except LockedError:
            reason = "another update is running"
            return Outcome(outcome="skipped", reason=reason, version=line.name(parent), time=time.time())
        remove(line.candidate_path)  # left by an update that was cut off
        stack.callback(remove, line.candidate_path)

        before, buffer, bench = line.ledger(), state.buffer(), Workbench(line)
        task = Assignment(
            state=str(state.path),
            line=line.id,
            backend=backend,
            parent=parent,
            newest_label=buffer.labels.newest(),
            set_aside=before.set_aside if scheduled else [],
            scheduled=scheduled,
            may_teach=standing or not scheduled,
        )
        earlier = bench.unfinished()
        if earlier and earlier.parent == parent and (scheduled or earlier.newest_label == task.newest_label):
            line.record_pause(Outcome(outcome="skipped", reason=CUT_OFF, version=line.name(parent), time=time.time()))
            task = (
                msgspec.structs.replace(earlier, state=task.state, line=line.id, backend=backend) if scheduled else task
            )
        else:
            bench.clear()
        bench.begin(task)
        try:
            verdict = _supervise(state, task, may_run)
        except (Interrupted, KeyboardInterrupt):
            line.record_pause(Outcome(outcome="skipped", reason=CUT_OFF, version=line.name(parent), time=time.time()))
            raise
        stack.callback(bench.clear)
        line.mark_frames_seen(buffer.frames.newest())
        return _record(state, line, task, before, verdict, seconds=round(time.monotonic() - started, 1))


def _record(state: State, line: Line, task: Assignment, before: Ledger, verdict: Verdict, seconds: float) -> Outcome:
    found = msgspec.structs.asdict(verdict)
    newest_label = found.pop("newest_label") or task.newest_label
    found["set_aside"] = [SetAside(*entry) for entry in verdict.set_aside]
    outcome = Outcome(**found, version=line.name(task.parent), time=time.time(), seconds=seconds)
    if verdict.outcome != "promoted":
        return line.record_attempt(outcome, newest_label)
    keep = state.settings().update.keep_versions
    return line.promote(outcome, task.parent, before, newest_label, keep, relearned=not task.scheduled)


def _supervise(state: State, task: Assignment, may_run: MayRun) -> Verdict:
    command = [*module_command(f"{__package__}.worker"), msgspec.json.encode(task).decode()]
    quiet_threads = os.environ | {"OMP_WAIT_POLICY": "PASSIVE"}  # spinning would take the daemon's cycles
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        child = psutil.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=errors, env=quiet_threads, cwd=os.sep
        )
        try:
            broken_cap = _watch(child, state, Workbench(state.line(task.line)), may_run)
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
            child.wait()
        output.seek(0)
        errors.seek(0)
        printed, complaints = output.read(), errors.read().decode(errors="replace")

    if broken_cap:
        return Verdict("skipped", f"the update {broken_cap}")
    if child.returncode < 0:
        return Verdict("skipped", f"the update was killed by signal {-child.returncode}")
    if child.returncode > 0:
        last_line = complaints.strip().rpartition("\n")[2]
        return Verdict("skipped", f"the update failed: {last_line}")
    return msgspec.json.decode(printed.splitlines()[-1], type=Verdict)


def _watch(child: psutil.Popen, state: State, bench: Workbench, may_run: MayRun) -> str | None:
    """Until it ends, is cancelled, or breaks a cap. Time spent paused does not count."""
    caps, buffer = state.settings().update, state.buffer()
    paused, used_s, checked_at = False, 0.0, time.monotonic()
    while child.poll() is None:
        time.sleep(POLL_S)
        now = time.monotonic()
        if not paused:
            used_s += now - checked_at
        checked_at = now
        if bench.is_cancelled:
            return "was cancelled"
        if used_s > caps.time_limit_s:
            return f"ran past update.time_limit_s ({caps.time_limit_s:g})"
        with contextlib.suppress(psutil.NoSuchProcess):
            memory = child.memory_info()
            if memory.rss - memory.shared > caps.memory_mb * 10**6:
                return f"needed more than update.memory_mb ({caps.memory_mb})"
            should_pause = not may_run()
            if should_pause != paused:
                with buffer.db.no_writer():  # so that it is not stopped with the buffer locked
                    child.send_signal(signal.SIGSTOP if should_pause else signal.SIGCONT)
                paused = should_pause
    return None
