"""The daemon's side of a live camera: it keeps a reader process going, and hands on what that reports."""

import logging
import math
import os
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path

import msgspec
import numpy as np

from ...core.processes import module_command
from . import problems
from .camera import Camera
from .problems import Problem
from .reader import PREVIEW, Alive, Job, Picture, Report, retry_delay_s

log = logging.getLogger(__name__)

FIRST_FRAME_WITHIN_S = 25.0  # some cameras take 10 s to answer, and as long again to send a key frame
NEXT_FRAME_WITHIN_S = 2.0  # beyond camera.stall_s
THAW_AFTER_S = 8.0  # opening it again often thaws a frozen camera
STEADY_S = 10.0  # a reader that lasted this long is replaced without delay
_POLL_S = 0.1
_RELEASE_WITHIN_S = 0.3

# The reader keeps its libraries' messages to itself, and reads the cause of a failure from them.
_READER_ENVIRONMENT = {"OPENCV_FFMPEG_LOGLEVEL": "16", "OPENCV_LOG_LEVEL": "WARNING", "PYTHONUNBUFFERED": "1"}
# By default FFmpeg studies a stream for seconds, and the frames that it then gives are that old.
_FFMPEG_OPTIONS = {"OPENCV_FFMPEG_CAPTURE_OPTIONS": "rtsp_transport;tcp|fpsprobesize;0|max_ts_probe;0"}

_decode_report = msgspec.msgpack.Decoder(Report).decode


class LiveFeed:
    def __init__(self, camera: Camera) -> None:
        self.camera = camera
        self.job = Job(camera.source, str(Path.cwd()), camera.size, camera.own_settings, camera.settings.stall_s)
        # A pipe has no connection to mend, and closing it would end the program that writes to it.
        self._is_pipe = camera.source.kind == "device" and Path(camera.source.address).is_fifo()

    def run(self, stop: threading.Event) -> None:
        failures = 0
        while not stop.is_set():
            started = time.monotonic()
            try:
                with _reader_process() as reader:
                    reader.send_bytes(msgspec.msgpack.encode(self.job))
                    self._follow(reader, stop)
            except OSError as error:
                self._note(problems.no_signal(f"the process that reads it failed ({error}), and is being replaced"))
            failures = 0 if time.monotonic() - started > STEADY_S else failures + 1
            stop.wait(retry_delay_s(failures))

    def _follow(self, reader: Connection, stop: threading.Event) -> None:
        """Until the reader hangs, the picture has long been frozen, or the daemon stops."""
        started, asked_for_preview = time.monotonic(), False
        deadline = started + FIRST_FRAME_WITHIN_S
        while not stop.is_set():
            if not reader.poll(_POLL_S):
                if time.monotonic() > deadline and not self._is_pipe:
                    self._note(problems.SILENT if self.camera.problem is None else problems.NO_ANSWER)
                    return
                continue
            report = _decode_report(reader.recv_bytes())
            if isinstance(report, Picture):
                self._deliver(report)
                asked_for_preview &= report.preview is None
            elif isinstance(report, Alive):
                self.camera.seen_ns = report.captured_ns
            elif isinstance(report, Problem):
                self._note(report)
            is_streaming = isinstance(report, Picture | Alive)
            patience_s = self.camera.settings.stall_s + NEXT_FRAME_WITHIN_S if is_streaming else FIRST_FRAME_WITHIN_S
            deadline = time.monotonic() + patience_s
            if self.camera.wants_preview and not asked_for_preview:
                reader.send_bytes(PREVIEW)
                asked_for_preview = True
            if self.job.size != self.camera.size:
                self.job.size = self.camera.size
                reader.send_bytes(str(self.job.size).encode())
            if min(self.camera.unchanged_s, time.monotonic() - started) > self.camera.settings.frozen_s + THAW_AFTER_S:
                self.camera.problem = problems.FROZEN
                return

    def _deliver(self, picture: Picture) -> None:
        size = math.isqrt(len(picture.pixels) // 3)
        frame = np.frombuffer(picture.pixels, np.uint8).reshape(size, size, 3)
        self.camera.resolution = picture.width, picture.height
        self.camera.deliver(frame, picture.captured_ns, picture.dropped)
        if picture.preview:
            self.camera.offer_preview(picture.preview)

    def _note(self, problem: Problem) -> None:
        if problem != self.camera.problem:
            log.warning("camera %s: %s", self.camera.name, problem.detail)
        if problem == problems.LATE:
            self.job.one_thread = False
        self.camera.problem = problem


@contextmanager
def _reader_process() -> Iterator[Connection]:
    """It inherits this process's input files, since the camera may be /dev/stdin."""
    ours, theirs = Pipe()
    with theirs:
        process = subprocess.Popen(
            module_command(f"{__package__}.reader"),
            stdout=theirs.fileno(),
            env=_FFMPEG_OPTIONS | os.environ | _READER_ENVIRONMENT,
            cwd=os.sep,
            close_fds=False,
        )
    try:
        with ours, suppress(EOFError, ConnectionError):  # once it is closed, the reader releases its camera
            yield ours
    finally:
        with suppress(subprocess.TimeoutExpired):
            process.wait(_RELEASE_WITHIN_S)
        crashed = bool(process.returncode)
        process.kill()
        process.wait()
    if crashed:
        raise ChildProcessError(f"it ended with status {process.returncode}")
