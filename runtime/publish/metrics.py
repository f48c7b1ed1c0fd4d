"""The daemon's status as Prometheus metrics."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ...core.errors import RoadsceneError
from ..messages import Status

_MEANINGS = {
    "model_info": "The version in use.",
    "camera_valid": "1 while labels are valid.",
    "frames_total": "Frames captured.",
    "dropped_frames_total": "Frames not labelled.",
    "latency_seconds": "From capture to send, of recent frames.",
    "class_share": "Of the last ten minutes, by smoothed label.",
    "unsure_share": "Of the last ten minutes.",
    "unfamiliar_share": "Of the last ten minutes, of pictures unlike what the model has learned from.",
    "unrecognised_share": "Of the last ten minutes, of pictures that are no road scene.",
    "buffer_frames": "Frames in the buffer.",
    "buffer_labelled_frames": "Those with a label.",
    "buffer_bytes": "Their size.",
    "lost_labelled_frames_total": "Labelled frames that have left the buffer unasked.",
    "update_state": "What the updater is doing.",
    "last_update_time_seconds": "The newest outcome.",
    "trouble": "Parts that are at fault.",
}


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

        families: dict[str, Any] = {}
        for name, labels, value in _samples(self.status()):
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = families.setdefault(name, kind(f"roadscene_{name}", _MEANINGS[name], labels=list(labels)))
            family.add_metric(list(labels.values()), float(value))
        yield from families.values()


def _samples(status: Status) -> Iterator[tuple[str, dict[str, str], float]]:
    """Each one's metric, labels and value."""
    model = {"version": status.model, "backend": status.backend or "", "precision": status.precision or ""}
    yield "model_info", model, 1
    for name, camera in status.cameras.items():
        yield "camera_valid", {"camera": name}, camera.state == "ok"
        yield "frames_total", {"camera": name}, camera.frames
        yield "dropped_frames_total", {"camera": name}, camera.drops
        for percentile, milliseconds in camera.latency_ms.items():
            quantile = int(percentile.removeprefix("p")) / 100
            yield "latency_seconds", {"camera": name, "quantile": str(quantile)}, milliseconds / 1000
        shares = camera.shares
        for attribute, classes in shares.classes.items():
            own = {"camera": name, "attribute": attribute}
            yield "unsure_share", own, shares.unsure[attribute]
            yield from (("class_share", own | {"class": label}, share) for label, share in classes.items())
        if shares.unfamiliar is not None and shares.unrecognised is not None:
            yield "unfamiliar_share", {"camera": name}, shares.unfamiliar
            yield "unrecognised_share", {"camera": name}, shares.unrecognised
    yield "buffer_frames", {}, status.buffer.frames
    yield "buffer_labelled_frames", {}, status.buffer.labelled
    yield "buffer_bytes", {}, status.buffer.bytes
    yield "lost_labelled_frames_total", {"cause": "quota"}, status.losses.dropped_labelled
    yield "lost_labelled_frames_total", {"cause": "damage"}, status.losses.damaged_labelled
    yield "update_state", {"state": status.update.state}, 1
    if last := status.update.last:
        yield "last_update_time_seconds", {"outcome": last.outcome}, last.time
    for part in status.troubles:
        yield "trouble", {"part": part}, 1
