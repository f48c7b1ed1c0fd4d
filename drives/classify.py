"""A model on files, at full speed: what `classify`, `eval` and `export` run."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from ..core.errors import RoadsceneError
from ..data.images import files_in, is_image, read_image
from ..data.videos import VIDEO_SUFFIXES, video_frames
from ..engines.backend import Backend, LoadedTip
from ..engines.batches import BATCH, Model, read_ahead
from ..engines.choice import open_backend
from ..models.manifest import ModelFolder
from ..models.prepare import prepare
from ..runtime.state import State


class Classifier(NamedTuple):
    model: ModelFolder
    run: Model  # prepared frames to probabilities
    description: str


class Result(NamedTuple):
    path: Path
    frame: int
    seconds: float  # from the start of its video
    interval_s: float  # since the frame before; 0 for a still image
    image: np.ndarray | None
    probs: dict[str, dict[str, float]]


def open_classifier(model: ModelFolder, backend: str) -> Classifier:
    """A bundle runs on a back end. A checkpoint has no graphs, and runs in torch."""
    if model.manifest.kind == "bundle":
        return _on_backend(model, *open_backend(backend, model, cameras=BATCH))
    if backend != "auto":
        raise RoadsceneError(f"--backend needs a bundle; make one with `roadscene export {model.path} --out DIR`")

    from ..models.checkpoint import load_network
    from ..train.inputs import InMemory
    from ..train.loop import predict

    network = load_network(model)
    return Classifier(model, lambda x: network.tip.probabilities(predict(network, InMemory(x)).logits).numpy(), "torch")


def vehicles_classifier(state: State, backend: str | None) -> Classifier:
    """The version that its daemon would use."""
    return _on_backend(state.line().factory, *state.open_model(backend, BATCH))


def _on_backend(model: ModelFolder, backend: Backend, tip: LoadedTip) -> Classifier:
    return Classifier(model, tip.probabilities, str(backend))


def classify(
    classifier: Classifier, files: Sequence[Path], skip: Callable[[RoadsceneError], None], keep_images: bool = False
) -> Iterator[Result]:
    """A file that cannot be read goes to `skip`, and the rest go on."""
    schema, size = classifier.model.schema, classifier.model.architecture.size

    def frames() -> Iterator[tuple[Result, np.ndarray]]:
        """Each result without its probabilities, and its prepared frame."""
        for file in files:
            try:
                images = [(read_image(file), 0.0)] if is_image(file) else video_frames(file)
                seconds = 0.0
                for number, (image, interval_s) in enumerate(images):
                    if number:
                        seconds += interval_s
                    result = Result(file, number, seconds, interval_s, image if keep_images else None, probs={})
                    yield result, prepare(image, size)
            except RoadsceneError as error:
                skip(error)

    for batch in read_ahead(frames()):
        results, prepared = zip(*batch)
        for result, probs in zip(results, classifier.run(np.stack(prepared)).tolist()):
            yield result._replace(probs=schema.named(probs))


def count_frames(files: Sequence[Path]) -> int:
    """By the videos' headers, which may be wrong."""
    videos = [file for file in files if not is_image(file)]
    claimed = [int(cv2.VideoCapture(str(video)).get(cv2.CAP_PROP_FRAME_COUNT)) for video in videos]
    return len(files) - len(videos) + sum(max(count, 1) for count in claimed)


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
