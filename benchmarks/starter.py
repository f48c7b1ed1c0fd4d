"""The recipe of both starters: `teach` from a bare backbone, then packing, then INT8.

The tables in `labels/` are model-labelled. `held_out.csv` is the test set, and nothing here trains or tunes on it.
"""

import shutil
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
import rig
import torch
from msgspec.structs import replace

from roadscene.core.storage import remove
from roadscene.data import rendered_drive
from roadscene.data.examples import Example, merged, read_examples
from roadscene.data.splits import hold_out
from roadscene.data.tables import read_table
from roadscene.export.int8_check import with_missing_checks
from roadscene.models import manifest as files
from roadscene.models.checkpoint import Extras, load_network, load_probes, save_as_change
from roadscene.models.manifest import STARTERS, ModelFolder
from roadscene.models.network import SceneNet
from roadscene.models.prepare import prepare
from roadscene.models.schema import Schema
from roadscene.train import familiar
from roadscene.train.inputs import FeatureCache, InMemory
from roadscene.train.probes import pooled_features

BACKBONES = {"starter": rig.SWIN_T, "starter-b": rig.TRAINED_SWIN_B}
SETTLING_S = {"time_of_day": 2.0, "weather": 2.0}
RANKS = {"starter": 256, "starter-b": 128}
UNRECOGNISED_FROM = 2.4  # chosen on validation roads, and on a third of the other photos
LOOKED_VALIDATION_SHARE = 0.3  # of the randomly chosen training images that were labelled by looking
WORK_ZONE_CLASSES = {"yes": "work_zone", "no": "non_work_zone"}
TERMS = (
    "For education, research and non-profit use only: it learned from BDD100K (copyright 2018 The Regents of the "
    "University of California), DAWN (CC BY-NC 3.0), RTK (CC BY 4.0) and ROADWork (ODC-By 1.0)."
)
FLOORS = dict.fromkeys(("road_condition", "work_zone", "grade_separation", "road_surface"), 0.85)  # of mean recall
FLOORS |= dict.fromkeys(("road_function", "intersection"), 0.65)
FALSE_ALARMS = {  # the most, of a class's images that are taken for another
    ("grade_separation", "open_road", "tunnel"): 0.02,
    ("road_surface", "asphalt", "unpaved"): 0.02,
    ("road_condition", "dry", "wet"): 0.05,
}
NOISY = 'teach.noisy = ["time_of_day", "weather", "scene"]'
POINTS_FOR_RECALL = {"time_of_day": 1.5, "weather": 1.8, "scene": 1.8, "road_condition": 6.0, "work_zone": 7.0}
POINTS_FOR_RECALL |= {"grade_separation": 2.5, "road_function": 2.0, "intersection": 1.5}


def looked_at(data: Path, name: str) -> list[Example]:
    """One of the tables in `labels/`, with each image's own split and group."""
    known = {e.path: e for table in ("bdd100k", "dawn") for e in read_examples(data / f"{table}.csv")}
    examples = []
    for _, cells in read_table(rig.HERE / "labels" / f"{name}.csv"):
        image = known[data / cells.pop("path")]
        examples.append(replace(image, labels={attribute: label for attribute, label in cells.items() if label}))
    return examples


def roadwork(data: Path) -> list[Example]:
    examples = read_examples(data / "roadwork.csv")
    return [replace(e, labels={"work_zone": WORK_ZONE_CLASSES[e.labels["work_zone"]]}) for e in examples]


def training_examples(data: Path) -> list[Example]:
    """BDD100K's validation split validates its own three attributes, and has no label for the others.

    RTK has only three paved and three unpaved drives to train on, so none is held out.
    """
    at_random, shortlisted = looked_at(data, "random"), looked_at(data, "shortlisted")
    held = hold_out(((e.group, {"any": ""}) for e in at_random), LOOKED_VALIDATION_SHARE)
    validating = {group for group, is_held_out in held.items() if is_held_out}
    public = [example for name in ("bdd100k", "dawn", "rtk") for example in read_examples(data / f"{name}.csv")]
    examples = merged([*public, *roadwork(data), *at_random, *shortlisted])
    return [replace(e, split="val") if e.group in validating else e for e in examples if e.split != "test"]


def taught(data: Path, name: str) -> Path:
    table = rig.table("starter", training_examples(data))
    config = rig.config(
        name, NOISY, *(f"teach.points_for_recall.{a} = {points}" for a, points in POINTS_FOR_RECALL.items())
    )
    options = ["--labelled", table, "--model", BACKBONES[name], "--terms", TERMS, "--config", config]
    return rig.made(name, "teach", rig.STARTER_WORDS, "--images", table, *options)


def familiarity(data: Path, network: SceneNet) -> bytes:
    """Its unit is set by BDD100K alone. It knows the rendered drive too, so that the demo is a road scene."""
    cache, examples = FeatureCache(network, rig.WORK / "features"), training_examples(data)
    val = [example for example in read_examples(data / "bdd100k.csv") if example.split == "val"]
    train = [example for example in examples if example.split == "train"]
    seconds = np.linspace(0, rendered_drive.DURATION_S, 48)
    rendered = InMemory([prepare(rendered_drive.render(second), network.architecture.size) for second in seconds])
    sets = [cache([example.path for example in chosen]) for chosen in (train, val)]
    real, held_out, drawn = (pooled_features(network, inputs, len(inputs)) for inputs in (*sets, rendered))
    return familiar.fit(np.concatenate([real, drawn]), held_out)._replace(unrecognised_from=UNRECOGNISED_FROM).as_file()


def pack(data: Path, name: str) -> None:
    trained, packed = ModelFolder(taught(data, name)), rig.WORK / f"{name}-packed"
    network, extras = load_network(trained), Extras.of(trained)
    extras.contents[files.FAMILIARITY] = familiarity(data, network)
    extras.settling_s = SETTLING_S
    remove(packed)
    save_as_change(network, load_probes(trained), RANKS[name], packed, extras)


def int8_checks(data: Path) -> list[Example]:
    """Validation images and some that the model trained on. The test set has no say."""
    examples = training_examples(data)
    surfaces = [example for example in examples if "road_surface" in example.labels and example.split == "train"]
    return [example for example in examples if example.split == "val"] + surfaces[::20]


def qualify(data: Path, name: str) -> None:
    remove(bundle := rig.WORK / f"{name}-bundle")
    rig.roadscene("export", name, "--out", bundle, "--check", rig.table("starter-check", int8_checks(data)))
    ship_int8(name, ModelFolder(bundle))


def qualify_elsewhere(data: Path, name: str) -> None:
    """On another kind of processor: it adds the checks that only that kind can make, with the same ranges."""
    remove(bundle := rig.WORK / f"{name}-bundle")
    rig.roadscene("export", name, "--out", bundle)
    if ModelFolder(bundle).has(files.RANGES):
        ship_int8(name, with_missing_checks(ModelFolder(bundle), int8_checks(data)))


def ship_int8(name: str, qualified: ModelFolder) -> None:
    starter = ModelFolder.named(name)
    shutil.copy(qualified.file(files.RANGES), starter.path)
    ModelFolder.seal(starter.path, replace(starter.manifest, int8_loss=qualified.manifest.int8_loss), [files.RANGES])
    rig.record(name, "int8 loss", qualified.manifest.int8_loss)


def test_set(data: Path) -> list[Example]:
    """BDD100K's test split for its own attributes. For the others, its validation split too, with ROADWork's."""
    own = [example for example in read_examples(data / "bdd100k.csv") if example.split == "test"]
    looked = [without(example, "road_surface") for example in looked_at(data, "held_out")]
    others = [example for example in (*roadwork(data), *read_examples(data / "rtk.csv")) if example.split == "test"]
    return merged([*own, *looked, *others])


def without(example: Example, attribute: str) -> Example:
    return replace(example, labels={name: label for name, label in example.labels.items() if name != attribute})


def false_alarms(data: Path, model: Path) -> dict[str, dict[str, float]]:
    """On BDD100K's held-out streets, by day and by night."""
    schema, rates = ModelFolder(model).schema, {}
    times = {example.path: example.labels.get("time_of_day") for example in read_examples(data / "bdd100k.csv")}
    for light in ("day", "night"):
        streets = [e for e in looked_at(data, "held_out") if (times[e.path] == "night") == (light == "night")]
        found = rig.scores(model, streets)
        for attribute, true_class, wrong_class in FALSE_ALARMS:
            classes = schema.attributes[attribute]
            row = found[attribute].confusion[classes.index(true_class)]
            rates.setdefault(wrong_class, {})[light] = row[classes.index(wrong_class)] / sum(row)
    return rates


def judge(data: Path, name: str) -> None:
    """The packed model on the test set, with every attribute that was taught."""
    packed = rig.WORK / f"{name}-packed"
    for title, examples in (("test", test_set(data)), ("dawn", split_of(data, "dawn"))):
        found = msgspec.to_builtins(rig.scores(packed, examples))
        rig.record(name, title, {a: {k: v for k, v in s.items() if k != "confusion"} for a, s in found.items()})
    rig.record(name, "false alarms", false_alarms(data, packed))


def split_of(data: Path, table: str) -> list[Example]:
    return [example for example in read_examples(data / f"{table}.csv") if example.split == "test"]


def misses(name: str) -> list[str]:
    """The attributes that fall short of their floor, or raise too many false alarms."""
    results = rig.results(name)
    recalls = {attribute: np.mean(list(found["recall"].values())) for attribute, found in results["test"].items()}
    short = [attribute for attribute, floor in FLOORS.items() if recalls[attribute] < floor]
    alarming = [
        a for (a, _, wrong), most in FALSE_ALARMS.items() if max(results["false alarms"][wrong].values()) >= most
    ]
    return list(dict.fromkeys(short + alarming))


def ship(_data: Path, name: str) -> None:
    """Without the attributes that miss."""
    packed, left_out = ModelFolder(rig.WORK / f"{name}-packed"), misses(name)
    network, extras = load_network(packed), Extras.of(packed)
    tip, names = network.tip, list(network.schema.attributes)
    kept = [index for index, attribute in enumerate(names) if attribute not in left_out]
    tip.heads, tip.temperature = torch.nn.ModuleList(tip.heads[index] for index in kept), tip.temperature[kept]
    tip.schema = Schema({names[index]: tip.schema.attributes[names[index]] for index in kept})
    words = {attribute: extras.taught.words[attribute] for attribute in tip.schema.attributes}
    extras.taught = replace(extras.taught, schema=tip.schema, words=words)
    remove(STARTERS[name])
    save_as_change(network, load_probes(packed), RANKS[name], STARTERS[name], extras)
    rig.record(name, "left out", left_out)


STEPS = (taught, pack, judge, ship, qualify, qualify_elsewhere)
PARTS = {f"{step.__name__}-{name}": partial(step, name=name) for name in BACKBONES for step in STEPS}

if __name__ == "__main__":
    args = rig.arguments(__doc__, PARTS, on_request=[f"qualify_elsewhere-{name}" for name in BACKBONES])
    for part in args.only:
        PARTS[part](args.data)
