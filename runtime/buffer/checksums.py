"""SQLite does not notice damage inside a blob, so pictures and features are checked as they are read."""

import hashlib
import struct
import zlib

from .shapes import without_aspect

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"


def digest_of(png: bytes) -> str:
    """What a picture is known by."""
    return hashlib.sha256(without_aspect(png)).hexdigest()[:32]


def is_whole_png(png: bytes) -> bool:
    """By the checksum of each of its chunks, so it needs no other record."""
    at = len(_PNG_SIGNATURE)
    while png.startswith(_PNG_SIGNATURE) and at + 12 <= len(png):
        size, kind = struct.unpack_from(">I4s", png, at)
        end = at + 8 + size
        if png[end : end + 4] != struct.pack(">I", zlib.crc32(png[at + 4 : end])):
            return False
        if kind == b"IEND":
            return True
        at = end + 4
    return False


def features_are_whole(float16: bytes, crc: int | None) -> bool:
    return crc is None or zlib.crc32(float16) == crc
