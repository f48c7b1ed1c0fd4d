"""Receiving labels, blocking or with asyncio."""

import math
import time
from collections.abc import AsyncIterator, Generator, Iterator, Sequence

import msgspec
import zmq

from ...core.errors import RoadsceneError
from ...models.schema import canonical
from ..messages import DEFAULT_ENDPOINT, Scene
from .connection import Keys, Subscription, milliseconds

USUAL_MAX_AGE_S = 0.5

_LOCAL = ("ipc://", "inproc://", "tcp://127.", "tcp://localhost:", "tcp://[::1]")
_LONGEST_WAIT_S = 1.0  # between two looks at whether the daemon has fallen silent
_QUIET_NS = 3_000_000  # a message that follows this much silence was not waiting in any buffer


class _Receiver:
    def __init__(
        self,
        endpoint: str = DEFAULT_ENDPOINT,
        attributes: Sequence[str] = (),
        *,
        camera: str | None = None,
        keys: Keys | None = None,
        same_host: bool | None = None,
    ) -> None:
        """By default every attribute of every camera. Give `same_host=False` where loopback is a tunnel."""
        self._attributes = {canonical(name) for name in ([attributes] if isinstance(attributes, str) else attributes)}
        self._camera = camera and canonical(camera)
        prefix = f"scene/{self._camera}/" if camera else "scene/"
        topics = [f"{prefix}{name} " for name in self._attributes] if camera and self._attributes else [prefix]
        self._subscription = Subscription(endpoint, topics, keys)
        self._socket = self._subscription.socket
        self._same_host = endpoint.startswith(_LOCAL) if same_host is None else same_host
        self._decode = msgspec.json.Decoder(Scene).decode
        self._newest: dict[tuple[str, str], Scene] = {}
        self._run, self._offset_ns = "", math.inf  # from the daemon's clock to this one

    def close(self) -> None:
        self._socket.close()

    def age_s(self, scene: Scene) -> float:
        """Since capture. On another host it goes by the quickest arrival seen, and is infinite until there is one."""
        if not self._same_host and (scene.run != self._run or self._offset_ns == math.inf):
            return math.inf
        age_ns = time.monotonic_ns() - scene.captured_ns - (0 if self._same_host else self._offset_ns)
        return age_ns / 1e9 if age_ns >= 0 else math.inf

    def _read(self, waited_ns: int) -> Scene | None:
        message = self._subscription.read()
        if message is None:
            return None
        scene = self._decode(message)
        if scene.run != self._run:
            self._run, self._offset_ns = scene.run, math.inf
        if waited_ns >= _QUIET_NS:  # the allowance lets the two clocks drift apart
            arrival_ns = time.monotonic_ns() - scene.captured_ns - scene.latency_ms * 1e6
            self._offset_ns = min(self._offset_ns + waited_ns / 1000, arrival_ns)
        if self._attributes and scene.attribute not in self._attributes:
            return None
        self._newest[scene.camera, scene.attribute] = scene
        return scene

    # The two searches yield how long to wait for a message, and are sent whether one came.

    def _next(self, timeout_s: float | None) -> Generator[float, bool, Scene | None]:
        deadline = math.inf if timeout_s is None else time.monotonic() + timeout_s
        while True:
            before_ns = time.monotonic_ns()
            left_s = max(deadline - time.monotonic(), 0)
            if (yield min(left_s, _LONGEST_WAIT_S)):
                if scene := self._read(time.monotonic_ns() - before_ns):
                    return scene
                continue
            self._subscription.reconnect_if_silent()
            if left_s <= _LONGEST_WAIT_S:
                return None

    def _latest(
        self, attribute: str, max_age_s: float | None, camera: str | None, wait_s: float
    ) -> Generator[float, bool, Scene | None]:
        key = (canonical(camera) if camera else self._camera or "front", canonical(attribute))
        if (self._attributes and key[1] not in self._attributes) or self._camera not in (None, key[0]):
            raise RoadsceneError(f"this subscriber does not take scene/{key[0]}/{key[1]}")
        deadline = time.monotonic() + wait_s
        while True:
            while self._socket.poll(0):
                self._read(0)
            self._subscription.reconnect_if_silent()
            if scene := self._newest.get(key):
                allowed_s = USUAL_MAX_AGE_S + scene.interval_ms / 1000 if max_age_s is None else max_age_s
                if self.age_s(scene) <= allowed_s:
                    return scene
            left_s = deadline - time.monotonic()
            if left_s <= 0 or not (yield from self._next(left_s)):
                return None


class Subscriber(_Receiver):
    """Iterate over every message, or ask for the latest. It belongs to one thread."""

    def __enter__(self) -> "Subscriber":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Scene]:
        while scene := self.receive():
            yield scene

    def receive(self, timeout_s: float | None = None) -> Scene | None:
        return self._follow(self._next(timeout_s))

    def latest(
        self, attribute: str, max_age_s: float | None = None, *, camera: str | None = None, wait_s: float = 0.5
    ) -> Scene | None:
        """The newest message if it is fresh, or else the next to come within `wait_s`. None means stale.

        By default a message is fresh for half a second, plus the interval of a camera that has a rate.
        """
        return self._follow(self._latest(attribute, max_age_s, camera, wait_s))

    def _follow(self, search: Generator[float, bool, Scene | None]) -> Scene | None:
        try:
            wait_s = next(search)
            while True:
                wait_s = search.send(bool(self._socket.poll(milliseconds(wait_s))))
        except StopIteration as end:
            return end.value


class AsyncSubscriber(_Receiver):
    """`Subscriber` for asyncio."""

    async def __aenter__(self) -> "AsyncSubscriber":
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    async def __aiter__(self) -> AsyncIterator[Scene]:
        while scene := await self.receive():
            yield scene

    async def receive(self, timeout_s: float | None = None) -> Scene | None:
        return await self._follow(self._next(timeout_s))

    async def latest(
        self, attribute: str, max_age_s: float | None = None, *, camera: str | None = None, wait_s: float = 0.5
    ) -> Scene | None:
        return await self._follow(self._latest(attribute, max_age_s, camera, wait_s))

    async def _follow(self, search: Generator[float, bool, Scene | None]) -> Scene | None:
        from zmq.asyncio import Poller

        poller = Poller()
        poller.register(self._socket, zmq.POLLIN)
        try:
            wait_s = next(search)
            while True:
                wait_s = search.send(bool(await poller.poll(milliseconds(wait_s))))
        except StopIteration as end:
            return end.value
