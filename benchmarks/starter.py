"""The starter model's recipe: KAA, CAL for the road surface of city streets, fine-tuning, then packing.

`select` writes the tables that `starter_surfaces.csv` was filled in from. Its labels are model-labelled.
"""

import json
import shutil
from pathlib import Path

import rig
import torch
from kaa import foundation
from msgspec.structs import replace

from roadscene.core.storage import remove
from roadscene.data.examples import label_matrix, read_examples
from roadscene.data.splits import training_splits
from roadscene.data.tables import read_table
from roadscene.models import manifest as files
from roadscene.models.checkpoint import load_network, load_probes, save_as_change
from roadscene.models.manifest import ModelFolder
from roadscene.models.network import SceneNet
from roadscene.models.schema import Schema
from roadscene.train.calibration import calibrate
from roadscene.train.inputs import FeatureCache
from roadscene.train.loop import predict

RANK = 128
BUDGET = 120
TABLES = ("bdd100k", "dawn")
RTK_VALIDATION = ("rtk_works", "rtk_village_a")  # RTK has only three paved drives to train on, so none is held out


def select(data: Path) -> None:
    bdd = read_examples(data / "bdd100k.csv")
    pool = rig.table("starter-pool", [example for example in bdd if example.split == "train"][::2])
    targets = rig.table("starter-targets", [example for example in bdd if example.split == "val"])
    options = [
        "--pool",
        pool,
        "--targets",
        targets,
        "--budget",
        BUDGET,
        "--rounds",
        1,
        "--config",
        rig.config("starter"),
    ]
    for selector in ("cal", "mixed"):
        rig.roadscene(
            "refine", foundation(data), *options, "--selector", selector, "--out", rig.WORK / f"picks-{selector}"
        )


def sources(data: Path) -> list[Path]:
    surfaces = {cells["path"]: cells["road_surface"] for _, cells in read_table(rig.HERE / "starter_surfaces.csv")}
    picks = [
        replace(example, labels={"road_surface": surfaces[example.path.name]})
        for example in read_examples(data / "bdd100k.csv")
        if surfaces.get(example.path.name)
    ]
    rtk = [replace(e, split="val") if e.group in RTK_VALIDATION else e for e in read_examples(data / "rtk.csv")]
    return [
        data / "bdd100k.csv",
        data / "dawn.csv",
        rig.table("starter-rtk", rtk),
        rig.table("starter-surfaces", picks),
    ]


def train(data: Path) -> Path:
    return rig.made(
        "starter", "refine", foundation(data), *sources(data), "--epochs", 3, "--config", rig.config("starter")
    )


def judge(data: Path) -> None:
    """road_surface would ship at 85% on RTK's test split."""
    rig.record("starter", "with road_surface", rig.tested(train(data), data / "bdd100k.csv", data / "rtk.csv"))


def without_road_surface(network: SceneNet) -> SceneNet:
    tip, kept = network.tip, [index for index, name in enumerate(network.schema.attributes) if name != "road_surface"]
    tip.heads, tip.temperature = torch.nn.ModuleList(tip.heads[index] for index in kept), tip.temperature[kept]
    tip.schema = Schema({name: classes for name, classes in tip.schema.attributes.items() if name != "road_surface"})
    return network


def pack(data: Path) -> None:
    """The low-rank change is what ships, so it is what gets calibrated."""
    trained, packed = ModelFolder(train(data)), rig.WORK / "starter-packed"
    remove(packed)
    network = load_network(
        save_as_change(without_road_surface(load_network(trained)), load_probes(trained), RANK, packed)
    )
    _, val, _ = training_splits([data / f"{name}.csv" for name in TABLES])
    logits = predict(network, FeatureCache(network, rig.WORK / "features")([e.path for e in val])).logits
    calibrate(network.tip, logits, label_matrix(val, network.schema))
    save_as_change(network, load_probes(trained), RANK, packed)
    shutil.copytree(packed, files.STARTER, dirs_exist_ok=True)


def qualify(data: Path) -> None:
    """INT8, on all held-out images, since chance alone moves an attribute by 0.3 points on the validation split."""
    _, val, test = training_splits([data / f"{name}.csv" for name in TABLES])
    remove(bundle := rig.WORK / "starter-bundle")
    rig.roadscene("export", "starter", "--out", bundle, "--check", rig.table("starter-check", val + test))
    qualified, starter = ModelFolder(bundle), ModelFolder(files.STARTER)
    shutil.copy(qualified.file(files.RANGES), files.STARTER)
    ModelFolder.seal(files.STARTER, replace(starter.manifest, int8_loss=qualified.manifest.int8_loss), [files.RANGES])


def score(data: Path) -> None:
    """The shipped starter, as users run it."""
    for name in TABLES:
        scores = json.loads(rig.roadscene("eval", "starter", data / f"{name}.csv", "--json"))
        for attribute in scores["attributes"].values():
            del attribute["confusion"]
        rig.record("starter", name, scores)
    rig.record("starter", "int8 loss", ModelFolder(files.STARTER).manifest.int8_loss)


PARTS = {"select": select, "train": train, "judge": judge, "pack": pack, "qualify": qualify, "score": score}

if __name__ == "__main__":
    args = rig.arguments(__doc__, PARTS)
    for part in args.only:
        PARTS[part](args.data)
