"""What the learning benchmarks share: factory models, and a vehicle that takes labels through its daemon."""

import json
import random
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import rig
from kaa import every_class
from msgspec.structs import replace

from roadscene.data.examples import Example, label_matrix, read_examples
from roadscene.data.images import read_image
from roadscene.data.metrics import Scores, score
from roadscene.models.checkpoint import load_tip
from roadscene.models.network import SceneNet, Tip
from roadscene.runtime.client import Subscriber
from roadscene.runtime.state import State
from roadscene.train.adaptation.factory import LabelledFeatures
from roadscene.train.inputs import FeatureCache, InMemory
from roadscene.train.loop import predict

FACTORY_IMAGES = 2000
CAMERAS = {
    "warm": lambda image: 255 * (image[20:170, 60:-60] / 255) ** 0.6 * (0.65, 0.95, 1.2),
    "monochrome": lambda image: np.repeat(255 * (image.mean(2, keepdims=True) / 255) ** 0.5, 3, 2),
    "dim": lambda image: cv2.GaussianBlur(image, (0, 0), 1.2) * (0.45, 0.35, 0.3),
    "hazy": lambda image: cv2.GaussianBlur(image, (0, 0), 1.5) * 0.55 + 95,
    "upside down": lambda image: image[::-1, ::-1],
}


def split(data: Path, table: str, name: str) -> list[Example]:
    return [example for example in read_examples(data / f"{table}.csv") if example.split == name]


def bdd_train(data: Path) -> list[Example]:
    """Shuffled. The factory model learns the first `FACTORY_IMAGES`, and the rest are new to it."""
    train = split(data, "bdd100k", "train")
    return random.Random(0).sample(train, len(train))


def bdd_model(data: Path) -> Path:
    table = rig.table("factory", bdd_train(data)[:FACTORY_IMAGES] + split(data, "bdd100k", "val")[:300])
    config = rig.config("factory", *every_class(data, "bdd100k"))
    return rig.made("factory", "refine", rig.SWIN_T, table, "--epochs", 4, "--config", config)


@cache
def bdd_bundle(data: Path) -> Path:
    """With BDD100K's validation split as its retention set."""
    return rig.made("factory-bundle", "export", bdd_model(data), "--retention", retention_table(data))


def retention_table(data: Path) -> Path:
    return rig.table("retention", split(data, "bdd100k", "val"))


def other_camera(examples: list[Example], name: str) -> list[Example]:
    """The same scenes as one of `CAMERAS` would have filmed them."""
    (folder := rig.WORK / f"camera-{name}").mkdir(exist_ok=True)
    for example in examples:
        if not (path := folder / f"{example.path.stem}.png").exists():
            cv2.imwrite(str(path), CAMERAS[name](read_image(example.path)).clip(0, 255).astype(np.uint8))
    return [replace(example, path=folder / f"{example.path.stem}.png") for example in examples]


class Cached:
    """Images as the features that Swin-T's ImageNet trunk gives, which every model here shares."""

    def __init__(self, network: SceneNet) -> None:
        self.cache, self.schema = FeatureCache(network, rig.WORK / "features"), network.schema

    def __call__(self, examples: list[Example]) -> LabelledFeatures:
        inputs = self.cache([example.path for example in examples])
        return LabelledFeatures(
            [inputs.load(row, None) for row in range(len(inputs))],
            label_matrix(examples, self.schema),
            tuple(e.group for e in examples),
        )

    def scores(self, tip: Tip, examples: list[Example]) -> dict[str, Scores]:
        features, labels, _ = self(examples)
        return score(self.schema, tip.probabilities(predict(tip, InMemory(features)).logits).numpy(), labels)

    def accuracy(self, tip: Tip, examples: list[Example]) -> dict[str, float]:
        return {name: scores.accuracy for name, scores in self.scores(tip, examples).items()}


class Vehicle:
    def __init__(self, folder: Path) -> None:
        self.state, self.endpoint = folder / "state", f"ipc://{folder}/labels"

    def command(self, *words: object) -> Any:
        return json.loads(rig.roadscene(*words, "--state", self.state, "--json"))

    def learn(self, table: Path) -> dict[str, Any]:
        rig.roadscene("buffer", "import", table, "--state", self.state)
        return self.command("update")

    def tip(self) -> Tip:
        line = State(self.state).line()
        return load_tip(line.folder(line.ledger().current))


@contextmanager
def running(model: object, source: object, *options: object) -> Iterator[tuple[Vehicle, subprocess.Popen[bytes]]]:
    """A daemon on a new state folder, from its first message on."""
    with tempfile.TemporaryDirectory(prefix="rs-") as folder:
        vehicle = Vehicle(Path(folder))
        words = ["run", "--model", model, "--source", source, "--loop", "--state", vehicle.state, *options]
        command = [*rig.ROADSCENE, *map(str, words), "--publish", vehicle.endpoint]
        with subprocess.Popen(command) as daemon, Subscriber(vehicle.endpoint) as subscriber:
            try:
                while not subscriber.receive(1):
                    if daemon.poll() is not None:
                        raise SystemExit("the daemon did not start")
                yield vehicle, daemon
            finally:
                daemon.terminate()
