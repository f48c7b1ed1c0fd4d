"""The daemon's side of a change of model. The old one labels until the new one has passed its checks."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

import msgspec

from ...core.errors import NewProcessNeededError, RoadsceneError
from ..messages import Loaded, Outcome
from ..settings import DaemonSettings
from ..state import State
from ..troubles import SURVIVABLE, Troubles
from ..versions.install import tidy
from ..versions.line import Line
from ..versions.live_model import LiveModel
from . import switch
from .trial import try_out

_POLL_S = 0.1

T = TypeVar("T")


class Loader:
    def __init__(
        self, state: State, settings: DaemonSettings, troubles: Troubles, put_in_use: Callable[[LiveModel], None]
    ) -> None:
        """`put_in_use` returns once the frame loop has the model."""
        self.state, self.settings, self.troubles, self.put_in_use = state, settings, troubles, put_in_use
        self.loading: str | None = None  # the MODEL, or the version that a rollback goes to
        self._jobs: queue.Queue[tuple[Callable[[], Any], Future[Any]]] = queue.Queue()

    def load(self, model: str) -> Future[Loaded]:
        def job() -> Loaded:
            live, loaded = switch.load(
                self.state, model, self._make_ready, self.troubles.announce, self.settings.trusted_keys
            )
            self._finish(live, "model_loaded", loaded)
            return loaded

        return self._start(model, job)

    def go_back(self, line: Line, version: str | None) -> Future[Outcome]:
        def job() -> Outcome:
            live, outcome = switch.go_back(
                self.state, line, version, self._make_ready, self.troubles.announce, self.settings.trusted_keys
            )
            self._finish(live, "rollback", outcome)
            return outcome

        return self._start(line.current_name(), job)

    def refuse_if_busy(self) -> None:
        if self.loading:
            raise RoadsceneError(f"{self.loading} is being loaded; try again when that has finished")

    def run(self, stop: threading.Event) -> None:
        while not stop.is_set():
            with suppress(queue.Empty):
                self._perform(*self._jobs.get(timeout=_POLL_S))

    def _start(self, what: str, job: Callable[[], T]) -> Future[T]:
        """Only the control thread calls it."""
        self.refuse_if_busy()
        answer: Future[T] = Future()
        self.loading = what
        self._jobs.put((job, answer))
        return answer

    def _perform(self, job: Callable[[], Any], answer: Future[Any]) -> None:
        """Whoever asked gets an answer, whatever happens."""
        try:
            result = job()
        except Exception as error:
            reason = f"{self.loading} was not loaded, and the model in use goes on: {error}"
            self.loading = None
            self.troubles.announce("load_failed", {"reason": reason})
            answer.set_exception(RoadsceneError(reason))
            if isinstance(error, NewProcessNeededError):
                self.troubles.fatal = error
            if not isinstance(error, SURVIVABLE):
                raise
        else:
            self.loading = None
            answer.set_result(result)

    def _make_ready(self, line: Line) -> LiveModel:
        cameras = self.state.settings().cameras
        self.settings.smoothing.by_attribute(line.factory.manifest)  # which refuses settings that do not fit it
        try_out(line.factory, self.settings.backend, cameras)
        return LiveModel(line, self.settings, self.troubles, cameras)

    def _finish(self, live: LiveModel, event: str, detail: Loaded | Outcome) -> None:
        self.put_in_use(live)
        self.troubles.announce(event, msgspec.to_builtins(detail))
        with self.troubles.watching("state"):
            tidy(live.line, self.troubles.announce, [line.id for line in self.state.way_back()])
