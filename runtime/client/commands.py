"""Commanding a daemon over its control socket."""

import os
import socket as posix
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import zmq

from ...core.errors import RoadsceneError
from .. import messages
from ..messages import Deleted, Labelled, Loaded, Outcome, Status
from .connection import Keys, connect, milliseconds

CONTROL_SOCKET = "control.sock"
_MAY_BUILD_ENGINES = (messages.LoadRequest, messages.RollbackRequest)

T = TypeVar("T")


class Control:
    """Commands to a running daemon, by its state folder or by an endpoint. A refusal raises `RoadsceneError`."""

    def __init__(self, where: str | Path | None = None, *, keys: Keys | None = None, timeout_s: float = 30) -> None:
        self.where, self.keys, self.timeout_s = str(where or default_state()), keys, timeout_s

    def label(
        self,
        labels: Mapping[str, str | None],
        *,
        origin: str,
        camera: str | None = None,
        last_s: float | None = None,
        from_ns: int | None = None,
        to_ns: int | None = None,
        from_time: float | None = None,
        to_time: float | None = None,
    ) -> Labelled:
        """Labels the last seconds, a span of `captured_ns`, or one of Unix seconds. A class of None is "cannot tell".

        The label is on disk when this returns.
        """
        span = (last_s, from_ns, to_ns, from_time, to_time)
        return self.send(messages.LabelRequest(dict(labels), origin, camera, *span), Labelled)

    def withdraw(self, label_id: int) -> Labelled:
        return self.send(messages.WithdrawRequest(label_id), Labelled)

    def withdraw_batch(self, batch_id: int) -> Labelled:
        return self.send(messages.WithdrawRequest(batches=[batch_id]), Labelled)

    def withdraw_origin(self, origin: str) -> Labelled:
        return self.send(messages.WithdrawRequest(origins=[origin]), Labelled)

    def put_back(self, batch_id: int) -> None:
        """Lets updates learn from a batch that one of them set aside."""
        self.send(messages.PutBackRequest([batch_id]), dict)

    def parked(self, value: bool) -> None:
        self.send(messages.ParkedRequest(value), dict)

    def update(self) -> Outcome:
        """Runs one update, or joins the one that is running, and waits for as long as it takes."""
        return self.send(messages.UpdateRequest(), Outcome)

    def start_update(self) -> None:
        self.send(messages.UpdateRequest(wait=False), dict)

    def cancel_update(self) -> None:
        self.send(messages.CancelRequest(), dict)

    def rollback(self, version: str | None = None) -> Outcome:
        return self.send(messages.RollbackRequest(version), Outcome)

    def load(self, model: str | Path) -> Loaded:
        """Puts another model in use, and waits for that. A folder must be on the daemon's machine."""
        is_folder = isinstance(model, Path) or model not in ("starter", "starter-b")
        return self.send(messages.LoadRequest(str(Path(model).absolute() if is_folder else model)), Loaded)

    def pause(self) -> None:
        """From now until `resume`, the buffer keeps no frame, even after a restart. Labels are still published."""
        self.send(messages.PauseRequest(), dict)

    def resume(self) -> None:
        self.send(messages.ResumeRequest(), dict)

    def delete(self, *, camera: str | None = None, **span: Any) -> Deleted:
        """Deletes frames with their labels, from every file. The span is given as for `label`."""
        return self.send(messages.DeleteRequest(camera, **span), Deleted)

    def status(self) -> Status:
        return self.send(messages.StatusRequest(), Status)

    def send(self, request: messages.Request, reply_type: type[T]) -> T:
        with ExitStack() as stack:
            socket = stack.enter_context(connect(zmq.REQ, self._endpoint(stack), self.keys))
            socket.send(msgspec.json.encode(request))
            if request == messages.UpdateRequest() or isinstance(request, _MAY_BUILD_ENGINES):
                run = self.status().run
                while not socket.poll(1000):
                    if self.status().run != run:
                        raise RoadsceneError("the daemon restarted before it had answered; try again")
            if not socket.poll(milliseconds(self.timeout_s)):
                raise RoadsceneError(f"no daemon answered at {self.where} within {self.timeout_s:g} s")
            reply: dict[str, Any] = msgspec.json.decode(socket.recv())
        if not reply["ok"]:
            raise RoadsceneError(reply["error"])
        return msgspec.convert(reply, reply_type)

    def _endpoint(self, stack: ExitStack) -> str:
        if "://" in self.where:
            return self.where
        if not is_running(Path(self.where)):
            raise RoadsceneError(f"no daemon is running on {self.where}; start one with `roadscene run`")
        folder = os.open(self.where, os.O_PATH)
        stack.callback(os.close, folder)
        return short_path(folder)


def default_state() -> Path:
    import platformdirs

    return platformdirs.user_state_path("roadscene")


def is_running(state: Path) -> bool:
    """Whether a daemon listens on this state folder's control socket."""
    if not (state / CONTROL_SOCKET).exists():
        return False
    folder = os.open(state, os.O_PATH)
    try:
        with posix.socket(posix.AF_UNIX) as probe:
            return probe.connect_ex(short_path(folder).removeprefix("ipc://")) == 0
    finally:
        os.close(folder)


def short_path(folder: int) -> str:
    """The control socket through an open state folder, whose own path may be too long for a socket's address."""
    return f"ipc:///proc/self/fd/{folder}/{CONTROL_SOCKET}"
