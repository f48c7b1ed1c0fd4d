"""Updates through the real daemon, with default settings, scored on test images that the gate never saw."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import mean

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
    retention_table,
    running,
    split,
)

from roadscene.data.examples import Example
from roadscene.data.images import read_image, to_png
from roadscene.models.checkpoint import load_network
from roadscene.models.manifest import ModelFolder
from roadscene.models.network import Tip
from roadscene.models.prepare import prepare
from roadscene.runtime.buffer.frames import NewFrame
from roadscene.runtime.state import State

BATCH = 100
WRONG = ("stuck sensor", "shuffled")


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


def twenty(data: Path, at_once: bool = False) -> None:
    """Nobody withdraws anything. `at_once` gives all the good labels in one update, for comparison."""
    cached, batches = Cached(load_network(ModelFolder(bdd_model(data)))), list(changing_data(data))
    old = split(data, "bdd100k", "test")
    new = {name: other_camera(old[index :: len(CAMERAS)], name) for index, name in enumerate(CAMERAS)}
    new["dawn"] = split(data, "dawn", "test")

    def scores(vehicle: Vehicle) -> dict[str, object]:
        tip = vehicle.tip()
        gains = [mean(cached.accuracy(tip, examples).values()) for examples in new.values()]
        return {"new": mean(gains), "old": accuracy_and_f1(cached, tip, old)}

    with stopped(bdd_bundle(data), data) as vehicle:
        if at_once:
            good = [example for kind, batch in batches if kind not in WRONG for example in batch]
            outcome = vehicle.learn(rig.table("all-good", good))
            rig.record("twenty_updates", "at once", scores(vehicle) | summary(outcome))
            return
        rig.record("twenty_updates", "00", latest := scores(vehicle))
        for number, (kind, batch) in enumerate(batches, 1):
            outcome = vehicle.learn(rig.table(f"{number}-{kind.replace(' ', '-')}", batch))
            latest = scores(vehicle) if outcome["outcome"] == "promoted" else latest
            rig.record("twenty_updates", f"{number:02}", {"data": kind} | latest | summary(outcome))


def at_once(data: Path) -> None:
    twenty(data, at_once=True)


def summary(outcome: dict) -> dict[str, object]:
    set_aside = [entry["source"] for entry in outcome["set_aside"]]
    return {key: outcome[key] for key in ("outcome", "reason", "strength", "seconds")} | {"set_aside": set_aside}


def accuracy_and_f1(cached: Cached, tip: Tip, examples: list[Example]) -> dict[str, list[float]]:
    return {name: [found.accuracy, found.macro_f1] for name, found in cached.scores(tip, examples).items()}


@contextmanager
def stopped(model: object, data: Path) -> Iterator[Vehicle]:
    """A state folder that a daemon has made and left."""
    with running(model, *parked_camera(data)) as (vehicle, daemon):
        daemon.terminate()
        daemon.wait()
        yield vehicle


def one_lesson(data: Path, name: str, model: object, examples: list[Example], tests: dict[str, list[Example]]) -> None:
    with stopped(model, data) as vehicle:
        record_lesson(name, model, vehicle, vehicle.learn(rig.table(name, examples)), tests)


def record_lesson(name: str, model: object, vehicle: Vehicle, outcome: dict, tests: dict[str, list[Example]]) -> None:
    network = load_network(ModelFolder.named(str(model)))
    tips = {"before": network.tip} | ({"after": vehicle.tip()} if outcome["outcome"] == "promoted" else {})
    cached = Cached(network)
    scores = {when: {t: accuracy_and_f1(cached, tip, test) for t, test in tests.items()} for when, tip in tips.items()}
    rig.record("updates", name, scores | summary(outcome))


def teacher(data: Path) -> None:
    """DAWN's training split is put in the buffer as a camera's frames, each a stretch, and nobody labels anything."""
    bundle = rig.made("factory-teacher", "export", bdd_bundle(data), "--retention", retention_table(data), "--teacher")
    with stopped(bundle, data) as vehicle:
        buffer, storms = State(vehicle.state).buffer(), split(data, "dawn", "train")
        frames = [NewFrame(e.group, to_png(prepare(read_image(e.path), 224)), 0, camera="front") for e in storms]
        buffer.db.write(lambda: [buffer.frames.add(frame) for frame in frames])
        outcome = vehicle.command("update")
        tests = {name: split(data, name, "test") for name in ("dawn", "bdd100k")}
        record_lesson("dawn, from the teacher", bundle, vehicle, outcome, tests)


def dawn(data: Path) -> None:
    tests = {name: split(data, name, "test") for name in ("dawn", "bdd100k")}
    one_lesson(data, "dawn", bdd_bundle(data), split(data, "dawn", "train"), tests)
    one_lesson(data, "dawn, only probes", bdd_model(data), split(data, "dawn", "train"), tests)


def wrong(data: Path) -> None:
    for name, corrupt in (("stuck sensor", stuck), ("shuffled classes", shuffled)):
        batch, tests = corrupt(bdd_train(data)[-BATCH:]), {"bdd100k": split(data, "bdd100k", "test")}
        for guard, model in (("retention set", bdd_bundle(data)), ("starter", "starter")):
            one_lesson(data, f"{name}, {guard}", model, batch, tests)


def new_camera(data: Path) -> None:
    test = split(data, "bdd100k", "test")
    tests = {"bdd100k": test, "new camera": other_camera(test[::2], "monochrome")}
    one_lesson(data, "new camera, starter", "starter", other_camera(bdd_train(data)[:300], "monochrome"), tests)


PARTS = {part.__name__: part for part in (dawn, teacher, twenty, at_once, wrong, new_camera)}

if __name__ == "__main__":
    args = rig.arguments(__doc__, PARTS)
    for part in args.only:
        PARTS[part](args.data)
