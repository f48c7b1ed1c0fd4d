"""A new model's first run, in a process of its own.

That builds its engines and fills the cache, at a low priority. A library that crashes or runs out of memory there
takes no daemon with it.
"""

import os
import subprocess
import sys
from pathlib import Path

from ...core.errors import RoadsceneError
from ...core.processes import die_with_parent, module_command, step_back
from ...engines.choice import open_backend
from ...models.manifest import ModelFolder

TIME_LIMIT_S = 3600


def try_out(bundle: ModelFolder, backend: str, cameras: int) -> None:
    command = [*module_command(__name__), str(bundle.path), backend, str(cameras)]
    try:
        child = subprocess.run(command, capture_output=True, cwd=os.sep, stdin=subprocess.DEVNULL, timeout=TIME_LIMIT_S)
    except subprocess.TimeoutExpired:
        raise RoadsceneError(f"building its engines took over {TIME_LIMIT_S} s") from None
    if child.returncode < 0:
        raise RoadsceneError(f"building its engines was killed by signal {-child.returncode}; is there enough memory?")
    if child.returncode:
        raise RoadsceneError(child.stderr.decode(errors="replace").strip().rpartition("\n")[2])


if __name__ == "__main__":
    die_with_parent()
    step_back()
    try:
        open_backend(sys.argv[3], ModelFolder(Path(sys.argv[2])), cameras=int(sys.argv[4]))
    except RoadsceneError as error:
        sys.exit(str(error))
