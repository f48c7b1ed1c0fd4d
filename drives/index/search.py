"""`roadscene find` and `index --summary`."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ...core.errors import RoadsceneError
from ...models.schema import canonical
from .folder import PLACE_COLUMNS, IndexFolder, joined

MOST_COMBINATIONS = 500  # for which a summary lists the missing ones too
_FRAMES_A_MATCH = 30  # that are kept while searching, since the best frames come in runs

Scorer = Callable[[np.ndarray], np.ndarray]  # from the bytes of some frames' vectors, [frames, bytes]


class Query(NamedTuple):
    terms: dict[str, list[str]]  # any of these classes, by attribute
    camera: str | None = None
    since: float | None = None  # Unix seconds
    until: float | None = None
    unfamiliar: bool = False
    shortest_s: float = 0.0

    @classmethod
    def terms_of(cls, texts: Sequence[str], folder: IndexFolder) -> dict[str, list[str]]:
        schema, terms = folder.record().schema, {}
        for text in texts:
            attribute, _, classes = text.partition("=")
            if not classes or canonical(attribute) in terms:
                raise RoadsceneError("write each attribute once, like `weather=rainy` or `weather=rainy,snowy`")
            terms[canonical(attribute)] = [canonical(name) for name in classes.split(",")]
            for name in classes.split(","):
                schema.checked({attribute: name})
        return terms

    def matches(self, rows: pa.Table | pa.RecordBatch) -> np.ndarray:
        keep = np.ones(len(rows), bool)
        for column, wanted in (self.terms | ({"camera": [canonical(self.camera)]} if self.camera else {})).items():
            keep &= _is_one_of(rows[column], wanted)
        if self.unfamiliar:
            keep &= ~np.asarray(rows["familiar"].fill_null(True))
        if self.since is not None or self.until is not None:
            starts = np.asarray(rows["time"].cast(pa.int64())) / 1000
            ends = starts + np.asarray(rows["end_s"]) - np.asarray(rows["start_s"])
            keep &= (ends >= (self.since or 0)) & (starts <= (math.inf if self.until is None else self.until))
        return keep

    @property
    def columns(self) -> list[str]:
        return [*(field.name for field in PLACE_COLUMNS), *self.terms]


def find(folder: IndexFolder, query: Query) -> pa.Table:
    """Stretches, in order of time."""
    if not folder.stretches_file.exists():
        raise RoadsceneError(f"{folder.path} is unfinished; run `roadscene index` on it again")
    stretches = pq.ParquetFile(folder.stretches_file)
    groups = (stretches.read_row_group(number, query.columns) for number in range(stretches.num_row_groups))
    found = [group.filter(query.matches(group)) for group in groups]
    if not found:
        return folder.stretch_schema().empty_table().select(query.columns)
    rows = joined(pa.concat_tables(found), ["path", "camera"])
    rows = rows.filter(rows["end_s"].to_numpy() - rows["start_s"].to_numpy() >= query.shortest_s)
    return rows.take(np.argsort(np.asarray(rows["time"].cast(pa.int64())), kind="stable"))


def find_alike(folder: IndexFolder, query: Query, column: str, scorer: Scorer, limit: int) -> pa.Table:
    """The stretches around the frames that score highest, best first. It reads every frame's vector."""
    best = folder.frame_schema().empty_table().select(query.columns).append_column("score", pa.array([], pa.float64()))
    for part in folder.parts():
        for batch in pq.ParquetFile(part).iter_batches(columns=[*query.columns, column]):
            if len(batch := batch.filter(pa.array(query.matches(batch)))):
                vectors = np.frombuffer(b"".join(batch[column].to_pylist()), np.uint8).reshape(len(batch), -1)
                scored = pa.Table.from_batches([batch.select(query.columns)])
                best = pa.concat_tables([best, scored.append_column("score", pa.array(scorer(vectors), pa.float64()))])
                highest = np.argsort(-best["score"].to_numpy(), kind="stable")[: limit * _FRAMES_A_MATCH]
                best = best.take(np.sort(highest))
    return _around_the_best(best, limit)


def _around_the_best(frames: pa.Table, limit: int) -> pa.Table:
    """Takes in frames from the best down, until they make `limit` stretches. A stretch has its best frame's score."""
    scores, order = frames["score"].to_numpy(), np.argsort(-frames["score"].to_numpy(), kind="stable")
    for count in range(min(limit, len(frames)), len(frames) + 1):
        chosen = np.sort(order[:count])
        numbered = frames.take(chosen).append_column("first", pa.array(np.arange(count)))
        stretches = joined(numbered, ["path", "camera"])
        if count and (len(stretches) >= limit or count == len(frames)):
            tops = np.maximum.reduceat(scores[chosen], stretches["first"].to_numpy())
            stretches = stretches.drop_columns(["first", "score"]).append_column("score", pa.array(tops.round(4)))
            return stretches.take(np.argsort(-tops, kind="stable"))
    return frames


def cosine_with(wanted: np.ndarray, dtype: type) -> Scorer:
    def scorer(vectors: np.ndarray) -> np.ndarray:
        values = vectors.view(dtype).astype(np.float32)
        return values @ wanted / (np.linalg.norm(values, axis=1) * np.linalg.norm(wanted) + 1e-9)

    return scorer


def summary(folder: IndexFolder, attributes: Sequence[str]) -> list[dict[str, Any]]:
    """Hours of each combination, most first. A null is for unsure or not valid."""
    schema = folder.record().schema
    names = list(schema.checked(dict.fromkeys(attributes))) or list(schema.attributes)[:3]
    hours: dict[tuple[str | None, ...], float] = {}
    if math.prod(len(schema.attributes[name]) for name in names) <= MOST_COMBINATIONS:
        hours = dict.fromkeys(itertools.product(*(schema.attributes[name] for name in names)), 0.0)
    for batch in pq.ParquetFile(folder.stretches_file).iter_batches(columns=[*names, "start_s", "end_s"]):
        for row in (
            pa.Table.from_batches([batch]).group_by(names).aggregate([("end_s", "sum"), ("start_s", "sum")]).to_pylist()
        ):
            key = tuple(row[name] for name in names)
            hours[key] = hours.get(key, 0) + (row["end_s_sum"] - row["start_s_sum"]) / 3600
    return [dict(zip(names, key), hours=round(total, 4)) for key, total in sorted(hours.items(), key=lambda e: -e[1])]


def _is_one_of(column: Any, wanted: list[str]) -> np.ndarray:
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    is_wanted = np.array([*(name in wanted for name in column.dictionary.to_pylist()), False])
    return is_wanted[column.indices.fill_null(-1).to_numpy()]
