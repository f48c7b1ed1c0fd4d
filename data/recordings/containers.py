"""The messages of each kind of container, from start to end. No index is needed, since a power loss leaves none."""

import bz2
import io
import shutil
import sqlite3
import struct
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import IO, NamedTuple

import lz4.frame
import zstandard
from mcap import records
from mcap.exceptions import McapError
from mcap.stream_reader import StreamReader, breakup_chunk

from ...core.errors import RoadsceneError
from ..timed_frame import Complain
from .formats import container_of, parts_of

MAX_RECORD_BYTES = 1 << 30
_DAMAGE = (McapError, sqlite3.Error, zstandard.ZstdError, struct.error, EOFError, KeyError, RuntimeError, ValueError)
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_ROS1_MESSAGE, _ROS1_CHUNK, _ROS1_CONNECTION = b"\x02", b"\x05", b"\x07"
_ROS1_UNPACKERS: dict[bytes, Callable[[bytes], bytes]] = {
    b"none": bytes,
    b"bz2": lambda data: bz2.BZ2Decompressor().decompress(data, MAX_RECORD_BYTES),
    b"lz4": lambda data: lz4.frame.LZ4FrameDecompressor().decompress(data, MAX_RECORD_BYTES),
}


class Topic(NamedTuple):
    name: str
    type: str  # such as sensor_msgs/msg/Image
    encoding: str  # ros1, cdr, json or protobuf
    schema: bytes = b""


class Message(NamedTuple):
    topic: Topic
    logged_ns: int
    data: bytes


def messages_in(recording: Path, complain: Complain) -> Iterator[Message]:
    """A file that is cut short or damaged gives what lies before that, and then the next part of its bag goes on."""
    for file in parts_of(recording) if recording.is_dir() else [recording]:
        count = 0
        try:
            for message in _messages(file, complain):
                count += 1
                yield message
        except (*_DAMAGE, OSError) as error:
            if not count and file == recording:
                cause = str(error) or type(error).__name__
                raise RoadsceneError(f"{file} is damaged, and holds no message that can be read ({cause})") from error
            complain(f"{file} is cut short or damaged; {count} messages of it could be read")


def _messages(file: Path, complain: Complain) -> Iterator[Message]:
    container = container_of(file)
    if container is None:
        raise ValueError("it does not begin as a bag or an MCAP does")
    if container == "sqlite":
        yield from _from_sqlite(file)
        return
    with file.open("rb") as opened:
        if container == "zstd":
            with tempfile.TemporaryDirectory(prefix="roadscene-") as folder:
                with (unpacked := Path(folder) / file.stem).open("wb") as target:
                    shutil.copyfileobj(zstandard.ZstdDecompressor().stream_reader(opened), target)
                yield from _messages(unpacked, complain)
        elif container == "mcap":
            yield from _from_mcap(opened, lambda: complain(f"{file} has a damaged chunk, which is passed over"))
        else:
            opened.readline()
            yield from _from_ros1(opened, {})


def _from_sqlite(file: Path) -> Iterator[Message]:
    has_log = file.with_name(f"{file.name}-wal").exists()  # which holds the newest messages after a power loss
    address = f"{file.resolve().as_uri()}?{'mode=ro' if has_log else 'immutable=1'}"
    with closing(sqlite3.connect(address, uri=True, check_same_thread=False)) as database:
        database.execute("PRAGMA writable_schema = ON")  # or SQLite refuses a file that is shorter than it claims
        rows = database.execute("SELECT id, name, type, serialization_format FROM topics")
        topics = {number: Topic(*described) for number, *described in rows}
        for number, logged_ns, data in database.execute("SELECT topic_id, timestamp, data FROM messages ORDER BY id"):
            yield Message(topics[number], logged_ns, _unpacked(data))


def _from_mcap(file: IO[bytes], on_damaged_chunk: Callable[[], None]) -> Iterator[Message]:
    schemas: dict[int, records.Schema] = {}
    topics: dict[int, Topic] = {}
    for outer in StreamReader(file, emit_chunks=True, record_size_limit=MAX_RECORD_BYTES).records:
        try:
            is_chunk = isinstance(outer, records.Chunk)
            if is_chunk and outer.uncompressed_size > MAX_RECORD_BYTES:
                raise ValueError("too large")
            inner = breakup_chunk(outer, validate_crc=True) if is_chunk else [outer]
        except _DAMAGE:
            on_damaged_chunk()
            continue
        for record in inner:
            if isinstance(record, records.Schema):
                schemas[record.id] = record
            elif isinstance(record, records.Channel):
                schema = schemas.get(record.schema_id)
                name, definition = (schema.name, schema.data) if schema else ("", b"")
                topics[record.id] = Topic(record.topic, name, record.message_encoding, definition)
            elif isinstance(record, records.Message):
                yield Message(topics[record.channel_id], record.log_time, _unpacked(record.data))


def _unpacked(data: bytes) -> bytes:
    """ROS 2 can compress each message by itself."""
    return zstandard.decompress(data, MAX_RECORD_BYTES) if data.startswith(_ZSTD_MAGIC) else data


def _from_ros1(stream: IO[bytes], topics: dict[bytes, Topic]) -> Iterator[Message]:
    """A record is a block of fields and a block of data. A chunk's data is more records."""
    while stream.read(1):
        stream.seek(-1, io.SEEK_CUR)
        fields = _ros1_fields(_ros1_block(stream))
        kind = fields[b"op"]
        if kind == _ROS1_CHUNK and fields[b"compression"] == b"none":
            stream.read(4)  # its length is 0 until it is closed, and its records can be read where they lie
        elif kind == _ROS1_CHUNK:
            yield from _from_ros1(io.BytesIO(_ROS1_UNPACKERS[fields[b"compression"]](_ros1_block(stream))), topics)
        elif kind == _ROS1_CONNECTION:
            message_type = _ros1_fields(_ros1_block(stream))[b"type"].decode()
            topics[fields[b"conn"]] = Topic(fields[b"topic"].decode(), message_type, "ros1")
        elif kind == _ROS1_MESSAGE:
            seconds, nanoseconds = struct.unpack("<II", fields[b"time"])
            yield Message(topics[fields[b"conn"]], seconds * 10**9 + nanoseconds, _ros1_block(stream))
        else:
            _ros1_block(stream)


def _ros1_block(stream: IO[bytes]) -> bytes:
    (length,) = struct.unpack("<I", stream.read(4))
    block = stream.read(min(length, MAX_RECORD_BYTES))
    if len(block) < length:
        raise EOFError("it ends inside a record")
    return block


def _ros1_fields(block: bytes) -> dict[bytes, bytes]:
    fields, stream = {}, io.BytesIO(block)
    while stream.tell() < len(block):
        name, _, value = _ros1_block(stream).partition(b"=")
        fields[name] = value
    return fields
