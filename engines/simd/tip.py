"""The tip, in 16-bit integers. They need no ranges, so an update's tip runs as it is.

The tip has one window, so a task takes a slice of the heads, or of the MLP's units, through half a block. Each gives
the result as if all slices were like its own. The next pass begins with the mean of those, which is the true result.
"""

import math
from typing import NamedTuple

import numpy as np

from ...models.manifest import Architecture
from ...models.schema import Schema
from .. import graph
from ..engine import UnavailableError
from ..graph import Linear, Weights
from . import attention, kernels
from .code import FLOAT, WORD
from .instructions import InstructionSet
from .plan import Place, Plan, Program
from .products import WORDS_LENGTH, in_words, padded

_MOST_SLICES = 4


class Tokens(NamedTuple):
    width: int  # of a task's
    place: Place
    versions: int = 1  # one from each slice


def tip_program(weights: Weights, architecture: Architecture, schema: Schema, instructions: InstructionSet) -> Program:
    """It ends at the logits."""
    (rows, width), slices = architecture.feature_shape, math.gcd(architecture.heads[-1], _MOST_SLICES)
    most_floats = max(slices * rows * width, padded(sum(schema.sizes), instructions.lanes))
    plan = Plan(instructions._replace(products="words"), most_floats)
    features = Tokens(width, Place("input", 0, FLOAT))
    logits = graph.tip(WordOps(plan, rows, slices), features, weights, architecture, schema)
    return plan.program(logits.place, logits.width)


class WordOps:
    def __init__(self, plan: Plan, rows: int, slices: int) -> None:
        self.plan, self.rows, self.slices, self.lanes = plan, rows, slices, plan.instructions.lanes

    def take(self, x: Tokens, index: np.ndarray, joined: int = 1) -> Tokens:
        raise UnavailableError("the model's last stage has more than one window")

    def attend(self, x: Tokens, qkv: Linear, bias: np.ndarray) -> Tokens:
        plan, heads = self.plan, bias.shape[1]
        head, own_width, step = x.width // heads, x.width // self.slices, math.sqrt(x.width) / WORDS_LENGTH
        words = self._begin_with_norm(x, self.slices, scale=1 / step, dtype=WORD)
        by_head, factors, left_out, units = attention.heads_of(qkv, heads)
        score_count, word_count = attention.scratch_sizes(self.rows, head, self.lanes)
        weight, scale = in_words((qkv.weight * factors)[:, by_head].swapaxes(0, 1))
        places = [
            words,
            *plan.layer(weight, scale * step, ((qkv.bias - left_out) * factors)[by_head], by_task=True),
            plan.constant(units, by_task=True),
            plan.constant(attention.bias_by_key(bias, self.lanes), by_task=True),
            self._scaling(1.0, own_width),
            plan.scratch(score_count),
            plan.scratch(word_count, WORD),
            out := plan.tokens(own_width),
        ]
        plan.add(attention.attend, places, inputs=x.width, heads=heads // self.slices, head=head)
        return Tokens(own_width, out)

    def linear(
        self, x: Tokens, layer: Linear, *, norm: bool = False, gelu: bool = False, residual: Tokens | None = None
    ) -> Tokens:
        plan, source = self.plan, self._begin_with_norm(x, self.slices) if norm else x.place
        tasks = plan.current.tasks
        if residual:  # each slice has its own inputs
            weight, bias = np.stack(np.split(tasks * layer.weight, tasks)), np.tile(layer.bias, (tasks, 1))
        else:  # its own outputs
            weight, bias = np.stack(np.split(layer.weight, tasks, 1)), layer.bias.reshape(tasks, -1)
        padding = (0, -bias.shape[1] % self.lanes)
        weight = np.pad(weight, [(0, 0), (0, x.width - weight.shape[1]), padding])
        outputs = weight.shape[2]
        places = [
            source,
            *plan.layer(*in_words(weight), np.pad(bias, [(0, 0), padding]), by_task=True),
            plan.tokens(x.width, WORD),
            plan.tokens(self.lanes),
            out := plan.tokens(outputs),
            *([residual.place] if residual else []),  # each slice adds its own version
        ]
        plan.add(kernels.linear_in_words, places, inputs=x.width, outputs=outputs, with_gelu=gelu)
        return Tokens(outputs, out, tasks if residual else 1)

    def pool(self, x: Tokens) -> Tokens:
        """What follows is little work, so it is one task."""
        normed = self._begin_with_norm(x, tasks=1)
        self.plan.add(kernels.mean, [normed, out := self.plan.scratch(x.width)], width=x.width)
        self.plan.current.rows = 1
        return Tokens(x.width, out)

    def softmax(self, x: Tokens, sizes: list[int]) -> Tokens:
        """That is left to NumPy."""
        return x

    def _begin_with_norm(self, x: Tokens, tasks: int, scale: float = 1.0, dtype: np.dtype = FLOAT) -> Place:
        plan = self.plan
        plan.move_to_shared(x.place, x.width)
        plan.begin(tasks, self.rows)
        merged, normed = plan.tokens(x.width), plan.tokens(x.width, dtype)
        plan.add(kernels.mean, [x.place.whole, merged], rows=x.versions, width=self.rows * x.width)
        plan.add(kernels.norm, [merged, self._scaling(scale, x.width), normed], width=x.width)
        return normed

    def _scaling(self, scale: float, width: int) -> Place:
        """A kernel's `rounding`, with no shift."""
        return self.plan.constant(np.repeat([scale, 0.0], width))
