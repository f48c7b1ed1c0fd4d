"""A client's end of a socket."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import zmq

from ...core.errors import RoadsceneError
from ..messages import DEFAULT_ENDPOINT, payload

SILENCE_S = 3.0  # a daemon sends its status every second
_HEARTBEAT = b"status "


class Keys(NamedTuple):
    """For CURVE: the daemon's `.key` file, and this client's `.key_secret` file."""

    server: str | Path
    client: str | Path


def connect(kind: int, endpoint: str, keys: Keys | None = None) -> zmq.Socket:
    socket = zmq.Context.instance().socket(kind)
    socket.linger = 0
    try:
        if keys:
            from zmq.auth import load_certificate

            socket.curve_serverkey = load_certificate(keys.server)[0]
            socket.curve_publickey, socket.curve_secretkey = load_certificate(keys.client)
        socket.connect(endpoint)
    except (zmq.ZMQError, ValueError, TypeError) as error:
        socket.close()
        mend = "check the key files" if keys else f"write it like {DEFAULT_ENDPOINT}"
        raise RoadsceneError(f"cannot connect to {endpoint}: {error}; {mend}") from error
    return socket


class Subscription:
    """A SUB socket that connects again when its daemon falls silent. A host that loses power closes no connection.

    The daemon's status is the heartbeat. ZeroMQ's own heartbeats abort the process of a subscriber that has stopped
    reading, if the publisher then goes away.
    """

    def __init__(self, endpoint: str, topics: Sequence[str], keys: Keys | None = None) -> None:
        self.endpoint = endpoint
        self.socket = connect(zmq.SUB, endpoint, keys)
        for topic in (*topics, _HEARTBEAT):
            self.socket.subscribe(topic)
        self._heard_at = time.monotonic()

    def read(self) -> bytes | None:
        """The JSON of the message that is waiting. None if that is a heartbeat."""
        message = self.socket.recv()
        self._heard_at = time.monotonic()
        return None if message.startswith(_HEARTBEAT) else payload(message)

    def reconnect_if_silent(self) -> None:
        """Call it when no message is waiting."""
        if self.endpoint.startswith("tcp://") and time.monotonic() - self._heard_at > SILENCE_S:
            with suppress(zmq.ZMQError):  # a connection that was refused its keys has gone already
                self.socket.disconnect(self.endpoint)
            self.socket.connect(self.endpoint)
            self._heard_at = time.monotonic()


def milliseconds(seconds: float) -> int:
    return math.ceil(1000 * seconds)
