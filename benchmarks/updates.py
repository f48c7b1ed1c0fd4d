"""Updates through the real daemon, with default settings, scored on test images that the gate never saw."""

import random
from collections.abc import Iterator
from pathlib import Path

import rig
from msgspec.structs import replace
from vehicle import (
    CAMERAS,
    FACTORY_IMAGES,
    Cached,
    Vehicle,
    bdd_bundle,
    bdd_model,
    bdd_train,
    other_camera,
    running,
    split,
)

from roadscene.data.examples import Example
from roadscene.models.checkpoint import load_network
from roadscene.models.manifest import ModelFolder
from roadscene.runtime.client import Control

BATCH = 100
SUMMARY = ("outcome", "reason", "strength")


def parked_camera(data: Path) -> list[object]:
    """One picture a second, which leaves the update a core even where there are few."""
    (config := rig.WORK / "slow-camera.toml").write_text("camera.folder_fps = 1\n")
    return [split(data, "bdd100k", "train")[0].path, "--config", config]


def stuck(examples: list[Example]) -> list[Example]:
    return [replace(example, labels={"weather": "rainy"}) for example in examples]


def shuffled(examples: list[Example]) -> list[Example]:
    """Each class is given another's name, as by a program with the wrong table."""
    swap = {"daytime": "night", "night": "dawn_dusk", "dawn_dusk": "daytime"}
    return [replace(e, labels={"time_of_day": swap[c]}) for e in examples if (c := e.labels.get("time_of_day"))]


def changing_data(data: Path) -> Iterator[tuple[str, list[Example]]]:
    fresh, storms = iter(bdd_train(data)[FACTORY_IMAGES:]), split(data, "dawn", "train")
    random.Random(0).shuffle(storms)
    first = ["dawn", *CAMERAS, "dawn", "stuck sensor", "same camera"]
    second = ["dawn", *CAMERAS, "shuffled", "dawn", "dim", "hazy", "same camera"]
    for kind in first + second:
        batch = [next(fresh) for _ in range(BATCH)]
        if kind == "dawn":
            batch, storms = storms[:109], storms[109:]
        elif kind in CAMERAS:
            batch = other_camera(batch, kind)
        yield kind, {"stuck sensor": stuck, "shuffled": shuffled}.get(kind, list)(batch)


def twenty(data: Path) -> None:
    cached, test = Cached(load_network(ModelFolder(bdd_model(data)))), split(data, "bdd100k", "test")
    with running(bdd_bundle(data), *parked_camera(data)) as (vehicle, _):
        rig.record("twenty_updates", "00", {"test": (scores := cached.accuracy(vehicle.tip(), test))})
        unlearned = 0
        for number, (kind, batch) in enumerate(changing_data(data), 1):
            unlearned += len(batch)
            outcome = vehicle.learn(rig.table("twenty", batch))
            print(outcome)
            if outcome["outcome"] == "promoted":
                scores, unlearned = cached.accuracy(vehicle.tip(), test), 0
            elif kind in ("stuck sensor", "shuffled"):
                withdraw_last(vehicle, unlearned)
                unlearned = 0
            summary = {key: outcome[key] for key in SUMMARY}
            rig.record("twenty_updates", f"{number:02}", {"data": kind, "test": scores} | summary)


def withdraw_last(vehicle: Vehicle, count: int) -> None:
    """As an operator would, on reading why the update was rejected."""
    for record in vehicle.command("buffer", "labels")[-count:]:
        Control(vehicle.state).withdraw(record["id"])


def one_lesson(data: Path, name: str, model: object, examples: list[Example], tests: dict[str, list[Example]]) -> None:
    network = load_network(ModelFolder.named(str(model)))
    with running(model, *parked_camera(data)) as (vehicle, _):
        outcome = vehicle.learn(rig.table(name, examples))
        print(outcome)
        tips = {"before": network.tip} | ({"after": vehicle.tip()} if outcome["outcome"] == "promoted" else {})
    scores = {when: {t: Cached(network).accuracy(tip, test) for t, test in tests.items()} for when, tip in tips.items()}
    rig.record("updates", name, scores | {key: outcome[key] for key in SUMMARY})


def dawn(data: Path) -> None:
    tests = {name: split(data, name, "test") for name in ("dawn", "bdd100k")}
    one_lesson(data, "dawn", bdd_bundle(data), split(data, "dawn", "train"), tests)


def wrong(data: Path) -> None:
    for name, corrupt in (("stuck sensor", stuck), ("shuffled classes", shuffled)):
        batch, tests = corrupt(bdd_train(data)[-BATCH:]), {"bdd100k": split(data, "bdd100k", "test")}
        for guard, model in (("retention set", bdd_bundle(data)), ("starter", "starter")):
            one_lesson(data, f"{name}, {guard}", model, batch, tests)


def new_camera(data: Path) -> None:
    test = split(data, "bdd100k", "test")
    tests = {"bdd100k": test, "new camera": other_camera(test[::2], "monochrome")}
    one_lesson(data, "new camera, starter", "starter", other_camera(bdd_train(data)[:300], "monochrome"), tests)


PARTS = {part.__name__: part for part in (dawn, twenty, wrong, new_camera)}

if __name__ == "__main__":
    args = rig.arguments(__doc__, PARTS)
    for part in args.only:
        PARTS[part](args.data)
