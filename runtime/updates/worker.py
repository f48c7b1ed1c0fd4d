"""The child process of an update. It prints a verdict, and leaves a promoted tip on disk."""

import os
import sys
from pathlib import Path

import msgspec
import numpy as np

from ...core.errors import RoadsceneError
from ...core.processes import die_with_parent
from ...core.storage import atomic, remove
from ...data.splits import hold_out
from ...engines.choice import open_backend
from ...models.schema import Schema
from ...train.adaptation.gate import FEWEST_HELD_OUT
from ...train.adaptation.verdict import Verdict
from ..buffer.buffer import Buffer, LabelledFrame
from ..buffer.features import features_of
from ..buffer.recorder import STRETCH_S
from ..state import State
from .child import Assignment

HELD_OUT_SHARE = 0.25
FEWEST_TO_TRAIN = 10
FEWEST_REHEARSED = 100


def update(task: Assignment) -> Verdict:
    state = State(task.state)
    settings, versions, buffer = state.settings(), state.versions(), state.buffer()
    factory, through = versions.factory, versions.ledger().labels_through(task.parent)
    without = [*task.set_aside, (task.newest_label, sys.maxsize)]
    train, new, earlier = _divide(buffer, factory.schema, without, through)
    fresh = sum(frame.newest_label > through for frame in train)
    if not fresh and not new:
        return Verdict("skipped", "no frame has been labelled since this version was made")
    if fresh < FEWEST_TO_TRAIN or len(new) < FEWEST_HELD_OUT:
        return Verdict(
            "skipped",
            f"too little evidence: {fresh} newly labelled frames to train on and {len(new)} held out, where it takes "
            f"{FEWEST_TO_TRAIN} and {FEWEST_HELD_OUT}; frames are held out by group, or by stretches of {STRETCH_S} s",
        )

    from ...export.bundle import write_tip
    from ...models.checkpoint import load_tip
    from ...train.adaptation.search import Frames, Material, Memory, search
    from ...train.machine import cap_gpu_memory

    cap_gpu_memory(settings.update.memory_mb)
    backend, _ = open_backend(task.backend, factory, cameras=settings.cameras)

    def loaded(frames: list[LabelledFrame]) -> Frames:
        labels = {frame.id: factory.schema.indices(frame.labels) for frame in frames}
        features = dict(features_of(buffer, labels, backend, factory.architecture))
        matrix = np.array([labels[frame] for frame in features], np.int64)
        return Frames(list(features.values()), matrix.reshape(-1, len(factory.schema.attributes)))

    material = Material(loaded(train), loaded(new), loaded(earlier))
    if not material.train.features or not material.new.features:
        return Verdict("skipped", "the labelled frames left the buffer")
    verdict, tip = search(Memory.of(factory), load_tip(versions.folder(task.parent)), material, settings.update)
    if tip is None:
        return verdict
    remove(versions.tip_path(task.number))  # left by an update that was cut off before its commit
    try:
        with atomic(versions.tip_path(task.number)) as partial:
            backend.load_tip(write_tip(tip, factory, partial))
    except RoadsceneError as error:
        return Verdict("rejected", str(error), None, verdict.trials)
    return verdict


def _divide(
    buffer: Buffer, schema: Schema, without: list[tuple[int, int]], through: int
) -> tuple[list[LabelledFrame], list[LabelledFrame], list[LabelledFrame]]:
    """Frames to train on, held-out new frames and held-out earlier ones.

    Earlier frames are sampled, so that an update's time follows the new labels and not the vehicle's age.
    """
    frames = [frame for frame in buffer.labelled(without).values() if max(schema.indices(frame.labels)) >= 0]
    fresh = [frame for frame in frames if frame.newest_label > through]
    settled = buffer.sides()
    sides = hold_out(((frame.group, frame.labels) for frame in fresh), HELD_OUT_SHARE, settled)
    train, new = ([frame for frame in fresh if sides[frame.group] == side] for side in (False, True))
    if len(train) >= FEWEST_TO_TRAIN and len(new) >= FEWEST_HELD_OUT:
        buffer.settle_sides(sides)
    old = [frames[row] for row in np.random.default_rng(through).permutation(len(frames))]
    old = [frame for frame in old if frame.newest_label <= through and frame.group in settled]
    most = max(len(train), FEWEST_REHEARSED)
    rehearsed, earlier = ([frame for frame in old if settled[frame.group] == side][:most] for side in (False, True))
    return train + rehearsed, new, earlier


def _step_back() -> None:
    """Runs only on cycles that nothing else wants, and goes first if memory runs out."""
    for thread in Path("/proc/self/task").iterdir():
        os.sched_setscheduler(int(thread.name), os.SCHED_IDLE, os.sched_param(0))
    Path("/proc/self/oom_score_adj").write_text("1000")


if __name__ == "__main__":
    die_with_parent()
    _step_back()
    print(msgspec.json.encode(update(msgspec.json.decode(sys.argv[2], type=Assignment))).decode())
