"""The child process of an update. It prints a verdict, and leaves a promoted tip on disk as the line's candidate."""

import os
import sys
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from ...core.errors import RoadsceneError
from ...core.processes import die_with_parent
from ...core.storage import atomic
from ...data.splits import hold_out
from ...engines.choice import open_backend
from ...models.schema import NO_LABEL, Schema
from ...train.adaptation.gate import FEWEST_HELD_OUT
from ...train.adaptation.verdict import Verdict
from ..buffer.buffer import Buffer
from ..buffer.features import features_of
from ..buffer.labels import LabelledFrame
from ..buffer.recorder import STRETCH_S
from ..state import State
from .child import Assignment

HELD_OUT_SHARE = 0.25
FEWEST_TO_TRAIN = 10
FEWEST_REHEARSED = 100


class Division(NamedTuple):
    """The buffer's labelled frames by their use. New ones were labelled since the parent version was made."""

    new_train: list[LabelledFrame]
    new_held_out: list[LabelledFrame]
    earlier_train: list[LabelledFrame]
    earlier_held_out: list[LabelledFrame]

    @property
    def has_enough_new(self) -> bool:
        return len(self.new_train) >= FEWEST_TO_TRAIN and len(self.new_held_out) >= FEWEST_HELD_OUT


def update(task: Assignment) -> Verdict:
    state = State(task.state)
    line, buffer = state.line(), state.buffer()
    labelled = buffer.labels.labelled_frames(without=[*task.set_aside, (task.newest_label, sys.maxsize)])
    frames = _divide(buffer, line.factory.schema, list(labelled.values()), line.ledger().labels_through(task.parent))
    if not frames.new_train and not frames.new_held_out:
        return Verdict("skipped", "no frame has been labelled since this version was made")
    if not frames.has_enough_new:
        return Verdict(
            "skipped",
            f"too little evidence: {len(frames.new_train)} newly labelled frames to train on and "
            f"{len(frames.new_held_out)} held out, where it takes {FEWEST_TO_TRAIN} and {FEWEST_HELD_OUT}; "
            f"frames are held out by group, or by stretches of {STRETCH_S} s",
        )
    return _train(state, buffer, task, frames)


def _train(state: State, buffer: Buffer, task: Assignment, frames: Division) -> Verdict:
    """torch takes seconds to import, so it waits until there is something to learn."""
    from ...export.bundle import write_tip
    from ...models.checkpoint import load_tip
    from ...train.adaptation.search import FactoryKnowledge, LabelledFeatures, UpdateData, search
    from ...train.machine import cap_gpu_memory

    settings, line = state.settings(), state.line()
    factory = line.factory
    cap_gpu_memory(settings.update.memory_mb)
    backend, _ = open_backend(task.backend, factory, cameras=settings.cameras)

    def loaded(chosen: list[LabelledFrame]) -> LabelledFeatures:
        labels = {frame.id: factory.schema.indices(frame.labels) for frame in chosen}
        features = dict(features_of(buffer, labels, backend, factory.architecture))
        matrix = np.array([labels[frame] for frame in features], np.int64)
        return LabelledFeatures(list(features.values()), matrix.reshape(-1, len(factory.schema.attributes)))

    data = UpdateData(
        train=loaded(frames.new_train + frames.earlier_train),
        new=loaded(frames.new_held_out),
        earlier=loaded(frames.earlier_held_out),
    )
    if not data.train.features or not data.new.features:
        return Verdict("skipped", "the labelled frames left the buffer")
    verdict, tip = search(FactoryKnowledge.of(factory), load_tip(line.folder(task.parent)), data, settings.update)
    if tip is None:
        return verdict
    try:
        with atomic(line.candidate_path) as partial:
            backend.load_tip(write_tip(tip, factory, partial))  # which compares it with its reference
    except RoadsceneError as error:
        return Verdict("rejected", str(error), None, verdict.trials)
    return verdict


def _divide(buffer: Buffer, schema: Schema, labelled: list[LabelledFrame], learned_through: int) -> Division:
    """Earlier frames are sampled, so that an update's time follows the new labels and not the vehicle's age."""
    usable = [frame for frame in labelled if max(schema.indices(frame.labels)) != NO_LABEL]
    new = [frame for frame in usable if frame.newest_label > learned_through]
    settled = buffer.frames.sides()
    is_held_out = hold_out(((frame.group, frame.labels) for frame in new), HELD_OUT_SHARE, settled)
    new_train = [frame for frame in new if not is_held_out[frame.group]]

    shuffled = [usable[row] for row in np.random.default_rng(learned_through).permutation(len(usable))]
    earlier = [frame for frame in shuffled if frame.newest_label <= learned_through and frame.group in settled]
    most_earlier = max(len(new_train), FEWEST_REHEARSED)
    division = Division(
        new_train=new_train,
        new_held_out=[frame for frame in new if is_held_out[frame.group]],
        earlier_train=[frame for frame in earlier if not settled[frame.group]][:most_earlier],
        earlier_held_out=[frame for frame in earlier if settled[frame.group]][:most_earlier],
    )
    if division.has_enough_new:
        buffer.db.write(lambda: buffer.frames.settle_sides(is_held_out))
    return division


def _step_back() -> None:
    """Runs only on cycles that nothing else wants, and goes first if memory runs out."""
    for thread in Path("/proc/self/task").iterdir():
        os.sched_setscheduler(int(thread.name), os.SCHED_IDLE, os.sched_param(0))
    Path("/proc/self/oom_score_adj").write_text("1000")


if __name__ == "__main__":
    die_with_parent()
    _step_back()
    assignment = msgspec.json.decode(sys.argv[2], type=Assignment)
    print(msgspec.json.encode(update(assignment)).decode())
