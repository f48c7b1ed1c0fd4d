"""Faster INT8 products without VNNI: a run of steps is added up in 16 bits, and only its total is widened.

A column has two 16-bit lanes, and in a run each adds up 16 products. With each input measured from the input's zero,
their sum is at most the length of those inputs times the length of those weights. So the inputs' lengths are measured,
and a tile that could overflow takes the slow way. Both ways give the same sums.

A panel's weights are followed by extras, each as large as one step's weights:
- for each run, its lanes' first values, which cancel what the zero adds;
- the first 32-bit sums, which put that back;
- a few that hold, for each run and lane, the greatest squared length of inputs that is safe with this panel.
"""

import math

import numpy as np

from .code import FLOAT, INT, WORD, Array, Code, Index, Value, Variable
from .instructions import InstructionSet
from .tiles import Tile, tile_rows

_STEP_INPUTS, _RUN_STEPS = 4, 8
_RUN_INPUTS = _STEP_INPUTS * _RUN_STEPS
_NARROWEST_PANEL = 8
_LARGEST_SUM = 32_700  # a little is left for the rounding of floats


def are_used(weight_type: np.dtype, inputs: int, instructions: InstructionSet) -> bool:
    return instructions.products == "pairs" and weight_type == np.int8 and inputs % _RUN_INPUTS == 0


def extra_inputs(inputs: int) -> int:
    """The extras take as much room as the weights of this many more inputs."""
    runs = inputs // _RUN_INPUTS
    return _STEP_INPUTS * (runs + 1 + _extras_of_limits(runs))


def extras(weight: np.ndarray, input_zero: int, panel: int) -> np.ndarray:
    """What follows each panel's weights, [panels, bytes]. The 16-bit values wrap round, as the lanes do."""
    runs, panels, weight = len(weight) // _RUN_INPUTS, weight.shape[1] // panel, weight.astype(INT)

    def by_lane(values: np.ndarray) -> np.ndarray:
        """Added up, as [panels, runs, columns, lanes]."""
        sums = values.reshape(runs, _RUN_STEPS, 2, 2, panels, panel).sum(1, INT).sum(2, INT)
        return sums.transpose(2, 0, 3, 1)

    zeros_part = input_zero * by_lane(weight)
    limits = np.full((panels, _extras_of_limits(runs) * panel), np.inf, FLOAT)
    limits[:, : 2 * runs] = _LARGEST_SUM**2 / np.maximum(by_lane(weight * weight).max(2), 1).reshape(panels, -1)
    parts = (-zeros_part).astype(WORD), zeros_part.sum((1, 3), INT), limits
    return np.hstack([np.ascontiguousarray(part).reshape(panels, -1).view(np.int8) for part in parts])


def lengths_bytes(inputs: int, lanes: int) -> int:
    """Of one tile. The last store is a whole vector."""
    return (2 * (inputs // _RUN_INPUTS) + lanes) * FLOAT.itemsize


def lengths_of(code: Code, tile: Index, x: Array, rows: int, inputs: int) -> Array:
    """They lie after the last row of `x`."""
    return (x + rows * inputs + tile * lengths_bytes(inputs, code.lanes)).viewed_as(FLOAT)


def measure(code: Code, x: Array, zero: Array, *, rows: int, inputs: int) -> None:
    """A kernel. For each tile, run and lane, it stores the greatest squared length among the rows' inputs."""
    height, zeros = tile_rows(rows), zero.spread(0).bits_as(WORD)
    for tile in code.loop(rows // height):
        for run in code.loop(inputs // _RUN_INPUTS):
            greatest = code.constant(0.0)
            for row in range(height):
                its_inputs = x + (tile * height + row) * inputs + run * _RUN_INPUTS
                greatest = greatest.at_least(_squared_lengths(code, its_inputs, zeros))
            lengths_of(code, tile, x, rows, inputs)[2 * run] = greatest


def add_up(tile: Tile, inputs: int, lengths: Array) -> None:
    code, factors, steps, runs = tile.code, tile.operands.factors, inputs // _STEP_INPUTS, inputs // _RUN_INPUTS
    excess = Variable(code, code.constant(0.0))
    for part in code.loop(math.ceil(2 * runs / code.lanes)):
        limits = factors(steps + runs + 1, part * code.lanes).bits_as(FLOAT)
        excess.value = excess.value.at_least(lengths[part * code.lanes] - limits)
    with code.if_any_positive(excess.value) as (unsafe, safe):
        with unsafe:
            tile.add_steps(steps)
        with safe:
            for (_, column), total in tile.sums.items():
                total.value = factors(steps + runs, column).bits_as(INT)
            for run in code.loop(runs):
                _add_run(tile, run, first_values_at=steps + run)


def _add_run(tile: Tile, run: Value, first_values_at: Value) -> None:
    tile.operands.fetch_ahead(run * _RUN_STEPS, _RUN_STEPS)
    lanes = tile.registers(lambda column: tile.operands.factors(first_values_at, column).bits_as(WORD))
    for step in range(_RUN_STEPS):
        tile.add_step(run * _RUN_STEPS + step, lanes, tile.code.add_pairs)
    for place, total in tile.sums.items():
        total.value += tile.code.widened(lanes[place].value)


def _squared_lengths(code: Code, inputs: Array, zeros: Value) -> Value:
    """Of one run's two lanes, again and again across a vector."""
    squares = code.constant(0)
    for start in range(0, _RUN_INPUTS, zeros.lanes):
        centred = inputs.integers(start, zeros.lanes).to_words() - zeros
        squares = code.add_products(squares, centred, centred)
    return squares.added_across(step=2).to_floats()


def _extras_of_limits(runs: int) -> int:
    return math.ceil(2 * runs / _NARROWEST_PANEL)
