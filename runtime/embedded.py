"""The whole daemon inside another Python program, which gives it frames."""

import threading
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from ..core.errors import RoadsceneError
from ..core.settings import load_settings, overridden
from ..models.schema import Schema, canonical
from .capture.sources import PUSHED
from .client import Control
from .daemon import Daemon
from .messages import Status
from .publish.publisher import OnFrame
from .settings import DaemonSettings


class EmbeddedDaemon:
    """Runs for the length of a `with` block. It publishes, buffers and learns as `roadscene run` does.

    `on_frame` is called on the daemon's thread with each `frame` message, and the `note` that was pushed with it.
    `settings` are the config file's top-level keys, such as `model`, `state`, `publish` and `rate`.
    """

    def __init__(
        self,
        cameras: Sequence[str] = ("front",),
        *,
        config: str | Path | None = None,
        on_frame: OnFrame | None = None,
        **settings: object,
    ) -> None:
        given = {key: str(value) if isinstance(value, Path) else value for key, value in settings.items()}
        sources = [f"{canonical(camera)}={PUSHED}" for camera in cameras]
        chosen = overridden(load_settings(DaemonSettings, Path(config) if config else None), sources=sources, **given)
        self._stop = threading.Event()
        self._daemon = Daemon(chosen, self._stop, on_frame=on_frame)
        self._thread = threading.Thread(target=self._run, name="roadscene", daemon=True)
        self._failure: Exception | None = None
        self.control = Control(chosen.state and Path(chosen.state).expanduser())

    def __enter__(self) -> "EmbeddedDaemon":
        self._thread.start()
        while not self._daemon.started.wait(0.05):
            self.raise_if_failed()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()

    @property
    def schema(self) -> Schema:
        return self._daemon.model.line.factory.schema

    def push(
        self,
        camera: str,
        image: np.ndarray | Callable[[], np.ndarray],
        stamp_ns: int | None = None,
        note: object = None,
    ) -> None:
        """Hands over a BGR image, and does not wait for its labels. Push each camera from one thread at a time.

        A function in the image's place is called only if the frame is due, so that `rate` saves its decoding.
        """
        self.raise_if_failed()
        feed = self._daemon.pushed.get(canonical(camera))
        if feed is None:
            raise RoadsceneError(f"there is no camera {camera!r}; the cameras are: {', '.join(self._daemon.pushed)}")
        feed.push(image, stamp_ns, note)

    def status(self) -> Status:
        return self._daemon.status()

    def raise_if_failed(self) -> None:
        if self._failure:
            raise self._failure

    def _run(self) -> None:
        try:
            self._daemon.run()
        except Exception as error:  # noqa: BLE001 - it is raised again on the caller's thread
            self._failure = error
