"""Commands and the console's requests on a vehicle's buffer, when that is nearly empty and when it is full."""

import json
import subprocess
import time
from functools import partial
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import rig
from interfaces import seconds
from vehicle import Vehicle, bdd_train, running

from roadscene.data.images import read_image, to_png
from roadscene.engines.timing import timed
from roadscene.models.prepare import prepare
from roadscene.runtime.buffer.frames import NewFrame
from roadscene.runtime.buffer.labels import Batch
from roadscene.runtime.state import State

DISTINCT = 100


def fill(state: State, data: Path, count: int) -> None:
    """As a camera would, with a sensor's label on every other frame. The pictures repeat, but not their features."""
    buffer, (backend, _) = state.buffer(), state.open_model()
    pictures = [prepare(read_image(example.path), 224) for example in bdd_train(data)[:DISTINCT]]
    noise = np.random.default_rng(0)
    stored = [(to_png(one), backend.trunk(one[None])) for one in pictures]

    def add(first: int) -> None:
        frames = []
        for number, (png, features) in enumerate(stored, first):
            features = (features + noise.normal(0, 0.05, features.shape[-1])).astype(np.float16).tobytes()
            captured = time.time() - count + number
            frames.append(buffer.frames.add(NewFrame(f"g{number // 20}", png, len(features), 0, "front", captured)))
            buffer.frames.set_features(frames[-1], backend.features_key, features)
        buffer.labels.add(frames[::2], {"weather": "rainy"}, "rain sensor", Batch("rain sensor"))

    for first in range(0, count, DISTINCT):
        buffer.db.write(partial(add, first))


def console_seconds(vehicle: Vehicle) -> dict[str, float]:
    command = [*rig.ROADSCENE, "console", "--state", str(vehicle.state), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as console:
        address = console.stdout.readline().split()[-1].partition("?")[0]
        store = json.load(urlopen(f"{address}api/about"))["store"]

        def took(name: str, body: object = None) -> float:
            request = partial(urlopen, f"{address}api/{name}?store={store}", body and json.dumps(body).encode())
            return timed(lambda: request().read(), 1)[0] / 1000

        try:
            found = {"console: choosing pictures": took("questions"), "console: choosing again": took("questions")}
            page = json.load(urlopen(f"{address}api/questions?store={store}"))[:30]
            answers = [{"key": picture["key"], "classes": {"scene": "highway"}} for picture in page]
            found["console: accepting a page"] = took("answer", {"given_at": 1, "pictures": answers})
            return found | {"console: browsing": took("browse")}
        finally:
            console.kill()


def main(data: Path) -> None:
    for count in (100, 10_000):
        with running("starter", "/dev/video63") as (vehicle, _):
            fill(State(vehicle.state), data, count)
            last_minute = ["--from", time.time() - 60, "--to", time.time()]
            state, folder = ["--state", vehicle.state], vehicle.state.parent
            found = console_seconds(vehicle)
            for name, words in {
                "status": ["status"],
                "label": ["label", "scene=highway", *last_minute],
                "buffer labels": ["buffer", "labels"],
                "buffer pause": ["buffer", "pause"],
                "fleet report": ["fleet", "report", "--out", folder / "report.zip"],
                "export --state": ["export", "--out", folder / "exported"],
                "load": ["load", folder / "exported"],
                "buffer delete": ["buffer", "delete", *last_minute],
                "buffer strip": ["buffer", "strip"],
                "buffer purge": ["buffer", "purge"],
            }.items():
                found[f"`{name}`"] = seconds(*words, *state)
        rig.record("full_buffer", str(count), found)


if __name__ == "__main__":
    main(rig.arguments(__doc__).data)
