"""Whether a gain on held-out frames could be chance.

The frames of one stretch, and the attributes of one frame, go right or wrong together. So each group counts once.
"""

import math
from collections.abc import Sequence

import numpy as np

FALSE_PROMOTIONS = 0.05  # the chance that a useless candidate is promoted, over any number of tries
CROSS_CHECK_SHARE = 1 / 3


def chance_of_gain(net_gains: Sequence[int]) -> float:
    """Of a total at least this large, were each group's gain as likely to have been a loss. It is exact."""
    sizes = [abs(gain) for gain in net_gains if gain]
    chances = np.ones(1)  # of each sum of the sizes that came out as gains
    for size in sizes:
        chances = (np.pad(chances, (0, size)) + np.pad(chances, (size, 0))) / 2
    return min(float(chances[sum(gain for gain in net_gains if gain > 0) :].sum()), 1.0)


def allowed_chance(earlier_tries: int, cross_checked: bool = False) -> float:
    """The first try since a promotion has a half of `FALSE_PROMOTIONS`, the next a sixth, then a twelfth and so on.

    They add up to the whole. A try spends two thirds of its part on the held-out frames, and the rest on a cross-check.
    """
    its_part = FALSE_PROMOTIONS / ((earlier_tries + 1) * (earlier_tries + 2))
    return its_part * (CROSS_CHECK_SHARE if cross_checked else 1 - CROSS_CHECK_SHARE)


def fewest_groups(earlier_tries: int) -> int:
    """With fewer, even a gain in every one could be chance."""
    return math.ceil(-math.log2(allowed_chance(earlier_tries)))
