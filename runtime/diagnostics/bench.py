"""`roadscene bench`: from a decoded 1080p frame to the message at a subscriber in another process."""

import multiprocessing
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import cycle
from multiprocessing.synchronize import Semaphore

import cv2
import msgspec
import numpy as np
import zmq

from ...core.errors import RoadsceneError
from ...data import rendered_drive
from ...engines.backend import NAMES
from ...engines.choice import open_backend
from ...engines.timing import Latency, runnable, time_model
from ...models.manifest import ModelFolder
from ..capture.sources import RENDERED
from ..client.connection import connect
from ..daemon import Daemon
from ..messages import Header, payload
from ..settings import DaemonSettings

WARM_UP_FRAMES = 5
_PATIENCE_S = 1800  # the first frame may wait for an engine to be built

Images = Callable[[], Iterator[np.ndarray]]  # called once for each camera
Serve = Callable[[str, Images], None]  # publishes a `frame` message for each image, at the given endpoint


class Figures(msgspec.Struct):
    backend: str
    model_only: Latency
    end_to_end: Latency


def bench(bundle: ModelFolder, backend: str | None, cameras: int, frames: int) -> list[Figures]:
    results = []
    chosen = (
        [open_backend(backend, bundle, cameras=cameras, thorough=True)] if backend else runnable(bundle, NAMES, cameras)
    )
    for opened, tip in chosen:
        model_only = time_model(bundle, tip, frames, cameras)
        with stopwatch(partial(serve_daemon, str(bundle.path), opened.name, cameras), cameras) as time_frame:
            results.append(Figures(str(opened), model_only, Latency.of([time_frame() for _ in range(frames)])))
    return results


def serve_daemon(model: str, backend: str, cameras: int, endpoint: str, images: Images) -> None:
    """The real daemon, buffer and all, with its state beside the endpoint."""
    state = f"{endpoint.removeprefix('ipc://')}-state"
    settings = DaemonSettings((RENDERED,) * cameras, model, state, endpoint, backend)
    Daemon(settings, threading.Event(), lambda *_: ((image, 0.0) for image in images())).run()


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
