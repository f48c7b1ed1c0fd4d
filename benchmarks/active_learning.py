"""The selectors over five rounds and three seeds, from a foundation that has seen few labels."""

import copy
import random
import time
from pathlib import Path

import numpy as np
import rig
from kaa import every_class, thirds

from roadscene.data.examples import Example, label_matrix, read_examples
from roadscene.models.checkpoint import load_network
from roadscene.models.manifest import ModelFolder
from roadscene.models.network import SceneNet
from roadscene.train.cal import Learned, select
from roadscene.train.inputs import FeatureCache, ImageFiles, InMemory, Inputs
from roadscene.train.job import Labelled, validate
from roadscene.train.multitask import fine_tune
from roadscene.train.settings import RefineSettings, Selector, TrainSettings

SELECTORS = ("random", "cal", "mixed", "coreset", "learning_loss")
SEEDS, ROUNDS, BUDGET, POOL, TARGETS, EPOCHS = 3, 5, 60, 1500, 200, 4


class Experiment:
    def __init__(self, data: Path) -> None:
        tables = [table for name, table in thirds(data, 100).items() if name != "road_surface"]
        config = rig.config("small", *every_class(data, "bdd100k"))
        model = rig.made("small", "train", *tables, "--freeze-trunk", "--cycles", 10, "--config", config)
        self.foundation = load_network(ModelFolder(model))
        self.cache = FeatureCache(self.foundation, rig.WORK / "features")
        bdd = read_examples(data / "bdd100k.csv")
        self.train, val, self.test = ([e for e in bdd if e.split == split] for split in ("train", "val", "test"))
        self.targets, self.val = val[:TARGETS], val[TARGETS:]

    def cached(self, examples: list[Example]) -> Inputs:
        return self.cache([example.path for example in examples])

    def recomputed(self, examples: list[Example]) -> Inputs:
        return ImageFiles([example.path for example in examples], self.foundation.architecture.size)

    def accuracy(self, network: SceneNet, examples: list[Example]) -> float:
        labelled = Labelled(self.cached(examples), label_matrix(examples, network.schema))
        return float(np.mean(list(validate(network, labelled).values())))

    def tuned(self, start: SceneNet, inputs: Inputs, picks: list[Example], seed: int) -> tuple[SceneNet, Learned]:
        network = copy.deepcopy(start)
        settings = TrainSettings(seed=seed, refine=RefineSettings(epochs=EPOCHS))
        losses = fine_tune(network, Labelled(inputs, label_matrix(picks, network.schema)), settings)
        return network, Learned(inputs, losses)

    def rounds(self, selector: Selector, seed: int) -> dict[str, object]:
        pool, picks, test = random.Random(seed).sample(self.train, POOL), [], []
        network, learned = self.foundation, Learned(InMemory([]), np.zeros(0))
        for number in range(ROUNDS):
            inputs = self.cached(pool), self.cached(self.targets)
            rows = set(select(selector, network, *inputs, learned, BUDGET, 10 * seed + number).tolist())
            picks += [example for row, example in enumerate(pool) if row in rows]
            pool = [example for row, example in enumerate(pool) if row not in rows]
            network, learned = self.tuned(network, self.cached(picks), picks, seed)  # equation 27
            test.append(self.accuracy(network, self.test))
        afresh, _ = self.tuned(self.foundation, self.cached(picks), picks, seed)
        return {
            "test": test,
            "validation": self.accuracy(network, self.val),
            "validation, trained afresh": self.accuracy(afresh, self.val),
            "nights": float(np.mean([example.labels.get("time_of_day") == "night" for example in picks])),
        }


def selectors(experiment: Experiment, seed: int) -> None:
    rig.record("active_learning", "foundation", experiment.accuracy(experiment.foundation, experiment.test))
    for selector in SELECTORS:
        if f"{selector} {seed}" not in rig.results("active_learning"):
            rig.record("active_learning", f"{selector} {seed}", experiment.rounds(selector, seed))


def round_speed(experiment: Experiment) -> None:
    """One round (select, then fine-tune) on cached features, and on frames. The time is CPU time."""
    pool, targets = random.Random(0).sample(experiment.train, POOL), experiment.targets
    for name, inputs in (("cached", experiment.cached), ("recomputed", experiment.recomputed)):
        started = time.process_time()
        nothing = Learned(InMemory([]), np.zeros(0))
        picks = [
            pool[row] for row in select("cal", experiment.foundation, inputs(pool), inputs(targets), nothing, BUDGET, 0)
        ]
        network, _ = experiment.tuned(experiment.foundation, inputs(picks), picks, 0)
        seconds = time.process_time() - started
        rig.record(
            "refine_round", name, {"seconds": seconds, "accuracy": experiment.accuracy(network, experiment.test)}
        )


if __name__ == "__main__":
    args = rig.arguments(__doc__, [*(f"seed{seed}" for seed in range(SEEDS)), "speed"])
    experiment = Experiment(args.data)
    for part in args.only:
        if part == "speed":
            round_speed(experiment)
        else:
            selectors(experiment, int(part.removeprefix("seed")))
