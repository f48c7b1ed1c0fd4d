"""Matrix products, a tile at a time. Each yields the vectors of its result, for a kernel to finish and store."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from .code import WORD, Array, Code, Index, Value, Variable
from .instructions import InstructionSet

WORDS_LENGTH = 32_700  # two vectors of this length fit 16 bits, and their product fits 32
_MOST_TILE_ROWS = 7

Sums = Iterator[tuple[Index, Index, Value]]  # a row, a column, and the vector that begins there


class Shape(NamedTuple):
    rows: int
    terms: int  # of each sum
    columns: int


class Matrix(NamedTuple):
    """Of words. Each two neighbours in a row lie side by side."""

    values: Array
    row_step: int
    pair_step: int


def padded(count: int, multiple: int) -> int:
    return count + -count % multiple


def tile_rows(rows: int) -> int:
    return max(count for count in range(1, _MOST_TILE_ROWS + 1) if rows % count == 0)


def in_words(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[products, inputs, outputs] in 16 bits, and each output's scale."""
    scale = np.maximum(np.linalg.norm(weight, axis=1), 1e-12) / WORDS_LENGTH
    return np.rint(weight / scale[:, None]).astype(np.int16), scale


def packed(weight: np.ndarray, instructions: InstructionSet) -> np.ndarray:
    """[inputs, outputs] in the order that `integer_product` reads: by panel of columns, group of inputs, and column."""
    inputs, outputs = weight.shape
    panel, group = _panel_width(outputs, instructions), _group(weight.dtype, instructions)
    return weight.reshape(inputs // group, group, outputs // panel, panel).transpose(2, 0, 3, 1)


def integer_product(code: Code, x: Array, weights: Array, shape: Shape) -> Sums:
    """The weights come from main memory, so each tile asks for its share of the next panel."""
    group, panel = _group(weights.dtype, code.instructions), _panel_width(shape.columns, code.instructions)
    height = tile_rows(shape.rows)
    tiles, steps = shape.rows // height, shape.terms // group
    fetched_a_step = math.ceil(group * panel / tiles)

    def inputs(tile: Value, row: int, step: Value) -> Value:
        return x.spread((tile * height + row) * shape.terms + step * group)

    def factors(its_weights: Array, tile: Value, step: Value, column: int) -> Value:
        if column == 0:
            its_weights.prefetch(shape.terms * panel + (tile * steps + step) * fetched_a_step)
        return its_weights.integers((step * panel + column) * group, code.lanes * group)

    for number in code.loop(shape.columns // panel):
        for tile in code.loop(tiles):
            sides = partial(inputs, tile), partial(factors, weights + number * (shape.terms * panel), tile)
            for row, column, sums in _tile(code, Shape(height, steps, panel), *sides):
                yield tile * height + row, number * panel + column, sums


def word_product(code: Code, left: Matrix, right: Array, shape: Shape) -> Sums:
    """Of two small matrices. In `right`, each two rows are interleaved."""
    panel, height = _panel_width(shape.columns, code.instructions), tile_rows(shape.rows)

    def inputs(tile: Value, row: int, pair: Value) -> Value:
        return left.values.spread((tile * height + row) * left.row_step + pair * left.pair_step)

    def factors(number: Value, pair: Value, column: int) -> Value:
        return right.integers(2 * (pair * shape.columns + number * panel + column), 2 * code.lanes)

    for number in code.loop(shape.columns // panel):
        for tile in code.loop(shape.rows // height):
            sides = partial(inputs, tile), partial(factors, number)
            for row, column, sums in _tile(code, Shape(height, shape.terms // 2, panel), *sides):
                yield tile * height + row, number * panel + column, sums


def _group(weight_type: np.dtype, instructions: InstructionSet) -> int:
    """How many inputs fill a lane."""
    return 2 if weight_type == WORD else 4 // instructions.rounded_type.itemsize


def _panel_width(columns: int, instructions: InstructionSet) -> int:
    """A tile's sums take about half of the registers: two vectors a row with AVX-512, and one with AVX2."""
    return math.gcd(columns, 32 if instructions.lanes == 16 else 8)


def _tile(
    code: Code, shape: Shape, inputs: Callable[[int, Value], Value], factors: Callable[[Value, int], Value]
) -> Sums:
    """A few rows and columns, added up in registers."""
    columns = range(0, shape.columns, code.lanes)
    sums = {(row, column): Variable(code, code.constant(0)) for row in range(shape.rows) for column in columns}
    for step in code.loop(shape.terms):
        loaded = {column: factors(step, column) for column in columns}
        for row in range(shape.rows):
            value = inputs(row, step)
            for column in columns:
                sums[row, column].value = code.add_products(sums[row, column].value, value, loaded[column])
    return ((row, column, total.value.to_floats()) for (row, column), total in sums.items())
