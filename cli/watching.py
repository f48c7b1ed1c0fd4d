"""What `watch` and `demo` show."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import msgspec

from ..core.errors import RoadsceneError
from ..models.schema import canonical
from ..runtime.client.connection import Keys, Subscription
from ..runtime.messages import Frame, scenes_of
from .output import print_json

if TYPE_CHECKING:
    from rich.table import Table

_SILENT_S = 1.5
_REDRAW_S = 0.1


class Watcher:
    def __init__(self, endpoint: str, attributes: Sequence[str], keys: Keys | None = None) -> None:
        self.endpoint, self.attributes = endpoint, [canonical(name) for name in attributes]
        self.subscription = Subscription(endpoint, ["frame/"], keys)

    def print_json(self) -> None:
        """Each `scene` message on a line."""
        for frame in self._frames(lambda: True):
            for scene in scenes_of(frame) if frame else ():
                print_json(scene)

    def show(self, title: str, going: Callable[[], bool]) -> None:
        """A live table on a terminal. Elsewhere, a line for each change and the table at the end."""
        from rich.live import Live

        newest: dict[str, tuple[Frame, float]] = {}
        said: dict[str, str] = {}
        drawn = 0.0
        with Live(auto_refresh=False) as live:
            for frame in self._frames(going):
                if frame:
                    newest[frame.camera] = frame, time.monotonic()
                    line = frame.reason or " ".join(f"{a}={r.label or '?'}" for a, r in frame.attributes.items())
                    if not sys.stdout.isatty() and said.get(frame.camera) != line:
                        said[frame.camera] = line
                        print(f"{frame.camera}: {line}", flush=True)
                if time.monotonic() - drawn > _REDRAW_S:
                    drawn = time.monotonic()
                    live.update(_table(title, newest), refresh=True)

    def _frames(self, going: Callable[[], bool]) -> Iterator[Frame | None]:
        """Each frame with the wanted attributes, and None whenever the daemon is quiet."""
        heard, told = time.monotonic(), False
        while going():
            if not self.subscription.socket.poll(int(1000 * _REDRAW_S)):
                self.subscription.reconnect_if_silent()
                if not told and not sys.stdout.isatty() and time.monotonic() - heard > 2 * _SILENT_S:
                    told = True
                    print(f"waiting for a daemon at {self.endpoint}", file=sys.stderr)
                yield None
                continue
            message = self.subscription.read()
            if message is None:
                continue
            frame = msgspec.json.decode(message, type=Frame)
            if unknown := [name for name in self.attributes if name not in frame.attributes]:
                raise RoadsceneError(f"the daemon has no {unknown[0]!r}; use any of: {', '.join(frame.attributes)}")
            frame.attributes = {name: frame.attributes[name] for name in self.attributes or frame.attributes}
            heard, told = time.monotonic(), False
            yield frame


def _table(title: str, newest: dict[str, tuple[Frame, float]]) -> "Table":
    from rich.table import Table
    from rich.text import Text

    table = Table("camera", "attribute", "label", "confidence", "for", title=Text(title), min_width=66)
    table.caption = "waiting for the daemon"
    for camera, (frame, arrived) in sorted(newest.items()):
        silent = time.monotonic() - arrived > _SILENT_S + frame.interval_ms / 1000
        for attribute, reading in frame.attributes.items():
            if silent or reading.confidence is None or reading.since_ns is None:
                cells = [Text("stale" if silent else f"not valid: {frame.reason}", "red")]
            else:
                bar = f"{'█' * round(10 * reading.confidence):10} {reading.confidence:4.0%}"
                held = f"{(frame.captured_ns - reading.since_ns) / 1e9:.0f} s"
                cells = [Text(reading.label or "unsure", "bold" if reading.label else "dim"), bar, held]
            table.add_row(Text(camera), Text(attribute), *cells)
        if not silent:
            table.caption = Text(f"model {frame.model}, frame {frame.seq}, {frame.latency_ms:.0f} ms from capture")
    return table
