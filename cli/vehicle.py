"""`label`, `update`, `status`, `history`, `rollback` and `load`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..core.errors import RoadsceneError
from ..core.settings import from_options
from ..data.trials import Trial
from ..runtime.messages import (
    CameraStatus,
    LabelRequest,
    Losses,
    Outcome,
    UpdateStatus,
    WithdrawRequest,
)
from .options import MODEL_HELP, From, Json, Last, OneCamera, State, To, commands_on, open_state
from .output import local_time, print_json, print_table, printable

_HOW_TO_LABEL = "write it like `label weather=rainy --last 30s`, or `label --withdraw ID`"


def label(
    labels: Annotated[list[str] | None, Argument(metavar="ATTRIBUTE=CLASS...", help="`?` is cannot tell.")] = None,
    last: Last = None,
    from_: From = None,
    to: To = None,
    table: Annotated[Path | None, Option(metavar="FILE", help="A CSV of spans: from, to and the attributes.")] = None,
    camera: OneCamera = None,
    origin: Annotated[str, Option(metavar="NAME", help="Who says so. Any name but `cli` is a program.")] = "cli",
    withdraw: Annotated[
        list[int] | None, Option(metavar="ID", help="Take back this label. It can be repeated.")
    ] = None,
    withdraw_batch: Annotated[list[int] | None, Option(metavar="ID", help="Take back a whole batch.")] = None,
    withdraw_origin: Annotated[list[str] | None, Option(metavar="NAME", help="Take back all that it said.")] = None,
    put_back: Annotated[list[int] | None, Option(metavar="ID", help="Learn from a batch that was set aside.")] = None,
    state: State = None,
    json: Json = False,
) -> None:
    """Label the frames buffered in a span of time. To correct a label, label again."""
    withdrawing = withdraw or withdraw_batch or withdraw_origin
    if sum(map(bool, (labels, withdrawing, table, put_back))) != 1:
        raise RoadsceneError(_HOW_TO_LABEL)
    if put_back:
        done = {"batches": commands_on(state).put_back(put_back)}
        summary = f"put back {done['batches']} batches; the next update learns from them"
    elif table:
        from ..runtime.control.spans import read_spans

        requests = read_spans(table, origin, camera, open_state(state).line().factory.schema)
        found = [span for span in commands_on(state).label_spans(requests, f"{origin}:{table.name}") if span]
        if not found:
            raise RoadsceneError(f"no buffered frame lies in any span of {table}; check its dates and their time zone")
        done = {"batch": found[0].id, "spans": len(found), "frames": sum(span.frames for span in found)}
        summary = f"batch {found[0].id} is on {done['frames']} frames; {len(requests) - len(found)} spans held none"
    elif withdrawing:
        fields = {"ids": withdraw or [], "batches": withdraw_batch or [], "origins": withdraw_origin or []}
        done = commands_on(state).withdraw(from_options(WithdrawRequest, fields))
        summary = f"withdrawn from {done.frames} frames"
    elif labels and (last or from_ or to):
        request = _label_request(labels, last, (from_, to), camera, origin)
        done = commands_on(state).label(request)
        summary = f"label {done.id} is on {done.frames} frames"
        if done.outranked:
            summary += f"; on {done.outranked} of them a person's label holds in its place"
    else:
        raise RoadsceneError(_HOW_TO_LABEL)
    if json:
        print_json(done)
    else:
        print(summary)


def update(
    cancel: Annotated[bool, Option("--cancel", help="Stop the update that is running.")] = False,
    state: State = None,
    json: Json = False,
) -> None:
    """Run one update now, and wait for its outcome."""
    if not cancel:
        _print_outcome(commands_on(state).update(), json)
        return
    commands_on(state).cancel_update()
    if json:
        print_json({"cancelled": True})
    else:
        print("cancelled")


def status(state: State = None, json: Json = False) -> None:
    """The version in use, the cameras, the buffer and updates."""
    now = commands_on(state).status()
    if json:
        print_json(now)
        return
    buffer, last = now.buffer, now.update.last
    running = f"running on {now.backend} ({now.precision})" if now.backend else "running"
    print_table(
        ("daemon", running if now.running else "stopped"),
        ("model", f"{now.model}, release {now.release}" if now.release else now.model),
        *([("loading", now.loading)] if now.loading else ()),
        *(row for name, camera in now.cameras.items() for row in _camera_rows(name, camera)),
        ("buffer", f"{buffer.frames} frames, {buffer.labelled} labelled, {buffer.bytes / 1e6:.0f} MB"),
        *([("paused", "no new frame is kept until `roadscene buffer resume`")] if now.paused else ()),
        *_loss_rows(now.losses),
        *_update_rows(now.update),
        *([("last", f"{last.outcome}: {last.reason}")] if last else ()),
        *((f"trouble: {part}", text) for part, text in now.troubles.items()),
    )


def history(state: State = None, json: Json = False) -> None:
    """The versions, and every update's outcome with its scores."""
    past = commands_on(state).history()
    if json:
        print_json(past)
        return
    print("versions:", ", ".join(f"{name} (in use)" if name == past.current else name for name in past.versions))
    if past.earlier_models:
        print("earlier models:", ", ".join(past.earlier_models))
    for outcome in past.history:
        print(local_time(outcome.time), end=" ")
        _print_outcome(outcome, False)


def rollback(
    version: Annotated[
        str | None, Argument(help="From `history`; `factory`; or `previous`, for the last model.")
    ] = None,
    state: State = None,
    json: Json = False,
) -> None:
    """Go back to an earlier version. By default, undo the last update or load."""
    _print_outcome(commands_on(state).rollback(version), json)


def load(model: Annotated[str, Argument(help=MODEL_HELP)], state: State = None, json: Json = False) -> None:
    """Put another model in use. The old one labels until the new one has passed its checks."""
    done = commands_on(state).load(model)
    if json:
        print_json(done)
        return
    release = f", release {printable(done.release)}" if done.release else ""
    print(f"in use: {done.version}{release}")
    for note in done.notes:
        print(f"  {note}")
    if done.version != done.previous:
        print(f"  `roadscene rollback previous` returns to {done.previous}")


def _label_request(
    labels: list[str], last: str | None, dates: tuple[str | None, str | None], camera: str | None, origin: str
) -> LabelRequest:
    from ..models.schema import CANNOT_TELL
    from ..runtime.control.spans import span_fields

    classes: dict[str, str | None] = {}
    for text in labels:
        attribute, _, name = text.partition("=")
        if not name or attribute in classes:
            raise RoadsceneError(_HOW_TO_LABEL)
        classes[attribute] = None if name == CANNOT_TELL else name
    span = span_fields(last, *dates)
    return from_options(LabelRequest, {"labels": classes, "origin": origin, "camera": camera, **span})


def _loss_rows(losses: Losses) -> list[tuple[str, str]]:
    rows = []
    if losses.dropped_labelled:
        rows.append(("dropped", f"{losses.dropped_labelled} labelled frames, for want of room; see buffer.quota_mb"))
    if losses.damaged:
        rows.append(("lost", f"{losses.damaged} frames, {losses.damaged_labelled} of them labelled, to a damaged file"))
    return rows


def _update_rows(update: UpdateStatus) -> list[tuple[str, str]]:
    state = f"{update.state} for {update.seconds:.0f} s: {update.stage}" if update.seconds is not None else update.state
    counts = f"{update.new_labels} newly labelled frames, {update.waiting_labels} not learned yet"
    by_reason = {entry.reason: entry.batch for entry in reversed(update.set_aside)}
    set_aside = [
        ("set aside", f"{reason}; `label --put-back {batch}` undoes that") for reason, batch in by_reason.items()
    ]
    return [("update", f"{state}, {counts}"), *set_aside]


def _camera_rows(name: str, camera: CameraStatus) -> list[tuple[str, str]]:
    rows, shares = [(f"camera {name}", _camera_summary(camera))], camera.shares
    if shares.unfamiliar is not None:
        rows.append(("  pictures", f"{shares.unfamiliar:.0%} unfamiliar, {shares.unrecognised:.0%} no road scene"))
    for attribute, classes in shares.classes.items():
        seen = sorted((classes | {"unsure": shares.unsure[attribute]}).items(), key=lambda entry: -entry[1])
        if text := ", ".join(f"{share:.0%} {label}" for label, share in seen if share >= 0.005):
            rows.append((f"  {attribute}", text))
    return rows


def _camera_summary(camera: CameraStatus) -> str:
    if camera.detail:
        return f"{camera.state}: {camera.detail}"
    return f"{camera.state}, {camera.rate} fps, {camera.drops} dropped, median {camera.latency_ms.get('p50', '-')} ms"


def _print_outcome(outcome: Outcome, json: bool) -> None:
    if json:
        print_json(outcome)
        return
    print(f"{outcome.outcome}: {outcome.reason}. In use: {outcome.version}")
    if outcome.pruned:
        print(f"  pruned, at update.keep_versions: {', '.join(outcome.pruned)}")
    for trial in outcome.trials:
        print(f"  strength {trial.strength:g}, {'failed' if trial.objections else 'passed'}: {_scores(trial)}")


def _scores(trial: Trial) -> str:
    parts = []
    for title, changes in (("new", trial.new), ("earlier", trial.earlier), ("retention", trial.retention)):
        points = [f"{name} {100 * (change.after - change.before):+.1f}" for name, change in changes.items()]
        if points:
            parts.append(f"{title} {', '.join(points)}")
    if trial.probe_shift:
        parts.append(f"largest probe shift {max(trial.probe_shift.values()):.3f}")
    return "; ".join(parts)
