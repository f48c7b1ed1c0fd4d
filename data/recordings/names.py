"""What the camera on an image topic is called."""

import re
from collections.abc import Collection

from ...models.schema import canonical

_USUAL_ENDING = re.compile(r"(/image(_raw|_rect|_color|_rect_color|_mono)?)?(/compressed)?/?$")


def camera_name(topic: str, taken: Collection[str] = ()) -> str:
    """`/front/image_raw/compressed` is `front`, unless another topic has that name already."""
    names = [canonical(_USUAL_ENDING.sub("", topic, count=1)) or "image", canonical(topic), f"camera{len(taken) + 1}"]
    return next(name for name in names if name and name not in taken)
