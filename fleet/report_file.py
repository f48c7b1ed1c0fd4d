"""The file that a vehicle sends: a ZIP of `report.json` and, once it has learned something, `learned.safetensors`."""

import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Generic, TypeVar

import msgspec

from ..core.errors import RoadsceneError
from ..core.storage import PARTIAL, atomic, decode_record
from ..core.text import shown
from ..runtime.messages import Outcome
from ..runtime.publish.logbook import Incidents

FORMAT = 1
REPORT, LEARNED = "report.json", "learned.safetensors"
MOST_BYTES = {REPORT: 32 << 20, LEARNED: 128 << 20}

T = TypeVar("T")
_Amount = Annotated[float, msgspec.Meta(ge=0, le=1e6)]


class CameraShares(msgspec.Struct):
    """Of one camera on one day."""

    hours: _Amount
    unsure: dict[str, _Amount]  # by attribute
    not_valid: dict[str, _Amount]  # by reason
    unfamiliar: _Amount | None  # None where the model cannot say
    distance: _Amount | None  # the mean; a picture is unfamiliar from 1


class ReportedDay(msgspec.Struct):
    cameras: dict[str, CameraShares]
    incidents: dict[str, Incidents]


class Report(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    vehicle: str  # random, and kept in the state folder
    name: str
    number: int  # counts this vehicle's reports, since its clock may be wrong
    time: Annotated[float, msgspec.Meta(ge=0, le=1e11)]
    model: str  # the identity of the model that its versions were made from
    release: str | None
    version: str
    hours: dict[str, dict[str, float]]  # by attribute and class, over all its cameras and days
    days: dict[str, ReportedDay]  # by date in UTC, oldest first
    troubles: dict[str, str]  # at the time of the report
    aligned: list[str]  # cameras
    updates: list[Outcome]  # without their trials
    learned: str | None = None  # the SHA-256 of `LEARNED`


class PassedOver(msgspec.Struct):
    file: str
    name: str | None  # of the vehicle
    reason: str


class Kept(msgspec.Struct, Generic[T]):
    file: Path
    name: str
    number: int
    value: T


def write_report(report: Report, learned: bytes | None, out: Path) -> None:
    with atomic(out.absolute()) as partial, zipfile.ZipFile(partial, "w") as archive:
        archive.writestr(REPORT, msgspec.json.encode(report), zipfile.ZIP_DEFLATED)
        if learned:
            archive.writestr(LEARNED, learned)


def read_member(file: Path, member: str) -> bytes:
    """The error's text goes on from the file's name."""
    try:
        with zipfile.ZipFile(file) as archive:
            if archive.getinfo(member).file_size > MOST_BYTES[member]:
                raise RoadsceneError(f"its {member} is over the limit of {MOST_BYTES[member] >> 20} MiB")
            return archive.read(member)
    except (zipfile.BadZipFile, zlib.error, KeyError, EOFError, RuntimeError, ValueError, OSError) as error:
        raise RoadsceneError(f"it is damaged, or is no fleet report ({error})") from error


def read_report(file: Path) -> Report:
    return decode_record(read_member(file, REPORT), Report, FORMAT, source="it")


def newest_of_each_vehicle(
    paths: Sequence[Path], keep: Callable[[Report], T]
) -> tuple[list[Kept[T]], list[PassedOver]]:
    """Only what `keep` takes from a report stays in memory. It refuses one by raising `RoadsceneError`."""
    newest: dict[tuple[str, str], Kept[T]] = {}  # the name tells apart vehicles whose state folder was copied
    passed_over = []
    for file in _files_in(paths):
        report = None
        try:
            report = read_report(file)
            latest = Kept(file, report.name, report.number, keep(report))
        except RoadsceneError as error:
            passed_over.append(PassedOver(shown(file), report.name if report else None, str(error)))
            continue
        if older := newest.get((report.vehicle, report.name)):
            if older.number >= latest.number:
                older, latest = latest, older
            reason = "it is a repeat of" if older.number == latest.number else "this vehicle has a later report,"
            passed_over.append(PassedOver(shown(older.file), older.name, f"{reason} {shown(latest.file)}"))
        newest[report.vehicle, report.name] = latest
    return list(newest.values()), passed_over


def _files_in(paths: Sequence[Path]) -> Iterator[Path]:
    """A folder stands for its files, less those that are still being written."""
    if missing := [path for path in paths if not path.exists()]:
        raise RoadsceneError(f"{shown(missing[0])} does not exist")
    for path in paths:
        files = sorted(path.rglob("*")) if path.is_dir() else [path]
        yield from (file for file in files if file.is_file() and not file.name.startswith(PARTIAL))
