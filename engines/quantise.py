"""Static INT8 for one linear layer."""

from typing import NamedTuple

import numpy as np

from .graph import Linear

BOUND_PAIRS = "bound_pairs"  # an entry among a model's ranges: ONNX Runtime was qualified with that rounding

_LARGEST_PAIR = 127  # rounding may add one, and 128 x 255 still fits 16 bits
_SMOOTHING = 0.8  # how much of the activations' imbalance moves into the weights


class Quantised(NamedTuple):
    smoothing: np.ndarray  # multiplies each input channel
    shift: np.ndarray  # is added after that
    input_scale: np.ndarray
    input_zero: np.ndarray  # uint8
    weight: np.ndarray  # int8 [inputs, outputs]
    weight_scale: np.ndarray  # per output
    bias: np.ndarray


def quantise(layer: Linear, ranges: np.ndarray, centred: bool, bound_pairs: bool) -> Quantised:
    """`ranges` is [3, inputs]: each input channel's low, high and mean.

    A few of Swin's channels are far larger than the rest, and would leave those a level or two. So channels are
    evened out first (SmoothQuant, Xiao et al.), and the bias makes up for the mean rounding error of the weights.
    After a LayerNorm, whose shift is free, each channel is `centred` too.

    An x86 without VNNI adds the products of neighbouring inputs in 16 bits, where they can overflow. `bound_pairs`
    rounds just coarsely enough to rule that out, which costs about half of what seven-bit weights would.
    """
    centre = (ranges[0] + ranges[1]) / 2 * centred
    low, high, mean = ranges - centre
    reach = np.maximum(np.maximum(-low, high), 1e-3)
    smoothing = np.maximum(np.abs(layer.weight).max(1), 1e-5) ** (1 - _SMOOTHING) / reach**_SMOOTHING
    low, high = min((low * smoothing).min(), 0), max((high * smoothing).max(), 1e-6)
    input_scale = (high - low) / 255
    weight = layer.weight / smoothing[:, None]
    weight_scale = np.maximum(np.abs(weight).max(0), 1e-12) / 127
    if bound_pairs:
        pairs = weight.reshape(-1, 2, weight.shape[1]).sum(1)
        weight_scale = np.maximum(weight_scale, np.abs(pairs).max(0) / _LARGEST_PAIR)
    rounded = np.rint(weight / weight_scale)
    return Quantised(
        smoothing=smoothing,
        shift=-centre * smoothing,
        input_scale=np.array(input_scale, np.float32),
        input_zero=np.array(round(-low / input_scale), np.uint8),
        weight=rounded.astype(np.int8),
        weight_scale=weight_scale,
        bias=layer.bias + centre @ layer.weight + (mean * smoothing) @ (weight - rounded * weight_scale),
    )
