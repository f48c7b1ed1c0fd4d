"""The exponential and GELU of a vector, as polynomials."""

import math
from collections.abc import Callable

import numpy as np

from .code import FLOAT, Value

_GELU_REACH = 4.0  # beyond it, GELU is within 0.0002 of x or of 0
_LOWEST_POWER = -60.0  # of two; lower ones would lead to denormal numbers, which are slow
_FRACTION_BITS, _EXPONENT_OF_ONE = 23, 127  # in FP32


def power_of_two(x: Value) -> Value:
    """For x up to 0. Its whole part goes straight into a float's exponent."""
    x = x.at_least(_LOWEST_POWER)
    whole = x.to_integers()
    of_whole = ((whole + _EXPONENT_OF_ONE) * (1 << _FRACTION_BITS)).bits_as(FLOAT)
    return of_whole * _polynomial(x - whole.to_floats(), np.exp2, (-1, 0), degree=4)


def gelu(x: Value, degree: int = 7) -> Value:
    """The usual degree is within 0.0003, which is far finer than INT8."""

    def odd_part_over_x(squares: np.ndarray) -> np.ndarray:
        """Of the normal distribution function."""
        return np.array([math.erf(math.sqrt(square / 2)) / (2 * math.sqrt(square)) for square in squares])

    x = x.at_least(-_GELU_REACH)
    near = x.at_most(_GELU_REACH)
    return x * (near * _polynomial(near * near, odd_part_over_x, (0, _GELU_REACH**2), degree) + 0.5)


def side_by_side(function: Callable[[Value], Value], vectors: list[Value]) -> list[Value]:
    """Applies it to all of them as one long vector. The processor then has other work while each waits for a result."""
    lanes, level = vectors[0].lanes, vectors
    while len(level) > 1:
        pairs = zip(level[::2], [*level[1::2], level[-1]])
        level = [left.shuffled(right, range(2 * left.lanes)) for left, right in pairs]
    result = function(level[0])
    return [result.shuffled(result, range(number * lanes, (number + 1) * lanes)) for number in range(len(vectors))]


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
