"""A few rows and columns of a matrix product, added up in registers."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from .code import Code, Index, Value, Variable

_MOST_ROWS = 7

Sums = Iterator[tuple[Index, Index, list[Value]]]  # a tile's top row, a column, and each row's vector from there
Registers = dict[tuple[int, int], Variable]  # by row and column


class Operands(NamedTuple):
    """In one step, each lane takes as many terms as fill it."""

    inputs: Callable[[int, Index], Value]  # a row's for a step, in every lane
    factors: Callable[[Index, Index], Value]  # a step's, from a column on
    fetch_ahead: Callable[[Index, int], None] = lambda step, count: None  # is called before that many steps


def tile_rows(rows: int) -> int:
    return max(count for count in range(1, _MOST_ROWS + 1) if rows % count == 0)


class Tile:
    def __init__(self, code: Code, rows: int, columns: int, operands: Operands) -> None:
        self.code, self.operands = code, operands
        self.rows, self.columns = range(rows), range(0, columns, code.lanes)
        self.sums = self.registers(lambda column: code.constant(0))

    def registers(self, first_value: Callable[[int], Value]) -> Registers:
        """All rows start alike."""
        firsts = {column: first_value(column) for column in self.columns}
        return {(row, column): Variable(self.code, first) for row in self.rows for column, first in firsts.items()}

    def add_steps(self, count: int) -> None:
        for step in self.code.loop(count):
            self.operands.fetch_ahead(step, 1)
            self.add_step(step, self.sums, self.code.add_products)

    def add_step(self, step: Index, sums: Registers, add: Callable[[Value, Value, Value], Value]) -> None:
        factors = {column: self.operands.factors(step, column) for column in self.columns}
        for row in self.rows:
            inputs = self.operands.inputs(row, step)
            for column in self.columns:
                sums[row, column].value = add(sums[row, column].value, inputs, factors[column])

    def results(self, top: Index, left: Index) -> Sums:
        for column in self.columns:
            yield top, left + column, [self.sums[row, column].value.to_floats() for row in self.rows]


def by_row(sums: Sums) -> Iterator[tuple[Index, Index, Value]]:
    """A row, a column, and the vector that begins there."""
    return ((top + row, column, one) for top, column, vectors in sums for row, one in enumerate(vectors))
