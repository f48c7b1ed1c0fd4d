"""The kernels. Each works on the `rows` tokens of one window, which stay in a core's cache.

A result that an integer product will read is rounded as it is stored. `rounding` holds each channel's scale, and then
each channel's shift. `affine` holds the same for a product's outputs.
"""

import math

import numpy as np

from ..graph import EPSILON, PIXEL_CENTRE
from .code import Array, Code, Index, Value, Variable
from .functions import gelu, power_of_two
from .products import Matrix, Shape, float_product, integer_product, tile_rows

WORDS_LENGTH = 32_700  # two vectors of this length fit 16 bits, and their product fits 32


def gather(code: Code, source: Array, index: Array, out: Array, *, rows: int, width: int) -> None:
    """Copies the rows that `index` names. Pixels become centred floats."""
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
                _store(code, out + start, column, (x[start + column] - mean) * inverse_deviation, rounding, width)


def mean(code: Code, x: Array, out: Array, *, rows: int, width: int) -> None:
    """Of the rows."""
    for part in code.loop(width // code.lanes):
        total = Variable(code, code.constant(0.0))
        for row in code.loop(rows):
            total.value += x[row * width + part * code.lanes]
        out[part * code.lanes] = total.value * (1 / rows)


def float_linear(
    code: Code, x: Array, weights: Array, bias: Array, out: Array, *, rows: int, inputs: int, outputs: int
) -> None:
    sides = Matrix(x, inputs), Matrix(weights, outputs)
    for row, column, sums in float_product(code, *sides, Shape(rows, inputs, outputs)):
        out[row * outputs + column] = sums + bias[column]


def linear(
    code: Code, x: Array, weights: Array, affine: Array, out: Array, residual: Array | None = None,
    *, rows: int, inputs: int, outputs: int,
) -> None:  # fmt: skip
    for row, column, sums in integer_product(code, x, weights, Shape(rows, inputs, outputs)):
        result = sums * affine[column] + affine[outputs + column]
        out[row * outputs + column] = result + residual[row * outputs + column] if residual else result


def linear_with_gelu(
    code: Code, x: Array, weights: Array, affine: Array, rounding: Array, out: Array,
    *, rows: int, inputs: int, outputs: int,
) -> None:  # fmt: skip
    for row, column, sums in integer_product(code, x, weights, Shape(rows, inputs, outputs)):
        result = gelu(sums * affine[column] + affine[outputs + column])
        _store(code, out + row * outputs, column, result, rounding, outputs)


def linear_in_words(
    code: Code, x: Array, weights: Array, affine: Array, words: Array, steps: Array, out: Array,
    residual: Array | None = None, *, rows: int, inputs: int, outputs: int, with_gelu: bool,
) -> None:  # fmt: skip
    """Floats in and out. Each token is rounded to 16-bit `words`, in a step that suits its own length."""
    for row in code.loop(rows):
        (mean_square,) = _means(code, [x + row * inputs], inputs, [code.constant(0.0)])
        steps[row * code.lanes] = step = (mean_square * inputs + EPSILON).root() * (1 / WORDS_LENGTH)
        for part in code.loop(inputs // code.lanes):
            at = row * inputs + part * code.lanes
            words[at] = (x[at] * step.inverse()).to_nearest_integers()
    for row, column, sums in integer_product(code, words, weights, Shape(rows, inputs, outputs)):
        result = sums * steps[row * code.lanes] * affine[column] + affine[outputs + column]
        result = gelu(result, degree=10) if with_gelu else result
        out[row * outputs + column] = result + residual[row * outputs + column] if residual else result


def attend(
    code: Code, x: Array, weights: Array, affine: Array, bias: Array, rounding: Array, scratch: Array, out: Array,
    *, rows: int, inputs: int, heads: int, head: int,
) -> None:  # fmt: skip
    """The QKV product and attention, a head at a time. `weights` and `affine` are in that order too.

    Scores and `bias` have a row for each key, so that softmax adds up whole vectors. They are in base 2.
    """
    queries, width = padded(rows, code.lanes), heads * head
    qkv, transposed = scratch, scratch + 3 * head * queries
    keys, values = Matrix(qkv + head, 3 * head), Matrix(qkv + 2 * head, 3 * head)
    scores = transposed + head * queries
    inverse_totals, by_query = scores + rows * queries, Matrix(scores, row_step=1, column_step=queries)
    for number in code.loop(heads):
        its_layer = weights + number * (3 * head * inputs), affine + number * (2 * 3 * head)
        code.call(linear, [x, *its_layer, qkv], {"rows": rows, "inputs": inputs, "outputs": 3 * head})
        _transpose(code, qkv, 3 * head, transposed, queries, head)
        for key, query, sums in float_product(code, keys, Matrix(transposed, queries), Shape(rows, head, queries)):
            scores[key * queries + query] = sums + bias[(number * rows + key) * queries + query]
        for part in code.loop(queries // code.lanes):
            query = part * code.lanes
            inverse_totals[query] = _exponentiate(code, scores + query, rows, queries).inverse()
        for row, column, sums in float_product(code, by_query, values, Shape(rows, rows, head)):
            _store(code, out + row * width, number * head + column, sums * inverse_totals.spread(row), rounding, width)


def qkv_for_attend(width: int, heads: int) -> tuple[np.ndarray, np.ndarray]:
    """Each head's outputs of the QKV product, and the factor for each output that puts the scores in base 2."""
    by_head = np.arange(3 * width).reshape(3, heads, -1).transpose(1, 0, 2).reshape(heads, -1)
    return by_head, np.array([math.log2(math.e), 1, 1], np.float32).repeat(width)


def bias_for_attend(bias: np.ndarray, lanes: int) -> np.ndarray:
    """From [windows, heads, queries, keys]."""
    padding = [(0, 0)] * 3 + [(0, -bias.shape[2] % lanes)]
    return np.pad(bias.swapaxes(2, 3) * math.log2(math.e), padding).astype(np.float16)


def scratch_for_attend(rows: int, head: int, lanes: int) -> int:
    """How many floats."""
    return (4 * head + rows + 1) * padded(rows, lanes)


def padded(count: int, multiple: int) -> int:
    return count + -count % multiple


def _store(code: Code, out: Array, column: Index, values: Value, rounding: Array, width: int) -> None:
    values = values * rounding[column] + rounding[width + column]
    if out.dtype.kind == "f":
        out[column] = values
    elif code.instructions.products == "words":  # only a norm stores those, and its results cannot overflow
        out[column] = values.to_nearest_integers()
    else:
        out[column] = values.at_least(0.0).at_most(255.0).to_integers()


def _means(code: Code, tokens: list[Array], width: int, centres: list[Value] | None = None) -> list[Value]:
    """Each token's, in every lane. With `centres`, it is the mean of the squared distances from its centre."""
    totals = [Variable(code, code.constant(0.0)) for _ in tokens]
    for part in code.loop(width // code.lanes):
        for row, (token, total) in enumerate(zip(tokens, totals)):
            values = token[part * code.lanes]
            total.value += (values - centres[row]) * (values - centres[row]) if centres else values
    return [_across_lanes(code, total.value) * (1 / width) for total in totals]


def _across_lanes(code: Code, values: Value) -> Value:
    """Their sum, in every lane."""
    for bit in range(int(math.log2(code.lanes))):
        values += values.shuffled(values, [lane ^ (1 << bit) for lane in range(code.lanes)])
    return values


def _transpose(code: Code, source: Array, source_stride: int, out: Array, rows: int, columns: int) -> None:
    """A square of vectors at a time. Each round interleaves the square's upper half with its lower half."""
    lanes, half = code.lanes, code.lanes // 2
    orders = [[start + lane // 2 + lanes * (lane % 2) for lane in range(lanes)] for start in (0, half)]
    for down in code.loop(rows // lanes):
        for across in code.loop(columns // lanes):
            square = [source[(down * lanes + row) * source_stride + across * lanes] for row in range(lanes)]
            for _ in range(int(math.log2(lanes))):
                square = [square[row].shuffled(square[row + half], order) for row in range(half) for order in orders]
            for row, values in enumerate(square):
                out[(across * lanes + row) * rows + down * lanes] = values


def _exponentiate(code: Code, scores: Array, keys: int, stride: int) -> Value:
    """Softmax in place, for one vector of queries, but for the division. Returns the totals."""
    largest, total = Variable(code, scores[0]), Variable(code, code.constant(0.0))
    for key in code.loop(keys):
        largest.value = largest.value.at_least(scores[key * stride])
    for key in code.loop(keys):
        scores[key * stride] = share = power_of_two(scores[key * stride] - largest.value)
        total.value += share
    return total.value
