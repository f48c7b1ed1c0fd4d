"""The trunk, in INT8.

Between two gathers no token needs another window. So a task takes one window through a whole block, and threads meet
only once a block.
"""

from collections.abc import Callable

import numpy as np

from ...models.manifest import Architecture
from .. import graph
from ..graph import PATCH, Linear, Weights
from ..quantise import Quantised, quantise
from . import attention, kernels, runs
from .code import BYTE, FLOAT, WORD
from .instructions import InstructionSet
from .plan import Place, Plan, Program
from .products import in_words


class Tokens:
    """`make` lists the step that makes them, which for some must wait: it takes the rounding of the next layer."""

    def __init__(self, width: int, place: Place | None = None, make: Callable[[Place], Place] | None = None) -> None:
        self.width, self._place, self.make = width, place, make

    @property
    def place(self) -> Place:
        assert self._place, "only a linear layer can read these"
        return self._place


def trunk_program(
    weights: Weights, ranges: Weights, architecture: Architecture, instructions: InstructionSet
) -> Program:
    plan = Plan(instructions, most_shared_floats=(architecture.size // PATCH) ** 2 * architecture.width)
    frame = Tokens(PATCH * 3, Place("input", 0, BYTE))
    features = graph.trunk(Int8Ops(plan, ranges, architecture.window), frame, weights, architecture)
    return plan.program(features.place, features.width)


class Int8Ops:
    def __init__(self, plan: Plan, ranges: Weights, window: int) -> None:
        self.plan, self.ranges, self.window = plan, ranges, window
        self.rounded_type = plan.instructions.rounded_type

    def patches(self, frames: Tokens, size: int) -> Tokens:
        return self.take(frames, graph.by_patch(size), PATCH)

    def take(self, x: Tokens, index: np.ndarray, joined: int = 1) -> Tokens:
        plan, tokens = self.plan, len(index) // joined
        plan.move_to_shared(x.place, x.width)
        source, rows = x.place.whole, min(self.window**2, tokens)
        plan.begin(tasks=tokens // rows, rows=rows)
        out = plan.tokens(joined * x.width, WORD if source.dtype == BYTE else FLOAT)
        places = [source, plan.constant(index.astype(np.int32), by_task=True), out]
        plan.add(kernels.gather, places, rows=joined * rows, width=x.width)
        return Tokens(joined * x.width, out)

    def norm(self, x: Tokens, scale: np.ndarray, shift: np.ndarray) -> Tokens:
        scale_and_shift = self.plan.constant(np.concatenate([scale, shift]))
        return Tokens(x.width, self._norm(x, scale_and_shift, self.plan.tokens(x.width)))

    def linear(
        self, x: Tokens, layer: Linear, *, norm: bool = False, gelu: bool = False, residual: Tokens | None = None
    ) -> Tokens:
        plan, (inputs, outputs) = self.plan, layer.weight.shape
        if layer.name == "patch_embed":  # pixels are whole numbers already, and its weights get 16 bits
            given = [x.place, *plan.layer(*in_words(layer.weight[None]), layer.bias[None])]
            plan.add(kernels.linear, [*given, out := plan.tokens(outputs)], inputs=inputs, outputs=outputs)
            return Tokens(outputs, out)
        rounded, int8 = self._rounded(x, layer, norm)
        given = [rounded, *self._layer(int8, np.arange(outputs)[None])]

        def with_gelu(rounding: Place) -> Place:
            out = self._room_for_rounded(outputs)
            plan.add(kernels.linear_with_gelu, [*given, rounding, out], inputs=inputs, outputs=outputs)
            return out

        if gelu:
            return Tokens(outputs, make=with_gelu)
        places = [*given, out := plan.tokens(outputs), *([residual.place] if residual else [])]
        plan.add(kernels.linear, places, inputs=inputs, outputs=outputs)
        return Tokens(outputs, out)

    def attend(self, x: Tokens, qkv: Linear, bias: np.ndarray) -> Tokens:
        plan, lanes, (windows, heads, rows, _) = self.plan, self.plan.instructions.lanes, bias.shape
        rounded, int8 = self._rounded(x, qkv, norm=True)
        by_head, factors, left_out, units = attention.heads_of(qkv, heads)
        int8 = int8._replace(weight_scale=int8.weight_scale * factors, bias=(int8.bias - left_out) * factors)
        its_bias = plan.constant(attention.bias_by_key(bias, lanes), by_task=windows > 1)
        given = [rounded, *self._layer(int8, by_head), plan.constant(units), its_bias]

        def make(rounding: Place) -> Place:
            head, out = x.width // heads, self._room_for_rounded(x.width)
            scores, words = attention.scratch_sizes(rows, head, lanes)
            places = [*given, rounding, plan.scratch(scores), plan.scratch(words, WORD), out]
            plan.add(attention.attend, places, inputs=x.width, heads=heads, head=head)
            return out

        return Tokens(x.width, make=make)

    def _rounded(self, x: Tokens, layer: Linear, norm: bool) -> tuple[Place, Quantised]:
        """The layer's input as it reads it, and the layer in INT8."""
        bound_pairs = self.plan.instructions.products == "pairs"
        int8 = quantise(layer, self.ranges[layer.name], centred=norm, bound_pairs=bound_pairs)
        shift = int8.shift / int8.input_scale + int8.input_zero + 0.5  # the kernels round down
        rounding = self.plan.constant(np.concatenate([int8.smoothing / int8.input_scale, shift]))
        rounded = x.make(rounding) if x.make else self._norm(x, rounding, self._room_for_rounded(x.width))
        if runs.are_used(int8.weight.dtype, x.width, self.plan.instructions):
            zero = self.plan.constant(np.full(2, int8.input_zero, WORD))
            self.plan.add(runs.measure, [rounded, zero], inputs=x.width)
        return rounded, int8

    def _room_for_rounded(self, width: int) -> Place:
        """And for the lengths that may follow them, even if each row is a tile."""
        return self.plan.tokens(width + runs.lengths_bytes(width, self.plan.instructions.lanes), self.rounded_type)

    def _norm(self, x: Tokens, rounding: Place, out: Place) -> Place:
        self.plan.add(kernels.norm, [x.place, rounding, out], width=x.width)
        return out

    def _layer(self, int8: Quantised, products: np.ndarray) -> list[Place]:
        """Each row of `products` has the outputs of one."""
        scale = int8.weight_scale * int8.input_scale
        zero, weight = int(int8.input_zero), int8.weight[:, products].swapaxes(0, 1)
        bias = int8.bias - zero * int8.weight.sum(0, np.int64) * scale
        return self.plan.layer(weight, scale[products], bias[products], input_zero=zero)
