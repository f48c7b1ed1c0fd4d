"""One candidate beside Avalanche's LFL on the whole network. It needs `pip install avalanche-lib`."""

import copy
import time
from pathlib import Path

import numpy as np
import rig
import torch
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.utils import as_classification_dataset
from avalanche.models import BaseModel
from avalanche.training import LFL
from avalanche.training.plugins import EvaluationPlugin
from vehicle import Cached, bdd_model, split

from roadscene.data.examples import label_matrix
from roadscene.data.metrics import accuracies
from roadscene.models.checkpoint import load_network
from roadscene.models.manifest import ModelFolder
from roadscene.models.network import SceneNet
from roadscene.train import machine
from roadscene.train.adaptation.lfl import BATCH, WEIGHT_DECAY, LflTrainer
from roadscene.train.inputs import ImageFiles
from roadscene.train.loop import predict

EPOCHS, IMAGES = 4, 160
WHOLE_NETWORKS_RATE = 3e-5


class ForAvalanche(torch.nn.Module, BaseModel):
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


def compare(data: Path) -> None:

    network = load_network(ModelFolder(bdd_model(data)))
    cached, train = Cached(network), split(data, "dawn", "train")
    train = [train[row] for row in np.random.default_rng(0).permutation(len(train))[:IMAGES]]
    tests = {"dawn": split(data, "dawn", "test"), "bdd100k": split(data, "bdd100k", "test")[::2]}
    features, frames = cached(train)[:2], ImageFiles([example.path for example in train], 224)
    started = time.perf_counter()
    tip = LflTrainer(network.tip, *features).learn(0.3, EPOCHS)
    took = time.perf_counter() - started
    rig.record(
        "avalanche", "roadscene", {"seconds": took} | {name: cached.accuracy(tip, test) for name, test in tests.items()}
    )

    weather = torch.from_numpy(label_matrix(train, network.schema)[:, list(network.schema.attributes).index("weather")])
    dataset = torch.utils.data.TensorDataset(
        torch.from_numpy(np.stack([frames.load(row, None) for row in range(IMAGES)])), weather
    )
    dataset.targets = weather.tolist()
    model = ForAvalanche(copy.deepcopy(network))
    optimizer = torch.optim.AdamW(model.parameters(), WHOLE_NETWORKS_RATE, weight_decay=WEIGHT_DECAY, fused=True)
    how = {"train_mb_size": BATCH, "train_epochs": EPOCHS, "evaluator": EvaluationPlugin(loggers=[])}
    strategy = LFL(model=model, optimizer=optimizer, criterion=torch.nn.CrossEntropyLoss(), lambda_e=1, **how)
    (plugin,) = [plugin for plugin in strategy.plugins if hasattr(plugin, "prev_model")]
    plugin.after_training_exp(strategy)  # as if it had just learned BDD100K; it applies nothing on a first experience
    experience = benchmark_from_datasets(train=[as_classification_dataset(dataset)]).train_stream[0]
    started = time.perf_counter()
    strategy.train(experience)
    figures = {"seconds": time.perf_counter() - started}
    for name, test in tests.items():
        logits = predict(model.network, ImageFiles([example.path for example in test], 224)).logits.numpy()
        figures[name] = accuracies(network.schema, logits, label_matrix(test, network.schema))
    rig.record("avalanche", "Avalanche", figures)


if __name__ == "__main__":
    compare(rig.arguments(__doc__).data)
