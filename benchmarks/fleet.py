"""Eight simulated vehicles, each in other conditions, through the real commands. Scored on test images."""

import hashlib
import json
import os
import random
import shutil
import subprocess
import time
from itertools import pairwise
from pathlib import Path
from statistics import mean

import cv2
import numpy as np
import rig
from msgspec.structs import replace
from updates import shuffled
from vehicle import FACTORY_IMAGES, Cached, bdd_bundle, bdd_model, bdd_train, other_camera, running, split

from roadscene.data.examples import Example
from roadscene.data.images import read_image
from roadscene.fleet.distilling import changed_by
from roadscene.fleet.learning import Learning, last_layers
from roadscene.fleet.report_file import LEARNED, read_member, read_report, write_report
from roadscene.models.checkpoint import load_network, load_tip
from roadscene.models.manifest import ModelFolder
from roadscene.models.network import Tip
from roadscene.runtime.client import Control, Subscriber

FLEET = rig.WORK / "fleet"
STORMS = {"fog": "foggy", "rain": "rainy", "snow": "snowy"}
CAMERAS = ("monochrome", "dim", "hazy", "warm")
EIGHT = [*STORMS, "night", *CAMERAS]
FRAMES, GOOD_FOG_FRAMES, DRIVEN_FRAMES, LOADS = 300, 120, 40, 20


def conditions(data: Path, name: str) -> dict[str, list[Example]]:
    """For training, each vehicle has images of its own. For the test, the cameras share BDD100K's."""
    streets = bdd_train(data)[FACTORY_IMAGES:] if name == "train" else split(data, "bdd100k", name)
    storms = random.Random(0).sample(storms := split(data, "dawn", name), len(storms))
    found = {vehicle: [e for e in storms if e.labels["weather"] == label] for vehicle, label in STORMS.items()}
    for number, camera in enumerate(CAMERAS):
        found[camera] = other_camera(streets[number::5][:FRAMES], camera)
    found["night"] = [e for e in streets[4::5] if e.labels.get("time_of_day") == "night"][:FRAMES]
    return found


def lessons(data: Path) -> dict[str, list[Example]]:
    found, streets = conditions(data, "train"), bdd_train(data)
    found["fog"], more_fog = found["fog"][:GOOD_FOG_FRAMES], found["fog"][GOOD_FOG_FRAMES:]
    found["calls fog snow"] = [replace(example, labels={"weather": "snowy"}) for example in more_fog]
    found["swaps day and night"] = shuffled(streets[-150:])
    found["all together"] = [example for name in EIGHT for example in found[name]]
    return found


def fouled(image: np.ndarray) -> np.ndarray:
    """Dried spray: a smeared film, and splashes of mud that stay in one place."""
    splashes = cv2.resize(np.random.default_rng(0).random((9, 16)), image.shape[1::-1], interpolation=cv2.INTER_CUBIC)
    cover = np.clip(6 * (splashes - 0.55), 0, 0.95)[..., None]
    return (cv2.GaussianBlur(image, (0, 0), image.shape[1] / 200) * (1 - cover) + cover * (45, 65, 85)).astype(np.uint8)


def drive_and_learn(data: Path, name: str, pictures: list[np.ndarray], lesson: list[Example]) -> None:
    if (FLEET / f"{name}.zip").exists():
        return
    (folder := FLEET / "drives" / name).mkdir(parents=True, exist_ok=True)
    for number, picture in enumerate(pictures):
        cv2.imwrite(str(folder / f"{number:03}.png"), picture)
    with running(bdd_bundle(data), folder) as (vehicle, daemon):
        time.sleep(DRIVEN_FRAMES / 10)
        daemon.terminate()
        daemon.wait()
        if lesson:
            outcome = vehicle.learn(rig.table(f"fleet-{name.replace(' ', '-')}", lesson))
            print(name, outcome["outcome"], outcome["reason"], flush=True)
        rig.roadscene("fleet", "report", "--state", vehicle.state, "--name", name, "--out", FLEET / f"{name}.zip")


def vehicles(data: Path) -> None:
    for name, lesson in lessons(data).items():
        drive_and_learn(data, name, [read_image(example.path) for example in lesson[:DRIVEN_FRAMES]], lesson)
    drive_and_learn(data, "fouled lens", [fouled(read_image(e.path)) for e in bdd_train(data)[-DRIVEN_FRAMES:]], [])
    for name, factor in (("huge weights", 1000.0), ("weights not finite", np.nan)):
        write_scaled(data, "rain", factor, FLEET / f"{name}.zip")


def write_scaled(data: Path, source: str, factor: float, out: Path) -> None:
    """As from another vehicle, whose change to the weights is so many times this one's."""
    learning = learning_of(data, source)
    change = {key: (value * factor).astype(np.float16) for key, value in learning.change.items()}
    content = learning._replace(change=change).as_file()
    sender = {"vehicle": out.stem, "name": out.stem, "learned": hashlib.sha256(content).hexdigest()}
    write_report(replace(read_report(FLEET / f"{source}.zip"), **sender), content, out)


def learning_of(data: Path, name: str) -> Learning | None:
    factory, file = ModelFolder(bdd_bundle(data)), FLEET / f"{name}.zip"
    if not read_report(file).learned:
        return None
    return Learning.from_file(read_member(file, LEARNED), factory, last_layers(factory))


def files_of(names: list[str]) -> list[Path]:
    return [FLEET / f"{name}.zip" for name in names]


def merge(data: Path) -> None:
    factory, cached = ModelFolder(bdd_bundle(data)), Cached(load_network(ModelFolder(bdd_model(data))))
    tests, old = conditions(data, "test"), split(data, "bdd100k", "test")

    def record(row: str, tip: Tip, **more: object) -> None:
        new = {name: mean(cached.accuracy(tip, tests[name]).values()) for name in EIGHT}
        rig.record("fleet", row, {"whole": mean(new.values()), "new": new, "old": cached.accuracy(tip, old), **more})

    def changed(changes: list[dict[str, np.ndarray]]) -> Tip:
        change = {key: np.mean([one[key] for one in changes], 0) for key in changes[0]}
        return changed_by(load_tip(factory), last_layers(factory), change)

    record("factory", load_tip(factory))
    learned = {name: one.change for name in (*EIGHT, "all together") if (one := learning_of(data, name))}
    for name, change in learned.items():
        record(name if name == "all together" else f"alone: {name}", changed([change]))
    record("plain averaging", changed([change for name, change in learned.items() if name in EIGHT]))
    for row, others in {
        "merged": [],
        "merged, with wrong labels": ["calls fog snow", "swaps day and night"],
        "merged, with bad weights": ["huge weights", "weights not finite"],
    }.items():
        shutil.rmtree(out := FLEET / row, ignore_errors=True)
        started = time.monotonic()
        words = [*files_of(EIGHT + others), "--model", factory.path, "--out", out, "--json"]
        result = json.loads(rig.roadscene("fleet", "merge", *words))
        left_out = {one["name"]: one["reason"].replace(f"{FLEET}/", "") for one in result["left_out"]}
        record(row, load_tip(ModelFolder(out)), left_out=left_out, seconds=round(time.monotonic() - started))


def memory(data: Path) -> None:
    sources = [name for name in EIGHT if learning_of(data, name)]
    for count in (8, 500):
        shutil.rmtree(folder := FLEET / f"{count} vehicles", ignore_errors=True)
        for number in range(count):
            write_scaled(data, sources[number % len(sources)], 1 + number / 5000, folder / f"reports/{number}.zip")
        words = ["fleet", "merge", folder / "reports", "--model", bdd_bundle(data), "--out", folder / "merged"]
        _, status, usage = os.wait4(subprocess.Popen([*rig.ROADSCENE, *map(str, words)]).pid, 0)
        assert status == 0
        rig.record("fleet", f"MB to merge {count}", round(usage.ru_maxrss / 1000))


def show(_: Path) -> None:
    ranked = json.loads(rig.roadscene("fleet", "show", *files_of([*EIGHT, "fouled lens"]), "--json"))["vehicles"]
    rig.record("fleet", "scores", {vehicle["name"]: vehicle["score"] for vehicle in ranked})

    (folder := FLEET / "thousand").mkdir(exist_ok=True)
    report = read_report(FLEET / "rain.zip")
    (day,) = list(report.days.values())[:1]
    day.cameras = dict.fromkeys(("front", "rear", "left", "right"), day.cameras["front"])
    report.days = {time.strftime("%Y-%m-%d", time.gmtime(86400 * number)): day for number in range(366)}
    for number in range(1000):
        write_report(replace(report, vehicle=str(number), learned=None), None, folder / f"{number}.zip")
    started = time.monotonic()
    rig.roadscene("fleet", "show", folder, "--html", FLEET / "thousand.html")
    rig.record("fleet", "seconds for 1,000 reports", time.monotonic() - started)


def loads(data: Path) -> None:
    """Between the factory's model and the merged one, under a clip that is labelled ten times a second."""
    models, seconds, scenes = [FLEET / "merged", bdd_bundle(data)], [], []
    with running(models[1], data / "videos" / "highway_720p.mp4", "--rate", 10) as (vehicle, _):
        with Subscriber(vehicle.endpoint, attributes=["weather"]) as subscriber:
            for number in range(LOADS):
                started = time.monotonic()
                command = [*rig.ROADSCENE, "load", str(models[number % 2]), "--state", str(vehicle.state)]
                with subprocess.Popen(command, stdout=subprocess.DEVNULL) as load:
                    while load.poll() is None:
                        scenes.append(subscriber.receive(1))
                assert load.returncode == 0
                seconds.append(time.monotonic() - started)
        drops = Control(vehicle.state).status().cameras["front"].drops
    figures = {
        "messages": len(scenes),
        "not valid": sum(not scene.valid for scene in scenes),
        "lost": sum(later.seq - scene.seq - 1 for scene, later in pairwise(scenes)),
        "dropped": drops,
        "longest latency, ms": max(scene.latency_ms for scene in scenes),
        "seconds a load": mean(seconds),
    }
    rig.record("fleet", "loads", figures)


PARTS = {part.__name__: part for part in (vehicles, merge, memory, show, loads)}

if __name__ == "__main__":
    args = rig.arguments(__doc__, PARTS)
    for part in args.only:
        PARTS[part](args.data)
