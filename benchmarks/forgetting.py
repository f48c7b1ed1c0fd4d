"""The LFL paper's experiment: learn a second data set in four ways, and score both. Also calibrates the probe limit."""

import tempfile
from pathlib import Path

import numpy as np
import rig
import torch
from updates import shuffled, stuck
from vehicle import FACTORY_IMAGES, Cached, bdd_model, bdd_train, other_camera, split

from roadscene.data.examples import Example
from roadscene.data.metrics import accuracies
from roadscene.data.splits import hold_out
from roadscene.models.backbone import new_network
from roadscene.models.checkpoint import load_network, load_probes
from roadscene.models.features import PackedFeatures
from roadscene.models.manifest import ModelFolder
from roadscene.models.network import SceneNet, Tip
from roadscene.models.schema import Schema
from roadscene.runtime.settings import UpdateSettings
from roadscene.runtime.updates.division import HELD_OUT_SHARE
from roadscene.train.adaptation.factory import FactoryKnowledge
from roadscene.train.adaptation.gate import probe_shift
from roadscene.train.adaptation.lfl import LflTrainer
from roadscene.train.adaptation.search import Progress, UpdateData, search
from roadscene.train.adaptation.summaries import probabilities, summarised
from roadscene.train.inputs import InMemory
from roadscene.train.job import Labelled
from roadscene.train.multitask import fine_tune
from roadscene.train.probes import make_probes
from roadscene.train.settings import RefineSettings, TrainSettings

SEEDS, EPOCHS = 3, 4
METHODS = ("before", "fine-tuning", "paper's LFL", "ours", "ours, with no gate", "joint")


def from_imagenet(schema: Schema, examples: list[Example], seed: int) -> SceneNet:
    torch.manual_seed(seed)
    network = new_network(rig.SWIN_T, schema, projector_width=256)
    features, labels, _ = Cached(network)(examples)
    fine_tune(network, Labelled(InMemory(features), labels), TrainSettings(seed=seed, refine=RefineSettings(EPOCHS)))
    return network


def compare(name: str, first: SceneNet, sets: dict[str, list[Example]]) -> None:
    """`sets` holds `old`, `retention` and `new` for training, then `old test` and `new test`."""
    cached, retention = Cached(first), Cached(first)(sets["retention"])
    probes = make_probes(first, InMemory(retention.features), retention.labels)
    knowledge = FactoryKnowledge(first.tip, probes, PackedFeatures.pack(np.stack(retention.features), retention.labels))
    held = hold_out(((e.group, e.labels) for e in sets["new"]), HELD_OUT_SHARE)
    train, new = (cached([e for e in sets["new"] if held[e.group] == side]) for side in (False, True))

    def learned(method: str, seed: int) -> tuple[Tip, str]:
        if method == "ours":
            with tempfile.TemporaryDirectory() as folder:
                given = (
                    UpdateData(train, new, cached([]), new_in_train=len(train.labels)),
                    UpdateSettings(),
                    Progress(Path(folder)),
                )
                verdict, tip = search(knowledge, first.tip, *given, seed=seed)
            return tip or first.tip, f"{verdict.outcome}: {verdict.reason}"
        if method == "ours, with no gate":
            weakest = min(UpdateSettings().strengths)
            return LflTrainer(first.tip, *train[:2], knowledge.rehearsal).learn(weakest, EPOCHS, seed), ""
        if method == "joint":
            return from_imagenet(first.schema, sets["old"] + sets["new"], seed).tip, ""
        if method == "before":
            return first.tip, ""
        return LflTrainer(first.tip, *cached(sets["new"])[:2]).learn(float(method == "paper's LFL"), EPOCHS, seed), ""

    for seed in range(SEEDS):
        for method in METHODS[bool(seed) :]:
            if (key := f"{name}, {method}, {seed}") not in rig.results("forgetting"):
                tip, verdict = learned(method, seed)
                result = {
                    side: {
                        attribute: {"accuracy": s.accuracy, "f1": s.macro_f1, "auroc": s.auroc}
                        for attribute, s in cached.scores(tip, sets[f"{side} test"]).items()
                    }
                    for side in ("old", "new")
                }
                rig.record("forgetting", key, result | ({"verdict": verdict} if verdict else {}))


def pair(data: Path, old: str, new: str) -> dict[str, list[Example]]:
    return {
        "new": split(data, new, "train"),
        "old test": split(data, old, "test"),
        "new test": split(data, new, "test"),
    }


def rtk(data: Path) -> None:
    old = split(data, "rtk", "train")
    first = from_imagenet(Schema.of({"road_surface": ["asphalt", "paved", "unpaved"]}), old, 0)
    compare("RTK then KITTI", first, pair(data, "rtk", "kitti") | {"old": old, "retention": old})


def bdd(data: Path) -> None:
    sets = {"old": bdd_train(data)[:FACTORY_IMAGES], "retention": split(data, "bdd100k", "val")}
    compare("BDD100K then DAWN", load_network(ModelFolder(bdd_model(data))), pair(data, "bdd100k", "dawn") | sets)


def probe_limit(data: Path) -> None:
    """The starter's shift on its probes, beside the real loss on BDD100K's validation split."""
    starter, val, fresh = ModelFolder.named("starter"), split(data, "bdd100k", "val"), bdd_train(data)[-160:]
    network = load_network(starter)
    cached, knowledge = Cached(network), FactoryKnowledge(network.tip, load_probes(starter), None)
    lessons = {name: other_camera(fresh, name) for name in ("warm", "monochrome")}
    lessons["half stuck"] = [*stuck(fresh[:80]), *fresh[80:]]
    lessons["a fifth stuck"] = [*stuck(fresh[:32]), *fresh[32:]]
    lessons["a fifth shuffled"] = [*shuffled(fresh[:32]), *fresh[32:]]
    old, labels = summarised(network.tip, cached(val).features), cached(val).labels
    before = accuracies(network.schema, probabilities(network.tip, old), labels)
    for name, examples in lessons.items():
        trainer = LflTrainer(network.tip, *cached(examples)[:2], knowledge.rehearsal)
        for strength in UpdateSettings().strengths:
            tip = trainer.learn(strength, EPOCHS)
            probs, after = probabilities(tip, knowledge.probes), accuracies(tip.schema, probabilities(tip, old), labels)
            points = {
                attribute: [
                    probe_shift(knowledge.probe_probs.probs[:, own], probs[:, own]),
                    before[attribute] - after[attribute],
                ]
                for attribute, own in tip.schema.columns.items()
                if attribute in before
            }
            rig.record("probe_limit", f"{name}, {strength}", points)


PARTS = {"rtk": rtk, "bdd": bdd, "probe_limit": probe_limit}

if __name__ == "__main__":
    args = rig.arguments(__doc__, PARTS)
    for part in args.only:
        PARTS[part](args.data)
