"""Matrix products, a tile at a time. Each yields the vectors of its result, for a kernel to finish and store."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .code import Array, Code, Index, Value, Variable
from .instructions import InstructionSet

_MOST_TILE_ROWS = 7

Sums = Iterator[tuple[Index, Index, Value]]  # a row, a column, and the vector that begins there


class Shape(NamedTuple):
    rows: int
    terms: int  # of each sum
    columns: int


class Matrix(NamedTuple):
    values: Array
    row_step: int
    column_step: int = 1


def tile_rows(rows: int) -> int:
    return max(count for count in range(1, _MOST_TILE_ROWS + 1) if rows % count == 0)


def packed(weight: np.ndarray, instructions: InstructionSet) -> np.ndarray:
    """[inputs, outputs] in the order that `integer_product` reads: by panel of columns, group of inputs, and column."""
    inputs, outputs = weight.shape
    panel = _panel_width(outputs, instructions)
    return weight.reshape(inputs // instructions.group, -1, outputs // panel, panel).transpose(2, 0, 3, 1)


def integer_product(code: Code, x: Array, weights: Array, shape: Shape) -> Sums:
    """The weights come from main memory, so each tile asks for its share of the next panel."""
    group, panel, height = (
        code.instructions.group,
        _panel_width(shape.columns, code.instructions),
        tile_rows(shape.rows),
    )
    tiles, steps = shape.rows // height, shape.terms // group
    fetched_a_step = math.ceil(group * panel / tiles)

    def inputs(tile: Value, row: int, step: Value) -> Value:
        return x.spread((tile * height + row) * shape.terms + step * group)

    def factors(its_weights: Array, tile: Value, step: Value, column: int) -> Any:
        if column == 0:
            its_weights.prefetch(shape.terms * panel + (tile * steps + step) * fetched_a_step)
        return its_weights.raw((step * panel + column) * group, code.lanes * group)

    for number in code.loop(shape.columns // panel):
        for tile in code.loop(tiles):
            sides = partial(inputs, tile), partial(factors, weights + number * (shape.terms * panel), tile)
            for row, column, sums in _tile(code, Shape(height, steps, panel), *sides, code.add_products, zero=0):
                yield tile * height + row, number * panel + column, sums.to_floats()


def float_product(code: Code, left: Matrix, right: Matrix, shape: Shape) -> Sums:
    """The columns of `right` must be neighbours."""
    panel, height = _panel_width(shape.columns, code.instructions), tile_rows(shape.rows)

    def inputs(tile: Value, row: int, step: Value) -> Value:
        return left.values.spread((tile * height + row) * left.row_step + step * left.column_step)

    def factors(number: Value, step: Value, column: int) -> Value:
        return right.values[step * right.row_step + number * panel + column]

    def add_product(sums: Value, value: Value, factor: Value) -> Value:
        return sums + value * factor

    for number in code.loop(shape.columns // panel):
        for tile in code.loop(shape.rows // height):
            sides = partial(inputs, tile), partial(factors, number)
            for row, column, sums in _tile(code, Shape(height, shape.terms, panel), *sides, add_product, zero=0.0):
                yield tile * height + row, number * panel + column, sums


def _panel_width(columns: int, instructions: InstructionSet) -> int:
    """A tile's sums take about half of the registers: two vectors a row with AVX-512, and one with AVX2."""
    return math.gcd(columns, 32 if instructions.lanes == 16 else 8)


def _tile(
    code: Code,
    shape: Shape,
    inputs: Callable[[int, Value], Value],
    factors: Callable[[Value, int], Any],
    add_products: Callable[[Value, Value, Any], Value],
    zero: float,
) -> Sums:
    """A few rows and columns, added up in registers."""
    columns = range(0, shape.columns, code.lanes)
    sums = {(row, column): Variable(code, code.constant(zero)) for row in range(shape.rows) for column in columns}
    for step in code.loop(shape.terms):
        loaded = {column: factors(step, column) for column in columns}
        for row in range(shape.rows):
            value = inputs(row, step)
            for column in columns:
                sums[row, column].value = add_products(sums[row, column].value, value, loaded[column])
    return ((row, column, total.value) for (row, column), total in sums.items())
