"""`roadscene fleet report`: what a state folder shows of its vehicle, with no frame in it."""

import hashlib
import secrets
import socket
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec

from ..core.errors import RoadsceneError
from ..core.locks import locked
from ..core.storage import DamagedError, give_to_folders_owner, read_mirrored, write_mirrored
from ..core.text import refuse_bad_name
from ..models.familiarity import alignment_of
from ..runtime.control.commands import Commands
from ..runtime.messages import SaveLogbookRequest
from ..runtime.publish.logbook import CameraDay, Day, read_days
from ..runtime.state import State
from ..runtime.versions.ledger import FACTORY
from .learning import Learning
from .report_file import CameraShares, Report, ReportedDay, read_report, write_report

FORMAT = 1


class _Sender(msgspec.Struct):
    format: int
    vehicle: str
    name: str | None = None
    reports: int = 0


def report_on(state: State, out: Path, name: str | None = None) -> Report:
    """A name is remembered for later reports. An earlier report at `out` is replaced."""
    _refuse_to_overwrite(out)
    refuse_bad_name("--name", name)
    commands, line = Commands(state), state.line()
    if state.running:
        with suppress(RoadsceneError):  # a logbook that cannot be saved is among the troubles
            commands.control.send(SaveLogbookRequest(), dict)
    number = line.load_current(lambda model: model).number
    version, days = line.folder(number), read_days(state.logbook)
    learning = None if number == FACTORY else Learning.of_version(line.factory, version)
    learned = learning.as_file() if learning else None
    sender = _next_report(state, name)
    report = Report(
        vehicle=sender.vehicle,
        name=sender.name or socket.gethostname(),
        number=sender.reports,
        time=time.time(),
        model=line.factory.identity,
        release=line.factory.manifest.release,
        version=line.name(number),
        hours=_hours_by_class(days.values()),
        days={date: _as_shares(day) for date, day in days.items()},
        troubles=commands.status().troubles,
        aligned=sorted(alignment_of(version)),
        updates=[msgspec.structs.replace(outcome, trials=[]) for outcome in line.ledger().history],
        learned=hashlib.sha256(learned).hexdigest() if learned else None,
    )
    write_report(report, learned, out)
    return report


def _refuse_to_overwrite(out: Path) -> None:
    if out.exists():
        with suppress(RoadsceneError):
            read_report(out)
            return
        raise RoadsceneError(f"{out} exists and is no fleet report; choose another --out, or remove it first")


def _next_report(state: State, name: str | None) -> _Sender:
    file = state.path / "vehicle.json"
    with locked(state.path / "vehicle.lock"):
        try:
            sender = read_mirrored(file, _Sender, FORMAT)
        except DamagedError:  # or this is the first
            sender = _Sender(FORMAT, secrets.token_hex(8))
        sender.name, sender.reports = name or sender.name, sender.reports + 1
        write_mirrored(file, sender)
        for copy in state.path.glob("vehicle*.json"):
            give_to_folders_owner(copy)
    return sender


def _hours_by_class(days: Iterable[Day]) -> dict[str, dict[str, float]]:
    seconds: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for camera in (camera for day in days for camera in day.cameras.values()):
        for attribute, classes in camera.classes.items():
            for name, its_seconds in classes.items():
                seconds[attribute][name] += its_seconds
    return {attribute: _divided(classes, 3600) for attribute, classes in seconds.items()}


def _as_shares(day: Day) -> ReportedDay:
    return ReportedDay({name: _shares_of(one) for name, one in day.cameras.items() if one.seconds}, day.incidents)


def _shares_of(day: CameraDay) -> CameraShares:
    return CameraShares(
        hours=round(day.seconds / 3600, 6),
        unsure=_divided(day.unsure, day.seconds),
        not_valid=_divided(day.not_valid, day.seconds),
        unfamiliar=round(day.unfamiliar / day.judged, 4) if day.judged else None,
        distance=round(day.distance / day.judged, 3) if day.judged else None,
    )


def _divided(seconds: dict[str, float], by: float) -> dict[str, float]:
    return {name: round(value / by, 5) for name, value in seconds.items()}
