"""Printing results."""

import sys
import time
from collections.abc import Sequence

import msgspec


class Complaints:
    """Prints what could not be read while a command goes on, and counts it for the exit status."""

    def __init__(self) -> None:
        self.count = 0

    def __call__(self, problem: str) -> None:
        self.count += 1
        print(f"error: {problem}", file=sys.stderr)


def print_json(*values: object) -> None:
    """A line for each."""
    print(msgspec.json.Encoder().encode_lines(values).decode(), end="", flush=True)


def local_time(unix_seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(unix_seconds))


def print_table(*rows: Sequence[object]) -> None:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip())


def printable(text: str) -> str:
    """A user's text must not steer the terminal."""
    return "".join(character if character.isprintable() else "?" for character in text)
