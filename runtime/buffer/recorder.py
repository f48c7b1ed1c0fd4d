"""Takes frames from the frame loop to the buffer, on a thread of its own."""

import threading
import time
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np

from ...core.errors import RoadsceneError
from ...core.threads import background
from ...data.images import to_png
from ...data.metrics import uncertainty
from ...models.schema import Schema
from ..capture.camera import Capture, thumbnail
from ..messages import Labelled, LabelRequest
from ..troubles import Troubles
from .buffer import Buffer, NewFrame, boot
from .database import is_damage
from .sampling import Look, Sampler

STRETCH_S = 20  # frames this close in time are held out together
BREAK_S = 2.0  # a frame does not stand for a gap this long


class _Offer(NamedTuple):
    capture: Capture
    features: np.ndarray
    probs: np.ndarray


class _Standing(NamedTuple):
    """The frame that stands for a camera's present."""

    frame: int
    sighting: int
    from_ns: int
    to_ns: int


class Recorder:
    def __init__(self, buffer: Buffer, schema: Schema, trunk: str, troubles: Troubles) -> None:
        self.buffer, self.schema, self.trunk, self.troubles = buffer, schema, trunk, troubles
        self._offers: dict[str, _Offer] = {}
        self._samplers: dict[str, Sampler] = {}
        self._standing: dict[str, _Standing] = {}
        self._recording = threading.Lock()
        self._first_ns = time.monotonic_ns()
        self._every_s = min(max(buffer.settings.spacing_s / 2, 0.01), BREAK_S / 4)
        with troubles.watching("buffer"):
            if damage := buffer.db.set_aside_if_damaged():
                troubles.announce("buffer_replaced", {"reason": damage})

    def offer(self, capture: Capture, features: np.ndarray, probs: np.ndarray) -> None:
        """All that the frame loop does. Only a camera's newest offer is looked at."""
        self._offers[capture.camera] = _Offer(capture, features, probs)

    def label(self, request: LabelRequest) -> Labelled:
        now_ns = time.monotonic_ns()
        self._record()
        return self.buffer.label_span(request, self.schema, now_ns)

    def running(self) -> AbstractContextManager[None]:
        def loop(stop: threading.Event) -> None:
            while not stop.wait(self._every_s):
                self._record()
            self._record()

        return background({"recorder": loop})

    def _record(self) -> None:
        with self._recording:
            offers = [self._offers.pop(camera) for camera in list(self._offers)]
            if not offers or not self.buffer.settings.quota_mb:
                return
            with self.troubles.watching("buffer"):
                try:
                    with self.buffer.db.writing():
                        self._standing |= {offer.capture.camera: self._consider(offer) for offer in offers}
                except BaseException as error:  # what was rolled back must not be remembered
                    self._standing.clear()
                    self._samplers.clear()
                    if is_damage(error):
                        self.troubles.announce("buffer_replaced", {"reason": self.buffer.db.set_aside(error)})
                    raise

    def _consider(self, offer: _Offer) -> _Standing:
        camera, now_ns = offer.capture.camera, offer.capture.captured_ns
        sampler = self._samplers.setdefault(camera, Sampler(self.buffer.settings.spacing_s))
        before = self._standing.get(camera)
        if before and now_ns - before.to_ns < BREAK_S * 1e9 and self.buffer.extend(before.sighting, now_ns):
            before = before._replace(to_ns=now_ns)
        else:
            before = None
        if before and now_ns - before.from_ns < sampler.spacing_ns:
            return before
        look = Look.of(thumbnail(offer.capture.frame), offer.features)
        if (twin := sampler.duplicate_of(look)) is not None:
            if before and before.frame == twin:
                return before
            if sighting := self.buffer.sight(twin, camera, now_ns):
                return _Standing(twin, sighting, now_ns, now_ns)
            sampler.forget(twin)
        worth = sampler.worth(look, float(uncertainty(self.schema, offer.probs[None])[0]))
        if before and not sampler.is_due(now_ns - before.from_ns, worth):
            return before
        kept = self._keep(offer, worth)
        sampler.remember(kept.frame, look)
        return kept

    def _keep(self, offer: _Offer, worth: float) -> _Standing:
        camera, _, now_ns, frame, _ = offer.capture
        stretch = self._first_ns // 10**9 + (now_ns - self._first_ns) // (STRETCH_S * 10**9) * STRETCH_S
        features = offer.features.astype(np.float16).tobytes()
        number = self.buffer.add(NewFrame(f"{boot()[:8]}-{stretch}", to_png(frame), len(features), worth))
        self.buffer.set_features(number, self.trunk, features)
        sighting = self.buffer.sight(number, camera, now_ns)
        self.buffer.make_room(now_ns)
        if sighting is None or not self.buffer.extend(sighting, now_ns):
            raise RoadsceneError("no room for a frame; free some disk, or see buffer.quota_mb and buffer.free_floor_mb")
        return _Standing(number, sighting, now_ns, now_ns)
