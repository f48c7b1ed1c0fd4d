"""The process that reads one live camera, and what it says to the daemon.

A process of its own can be killed when a driver hangs, and takes nothing with it when a decoder crashes. A Jetson's CSI
camera also needs a new process once its Argus service has restarted.
"""

import os
import sys
import time
from contextlib import closing, suppress
from multiprocessing.connection import Connection

import msgspec

from ...core.processes import die_with_parent
from ..settings import OneCameraSettings
from . import problems
from .mount import Mount
from .pace import Pace
from .problems import Problem
from .sources import Source
from .stream import Stream

FIRST_RETRY_S, LONGEST_RETRY_S = 0.1, 2.0
TRIES_PER_PROCESS = 15
BEHIND_S = 0.1  # a frame this old has newer ones behind it, so it is passed over unless one is overdue
OVERDUE_S = 0.2
ALIVE_EVERY_S = 0.1
LATE_FOR_S = 1.0  # then the queue is dropped, by connecting again
PREVIEW = b"preview"  # the daemon asks for one, or else sends the size of a new model's input
_PIPE_BYTES = 1 << 16


class Job(msgspec.Struct):
    source: Source
    folder: str  # that relative paths start from
    size: int
    own_settings: OneCameraSettings
    max_age_s: float
    one_thread: bool = True


class Connecting(msgspec.Struct, tag=True):
    pass


class Alive(msgspec.Struct, tag=True):
    """A frame came that the camera's rate leaves out."""

    captured_ns: int


class Picture(msgspec.Struct, tag=True):
    pixels: bytes  # prepared
    captured_ns: int
    dropped: int  # frames since the last picture
    width: int  # as it came
    height: int
    preview: bytes | None  # a JPEG, if the daemon asked for one


Report = Connecting | Alive | Picture | Problem


class LibraryLog:
    """Catches all that this process prints, which may hold a password. What does not fit in a pipe is dropped."""

    def __init__(self) -> None:
        self._pipe, writing_end = os.pipe2(os.O_NONBLOCK)
        for stream in (sys.stdout, sys.stderr):
            os.dup2(writing_end, stream.fileno())

    def take(self) -> str:
        with suppress(BlockingIOError):
            return os.read(self._pipe, _PIPE_BYTES).decode(errors="replace")
        return ""


class Reader:
    def __init__(self, daemon: Connection) -> None:
        self.daemon = daemon
        self.library_log = LibraryLog()
        self.job = msgspec.msgpack.decode(daemon.recv_bytes(), type=Job)
        self.mount = Mount(self.job.own_settings)
        self.gave_frames = False

    def run(self) -> None:
        """Tries until the camera gives frames, and returns once it has stopped giving them."""
        os.chdir(self.job.folder)
        previous = None
        for attempt in range(TRIES_PER_PROCESS):
            self._report(Connecting())
            self.library_log.take()
            with closing(Stream(self.job.source, self.job.one_thread)) as stream:
                problem = self._read(stream)
                if problem != problems.UNEXPLAINED or problem == previous:  # now and then OpenCV misses the cause
                    self._report(problem)
            previous = problem
            if self.gave_frames:
                return
            time.sleep(retry_delay_s(attempt))

    def _read(self, stream: Stream) -> Problem:
        pace = Pace(self.job.own_settings.rate)
        dropped, sent_at, reported_at, in_time_at = 0, 0.0, 0.0, time.monotonic()
        while (captured_ns := stream.grab()) is not None:
            now = time.monotonic()
            age_s = now - captured_ns / 1e9
            if age_s >= self.job.max_age_s:
                if now - in_time_at > LATE_FOR_S:
                    return problems.LATE
                self._report(problems.LATE)
                dropped += pace.is_due(now)
                continue
            in_time_at = now
            is_worth_sending = age_s < BEHIND_S or now - sent_at > OVERDUE_S
            if not pace.is_due(now):
                if now - reported_at > ALIVE_EVERY_S:
                    self._report(Alive(captured_ns))
                    reported_at = now
            elif is_worth_sending and self._send_picture(stream, captured_ns, dropped):
                pace.taken(now)
                dropped, sent_at, reported_at = 0, now, now
            else:
                dropped += 1
        return problems.diagnose(self.job.source, self.library_log.take(), self.gave_frames)

    def _send_picture(self, stream: Stream, captured_ns: int, dropped: int) -> bool:
        image = stream.image()
        if image is None:
            return False
        preview = None
        while self.daemon.poll():
            if (asked := self.daemon.recv_bytes()) == PREVIEW:
                preview = self.mount.preview(image)
            else:
                self.job.size = int(asked)
        pixels = self.mount.prepare(image, self.job.size).tobytes()
        self._report(Picture(pixels, captured_ns, dropped, image.shape[1], image.shape[0], preview))
        self.gave_frames = True
        return True

    def _report(self, report: Report) -> None:
        self.daemon.send_bytes(msgspec.msgpack.encode(report))


def retry_delay_s(failures: int) -> float:
    return min(FIRST_RETRY_S * 2 ** min(failures, 10), LONGEST_RETRY_S)


if __name__ == "__main__":
    die_with_parent()
    connection = Connection(os.dup(1))  # the daemon gives a socket as standard output
    with suppress(ConnectionError, EOFError):  # hanging up is how the daemon says stop
        Reader(connection).run()
