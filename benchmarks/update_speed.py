"""How long an update takes, and what it costs the labels meanwhile."""

import os
import threading
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path

import msgspec
import rig
from updates import parked_camera
from vehicle import bdd_train, other_camera, running

from roadscene.engines.timing import Latency
from roadscene.runtime.client import Control, Scene, Subscriber

record = partial(rig.record, "update_speed")


def whole_update(data: Path, count: int) -> None:
    """Imported frames, so the time includes their trunk features."""
    with running("starter", *parked_camera(data)) as (vehicle, _):
        outcome = vehicle.learn(rig.table("timed", other_camera(bdd_train(data)[:count], "monochrome")))
    record(
        f"{count} frames, {len(os.sched_getaffinity(0))} cores",
        {"outcome": outcome["outcome"], "seconds": outcome["seconds"], "candidates": len(outcome["trials"])},
    )


def latency(data: Path) -> None:
    """The starter on the 25 fps clip: idle, through an update with its swap, then through more swaps."""
    with running("starter", data / "videos/highway_540p.mp4") as (vehicle, _):
        rig.roadscene(
            "buffer",
            "import",
            rig.table("timed", other_camera(bdd_train(data)[:300], "monochrome")),
            "--state",
            vehicle.state,
        )
        control, outcomes, swaps_ms = Control(vehicle.state), [], []

        def swaps() -> None:
            for version in ("factory", "v1") * 10:
                started = time.perf_counter()
                control.rollback(version)
                swaps_ms.append(1000 * (time.perf_counter() - started))
                time.sleep(0.5)

        phases = {
            "idle": lambda: time.sleep(20),
            "updating": lambda: outcomes.append(control.update()),
            "swapping": swaps,
        }
        for name, action in phases.items():
            with Subscriber(vehicle.endpoint, ["weather"], camera="front") as subscriber:
                (thread := threading.Thread(target=action)).start()
                scenes: list[Scene] = []
                while thread.is_alive():
                    scenes.append(subscriber.receive())
            figures = msgspec.to_builtins(Latency.of([scene.latency_ms for scene in scenes]))
            figures |= {"frames": len(scenes), "drops": sum(b.seq - a.seq - 1 for a, b in pairwise(scenes))}
            record(f"labels while {name}", figures | {"swaps": sum(a.model != b.model for a, b in pairwise(scenes))})
        record("update while driving", {"outcome": outcomes[0].outcome, "seconds": outcomes[0].seconds})
        record("swap", msgspec.to_builtins(Latency.of(swaps_ms)))


def crowded(data: Path) -> None:
    """One candidate on 200 imported frames: with no daemon, and then while four cameras fill the processor."""
    lesson = rig.table("timed", other_camera(bdd_train(data)[:200], "monochrome"))
    (config := rig.WORK / "one-candidate.toml").write_text("update.strengths = [0.1]\nupdate.align = false\n")
    clip = data / "videos/highway_540p.mp4"
    with running("starter", clip, "--config", config) as (vehicle, daemon):
        daemon.terminate()
        daemon.wait()
        alone = vehicle.learn(lesson)
    with running("starter", clip, "--config", config, *["--source", clip] * 3) as (vehicle, _):

        def rate_during(action: Callable[[], object]) -> float:
            with Subscriber(vehicle.endpoint, ["weather"]) as subscriber:
                (thread := threading.Thread(target=action)).start()
                started, frames = time.monotonic(), 0
                while thread.is_alive():
                    frames += bool(subscriber.receive(0.1))
                return frames / (time.monotonic() - started)

        rig.roadscene("buffer", "import", lesson, "--state", vehicle.state)
        outcomes, before = [], rate_during(lambda: time.sleep(8))
        during = rate_during(lambda: outcomes.append(Control(vehicle.state).update()))
    figures = {"alone_s": alone["seconds"], "crowded_s": outcomes[0].seconds, "rate": before, "rate meanwhile": during}
    record("four cameras", figures | {"candidates": [len(alone["trials"]), len(outcomes[0].trials)]})


PARTS = {"500": lambda data: whole_update(data, 500), "5000": lambda data: whole_update(data, 5000)}
PARTS |= {"latency": latency, "crowded": crowded}

if __name__ == "__main__":
    args = rig.arguments(__doc__, PARTS)
    for part in args.only:
        PARTS[part](args.data)
