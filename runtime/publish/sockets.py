"""The daemon's end of a ZeroMQ socket: binding without taking another's address, and CURVE."""

import socket as posix
from pathlib import Path

import zmq
import zmq.auth

from ...core.errors import RoadsceneError
from ..settings import CurveSettings

LINGER_MS = 300
MAX_MESSAGE_BYTES = 64 << 10


def open_socket(context: zmq.Context, kind: int) -> zmq.Socket:
    socket = context.socket(kind)
    socket.linger = LINGER_MS
    socket.maxmsgsize = MAX_MESSAGE_BYTES
    return socket


def socket_file(endpoint: str) -> Path | None:
    """The file of an IPC endpoint. TCP has none, nor has an abstract or a wildcard address."""
    if endpoint.startswith("ipc://") and not endpoint.startswith(("ipc://@", "ipc://*")):
        return Path(endpoint.removeprefix("ipc://"))
    return None


def bind(socket: zmq.Socket, endpoint: str) -> None:
    path = socket_file(endpoint)
    if path and path.exists():  # ZeroMQ would unlink whatever is there
        with posix.socket(posix.AF_UNIX) as probe:
            if not path.is_socket() or probe.connect_ex(str(path)) == 0:
                raise RoadsceneError(f"{endpoint} is in use; stop what holds it, or choose another endpoint")
    try:
        socket.bind(endpoint)
    except zmq.ZMQError as error:
        in_use = error.errno == zmq.EADDRINUSE
        mend = "stop what holds it, or choose another" if in_use else "write it like tcp://127.0.0.1:5556"
        raise RoadsceneError(f"cannot listen on {endpoint}: {zmq.strerror(error.errno or 0)}; {mend}") from error


class Curve:
    """Lets only the listed clients in, on the endpoints that a socket binds after `protect`."""

    def __init__(self, context: zmq.Context, settings: CurveSettings) -> None:
        from zmq.auth.thread import ThreadAuthenticator

        if not settings.secret_key or not settings.clients or not Path(settings.clients).is_dir():
            raise RoadsceneError("CURVE needs curve.secret_key, and curve.clients: a folder of the clients' .key files")
        try:
            self.public, self.secret = zmq.auth.load_certificate(settings.secret_key)
        except ValueError as error:
            raise RoadsceneError(f"{settings.secret_key} is not a ZeroMQ certificate") from error
        if self.secret is None:
            raise RoadsceneError(f"{settings.secret_key} holds no secret key; give the .key_secret file")
        self.authenticator = ThreadAuthenticator(context)
        self.authenticator.start()
        self.authenticator.configure_curve("*", settings.clients)

    def protect(self, socket: zmq.Socket) -> None:
        socket.curve_secretkey, socket.curve_publickey, socket.curve_server = self.secret, self.public, True
