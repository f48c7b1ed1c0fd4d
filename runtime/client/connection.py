"""A client's end of a socket."""

import math
from pathlib import Path
from typing import NamedTuple

import zmq

from ...models.errors import RoadsceneError
from ..messages import DEFAULT_ENDPOINT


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


def milliseconds(seconds: float | None) -> int | None:
    return None if seconds is None else math.ceil(1000 * seconds)
