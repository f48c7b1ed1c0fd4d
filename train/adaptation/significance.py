"""Whether a gain on held-out frames could be chance.

The frames of one stretch, and the attributes of one frame, go right or wrong together. So each group counts once.
"""

import math
from collections.abc import Sequence

import numpy as np

FALSE_PROMOTIONS = 0.05  # the chance that a useless candidate is promoted, over any number of tries


def chance_of_gain(net_gains: Sequence[int]) -> float:
    """Of a total at least this large, were each group's gain as likely to have been a loss. It is exact."""
    sizes = [abs(gain) for gain in net_gains if gain]
    chances = np.ones(1)  # of each sum of the sizes that came out as gains
    for size in sizes:
        chances = (np.pad(chances, (0, size)) + np.pad(chances, (size, 0))) / 2
    return min(float(chances[sum(gain for gain in net_gains if gain > 0) :].sum()), 1.0)


def allowed_chance(earlier_tries: int) -> float:
    """A half of `FALSE_PROMOTIONS` for the first try since a promotion, then a sixth, a twelfth and so on.

    They add up to the whole. Each try has all the earlier frames too, so a real gain soon outruns the limit.
    """
    return FALSE_PROMOTIONS / ((earlier_tries + 1) * (earlier_tries + 2))


def fewest_groups(earlier_tries: int) -> int:
    """With fewer, even a gain in every one could be chance."""
    return math.ceil(-math.log2(allowed_chance(earlier_tries)))
