"""Putting a model in the state folder, so that the vehicle no longer depends on where it came from."""

import shutil
from contextlib import suppress
from pathlib import Path

from ...core.storage import PARTIAL, DamagedError, atomic, remove
from ...export.on_demand import export_in_child, ready
from ...models.manifest import MANIFEST, ModelFolder
from ..state import State, StateRecord
from ..troubles import Announce
from .line import FACTORY, Versions

KEPT_LINES = 3
_LINE_DIGITS = 8


def install(state: State, model: str | None, announce: Announce) -> Versions:
    """The line of versions for this MODEL. With none, the line that was last in use, or else the starter's."""
    record = state.record()
    source = None if record and not model else ModelFolder.named(model or "starter")
    path = state.lines / (source.identity[:_LINE_DIGITS] if source else state.settings().line)
    for leftover in (*state.path.glob(f"{PARTIAL}*"), *path.glob(f"{PARTIAL}*")):
        with suppress(OSError):  # on a read-only disk it can wait
            remove(leftover)
    try:
        installed = ModelFolder(path / FACTORY).verified()
        # A bundle of the same weights may bring a retention set or INT8. The updates still fit it.
        if not source or source.manifest.kind != "bundle" or source.manifest == installed.manifest:
            return Versions(path)
    except DamagedError as error:
        source = source or _original(state.settings(), error)
        if (path / FACTORY).exists():
            announce("factory_restored", {"reason": str(error)})

    staged = path / f"{PARTIAL}{FACTORY}"
    _copy_as_bundle(ready(source), staged)
    with atomic(path / FACTORY) as partial:
        staged.rename(partial)
        remove(path / FACTORY)
    others = sorted(set(state.lines.iterdir()) - {path}, key=lambda other: other.stat().st_mtime)
    for other in others[: max(len(others) + 1 - KEPT_LINES, 0)]:
        if not record or other.name != record.line:
            remove(other)
    return Versions(path)


def _original(record: StateRecord, damage: DamagedError) -> ModelFolder:
    with suppress(DamagedError):
        source = ModelFolder.named(record.source or "starter")
        if source.identity.startswith(record.line):
            return source
    raise DamagedError(f"{damage}; start with --model to put it back, and the updates will be kept")


def _copy_as_bundle(source: ModelFolder, target: Path) -> None:
    if source.manifest.kind != "bundle":
        export_in_child(source, target)
        return
    target.mkdir(parents=True)
    for file in (*map(source.file, source.manifest.files), source.path / MANIFEST):
        shutil.copyfile(file, target / file.name)
