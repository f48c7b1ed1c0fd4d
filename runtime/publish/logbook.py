"""What the vehicle has seen and suffered, as seconds and counts, in one file a day. `fleet report` sends it on."""

import threading
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

import msgspec

from ...core.storage import PARTIAL, DamagedError, read_record, remove, write_record
from ..messages import Frame
from ..troubles import Troubles

FORMAT = 1
KEPT_DAYS = 366
SAMPLE_EVERY_S = 0.2
SAVE_EVERY_S = 30.0
FARTHEST = 10.0  # distances are capped, so that a few frames of noise do not stand for the day
_NOT_DRIVING = "ended"
_MOST_WAITING = 100_000


class CameraDay(msgspec.Struct):
    """All in seconds."""

    seconds: float = 0.0
    classes: dict[str, dict[str, float]] = {}  # by attribute, of its smoothed labels
    unsure: dict[str, float] = {}
    not_valid: dict[str, float] = {}  # by reason
    judged: float = 0.0  # in which the model could say whether the picture was familiar
    unfamiliar: float = 0.0
    distance: float = 0.0  # summed over those


class Incidents(msgspec.Struct):
    count: int = 0
    reason: str = ""  # of the latest


class Day(msgspec.Struct):
    format: int = FORMAT
    cameras: dict[str, CameraDay] = {}
    incidents: dict[str, Incidents] = {}  # by kind


def read_days(folder: Path) -> dict[str, Day]:
    """By date in UTC, oldest first. A damaged day is left out."""
    days = {}
    for file in _day_files(folder):
        with suppress(DamagedError):
            days[file.stem] = read_record(file, Day, FORMAT)
    return days


class Logbook:
    """`add` and `note` only queue, so the frame loop never waits for the disk."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._sampled_ns: dict[str, int] = {}
        self._samples: deque[tuple[Frame, float, float | None]] = deque(maxlen=_MOST_WAITING)
        self._incidents: deque[tuple[float, str, str]] = deque(maxlen=_MOST_WAITING)
        self._unsaved: dict[str, Day] = {}
        self._saving = threading.Lock()

    def add(self, frame: Frame, distance: float | None) -> None:
        """A frame stands for the time since the last one that was taken."""
        seconds = (frame.captured_ns - self._sampled_ns.setdefault(frame.camera, frame.captured_ns)) / 1e9
        if seconds >= SAMPLE_EVERY_S and frame.reason != _NOT_DRIVING:
            self._sampled_ns[frame.camera] = frame.captured_ns
            self._samples.append((frame, seconds, distance))

    def note(self, kind: str, reason: str) -> None:
        self._incidents.append((time.time(), kind, reason))

    def run(self, troubles: Troubles, stop: threading.Event) -> None:
        is_last = False
        while not is_last:
            is_last = stop.wait(1.0 if "logbook" in troubles.current else SAVE_EVERY_S)
            with troubles.watching("logbook"):
                self.save()

    def save(self) -> None:
        with self._saving:
            while self._samples:
                frame, seconds, distance = self._samples.popleft()
                _count(self._day(frame.time).cameras.setdefault(frame.camera, CameraDay()), frame, seconds, distance)
            while self._incidents:
                at, kind, reason = self._incidents.popleft()
                incidents = self._day(at).incidents.setdefault(kind, Incidents())
                incidents.count, incidents.reason = incidents.count + 1, reason
            for date, day in list(self._unsaved.items()):
                write_record(self.folder / f"{date}.json", day)
                del self._unsaved[date]
            for file in (*_day_files(self.folder)[:-KEPT_DAYS], *self.folder.glob(f"{PARTIAL}*")):
                remove(file)

    def _day(self, unix_seconds: float) -> Day:
        date = time.strftime("%Y-%m-%d", time.gmtime(unix_seconds))
        if date not in self._unsaved:
            try:
                self._unsaved[date] = read_record(self.folder / f"{date}.json", Day, FORMAT)
            except DamagedError:  # or not begun
                self._unsaved[date] = Day()
        return self._unsaved[date]


def _day_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("????-??-??.json"))


def _count(day: CameraDay, frame: Frame, seconds: float, distance: float | None) -> None:
    def add_to(counts: dict[str, float], key: str) -> None:
        counts[key] = counts.get(key, 0.0) + seconds

    day.seconds += seconds
    if frame.reason:
        add_to(day.not_valid, frame.reason)
    for attribute, reading in frame.attributes.items() if frame.valid else ():
        if reading.label is None:
            add_to(day.unsure, attribute)
        else:
            add_to(day.classes.setdefault(attribute, {}), reading.label)
    if distance is not None:
        day.judged += seconds
        day.unfamiliar += seconds * (not frame.familiar)
        day.distance += seconds * min(distance, FARTHEST)
