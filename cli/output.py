"""Printing results."""

import time
from collections.abc import Sequence

import msgspec


def print_json(value: object) -> None:
    print(msgspec.json.encode(value).decode(), flush=True)


def local_time(unix_seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(unix_seconds))


def print_table(*rows: Sequence[object]) -> None:
    cells = [[_printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip())


def _printable(text: str) -> str:
    """A user's text must not steer the terminal."""
    return "".join(character if character.isprintable() else "?" for character in text)
