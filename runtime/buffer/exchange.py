"""Frames and labels into the buffer and out of it, as tables."""

import time
from collections.abc import Collection
from pathlib import Path

import numpy as np

from ...core.errors import RoadsceneError
from ...core.progress import track
from ...core.storage import atomic, fingerprint
from ...data.examples import Example, check_examples, read_for, take_split
from ...data.images import read_image, to_png
from ...data.metrics import uncertainty
from ...data.tables import write_table
from ...engines.choice import open_backend
from ...models.manifest import refuse_occupied
from ...models.prepare import prepare
from ...train import selection
from ..state import State
from .buffer import ROW_BYTES, Buffer, NewFrame
from .features import features_of

TABLE = "labels.csv"
_WRITTEN_TOGETHER = 64  # short transactions, so that the daemon's labels never wait long
_SIZE_SAMPLE = 200
_QUEUE_POOL = 5000


def import_data(state: State, data: Path, split: str | None) -> tuple[int, int]:
    """Returns how many frames gained labels, and how many had them already. Features wait for the next update."""
    factory, buffer = state.versions().factory, state.buffer()
    examples = read_for(factory.schema, data)
    examples = take_split(examples, split, data) if split else [e for e in examples if e.split != "test"]
    if any(example.split == "test" for example in examples):
        raise RoadsceneError("a test split is never imported, since the model would train on it")
    examples = [example for example in examples if example.labels]
    if not examples:
        raise RoadsceneError(f"{data} has no labelled image outside its test split")
    check_examples(examples, factory.schema)
    feature_bytes = 2 * int(np.prod(factory.architecture.feature_shape))

    def as_frame(example: Example) -> NewFrame:
        png = to_png(prepare(read_image(example.path), factory.architecture.size))
        return NewFrame(_group_name(example), png, feature_bytes)

    _refuse_overflow(buffer, [as_frame(e) for e in examples[:: len(examples) // _SIZE_SAMPLE + 1]], len(examples))
    known, changed = buffer.labelled(), 0
    starts = range(0, len(examples), _WRITTEN_TOGETHER)
    for start in track(starts, len(starts), "importing"):
        batch = [(example, as_frame(example)) for example in examples[start : start + _WRITTEN_TOGETHER]]
        with buffer.db.writing():
            for example, frame in batch:
                number = buffer.find(frame) or buffer.add(frame)
                if number not in known or not example.labels.items() <= known[number].labels.items():
                    buffer.label([number], example.labels, f"import:{data.name}")
                    changed += 1
            buffer.make_room(time.monotonic_ns())
    return changed, len(examples) - changed


def export_frames(state: State, out: Path) -> int:
    """Every frame, with the labels that hold for it."""
    buffer = state.buffer()
    return _write_frames(state, buffer, list(buffer.groups()), out)


def export_queue(state: State, out: Path, budget: int) -> int:
    """The frames that CAL would have a person label, most useful first."""
    buffer = state.buffer()
    return _write_frames(state, buffer, list(queue(state, buffer, budget)), out)


def queue(state: State, buffer: Buffer, budget: int, seen: Collection[int] = ()) -> dict[int, np.ndarray]:
    """Frames that lack some label, each with the model's guess. The newest frames stand for the deployment."""
    versions = state.versions()
    factory, labelled = versions.factory, buffer.labelled()
    complete = {number for number, frame in labelled.items() if min(factory.schema.indices(frame.labels)) >= 0}
    complete |= set(seen)
    wanted = [frame for frame in buffer.groups() if frame not in complete][-_QUEUE_POOL:]
    backend, _ = open_backend(state.settings().backend, factory)
    tip = backend.load_tip(versions.folder(versions.ledger().current))
    frames, means, probs, known = [], [], [], []
    considered = [*wanted, *sorted(complete)[-selection.MAX_TARGETS :]]
    for frame, features in features_of(
        buffer, track(considered, len(considered), "scoring"), backend, factory.architecture
    ):
        (known if frame in complete else means).append(features.mean(0, np.float32))
        if frame not in complete:
            frames.append(frame)
            probs.append(tip(features[None].astype(np.float32))[0])
    if not frames:
        return {}
    pool, doubt = np.stack(means), uncertainty(factory.schema, np.stack(probs))
    rows = selection.near_and_unsure(pool, doubt, pool[-selection.MAX_TARGETS :], np.array(known), budget)
    return {frames[row]: probs[row] for row in rows}


def _write_frames(state: State, buffer: Buffer, frames: list[int], out: Path) -> int:
    refuse_occupied(out)
    labelled, groups = buffer.labelled(), buffer.groups()
    present = (attribute for frame in labelled.values() for attribute in frame.labels)
    columns = list(dict.fromkeys([*state.versions().factory.schema.attributes, *present]))
    rows = []
    with atomic(out.resolve()) as partial:
        partial.mkdir(mode=0o700)
        for frame in frames:
            if frame in groups and (png := buffer.picture(frame)):
                (partial / f"{frame}.png").write_bytes(png)
                labels, origins = (labelled[frame].labels, labelled[frame].origins) if frame in labelled else ({}, ())
                rows.append(
                    [f"{frame}.png", groups[frame], " ".join(sorted(origins)), *(labels.get(a, "") for a in columns)]
                )
        write_table(partial / TABLE, ["path", "group", "origin", *columns], rows)
    return len(rows)


def _group_name(example: Example) -> str:
    return fingerprint(example.path)[:12] if example.group == str(example.path) else example.group


def _refuse_overflow(buffer: Buffer, sample: list[NewFrame], count: int) -> None:
    """An import may push out unlabelled frames, but not labels."""
    sizes = [0 if buffer.find(frame) else len(frame.png) + frame.feature_bytes + ROW_BYTES for frame in sample]
    needed, room = 1.03 * count * np.mean(sizes), buffer.capacity() - buffer.labelled_bytes()
    if needed > max(room, 0):
        raise RoadsceneError(
            f"these {count} images need {needed / 1e6:.0f} MB, and the buffer has {max(room, 0) / 1e6:.0f} MB beside "
            "its labelled frames; import fewer, free some disk, or run with a larger buffer.quota_mb"
        )
