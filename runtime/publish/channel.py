"""What is said about one camera: its smoothed labels, its faults and its figures."""

import time
from collections import deque

from ...models.schema import Schema
from ..capture.camera import Camera, Capture
from ..capture.problems import Problem
from ..messages import CameraStatus, Frame, Reading
from ..settings import SmoothingSettings
from .publisher import Publisher
from .smoothing import Smoother

NOT_VALID_EVERY_S = 0.2
_RATE_OVER_S = 3.0


class Channel:
    def __init__(self, camera: Camera, schema: Schema, smoothing: SmoothingSettings, publisher: Publisher) -> None:
        self.camera, self.schema, self.publisher = camera, schema, publisher
        self._smoothers = {attribute: Smoother(smoothing) for attribute in schema.attributes}
        self._fault: Problem | None = None
        rate = camera.own_settings.rate
        self._interval_ms = round(1000 / rate, 3) if rate else 0.0
        self._seq = self._drops = self._sent_ns = 0
        self._recent: deque[tuple[int, float]] = deque(maxlen=1000)  # when captured, and the latency

    def label(self, capture: Capture, probs: list[float], model: str) -> None:
        named = self.schema.named(probs)
        readings = {
            name: smoother.update(named[name], capture.captured_ns) for name, smoother in self._smoothers.items()
        }
        self._recent.append((capture.captured_ns, self._send(capture.seq, capture.captured_ns, model, readings, None)))

    def refuse(self, capture: Capture, fault: Problem, model: str) -> None:
        self._send_not_valid(capture.seq, capture.captured_ns, model, fault)

    def tick(self, now_ns: int, model: str) -> None:
        """Keeps the topics going while the camera gives nothing usable."""
        fault = self.camera.absence(now_ns) or self._fault
        if fault and (fault != self._fault or now_ns - self._sent_ns >= NOT_VALID_EVERY_S * 1e9):
            self._send_not_valid(self._seq, now_ns, model, fault)

    def status(self, now_ns: int) -> CameraStatus:
        recent = self._recent.copy()
        window_ns = max(_RATE_OVER_S * 1e9, 2.5e6 * self._interval_ms)  # long enough for two frames
        times = [at_ns for at_ns, _ in recent if now_ns - at_ns < window_ns]
        rate = (len(times) - 1) * 1e9 / (times[-1] - times[0]) if len(times) > 1 else 0.0
        ordered = sorted(latency for _, latency in recent)
        percentiles = {f"p{p}": round(ordered[len(ordered) * p // 100], 2) for p in (50, 90, 99) if ordered}
        status = CameraStatus("ok" if self._seq else "starting", round(rate, 1), self._seq, self._drops, percentiles)
        if self._fault:
            status.state, status.detail = self._fault.reason, self._fault.detail
        return status

    def _send_not_valid(self, seq: int, captured_ns: int, model: str, fault: Problem) -> None:
        for smoother in self._smoothers.values():
            smoother.reset()
        self._send(seq, captured_ns, model, dict.fromkeys(self._smoothers, Reading()), fault)

    def _send(
        self, seq: int, captured_ns: int, model: str, readings: dict[str, Reading], fault: Problem | None
    ) -> float:
        name = self.camera.name
        latency_ms = (time.monotonic_ns() - captured_ns) / 1e6
        self.publisher.frame(
            Frame(
                run=self.publisher.run,
                camera=name,
                seq=seq,
                captured_ns=captured_ns,
                time=round(time.time() - latency_ms / 1e3, 6),
                latency_ms=round(latency_ms, 3),
                model=model,
                valid=fault is None,
                reason=fault.reason if fault else None,
                interval_ms=0.0 if fault else self._interval_ms,
                attributes=readings,
            )
        )
        if fault and not self._fault:
            self.publisher.event("camera_lost", {"camera": name, "reason": fault.reason, "detail": fault.detail})
        elif self._fault and not fault:
            self.publisher.event("camera_back", {"camera": name})
        self._drops += max(seq - self._seq - 1, 0)
        self._seq, self._fault, self._sent_ns = seq, fault, time.monotonic_ns()
        return latency_ms
