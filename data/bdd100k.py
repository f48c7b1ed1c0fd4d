"""BDD100K's own label files: a list of frames, Scalabel's wrapping of that list, or one file for each image."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from ..core.errors import RoadsceneError
from ..models.schema import canonical
from .images import is_image
from .tables import read_text

MAX_JSON_BYTES = 2 << 30
_SPLITS = ("train", "val", "test")


class BddImage(NamedTuple):
    path: Path
    cells: dict[str, str]  # as a table's row would have them
    where: str


class _Frame(msgspec.Struct):
    name: str = ""
    attributes: dict[str, object] | None = None


class _Document(_Frame):
    """With a name, it describes that one image. Without, it is Scalabel's list."""

    frames: list[_Frame] = []


def read_bdd(listing: Path) -> Iterator[BddImage]:
    """Images lie beside the file, or in the data set's own `images/100k/SPLIT` folder above it."""
    frames, split = _frames(listing), _split_of(listing.resolve())
    names = [frame.name if is_image(Path(frame.name)) else f"{frame.name}.jpg" for frame in frames]
    folder = _image_folder(listing.resolve(), split, names[:20])
    for number, (frame, name) in enumerate(zip(frames, names), 1):
        cells = {
            "time_of_day" if attribute == "timeofday" else canonical(attribute): value
            for attribute, value in (frame.attributes or {}).items()
            if isinstance(value, str)
        }
        cells["group"] = name.partition("-")[0]  # the ride
        if split == "test":  # the other two are whatever the user gives them for
            cells["split"] = split
        yield BddImage(folder / name, cells, f"{listing} entry {number}")


def _frames(listing: Path) -> list[_Frame]:
    try:
        content = msgspec.json.decode(read_text(listing, MAX_JSON_BYTES), type=list[_Frame] | _Document)
    except (msgspec.DecodeError, RecursionError) as error:
        raise RoadsceneError(f"{listing} is not BDD100K's label JSON: {error}") from error
    frames = content if isinstance(content, list) else [content] if content.name else content.frames
    if not frames or not all(frame.name and "\0" not in frame.name for frame in frames):
        raise RoadsceneError(f"{listing} is not BDD100K's label JSON: it does not name its images")
    return list(frames)


def _split_of(listing: Path) -> str:
    """`det_val.json` and `val/b1c66a42-6f7d68ca.json` are both of the validation split."""
    for name in (canonical(listing.stem).rpartition("_")[2], canonical(listing.parent.name)):
        if name in _SPLITS:
            return name
    return ""


def _image_folder(listing: Path, split: str, some_names: list[str]) -> Path:
    places = [listing.parent, listing.parent / "images"]
    places += [parent / "images" / "100k" / split for parent in list(listing.parents)[:4]]
    for place in places:
        if any((place / name).is_file() for name in some_names):
            return place
    return listing.parent
