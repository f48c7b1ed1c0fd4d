"""The inference graph as a list of Triton launches over fixed buffers: four a block."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from ..core.errors import RoadsceneError
from ..models.manifest import Architecture
from ..models.schema import Schema
from . import graph
from . import triton_kernels as kernels
from .graph import PATCH, PIXEL_CENTRE, Linear, Weights

Tiling = dict[str, int]

MAX_RUN = 64  # tokens in a window; more would not fit an Orin's shared memory
_PADDING_BIAS = -10_000.0
_LINEAR_TILINGS = ((64, 64, 64), (32, 32, 128), (16, 32, 256), (32, 64, 128), (64, 32, 128), (64, 128, 64))


@dataclass
class Launch:
    kernel: Any
    grid: Callable[[Tiling], tuple[int, ...]]
    arguments: tuple[Tensor | int, ...]
    constants: dict[str, int]
    tilings: list[Tiling]  # to choose among; the first is used

    @property
    def shape(self) -> str:
        """Launches of one shape share their best tiling."""
        sizes = [str(value.dtype) if isinstance(value, Tensor) else value for value in self.arguments]
        return f"{self.kernel.fn.__name__} {sizes} {self.constants} {self.grid(self.tilings[0])}"

    def __call__(self, tiling: Tiling | None = None) -> None:
        tiling = tiling or self.tilings[0]
        self.kernel[self.grid(tiling)](*self.arguments, **self.constants, **tiling)


class Program(NamedTuple):
    source: Tensor
    launches: list[Launch]
    result: Tensor


class Tokens(NamedTuple):
    stored: Tensor  # [rows, width]
    rows: np.ndarray  # [batch, tokens, joined]: the stored rows that make up each token


def trunk_program(weights: Weights, architecture: Architecture, batch: int, device: str) -> Program:
    ops, size = TritonOps(device), architecture.size
    frames = torch.zeros(batch, size, size, 3, dtype=torch.uint8, device=device)
    features = graph.trunk(ops, _in_order(frames.view(batch, -1, PATCH * 3)), weights, architecture)
    return Program(frames, ops.launches, features.stored.view(batch, *architecture.feature_shape))


def tip_program(weights: Weights, architecture: Architecture, schema: Schema, batch: int, device: str) -> Program:
    ops = TritonOps(device)
    features = torch.zeros(batch, *architecture.feature_shape, dtype=torch.float16, device=device)
    return Program(features, ops.launches, graph.tip(ops, _in_order(features), weights, architecture, schema).stored)


def _in_order(tensor: Tensor) -> Tokens:
    batch, tokens, width = tensor.shape
    return Tokens(tensor.view(-1, width), np.arange(batch * tokens).reshape(batch, tokens, 1))


class TritonOps:
    def __init__(self, device: str) -> None:
        self.device = device
        self.launches: list[Launch] = []

    def patches(self, frames: Tokens, size: int) -> Tokens:
        side = size // PATCH
        return self.take(frames, np.arange(size * side).reshape(side, PATCH, side).transpose(0, 2, 1).ravel(), PATCH)

    def take(self, x: Tokens, index: np.ndarray, joined: int = 1) -> Tokens:
        return x._replace(rows=x.rows[:, index].reshape(len(x.rows), -1, joined))

    def norm(self, x: Tokens, scale: np.ndarray, shift: np.ndarray, dtype: torch.dtype = torch.float16) -> Tokens:
        count, width = x.rows.size, x.stored.shape[1]
        out, tiling = self._new(x, width, dtype), {"TOKEN_TILE": max(4096 // next_power_of_2(width), 1)}
        arguments = (*self._read(x), self._upload(scale), self._upload(shift), out.stored, count)
        constants = {"WIDTH": width, "WIDTH_TILE": next_power_of_2(width)}
        self._launch(kernels.norm, lambda t: (cdiv(count, t["TOKEN_TILE"]),), arguments, constants, [tiling])
        return out

    def linear(
        self, x: Tokens, layer: Linear, *, norm: bool = False, gelu: bool = False, residual: Tokens | None = None
    ) -> Tokens:
        count, joined, width, outputs = x.rows[..., 0].size, x.rows.shape[2], x.stored.shape[1], len(layer.bias)
        dtype = torch.float32 if x.stored.dtype == torch.float32 else torch.float16
        out = self._new(x, outputs, dtype)
        arguments = (*self._read(x), *self._layer(layer, norm, dtype), *self._read(residual or out), out.stored, count)
        centre = PIXEL_CENTRE if x.stored.dtype == torch.uint8 else 0
        constants = {"JOINED": joined, "WIDTH": width, "OUTPUTS": outputs, "CENTRE": centre}
        constants |= {"NORM": norm, "GELU": gelu, "RESIDUAL": residual is not None}
        sizes = _LINEAR_TILINGS if dtype == torch.float16 else [(16, 32, 64)]
        fitted = dict.fromkeys(tuple(map(_fitted, tiles, (count, outputs, width))) for tiles in sizes)
        tilings = [dict(zip(("TOKEN_TILE", "OUTPUT_TILE", "INPUT_TILE"), tiles)) for tiles in fitted]

        def grid(tiling: Tiling) -> tuple[int, int]:
            return cdiv(count, tiling["TOKEN_TILE"]), cdiv(outputs, tiling["OUTPUT_TILE"])

        self._launch(kernels.linear, grid, arguments, constants, tilings)
        return out

    def attend(self, x: Tokens, qkv: Linear, bias: np.ndarray) -> Tokens:
        (biases, heads, run, _), width = bias.shape, x.stored.shape[1]
        if run > MAX_RUN:
            raise RoadsceneError(f"the fused back end takes windows of up to {MAX_RUN} tokens; use another --backend")
        tile, out = _fitted(MAX_RUN, run), self._new(x, width, torch.float16)
        padded = np.pad(bias, [(0, 0), (0, 0), (0, tile - run), (0, tile - run)], constant_values=_PADDING_BIAS)
        layer = self._layer(qkv, True, torch.float16)
        arguments = (*self._read(x), *layer, self._upload(padded, torch.float16), out.stored)
        constants = {"WIDTH": width, "HEAD": width // heads, "RUN": run, "RUN_TILE": tile, "BIASES": biases}
        tilings = [{"INPUT_TILE": size} for size in dict.fromkeys(_fitted(size, width) for size in (64, 128, 32))]
        self._launch(kernels.attend, lambda _: (x.rows.size // run, heads), arguments, constants, tilings)
        return out

    def pool(self, x: Tokens) -> Tokens:
        (batch, tokens, _), width = x.rows.shape, x.stored.shape[1]
        normed = self.norm(x, np.ones(width), np.zeros(width), torch.float32)
        out = _in_order(torch.zeros(batch, 1, width, device=self.device))
        constants = {"TOKENS": tokens, "TOKEN_TILE": next_power_of_2(tokens), "WIDTH": width, "WIDTH_TILE": 64}
        self._launch(kernels.mean, lambda _: (batch, cdiv(width, 64)), (normed.stored, out.stored), constants, [{}])
        return out

    def softmax(self, x: Tokens, sizes: list[int]) -> Tokens:
        out = self._new(x, sum(sizes), torch.float32)
        arguments = (x.stored, self._upload(np.cumsum([0, *sizes]), torch.int32), out.stored)
        constants = {"WIDTH": sum(sizes), "CLASS_TILE": next_power_of_2(max(sizes))}
        self._launch(kernels.softmax, lambda _: (len(x.rows), len(sizes)), arguments, constants, [{}])
        return out

    def _launch(self, kernel: Any, grid: Callable[[Tiling], tuple[int, ...]], *rest: Any) -> None:
        self.launches.append(Launch(kernel, grid, *rest))

    def _new(self, like: Tokens, width: int, dtype: torch.dtype) -> Tokens:
        return _in_order(torch.zeros(*like.rows.shape[:2], width, dtype=dtype, device=self.device))

    def _read(self, x: Tokens) -> tuple[Tensor, Tensor]:
        return x.stored, self._upload(x.rows, torch.int32)

    def _layer(self, layer: Linear, norm: bool, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        weight = layer.weight - layer.weight.mean(0) if norm else layer.weight
        return self._upload(weight.T, dtype), self._upload(layer.bias)

    def _upload(self, array: np.ndarray, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.from_numpy(np.array(array, order="C")).to(self.device, dtype)


def _fitted(tile: int, size: int) -> int:
    """No larger than what it covers, and no smaller than `tl.dot` takes."""
    return max(min(tile, next_power_of_2(size)), 16)
