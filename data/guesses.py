"""What the model made of a round's images, kept beside the round's table for the console to fill in."""

from pathlib import Path
from typing import Annotated

import msgspec

from ..core.errors import RoadsceneError
from ..core.storage import read_record, write_record

FORMAT = 1

Guesses = dict[str, dict[str, dict[str, float]]]  # probability by the table's path, attribute and class


class _Record(msgspec.Struct):
    format: int
    guesses: Annotated[Guesses, msgspec.Meta(min_length=1)]


def write_guesses(table: Path, guesses: Guesses) -> None:
    write_record(table.with_suffix(".guesses.json"), _Record(FORMAT, guesses))


def read_guesses(table: Path) -> Guesses:
    file = table.with_suffix(".guesses.json")
    if not table.is_file() or not file.is_file():
        raise RoadsceneError(f"{table} is no table of `refine` or `teach`: give one that has {file.name} beside it")
    return read_record(file, _Record, FORMAT).guesses
