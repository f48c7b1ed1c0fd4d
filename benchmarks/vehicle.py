"""What the learning benchmarks share: factory models, and a vehicle that takes labels through its daemon."""

import json
import random
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import rig
from kaa import every_class

from roadscene.runtime.client import Subscriber
from roadscene.train.data import Example, read_examples

FACTORY_IMAGES = 2000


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


def bdd_bundle(data: Path) -> Path:
    """With BDD100K's validation split as its retention set."""
    retention = rig.table("retention", split(data, "bdd100k", "val"))
    return rig.made("factory-bundle", "export", bdd_model(data), "--retention", retention)


class Vehicle:
    def __init__(self, folder: Path) -> None:
        self.state, self.endpoint = folder / "state", f"ipc://{folder}/labels"

    def command(self, *words: object) -> Any:
        return json.loads(rig.roadscene(*words, "--state", self.state, "--json"))

    def learn(self, table: Path) -> dict[str, Any]:
        rig.roadscene("buffer", "import", table, "--state", self.state)
        return self.command("update")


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
