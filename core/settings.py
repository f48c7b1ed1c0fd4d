"""TOML files as typed structs."""

import difflib
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from .errors import RoadsceneError

MAX_CONFIG_BYTES = 1 << 20

Count = Annotated[int, msgspec.Meta(ge=1, le=10**9)]
Whole = Annotated[int, msgspec.Meta(ge=0, le=10**9)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=1e9)]
NonNegative = Annotated[float, msgspec.Meta(ge=0, le=1e9)]
Fraction = Annotated[float, msgspec.Meta(ge=0, le=1)]


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    pass


S = TypeVar("S", bound=Settings)
T = TypeVar("T")


def read_toml(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise RoadsceneError(f"{path} is over the 1 MiB limit for a config file")
    try:
        return msgspec.toml.decode(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise RoadsceneError(f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8") from error
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise RoadsceneError(f"{path}: {error}") from error


def load_settings(kind: type[S], path: Path | None) -> S:
    if path is None:
        return kind()
    table = read_toml(path)
    _refuse_unknown_keys(table, _keys(kind), path)
    try:
        return msgspec.convert(table, kind)
    except (msgspec.ValidationError, ValueError) as error:
        raise RoadsceneError(f"{path}: {str(error).replace('$.', '')}") from error


def overridden(settings: S, **flags: Any) -> S:
    """Flags that were given win over the file, and meet the same checks."""
    given = {key: value for key, value in flags.items() if value is not None}
    return from_options(type(settings), msgspec.to_builtins(settings) | given)


def from_options(kind: type[T], options: dict[str, Any]) -> T:
    """A struct from what was typed on the command line, with all of the struct's checks."""
    try:
        return msgspec.convert(options, kind)
    except msgspec.ValidationError as error:
        raise RoadsceneError(f"bad option: {str(error).replace('$.', '')}") from error


def _keys(kind: type[Settings], prefix: str = "") -> set[str]:
    keys = set()
    for field in msgspec.structs.fields(kind):
        keys.add(prefix + field.name)
        if isinstance(field.type, type) and issubclass(field.type, Settings):
            keys |= _keys(field.type, f"{prefix}{field.name}.")
    return keys


def _refuse_unknown_keys(table: dict[str, Any], known: set[str], path: Path, prefix: str = "") -> None:
    for name, value in table.items():
        key = prefix + name
        if key not in known:
            raise RoadsceneError(f"{path}: unknown key {key!r}; {_suggestion(key, known)}")
        if isinstance(value, dict) and any(other.startswith(f"{key}.") for other in known):
            _refuse_unknown_keys(value, known, path, f"{key}.")


def _suggestion(key: str, known: set[str]) -> str:
    table, _, name = key.rpartition(".")
    in_another_table = sorted(other for other in known if other.rpartition(".")[2] == name)
    near = in_another_table or difflib.get_close_matches(key, known, n=1)
    if near:
        return f"did you mean {near[0]!r}?"
    in_this_table = sorted(other for other in known if other.rpartition(".")[0] == table)
    return f"use one of: {', '.join(in_this_table)}"
