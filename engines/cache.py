"""What this machine has built, kept so that a restart need not build it again."""

import hashlib
import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import platformdirs

from ..core.storage import atomic, fingerprint

log = logging.getLogger(__name__)

MAX_BYTES = 1 << 30
_DIGEST_BYTES = 32


def cache_folder() -> Path:
    return platformdirs.user_cache_path("roadscene")


def recall(*key: object) -> bytes | None:
    """A damaged entry is a miss."""
    with suppress(OSError):
        path = _path(key)
        with path.open("rb") as file:
            digest, content = file.read(_DIGEST_BYTES), file.read()
        if hashlib.sha256(content).digest() == digest:
            with suppress(OSError):
                path.touch()
            return content
    return None


def remember(content: bytes, *key: object) -> None:
    path = _path(key)
    try:
        with atomic(path) as partial, partial.open("wb") as file:
            file.writelines([hashlib.sha256(content).digest(), content])
        total = len(content)
        for other in sorted(set(path.parent.iterdir()) - {path}, key=lambda entry: -entry.stat().st_mtime):
            total += other.stat().st_size
            if total > MAX_BYTES:
                other.unlink()
    except OSError as error:
        log.warning("cannot keep engines in %s (%s); each start will build them again", path.parent, error.strerror)


def cached(build: Callable[[], bytes], *key: object) -> bytes:
    content = recall(*key)
    if content is None:
        remember(content := build(), *key)
    return content


def _path(key: tuple[object, ...]) -> Path:
    return cache_folder() / "engines" / fingerprint(*key)
