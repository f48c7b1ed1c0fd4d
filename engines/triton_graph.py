"""The inference graph as a list of Triton launches over fixed buffers: four a block, or five in a large batch."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from ..core.errors import RoadsceneError
from ..models.familiarity import Familiarity
from ..models.manifest import Architecture
from ..models.schema import Schema
from . import graph, tilings
from . import triton_kernels as kernels
from .graph import PATCH, PIXEL_CENTRE, Linear, Weights
from .tilings import Tiling

MAX_RUN = 64  # tokens in a window; more would not fit an Orin's shared memory
SEPARATE_QKV_FROM = 4  # images in a batch; then one large product beats a small one for each window and head
_MOMENTS_GROUP = 32  # channels; no tile of outputs is narrower
_PADDING_BIAS = -10_000.0
_VALUES_PER_PROGRAM = 4096  # in the kernels that take whole tokens
COMPILER_OPTIONS = {"enable_fp_fusion": True}  # multiply and add in one step, which Triton 3.10 does only if asked

Grid = Callable[[Tiling], tuple[int, ...]]


@dataclass
class Launch:
    kernel: Any
    grid: Grid
    arguments: tuple[Tensor | int, ...]
    constants: dict[str, int]
    tilings: list[Tiling]  # to choose among; the first is used

    @cached_property
    def shape(self) -> str:
        """Launches of one shape share their best tiling."""
        sizes = [str(value.dtype) if isinstance(value, Tensor) else value for value in self.arguments]
        return f"{self.kernel.fn.__name__} {sizes} {self.constants} {self.grid(self.tilings[0])}"

    def __call__(self, tiling: Tiling | None = None) -> None:
        tiling = self.tilings[0] if tiling is None else tiling
        self.kernel[self.grid(tiling)](*self.arguments, **self._options(tiling))

    def compile(self, tiling: Tiling) -> None:
        self.kernel.warmup(*self.arguments, grid=self.grid(tiling), **self._options(tiling))

    def _options(self, tiling: Tiling) -> dict[str, int]:
        return COMPILER_OPTIONS | self.constants | tiling | ({"launch_pdl": True} if self.constants["OVERLAP"] else {})


class Program(NamedTuple):
    source: Tensor
    launches: list[Launch]
    result: Tensor

    def run(self) -> None:
        for launch in self.launches:
            launch()


class Tokens(NamedTuple):
    stored: Tensor  # [rows, width]
    rows: np.ndarray  # [batch, tokens, joined]: the stored rows that make up each token
    moments: Tensor | None = None  # [rows, 2, groups], where the kernel that wrote them gave those too

    @property
    def width(self) -> int:
        return self.stored.shape[1]

    @property
    def total(self) -> int:
        """Of all images' tokens."""
        return self.rows.shape[0] * self.rows.shape[1]


def trunk_program(ops: "TritonOps", weights: Weights, architecture: Architecture, batch: int) -> Program:
    frames = torch.zeros(batch, architecture.size, architecture.size, 3, dtype=torch.uint8, device=ops.device)
    features = graph.trunk(ops, _in_order(frames.view(batch, -1, PATCH * 3)), weights, architecture)
    return Program(frames, ops.launches, features.stored.view(batch, *architecture.feature_shape))


def tip_program(
    ops: "TritonOps",
    weights: Weights,
    architecture: Architecture,
    schema: Schema,
    batch: int,
    familiarity: Familiarity | None = None,
) -> Program:
    tokens, channels = architecture.feature_shape
    inputs = torch.zeros(batch, tokens + bool(familiarity), channels, dtype=torch.float16, device=ops.device)
    if familiarity:
        result = graph.watchful_tip(ops, _in_order(inputs), weights, architecture, schema, familiarity)
    else:
        result = graph.tip(ops, _in_order(inputs), weights, architecture, schema)
    return Program(inputs, ops.launches, result.stored)


def _in_order(tensor: Tensor) -> Tokens:
    batch, tokens, width = tensor.shape
    return Tokens(tensor.view(-1, width), np.arange(batch * tokens).reshape(batch, tokens, 1))


def _group_of(width: int) -> int:
    return math.gcd(width, _MOMENTS_GROUP)


def _moments_shape(width: int) -> dict[str, int]:
    groups = width // _group_of(width)
    return {"GROUPS": groups, "GROUP_TILE": next_power_of_2(groups)}


class TritonOps:
    """Lists the launches of one program. `overlap` needs a GPU from Hopper on."""

    def __init__(self, device: str, overlap: bool = False) -> None:
        self.device, self.overlap = device, overlap
        self.launches: list[Launch] = []
        self._unused = torch.zeros(1, device=device)  # for an argument that a kernel's constants switch off

    def patches(self, frames: Tokens, size: int) -> Tokens:
        return self.take(frames, graph.by_patch(size), PATCH)

    def take(self, x: Tokens, index: np.ndarray, joined: int = 1) -> Tokens:
        return x._replace(rows=x.rows[:, index].reshape(len(x.rows), -1, joined))

    def norm(self, x: Tokens, scale: np.ndarray, shift: np.ndarray, dtype: torch.dtype = torch.float16) -> Tokens:
        out = self._new(x, x.width, dtype)
        arguments = (*self._read(x), self._upload(scale), self._upload(shift), out.stored, x.total)
        self._launch_on_whole_tokens(kernels.norm, x, arguments, {})
        return out

    def linear(
        self, x: Tokens, layer: Linear, *, norm: bool = False, gelu: bool = False, residual: Tokens | None = None
    ) -> Tokens:
        if x.stored.dtype == torch.float32:
            return self._vector(x, layer, gelu)
        is_normalised_next = not gelu and x.stored.dtype != torch.uint8
        return self._product(x, layer, norm, gelu, residual, with_moments=is_normalised_next)

    def attend(self, x: Tokens, qkv: Linear, bias: np.ndarray) -> Tokens:
        biases, heads, run, _ = bias.shape
        if run > MAX_RUN:
            raise RoadsceneError(f"the fused back end takes windows of up to {MAX_RUN} tokens; use another --backend")
        run_tile, out = tilings.covering(MAX_RUN, run), self._new(x, x.width, torch.float16)
        padding = [(0, 0), (0, 0), (0, run_tile - run), (0, run_tile - run)]
        padded_bias = self._upload(np.pad(bias, padding, constant_values=_PADDING_BIAS), torch.float16)
        choices, is_projected = tilings.for_attention(x.width), len(x.rows) >= SEPARATE_QKV_FROM
        if is_projected:
            projected = self._product(x, qkv, norm=True, gelu=False, residual=None, with_moments=False)
            inputs, choices = (*self._read(projected), self._unused, self._unused, self._unused), choices[:1]
        else:
            inputs = (*self._read(x), self._moments_of(x), *self._layer(qkv, True, torch.float16))
        constants = {"WIDTH": x.width, "HEAD": x.width // heads, "RUN": run, "RUN_TILE": run_tile, "BIASES": biases}
        constants |= _moments_shape(x.width) | {"PROJECTED": is_projected}
        arguments = (*inputs, padded_bias, out.stored)
        self._launch(kernels.attend, lambda _: (heads, x.total // run), arguments, constants, choices)
        return out

    def pool(self, x: Tokens) -> Tokens:
        return self.mean(self.norm(x, np.ones(x.width), np.zeros(x.width), torch.float32))

    def mean(self, x: Tokens) -> Tokens:
        batch, tokens, _ = x.rows.shape
        out = _in_order(torch.zeros(batch, 1, x.width, device=self.device))
        constants = {"TOKENS": tokens, "TOKEN_TILE": next_power_of_2(tokens), "WIDTH": x.width, "WIDTH_TILE": 64}
        self._launch(kernels.mean, lambda _: (batch, cdiv(x.width, 64)), (x.stored, out.stored), constants)
        return out

    def less_last(self, x: Tokens) -> Tokens:
        batch, tokens = len(x.rows), x.rows.shape[1] - 1
        out = _in_order(torch.zeros(batch, tokens, x.width, dtype=torch.float16, device=self.device))
        moments = self._new_moments(out)
        constants = {"TOKENS": tokens, "WIDTH": x.width, "WIDTH_TILE": next_power_of_2(x.width)}
        constants["GROUP"] = _group_of(x.width)
        self._launch(kernels.less_last, lambda _: (tokens, batch), (x.stored, out.stored, moments), constants)
        return out._replace(moments=moments)

    def join(self, first: Tokens, second: Tokens) -> Tokens:
        out = self._new(first, first.width + second.width, torch.float32)
        constants = {"FIRST": first.width, "SECOND": second.width, "WIDTH_TILE": next_power_of_2(out.width)}
        self._launch(kernels.join, lambda _: (first.total,), (first.stored, second.stored, out.stored), constants)
        return out

    def softmax(self, x: Tokens, sizes: list[int]) -> Tokens:
        out = self._new(x, sum(sizes), torch.float32)
        arguments = (x.stored, self._upload(np.cumsum([0, *sizes]), torch.int32), out.stored)
        constants = {"WIDTH": sum(sizes), "CLASS_TILE": next_power_of_2(max(sizes))}
        self._launch(kernels.softmax, lambda _: (len(x.rows), len(sizes)), arguments, constants)
        return out

    def _product(
        self, x: Tokens, layer: Linear, norm: bool, gelu: bool, residual: Tokens | None, with_moments: bool
    ) -> Tokens:
        outputs = len(layer.bias)
        out = self._new(x, outputs, torch.float16)
        out_moments = self._new_moments(out) if with_moments else self._unused
        arguments = (
            *self._read(x),
            self._moments_of(x) if norm else self._unused,
            *self._layer(layer, norm, torch.float16),
            *(self._read(residual) if residual else (self._unused, self._unused)),
            out.stored,
            out_moments,
            x.total,
        )
        constants = {
            "JOINED": x.rows.shape[2],
            "WIDTH": x.width,
            "OUTPUTS": outputs,
            "CENTRE": PIXEL_CENTRE if x.stored.dtype == torch.uint8 else 0,
            "NORM": norm,
            **_moments_shape(x.width),
            "GELU": gelu,
            "RESIDUAL": residual is not None,
            "OUT_GROUP": _group_of(outputs) if with_moments else 0,
        }

        def grid(tiling: Tiling) -> tuple[int, int]:
            return cdiv(outputs, tiling["OUTPUT_TILE"]), cdiv(x.total, tiling["TOKEN_TILE"])

        self._launch(kernels.linear, grid, arguments, constants, tilings.for_linear(x.total, x.width, outputs))
        return out._replace(moments=out_moments) if with_moments else out

    def _vector(self, x: Tokens, layer: Linear, gelu: bool) -> Tokens:
        outputs = len(layer.bias)
        out = self._new(x, outputs, torch.float32)
        arguments = (x.stored, *self._layer(layer, False, torch.float32), out.stored)
        constants = {"WIDTH": x.width, "WIDTH_TILE": next_power_of_2(x.width), "OUTPUTS": outputs, "GELU": gelu}
        constants["IMAGES"] = x.total

        def grid(tiling: Tiling) -> tuple[int]:
            return (outputs // tiling["OUTPUT_TILE"],)

        self._launch(kernels.vector, grid, arguments, constants, tilings.for_vector(outputs))
        return out

    def _moments_of(self, x: Tokens) -> Tensor:
        if x.moments is not None:
            return x.moments
        moments = self._new_moments(x)
        arguments = (x.stored, moments, len(x.stored))
        self._launch_on_whole_tokens(kernels.moments, x, arguments, {"GROUP": _group_of(x.width)})
        return moments

    def _launch_on_whole_tokens(self, kernel: Any, x: Tokens, arguments: tuple[Any, ...], more: dict[str, int]) -> None:
        width_tile = next_power_of_2(x.width)
        token_tile = max(_VALUES_PER_PROGRAM // width_tile, 1)
        constants = {"WIDTH": x.width, "WIDTH_TILE": width_tile, "TOKEN_TILE": token_tile, **more}
        self._launch(kernel, lambda _: (cdiv(len(x.stored), token_tile),), arguments, constants)

    def _launch(
        self,
        kernel: Any,
        grid: Grid,
        arguments: tuple[Any, ...],
        constants: dict[str, int],
        choices: list[Tiling] | None = None,
    ) -> None:
        self.launches.append(Launch(kernel, grid, arguments, constants | {"OVERLAP": self.overlap}, choices or [{}]))

    def _new(self, like: Tokens, width: int, dtype: torch.dtype) -> Tokens:
        return _in_order(torch.zeros(*like.rows.shape[:2], width, dtype=dtype, device=self.device))

    def _new_moments(self, x: Tokens) -> Tensor:
        return torch.zeros(len(x.stored), 2, x.width // _group_of(x.width), device=self.device)

    def _read(self, x: Tokens) -> tuple[Tensor, Tensor]:
        return x.stored, self._upload(x.rows, torch.int32)

    def _layer(self, layer: Linear, norm: bool, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        weight = layer.weight - layer.weight.mean(0) if norm else layer.weight
        return self._upload(weight.T, dtype), self._upload(layer.bias)

    def _upload(self, array: np.ndarray, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.from_numpy(np.array(array, order="C")).to(self.device, dtype)
