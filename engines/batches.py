"""Running a model over many images, which are read while it runs."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import TypeVar

import numpy as np

from ..core.progress import track
from ..data.images import read_image
from ..models.prepare import prepare

BATCH = 8
_BATCHES_AHEAD = 2
Model = Callable[[np.ndarray], np.ndarray]  # any number of prepared frames in, a new array out
T = TypeVar("T")


def run_on_images(model: Model, paths: Sequence[Path], size: int, description: str) -> np.ndarray:
    batches = read_ahead(prepare(read_image(path), size) for path in paths)
    return np.concatenate([model(np.stack(batch)) for batch in track(batches, -(-len(paths) // BATCH), description)])


def read_ahead(items: Iterable[T]) -> Iterator[list[T]]:
    """Batches, made on another thread while the model runs."""
    source = iter(items)
    with ThreadPoolExecutor(1) as reader:
        pending = deque(reader.submit(list, islice(source, BATCH)) for _ in range(_BATCHES_AHEAD))
        while batch := pending.popleft().result():
            pending.append(reader.submit(list, islice(source, BATCH)))
            yield batch
