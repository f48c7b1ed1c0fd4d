"""Putting a model in the state folder, so that the vehicle no longer depends on where it came from."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ...core.storage import PARTIAL, DamagedError, atomic, remove, rename
from ...export.on_demand import export_in_child, ready
from ...export.signing import SIGNATURE, refuse_untrusted, signature_of
from ...models.manifest import MANIFEST, ModelFolder
from ..troubles import Announce
from .line import FACTORY_FOLDER, Line, lines_in

WHOLE_LINES = 3  # older ones are retired
EARLIER_STARTERS = ("2f5b8cd6",)  # the lines of those that have been released
_LINE_DIGITS = 8
_INCOMING = "incoming"  # beside the lines: a bundle that has yet to take its place
_OUTGOING = "outgoing"  # in a line: the factory bundle, in the instant that another replaces it


def install(lines: Path, model: str, announce: Announce, trusted_keys: Sequence[str] = ()) -> Line:
    """The line of versions for this MODEL, which is started if there is none."""
    line = stage(lines, model, announce, trusted_keys)
    settle(line)
    return line


def stage(lines: Path, model: str, announce: Announce, trusted_keys: Sequence[str]) -> Line:
    """That line, as it would be. Until it is settled, its factory bundle may be a copy that lies apart."""
    source = ModelFolder.named(model)
    refuse_untrusted(source, trusted_keys)
    line = Line(lines / source.identity[:_LINE_DIGITS])
    if not _has_already(line, source, announce):
        line = Line(line.path, lines / _INCOMING)
        _copy(source, line.factory_path)
    refuse_untrusted(line.factory, trusted_keys)  # again, since others may write to the source while it is copied
    return line


def settle(line: Line) -> None:
    """After a power cut at any point, the line has its old bundle or its new one."""
    place, outgoing = line.path / FACTORY_FOLDER, line.path / _OUTGOING
    if line.factory_path == place:
        return
    line.path.mkdir(exist_ok=True)
    if place.exists():
        remove(outgoing)
        rename(place, outgoing)
    rename(line.factory_path, place)
    line.factory_path = line.factory.path = place
    remove(outgoing)


def drop_staged(lines: Path) -> None:
    for leftover in (lines / _INCOMING, *lines.glob(f"{PARTIAL}*")):
        remove(leftover)


def resume(line: Line, original: str, announce: Announce, trusted_keys: Sequence[str] = ()) -> Line:
    """The line that was last in use. A damaged factory bundle is copied again from the `original` MODEL."""
    _take_back_outgoing(line)
    try:
        refuse_untrusted(ModelFolder(line.factory_path).verified(), trusted_keys)
    except DamagedError as damage:
        with suppress(DamagedError):
            if ModelFolder.named(original).identity.startswith(line.id):
                return install(line.path.parent, original, announce, trusted_keys)
        raise DamagedError(f"{damage}; start with --model to put it back, and the updates will be kept") from damage
    return line


def is_earlier_starter(model: str, line: Line) -> bool:
    """`starter` names a newer model in a newer release. A vehicle goes on with its own, and all that it has learned."""
    return model == "starter" and line.id in EARLIER_STARTERS and line.factory_path.exists()


def tidy(line: Line, announce: Announce, way_back: Sequence[str] = ()) -> None:
    """Once the daemon runs on this line: clears what a power cut left half-written, and retires old lines.

    The lines in `way_back`, which a rollback can return to, are the last to go.
    """
    drop_staged(line.path.parent)
    others = [other for other in lines_in(line.path.parent) if other.id != line.id]
    for other in others:
        _take_back_outgoing(other)
    whole = sorted((other for other in others if other.factory_path.exists()), key=lambda one: one.id not in way_back)
    for other in whole[WHOLE_LINES - 1 :]:
        if pruned := other.retire():
            reason = f"only the {WHOLE_LINES} newest models keep all their versions"
            announce("versions_pruned", {"versions": pruned, "reason": reason})


def clear_half_written(line: Line) -> None:
    """At a start, when nothing else is writing."""
    state_folder = line.path.parents[1]
    for leftover in (*line.path.glob(f"{PARTIAL}*"), *state_folder.glob(f"{PARTIAL}*.json"), line.path / _OUTGOING):
        remove(leftover)


def _has_already(line: Line, source: ModelFolder, announce: Announce) -> bool:
    """A bundle of the same weights may bring a retention set, INT8 or a signature. The updates still fit it."""
    _take_back_outgoing(line)
    try:
        installed = ModelFolder(line.factory_path).verified()
    except DamagedError as error:
        if line.factory_path.exists():
            announce("factory_restored", {"reason": str(error)})
        return False
    is_same = (source.manifest, signature_of(source)) == (installed.manifest, signature_of(installed))
    return source.manifest.kind != "bundle" or is_same


def _take_back_outgoing(line: Line) -> None:
    if not line.factory_path.exists() and (line.path / _OUTGOING).exists():
        rename(line.path / _OUTGOING, line.factory_path)


def _copy(source: ModelFolder, target: Path) -> None:
    source = ready(source)
    remove(target)
    with atomic(target) as partial:
        if source.manifest.kind == "bundle":
            partial.mkdir()
            unlisted = [MANIFEST, SIGNATURE] if signature_of(source) else [MANIFEST]
            for file in (*map(source.file, source.manifest.files), *(source.path / name for name in unlisted)):
                shutil.copyfile(file, partial / file.name)
        else:
            export_in_child(source, partial)
