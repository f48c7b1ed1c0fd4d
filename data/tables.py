"""Label tables (CSV) as people save them."""

import csv
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..core.errors import RoadsceneError
from ..core.storage import write_atomic
from ..models.schema import canonical

TEACHER = "teacher"  # in a table's `origin` column: that row is model-labelled
MAX_TABLE_BYTES = 256 << 20
_HEADER_WITHIN_LINES = 50
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def read_text(path: Path, limit_bytes: int) -> str:
    if path.stat().st_size > limit_bytes:
        raise RoadsceneError(f"{path} is over the limit of {limit_bytes >> 20} MiB; split it")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise RoadsceneError(f"{path} is not UTF-8 text (byte {error.start}); save it as CSV UTF-8") from error


def read_table(path: Path, needed_column: str = "path") -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's line number, and its cells by canonical column name."""
    lines = read_text(path, MAX_TABLE_BYTES).split("\n")
    try:
        start, delimiter = _find_header(lines, path, needed_column)
        rows = _rows_of(lines[start:], delimiter)
        header = [canonical(cell) for cell in next(rows)]
        if repeated := [name for name in header if name and header.count(name) > 1]:
            raise RoadsceneError(f"{path} has two columns named {repeated[0]!r}; remove or rename one")
        for row in rows:
            cells = [_unescaped(cell.strip()) for cell in row]
            if any(cells[len(header) :]):
                raise RoadsceneError(f"{path} row {start + rows.line_num}: more cells than the header has columns")
            named = {name: cell for name, cell in zip(header, cells + [""] * len(header)) if name}
            if any(named.values()):
                yield start + rows.line_num, named
    except csv.Error as error:
        raise RoadsceneError(f"{path} is not a CSV table: {error}") from error


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """A cell that a spreadsheet would run as a formula gets an apostrophe, which `read_table` takes off."""
    text = io.StringIO()
    for row in [header, *rows]:
        csv.writer(text).writerow(map(_escaped, row))
    write_atomic(path, text.getvalue().encode("utf-8-sig"))


def edit_table(path: Path, changes: Mapping[int, Mapping[str, str]]) -> None:
    """Sets cells by `read_table`'s line numbers and column names. A title, the delimiter and all other cells stay."""
    lines = read_text(path, MAX_TABLE_BYTES).split("\n")
    start, delimiter = _find_header(lines, path, "path")
    reader = _rows_of(lines[start:], delimiter)
    rows: dict[int, list[str]] = {}
    for row in reader:
        rows[start + reader.line_num] = row
    header = next(iter(rows.values()))
    for line, cells in changes.items():
        for name, cell in cells.items():
            if name not in map(canonical, header):
                header.append(name)
            rows[line] += [""] * (len(header) - len(rows[line]))
            rows[line][list(map(canonical, header)).index(name)] = _escaped(cell)
    text = io.StringIO("".join(f"{line}\r\n" for line in lines[:start]))
    text.seek(0, io.SEEK_END)
    csv.writer(text, delimiter=delimiter).writerows(row for row in rows.values() if row)
    write_atomic(path, text.getvalue().encode("utf-8-sig"))


def _rows_of(lines: list[str], delimiter: str) -> Any:
    return csv.reader((f"{line}\n" for line in lines), delimiter=delimiter, skipinitialspace=True)


def _escaped(cell: str) -> str:
    return f"'{cell}" if cell.startswith(_FORMULA_STARTS) else cell


def _unescaped(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(_FORMULA_STARTS) else cell


def _find_header(lines: list[str], path: Path, column: str) -> tuple[int, str]:
    for number, line in enumerate(lines[:_HEADER_WITHIN_LINES]):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if column in map(canonical, cells):
                return number, delimiter
    raise RoadsceneError(f"{path} has no header with a `{column}` column in its first {_HEADER_WITHIN_LINES} lines")
