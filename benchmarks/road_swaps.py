"""RTK's roads under each other's scenery.

RTK has a handful of drives for each surface, so a model can tell them by their hills and houses. These cannot be.
"""

from collections import Counter

import cv2
import numpy as np
import rig
from msgspec.structs import replace

from roadscene.models.prepare import read_image
from roadscene.train.data import Example


def road_swaps(examples: list[Example], count: int, name: str) -> list[Example]:
    random, folder = np.random.default_rng(0), rig.WORK / name
    folder.mkdir(exist_ok=True)
    sizes, surfaces = Counter(e.group for e in examples), np.array([e.labels["road_surface"] for e in examples])
    weights = np.array([sizes[example.group] ** -0.7 for example in examples])  # short drives count too
    for surface in set(surfaces):
        weights[surfaces == surface] /= weights[surfaces == surface].sum()
    made = []
    for number in range(count):
        road, scenery = (examples[row] for row in random.choice(len(examples), 2, p=weights / weights.sum()))
        lower, upper = (_varied(read_image(example.path), random) for example in (road, scenery))
        horizon = random.uniform(0.45, 0.62)
        blend = np.clip((np.linspace(0, 1, len(lower)) - horizon) * 12 + 0.5, 0, 1)[:, None, None]
        path = folder / f"{number}.png"
        if not path.exists():
            cv2.imwrite(str(path), (blend * lower + (1 - blend) * upper).clip(0, 255).astype(np.uint8))
        made.append(replace(road, path=path, split="train"))
    return made


def _varied(image: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Mirrored or not, a little cropped, and in another light."""
    left, right = random.integers(0, image.shape[1] // 8, 2)
    image = cv2.resize(image[:, left : image.shape[1] - right][:, :: random.choice([1, -1])], (224, 224))
    return image * random.uniform(0.7, 1.25) * random.uniform(0.93, 1.07, 3)
