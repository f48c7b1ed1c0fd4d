"""Matrix products, a tile at a time. Each yields the vectors of its result, for a kernel to finish and store."""

import math
from typing import NamedTuple

import numpy as np

from . import runs
from .code import CACHE_LINE, WORD, Array, Code, Index, Value
from .instructions import InstructionSet
from .tiles import Operands, Sums, Tile, tile_rows

WORDS_LENGTH = 32_700  # two vectors of this length fit 16 bits, and their product fits 32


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


def in_words(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[products, inputs, outputs] in 16 bits, and each output's scale."""
    scale = np.maximum(np.linalg.norm(weight, axis=1), 1e-12) / WORDS_LENGTH
    return np.rint(weight / scale[:, None]).astype(np.int16), scale


def packed(weight: np.ndarray, instructions: InstructionSet, input_zero: int = 0) -> np.ndarray:
    """[inputs, outputs] in the order that `integer_product` reads: by panel of columns, group of inputs, and column."""
    inputs, outputs = weight.shape
    panel, group = _panel_width(outputs, instructions), _group(weight.dtype, instructions)
    panels = weight.reshape(inputs // group, group, -1, panel).transpose(2, 0, 3, 1).reshape(outputs // panel, -1)
    if runs.are_used(weight.dtype, inputs, instructions):
        return np.hstack([panels, runs.extras(weight, input_zero, panel)])
    return panels


def packed_size(weight_type: np.dtype, inputs: int, outputs: int, instructions: InstructionSet) -> int:
    return (inputs + runs.extra_inputs(inputs) * runs.are_used(weight_type, inputs, instructions)) * outputs


def integer_product(code: Code, x: Array, weights: Array, shape: Shape) -> Sums:
    """The weights come from main memory, so each tile asks for its share of the next panel."""
    group, panel = _group(weights.dtype, code.instructions), _panel_width(shape.columns, code.instructions)
    height, panel_size = tile_rows(shape.rows), packed_size(weights.dtype, shape.terms, panel, code.instructions)
    tiles, steps = shape.rows // height, shape.terms // group
    fetched_a_step = math.ceil(panel_size / steps / tiles)

    def operands(its_weights: Array, down: Value) -> Operands:
        def fetch_ahead(step: Index, count: int) -> None:
            for line in range(0, count * fetched_a_step, CACHE_LINE // weights.dtype.itemsize):
                its_weights.prefetch(panel_size + (down * steps + step) * fetched_a_step + line)

        return Operands(
            lambda row, step: x.spread((down * height + row) * shape.terms + step * group),
            lambda step, column: its_weights.integers((step * panel + column) * group, code.lanes * group),
            fetch_ahead,
        )

    for across in code.loop(shape.columns // panel):
        for down in code.loop(tiles):
            tile = Tile(code, height, panel, operands(weights + across * panel_size, down))
            if runs.are_used(weights.dtype, shape.terms, code.instructions):
                runs.add_up(tile, shape.terms, runs.lengths_of(code, down, x, shape.rows, shape.terms))
            else:
                tile.add_steps(steps)
            yield from tile.results(down * height, across * panel)


def word_product(code: Code, left: Matrix, right: Array, shape: Shape) -> Sums:
    """Of two small matrices. In `right`, each two rows are interleaved."""
    panel, height = _panel_width(shape.columns, code.instructions), tile_rows(shape.rows)

    def operands(across: Value, down: Value) -> Operands:
        return Operands(
            lambda row, pair: left.values.spread((down * height + row) * left.row_step + pair * left.pair_step),
            lambda pair, column: right.integers(2 * (pair * shape.columns + across * panel + column), 2 * code.lanes),
        )

    for across in code.loop(shape.columns // panel):
        for down in code.loop(shape.rows // height):
            tile = Tile(code, height, panel, operands(across, down))
            tile.add_steps(shape.terms // 2)
            yield from tile.results(down * height, across * panel)


def _group(weight_type: np.dtype, instructions: InstructionSet) -> int:
    """How many inputs fill a lane."""
    return 2 if weight_type == WORD else 4 // instructions.rounded_type.itemsize


def _panel_width(columns: int, instructions: InstructionSet) -> int:
    """A tile's sums take about half of the registers: two vectors a row with AVX-512, and one with AVX2."""
    return math.gcd(columns, 32 if instructions.lanes == 16 else 8)
