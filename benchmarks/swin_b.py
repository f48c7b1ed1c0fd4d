"""A Swin-B with random weights and the DSI schema, through train, refine, export, run, update and rollback."""

import time

import cv2
import numpy as np
import rig
from speed import DSI
from vehicle import running

from roadscene.core.settings import load_settings
from roadscene.data.examples import Example
from roadscene.runtime.client import Subscriber
from roadscene.runtime.state import State
from roadscene.train.settings import TrainSettings

SCHEMA = load_settings(TrainSettings, DSI).schema
COLOURS = {"blue": (200, 40, 40), "red": (40, 40, 200), "green": (40, 200, 40)}


def pictures(colour: str, index: int, count: int) -> list[Example]:
    """Blotches of one colour, which even a random trunk tells apart, with every attribute's class of that index."""
    (folder := rig.WORK / "blotches").mkdir(exist_ok=True)
    labels, random = {name: classes[index] for name, classes in SCHEMA.items()}, np.random.default_rng(0)
    paths = [folder / f"{colour}-{number}.png" for number in range(count)]
    for path in paths:
        cv2.imwrite(str(path), cv2.resize(random.normal(COLOURS[colour], 10, (7, 7, 3)), (224, 224)).astype(np.uint8))
    return [Example(path, labels, None, path.stem, "") for path in paths]


if __name__ == "__main__":
    rig.arguments(__doc__, data=False)
    started = time.monotonic()
    table = rig.table("blotches", pictures("blue", 0, 30) + pictures("red", 1, 30))
    options = ["--freeze-trunk", "--cycles", 2, "--random-weights", "--config", DSI]
    trained = rig.made("swin-b-trained", "train", table, *options)
    bundle = rig.made("swin-b-bundle", "export", rig.made("swin-b-refined", "refine", trained, table, "--epochs", 8))
    (config := rig.WORK / "swin-b.toml").write_text("camera.folder_fps = 0.3\nupdate.strengths = [0.1, 0.3]\n")
    green = pictures("green", 0, 1)[0].path
    with running(bundle, green, "--config", config) as (vehicle, _), Subscriber(vehicle.endpoint) as subscriber:

        def published() -> dict[str, str | None]:
            scenes = [subscriber.latest(name, 1, wait_s=60) for name in SCHEMA]
            return {scene.attribute: max(scene.probs, key=scene.probs.get) for scene in scenes} | {
                "model": scenes[0].model
            }

        first = published()
        lesson = pictures("green", 1 - SCHEMA["work_zone"].index(first["work_zone"]), 60)
        outcome = vehicle.learn(rig.table("green", lesson))
        print(outcome)
        time.sleep(1)
        updated, rollback = published(), vehicle.command("rollback")
        time.sleep(1)
        steps = {"first": first, "update": outcome["outcome"], "updated": updated, "rolled back": published()}
        architecture = State(vehicle.state).line().factory.architecture.name
    rig.record("swin_b", architecture, steps | {"seconds": time.monotonic() - started})
