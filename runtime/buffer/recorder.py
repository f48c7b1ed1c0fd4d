"""Takes frames from the frame loop to the buffer, on a thread of its own."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from ...core.errors import RoadsceneError
from ...data.images import from_png, to_png
from ...data.metrics import uncertainty
from ...data.timed_frame import EARLIEST_DATE_S
from ...models.manifest import ModelFolder
from ...models.schema import canonical
from ..capture.camera import Capture
from ..messages import Labelled, LabelRequest
from ..troubles import Troubles
from .buffer import Buffer, Span
from .frames import NewFrame, boot
from .sampling import Sampler, is_same_picture
from .shapes import with_aspect

STRETCH_S = 20  # frames this close in time are held out together
BREAK_S = 2.0  # a picture is not taken to have lasted through a gap this long
RECENT_CAPTURES = 128  # of all cameras together, for a label whose span holds no kept frame
CHECK_EVERY_S = 24 * 3600

T = TypeVar("T")


class _Candidate(NamedTuple):
    """A frame that is due to be kept, unless its picture has been already."""

    capture: Capture
    features: np.ndarray
    features_key: str
    uncertainty: float


@dataclass
class _Sighting:
    """A camera's newest: the picture that it showed, and until when."""

    id: int
    picture: np.ndarray
    to_ns: int
    goes_on: bool = True  # until the camera shows something else
    has_lasted: bool = False  # beyond its first frame: the scene stands still


class Recorder:
    def __init__(self, buffer: Buffer, model: ModelFolder, features_key: str, troubles: Troubles) -> None:
        self.buffer, self.model, self.features_key, self.troubles = buffer, model, features_key, troubles
        buffer.db.on_salvage = lambda report: troubles.announce("buffer_replaced", {"reason": report})
        self._candidates: dict[str, _Candidate] = {}  # each of these by camera
        self._newest: dict[str, Capture] = {}
        self._samplers: dict[str, Sampler] = defaultdict(lambda: Sampler(buffer.settings.spacing_s))
        self._sightings: dict[str, _Sighting] = {}
        self._recent: deque[Capture] = deque(maxlen=RECENT_CAPTURES)
        self._remembered_file: int | None = None
        self._recording = threading.Lock()
        self._first_ns = time.monotonic_ns()
        self._remembered_key = features_key
        self.is_paused = False
        self.compute_features: Callable[[np.ndarray], tuple[str, np.ndarray]] | None = None  # with their key

    @property
    def _keeps_frames(self) -> bool:
        return bool(self.buffer.settings.quota_mb) and not self.is_paused

    def pause(self) -> None:
        """No frame that is captured after this returns is kept."""
        self.is_paused = True
        self.record()

    def forget_recent(self) -> None:
        """Before a deletion: writes what waits, so that it can be deleted, and lets go what a label could keep."""
        self.record()
        self._recent.clear()

    def see(self, captures: list[Capture]) -> None:
        """For the frame loop, with every frame that it labels."""
        if self._keeps_frames:
            self._recent.extend(captures)
            self._newest.update((capture.camera, capture) for capture in captures)

    def offer(self, captures: list[Capture], probs: np.ndarray, fetch_features: Callable[[], np.ndarray]) -> None:
        """For the frame loop. It fetches features only if a frame is due, since they may lie on a GPU."""
        features = None
        for row, capture in enumerate(captures if self._keeps_frames else ()):
            sampler, sighting = self._samplers[capture.camera], self._sightings.get(capture.camera)
            stands_still = sighting is not None and sighting.goes_on and sighting.has_lasted
            if stands_still or not sampler.may_be_due(capture.captured_ns):
                continue
            doubt = float(uncertainty(self.model.schema, probs[row, None])[0])
            if sampler.take_if_due(capture.captured_ns, doubt):
                features = fetch_features() if features is None else features
                self._candidates[capture.camera] = _Candidate(capture, features[row], self.features_key, doubt)

    def label(self, request: LabelRequest) -> Labelled:
        now_ns = time.monotonic_ns()
        self.model.schema.checked(request.labels)
        span = Span.of(request, now_ns)
        self.record()

        def keep_and_label() -> Labelled:
            for capture in self._captures_missing_from(span, request.camera and canonical(request.camera)):
                frame, _ = self._keep(capture, worth=0.0)
                if self.compute_features and not self.buffer.settings.pictures:
                    self._set_features(frame, *self.compute_features(capture.frame))
            labelled = self.buffer.label_span(request, self.model.schema, now_ns)
            self.buffer.quota.make_room(now_ns)
            return labelled

        return self._write(keep_and_label)

    def run(self, stop: threading.Event) -> None:
        every_s = min(max(self.buffer.settings.spacing_s / 2, 0.01), BREAK_S / 4)
        while not stop.wait(every_s):
            self.record()
        self.record()
        with self.troubles.watching("buffer"):
            self.buffer.db.checkpoint()

    def check_now_and_then(self, stop: threading.Event) -> None:
        while not stop.is_set():
            with self.troubles.watching("buffer check"):
                self.buffer.check(stop)
            stop.wait(BREAK_S if "buffer check" in self.troubles.current else CHECK_EVERY_S)

    def record(self) -> None:
        with self._recording:
            candidates = [self._candidates.pop(camera) for camera in list(self._candidates)]
            newest = [self._newest.pop(camera) for camera in list(self._newest)]
            may_stand_still = newest and any(sighting.goes_on for sighting in self._sightings.values())
            has_failed = "buffer" in self.troubles.current  # then only a frame that is stored shows that it has mended
            if candidates or (may_stand_still and not has_failed):
                with self.troubles.watching("buffer"):
                    self._record(candidates, newest)

    def _record(self, candidates: list[_Candidate], newest: list[Capture]) -> None:
        def consider_all() -> None:
            # What is remembered is of no use after a transaction that failed, or in a file that has been replaced.
            if self._remembered_file != self.buffer.db.identity:
                self._sightings.clear()
                for sampler in list(self._samplers.values()):
                    sampler.forget_kept()
            self._remembered_file = None
            for candidate in candidates:
                self._consider(candidate)
            for capture in newest:
                self._still_shows(capture)

        self._write(consider_all)
        self._remembered_file = self.buffer.db.identity

    def _write(self, action: Callable[[], T]) -> T:
        """One transaction. If making room in it cost labelled frames, that is announced."""

        def counting_drops() -> tuple[T, int]:
            before = self.buffer.quota.dropped()
            return action(), self.buffer.quota.dropped() - before

        result, dropped = self.buffer.db.write(counting_drops)
        if dropped:
            reason = f"{dropped} labelled frames left the full buffer; raise buffer.quota_mb to keep more"
            self.troubles.announce("labels_dropped", {"frames": dropped, "reason": reason})
        return result

    def _consider(self, candidate: _Candidate) -> None:
        capture, features, features_key, doubt = candidate
        if features_key != self._remembered_key:  # another model has been loaded
            self._remembered_key = features_key
            for sampler in list(self._samplers.values()):
                sampler.forget_kept()
        if self._still_shows(capture):
            return
        sampler = self._samplers[capture.camera]
        frame = self._kept_already(sampler, capture)
        if frame is None:
            frame, sighting = self._keep(capture, worth=sampler.novelty(features) + doubt)
            self._set_features(frame, features_key, features)
            self.buffer.quota.make_room(capture.captured_ns)
            sampler.remember(frame, capture.frame, features)
        else:
            sighting = self.buffer.frames.add_sighting(frame, capture.camera, capture.captured_ns)
        if sighting is None or not self.buffer.frames.exists(frame):
            raise RoadsceneError("no room for a frame; free some disk, or see buffer.quota_mb and buffer.free_floor_mb")
        self._sightings[capture.camera] = _Sighting(sighting, capture.frame, capture.captured_ns)

    def _set_features(self, frame: int, key: str, features: np.ndarray) -> None:
        self.buffer.frames.set_features(frame, key, features.astype(np.float16).tobytes())

    def _still_shows(self, capture: Capture) -> bool:
        """Whether the camera's newest sighting goes on. It is extended if so."""
        sighting = self._sightings.get(capture.camera)
        if sighting is None or not sighting.goes_on or capture.captured_ns <= sighting.to_ns:
            return False
        sighting.goes_on = (
            capture.captured_ns - sighting.to_ns < BREAK_S * 1e9
            and is_same_picture(sighting.picture, capture.frame)
            and self.buffer.frames.extend_sighting(sighting.id, capture.captured_ns)
        )
        if sighting.goes_on:
            sighting.to_ns, sighting.has_lasted = capture.captured_ns, True
        return sighting.goes_on

    def _kept_already(self, sampler: Sampler, capture: Capture) -> int | None:
        lookalike = sampler.lookalike_of(capture.frame)
        png = None if lookalike is None else self.buffer.frames.picture(lookalike)
        return lookalike if png and is_same_picture(from_png(png), capture.frame) else None

    def _captures_missing_from(self, span: Span, camera: str | None) -> list[Capture]:
        """For each camera that has no kept frame in the span, its last capture there."""
        if span.by_wall_clock:
            return []
        served = self.buffer.frames.seen_in(span.from_ns, span.to_ns)
        in_span = [capture for capture in self._recent.copy() if span.from_ns <= capture.captured_ns <= span.to_ns]
        last = {capture.camera: capture for capture in in_span}
        return [capture for name, capture in last.items() if name not in served and camera in (None, name)]

    def _keep(self, capture: Capture, worth: float) -> tuple[int, int | None]:
        """Returns the frame and its sighting."""
        stretches = (capture.captured_ns - self._first_ns) // (STRETCH_S * 10**9)
        group = f"{boot()[:8]}-{self._first_ns // 10**9 + stretches * STRETCH_S}"
        captured_at = round(time.time() - (time.monotonic_ns() - capture.captured_ns) / 1e9, 3)
        if capture.stamp_ns and capture.stamp_ns > EARLIEST_DATE_S * 1e9:
            captured_at = round(capture.stamp_ns / 1e9, 3)
        feature_bytes = self.model.architecture.feature_bytes
        png = with_aspect(to_png(capture.frame), capture.aspect)
        new = NewFrame(group, png, feature_bytes, worth, capture.camera, captured_at)
        frame = self.buffer.frames.add(new)
        return frame, self.buffer.frames.add_sighting(frame, capture.camera, capture.captured_ns)
