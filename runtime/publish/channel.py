"""What is said about one camera: its smoothed labels, its faults and its figures."""

import time
from collections import deque

import numpy as np

from ...models.manifest import Manifest
from ..capture.camera import Camera, Capture
from ..capture.problems import UNRECOGNISED, Problem
from ..messages import CameraStatus, Frame, Reading
from ..settings import SmoothingSettings
from .publisher import Publisher
from .shares import RecentShares
from .smoothing import Smoother

NOT_VALID_EVERY_S = 0.2
GLIMPSE_S = 1.0  # of no road scene, as when a wiper passes, after which the camera counts as lost
_RATE_OVER_S = 3.0
_NO_PICTURE = np.zeros((0, 0, 3), np.uint8)


class Channel:
    def __init__(self, camera: Camera, model: Manifest, smoothing: SmoothingSettings, publisher: Publisher) -> None:
        self.camera, self.smoothing, self.publisher = camera, smoothing, publisher
        self.schema = model.schema
        self._smoothers: dict[str, Smoother] = {}
        self.change_model(model)
        self._shares = RecentShares()
        self._fault: Problem | None = None
        self._is_lost = False
        rate = camera.own_settings.rate
        self._interval_ms = round(1000 / rate, 3) if rate else 0.0
        self._seq = self._drops = self._sent_ns = self._valid_ns = 0
        self._recent: deque[tuple[int, float]] = deque(maxlen=1000)  # when captured, and the latency

    def change_model(self, model: Manifest) -> None:
        """An attribute with the same classes keeps its smoothed label."""
        smoothers = {name: Smoother(own) for name, own in self.smoothing.by_attribute(model).items()}
        for name, smoother in self._smoothers.items():
            if model.schema.attributes.get(name) == self.schema.attributes[name]:
                smoother.settings, smoothers[name] = smoothers[name].settings, smoother
        self.schema, self._smoothers, self.camera.size = model.schema, smoothers, model.architecture.size

    def label(
        self, capture: Capture, probs: list[float], familiar: bool | None, model: str, distance: float | None = None
    ) -> None:
        named = self.schema.named(probs)
        readings = {
            name: smoother.update(named[name], capture.captured_ns) for name, smoother in self._smoothers.items()
        }
        frame = self._send(capture, model, readings, familiar)
        self._recent.append((capture.captured_ns, frame.latency_ms))
        self._shares.add(frame)
        self.publisher.logbook.add(frame, distance)

    def refuse(self, capture: Capture, fault: Problem, model: str, distance: float | None = None) -> None:
        frame = self._send_not_valid(capture._replace(fault=fault), model, distance)
        if fault == UNRECOGNISED:
            self._shares.add(frame)

    def tick(self, now_ns: int, model: str) -> None:
        """Keeps the topics going while the camera gives nothing usable."""
        fault = self.camera.absence(now_ns) or self._fault
        if fault and (fault != self._fault or now_ns - self._sent_ns >= NOT_VALID_EVERY_S * 1e9):
            self._send_not_valid(Capture(self.camera.name, self._seq, now_ns, _NO_PICTURE, fault), model)

    def status(self, now_ns: int) -> CameraStatus:
        recent = self._recent.copy()
        window_ns = max(_RATE_OVER_S * 1e9, 2.5e6 * self._interval_ms)  # long enough for two frames
        times = [at_ns for at_ns, _ in recent if now_ns - at_ns < window_ns]
        rate = (len(times) - 1) * 1e9 / (times[-1] - times[0]) if len(times) > 1 else 0.0
        ordered = sorted(latency for _, latency in recent)
        percentiles = {f"p{p}": round(ordered[len(ordered) * p // 100], 2) for p in (50, 90, 99) if ordered}
        status = CameraStatus("ok" if self._seq else "starting", round(rate, 1), self._seq, self._drops, percentiles)
        status.shares = self._shares.of(self.schema.attributes)
        if self._fault:
            status.state, status.detail = self._fault.reason, self._fault.detail
        return status

    def _send_not_valid(self, capture: Capture, model: str, distance: float | None = None) -> Frame:
        familiar = False if capture.fault == UNRECOGNISED else None
        frame = self._send(capture, model, dict.fromkeys(self._smoothers, Reading()), familiar)
        self.publisher.logbook.add(frame, distance)
        return frame

    def _send(self, capture: Capture, model: str, readings: dict[str, Reading], familiar: bool | None) -> Frame:
        fault, latency_ms = capture.fault, (time.monotonic_ns() - capture.captured_ns) / 1e6
        frame = Frame(
            run=self.publisher.run,
            camera=capture.camera,
            seq=capture.seq,
            captured_ns=capture.captured_ns,
            time=round(time.time() - latency_ms / 1e3, 6),
            latency_ms=round(latency_ms, 3),
            model=model,
            valid=fault is None,
            reason=fault.reason if fault else None,
            interval_ms=0.0 if fault else self._interval_ms,
            stamp_ns=capture.stamp_ns,
            familiar=familiar,
            attributes=readings,
        )
        # Before it is sent, so that `status` is never behind a message that its caller has already read.
        self._drops += max(capture.seq - self._seq - 1, 0)
        self._seq, self._fault, self._sent_ns = capture.seq, fault, time.monotonic_ns()
        self.publisher.frame(frame, capture.note)
        self._note_loss_or_return(capture)
        return frame

    def _note_loss_or_return(self, capture: Capture) -> None:
        name, fault = capture.camera, capture.fault
        if fault is None:
            if self._is_lost:
                self.publisher.event("camera_back", {"camera": name})
            self._is_lost, self._valid_ns = False, capture.captured_ns
        elif not self._is_lost and (fault != UNRECOGNISED or capture.captured_ns - self._valid_ns > GLIMPSE_S * 1e9):
            self._is_lost = True
            for smoother in self._smoothers.values():
                smoother.reset()
            self.publisher.event("camera_lost", {"camera": name, "reason": fault.reason, "detail": fault.detail})
