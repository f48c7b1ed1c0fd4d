"""The four topics."""

import logging
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable

import zmq

from ..messages import Event, Frame, Status, encode, scenes_of
from .logbook import Logbook
from .sockets import Curve, bind, open_socket, socket_file

log = logging.getLogger(__name__)

_WARNINGS = {"camera_lost", "trouble", "buffer_replaced", "factory_restored", "rollback"}
_WARNINGS |= {
    "labels_dropped",
    "ledger_rebuilt",
    "versions_pruned",
    "labels_set_aside",
    "load_failed",
    "labels_expired",
}

OnFrame = Callable[[Frame, object], None]  # a `frame` message, and the note that was pushed with its picture


class Publisher:
    """`event` may be called from any thread. The rest belongs to the frame loop."""

    def __init__(
        self, context: zmq.Context, endpoint: str, curve: Curve | None, wake: threading.Event, logbook: Logbook
    ) -> None:
        self.on_frame: OnFrame | None = None
        self.logbook = logbook
        self.socket = open_socket(context, zmq.PUB)
        if curve:
            curve.protect(self.socket)
        bind(self.socket, endpoint)
        if path := socket_file(endpoint):
            path.chmod(0o666)  # as with TCP on loopback, every user may read labels; its folder can narrow that
        self.endpoint = self.socket.get_string(zmq.LAST_ENDPOINT)
        self.run = uuid.uuid4().hex[:12]
        self.newest: dict[str, Frame] = {}
        self._wake = wake
        self._events: deque[Event] = deque(maxlen=1000)

    def frame(self, frame: Frame, note: object = None) -> None:
        """Sends the camera's `scene` topics and its `frame` topic."""
        for scene in scenes_of(frame):
            self.socket.send(encode(f"scene/{frame.camera}/{scene.attribute}", scene))
        self.socket.send(encode(f"frame/{frame.camera}", frame))
        self.newest[frame.camera] = frame
        if self.on_frame:
            self.on_frame(frame, note)

    def status(self, status: Status) -> None:
        self.socket.send(encode("status", status))

    def event(self, kind: str, detail: dict[str, object]) -> None:
        told = ", ".join(str(detail[key]) for key in ("camera", "part", "version", "reason") if key in detail)
        log.log(logging.WARNING if kind in _WARNINGS else logging.INFO, "%s: %s", kind.replace("_", " "), told)
        if kind in _WARNINGS:
            self.logbook.note(f"{kind}: {detail['part']}" if "part" in detail else kind, told)
        self._events.append(Event(kind, time.time(), detail))
        self._wake.set()

    def send_events(self) -> None:
        while self._events:
            self.socket.send(encode("event", self._events.popleft()))
