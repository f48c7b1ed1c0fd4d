"""What kind of INT8 arithmetic this processor has."""

import platform
from functools import cache

import cv2


def features() -> set[str]:
    """Such as AVX2, as libraries see them."""
    return {cv2.getHardwareFeatureName(number) for number in range(1, 200) if cv2.checkHardwareSupport(number)}


@cache
def lacks_vnni() -> bool:
    """Whether it is an x86 without VNNI. Its INT8 products are slower, and add up in pairs of only 16 bits."""
    return platform.machine() == "x86_64" and not any("VNNI" in name for name in features())
