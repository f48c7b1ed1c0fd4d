"""The INT8 trunk as passes over its windows.

Between two gathers no token needs another window. So a thread takes one window through a whole block by itself, and
threads meet only once a block.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

import numpy as np
from llvmlite import ir

from ..models.manifest import Architecture
from . import graph
from . import simd_kernels as kernels
from .graph import PATCH, Linear, Weights
from .quantise import Quantised, quantise
from .simd import Array, Code, InstructionSet, Value, compiled

ENTRY = "trunk"
ALIGNMENT = 64  # bytes in a cache line

Area = Literal["frame", "weights", "constants", "tokens", "scratch"]  # the entry's arguments, before its counters
_AREAS: tuple[Area, ...] = get_args(Area)
_FLOAT, _BYTE = np.dtype(np.float32), np.dtype(np.uint8)


class Program(NamedTuple):
    machine_code: memoryview
    weights: memoryview  # in the order that they are read
    constants: memoryview
    tokens_bytes: int  # that the threads share
    scratch_bytes: int  # for each thread
    result_offset: int  # among the tokens
    counters: int


@dataclass
class Place:
    area: Area
    offset: int  # in bytes
    dtype: np.dtype
    window_bytes: int = 0  # from one window's part to the next's

    def among(self, areas: dict[Area, Array], window: Value) -> Array:
        return (areas[self.area] + (window * self.window_bytes + self.offset)).viewed_as(self.dtype)


class Step(NamedTuple):
    kernel: Callable[..., None]
    places: list[Place]
    constants: dict[str, int]


@dataclass
class Pass:
    windows: int
    rows: int  # tokens in each
    steps: list[Step] = field(default_factory=list)


class Tokens(NamedTuple):
    width: int
    place: Place | None = None
    # In place of `place`, for what is rounded as it is made: only the next layer knows how. It takes that rounding.
    make: Callable[[Place], Place] | None = None


def trunk_program(
    weights: Weights, ranges: Weights, architecture: Architecture, instructions: InstructionSet
) -> Program:
    ops = SimdOps(ranges, architecture, instructions)
    features = graph.trunk(ops, Tokens(PATCH * 3, Place("frame", 0, _BYTE)), weights, architecture)
    result = ops.shared(features)

    module = ir.Module()
    code = Code(module, ENTRY, instructions, [_BYTE] * len(_AREAS) + [np.dtype(np.int32)])
    areas: dict[Area, Array] = dict(zip(_AREAS, code.arguments))
    counters = code.arguments[-1]
    for number, one in enumerate(ops.passes):
        for window in code.share_out(counters + 2 * number, one.windows):
            for kernel, places, constants in one.steps:
                code.call(kernel, [place.among(areas, window) for place in places], constants)
    code.finish()
    return Program(
        machine_code=memoryview(compiled(module, instructions)),
        weights=memoryview(ops.stored["weights"]),
        constants=memoryview(ops.stored["constants"]),
        tokens_bytes=2 * ops.stage_bytes,  # passes write to each half in turn
        scratch_bytes=ops.scratch_bytes,
        result_offset=result.offset,
        counters=2 * len(ops.passes),
    )


class SimdOps:
    """Lists the passes of a trunk, for one image."""

    def __init__(self, ranges: Weights, architecture: Architecture, instructions: InstructionSet) -> None:
        self.ranges, self.instructions, self.window = ranges, instructions, architecture.window
        self.passes: list[Pass] = []
        self.stored = {"weights": bytearray(), "constants": bytearray()}
        self.stage_bytes = (architecture.size // PATCH) ** 2 * architecture.width * _FLOAT.itemsize  # the largest's
        self.scratch_bytes = self._scratch_in_use = 0

    def patches(self, frames: Tokens, size: int) -> Tokens:
        return self.take(frames, graph.by_patch(size), PATCH)

    def take(self, x: Tokens, index: np.ndarray, joined: int = 1) -> Tokens:
        source, tokens = self.shared(x), len(index) // joined
        rows = min(self.window**2, tokens)
        self.passes.append(Pass(tokens // rows, rows))
        self._scratch_in_use = 0
        out = self._new(joined * x.width)
        places = [source, self._by_window(index.astype(np.int32)), out]
        self.passes[-1].steps.append(Step(kernels.gather, places, {"rows": joined * rows, "width": x.width}))
        return Tokens(joined * x.width, out)

    def shared(self, x: Tokens) -> Place:
        """Has the step that made these tokens write them where every thread can read them, once its pass is over."""
        assert x.place
        if x.place.area == "scratch":
            x.place.area, x.place.offset = "tokens", len(self.passes) % 2 * self.stage_bytes
            x.place.window_bytes = self.passes[-1].rows * x.width * _FLOAT.itemsize
        return Place(x.place.area, x.place.offset, x.place.dtype)

    def norm(self, x: Tokens, scale: np.ndarray, shift: np.ndarray) -> Tokens:
        return Tokens(x.width, self._norm(x, self._constant(np.concatenate([scale, shift])), _FLOAT))

    def linear(
        self, x: Tokens, layer: Linear, *, norm: bool = False, gelu: bool = False, residual: Tokens | None = None
    ) -> Tokens:
        inputs, outputs = layer.weight.shape
        shape = {"inputs": inputs, "outputs": outputs}
        if layer.name == "patch_embed":  # the one layer that stays in FP32
            places = [x.place, self._constant(layer.weight), self._constant(layer.bias), out := self._new(outputs)]
            self._add(kernels.float_linear, places, shape)
            return Tokens(outputs, out)
        rounded, int8 = self._rounded(x, layer, norm)
        given = [rounded, *self._layer(int8, np.arange(outputs)[None])]

        def with_gelu(rounding: Place) -> Place:
            out = self._new(outputs, self.instructions.rounded_type)
            self._add(kernels.linear_with_gelu, [*given, rounding, out], shape)
            return out

        if gelu:
            return Tokens(outputs, make=with_gelu)
        out = self._new(outputs)
        self._add(kernels.linear, [*given, out, *([residual.place] if residual else [])], shape)
        return Tokens(outputs, out)

    def attend(self, x: Tokens, qkv: Linear, bias: np.ndarray) -> Tokens:
        windows, heads, rows, _ = bias.shape
        rounded, int8 = self._rounded(x, qkv, norm=True)
        to_base_2 = np.repeat([math.log2(math.e), 1, 1], x.width)  # of the queries
        int8 = int8._replace(weight_scale=int8.weight_scale * to_base_2, bias=int8.bias * to_base_2)
        by_head = np.arange(3 * x.width).reshape(3, heads, -1).transpose(1, 0, 2).reshape(heads, -1)
        layer = self._layer(int8, by_head)
        padding = [(0, 0)] * 3 + [(0, kernels.padded(rows, self.instructions.lanes) - rows)]
        by_key = np.pad(bias.swapaxes(2, 3) * math.log2(math.e), padding).astype(np.float16)
        its_bias = self._by_window(by_key) if windows > 1 else self._store("constants", by_key)

        def make(rounding: Place) -> Place:
            floats = kernels.attention_scratch(rows, x.width // heads, self.instructions.lanes)
            scratch, out = self._scratch(floats, _FLOAT), self._new(x.width, self.instructions.rounded_type)
            self._add(
                kernels.attend, [rounded, *layer, its_bias, rounding, scratch, out], {"width": x.width, "heads": heads}
            )
            return out

        return Tokens(x.width, make=make)

    def _rounded(self, x: Tokens, layer: Linear, norm: bool) -> tuple[Place, Quantised]:
        """The layer's input as it reads it, and the layer in INT8."""
        int8 = quantise(layer, self.ranges[layer.name], centred=norm, bound_pairs=self.instructions.products == "pairs")
        shift = int8.shift / int8.input_scale + int8.input_zero + 0.5  # the kernels round down
        rounding = self._constant(np.concatenate([int8.smoothing / int8.input_scale, shift]))
        return x.make(rounding) if x.make else self._norm(x, rounding, self.instructions.rounded_type), int8

    def _norm(self, x: Tokens, rounding: Place, dtype: np.dtype) -> Place:
        self._add(kernels.norm, [x.place, rounding, out := self._new(x.width, dtype)], {"width": x.width})
        return out

    def _layer(self, int8: Quantised, parts: np.ndarray) -> tuple[Place, Place]:
        """Its weights, and its scales and biases. Each row of `parts` has the outputs of one product."""
        scale = int8.weight_scale * int8.input_scale
        bias = int8.bias - int(int8.input_zero) * int8.weight.sum(0, np.int64) * scale
        weights = np.stack([kernels.packed(int8.weight[:, columns], self.instructions) for columns in parts])
        return self._store("weights", weights), self._constant(np.concatenate([scale[parts], bias[parts]], 1))

    def _add(self, kernel: Callable[..., None], places: list, constants: dict[str, int]) -> None:
        self.passes[-1].steps.append(Step(kernel, places, {"rows": self.passes[-1].rows, **constants}))

    def _new(self, width: int, dtype: np.dtype = _FLOAT) -> Place:
        return self._scratch(self.passes[-1].rows * width, dtype)

    def _scratch(self, count: int, dtype: np.dtype) -> Place:
        place = Place("scratch", self._scratch_in_use, dtype)
        self._scratch_in_use += kernels.padded(count * dtype.itemsize, ALIGNMENT)
        self.scratch_bytes = max(self.scratch_bytes, self._scratch_in_use)
        return place

    def _by_window(self, array: np.ndarray) -> Place:
        place = self._store("constants", array)
        place.window_bytes = array.nbytes // self.passes[-1].windows
        return place

    def _constant(self, array: np.ndarray) -> Place:
        return self._store("constants", array.astype(np.float32))

    def _store(self, area: Literal["weights", "constants"], array: np.ndarray) -> Place:
        place = Place(area, len(self.stored[area]), array.dtype)
        self.stored[area] += array.tobytes() + bytes(-array.nbytes % ALIGNMENT)
        return place
