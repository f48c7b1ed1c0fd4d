"""The kernels. Each works on the `rows` tokens of one window, which stay in a core's cache.

A result that an integer product will read is rounded as it is stored. `rounding` holds each channel's scale, and then
each channel's shift. `affine` holds the same for a product's outputs.
"""

import math
from functools import partial

import numpy as np

from ..graph import EPSILON, PIXEL_CENTRE
from .code import Array, Code, Index, Value, Variable
from .functions import gelu, side_by_side
from .products import WORDS_LENGTH, Shape, integer_product
from .tiles import by_row, tile_rows


def gather(code: Code, source: Array, index: Array, out: Array, *, rows: int, width: int) -> None:
    """Copies the rows that `index` names. Pixels are centred."""
    count = math.gcd(width, code.lanes)
    for row in code.loop(rows):
        taken = source + index.number(row) * width
        for part in code.loop(width // count):
            values = taken.floats(part * count, count)
            out[row * width + part * count] = values - PIXEL_CENTRE if source.dtype == np.uint8 else values


def norm(code: Code, x: Array, rounding: Array, out: Array, *, rows: int, width: int) -> None:
    """Several tokens at once, so that each addition need not wait for the one before it."""
    together = range(tile_rows(rows))
    for tile in code.loop(rows // len(together)):
        starts = [(tile * len(together) + row) * width for row in together]
        tokens = [x + start for start in starts]
        means = _means(code, tokens, width)
        inverse_deviations = [(variance + EPSILON).root().inverse() for variance in _means(code, tokens, width, means)]
        for part in code.loop(width // code.lanes):
            column = part * code.lanes
            for start, mean, inverse_deviation in zip(starts, means, inverse_deviations):
                store(code, out + start, column, (x[start + column] - mean) * inverse_deviation, rounding, width)


def mean(code: Code, x: Array, out: Array, *, rows: int, width: int) -> None:
    """Of the rows."""
    for part in code.loop(width // code.lanes):
        total = Variable(code, code.constant(0.0))
        for row in code.loop(rows):
            total.value += x[row * width + part * code.lanes]
        out[part * code.lanes] = total.value * (1 / rows)


def linear(
    code: Code, x: Array, weights: Array, affine: Array, out: Array, residual: Array | None = None,
    *, rows: int, inputs: int, outputs: int,
) -> None:  # fmt: skip
    for row, column, sums in by_row(integer_product(code, x, weights, Shape(rows, inputs, outputs))):
        result = sums * affine[column] + affine[outputs + column]
        out[row * outputs + column] = result + residual[row * outputs + column] if residual else result


def linear_with_gelu(
    code: Code, x: Array, weights: Array, affine: Array, rounding: Array, out: Array,
    *, rows: int, inputs: int, outputs: int,
) -> None:  # fmt: skip
    for top, column, sums in integer_product(code, x, weights, Shape(rows, inputs, outputs)):
        results = side_by_side(gelu, [one * affine[column] + affine[outputs + column] for one in sums])
        for row, result in enumerate(results):
            store(code, out + (top + row) * outputs, column, result, rounding, outputs)


def linear_in_words(
    code: Code, x: Array, weights: Array, affine: Array, words: Array, steps: Array, out: Array,
    residual: Array | None = None, *, rows: int, inputs: int, outputs: int, with_gelu: bool,
) -> None:  # fmt: skip
    """Floats in and out. Each token is rounded to 16-bit `words`, in a step that suits its own length."""
    height = tile_rows(rows)
    for tile in code.loop(rows // height):
        together = [tile * height + row for row in range(height)]
        mean_squares = _means(code, [x + row * inputs for row in together], inputs, [code.constant(0.0)] * height)
        for row, mean_square in zip(together, mean_squares):
            steps[row * code.lanes] = step = (mean_square * inputs + EPSILON).root() * (1 / WORDS_LENGTH)
            for part in code.loop(inputs // code.lanes):
                at = row * inputs + part * code.lanes
                words[at] = x[at] * step.inverse()
    for top, column, sums in integer_product(code, words, weights, Shape(rows, inputs, outputs)):
        scale, bias = affine[column], affine[outputs + column]
        results = [one * steps[(top + row) * code.lanes] * scale + bias for row, one in enumerate(sums)]
        for row, result in enumerate(side_by_side(partial(gelu, degree=10), results) if with_gelu else results):
            at = (top + row) * outputs + column
            out[at] = result + residual[at] if residual else result


def store(code: Code, out: Array, column: Index, values: Value, rounding: Array, width: int) -> None:
    values = values * rounding[column] + rounding[width + column]
    if out.dtype.kind == "f" or code.instructions.products == "words":  # only a norm stores words; they cannot overflow
        out[column] = values
    else:
        out[column] = values.at_least(0.0).at_most(255.0).to_integers()


def _means(code: Code, tokens: list[Array], width: int, centres: list[Value] | None = None) -> list[Value]:
    """Each token's, in every lane. With `centres`, it is the mean of the squared distances from its centre."""
    totals = [Variable(code, code.constant(0.0)) for _ in tokens]
    for part in code.loop(width // code.lanes):
        for row, (token, total) in enumerate(zip(tokens, totals)):
            values = token[part * code.lanes]
            total.value += (values - centres[row]) * (values - centres[row]) if centres else values
    return [total.value.added_across() * (1 / width) for total in totals]
