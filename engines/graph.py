"""Swin's inference graph, written once over a handful of operations.

Tokens stay in the order of the last block's windows, so roll, partition and their inverses become one gather a block.
Position bias and shift mask are summed beforehand. The attention scale, the pixel normalisation, each LayerNorm's
scale and shift, and the temperatures are folded into the weights that follow them.
"""

from collections.abc import Mapping
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from ..models.familiarity import Familiarity
from ..models.manifest import Architecture
from ..models.prepare import PIXEL_MEAN, PIXEL_STD
from ..models.schema import Schema

PATCH = 4
PIXEL_CENTRE = 128  # taken off each byte first: the result is exact in every 16-bit type
EPSILON = 1e-5  # added to a token's variance in each LayerNorm
_MASKED = -100.0

Weights = Mapping[str, np.ndarray]
T = TypeVar("T")


class Linear(NamedTuple):
    name: str
    weight: np.ndarray  # [inputs, outputs]
    bias: np.ndarray


class BlockOps(Protocol[T]):
    """Tokens are [batch, tokens, channels]."""

    def take(self, x: T, index: np.ndarray, joined: int = 1) -> T:
        """Reorders tokens, and joins each run of `joined` into one."""
        ...

    def linear(self, x: T, layer: Linear, *, norm: bool = False, gelu: bool = False, residual: T | None = None) -> T:
        """`norm` standardises each token first."""
        ...

    def attend(self, x: T, qkv: Linear, bias: np.ndarray) -> T:
        """Standardises, then attends within each run of tokens. `bias` is [windows or 1, heads, run, run]."""
        ...


class TrunkOps(BlockOps[T], Protocol[T]):
    def patches(self, frames: T, size: int) -> T:
        """Bytes [batch, size, size, 3] to tokens of 4 x 4 x 3 centred values."""
        ...

    def norm(self, x: T, scale: np.ndarray, shift: np.ndarray) -> T: ...


class TipOps(BlockOps[T], Protocol[T]):
    def pool(self, x: T) -> T:
        """The mean of the standardised tokens. It and all that follows it are stored in FP32."""
        ...

    def softmax(self, x: T, sizes: list[int]) -> T: ...


class WatchfulOps(TipOps[T], Protocol[T]):
    def less_last(self, x: T) -> T:
        """Takes each image's last token off all its others, and leaves it out."""
        ...

    def mean(self, x: T) -> T:
        """Of each image's tokens, in FP32."""
        ...

    def join(self, first: T, second: T) -> T:
        """Two pooled tokens, side by side."""
        ...


def trunk(ops: TrunkOps[T], frames: T, weights: Weights, architecture: Architecture) -> T:
    side = architecture.size // PATCH
    x = ops.linear(ops.patches(frames, architecture.size), _patch_embedding(weights))
    x = ops.norm(x, weights["patch_embed.norm.weight"], weights["patch_embed.norm.bias"])
    for stage, merge in enumerate(("stages.1.downsample", "stages.2.downsample", "merge")):
        x, order = _blocks(ops, x, weights, f"stages.{stage}.blocks", architecture, stage)
        side //= 2
        quads = np.arange(4 * side * side).reshape(side, 2, side, 2).transpose(0, 2, 3, 1).ravel()
        x = ops.take(x, order.argsort()[quads], joined=4)
        x = ops.linear(x, _linear(weights, f"{merge}.reduction", norm=f"{merge}.norm"), norm=True)
    return x


def tip(ops: TipOps[T], features: T, weights: Weights, architecture: Architecture, schema: Schema) -> T:
    """Calibrated probabilities, [batch, all classes]."""
    x = ops.pool(_blocks(ops, features, weights, "blocks", architecture, 3)[0])
    x = ops.linear(x, _linear(weights, "projector.0", norm="norm"), gelu=True)
    x = ops.linear(x, _linear(weights, "projector.2"), gelu=True)
    heads = [_linear(weights, f"heads.{index}") for index in range(len(schema.sizes))]
    temperature = np.repeat(weights["temperature"], schema.sizes)
    weight = np.concatenate([head.weight for head in heads], 1) / temperature
    bias = np.concatenate([head.bias for head in heads]) / temperature
    last = _linear(weights, "projector.4")  # nothing lies between it and the heads, so they are one layer
    return ops.softmax(ops.linear(x, Linear("heads", last.weight @ weight, last.bias @ weight + bias)), schema.sizes)


def watchful_tip(
    ops: WatchfulOps[T],
    inputs: T,
    weights: Weights,
    architecture: Architecture,
    schema: Schema,
    familiarity: Familiarity,
) -> T:
    """For a GPU, where the features stay on the device. The camera's alignment is one more token after them.

    The result is the probabilities, and then the whitened features, whose squares add up to the distance.
    """
    features = ops.less_last(inputs)
    mean = ops.mean(features)
    probs = tip(ops, features, weights, architecture, schema)
    whitening = Linear("whitening", familiarity.whitening, -familiarity.mean @ familiarity.whitening)
    return ops.join(probs, ops.linear(mean, whitening))


def by_patch(size: int) -> np.ndarray:
    """A frame's rows are cut into runs of one patch's width. This is their order, patch by patch."""
    side = size // PATCH
    return np.arange(size * side).reshape(side, PATCH, side).transpose(0, 2, 1).ravel()


def _blocks(
    ops: BlockOps[T], x: T, weights: Weights, prefix: str, architecture: Architecture, stage: int
) -> tuple[T, np.ndarray]:
    """Takes tokens in raster order. Returns them with the raster position of each."""
    side = architecture.size // PATCH >> stage
    window = min(architecture.window, side)
    order = np.arange(side * side)
    for index in range(architecture.depths[stage]):
        name = f"{prefix}.{index}"
        shift = window // 2 if index % 2 and side > window else 0
        wanted = _by_window(
            np.roll(np.arange(side * side).reshape(side, side), (-shift, -shift), (0, 1)), window
        ).ravel()
        if (wanted != order).any():
            x, order = ops.take(x, order.argsort()[wanted]), wanted
        bias = _attention_bias(weights[f"{name}.attn.relative_position_bias_table"], side, window, shift)
        attended = ops.attend(x, _scaled_qkv(weights, name, architecture.heads[stage]), bias)
        x = ops.linear(attended, _linear(weights, f"{name}.attn.proj"), residual=x)
        hidden = ops.linear(x, _linear(weights, f"{name}.mlp.fc1", norm=f"{name}.norm2"), norm=True, gelu=True)
        x = ops.linear(hidden, _linear(weights, f"{name}.mlp.fc2"), residual=x)
    return x, order


def _by_window(grid: np.ndarray, window: int) -> np.ndarray:
    count = len(grid) // window
    return grid.reshape(count, window, count, window).transpose(0, 2, 1, 3).reshape(count * count, window * window)


def _attention_bias(table: np.ndarray, side: int, window: int, shift: int) -> np.ndarray:
    row, column = np.divmod(np.arange(window * window), window)
    offset = (row[:, None] - row + window - 1) * (2 * window - 1) + column[:, None] - column + window - 1
    bias = table[offset].transpose(2, 0, 1)[None]  # [1, heads, run, run]
    if not shift:
        return bias
    wrapped = np.arange(side) >= side - shift  # these rows and columns rolled in from the other edge
    region = _by_window(2 * wrapped[:, None] + wrapped, window)
    return bias + np.float32(_MASKED) * (region[:, None, :, None] != region[:, None, None, :])


def _linear(weights: Weights, name: str, norm: str | None = None) -> Linear:
    weight = weights[f"{name}.weight"].T
    bias = weights.get(f"{name}.bias", np.zeros(weight.shape[1], np.float32))
    if norm is None:
        return Linear(name, weight, bias)
    return Linear(name, weights[f"{norm}.weight"][:, None] * weight, bias + weights[f"{norm}.bias"] @ weight)


def _scaled_qkv(weights: Weights, block: str, heads: int) -> Linear:
    name, weight, bias = _linear(weights, f"{block}.attn.qkv", norm=f"{block}.norm1")
    scale = np.repeat(np.array([(len(weight) / heads) ** -0.5, 1, 1], np.float32), len(weight))
    return Linear(name, weight * scale, bias * scale)


def _patch_embedding(weights: Weights) -> Linear:
    kernel = weights["patch_embed.proj.weight"].transpose(2, 3, 1, 0) / np.array(PIXEL_STD, np.float32)[:, None]
    centring = (kernel * (PIXEL_CENTRE - np.array(PIXEL_MEAN, np.float32))[:, None]).sum((0, 1, 2))
    bgr = kernel[:, :, ::-1].reshape(PATCH * PATCH * 3, -1)
    return Linear("patch_embed", bgr, weights["patch_embed.proj.bias"] + centring)
