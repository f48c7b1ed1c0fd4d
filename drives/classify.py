"""A model on files, at full speed: what `classify` and `eval` run."""

from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..core.errors import RoadsceneError
from ..core.text import shown
from ..data.footage import pictures_in
from ..data.images import is_image
from ..data.recordings.formats import is_recording
from ..data.timed_frame import Complain, TimedFrame
from ..data.videos import claimed_length
from ..engines.backend import Backend, LoadedTip
from ..engines.batches import BATCH, read_ahead
from ..engines.choice import open_backend
from ..models.familiarity import Familiarity, Recognition, pooled, recognitions
from ..models.manifest import ModelFolder
from ..models.prepare import prepare
from ..models.schema import Schema, canonical
from ..runtime.capture.camera import is_covered
from ..runtime.capture.problems import COVERED, UNRECOGNISED
from ..runtime.state import State

FIRST_CAMERA = "front"


class Found(NamedTuple):
    probs: np.ndarray
    recognitions: list[Recognition]
    pooled: Callable[[], np.ndarray]  # features; call it before the next frames go in


Run = Callable[[np.ndarray, Sequence[str]], Found]  # from prepared frames, and each one's camera


class Classifier(NamedTuple):
    model: ModelFolder
    run: Run
    description: str
    familiarity: Familiarity | None
    camera: str = FIRST_CAMERA  # that a file is taken to come from, unless it names its cameras

    def probabilities(self, frames: np.ndarray) -> np.ndarray:
        return self.run(frames, [self.camera] * len(frames)).probs


class Result(NamedTuple):
    path: Path
    camera: str
    frame: int
    seconds: float  # from the start of its file
    interval_s: float  # since the frame before; 0 for a still image
    stamp_ns: int | None
    logged_ns: int | None
    image: np.ndarray | None
    probs: dict[str, dict[str, float]] | None = None  # None where it is not valid
    reason: str | None = None  # why not
    familiar: bool | None = None

    def as_line(self, schema: Schema) -> dict[str, object]:
        labels = self.labels(schema)
        return {
            "path": shown(self.path),
            "frame": self.frame,
            "labels": labels,
            "probs": self.probs or dict.fromkeys(labels),
            "camera": self.camera,
            "valid": self.probs is not None,
            "reason": self.reason,
            "familiar": self.familiar,
            "stamp_ns": self.stamp_ns,
        }

    def labels(self, schema: Schema) -> dict[str, str | None]:
        if self.probs is None:
            return dict.fromkeys(schema.attributes)
        return {name: max(classes, key=classes.__getitem__) for name, classes in self.probs.items()}


def open_classifier(model: ModelFolder, backend: str) -> Classifier:
    """A bundle runs on a back end. A checkpoint has no graphs, and runs in torch."""
    if model.manifest.kind == "bundle":
        return _on_backend(model, *open_backend(backend, model, cameras=BATCH))
    if backend != "auto":
        raise RoadsceneError(f"--backend needs a bundle; make one with `roadscene export {model.path} --out DIR`")

    from ..models.checkpoint import load_network
    from ..train.inputs import InMemory
    from ..train.loop import predict
    from ..train.probes import trunk_features

    network, familiarity = load_network(model), Familiarity.of(model)

    def run(frames: np.ndarray, _cameras: Sequence[str]) -> Found:
        features = trunk_features(network, frames).cpu().numpy()
        probs = network.tip.probabilities(predict(network, InMemory(features)).logits).numpy()
        distances = familiarity and familiarity.distances(pooled(features))
        return Found(probs, recognitions(familiarity, distances, len(probs)), lambda: pooled(features))

    return Classifier(model, run, "torch", familiarity)


def vehicles_classifier(state: State, backend: str | None, camera: str | None = None) -> Classifier:
    """The version that its daemon would use, as it serves that camera, or else its first."""
    classifier, names = (
        _on_backend(state.line().factory, *state.open_model(backend, BATCH)),
        state.settings().camera_names,
    )
    if camera and names and canonical(camera) not in names:
        raise RoadsceneError(f"this vehicle has no camera {camera!r}; use one of: {', '.join(names)}")
    return classifier._replace(camera=canonical(camera) if camera else names[0] if names else FIRST_CAMERA)


def _on_backend(model: ModelFolder, backend: Backend, tip: LoadedTip) -> Classifier:
    def run(frames: np.ndarray, cameras: Sequence[str]) -> Found:
        probs, distances, fetch_features = tip.classify(frames, cameras)
        return Found(probs, recognitions(tip.familiarity, distances, len(probs)), lambda: pooled(fetch_features()))

    return Classifier(model, run, str(backend), tip.familiarity)


def classify(
    classifier: Classifier,
    files: Sequence[Path],
    complain: Complain,
    topics: Collection[str] = (),
    keep_images: bool = False,
) -> Iterator[Result]:
    """What cannot be read goes to `complain`, and the rest goes on."""
    schema, size = classifier.model.schema, classifier.model.architecture.size

    def unlabelled(file: Path, frame: TimedFrame, image: np.ndarray) -> Result:
        place = (frame.number, frame.seconds, frame.interval_s, frame.stamp_ns, frame.logged_ns)
        return Result(file, frame.camera or classifier.camera, *place, image if keep_images else None)

    def frames() -> Iterator[tuple[Result, np.ndarray]]:
        for file, frame, image in pictures_in(files, complain, topics):
            yield unlabelled(file, frame, image), prepare(image, size)

    for batch in read_ahead(frames()):
        results, prepared = zip(*batch)
        all_probs, seen, _ = classifier.run(np.stack(prepared), [result.camera for result in results])
        for result, frame, probs, (familiar, is_road) in zip(results, prepared, all_probs.tolist(), seen):
            if is_covered(frame):
                yield result._replace(reason=COVERED.reason)
            elif not is_road:
                yield result._replace(reason=UNRECOGNISED.reason, familiar=False)
            else:
                yield result._replace(probs=schema.named(probs), familiar=familiar)


def count_frames(files: Sequence[Path]) -> int | None:
    """By the videos' headers, which may be wrong. A recording does not say."""
    others = [file for file in files if not is_image(file)]
    if any(map(is_recording, others)):
        return None
    return len(files) - len(others) + sum(max(claimed_length(video)[0], 1) for video in others)
