"""A stored frame is square. The shape that it had before goes in its PNG, as the aspect of a pixel."""

import struct
import zlib

USUAL_ASPECT = 16 / 9  # for a picture that does not say

_AFTER_HEADER = 33
_CHUNK = struct.Struct(">I4sIIBI")  # size, kind, pixels a unit across and down, no unit, checksum
_KIND, _DATA_BYTES, _SCALE = b"pHYs", 9, 10_000


def with_aspect(png: bytes, aspect: float | None) -> bytes:
    """`aspect` is width over height."""
    if aspect is None:
        return png
    fields = (_DATA_BYTES, _KIND, _SCALE, max(round(_SCALE * aspect), 1), 0)
    checksum = zlib.crc32(_CHUNK.pack(*fields, 0)[4:-4])
    return png[:_AFTER_HEADER] + _CHUNK.pack(*fields, checksum) + png[_AFTER_HEADER:]


def without_aspect(png: bytes) -> bytes:
    return png[:_AFTER_HEADER] + png[_AFTER_HEADER + _CHUNK.size :] if _has_aspect(png) else png


def aspect_of(png: bytes) -> float:
    if not _has_aspect(png):
        return USUAL_ASPECT
    _, _, across, down, _, _ = _CHUNK.unpack_from(png, _AFTER_HEADER)
    return down / across if across and down else USUAL_ASPECT


def _has_aspect(png: bytes) -> bool:
    return png[_AFTER_HEADER + 4 : _AFTER_HEADER + 8] == _KIND
