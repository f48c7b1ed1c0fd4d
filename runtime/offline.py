"""A model on files, at full speed: what `classify`, `eval` and `export` run."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from ..models.errors import RoadsceneError
from ..models.manifest import ModelFolder
from ..models.prepare import files_in, is_image, prepare, read_image
from ..train.progress import track
from .backends.backend import Stage, open_backend
from .sources import VIDEO_SUFFIXES, video_frames

BATCH = 8
_BATCHES_AHEAD = 2

T = TypeVar("T")


class Classifier(NamedTuple):
    model: ModelFolder
    run: Stage  # prepared frames to probabilities
    description: str


class Result(NamedTuple):
    path: Path
    frame: int
    probs: np.ndarray


def open_classifier(model: ModelFolder, backend: str, tip: ModelFolder | None = None) -> Classifier:
    """A bundle runs on a back end. A checkpoint has no graphs, and runs in torch."""
    if model.manifest.kind == "bundle":
        chosen, last = open_backend(backend, model, cameras=BATCH)
        last = chosen.load_tip(tip) if tip and tip is not model else last
        return Classifier(model, lambda frames: last(chosen.trunk(frames)), str(chosen))
    if backend != "auto":
        raise RoadsceneError(f"--backend needs a bundle; make one with `roadscene export {model.path} --out DIR`")

    from ..models.checkpoint import load_network
    from ..train.inputs import InMemory
    from ..train.loop import predict

    network = load_network(model)
    return Classifier(model, lambda x: network.tip.probabilities(predict(network, InMemory(x)).logits).numpy(), "torch")


def classify(classifier: Classifier, files: Sequence[Path], skip: Callable[[RoadsceneError], None]) -> Iterator[Result]:
    """A file that cannot be read goes to `skip`, and the rest go on."""
    size = classifier.model.architecture.size

    def frames() -> Iterator[tuple[Path, int, np.ndarray]]:
        for file in files:
            try:
                images = [read_image(file)] if is_image(file) else (image for image, _ in video_frames(file))
                yield from ((file, number, prepare(image, size)) for number, image in enumerate(images))
            except RoadsceneError as error:
                skip(error)

    for batch in _read_ahead(frames()):
        probs = classifier.run(np.stack([frame for _, _, frame in batch]))
        yield from (Result(file, number, row) for (file, number, _), row in zip(batch, probs))


def run_on_images(stage: Stage, paths: Sequence[Path], size: int, description: str) -> np.ndarray:
    batches = _read_ahead(prepare(read_image(path), size) for path in paths)
    return np.concatenate([stage(np.stack(batch)) for batch in track(batches, -(-len(paths) // BATCH), description)])


def media_in(paths: Sequence[Path]) -> list[Path]:
    files = []
    for path in paths:
        if not path.exists():
            raise RoadsceneError(f"{path} does not exist; give an image, a video or a folder")
        found = [path]
        if path.is_dir():
            found = [file for file in files_in(path) if is_image(file) or file.suffix.lower() in VIDEO_SUFFIXES]
        if not found:
            raise RoadsceneError(f"{path} holds no images or videos")
        files += found
    return files


def _read_ahead(items: Iterable[T]) -> Iterator[list[T]]:
    """Batches, made on another thread while the model runs."""
    source = iter(items)
    with ThreadPoolExecutor(1) as reader:
        pending = deque(reader.submit(list, islice(source, BATCH)) for _ in range(_BATCHES_AHEAD))
        while batch := pending.popleft().result():
            pending.append(reader.submit(list, islice(source, BATCH)))
            yield batch
