"""`label`, `update`, `status`, `history` and `rollback`."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from ..core.errors import RoadsceneError
from ..data.trials import Trial
from ..runtime.messages import CameraStatus, LabelRequest, Outcome
from .options import Json, State, open_state
from .output import print_json, print_table

if TYPE_CHECKING:
    from ..runtime.control.commands import Commands


def label(
    labels: Annotated[list[str] | None, Argument(metavar="ATTRIBUTE=CLASS...")] = None,
    last: Annotated[str | None, Option(metavar="TIME", help="How far back, such as 30s or 5m.")] = None,
    camera: Annotated[str | None, Option(metavar="NAME", help="All cameras by default.")] = None,
    origin: Annotated[str, Option(metavar="NAME", help="Who says so.")] = "cli",
    withdraw: Annotated[int | None, Option(metavar="ID", min=0, max=2**62, help="Take back this label.")] = None,
    state: State = None,
    json: Json = False,
) -> None:
    """Label the frames buffered in a span of time. To correct a label, label again."""
    from ..runtime.settings import seconds_in

    if withdraw is not None and not labels:
        done = _commands(state).withdraw(withdraw)
    else:
        pairs = {name: label for name, _, label in (text.partition("=") for text in labels or ())}
        if not last or not pairs or len(pairs) != len(labels or ()) or not all(pairs.values()) or withdraw is not None:
            raise RoadsceneError("write it like `label weather=rainy --last 30s`, or `label --withdraw ID`")
        done = _commands(state).label(LabelRequest(pairs, origin, camera, seconds_in(last)))
    if json:
        print_json(done)
    else:
        print(f"label {done.id} is {'on' if labels else 'withdrawn from'} {done.frames} frames")


def update(state: State = None, json: Json = False) -> None:
    """Run one update now, and wait for its outcome."""
    _print_outcome(_commands(state).update(), json)


def status(state: State = None, json: Json = False) -> None:
    """The version in use, the cameras, the buffer and updates."""
    now = _commands(state).status()
    if json:
        print_json(now)
        return
    buffer, last = now.buffer, now.update.last
    running = f"running on {now.backend} ({now.precision})" if now.backend else "running"
    print_table(
        ("daemon", running if now.running else "stopped"),
        ("model", now.model),
        *((f"camera {name}", _camera_summary(camera)) for name, camera in now.cameras.items()),
        ("buffer", f"{buffer.frames} frames, {buffer.labelled} labelled, {buffer.bytes / 1e6:.0f} MB"),
        ("update", f"{now.update.state}, {now.update.new_labels} newly labelled frames"),
        *([("last", f"{last.outcome}: {last.reason}")] if last else ()),
        *((f"trouble: {part}", text) for part, text in now.troubles.items()),
    )


def history(state: State = None, json: Json = False) -> None:
    """The versions, and every update's outcome with its scores."""
    past = _commands(state).history()
    if json:
        print_json(past)
        return
    print("versions:", ", ".join(f"{name} (in use)" if name == past.current else name for name in past.versions))
    for outcome in past.history:
        print(time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(outcome.time)), end=" ")
        _print_outcome(outcome, False)


def rollback(
    version: Annotated[str | None, Argument(help="From `history`, or `factory`. By default the one before.")] = None,
    state: State = None,
    json: Json = False,
) -> None:
    """Go back to an earlier version."""
    _print_outcome(_commands(state).rollback(version), json)


def _commands(state: Path | None) -> "Commands":
    from ..runtime.control.commands import Commands

    return Commands(open_state(state))


def _camera_summary(camera: CameraStatus) -> str:
    if camera.detail:
        return f"{camera.state}: {camera.detail}"
    return f"{camera.state}, {camera.rate} fps, {camera.drops} dropped, median {camera.latency_ms.get('p50', '-')} ms"


def _print_outcome(outcome: Outcome, json: bool) -> None:
    if json:
        print_json(outcome)
        return
    print(f"{outcome.outcome}: {outcome.reason}. In use: {outcome.version}")
    for trial in outcome.trials:
        print(f"  strength {trial.strength:g}, {'failed' if trial.objections else 'passed'}: {_scores(trial)}")


def _scores(trial: Trial) -> str:
    parts = [
        f"{title} " + ", ".join(f"{name} {100 * (c.after - c.before):+.1f}" for name, c in changes.items())
        for title, changes in (("new", trial.new), ("earlier", trial.earlier), ("retention", trial.retention))
        if changes
    ]
    if trial.probe_shift:
        parts.append(f"largest probe shift {max(trial.probe_shift.values()):.3f}")
    return "; ".join(parts)
