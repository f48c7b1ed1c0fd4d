"""The kernels of the `fused_cpu` back end. Each works on the `rows` tokens of one window, which stay in a core's cache.

A result that an INT8 product will read is rounded as it is stored. `rounding` holds each channel's scale, and then each
channel's shift.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .graph import PIXEL_CENTRE
from .simd import Array, Code, Index, InstructionSet, Value, Variable

EPSILON = 1e-5
_MOST_TILE_ROWS = 7
_GELU_REACH = 4.0  # beyond it, GELU is within 0.0002 of x or of 0
_LOWEST_POWER = -60.0  # of two; lower ones would lead to denormal numbers, which are slow
_FRACTION_BITS, _EXPONENT_OF_ONE = 23, 127  # in FP32

Sums = Iterator[tuple[Index, Index, Value]]  # a row, a column, and the vector of the product that begins there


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
    together = range(_tile_rows(rows))
    for tile in code.loop(rows // len(together)):
        starts = [(tile * len(together) + row) * width for row in together]
        tokens = [x + start for start in starts]
        means = _means(code, tokens, width)
        inverse_deviations = [(variance + EPSILON).root().inverse() for variance in _means(code, tokens, width, means)]
        for part in code.loop(width // code.lanes):
            column = part * code.lanes
            for start, mean, inverse_deviation in zip(starts, means, inverse_deviations):
                _store(out + start, column, (x[start + column] - mean) * inverse_deviation, rounding, width)


def float_linear(
    code: Code, x: Array, weights: Array, bias: Array, out: Array, *, rows: int, inputs: int, outputs: int
) -> None:
    for row, column, sums in _float_product(code, x, (inputs, 1), weights, outputs, (rows, inputs, outputs)):
        out[row * outputs + column] = sums + bias[column]


def linear(
    code: Code, x: Array, weights: Array, affine: Array, out: Array, residual: Array | None = None,
    *, rows: int, inputs: int, outputs: int,
) -> None:  # fmt: skip
    """`affine` holds each output's scale, and then each output's bias."""
    for row, column, sums in _int8_product(code, x, weights, rows, inputs, outputs):
        result = sums * affine[column] + affine[outputs + column]
        out[row * outputs + column] = result + residual[row * outputs + column] if residual else result


def linear_with_gelu(
    code: Code, x: Array, weights: Array, affine: Array, rounding: Array, out: Array,
    *, rows: int, inputs: int, outputs: int,
) -> None:  # fmt: skip
    for row, column, sums in _int8_product(code, x, weights, rows, inputs, outputs):
        _store(out + row * outputs, column, _gelu(sums * affine[column] + affine[outputs + column]), rounding, outputs)


def attend(
    code: Code, x: Array, weights: Array, affine: Array, bias: Array, rounding: Array, scratch: Array, out: Array,
    *, rows: int, width: int, heads: int,
) -> None:  # fmt: skip
    """The QKV product and attention, a head at a time. `weights` and `affine` are in that order too.

    Scores and `bias` have a row for each key, so that softmax adds up whole vectors. They are in base 2.
    """
    head, queries = width // heads, padded(rows, code.lanes)
    qkv, transposed = scratch, scratch + 3 * head * queries
    scores = transposed + head * queries
    inverse_totals = scores + rows * queries
    for number in code.loop(heads):
        its_layer = weights + number * (3 * head * width), affine + number * (2 * 3 * head)
        code.call(linear, [x, *its_layer, qkv], {"rows": rows, "inputs": width, "outputs": 3 * head})
        _transpose(code, qkv, 3 * head, transposed, queries, head)
        its_bias = bias + number * (rows * queries)
        shape = (rows, head, queries)
        for key, query, sums in _float_product(code, qkv + head, (3 * head, 1), transposed, queries, shape):
            scores[key * queries + query] = sums + its_bias[key * queries + query]
        for part in code.loop(queries // code.lanes):
            query = part * code.lanes
            inverse_totals[query] = _exponentiate(code, scores + query, rows, queries).inverse()
        for row, column, sums in _float_product(
            code, scores, (1, queries), qkv + 2 * head, 3 * head, (rows, rows, head)
        ):
            _store(out + row * width, number * head + column, sums * inverse_totals.spread(row), rounding, width)


def attention_scratch(rows: int, head: int, lanes: int) -> int:
    """How many floats `attend` needs."""
    return (4 * head + rows + 1) * padded(rows, lanes)


def padded(count: int, lanes: int) -> int:
    return -(-count // lanes) * lanes


def packed(weight: np.ndarray, instructions: InstructionSet) -> np.ndarray:
    """INT8 [inputs, outputs] in the order that a product reads it: by panel of columns, group of inputs, and column."""
    inputs, outputs = weight.shape
    panel = _panel_width(outputs, instructions)
    return weight.reshape(inputs // instructions.group, -1, outputs // panel, panel).transpose(2, 0, 3, 1)


def _panel_width(columns: int, instructions: InstructionSet) -> int:
    """A tile's sums take about half of the registers."""
    return math.gcd(columns, instructions.lanes * instructions.registers // 16)


def _tile_rows(rows: int) -> int:
    return max(count for count in range(1, _MOST_TILE_ROWS + 1) if rows % count == 0)


def _int8_product(code: Code, x: Array, weights: Array, rows: int, inputs: int, outputs: int) -> Sums:
    """The weights come from main memory, so each tile of rows asks for its share of the next panel."""
    group, panel = code.instructions.group, _panel_width(outputs, code.instructions)
    steps, tiles = inputs // group, rows // _tile_rows(rows)
    fetched_a_step = -(-group * panel // tiles)
    for number in code.loop(outputs // panel):
        its_weights = weights + number * (inputs * panel)
        for tile in code.loop(tiles):
            first_row = tile * _tile_rows(rows)

            def factors(step: Value, column: int, its_weights: Array = its_weights, tile: Value = tile) -> Any:
                if column == 0:
                    its_weights.prefetch(inputs * panel + (tile * steps + step) * fetched_a_step)
                return its_weights.raw((step * panel + column) * group, code.lanes * group)

            def values(row: int, step: Value, first_row: Value = first_row) -> Value:
                return x.spread((first_row + row) * inputs + step * group)

            shape = (_tile_rows(rows), steps, panel)
            for row, column, sums in _tile(code, shape, values, factors, code.add_products, code.constant(0)):
                yield first_row + row, number * panel + column, sums.to_floats()


def _float_product(
    code: Code, left: Array, left_strides: tuple[int, int], right: Array, right_stride: int, shape: tuple[int, int, int]
) -> Sums:
    """`shape` is the rows, the terms of each sum, and the columns."""
    rows, steps, columns = shape
    panel = _panel_width(columns, code.instructions)
    for number in code.loop(columns // panel):
        for tile in code.loop(rows // _tile_rows(rows)):
            first_row, first_column = tile * _tile_rows(rows), number * panel

            def factors(step: Value, column: int, first_column: Value = first_column) -> Value:
                return right[step * right_stride + first_column + column]

            def values(row: int, step: Value, first_row: Value = first_row) -> Value:
                return left.spread((first_row + row) * left_strides[0] + step * left_strides[1])

            tile_shape = (_tile_rows(rows), steps, panel)
            for row, column, sums in _tile(code, tile_shape, values, factors, _add_product, code.constant(0.0)):
                yield first_row + row, first_column + column, sums


def _add_product(sums: Value, left: Value, right: Value) -> Value:
    return sums + left * right


def _tile(
    code: Code,
    shape: tuple[int, int, int],
    values: Callable[[int, Value], Value],
    factors: Callable[[Value, int], Any],
    add_products: Callable[[Value, Value, Any], Value],
    zero: Value,
) -> Sums:
    """A few rows and columns of a product, added up in registers."""
    rows, steps, columns = shape
    starts = range(0, columns, code.lanes)
    sums = {(row, column): Variable(code, zero) for row in range(rows) for column in starts}
    for step in code.loop(steps):
        loaded = {column: factors(step, column) for column in starts}
        for row in range(rows):
            value = values(row, step)
            for column in starts:
                sums[row, column].value = add_products(sums[row, column].value, value, loaded[column])
    return ((row, column, total.value) for (row, column), total in sums.items())


def _store(out: Array, column: Index, values: Value, rounding: Array, width: int) -> None:
    values = values * rounding[column] + rounding[width + column]
    out[column] = values if out.dtype.kind == "f" else values.at_least(0.0).at_most(255.0).to_integers()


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
        scores[key * stride] = share = _power_of_two(scores[key * stride] - largest.value)
        total.value += share
    return total.value


def _power_of_two(x: Value) -> Value:
    """For x up to 0. Its whole part goes straight into a float's exponent."""
    x = x.at_least(_LOWEST_POWER)
    whole = x.to_integers()
    of_whole = ((whole + _EXPONENT_OF_ONE) * (1 << _FRACTION_BITS)).bits_as_floats()
    return of_whole * _polynomial(x - whole.to_floats(), np.exp2, (-1, 0), degree=4)


def _gelu(x: Value) -> Value:
    def odd_part_over_x(squares: np.ndarray) -> np.ndarray:
        """Of the normal distribution function."""
        return np.array([math.erf(math.sqrt(square / 2)) / (2 * math.sqrt(square)) for square in squares])

    x = x.at_least(-_GELU_REACH)
    near = x.at_most(_GELU_REACH)
    return x * (near * _polynomial(near * near, odd_part_over_x, (0, _GELU_REACH**2), degree=7) + 0.5)


def _polynomial(
    x: Value, function: Callable[[np.ndarray], np.ndarray], span: tuple[float, float], degree: int
) -> Value:
    """The one that follows the function over that span."""
    fitted = np.polynomial.Chebyshev.interpolate(function, degree, list(span)).convert(kind=np.polynomial.Polynomial)
    highest, *others = map(float, fitted.coef[::-1])
    result = x * highest + others[0]
    for coefficient in others[1:]:
        result = result * x + coefficient
    return result
