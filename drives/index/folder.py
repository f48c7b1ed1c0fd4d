"""An index on disk: a Parquet file of frames for each source, and one small table of stretches that `find` reads.

All else has a name that begins with an underscore, which DuckDB's `*.parquet` and Spark both pass over.
"""

from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ...core.errors import RoadsceneError
from ...core.storage import atomic, read_record, write_record
from ...models.schema import Schema

FORMAT = 1
LOOK_BYTES = 128
TEXT = pa.dictionary(pa.int32(), pa.string())
PLACE_COLUMNS = [
    pa.field("path", TEXT),
    pa.field("camera", TEXT),
    pa.field("start_s", pa.float64()),  # from the start of the file
    pa.field("end_s", pa.float64()),
    pa.field("time", pa.timestamp("ms", "UTC")),
    pa.field("latitude", pa.float64()),
    pa.field("longitude", pa.float64()),
    pa.field("valid", pa.bool_()),
    pa.field("familiar", pa.bool_()),
]
OWN_COLUMNS = {*(field.name for field in PLACE_COLUMNS), "look", "teacher_embedding", "part", "score"}


class Record(msgspec.Struct, frozen=True):
    format: int
    model: str  # as it was given
    model_identity: str
    schema: Schema
    every_s: float
    topics: list[str]
    teacher: str | None  # whose embeddings it holds


class IndexFolder:
    def __init__(self, path: Path) -> None:
        self.path, self._record_file, self.stretches_file = path, path / "_index.json", path / "_stretches"

    @property
    def exists(self) -> bool:
        return self._record_file.is_file()

    def record(self) -> Record:
        if not self.exists:
            raise RoadsceneError(f"{self.path} is not an index; make one with `roadscene index PATH --out {self.path}`")
        return read_record(self._record_file, Record, FORMAT)

    def begin(self, record: Record) -> None:
        """Or checks that what is there was made in the same way."""
        if clash := OWN_COLUMNS & record.schema.attributes.keys():
            raise RoadsceneError(f"an index has a column {clash.pop()} of its own, so no attribute can have that name")
        if not self.exists:
            if self.path.exists() and any(self.path.iterdir()):
                raise RoadsceneError(f"{self.path} holds other files; choose another --out")
            write_record(self._record_file, record)
        present = self.record()
        for key, option in (
            ("model_identity", "model"),
            ("every_s", "every"),
            ("topics", "topic"),
            ("teacher", "teacher"),
        ):
            if getattr(present, key) != getattr(record, key):
                raise RoadsceneError(f"{self.path} was made with another --{option}; use the same, or another --out")
        if present != record:  # the model has been moved
            write_record(self._record_file, record)

    def parts(self) -> list[Path]:
        return sorted(self.path.glob("part-*.parquet"))

    def frame_schema(self) -> pa.Schema:
        record = self.record()
        fields = [*PLACE_COLUMNS]
        for attribute in record.schema.attributes:
            fields += [pa.field(attribute, TEXT), pa.field(f"{attribute}_confidence", pa.float32())]
        fields.append(pa.field("look", pa.binary(LOOK_BYTES)))
        return pa.schema([*fields, *([pa.field("teacher_embedding", pa.binary())] if record.teacher else [])])

    def stretch_schema(self) -> pa.Schema:
        return pa.schema(
            [*PLACE_COLUMNS, *(pa.field(name, TEXT) for name in (*self.record().schema.attributes, "part"))]
        )

    def gather_stretches(self) -> None:
        """Brings the table of stretches up to date with the parts."""
        parts, schema = {part.name: part for part in self.parts()}, self.stretch_schema()
        with atomic(self.stretches_file) as partial, pq.ParquetWriter(partial, schema) as writer:
            for table in _in_large_tables(self._kept_then_new(parts, schema)):
                writer.write_table(table)

    def _kept_then_new(self, parts: dict[str, Path], schema: pa.Schema) -> Iterator[pa.Table]:
        gathered: set[str] = set()
        for batch in pq.ParquetFile(self.stretches_file).iter_batches() if self.stretches_file.exists() else ():
            names = batch["part"].dictionary.to_pylist()
            is_kept = np.array([name in parts for name in names])[batch["part"].indices.to_numpy()]
            gathered.update(names[code] for code in np.unique(batch["part"].indices.to_numpy()))
            yield pa.Table.from_batches([batch.filter(pa.array(is_kept))])
        for name in sorted(parts.keys() - gathered):
            frames = pq.read_table(parts[name], columns=schema.names[:-1]).unify_dictionaries().combine_chunks()
            stretches = joined(frames, [field.name for field in schema if field.type in (TEXT, pa.bool_())][:-1])
            yield stretches.append_column("part", pa.array([name] * len(stretches), TEXT))


def joined(rows: pa.Table, alike_in: list[str]) -> pa.Table:
    """Rows that follow each other with no gap, and are alike in these columns, as one. The rest is the first row's."""
    if not len(rows):
        return rows
    rows = rows.unify_dictionaries().combine_chunks()
    starts_s, ends_s = rows["start_s"].to_numpy(), rows["end_s"].to_numpy()
    goes_on = np.abs(starts_s[1:] - ends_s[:-1]) < 1e-6
    for name in alike_in:
        column = rows[name].chunk(0)
        codes = (column.indices if pa.types.is_dictionary(column.type) else column.cast(pa.int8())).fill_null(-1)
        goes_on &= np.diff(codes.to_numpy()) == 0
    firsts = np.flatnonzero(np.concatenate([[True], ~goes_on]))
    lasts = np.append(firsts[1:], len(rows)) - 1
    return rows.take(firsts).set_column(rows.schema.get_field_index("end_s"), "end_s", pa.array(ends_s[lasts]))


def _in_large_tables(tables: Iterator[pa.Table], rows: int = 200_000) -> Iterator[pa.Table]:
    """A row group for each short file would make the table slow to read."""
    waiting, count = [], 0
    for table in tables:
        waiting.append(table)
        count += len(table)
        if count >= rows:
            yield pa.concat_tables(waiting).unify_dictionaries().combine_chunks()
            waiting, count = [], 0
    if count:
        yield pa.concat_tables(waiting).unify_dictionaries().combine_chunks()
