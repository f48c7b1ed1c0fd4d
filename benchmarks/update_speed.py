"""How long an update takes, what it costs the labels meanwhile, and one candidate beside Avalanche's LFL."""

import copy
import threading
import time
from functools import partial
from itertools import pairwise
from pathlib import Path

import msgspec
import numpy as np
import rig
import torch
from updates import parked_camera
from vehicle import Cached, bdd_model, bdd_train, other_camera, running, split

from roadscene.models.checkpoint import load_network
from roadscene.models.manifest import ModelFolder
from roadscene.models.network import SceneNet
from roadscene.runtime.backends.timing import Latency
from roadscene.runtime.client import Control, Scene, Subscriber
from roadscene.train import machine
from roadscene.train.data import label_matrix
from roadscene.train.inputs import Frames
from roadscene.train.lfl import BATCH, PEAK_RATE, WEIGHT_DECAY, Lesson
from roadscene.train.loop import predict
from roadscene.train.metrics import accuracies

EPOCHS, IMAGES = 4, 160
record = partial(rig.record, "update_speed")


def whole_update(data: Path, count: int) -> None:
    """Imported frames, so the time includes their trunk features."""
    with running("starter", *parked_camera(data)) as (vehicle, _):
        outcome = vehicle.learn(rig.table("timed", other_camera(bdd_train(data)[:count], "monochrome")))
    record(
        f"{count} frames",
        {"outcome": outcome["outcome"], "seconds": outcome["seconds"], "candidates": len(outcome["trials"])},
    )


def latency(data: Path) -> None:
    """The starter on the 25 fps clip: idle, through an update with its swap, then through more swaps."""
    with running("starter", data / "videos/highway_540p.mp4") as (vehicle, _):
        rig.roadscene(
            "buffer",
            "import",
            rig.table("timed", other_camera(bdd_train(data)[:300], "monochrome")),
            "--state",
            vehicle.state,
        )
        control, outcomes, swaps_ms = Control(vehicle.state), [], []

        def swaps() -> None:
            for version in ("factory", "v1") * 10:
                started = time.perf_counter()
                control.rollback(version)
                swaps_ms.append(1000 * (time.perf_counter() - started))
                time.sleep(0.5)

        phases = {
            "idle": lambda: time.sleep(30),
            "updating": lambda: outcomes.append(control.update()),
            "swapping": swaps,
        }
        for name, action in phases.items():
            with Subscriber(vehicle.endpoint, ["weather"], camera="front") as subscriber:
                (thread := threading.Thread(target=action)).start()
                scenes: list[Scene] = []
                while thread.is_alive():
                    scenes.append(subscriber.receive())
            figures = msgspec.to_builtins(Latency.of([scene.latency_ms for scene in scenes]))
            figures |= {"frames": len(scenes), "drops": sum(b.seq - a.seq - 1 for a, b in pairwise(scenes))}
            record(f"labels while {name}", figures | {"swaps": sum(a.model != b.model for a, b in pairwise(scenes))})
        record("update while driving", {"outcome": outcomes[0].outcome, "seconds": outcomes[0].seconds})
        record("swap", msgspec.to_builtins(Latency.of(swaps_ms)))


class ForAvalanche(torch.nn.Module):
    """The whole network in the same precision, with the weather head registered last, since LFL freezes that one."""

    def __init__(self, network: SceneNet) -> None:
        super().__init__()
        self.network = network
        self.head = copy.deepcopy(network.tip.heads[list(network.schema.attributes).index("weather")])

    def get_features(self, frames: torch.Tensor) -> torch.Tensor:
        with machine.mixed_precision():
            return self.network.tip(self.network.trunk(frames)[0]).embeddings[-1]

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        return self.head(self.get_features(frames))


def avalanche(data: Path) -> None:
    """Needs `pip install avalanche-lib`."""
    from avalanche.benchmarks import benchmark_from_datasets
    from avalanche.benchmarks.utils import as_classification_dataset
    from avalanche.training import LFL
    from avalanche.training.plugins import EvaluationPlugin

    network = load_network(ModelFolder(bdd_model(data)))
    cached, train = Cached(network), split(data, "dawn", "train")
    train = [train[row] for row in np.random.default_rng(0).permutation(len(train))[:IMAGES]]
    tests = {"dawn": split(data, "dawn", "test"), "bdd100k": split(data, "bdd100k", "test")}
    features, frames = cached(train), Frames([example.path for example in train], 224)
    started = time.perf_counter()
    tip = Lesson(network.tip, *features).learn(0.3, EPOCHS)
    took = time.perf_counter() - started
    record(
        "candidate, roadscene", {"seconds": took} | {name: cached.accuracy(tip, test) for name, test in tests.items()}
    )

    weather = torch.from_numpy(label_matrix(train, network.schema)[:, list(network.schema.attributes).index("weather")])
    dataset = torch.utils.data.TensorDataset(
        torch.from_numpy(np.stack([frames.load(row, None) for row in range(IMAGES)])), weather
    )
    dataset.targets = weather.tolist()
    model = ForAvalanche(copy.deepcopy(network))
    optimizer = torch.optim.AdamW(model.parameters(), PEAK_RATE / 10, weight_decay=WEIGHT_DECAY, fused=True)
    how = {"train_mb_size": BATCH, "train_epochs": EPOCHS, "evaluator": EvaluationPlugin(loggers=[])}
    strategy = LFL(model=model, optimizer=optimizer, criterion=torch.nn.CrossEntropyLoss(), lambda_e=1, **how)
    (plugin,) = [plugin for plugin in strategy.plugins if hasattr(plugin, "prev_model")]
    plugin.after_training_exp(strategy)  # as if it had just learned BDD100K; it applies nothing on a first experience
    experience = benchmark_from_datasets(train=[as_classification_dataset(dataset)]).train_stream[0]
    started = time.perf_counter()
    strategy.train(experience)
    figures = {"seconds": time.perf_counter() - started}
    for name, test in tests.items():
        logits = predict(model.network, Frames([example.path for example in test], 224)).logits.numpy()
        figures[name] = accuracies(network.schema, logits, label_matrix(test, network.schema))
    record("candidate, Avalanche", figures)


PARTS = {"500": lambda data: whole_update(data, 500), "5000": lambda data: whole_update(data, 5000)}
PARTS |= {"latency": latency, "avalanche": avalanche}

if __name__ == "__main__":
    args = rig.arguments(__doc__, PARTS)
    for part in args.only:
        PARTS[part](args.data)
