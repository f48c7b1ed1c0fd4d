"""Putting a model in the state folder, so that the vehicle no longer depends on where it came from."""

import shutil
from contextlib import suppress
from pathlib import Path

from ...core.storage import PARTIAL, DamagedError, atomic, remove
from ...export.on_demand import export_in_child, ready
from ...models.manifest import MANIFEST, ModelFolder
from ..troubles import Announce
from .line import Line, lines_in

WHOLE_LINES = 3  # older ones are retired
EARLIER_STARTERS = ("2f5b8cd6",)  # the lines of those that have been released
_LINE_DIGITS = 8


def install(lines: Path, model: str, announce: Announce) -> Line:
    """The line of versions for this MODEL, which is started if there is none."""
    source = ModelFolder.named(model)
    line = Line(lines / source.identity[:_LINE_DIGITS])
    try:
        installed = ModelFolder(line.factory_path).verified()
        # A bundle of the same weights may bring a retention set or INT8. The updates still fit it.
        if source.manifest.kind != "bundle" or source.manifest == installed.manifest:
            return line
    except DamagedError as error:
        if line.factory_path.exists():
            announce("factory_restored", {"reason": str(error)})
    _copy_factory(source, line)
    return line


def resume(line: Line, original: str, announce: Announce) -> Line:
    """The line that was last in use. A damaged factory bundle is copied again from the `original` MODEL."""
    try:
        ModelFolder(line.factory_path).verified()
    except DamagedError as damage:
        with suppress(DamagedError):
            if ModelFolder.named(original).identity.startswith(line.id):
                return install(line.path.parent, original, announce)
        raise DamagedError(f"{damage}; start with --model to put it back, and the updates will be kept") from damage
    return line


def is_earlier_starter(model: str, line: Line) -> bool:
    """`starter` names a newer model in a newer release. A vehicle goes on with its own, and all that it has learned."""
    return model == "starter" and line.id in EARLIER_STARTERS and line.factory_path.exists()


def tidy(line: Line, announce: Announce) -> None:
    """Once the daemon runs on this line: clears what a power cut left half-written, and retires old lines."""
    state_folder = line.path.parents[1]
    for leftover in (*line.path.glob(f"{PARTIAL}*"), *state_folder.glob(f"{PARTIAL}*.json")):
        remove(leftover)
    others = [other for other in lines_in(line.path.parent) if other.id != line.id and other.factory_path.exists()]
    for other in others[WHOLE_LINES - 1 :]:
        if pruned := other.retire():
            reason = f"only the {WHOLE_LINES} newest models keep all their versions"
            announce("versions_pruned", {"versions": pruned, "reason": reason})


def _copy_factory(source: ModelFolder, line: Line) -> None:
    source = ready(source)
    with atomic(line.factory_path) as partial:
        if source.manifest.kind == "bundle":
            partial.mkdir()
            for file in (*map(source.file, source.manifest.files), source.path / MANIFEST):
                shutil.copyfile(file, partial / file.name)
        else:
            export_in_child(source, partial)
        remove(line.factory_path)
