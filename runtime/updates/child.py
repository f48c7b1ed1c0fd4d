"""Runs one update in a disposable process, within its caps, and records what came of it."""

import contextlib
import fcntl
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable

import msgspec
import psutil

from ...core.errors import RoadsceneError
from ...core.processes import module_command
from ...train.adaptation.verdict import Verdict
from ..messages import Outcome
from ..state import State
from ..versions.line import Version

POLL_S = 0.1


class Assignment(msgspec.Struct):
    state: str
    backend: str
    parent: int  # the version to start from
    number: int  # of the version to make
    newest_label: int
    set_aside: list[tuple[int, int]]


class Interrupted(RoadsceneError):
    pass


def run_update(
    state: State, backend: str | None = None, *, scheduled: bool = False, may_run: Callable[[], bool] = lambda: True
) -> Outcome:
    """`may_run` is asked many times a second. False pauses the update, and `Interrupted` abandons it."""
    started, settings, versions = time.monotonic(), state.settings(), state.versions()
    lock = os.open(state.lines, os.O_RDONLY)
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            version = versions.name(versions.ledger().current)
            return Outcome(outcome="skipped", reason="another update is running", version=version, time=time.time())
        before = versions.ledger()
        set_aside = before.set_aside if scheduled else []
        newest_label = state.buffer().newest_label()
        task = Assignment(
            str(state.path), backend or settings.backend, before.current, before.highest + 1, newest_label, set_aside
        )
        verdict = _supervise(state, task, may_run)
        with versions.editing() as ledger:
            if verdict.outcome == "promoted" and ledger.current != task.parent:
                verdict = Verdict("rejected", "a rollback came while it trained", None, verdict.trials)
                ledger.highest = task.number
            elif verdict.outcome == "promoted":
                ledger.versions[task.number] = Version(task.parent, newest_label)
                ledger.current = ledger.highest = task.number
                ledger.set_aside = set_aside
                for number in sorted(ledger.versions)[: -settings.update.keep_versions]:
                    ledger.forget(number)
            ledger.attempted_through = max(ledger.attempted_through, newest_label * bool(verdict.trials))
            ledger.attempt_time, ledger.running_s = time.time(), 0.0
            facts = {"version": versions.name(ledger.current), "time": time.time()}
            facts["seconds"] = round(time.monotonic() - started, 1)
            return ledger.note(msgspec.convert(msgspec.to_builtins(verdict) | facts, Outcome))
    finally:
        os.close(lock)


def _supervise(state: State, task: Assignment, may_run: Callable[[], bool]) -> Verdict:
    command = [*module_command(f"{__package__}.worker"), msgspec.json.encode(task).decode()]
    quiet_threads = os.environ | {"OMP_WAIT_POLICY": "PASSIVE"}  # spinning would take the daemon's cycles
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        child = psutil.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=errors, env=quiet_threads, cwd=os.sep,
        )  # fmt: skip
        try:
            breach = _watch(child, state, may_run)
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
            child.wait()
        output.seek(0)
        errors.seek(0)
        if not breach and child.returncode == 0:
            return msgspec.json.decode(output.read().splitlines()[-1], type=Verdict)
        last_words = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
    cause = breach or (f"was killed by signal {-child.returncode}" if child.returncode < 0 else f"failed: {last_words}")
    return Verdict("skipped", f"the update {cause}")


def _watch(child: psutil.Popen, state: State, may_run: Callable[[], bool]) -> str | None:
    """Until it ends, or breaks a cap. Time spent paused does not count."""
    caps, buffer = state.settings().update, state.buffer()
    paused, used_s, checked = False, 0.0, time.monotonic()
    while child.poll() is None:
        time.sleep(POLL_S)
        now = time.monotonic()
        used_s, checked = used_s + (0 if paused else now - checked), now
        with contextlib.suppress(psutil.NoSuchProcess):
            if used_s > caps.time_limit_s:
                return f"ran past update.time_limit_s ({caps.time_limit_s:g})"
            memory = child.memory_info()
            if memory.rss - memory.shared > caps.memory_mb * 10**6:
                return f"needed more than update.memory_mb ({caps.memory_mb})"
            if paused == may_run():
                paused = not paused
                with buffer.db.writing():  # so that it cannot be stopped with the buffer locked
                    child.send_signal(signal.SIGSTOP if paused else signal.SIGCONT)
    return None
