"""Getting a bundle from any MODEL, without bringing torch into this process."""

import logging
import os
import subprocess
import sys
from pathlib import Path

from ..core.errors import RoadsceneError
from ..core.locks import locked
from ..core.storage import DamagedError, fingerprint, remove
from ..engines.cache import cache_folder
from ..models.manifest import ModelFolder
from .release import named_after

log = logging.getLogger(__name__)

ROADSCENE = [sys.executable, "-m", "roadscene"]


def export_in_child(model: ModelFolder, out: Path) -> ModelFolder:
    log.info("exporting %s for this machine, once", model.starter_name or model.path)
    command = [*ROADSCENE, "export", str(model.path.resolve()), "--out", str(out.resolve())]
    command.append(f"--release={model.starter_name or named_after(model.path)}")
    # From the root folder, so that no `roadscene` folder in the user's own is imported in the package's place.
    child = subprocess.run(command, capture_output=True, text=True, cwd=os.sep, stdin=subprocess.DEVNULL)
    if child.returncode:
        last = child.stderr.strip().rpartition("\n")[2].removeprefix("error: ")
        raise RoadsceneError(last or f"the export was killed by signal {-child.returncode}")
    return ModelFolder(out)


def ready(model: ModelFolder) -> ModelFolder:
    """A starter's bundle, from the user's cache. Any other model as it is."""
    if not model.starter_name:
        return model
    out = cache_folder() / f"starter-{fingerprint(model.manifest)[:12]}"
    out.parent.mkdir(parents=True, exist_ok=True)
    with locked(out.with_suffix(".lock")):
        try:
            return ModelFolder(out).verified()
        except DamagedError:
            remove(out)
            return export_in_child(model, out)
