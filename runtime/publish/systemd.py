"""Telling systemd that the daemon is ready, and alive."""

import os
import socket
from contextlib import suppress


def notify(state: str) -> None:
    """systemd's `sd_notify`. It never waits, since the frame loop calls it."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.sendto(state.encode(), socket.MSG_DONTWAIT, "\0" + address[1:] if address[0] == "@" else address)
