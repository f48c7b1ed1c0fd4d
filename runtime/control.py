"""The control socket: one JSON request, one JSON reply."""

import os
import shutil
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import msgspec
import zmq

from ..models.errors import RoadsceneError
from . import messages
from .client.commands import short_path
from .learning.learner import Learner
from .learning.recorder import Recorder
from .settings import ControlSettings
from .sockets import Curve, bind, open_socket
from .state import State
from .threads import background
from .troubles import SURVIVABLE

_POLL_MS = 100
_OPERATIONS = "label, withdraw, parked, update, rollback, status"


class ControlServer:
    def __init__(self, context: zmq.Context, state: State, settings: ControlSettings, curve: Curve | None) -> None:
        self.socket = open_socket(context, zmq.ROUTER)
        self._folder = os.open(state.path, os.O_PATH)
        bind(self.socket, short_path(self._folder))
        state.control_socket.chmod(0o600)
        if settings.endpoint:
            self._bind_extra(settings.endpoint, settings.group, curve)
        elif settings.group:
            raise RoadsceneError("control.group needs a control.endpoint outside the state folder, which stays private")
        self._waiting: list[tuple[list[bytes], Future[Any]]] = []

    def running(
        self, recorder: Recorder, learner: Learner, status: Callable[[], messages.Status]
    ) -> AbstractContextManager[None]:
        self.recorder, self.learner, self.status = recorder, learner, status
        return background("control", self._serve)

    def _bind_extra(self, endpoint: str, group: str | None, curve: Curve | None) -> None:
        if not endpoint.startswith("ipc://") or endpoint.startswith("ipc://@"):  # no file's permissions guard it
            if not curve:
                raise RoadsceneError(
                    f"the control socket at {endpoint} needs CURVE keys; set [curve], or use ipc://PATH"
                )
            curve.protect(self.socket)
            return bind(self.socket, endpoint)
        path = Path(endpoint.removeprefix("ipc://"))
        bind(self.socket, endpoint)  # the daemon's umask makes it private from the start
        try:
            shutil.chown(path, group=group or os.getgid())
        except LookupError as error:
            raise RoadsceneError(f"control.group: there is no group {group!r}") from error
        path.chmod(0o660 if group else 0o600)

    def _serve(self, stop: threading.Event) -> None:
        while not stop.is_set():
            if self.socket.poll(_POLL_MS):
                *envelope, body = self.socket.recv_multipart()
                self._waiting.append((envelope, self._answer(body)))
            self._reply()
        self._reply()
        os.close(self._folder)

    def _reply(self) -> None:
        for entry in [entry for entry in self._waiting if entry[1].done()]:
            self._waiting.remove(entry)
            envelope, answer = entry
            error = answer.exception()
            reply = (
                {"ok": False, "error": str(error)} if error else {"ok": True, **msgspec.to_builtins(answer.result())}
            )
            self.socket.send_multipart([*envelope, msgspec.json.encode(reply)])

    def _answer(self, body: bytes) -> Future[Any]:
        """An update's answer comes later, and other requests are served meanwhile."""
        answer: Future[Any] = Future()
        try:
            result = self._perform(msgspec.json.decode(body, type=messages.Request))
            if isinstance(result, Future):
                return result
            answer.set_result(result)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            answer.set_exception(RoadsceneError(f"bad request: {error}; `op` is one of {_OPERATIONS}"))
        except SURVIVABLE as error:
            answer.set_exception(error)
        return answer

    def _perform(self, request: messages.Request) -> object:
        match request:
            case messages.LabelRequest():
                return self.recorder.label(request)
            case messages.WithdrawRequest():
                return self.recorder.buffer.withdraw(request.id)
            case messages.ParkedRequest():
                self.learner.parked = request.value
                return {"parked": request.value}
            case messages.UpdateRequest():
                outcome = self.learner.update_now()
                return outcome if request.wait else {"started": True}
            case messages.RollbackRequest():
                return self.learner.rollback(request.version)
            case messages.StatusRequest():
                self.learner.refresh()
                return self.status()
