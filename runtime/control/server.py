"""The control socket: one JSON request, one JSON reply."""

import logging
import os
import shutil
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

import msgspec
import zmq

from ...core.errors import RoadsceneError
from .. import messages
from ..buffer.recorder import Recorder
from ..client.commands import short_path
from ..loading.loader import Loader
from ..loading.switch import earlier_line_for
from ..privacy.erasing import erase_span
from ..publish.logbook import Logbook
from ..publish.sockets import Curve, bind, open_socket, socket_file
from ..settings import ControlSettings
from ..state import State
from ..troubles import SURVIVABLE, Troubles
from ..updates.learner import Learner

log = logging.getLogger(__name__)

_POLL_MS = 100
_OPERATIONS = "label, withdraw, put_back, parked, update, cancel, rollback, load, pause, resume, delete, status"


class Parts(NamedTuple):
    """What requests are put to."""

    recorder: Recorder
    learner: Learner
    loader: Loader
    logbook: Logbook
    status: Callable[[], messages.Status]
    view: Callable[[str | None], messages.View]


class _Waiting(NamedTuple):
    socket: zmq.Socket
    envelope: list[bytes]
    answer: Future[Any]


class ControlServer:
    """The state folder's socket is its owner's alone. A second may be shared, and never shows a picture."""

    def __init__(
        self, context: zmq.Context, state: State, settings: ControlSettings, curve: Curve | None, troubles: Troubles
    ) -> None:
        self.state, self.troubles = state, troubles
        self._private, self._shared = open_socket(context, zmq.ROUTER), open_socket(context, zmq.ROUTER)
        self._folder = os.open(state.path, os.O_PATH)
        self._bind_private()
        if settings.endpoint:
            self._bind_shared(settings.endpoint, settings.group, curve)
        elif settings.group:
            raise RoadsceneError("control.group needs a control.endpoint outside the state folder, which stays private")
        self._waiting: list[_Waiting] = []

    def _bind_private(self) -> None:
        """A folder that is full or read-only may mend, and labels must not wait for that."""
        with self.troubles.watching("control"):
            if not os.access(self.state.path, os.W_OK):
                raise RoadsceneError(f"{self.state.path} is read-only, so it has no control socket")
            self.state.hold()
            bind(self._private, short_path(self._folder))
            self.state.control_socket.chmod(0o600)

    def _bind_shared(self, endpoint: str, group: str | None, curve: Curve | None) -> None:
        path = socket_file(endpoint)
        if path is None:  # no file's permissions guard it
            if not curve:
                raise RoadsceneError(
                    f"the control socket at {endpoint} needs CURVE keys; set [curve], or use ipc://PATH"
                )
            curve.protect(self._shared)
            return bind(self._shared, endpoint)
        bind(self._shared, endpoint)  # the daemon's umask makes it private from the start
        try:
            shutil.chown(path, group=group or os.getgid())
        except LookupError as error:
            raise RoadsceneError(f"control.group: there is no group {group!r}") from error
        path.chmod(0o660 if group else 0o600)

    def serve(self, parts: Parts, stop: threading.Event) -> None:
        poller = zmq.Poller()
        for socket in (self._private, self._shared):
            poller.register(socket, zmq.POLLIN)
        while not stop.is_set():
            if "control" in self.troubles.current:
                self._bind_private()
            for socket, _ in poller.poll(_POLL_MS):
                *envelope, body = socket.recv_multipart()
                self._waiting.append(_Waiting(socket, envelope, self._answer(parts, body, socket is self._private)))
            self._reply()
        self._reply()
        os.close(self._folder)

    def _reply(self) -> None:
        for entry in [entry for entry in self._waiting if entry.answer.done()]:
            self._waiting.remove(entry)
            if error := entry.answer.exception():
                reply = {"ok": False, "error": str(error)}
            else:
                reply = {"ok": True, **msgspec.to_builtins(entry.answer.result())}
            entry.socket.send_multipart([*entry.envelope, msgspec.json.encode(reply)])

    def _answer(self, parts: Parts, body: bytes, owner: bool) -> Future[Any]:
        """An update's answer comes later, and other requests are served meanwhile."""
        answer: Future[Any] = Future()
        try:
            result = self._perform(parts, msgspec.json.decode(body, type=messages.Request), owner)
            if isinstance(result, Future):
                return result
            answer.set_result(result)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            answer.set_exception(RoadsceneError(f"bad request: {error}; `op` is one of {_OPERATIONS}"))
        except SURVIVABLE as error:
            answer.set_exception(error)
        except Exception as error:  # a bug, of any kind: the client must not be left waiting
            log.exception("a control request failed")
            self.troubles.report("control thread", f"a request failed: {error!r}")
            answer.set_exception(error)
        return answer

    def _perform(self, parts: Parts, request: messages.Request, owner: bool) -> object:
        recorder, learner, loader, logbook, status, view = parts
        match request:
            case messages.LabelRequest():
                return recorder.label(request)
            case messages.WithdrawRequest():
                return recorder.buffer.withdraw(request)
            case messages.PutBackRequest():
                return {"batches": sum(learner.line.put_back(batch) for batch in request.batches)}
            case messages.CancelRequest():
                learner.cancel()
                return {}
            case messages.ParkedRequest():
                learner.parked = request.value
                return {"parked": request.value}
            case messages.UpdateRequest():
                outcome = learner.update_now()
                return outcome if request.wait else {"started": True}
            case messages.RollbackRequest():
                loader.refuse_if_busy()
                if earlier := earlier_line_for(self.state, request.version):
                    return loader.go_back(earlier, request.version)
                return learner.rollback(request.version)
            case messages.LoadRequest():
                return loader.load(request.model)
            case messages.PauseRequest():
                recorder.pause()  # first, since a full disk must not keep it recording
                self.state.set_paused(True)
                return {"paused": True}
            case messages.ResumeRequest():
                self.state.set_paused(False)
                recorder.is_paused = False
                return {"paused": False}
            case messages.DeleteRequest():
                recorder.forget_recent()
                return erase_span(self.state, recorder.buffer, request)
            case messages.SaveLogbookRequest():
                logbook.save()
                return {}
            case messages.StatusRequest():
                learner.refresh()
                return status()
            case messages.ViewRequest():
                if not owner:
                    raise RoadsceneError("only the state folder's own socket shows pictures")
                return view(request.picture_of)
