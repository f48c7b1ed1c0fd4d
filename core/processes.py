"""Child processes that run a module of this package, and end with their parent."""

import ctypes
import os
import signal
import sys
from pathlib import Path

NICENESS = 10  # about a tenth of a core that others want in full

_PR_SET_PDEATHSIG = 1


def module_command(module: str) -> list[str]:
    """Run it from the root folder, so that no `roadscene` folder in the user's own is imported in the package's place.

    The module calls `die_with_parent`, which reads the process ID that is added here.
    """
    return [sys.executable, "-m", module, str(os.getpid())]


def die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.setpgid(0, 0)  # Ctrl-C is for the parent. A session of its own would earn it an equal share of the CPU.
    if os.getppid() != int(sys.argv[1]):  # the parent died before that took effect
        sys.exit(1)


def step_back(gives_way: bool = True) -> None:
    """Makes this process the first to go if memory runs out, and has it give way to a daemon."""
    Path("/proc/self/oom_score_adj").write_text("1000")
    for thread in Path("/proc/self/task").iterdir() if gives_way else ():
        os.setpriority(os.PRIO_PROCESS, int(thread.name), max(os.nice(0), NICENESS))
