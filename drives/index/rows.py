"""From one source's frames to the rows of its part."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa

from ...data.footage import pictures_in
from ...data.images import is_image
from ...data.segments import time_in_name
from ...data.timed_frame import EARLIEST_DATE_S, Complain, TimedFrame
from ...data.videos import claimed_length
from ...engines.batches import read_ahead
from ...models.prepare import prepare
from ...runtime.capture.camera import is_covered
from ...runtime.settings import SmoothingSettings
from ..classify import Classifier
from .folder import LOOK_BYTES, Record

if TYPE_CHECKING:
    from ...models.siglip import ImageTower

SMOOTHED_OVER_S = 2.0  # on each side of a frame
ROWS_TOGETHER = 1800
_GAP_FROM = 2.5  # steps with no frame, which end a stretch


class Source(NamedTuple):
    """One video or recording, or the images of one folder."""

    files: tuple[Path, ...]
    camera: str  # unless it names its own


class _Row(NamedTuple):
    path: str
    start_s: float
    length_s: float  # should no frame follow it
    time: float
    position: tuple[float, float] | None
    probs: np.ndarray | None  # None where it is not valid
    familiar: bool | None
    look: bytes
    teacher_embedding: bytes | None


def look_of(classifier: Classifier, pooled: np.ndarray) -> np.ndarray:
    """Pooled features in a few bytes each, whose dot product tells how alike two pictures are."""
    centred = pooled - (classifier.familiarity.mean if classifier.familiarity else 0)
    projected = np.einsum("ij,jk->ik", centred, _projection(pooled.shape[1]))
    return np.rint(127 * projected / (np.abs(projected).max(1, keepdims=True) + 1e-9)).astype(np.int8)


@cache
def _projection(channels: int) -> np.ndarray:
    """RandomState, since its numbers are the same in every release of NumPy."""
    return np.random.RandomState(0).normal(size=(channels, LOOK_BYTES)).astype(np.float32)


class RowMaker:
    def __init__(self, classifier: Classifier, record: Record, schema: pa.Schema) -> None:
        self.classifier, self.record, self.schema = classifier, record, schema
        self._tower: ImageTower | None = None

    def tables(self, source: Source, complain: Complain) -> Iterator[pa.Table]:
        """Each holds one camera's rows, in order."""
        waiting: dict[str, list[_Row]] = defaultdict(list)
        for camera, row in self._rows(source, complain):
            if len(waiting[camera]) >= ROWS_TOGETHER:
                yield self._table(camera, waiting.pop(camera), following=row)
            waiting[camera].append(row)
        for camera, rows in waiting.items():
            yield self._table(camera, rows, following=None)

    def _rows(self, source: Source, complain: Complain) -> Iterator[tuple[str, _Row]]:
        size = self.classifier.model.architecture.size

        def frames() -> Iterator[tuple[Path, TimedFrame, np.ndarray, np.ndarray | None]]:
            for file, frame, image in pictures_in(source.files, complain, self.record.topics, self.record.every_s):
                yield file, frame, prepare(image, size), image if self.record.teacher else None

        for batch in read_ahead(frames()):
            files, timed, prepared, images = zip(*batch)
            cameras = [frame.camera or source.camera for frame in timed]
            found = self.classifier.run(np.stack(prepared), cameras)
            looks, embeddings = look_of(self.classifier, found.pooled()), self._teacher_embeddings(images)
            for index, (file, frame) in enumerate(zip(files, timed)):
                familiar, is_road = found.recognitions[index]
                probs = found.probs[index] if is_road and not is_covered(prepared[index]) else None
                place = (
                    printable(file),
                    frame.seconds,
                    self._length_s(file, frame),
                    _time(file, frame),
                    frame.position,
                )
                yield cameras[index], _Row(*place, probs, familiar, looks[index].tobytes(), embeddings[index])

    def _length_s(self, file: Path, frame: TimedFrame) -> float:
        if is_image(file):
            return 0.0
        left_s = _length_of_video_s(file) - frame.seconds if frame.camera is None else 0
        return min(left_s, self.record.every_s) if left_s > 0 else frame.interval_s

    def _teacher_embeddings(self, images: Sequence[np.ndarray]) -> list[bytes | None]:
        if not self.record.teacher:
            return [None] * len(images)
        from ...models.siglip import ImageTower, weights_file
        from ...train.inputs import InMemory
        from ...train.teaching.teacher import embed_frames

        tower = self._tower = self._tower or ImageTower(weights_file(self.record.teacher))
        frames = InMemory([prepare(image, tower.size) for image in images])
        return [embedding.astype(np.float16).tobytes() for embedding in embed_frames(tower, frames)]

    def _table(self, camera: str, rows: list[_Row], following: _Row | None) -> pa.Table:
        ends_s = []
        for row, after in zip(rows, [*rows[1:], following]):
            goes_on = after and after.path == row.path and after.start_s - row.start_s < _GAP_FROM * self.record.every_s
            ends_s.append(after.start_s if after and goes_on else row.start_s + row.length_s)
        columns: dict[str, object] = {
            "path": [row.path for row in rows],
            "camera": [camera] * len(rows),
            "start_s": np.round([row.start_s for row in rows], 3),
            "end_s": np.round(ends_s, 3),
            "time": [round(1000 * row.time) for row in rows],
            "latitude": [row.position and row.position[0] for row in rows],
            "longitude": [row.position and row.position[1] for row in rows],
            "valid": [row.probs is not None for row in rows],
            "familiar": [row.familiar for row in rows],
            "look": [row.look for row in rows],
            "teacher_embedding": [row.teacher_embedding for row in rows],
        }
        schema, least = self.record.schema, SmoothingSettings().min_confidence
        smoothed = _smoothed(rows, sum(schema.sizes))
        for attribute, own in schema.columns.items():
            leaders, confidences = smoothed[:, own].argmax(1), smoothed[:, own].max(1).tolist()
            classes = schema.attributes[attribute]
            columns[attribute] = [
                classes[leader] if sure >= least else None for leader, sure in zip(leaders, confidences)
            ]
            columns[f"{attribute}_confidence"] = [round(sure, 3) or None for sure in confidences]
        return pa.table({name: columns[name] for name in self.schema.names}, self.schema)


def _smoothed(rows: list[_Row], classes: int) -> np.ndarray:
    """The mean over the valid frames around each. Unlike the daemon it can look ahead, so a change is not late.

    It is zero where the frame itself is not valid.
    """
    is_valid = np.array([row.probs is not None for row in rows])
    probs = np.array([np.zeros(classes) if row.probs is None else row.probs for row in rows])
    if rows[0].length_s == 0:  # still images
        return probs
    seconds = np.array([row.start_s for row in rows])
    reach_s = SMOOTHED_OVER_S + 0.1
    firsts, afters = np.searchsorted(seconds, seconds - reach_s), np.searchsorted(seconds, seconds + reach_s)
    sums, counts = np.vstack([np.zeros(classes), probs.cumsum(0)]), np.append(0, is_valid.cumsum())
    return is_valid[:, None] * (sums[afters] - sums[firsts]) / np.maximum(counts[afters] - counts[firsts], 1)[:, None]


def _time(file: Path, frame: TimedFrame) -> float:
    """A dashcam's file name is trusted before its header, which often holds local time under the name of UTC."""
    named = time_in_name(file) if frame.camera is None else None
    if named is not None:
        return named + frame.seconds
    if frame.stamp_ns and frame.stamp_ns > EARLIEST_DATE_S * 1e9:
        return frame.stamp_ns / 1e9
    return file.stat().st_mtime - (0 if is_image(file) or frame.camera else _length_of_video_s(file)) + frame.seconds


@cache
def _length_of_video_s(file: Path) -> float:
    return claimed_length(file)[1]


def printable(file: Path) -> str:
    """Parquet's text is UTF-8, so any other byte of a name is written as an escape, which `outputs.py` undoes."""
    return bytes(file.resolve()).decode(errors="backslashreplace")
