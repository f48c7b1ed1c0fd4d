"""The version in use: one trunk, and a tip that can be swapped between two frames."""

import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...core.errors import NewProcessNeededError, RoadsceneError
from ...engines.backend import LoadedTip
from ...engines.choice import open_backend
from ...models.familiarity import Recognition, recognitions
from ...models.manifest import ModelFolder
from ..settings import DaemonSettings
from ..troubles import Troubles
from .ledger import FACTORY
from .line import Line

GIVE_UP_AFTER_S = 20.0  # of nothing but failures; then a new process is the one thing left to try
FIRST_RETRY_S, LONGEST_RETRY_S = 2.0, 600.0  # for a version that could not be loaded


class Inference(NamedTuple):
    version: str
    probs: np.ndarray
    recognitions: list[Recognition]
    fetch_features: Callable[[], np.ndarray]  # good until the next frames go in
    distances: np.ndarray | None = None


class _Tip(NamedTuple):
    number: int
    run: LoadedTip


class LiveModel:
    def __init__(self, line: Line, settings: DaemonSettings, troubles: Troubles, cameras: int = 1) -> None:
        self.line, self.troubles = line, troubles
        self.backend, tip = open_backend(settings.backend, line.factory, cameras=cameras, threads=settings.threads)
        self._tip = _Tip(FACTORY, tip)
        self._swapping = threading.Lock()
        self._failing_since: float | None = None
        self._passed_over: int | None = None  # the current version, while it cannot be loaded
        self._retry_s, self._retry_at = FIRST_RETRY_S, 0.0
        with troubles.watching("ledger"):
            self.follow()

    @property
    def number(self) -> int:
        return self._tip.number

    @property
    def version(self) -> str:
        return self.line.name(self._tip.number)

    def __call__(self, frames: np.ndarray, cameras: list[str]) -> Inference:
        try:
            inference = self._infer(frames, cameras)
        except RoadsceneError as error:
            self._failing_since = self._failing_since or time.monotonic()
            if time.monotonic() - self._failing_since > GIVE_UP_AFTER_S:
                raise NewProcessNeededError(f"{error}, on every frame for {GIVE_UP_AFTER_S:g} s") from error
            raise
        self._failing_since = None
        return inference

    def follow(self) -> None:
        """Brings in the ledger's current version. One that cannot be loaded is retried, and an ancestor serves."""
        with self._swapping:
            current = self.line.ledger().current
            if current == self.number:
                self._passed_over = None
                self.troubles.clear("version")
            elif current != self._passed_over or time.monotonic() >= self._retry_at:
                self._load(current)

    def _infer(self, frames: np.ndarray, cameras: list[str]) -> Inference:
        number, tip = self._tip  # read once, so that a swap cannot fall inside a frame
        probs, distances, fetch_features = tip.classify(frames, cameras)
        if not np.isfinite(probs).all():
            raise RoadsceneError(f"{self.backend} gave probabilities that are not finite")
        seen = recognitions(tip.familiarity, distances, len(probs))
        return Inference(self.line.name(number), probs, seen, fetch_features, distances)

    def _load(self, current: int) -> None:
        in_use = self.line.path_of(self.number)

        def load(model: ModelFolder) -> LoadedTip:
            return self._tip.run if model.path == in_use else self.backend.load_tip(model)

        loaded = self.line.load_current(load)
        self._tip = _Tip(loaded.number, loaded.value)
        if loaded.passed_over is None:
            self._passed_over = None
            self.troubles.clear("version")
            return
        if current != self._passed_over:
            self._passed_over, self._retry_s = current, FIRST_RETRY_S
            self.troubles.announce("rollback", {"version": self.version, "reason": loaded.passed_over})
        self.troubles.report("version", f"{loaded.passed_over}. {self.version} is in use meanwhile")
        self._retry_at = time.monotonic() + self._retry_s
        self._retry_s = min(2 * self._retry_s, LONGEST_RETRY_S)
