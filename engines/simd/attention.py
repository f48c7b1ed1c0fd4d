"""Attention within one window, in 16-bit integers: the kernel, and the form that it needs its layer in."""

import math
from typing import NamedTuple

import numpy as np

from ..graph import Linear
from . import kernels
from .code import FLOAT, INT, Array, Code, Index, Value, Variable
from .functions import power_of_two
from .products import WORDS_LENGTH, Matrix, Shape, packed_size, padded, word_product
from .tiles import by_row

_HEADROOM = 2  # rounding its inputs and weights can make a result longer than its exact bound
_ALL_SHARES = WORDS_LENGTH  # what one query's shares add up to
_UPPER_WORD = 1 << 16


class Heads(NamedTuple):
    """How to have the QKV product give whole numbers that no sum of attention can overflow with."""

    outputs: np.ndarray  # [heads, 3 x head]: the layer's outputs that are each head's queries, keys and values
    factors: np.ndarray  # for each output of the layer
    left_out: np.ndarray  # of the layer's bias: the values' part, which is added unrounded to each result
    units: np.ndarray  # [heads, 2 + head]: what 1 stands for in a score (in base 2) and in a result, then that part


def heads_of(qkv: Linear, heads: int) -> Heads:
    """A standardised token's length is known, so the weights alone bound what the layer can give."""
    width = len(qkv.weight)
    outputs = np.arange(3 * width).reshape(3, heads, -1)
    weight, bias = qkv.weight.T[outputs], qkv.bias[outputs]  # [3, heads, head, width] and [3, heads, head]
    longest = _greatest_stretch(weight[:2]) * math.sqrt(width) + np.linalg.norm(bias[:2], axis=2)
    largest_value = np.linalg.norm(weight[2], axis=2).max(1) * math.sqrt(width)
    steps = _HEADROOM * np.maximum([*longest, largest_value], 1e-6) / WORDS_LENGTH
    query_step, key_step, value_step = steps
    return Heads(
        outputs=outputs.transpose(1, 0, 2).reshape(heads, -1),
        factors=1 / steps.repeat(width // heads),
        left_out=qkv.bias * np.repeat([0, 0, 1], width),
        units=np.column_stack([query_step * key_step * math.log2(math.e), value_step / _ALL_SHARES, bias[2]]),
    )


def _greatest_stretch(matrices: np.ndarray) -> np.ndarray:
    """Each one's largest singular value. NumPy's own way shares it among threads, which crawl on a busy machine."""
    return np.sqrt(np.linalg.eigvalsh(np.einsum("...ik,...jk", matrices, matrices))[..., -1])


def bias_by_key(bias: np.ndarray, lanes: int) -> np.ndarray:
    """From [windows, heads, queries, keys], and in base 2."""
    padding = [(0, 0)] * 3 + [(0, -bias.shape[2] % lanes)]
    return np.pad(bias.swapaxes(2, 3) * math.log2(math.e), padding).astype(np.float16)


def scratch_sizes(rows: int, head: int, lanes: int) -> tuple[int, int]:
    """How many `scores` and how many `words` the kernel needs."""
    queries = padded(rows, lanes)
    return rows * queries, (3 * head + padded(head, 2 * lanes) + head + padded(rows, 2)) * queries


def attend(
    code: Code, x: Array, weights: Array, affine: Array, units: Array, bias: Array, rounding: Array,
    scores: Array, words: Array, out: Array, *, rows: int, inputs: int, heads: int, head: int,
) -> None:  # fmt: skip
    """The QKV product and attention, a head at a time. `weights` and `affine` are in that order too.

    Scores and `bias` have a row for each key, so that softmax adds up whole vectors.
    """
    queries, width = padded(rows, code.lanes), heads * head
    qkv, transposed_queries = words, words + 3 * head * queries
    paired_values = transposed_queries + padded(head, 2 * code.lanes) * queries
    shares = paired_values + head * queries
    keys, shares_by_query = Matrix(qkv + head, 3 * head, pair_step=2), Matrix(shares, 2, pair_step=2 * queries)
    layer_size = packed_size(weights.dtype, inputs, 3 * head, code.instructions)
    for number in code.loop(heads):
        its_layer = weights + number * layer_size, affine + number * (2 * 3 * head)
        code.call(kernels.linear, [x, *its_layer, qkv], {"rows": rows, "inputs": inputs, "outputs": 3 * head})
        _transpose_pairs(code, qkv, 3 * head, transposed_queries, queries, head)
        _pair_rows(code, qkv + 2 * head, 3 * head, paired_values, rows, head)
        its_units = units + number * (2 + head)
        score_step, result_step, value_bias = its_units.spread(0), its_units.spread(1), its_units + 2
        for key, query, sums in by_row(word_product(code, keys, transposed_queries, Shape(rows, head, queries))):
            scores[key * queries + query] = sums * score_step + bias[(number * rows + key) * queries + query]
        for part in code.loop(queries // code.lanes):
            _softmax(code, scores + part * code.lanes, shares + part * (2 * code.lanes), rows, queries)
        attended = word_product(code, shares_by_query, paired_values, Shape(rows, padded(rows, 2), head))
        for row, column, sums in by_row(attended):
            result = sums * result_step + value_bias[column]
            kernels.store(code, out + row * width, number * head + column, result, rounding, width)


def _transpose_pairs(code: Code, source: Array, source_stride: int, out: Array, rows: int, columns: int) -> None:
    """Two neighbours in a row stay together, so this is a transpose of 32-bit values, a square of vectors at a time.

    Each round interleaves the square's upper half with its lower half.
    """
    lanes, half = code.lanes, code.lanes // 2
    orders = [[start + lane // 2 + lanes * (lane % 2) for lane in range(lanes)] for start in (0, half)]
    source, out = source.viewed_as(FLOAT), out.viewed_as(FLOAT)
    for down in code.loop(rows // lanes):
        for across in code.loop(math.ceil(columns / 2 / lanes)):
            square = [source[(down * lanes + row) * (source_stride // 2) + across * lanes] for row in range(lanes)]
            for _ in range(int(math.log2(lanes))):
                square = [square[row].shuffled(square[row + half], order) for row in range(half) for order in orders]
            for row, values in enumerate(square):
                out[(across * lanes + row) * rows + down * lanes] = values


def _pair_rows(code: Code, source: Array, source_stride: int, out: Array, rows: int, columns: int) -> None:
    """Interleaves each two rows. An odd last row is paired with whatever follows it."""
    order = [lane // 2 + code.lanes * (lane % 2) for lane in range(2 * code.lanes)]
    for pair in code.loop(math.ceil(rows / 2)):
        for column in range(0, columns, code.lanes):
            upper, lower = (source.integers((2 * pair + row) * source_stride + column, code.lanes) for row in (0, 1))
            out[2 * (pair * columns + column)] = upper.shuffled(lower, order)


def _softmax(code: Code, scores: Array, shares: Array, keys: int, stride: int) -> None:
    """For one vector of queries. Each two keys' `shares` lie side by side, and an odd last key is paired with zero.

    It is their running total that is rounded, so they add up to exactly `_ALL_SHARES`. That keeps equal tokens equal,
    which matters: in a blank picture, a trained Swin can blow up the slightest difference between them.
    """
    largest, total = Variable(code, scores[0]), Variable(code, code.constant(0.0))
    for key in code.loop(keys):
        largest.value = largest.value.at_least(scores[key * stride])
    for key in code.loop(keys):
        total.value += power_of_two(scores[key * stride] - largest.value)
        scores[key * stride] = total.value
    scale, given_out = total.value.inverse() * float(_ALL_SHARES), Variable(code, code.constant(0))

    def next_share(key: Index) -> Value:
        before, given_out.value = given_out.value, (scores[key * stride] * scale).to_nearest_integers()
        return given_out.value - before

    pairs = shares.viewed_as(INT)
    for pair in code.loop(keys // 2):
        pairs[pair * stride] = next_share(2 * pair) + next_share(2 * pair + 1) * _UPPER_WORD
    if keys % 2:
        pairs[keys // 2 * stride] = next_share(keys - 1)
