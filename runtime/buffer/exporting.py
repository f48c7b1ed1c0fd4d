"""Frames and labels out of the buffer, as pictures with a table.

Beside the table goes a record of what it said when it was written, and of who said it. From that, an import knows
which cells a person has changed.
"""

from collections.abc import Collection, Sequence
from datetime import datetime, timezone
from pathlib import Path

import msgspec

from ...core.storage import atomic, read_record, write_record
from ...data.examples import CAPTURE_COLUMNS
from ...data.tables import write_table
from ...models.manifest import refuse_occupied
from .buffer import Buffer
from .checksums import digest_of
from .frames import FrameInfo

FORMAT = 1
TABLE = "labels.csv"
RECORD = "exported.json"
_MAX_RECORD_BYTES = 1 << 30


class ExportedAnswer(msgspec.Struct):
    name: str | None  # of the class; None is "cannot tell"
    origin: str
    time: float
    key: str  # of its label, in the buffer that it came from


class ExportedFrame(msgspec.Struct):
    digest: str
    camera: str | None
    time: float | None
    answers: dict[str, ExportedAnswer]  # by attribute


class _Record(msgspec.Struct):
    format: int
    frames: dict[str, ExportedFrame]  # by file name


def export_frames(buffer: Buffer, attributes: Collection[str], out: Path, only: Sequence[int] | None = None) -> int:
    """Every frame with all its labels, or `only` some, in that order, with these attributes alone. Returns how many."""
    refuse_occupied(out)
    listed = {frame.id: frame for frame in buffer.frames.listed()}
    chosen = listed.values() if only is None else [listed[frame] for frame in only if frame in listed]
    written: list[tuple[FrameInfo, ExportedFrame]] = []
    with atomic(out.resolve()) as partial:
        partial.mkdir(mode=0o700)
        for frame in chosen:
            png = buffer.frames.picture(frame.id)
            if png is None:
                continue
            (partial / _file_name(frame)).write_bytes(png)
            answers = {
                attribute: ExportedAnswer(answer.name, answer.origin, answer.time, answer.key)
                for attribute, answer in buffer.labels.answers(frame.id).items()
                if only is None or attribute in attributes
            }
            written.append((frame, ExportedFrame(digest_of(png), frame.camera, frame.time, answers)))
        answered = [attribute for _, exported in written for attribute in exported.answers]
        columns = list(dict.fromkeys([*attributes, *answered]))
        rows = [_row(frame, exported, columns) for frame, exported in written]
        write_table(partial / TABLE, ["path", "group", "origin", *CAPTURE_COLUMNS, *columns], rows)
        write_record(partial / RECORD, _Record(FORMAT, {_file_name(frame): exported for frame, exported in written}))
    return len(written)


def read_exported(folder: Path) -> dict[str, ExportedFrame]:
    """By file name. Empty for a folder that no export wrote."""
    if not (folder / RECORD).is_file():
        return {}
    return read_record(folder / RECORD, _Record, FORMAT, _MAX_RECORD_BYTES).frames


def _file_name(frame: FrameInfo) -> str:
    return f"{frame.id}.png"


def _row(frame: FrameInfo, exported: ExportedFrame, columns: list[str]) -> list[str]:
    origins = " ".join(sorted({answer.origin for answer in exported.answers.values()}))
    captured_at = "" if frame.time is None else datetime.fromtimestamp(frame.time, timezone.utc).isoformat()
    classes = {attribute: answer.name for attribute, answer in exported.answers.items()}
    cells = [classes.get(attribute) or "" for attribute in columns]
    return [_file_name(frame), frame.group, origins, captured_at, frame.camera or "", *cells]
