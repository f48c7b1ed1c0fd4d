"""The frames that the vehicle keeps, with their features and their labels."""

import sqlite3
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from ...core.errors import RoadsceneError
from ...models.schema import Schema, canonical
from ..messages import BufferStatus, DeleteRequest, Labelled, LabelRequest, Losses, WithdrawRequest
from ..settings import BufferSettings
from .database import Database
from .frames import FrameStore
from .labels import Batch, LabelStore
from .quota import LABELLED_SHARE, Quota

_SMALL_TABLES = ("frames", "sightings", "labels", "marks", "answers", "withdrawn", "sides", "counters")
_CHECKED_TOGETHER, _CHECK_PAUSE_S = 20, 0.1


class Span(NamedTuple):
    from_ns: int
    to_ns: int
    by_wall_clock: bool = False  # or else by the monotonic clock of this boot

    @classmethod
    def of(cls, request: LabelRequest | DeleteRequest, now_ns: int) -> "Span":
        match request.last_s, request.from_ns, request.to_ns, request.from_time, request.to_time:
            case (int() | float() as last_s, None, None, None, None):
                span = cls(max(now_ns - int(last_s * 1e9), 0), now_ns)
            case (None, int(from_ns), int(to_ns), None, None):
                span = cls(from_ns, to_ns)
            case (None, None, None, int() | float() as from_time, int() | float() as to_time):
                span = cls(round(from_time * 1e6) * 1000, round(to_time * 1e6) * 1000, by_wall_clock=True)
            case _:
                raise RoadsceneError("give either last_s, or both from_ns and to_ns, or both from_time and to_time")
        if span.from_ns > span.to_ns:
            raise RoadsceneError("from_time is after to_time" if span.by_wall_clock else "from_ns is after to_ns")
        return span


class Buffer:
    def __init__(self, path: Path, settings: BufferSettings, newest_in_ledgers: Callable[[], int] = lambda: 0) -> None:
        self.settings = settings
        self.db = Database(path)
        self.frames = FrameStore(self.db, settings.pictures)
        self.labels = LabelStore(self.db, newest_in_ledgers)
        self.quota = Quota(self.db, settings)

    def status(self) -> BufferStatus:
        frames = self.db.value("SELECT count(*) FROM frames")
        return BufferStatus(frames, self.labels.count_labelled(), self.quota.used_bytes())

    def losses(self) -> Losses:
        damaged, damaged_labelled = self.db.counter("lost_frames"), self.db.counter("lost_labelled_frames")
        return Losses(self.quota.dropped(), damaged or 0, damaged_labelled or 0)

    def refuse_if_over_quota(self) -> None:
        if self.quota.awaits_consent():
            raise RoadsceneError(
                f"labelled frames take {self.quota.labelled_bytes() / 1e6:.1f} MB, over the {LABELLED_SHARE:.0%} of "
                f"buffer.quota_mb ({self.settings.quota_mb}) that they may have. They are all kept; raise the quota, "
                "or let the commonest go with `roadscene buffer trim`"
            )

    def refuse_if_pictures_are_left(self) -> None:
        if not self.settings.pictures and self.frames.has_any_picture():
            raise RoadsceneError(
                "buffer.pictures is false, but frames from before still have theirs; run `roadscene buffer strip`"
            )

    def frames_in(self, span: Span, camera: str | None) -> set[int]:
        """Of one camera, or of all."""
        find = self.frames.captured_in if span.by_wall_clock else self.frames.seen_in
        by_camera = find(span.from_ns, span.to_ns)
        return {frame for name, seen in by_camera.items() if camera in (None, name) for frame in seen}

    def label_span(self, request: LabelRequest, schema: Schema, now_ns: int) -> Labelled:
        """Labels the frames whose picture was seen in the span, and no others."""
        labelled = self.label_spans([request], schema, now_ns, Batch(request.origin))[0]
        if labelled is None:
            whose = f" of camera {request.camera!r}" if request.camera else ""
            raise RoadsceneError(f"no buffered frame{whose} lies in that span; label a time when the daemon saw one")
        return labelled

    def label_spans(
        self, requests: Sequence[LabelRequest], schema: Schema, now_ns: int, batch: Batch
    ) -> list[Labelled | None]:
        """As one batch, in one transaction. None is for a span that holds no frame."""

        def label(request: LabelRequest) -> Labelled | None:
            classes = schema.checked(request.labels)
            frames = self.frames_in(Span.of(request, now_ns), request.camera and canonical(request.camera))
            if not frames:
                return None
            self.quota.adopt()
            return self.labels.add(sorted(frames), classes, request.origin, batch)

        return self.db.write(lambda: [label(request) for request in requests])

    def withdraw(self, request: WithdrawRequest) -> Labelled:
        labels = [*request.ids, *([] if request.id is None else [request.id])]
        return self.db.write(lambda: self.labels.withdraw(labels, request.batches, request.origins))

    def trim(self) -> int:
        """Makes the labelled frames fit the quota. Returns how many of them went."""
        dropped = self.db.write(lambda: self.quota.trim(time.monotonic_ns()))
        self.db.shrink()
        return dropped

    def purge(self) -> int | None:
        """Deletes every frame and label. Returns how many frames, unless damage hides that."""
        return self.db.purge()

    def check(self, stop: threading.Event) -> None:
        """Reads every row and picture at a gentle pace, so that damage is salvaged before an update needs them."""
        self.db.read(self._check_small_tables)
        for count, frame in enumerate(self.frames.listed(), 1):
            self.frames.picture(frame.id)
            self.db.query("SELECT crc FROM features WHERE frame = ?", frame.id)  # the last column, so all are read
            if count % _CHECKED_TOGETHER == 0 and stop.wait(_CHECK_PAUSE_S):
                return

    def _check_small_tables(self) -> None:
        for table in _SMALL_TABLES:
            if self.db.value(f"PRAGMA quick_check({table})") != "ok":
                raise sqlite3.DatabaseError(f"its table of {table} is malformed")
