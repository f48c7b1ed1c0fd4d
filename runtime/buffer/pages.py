"""Reads rows straight from a SQLite file's pages, with no need of its header, its schema or its trees.

The layout is that of https://www.sqlite.org/fileformat2.html.
"""

import os
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

PAGE_BYTES = 4096  # the buffer never has another size

_TABLE_LEAF, _INDEX_LEAF, _INDEX_INTERIOR = 13, 10, 2
_LEAF_HEADER_BYTES, _INTERIOR_HEADER_BYTES = 8, 12
_MOST_IN_TABLE_CELL = PAGE_BYTES - 35
_MOST_IN_INDEX_CELL = (PAGE_BYTES - 12) * 64 // 255 - 23
_LEAST_IN_CELL = (PAGE_BYTES - 12) * 32 // 255 - 23
_LARGEST_ROW_BYTES = 64 << 20
_INTEGER_BYTES = {1: 1, 2: 2, 3: 3, 4: 4, 5: 6, 6: 8}  # by serial type
_CONSTANTS = {0: None, 8: 0, 9: 1}
_FLOAT, _FIRST_BLOB = 7, 12
_WAL_HEADER_BYTES, _WAL_FRAME_HEADER_BYTES = 32, 24


class Row(NamedTuple):
    rowid: int | None  # None for an entry of an index, or of a table that has no rowid
    values: list[Any]  # an INTEGER PRIMARY KEY reads as None, since it is the rowid
    page: int


class Pages:
    def __init__(self, descriptor: int, wal: bytes) -> None:
        self._descriptor = descriptor
        self._in_wal = _committed_pages(wal)
        self.count = max([-(-os.fstat(descriptor).st_size // PAGE_BYTES), *self._in_wal])

    def write_back_wal(self) -> None:
        """Puts the write-ahead log's pages into the file, so that a power cut loses nothing once that log has gone."""
        for number, page in self._in_wal.items():
            os.pwrite(self._descriptor, page, (number - 1) * PAGE_BYTES)
        os.fsync(self._descriptor)

    def rows(self) -> Iterator[Row]:
        """Every row that can still be read, in no useful order."""
        free = self._free_pages()
        for number in range(2, self.count + 1):
            page = self._read(number)
            if number in free or page[0] not in (_TABLE_LEAF, _INDEX_LEAF, _INDEX_INTERIOR):
                continue
            pointers_at = _INTERIOR_HEADER_BYTES if page[0] == _INDEX_INTERIOR else _LEAF_HEADER_BYTES
            cells = min(_number_at(page, 3, 2), (PAGE_BYTES - pointers_at) // 2)
            for cell_at in struct.unpack_from(f">{cells}H", page, pointers_at):
                try:
                    yield Row(*self._cell(page, cell_at), number)
                except (ValueError, IndexError, struct.error):  # this cell is damaged, and the next may be whole
                    continue

    def _read(self, number: int) -> bytes:
        """A page that is missing or unreadable is all zeros."""
        if number in self._in_wal:
            return self._in_wal[number]
        try:
            return os.pread(self._descriptor, PAGE_BYTES, (number - 1) * PAGE_BYTES).ljust(PAGE_BYTES, b"\0")
        except OSError:
            return bytes(PAGE_BYTES)

    def _free_pages(self) -> set[int]:
        """They may hold deleted rows, in a file that was written without `secure_delete`."""
        free: set[int] = set()
        header = self._read(1)
        trunk = _number_at(header, 32, 4) if header.startswith(b"SQLite format 3") else 0
        while 1 < trunk <= self.count and trunk not in free:
            page = self._read(trunk)
            leaves = _number_at(page, 4, 4)
            if leaves > PAGE_BYTES // 4 - 2:
                break
            free |= {trunk, *struct.unpack_from(f">{leaves}I", page, 8)}
            trunk = _number_at(page, 0, 4)
        return free

    def _cell(self, page: bytes, at: int) -> tuple[int | None, list[Any]]:
        size, at = _varint(page, at + 4 if page[0] == _INDEX_INTERIOR else at)
        rowid, most = None, _MOST_IN_INDEX_CELL
        if page[0] == _TABLE_LEAF:
            (rowid, at), most = _varint(page, at), _MOST_IN_TABLE_CELL
        if size <= most:
            return rowid, _values(page[at : at + size])
        if size > _LARGEST_ROW_BYTES:
            raise ValueError("no row is that large")

        local = _LEAST_IN_CELL + (size - _LEAST_IN_CELL) % (PAGE_BYTES - 4)
        if local > most:
            local = _LEAST_IN_CELL
        record = bytearray(page[at : at + local])
        following = _number_at(page, at + local, 4)
        while len(record) < size:
            if not 1 < following <= self.count:
                raise ValueError("its overflow pages end too soon")
            overflow = self._read(following)
            record += overflow[4:]
            following = _number_at(overflow, 0, 4)
        return rowid, _values(bytes(record[:size]))


def _values(record: bytes) -> list[Any]:
    header_end, type_at = _varint(record, 0)
    values, at = [], header_end
    while type_at < header_end:
        serial_type, type_at = _varint(record, type_at)
        value, size = _value(serial_type, record, at)
        values.append(value)
        at += size
    if at != len(record):
        raise ValueError("its values do not fill it")
    return values


def _value(serial_type: int, record: bytes, at: int) -> tuple[Any, int]:
    """And how many bytes it takes."""
    if serial_type in _CONSTANTS:
        return _CONSTANTS[serial_type], 0
    if serial_type in _INTEGER_BYTES:
        size = _INTEGER_BYTES[serial_type]
        return int.from_bytes(record[at : at + size], "big", signed=True), size
    if serial_type == _FLOAT:
        return struct.unpack_from(">d", record, at)[0], 8
    if serial_type < _FIRST_BLOB:
        raise ValueError("a reserved type")
    size, is_text = divmod(serial_type - _FIRST_BLOB, 2)
    content = record[at : at + size]
    return content.decode() if is_text else content, size


def _varint(content: bytes, at: int) -> tuple[int, int]:
    """And where it ends. The nine-byte form is for numbers that the buffer never has."""
    value = 0
    for end in range(at, at + 8):
        value = value << 7 | content[end] & 0x7F
        if content[end] < 0x80:
            return value, end + 1
    raise ValueError("too long a number")


def _number_at(content: bytes, at: int, size: int) -> int:
    return int.from_bytes(content[at : at + size], "big")


def _committed_pages(wal: bytes) -> dict[int, bytes]:
    """The newest content of each page in the write-ahead log, as far as its checksums hold."""
    committed: dict[int, bytes] = {}
    pending: dict[int, bytes] = {}
    frame_bytes = _WAL_FRAME_HEADER_BYTES + PAGE_BYTES
    if len(wal) < _WAL_HEADER_BYTES + frame_bytes:
        return committed
    byte_order = ">" if wal[3] & 1 else "<"
    checksum = _wal_checksum(wal[:24], byte_order, (0, 0))
    for at in range(_WAL_HEADER_BYTES, len(wal) - frame_bytes + 1, frame_bytes):
        number, pages_after_commit, salt, *stored = struct.unpack_from(">II8sII", wal, at)
        page = wal[at + _WAL_FRAME_HEADER_BYTES : at + frame_bytes]
        checksum = _wal_checksum(wal[at : at + 8] + page, byte_order, checksum)
        if not number or salt != wal[16:24] or checksum != tuple(stored):
            break
        pending[number] = page
        if pages_after_commit:
            committed |= pending
            pending = {}
    return committed


def _wal_checksum(content: bytes, byte_order: str, so_far: tuple[int, int]) -> tuple[int, int]:
    first, second = so_far
    for even, odd in struct.iter_unpack(f"{byte_order}II", content):
        first = (first + even + second) & 0xFFFFFFFF
        second = (second + odd + first) & 0xFFFFFFFF
    return first, second
