"""The one lock between processes. The kernel releases it when its holder dies."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .errors import RoadsceneError
from .storage import give_to_folders_owner

_POLL_S = 0.002


class LockedError(RoadsceneError):
    """Another process or thread holds the lock."""


@contextmanager
def locked(path: Path, wait_s: float | None = None) -> Iterator[None]:
    """Waits for as long as it takes, unless `wait_s` is given. It is not re-entrant."""
    from filelock import FileLock, Timeout  # slow to import, and most commands lock nothing

    lock = FileLock(path, mode=0o600, thread_local=False)
    try:
        lock.acquire(timeout=-1 if wait_s is None else wait_s, poll_interval=_POLL_S)
    except Timeout:
        raise LockedError(f"{path} is held by another process; try again when that has finished") from None
    try:
        give_to_folders_owner(path)
        yield
    finally:
        lock.release()


def is_locked(path: Path) -> bool:
    """By the kernel's list of locks. Trying the lock would turn away whoever wanted it in that instant."""
    if not path.exists():
        return False
    stat = path.stat()
    file_id = f"{os.major(stat.st_dev):02x}:{os.minor(stat.st_dev):02x}:{stat.st_ino}"
    return f" {file_id} " in Path("/proc/locks").read_text()
