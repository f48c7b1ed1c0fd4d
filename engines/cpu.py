"""What kind of INT8 arithmetic this processor has."""

import platform
from functools import cache

import cv2


@cache
def lacks_vnni() -> bool:
    """Whether it is an x86 without VNNI. Its INT8 products are slower, and add up in pairs of only 16 bits."""
    if platform.machine() != "x86_64":
        return False
    features = (cv2.getHardwareFeatureName(number) for number in range(1, 200) if cv2.checkHardwareSupport(number))
    return not any("VNNI" in name for name in features)
