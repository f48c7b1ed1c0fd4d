"""A state folder's move from one model to another. Writing its record is the one step that commits that."""

import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

import msgspec
from safetensors.numpy import save

from ...core.errors import RoadsceneError
from ...core.storage import DamagedError, atomic, fingerprint, remove
from ...models import manifest as files
from ...models.familiarity import alignment_of
from ...models.manifest import Manifest, ModelFolder
from ..messages import Loaded, Outcome
from ..settings import DaemonSettings
from ..state import Earlier, State, StateRecord, as_remembered
from ..troubles import Announce
from ..versions import install
from ..versions.ledger import FACTORY
from ..versions.line import Line

PREVIOUS = "previous"  # in place of a version: the model before this one

T = TypeVar("T")


def line_to_start_on(state: State, settings: DaemonSettings, announce: Announce) -> tuple[Line, bool]:
    """And whether that is the one last in use, whatever MODEL says.

    A service starts with the same MODEL every time, and that must not undo a `load`.
    """
    record, model = state.record(), settings.model
    is_as_before = record and (
        not model
        or install.is_earlier_starter(model, state.line())
        or (record.run_model_mark is not None and record.run_model_mark == _mark(model))
    )
    if record and is_as_before:
        return install.resume(state.line(), record.source or "starter", announce, settings.trusted_keys), True
    return install.install(state.lines, model or "starter", announce, settings.trusted_keys), False


def load(
    state: State, model: str, make_ready: Callable[[Line], T], announce: Announce, trusted_keys: Sequence[str]
) -> tuple[T, Loaded]:
    """`make_ready` builds and checks the engines. If it raises, the vehicle is as it was."""
    record, before = state.settings(), state.line()
    try:
        line = install.stage(state.lines, model, announce, trusted_keys)
        is_new = not line.path.exists()
        try:
            notes = _notes_on(line, before, state)
            if is_new:
                notes += _carry_alignment(before, line)
            ready = make_ready(line)
        except BaseException:
            if is_new:
                remove(line.path)
            raise
        install.settle(line)
    finally:
        install.drop_staged(state.lines)

    changes: dict[str, object] = {"source": as_remembered(model)}
    if line.id != before.id:
        earlier = [Earlier(record.line, record.source, record.arrived_at), *record.earlier]
        way_back = tuple(one for one in earlier if one.line != line.id)[: install.WHOLE_LINES - 1]
        changes |= {"line": line.id, "arrived_at": line.ledger().current, "earlier": way_back}
    state.write_record(msgspec.structs.replace(_with_run_model(record), **changes))
    return ready, Loaded(line.current_name(), line.factory.manifest.release, before.current_name(), notes)


def earlier_line_for(state: State, version: str | None) -> Line | None:
    """None where the rollback stays with the model in use. With no version, it undoes whatever came last."""
    lines = state.way_back()
    if version == PREVIOUS and not lines:
        raise RoadsceneError("no model was in use before this one; `roadscene history` lists the versions")
    is_as_it_came = state.line().ledger().current <= state.settings().arrived_at
    if lines and (version == PREVIOUS or (version is None and is_as_it_came)):
        return lines[0]
    return next((line for line in lines if version and version.startswith(f"{line.id}-")), None)


def go_back(
    state: State,
    line: Line,
    version: str | None,
    make_ready: Callable[[Line], T],
    announce: Announce,
    trusted_keys: Sequence[str],
) -> tuple[T, Outcome]:
    """To one of `State.way_back`, with its updates."""
    record, undone = state.settings(), state.line().current_name()
    position = [one.line for one in record.earlier].index(line.id)
    earlier = record.earlier[position]
    line = install.resume(line, earlier.source or "starter", announce, trusted_keys)
    if version not in (None, PREVIOUS):
        line.rollback(line.rollback_target(version), state.buffer().labels.newest())
    ready = make_ready(line)
    changes = {"line": line.id, "source": earlier.source, "arrived_at": earlier.arrived_at}
    state.write_record(
        msgspec.structs.replace(_with_run_model(record), **changes, earlier=record.earlier[position + 1 :])
    )
    reason = f"rolled back from {undone}, to the model before"
    outcome = Outcome(outcome="rollback", reason=reason, version=line.current_name(), time=time.time())
    with suppress(OSError):  # it has happened, whether or not history can say so
        line.note(outcome)
    return ready, outcome


def _mark(model: str) -> str:
    """It tells one MODEL from another, even at the same path. A starter stays itself from release to release."""
    folder = ModelFolder.named(model)
    return folder.starter_name or fingerprint(folder.manifest)


def _with_run_model(record: StateRecord) -> StateRecord:
    run_model, mark = record.run_model or record.source or "starter", record.run_model_mark
    with suppress(DamagedError, OSError):
        mark = _mark(run_model)
    return msgspec.structs.replace(record, run_model=run_model, run_model_mark=mark)


def _have_same_trunk(line: Line, other: Line) -> bool:
    return len({one.factory.manifest.files[files.TRUNK_WEIGHTS] for one in (line, other)}) == 1


def _notes_on(line: Line, before: Line, state: State) -> list[str]:
    notes = []
    if gone := [name for name in before.factory.schema.attributes if name not in line.factory.schema.attributes]:
        notes.append(f"it does not know {', '.join(gone)}, so those topics end")
    if not _have_same_trunk(line, before) and (count := state.buffer().frames.count_without_picture()):
        notes.append(f"it has another trunk, so it cannot learn from the {count} frames that are kept as features only")
    return notes


def _carry_alignment(before: Line, line: Line) -> list[str]:
    """A camera's alignment belongs to the camera, and fits any model on the same trunk. It becomes version 1."""
    alignment, factory = before.load_current(alignment_of).value, line.factory
    if not alignment or not _have_same_trunk(line, before) or not factory.has(files.FAMILIARITY):
        return []
    names = [files.TIP_WEIGHTS, files.TIP_GRAPH, files.REFERENCE, files.FAMILIARITY]
    with atomic(line.candidate_path) as partial:
        partial.mkdir()
        for name in names:
            shutil.copyfile(factory.file(name), partial / name)
        (partial / files.ALIGNMENT).write_bytes(save(alignment))
        manifest = Manifest(kind="tip", architecture=factory.architecture, schema=factory.schema)
        ModelFolder.seal(partial, manifest, [*names, files.ALIGNMENT])
    reason = f"the alignment of camera {', '.join(alignment)} is carried over from {before.current_name()}"
    outcome = Outcome(outcome="promoted", reason=reason, version="", time=time.time(), aligned=list(alignment))
    line.promote(outcome, FACTORY, line.ledger(), newest_label=0, keep=1, relearned=False)
    return [reason]
