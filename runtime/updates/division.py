"""Which labelled frames an update trains on, and which it is judged by."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...data.splits import hold_out
from ...models.schema import NO_LABEL, Schema
from ...train.adaptation.significance import fewest_groups
from ..buffer.buffer import Buffer
from ..buffer.labels import LabelledFrame
from ..buffer.recorder import STRETCH_S

HELD_OUT_SHARE = 0.25
FEWEST_TO_TRAIN = FEWEST_HELD_OUT = 10
FEWEST_REHEARSED = 100


class Division(NamedTuple):
    """New frames were labelled since the parent version was made."""

    new_train: list[LabelledFrame]
    new_held_out: list[LabelledFrame]
    earlier_train: list[LabelledFrame]
    earlier_held_out: list[LabelledFrame]

    def shortfall(self, earlier_tries: int) -> str | None:
        if not self.new_train and not self.new_held_out:
            return "no frame has been labelled since this version was made"
        groups, needed = len({frame.group for frame in self.new_held_out}), fewest_groups(earlier_tries)
        if len(self.new_train) >= FEWEST_TO_TRAIN and len(self.new_held_out) >= FEWEST_HELD_OUT and groups >= needed:
            return None
        return (
            f"too little evidence: {len(self.new_train)} newly labelled frames to train on and "
            f"{len(self.new_held_out)} held out in {groups} groups, where it takes {FEWEST_TO_TRAIN}, "
            f"{FEWEST_HELD_OUT} and {needed}. Label frames of about {round(needed / HELD_OUT_SHARE)} stretches of "
            f"{STRETCH_S} s, or imported groups, in all; those labelled so far are kept"
        )


def divide(
    buffer: Buffer,
    schema: Schema,
    labelled: list[LabelledFrame],
    is_new: Callable[[LabelledFrame], bool],
    earlier_tries: int,
) -> Division:
    """Earlier frames are sampled, so that an update's time follows the new labels and not the vehicle's age."""
    usable = [frame for frame in labelled if max(schema.indices(frame.labels)) != NO_LABEL]
    new = [frame for frame in usable if is_new(frame)]
    settled = buffer.frames.sides()
    is_held_out = hold_out(((frame.group, frame.labels) for frame in new), HELD_OUT_SHARE, settled)
    new_train = [frame for frame in new if not is_held_out[frame.group]]

    old = [frame for frame in usable if not is_new(frame) and frame.group in settled]
    earlier = [old[row] for row in np.random.default_rng(len(old)).permutation(len(old))]
    most_earlier = max(len(new_train), FEWEST_REHEARSED)
    division = Division(
        new_train=new_train,
        new_held_out=[frame for frame in new if is_held_out[frame.group]],
        earlier_train=[frame for frame in earlier if not settled[frame.group]][:most_earlier],
        earlier_held_out=[frame for frame in earlier if settled[frame.group]][:most_earlier],
    )
    if not division.shortfall(earlier_tries):
        buffer.db.write(lambda: buffer.frames.settle_sides(is_held_out))
    return division
