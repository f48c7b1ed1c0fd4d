"""Writes that survive a power cut, and reads that notice damage."""

import hashlib
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from .errors import RoadsceneError

PARTIAL = ".partial-"
MAX_RECORD_BYTES = 16 << 20

T = TypeVar("T")


class DamagedError(RoadsceneError):
    """A stored file is missing or is not what was written."""


class _Versioned(msgspec.Struct):
    format: int


@contextmanager
def atomic(target: Path) -> Iterator[Path]:
    """Yields a path to make a file or a flat folder at. It becomes `target` whole, or not at all."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f"{PARTIAL}{uuid.uuid4().hex[:12]}{target.suffix}")
    try:
        yield partial
        for path in [*(partial.iterdir() if partial.is_dir() else ()), partial]:
            _sync(path)
        rename(partial, target)
    finally:
        remove(partial)


def write_atomic(target: Path, content: bytes) -> None:
    with atomic(target) as partial:
        partial.write_bytes(content)


def rename(source: Path, target: Path) -> None:
    """It is on disk when this returns."""
    source.replace(target)
    _sync(target.parent)


def give_to_folders_owner(path: Path) -> None:
    """So that a command run by root does not lock the daemon's own user out of a file."""
    if os.geteuid() == 0:
        owner = path.parent.stat()
        os.chown(path, owner.st_uid, owner.st_gid, follow_symlinks=False)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def sha256_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


def fingerprint(*parts: object) -> str:
    return hashlib.sha256(msgspec.json.encode(parts, enc_hook=str)).hexdigest()[:32]


def write_record(path: Path, record: object) -> None:
    write_atomic(path, msgspec.json.format(msgspec.json.encode(record)) + b"\n")


def read_record(path: Path, kind: type[T], newest_format: int, max_bytes: int = MAX_RECORD_BYTES) -> T:
    """A JSON file with a `format` number. One from a later release is refused before it can be misread."""
    try:
        if path.stat().st_size > max_bytes:
            raise DamagedError(f"{path} is over the {max_bytes >> 20} MiB limit")
        return decode_record(path.read_bytes(), kind, newest_format, path)
    except FileNotFoundError as error:
        raise _damaged(path, error) from error


def decode_record(content: bytes, kind: type[T], newest_format: int, source: Path | str) -> T:
    """An error's text begins with `source`."""
    try:
        refuse_newer(source, msgspec.json.decode(content, type=_Versioned).format, newest_format)
        return msgspec.json.decode(content, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise _damaged(source, error) from error


def write_mirrored(path: Path, record: object) -> None:
    """Twice, for a record that nothing else could rebuild."""
    write_record(path, record)
    write_record(path.with_suffix(".copy.json"), record)


def read_mirrored(path: Path, kind: type[T], newest_format: int) -> T:
    """A `DamagedError` means that both copies are lost. An `OSError` means that one may yet be read later."""
    copy = path.with_suffix(".copy.json")
    try:
        return read_record(path, kind, newest_format)
    except DamagedError:
        return read_record(copy, kind, newest_format)
    except OSError:
        with suppress(DamagedError):
            return read_record(copy, kind, newest_format)
        raise


def refuse_newer(source: Path | str, found: int, newest: int) -> None:
    if found > newest:
        raise RoadsceneError(f"{source} has format {found}, and this release reads up to {newest}; upgrade roadscene")


def _damaged(source: Path | str, cause: Exception) -> DamagedError:
    return DamagedError(f"{source} is damaged ({cause}); restore it from a copy")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
