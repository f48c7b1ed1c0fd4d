"""The unlabelled images that a model is taught on. Frames of videos and recordings become image files too."""

import logging
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import cv2
import msgspec
import numpy as np
from msgspec.structs import replace

from ...core.errors import RoadsceneError
from ...core.storage import atomic, fingerprint
from ...data.examples import Example, check_examples, merged, read_unlabelled, unlabelled_image
from ...data.footage import footage_in, frames_of
from ...data.images import is_image
from ...data.videos import claimed_length
from ...models.schema import Schema, canonical
from ..settings import TeachSettings

log = logging.getLogger(__name__)

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".json")
STRETCH_S = 20  # frames this close in time are one group
_LARGEST_SIDE = 960  # of a saved frame: enough for a person to check


def gather(
    data: Sequence[Path], frames_folder: Path, settings: TeachSettings, topics: Collection[str]
) -> list[Example]:
    """Never an image of a test split, and none of the labels."""
    examples, moving = [], []
    for path in data:
        if path.suffix.lower() in TABLE_SUFFIXES and not path.is_dir():
            examples += read_unlabelled(path)
            continue
        for file in footage_in([path]):
            if is_image(file):
                examples.append(unlabelled_image(file, path))
            else:
                moving.append(file)
    examples = [example for example in examples if example.split != "test"]
    check_examples(examples, Schema({}))

    every_s = max(settings.every_s, sum(claimed_length(file)[1] for file in moving) / settings.most_frames)
    frames = [frame for file in moving for frame in _saved_frames(file, frames_folder, every_s, topics)]
    if len(frames) > settings.most_frames:  # a recording does not say beforehand how long it is
        frames = [frames[row] for row in np.linspace(0, len(frames) - 1, settings.most_frames).astype(int)]
    if moving:
        log.info("took %d frames from %d videos and recordings", len(frames), len(moving))
    if not examples and not frames:
        raise RoadsceneError(f"{', '.join(map(str, data))}: no image outside the test split")
    return merged([*examples, *frames])


def _saved_frames(file: Path, folder: Path, every_s: float, topics: Collection[str]) -> Iterator[Example]:
    """A file is decoded once. Its frames keep their names, so a table that was checked still names them."""
    source = fingerprint(str(file.resolve()).encode(errors="replace"), file.stat().st_size, file.stat().st_mtime_ns)
    own_folder = folder.resolve() / f"{canonical(file.stem.encode(errors='replace').decode())[:40]}-{source[:8]}"
    listing = own_folder / f"{fingerprint(every_s, sorted(topics))[:8]}.json"
    if not listing.exists():
        names = list(_save_frames(file, own_folder, every_s, topics))
        with atomic(listing) as partial:
            partial.write_bytes(msgspec.json.encode(names))
    for name, seconds in msgspec.json.decode(listing.read_bytes(), type=list[tuple[str, float]]):
        example = unlabelled_image(own_folder / name, own_folder)
        yield replace(example, group=f"{own_folder.name}-{int(seconds // STRETCH_S)}")


def _save_frames(file: Path, folder: Path, every_s: float, topics: Collection[str]) -> Iterator[tuple[str, float]]:
    folder.mkdir(parents=True, exist_ok=True)
    for frame in frames_of(file, log.warning, topics, every_s):
        image = frame.image()
        if image is None:
            continue
        if (scale := _LARGEST_SIDE / max(image.shape)) < 1:
            image = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        name = f"{frame.camera or 'frame'}-{frame.number:06}.jpg"
        (folder / name).write_bytes(cv2.imencode(".jpg", image)[1].tobytes())
        yield name, frame.seconds
