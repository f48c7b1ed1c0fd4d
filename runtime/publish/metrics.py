"""The daemon's status as Prometheus metrics."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ...core.errors import RoadsceneError
from ..messages import Status


@contextmanager
def serving_metrics(address: str, status: Callable[[], Status]) -> Iterator[None]:
    """Prometheus metrics, made from the status at each scrape."""
    from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server

    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    collector: Any = _Collector(status)
    registry.register(collector)
    host, _, port = address.rpartition(":")
    try:
        server, _ = start_http_server(int(port), host.strip("[]") or "127.0.0.1", registry)
    except (OSError, ValueError, OverflowError) as error:
        raise RoadsceneError(f"cannot serve metrics on {address!r} ({error}); write it like 127.0.0.1:9556") from error
    try:
        yield
    finally:
        server.server_close()


class _Collector:
    def __init__(self, status: Callable[[], Status]) -> None:
        self.status = status

    def collect(self) -> Iterator[Any]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        now = self.status()
        cameras, last = now.cameras.items(), now.update.last
        latencies = {(n, f"0.{p[1:]}".rstrip("0")): ms / 1000 for n, c in cameras for p, ms in c.latency_ms.items()}
        model = (now.model, now.backend or "", now.precision or "")
        for name, meaning, labels, values in (
            ("model_info", "The version in use.", ["version", "backend", "precision"], {model: 1}),
            ("camera_valid", "1 while labels are valid.", ["camera"], {(n,): c.state == "ok" for n, c in cameras}),
            ("frames_total", "Frames captured.", ["camera"], {(n,): c.frames for n, c in cameras}),
            ("dropped_frames_total", "Frames not labelled.", ["camera"], {(n,): c.drops for n, c in cameras}),
            ("latency_seconds", "From capture to send, of recent frames.", ["camera", "quantile"], latencies),
            ("buffer_frames", "Frames in the buffer.", [], {(): now.buffer.frames}),
            ("buffer_labelled_frames", "Those with a label.", [], {(): now.buffer.labelled}),
            ("buffer_bytes", "Their size.", [], {(): now.buffer.bytes}),
            ("update_state", "What the updater is doing.", ["state"], {(now.update.state,): 1}),
            (
                "last_update_time_seconds",
                "The newest outcome.",
                ["outcome"],
                {(last.outcome,): last.time} if last else {},
            ),
            ("trouble", "Parts that are at fault.", ["part"], {(part,): 1 for part in now.troubles}),
        ):
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(f"roadscene_{name}", meaning, labels=labels)
            for key, value in values.items():
                family.add_metric(key, float(value))
            yield family
