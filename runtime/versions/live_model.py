"""The version in use: one trunk, and a tip that can be swapped between two frames."""

import threading
import time
from typing import NamedTuple

import numpy as np

from ...core.errors import NewProcessNeededError, RoadsceneError
from ...engines.backend import Stage
from ...engines.choice import open_backend
from ..settings import DaemonSettings
from ..troubles import Announce
from .line import Versions

GIVE_UP_AFTER_S = 20.0  # of nothing but failures; then a new process is the one thing left to try


class Inference(NamedTuple):
    version: str
    features: np.ndarray
    probs: np.ndarray


class _Tip(NamedTuple):
    version: str
    run: Stage


class LiveModel:
    def __init__(self, versions: Versions, settings: DaemonSettings, announce: Announce) -> None:
        self.versions, self.announce = versions, announce
        cameras = len(settings.sources)
        self.backend, tip = open_backend(settings.backend, versions.factory, cameras=cameras, threads=settings.threads)
        self._tip = _Tip(versions.name(0), tip)
        self._swapping = threading.Lock()
        self._failing_since: float | None = None
        self.follow()

    @property
    def version(self) -> str:
        return self._tip.version

    def __call__(self, frames: np.ndarray) -> Inference:
        try:
            inference = self._infer(frames)
        except RoadsceneError as error:
            self._failing_since = self._failing_since or time.monotonic()
            if time.monotonic() - self._failing_since > GIVE_UP_AFTER_S:
                raise NewProcessNeededError(f"{error}, on every frame for {GIVE_UP_AFTER_S:g} s") from error
            raise
        self._failing_since = None
        return inference

    def _infer(self, frames: np.ndarray) -> Inference:
        version, tip = self._tip  # read once, so that a swap cannot fall inside a frame
        features = self.backend.trunk(frames)
        probs = tip(features)
        if not np.isfinite(probs).all():
            raise RoadsceneError(f"{self.backend} gave probabilities that are not finite")
        return Inference(version, features, probs)

    def follow(self) -> None:
        """Brings in the ledger's current version. One that is damaged, or strays, gives way to the one before."""
        with self._swapping:
            while self.versions.name(number := self.versions.ledger().current) != self.version:
                try:
                    self._tip = _Tip(
                        self.versions.name(number), self.backend.load_tip(self.versions.folder(number).verified())
                    )
                except RoadsceneError as error:
                    if number == 0 or isinstance(error, NewProcessNeededError):
                        raise
                    outcome = self.versions.discard(number, str(error))
                    self.announce("rollback", {"version": outcome.version, "reason": outcome.reason})
