"""`roadscene run`: cameras in, labels out."""

import logging
import threading
import time
from contextlib import ExitStack, suppress
from functools import partial

import numpy as np
import zmq

from ..core.errors import NewProcessNeededError
from ..core.threads import Errands, Loop, background
from ..engines.backend import CPU_NAMES
from ..engines.choice import refuse_unknown
from ..models.prepare import prepare
from .buffer.recorder import Recorder
from .capture.camera import Camera, Capture
from .capture.intake import PushedFeed
from .capture.live import LiveFeed
from .capture.playback import Playback
from .capture.problems import UNRECOGNISED, Problem
from .capture.sources import Opened, Read, cameras_of, frames
from .control.server import ControlServer, Parts
from .loading.loader import Loader
from .loading.switch import line_to_start_on
from .messages import Status, View
from .privacy.age_limit import AgeLimit
from .publish.channel import Channel
from .publish.logbook import Logbook
from .publish.metrics import serving_metrics
from .publish.publisher import OnFrame, Publisher
from .publish.sockets import Curve
from .publish.systemd import notify
from .settings import DaemonSettings, seconds_in
from .state import State
from .troubles import Troubles
from .updates.learner import Learner
from .updates.schedule import Schedule
from .versions.install import clear_half_written, tidy
from .versions.live_model import LiveModel

log = logging.getLogger(__name__)

TICK_S = 0.1
STATUS_EVERY_S = 1.0
REST_FOR_AN_UPDATE = 0.15  # of the time that the last frames took
LONGEST_REST_S = 0.3
BACKEND_FAILED = Problem("backend_failed", "the model could not run; see the `backend` trouble")


class Daemon:
    def __init__(
        self, settings: DaemonSettings, stop: threading.Event, read: Read = frames, on_frame: OnFrame | None = None
    ) -> None:
        self.settings, self.stop, self.read, self.on_frame = settings, stop, read, on_frame
        self.wake, self.started = threading.Event(), threading.Event()
        self.pushed: dict[str, PushedFeed] = {}
        self.channels: dict[str, Channel] = {}
        self._errands = Errands(self.wake)

    def run(self) -> None:
        """Until `stop` is set, or every recording has ended."""
        sources = cameras_of(self.settings)
        with ExitStack() as stack:
            self._start(sources, stack)
            self.started.set()
            notify("READY=1")
            stack.callback(self._errands.close)
            self._frame_loop()
            notify("STOPPING=1")
        for channel in self.channels.values():
            if channel.camera.failure:
                raise channel.camera.failure

    def status(self) -> Status:
        now_ns = time.monotonic_ns()
        return Status(
            running=True,
            run=self.publisher.run,
            model=self.model.version,
            backend=self.model.backend.name,
            precision=self.model.backend.precision,
            buffer=self.learner.summary.buffer,
            losses=self.learner.summary.losses,
            update=self.learner.status,
            cameras={name: channel.status(now_ns) for name, channel in self.channels.items()},
            troubles=self.troubles.current.copy(),
            release=self.model.line.factory.manifest.release,
            loading=self.loader.loading,
            paused=self.recorder.is_paused,
        )

    def view(self, camera: str | None) -> View:
        jpeg = self.channels[camera].camera.preview() if camera in self.channels else None
        return View(self.status(), self.publisher.newest.copy(), jpeg)

    def _frame_loop(self) -> None:
        cameras = [channel.camera for channel in self.channels.values()]
        status_due = time.monotonic()
        while not self.stop.is_set() and not all(camera.ended for camera in cameras):
            for channel in self.channels.values():
                channel.tick(time.monotonic_ns(), self.model.version)
            if time.monotonic() >= status_due:
                self.publisher.status(self.status())
                notify("WATCHDOG=1")
                status_due = time.monotonic() + STATUS_EVERY_S
            self.wake.wait(TICK_S)
            self.wake.clear()
            started_s = time.monotonic()
            self._label_newest(cameras)
            self._leave_room_for_an_update(time.monotonic() - started_s)
            self._errands.run()
            self.publisher.send_events()
            if self.troubles.fatal:
                raise NewProcessNeededError(
                    f"{self.troubles.fatal}; only a new process can mend that, so this one ends"
                )

    def _label_newest(self, cameras: list[Camera]) -> None:
        captures = [capture for camera in cameras if (capture := camera.take())]
        usable = [capture for capture in captures if not capture.fault]
        labelled = bool(usable) and self._label(usable)
        for capture in captures:
            if capture.fault or not labelled:
                self.channels[capture.camera].refuse(capture, capture.fault or BACKEND_FAILED, self.model.version)

    def _label(self, captures: list[Capture]) -> bool:
        """False if the back end failed."""
        labelled = False
        with self.troubles.watching("backend"):
            frames = np.stack([self._fitted(capture.frame) for capture in captures])
            inference = self.model(frames, [capture.camera for capture in captures])
            self.recorder.see(captures)  # first, so that a subscriber can label any frame that it has heard of
            for row, (capture, (familiar, is_road)) in enumerate(zip(captures, inference.recognitions)):
                channel = self.channels[capture.camera]
                distance = None if inference.distances is None else float(inference.distances[row])
                if is_road or not self.settings.camera.refuse_unrecognised:
                    channel.label(capture, inference.probs[row].tolist(), familiar, inference.version, distance)
                else:
                    channel.refuse(capture, UNRECOGNISED, inference.version, distance)
            labelled = True
            self.recorder.offer(captures, inference.probs, inference.fetch_features)
        return labelled

    def _fitted(self, frame: np.ndarray) -> np.ndarray:
        """A frame that was on its way during a load has the size of the old model's input."""
        size = self.model.line.factory.architecture.size
        return frame if len(frame) == size else prepare(frame, size)

    def _put_in_use(self, model: LiveModel) -> None:
        def between_two_frames() -> LiveModel:
            old, self.model, self.learner.model = self.model, model, model
            self.recorder.model, self.recorder.features_key = model.line.factory, model.backend.features_key
            for channel in self.channels.values():
                channel.change_model(model.line.factory.manifest)
            return old  # so that its engines are freed on the caller's thread

        self._errands.ask(between_two_frames)
        self._note_unused_gpu()

    def _compute_features(self, frame: np.ndarray) -> tuple[str, np.ndarray]:
        return self._errands.ask(
            lambda: (self.model.backend.features_key, self.model.backend.trunk(self._fitted(frame)[None])[0])
        )

    def _leave_room_for_an_update(self, worked_s: float) -> None:
        """An update gives way to the frame loop, so on a CPU that labelling fills, it would never finish."""
        if self.learner.is_working and self.model.backend.name in CPU_NAMES:
            self.stop.wait(min(REST_FOR_AN_UPDATE * worked_s, LONGEST_REST_S))

    def _start(self, sources: list[Opened], stack: ExitStack) -> None:
        """Whatever can be refused quickly comes first, and nothing in the state folder changes before its lock."""
        settings = self.settings
        refuse_unknown(settings.backend)
        schedule = Schedule(settings.update)
        if settings.buffer.max_age is not None:
            seconds_in(settings.buffer.max_age)
        state = stack.enter_context(State.claim(settings.state))
        control = self._open_sockets(state, stack)
        self._load_model(state, [opened.source.camera for opened in sources])

        buffer = state.buffer(settings.buffer)
        self.recorder = Recorder(buffer, self.model.line.factory, self.model.backend.features_key, self.troubles)
        self.recorder.is_paused, self.recorder.compute_features = state.is_paused, self._compute_features
        self.learner = Learner(state, buffer, self.model, schedule, self.troubles)
        self.loader = Loader(state, settings, self.troubles, self._put_in_use)
        feeds = {f"camera {opened.source.camera}": self._add_camera(opened) for opened in sources}
        loops: dict[str, Loop] = {name: feed for name, feed in feeds.items() if feed}
        loops["recorder"] = self.recorder.run
        loops["buffer check"] = self.recorder.check_now_and_then
        loops["learner"] = self.learner.run
        loops["loader"] = self.loader.run
        loops["logbook"] = partial(self.publisher.logbook.run, self.troubles)
        loops["age limit"] = AgeLimit(state, buffer, self.troubles).run
        parts = Parts(self.recorder, self.learner, self.loader, self.publisher.logbook, self.status, self.view)
        loops["control"] = partial(control.serve, parts)
        stack.enter_context(background(loops, on_crash=self.troubles.report))
        if settings.metrics:
            stack.enter_context(serving_metrics(settings.metrics, self.status))
        choice = f"{self.model.backend}, chosen by auto" if settings.backend == "auto" else self.model.backend
        log.info("model %s on %s; publishing on %s", self.model.version, choice, self.publisher.endpoint)

    def _open_sockets(self, state: State, stack: ExitStack) -> ControlServer:
        settings = self.settings
        context = zmq.Context()
        stack.callback(context.destroy)
        curve = None
        if settings.curve.secret_key or settings.curve.clients:
            curve = Curve(context, settings.curve)
            stack.callback(curve.authenticator.stop)
        its_curve = curve if settings.curve.publisher else None
        self.publisher = Publisher(context, settings.publish, its_curve, self.wake, Logbook(state.logbook))
        self.publisher.on_frame = self.on_frame
        stack.callback(self.publisher.send_events)
        self.troubles = Troubles(self.publisher.event)
        return ControlServer(context, state, settings.control, curve, self.troubles)

    def _load_model(self, state: State, cameras: list[str]) -> None:
        announce = self.publisher.event
        line, is_resumed = line_to_start_on(state, self.settings, announce)
        with suppress(OSError):  # `status` will name a ledger that cannot be read
            if report := line.repair():
                announce("ledger_rebuilt", {"reason": report})
        self.model = LiveModel(line, self.settings, self.troubles, len(cameras))
        self._note_unused_gpu()
        with self.troubles.watching("state"):
            state.remember(line, self.settings, cameras, is_resumed)
            clear_half_written(line)
            tidy(line, announce, [earlier.id for earlier in state.way_back()])

    def _note_unused_gpu(self) -> None:
        if self.model.backend.unused_gpu:
            self.troubles.report("gpu", self.model.backend.unused_gpu)
        else:
            self.troubles.clear("gpu")

    def _add_camera(self, opened: Opened) -> Loop | None:
        """Returns the loop that feeds it, unless its frames are pushed."""
        source, factory = opened.source, self.model.line.factory
        camera = Camera(source, factory.architecture.size, self.settings, self.wake)
        self.channels[camera.name] = Channel(camera, factory.manifest, self.settings.smoothing, self.publisher)
        if source.kind == "pushed":
            self.pushed[camera.name] = PushedFeed(camera)
            return None
        return (LiveFeed(camera) if source.live else Playback(camera, opened, self.read, self.settings.loop)).run
