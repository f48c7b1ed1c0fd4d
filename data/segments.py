"""A dashcam's card: short videos that follow each other, of one camera or of several."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from ..models.schema import canonical
from .footage import tell_passed_over

_THUMBNAILS_PER_VIDEO = 3
_ENDING = re.compile(r"(.*\d)(\D*)")
_TIME_IN_NAME = re.compile(r"(?<!\d)(20\d\d)\D?(\d\d)\D?(\d\d)\D?(\d\d)\D?(\d\d)\D?(\d\d)")
_USUAL_ENDINGS = {"f": "front", "nf": "front", "ef": "front", "pf": "front", "r": "rear", "nr": "rear", "er": "rear"}
_USUAL_ENDINGS |= {"pr": "rear", "b": "rear"}


def by_camera(videos: Sequence[Path]) -> dict[str | None, list[Path]]:
    """Where names differ only after their last digit, as `…120000_F` and `…120000_R` do, that ending is the camera."""
    cameras: dict[str | None, list[Path]] = defaultdict(list)
    endings_by_start: dict[str, set[str]] = defaultdict(set)
    for video in videos:
        match = _ENDING.fullmatch(video.stem)
        start, ending = (match[1], canonical(match[2])) if match else (video.stem, "")
        cameras[_USUAL_ENDINGS.get(ending, ending or "front")].append(video)
        endings_by_start[start].add(ending)
    if all(len(endings) == 1 for endings in endings_by_start.values()):
        return {None: list(videos)}
    return dict(sorted(cameras.items(), key=lambda entry: entry[0] != "front"))


def are_thumbnails(images: Sequence[Path], others: Sequence[Path]) -> bool:
    """Whether a folder's images only stand beside its videos. If so, it says that they are passed over."""
    are_few = len(images) <= _THUMBNAILS_PER_VIDEO * len(others)
    if are_few:
        tell_passed_over(images, "taken for thumbnails of the videos beside them")
    return are_few


def time_in_name(video: Path) -> float | None:
    """In Unix seconds. A dashcam names its files by local time."""
    if match := _TIME_IN_NAME.search(video.stem):
        with suppress(ValueError):
            year, month, day, hour, minute, second = map(int, match.groups())
            return datetime(year, month, day, hour, minute, second).timestamp()
    return None
