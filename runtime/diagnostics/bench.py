"""`roadscene bench`: from a decoded 1080p frame to the message at a subscriber in another process."""

import multiprocessing
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import cycle
from multiprocessing.synchronize import Semaphore
from pathlib import Path

import cv2
import msgspec
import numpy as np
import psutil
import zmq

from ...core.errors import RoadsceneError
from ...data import rendered_drive
from ...data.timed_frame import TimedFrame
from ...engines.backend import NAMES
from ...engines.choice import open_backend
from ...engines.timing import Latency, runnable, time_model
from ...export.on_demand import ROADSCENE
from ...models.manifest import ModelFolder
from ..capture.sources import RENDERED
from ..client import Subscriber
from ..client.connection import connect
from ..daemon import Daemon
from ..messages import Header, payload
from ..settings import DaemonSettings

WARM_UP_FRAMES = 5
DRIVE_S = 4.0  # of which the cost is measured
_PATIENCE_S = 1800  # the first frame may wait for an engine to be built

Images = Callable[[], Iterator[np.ndarray]]  # called once for each camera
Serve = Callable[[str, Images], None]  # publishes a `frame` message for each image, at the given endpoint


class Figures(msgspec.Struct):
    backend: str
    model_only: Latency
    end_to_end: Latency
    processor_s_a_minute: float  # of driving, at the rate asked for


def bench(bundle: ModelFolder, backend: str | None, cameras: int, frames: int, rate: float | None) -> list[Figures]:
    results = []
    chosen = (
        [open_backend(backend, bundle, cameras=cameras, thorough=True)] if backend else runnable(bundle, NAMES, cameras)
    )
    for opened, tip in chosen:
        model_only = time_model(bundle, tip, frames, cameras)
        with stopwatch(partial(serve_daemon, str(bundle.path), opened.name, cameras), cameras) as time_frame:
            end_to_end = Latency.of([time_frame() for _ in range(frames)])
        cost_s = processor_s_a_minute(bundle, opened.name, cameras, rate)
        results.append(Figures(str(opened), model_only, end_to_end, cost_s))
    return results


def processor_s_a_minute(
    bundle: ModelFolder,
    backend: str,
    cameras: int,
    rate: float | None,
    clip: Path | None = None,
    over_s: float = DRIVE_S,
) -> float:
    """Of the real daemon as it plays a clip, decoding included. By default that is 720p at 30 fps."""
    with tempfile.TemporaryDirectory(prefix="roadscene-") as folder:
        endpoint, clip = f"ipc://{folder}/labels", clip or _rendered_clip(Path(folder) / "drive.mp4")
        options = ["--model", bundle.path.resolve(), "--backend", backend, "--state", f"{folder}/state", "--loop"]
        options += ["--publish", endpoint, *["--source", clip.resolve()] * cameras, *(["--rate", rate] if rate else [])]
        daemon = psutil.Popen([*ROADSCENE, "run", *map(str, options)], cwd=folder, stderr=subprocess.DEVNULL)
        try:
            with Subscriber(endpoint) as subscriber:
                while not subscriber.receive(1):
                    if daemon.poll() is not None:
                        raise RoadsceneError("the daemon under test did not start; try `roadscene run`")
            time.sleep(1)  # past the work of starting
            before_s = sum(daemon.cpu_times()[:2])
            time.sleep(over_s)
            return round((sum(daemon.cpu_times()[:2]) - before_s) * 60 / over_s, 1)
        finally:
            daemon.kill()
            daemon.wait()


def _rendered_clip(path: Path) -> Path:
    size, fps = (1280, 720), 30
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), fps, size)
    for number in range(int(DRIVE_S * fps)):
        writer.write(cv2.resize(rendered_drive.render(number / fps), size))
    writer.release()
    return path


def serve_daemon(model: str, backend: str, cameras: int, endpoint: str, images: Images) -> None:
    """The real daemon, buffer and all, with its state beside the endpoint."""
    state = f"{endpoint.removeprefix('ipc://')}-state"
    settings = DaemonSettings((RENDERED,) * cameras, model, state, endpoint, backend)

    def read(*_: object) -> Iterator[TimedFrame]:
        return (TimedFrame(lambda image=image: image, interval_s=0.0) for image in images())

    Daemon(settings, threading.Event(), read).run()


@contextmanager
def stopwatch(serve: Serve, cameras: int = 1) -> Iterator[Callable[[], float]]:
    """Runs `serve` in a process of its own. Each call hands every camera a frame, and times the last message."""
    context = multiprocessing.get_context("spawn")
    cues = [context.Semaphore(0) for _ in range(cameras)]
    with tempfile.TemporaryDirectory(prefix="roadscene-") as folder:
        endpoint = f"ipc://{folder}/labels"
        server = context.Process(target=serve, args=(endpoint, partial(_images_on_cue, cues)), daemon=True)

        def time_frame() -> float:
            for cue in cues:
                cue.release()
            captured = []
            for _ in cues:
                deadline = time.monotonic() + _PATIENCE_S
                while not socket.poll(1000):
                    if not server.is_alive() or time.monotonic() > deadline:
                        raise RoadsceneError("the daemon under test stopped answering; its error is above")
                message, arrived_ns = socket.recv(), time.monotonic_ns()
                header = msgspec.json.decode(payload(message), type=Header)
                if not header.valid:
                    raise RoadsceneError(f"the daemon under test gave no label: {header.reason}")
                captured.append(header.captured_ns)
            return (arrived_ns - min(captured)) / 1e6  # pyright: ignore[reportPossiblyUnboundVariable]

        with connect(zmq.SUB, endpoint) as socket:
            socket.subscribe("frame/")
            server.start()
            try:
                for _ in range(WARM_UP_FRAMES):
                    time_frame()
                yield time_frame
            finally:
                server.kill()
                server.join()


def _images_on_cue(cues: list[Semaphore]) -> Iterator[np.ndarray]:
    cue = cues.pop()
    images: Sequence[np.ndarray] = [cv2.resize(rendered_drive.render(second), (1920, 1080)) for second in range(4)]
    time.sleep(0.3)  # for the subscriber to join
    for image in cycle(images):
        cue.acquire()
        yield image
