"""Faster INT8 products without VNNI: a run of steps is added up in 16 bits, and only its total is widened.

In a run, a 16-bit lane adds up 16 products. With each input measured from the input's zero, their sum is at most the
length of those inputs times the length of those weights. So each tile's longest inputs are measured, and a tile that
could overflow takes the slow way. Both ways give the same sums.

A panel's weights are followed by extras, each as large as one step's weights:
- for each run, its lanes' first values, which cancel what the zero adds;
- the first 32-bit sums, which put that back;
- the squared length of the longest inputs that are safe with this panel.
"""

import math

import numpy as np

from .code import FLOAT, INT, WORD, Array, Code, Value, Variable
from .instructions import InstructionSet
from .tiles import Tile, tile_rows

_STEPS = 8  # in a run
_RUN_INPUTS = 4 * _STEPS
_LARGEST_SUM = 32_700  # a little is left for the rounding of floats


def are_used(weight_type: np.dtype, inputs: int, instructions: InstructionSet) -> bool:
    return instructions.products == "pairs" and weight_type == np.int8 and inputs % _RUN_INPUTS == 0


def extra_inputs(inputs: int) -> int:
    """The extras take as much room as the weights of this many more inputs."""
    return 4 * (inputs // _RUN_INPUTS + 2)


def lengths_after(x: Array, rows: int, inputs: int) -> Array:
    """Where `measure` puts its results."""
    return (x + rows * inputs).viewed_as(FLOAT)


def extras(weight: np.ndarray, input_zero: int, panel: int) -> np.ndarray:
    """What follows each panel's weights, [panels, bytes]. The 16-bit values wrap round, as the lanes do."""
    panels, weight = weight.shape[1] // panel, weight.astype(INT)

    def by_lane(values: np.ndarray) -> np.ndarray:
        """Added up, as [panels, runs, columns, a column's two lanes]."""
        sums = values.reshape(-1, _STEPS, 2, 2, panels, panel).sum(1, INT).sum(2, INT)
        return sums.transpose(2, 0, 3, 1)

    zeros_part = input_zero * by_lane(weight)
    safe = _LARGEST_SUM**2 / np.maximum(by_lane(weight * weight).max((1, 2, 3)), 1)
    parts = (-zeros_part).astype(WORD), zeros_part.sum((1, 3), INT), safe.repeat(panel).astype(FLOAT)
    return np.hstack([np.ascontiguousarray(part).reshape(panels, -1).view(np.int8) for part in parts])


def measure(code: Code, x: Array, zero: Array, *, rows: int, inputs: int) -> None:
    """A kernel. For each tile, a vector of the greatest squared length among the inputs of any lane in any run."""
    height, zeros, count = tile_rows(rows), zero.spread(0).bits_as(WORD), 2 * code.lanes
    for tile in code.loop(rows // height):
        greatest = Variable(code, code.constant(0.0))
        for run in code.loop(height * inputs // _RUN_INPUTS):
            squares = code.constant(0)
            for part in range(0, _RUN_INPUTS, count):
                centred = x.integers(tile * (height * inputs) + run * _RUN_INPUTS + part, count).to_words() - zeros
                squares = code.add_products(squares, centred, centred)
            for bit in range(1, int(math.log2(code.lanes))):  # the even lanes together, and the odd ones
                squares += squares.swapped(1 << bit)
            greatest.value = greatest.value.at_least(squares.to_floats())
        lengths_after(x, rows, inputs)[tile * code.lanes] = greatest.value.at_least(greatest.value.swapped(1))


def add_up(tile: Tile, steps: int, longest: Value) -> None:
    """`longest` is what `measure` gave for this tile."""
    code, factors, runs = tile.code, tile.operands.factors, steps // _STEPS
    with code.if_at_most(longest, factors(steps + runs + 1, 0).bits_as(FLOAT)) as (safe, unsafe):
        with safe:
            for (_, column), total in tile.sums.items():
                total.value = factors(steps + runs, column).bits_as(INT)
            for run in code.loop(runs):
                _add_run(tile, run, first_values_at=steps + run)
        with unsafe:
            tile.add_steps(steps)


def _add_run(tile: Tile, run: Value, first_values_at: Value) -> None:
    code = tile.code
    tile.operands.fetch_ahead(run * _STEPS, _STEPS)
    lanes = tile.registers(lambda column: tile.operands.factors(first_values_at, column).bits_as(WORD))
    for step in range(_STEPS):
        tile.add_step(run * _STEPS + step, lanes, code.add_pairs)
    for place, total in tile.sums.items():
        total.value += code.widened(lanes[place].value)
