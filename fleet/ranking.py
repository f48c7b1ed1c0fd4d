"""`roadscene fleet show`: which vehicles need a look, by their last days of driving."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec

from ..core.text import shown
from .report_file import CameraShares, PassedOver, Report, newest_of_each_vehicle

RECENT_DAYS, PLOTTED_DAYS = 7, 28  # on which it drove
NOT_VALID_WEIGHT = 3.0
TROUBLE_WEIGHT = 0.5  # for each that is still open
INCIDENT_WEIGHT, MOST_INCIDENTS = 0.05, 10
WORTH_SAYING = 0.05  # a share


class CameraHealth(msgspec.Struct):
    camera: str
    hours: float
    drift: float | None  # the mean distance from familiar scenes; a picture is unfamiliar from 1
    unfamiliar: float | None
    unsure: float  # of the attribute that is most often so
    not_valid: float
    commonest_fault: str | None

    @property
    def score(self) -> float:
        return (self.drift or 0.0) + self.unsure + NOT_VALID_WEIGHT * self.not_valid


class Standing(msgspec.Struct):
    name: str
    version: str
    release: str | None
    time: float
    score: float  # higher is worse
    cameras: list[CameraHealth]  # worst first
    concerns: list[str]
    promoted: int
    rejected: int
    drift_by_day: dict[str, float]  # of its worst camera on each
    file: str = ""


class Fleet(msgspec.Struct):
    vehicles: list[Standing]  # worst first
    hours: dict[str, dict[str, float]]  # by attribute and class
    passed_over: list[PassedOver]


def rank(paths: Sequence[Path]) -> Fleet:
    kept, passed_over = newest_of_each_vehicle(paths, lambda report: (standing_of(report), report.hours))
    hours: dict[str, dict[str, float]] = defaultdict(dict)
    for report in kept:
        standing, its_hours = report.value
        standing.file = shown(report.file)
        for attribute, classes in its_hours.items():
            for name, count in classes.items():
                hours[attribute][name] = round(hours[attribute].get(name, 0.0) + count, 5)
    vehicles = sorted((report.value[0] for report in kept), key=lambda one: (-one.score, one.name, one.file))
    return Fleet(vehicles, dict(hours), passed_over)


def standing_of(report: Report) -> Standing:
    """A vehicle is as bad as its worst camera."""
    driven = [date for date, day in report.days.items() if day.cameras]
    since = driven[-RECENT_DAYS:][0] if driven else ""
    by_camera: dict[str, list[CameraShares]] = defaultdict(list)
    incidents: Counter[str] = Counter()
    for day in (day for date, day in report.days.items() if date >= since):
        incidents.update({kind: its.count for kind, its in day.incidents.items()})
        for camera, shares in day.cameras.items():
            by_camera[camera].append(shares)
    cameras = sorted((_health(*entry) for entry in by_camera.items()), key=lambda camera: -camera.score)
    score = cameras[0].score if cameras else 0.0
    score += TROUBLE_WEIGHT * len(report.troubles) + INCIDENT_WEIGHT * min(incidents.total(), MOST_INCIDENTS)
    outcomes = Counter(update.outcome for update in report.updates)
    return Standing(
        name=report.name,
        version=report.version,
        release=report.release,
        time=report.time,
        score=round(score, 3),
        cameras=cameras,
        concerns=_concerns(report, cameras, incidents),
        promoted=outcomes["promoted"],
        rejected=outcomes["rejected"],
        drift_by_day={
            date: max(shares.distance or 0.0 for shares in report.days[date].cameras.values())
            for date in driven[-PLOTTED_DAYS:]
        },
    )


def _health(camera: str, days: list[CameraShares]) -> CameraHealth:
    hours = sum(day.hours for day in days)

    def mean_shares(by_day: Iterable[dict[str, float]]) -> dict[str, float]:
        means: dict[str, float] = defaultdict(float)
        for day, shares in zip(days, by_day):
            for name, share in shares.items():
                means[name] += share * day.hours / (hours or 1)
        return means

    judged = [day for day in days if day.distance is not None]
    judged_hours = sum(day.hours for day in judged)
    drift = sum((day.distance or 0) * day.hours for day in judged)
    unfamiliar = sum((day.unfamiliar or 0) * day.hours for day in judged)
    faults = mean_shares(day.not_valid for day in days)
    return CameraHealth(
        camera=camera,
        hours=round(hours, 4),
        drift=round(drift / judged_hours, 3) if judged_hours else None,
        unfamiliar=round(unfamiliar / judged_hours, 4) if judged_hours else None,
        unsure=round(max(mean_shares(day.unsure for day in days).values(), default=0.0), 4),
        not_valid=round(sum(faults.values()), 4),
        commonest_fault=max(faults, key=lambda reason: faults[reason], default=None),
    )


def _concerns(report: Report, cameras: list[CameraHealth], incidents: Counter[str]) -> list[str]:
    concerns = [] if cameras else ["it has not driven"]
    for one in cameras:
        if one.not_valid >= WORTH_SAYING:
            concerns.append(
                f"camera {one.camera} was not valid {one.not_valid:.0%} of the time ({one.commonest_fault})"
            )
        if one.unfamiliar and one.unfamiliar >= WORTH_SAYING:
            concerns.append(f"{one.unfamiliar:.0%} of camera {one.camera}'s pictures were unfamiliar")
    concerns += [f"camera {camera} needed alignment" for camera in report.aligned]
    concerns += [f"trouble with {part}: {reason}" for part, reason in report.troubles.items()]
    return concerns + [f"{kind.replace('_', ' ')}: {count} times" for kind, count in incidents.most_common()]
