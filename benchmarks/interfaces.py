"""Everything else that users call, timed on small and large inputs."""

import shutil
import statistics
import subprocess
import time
from functools import partial
from pathlib import Path

import cv2
import msgspec
import numpy as np
import psutil
import rig
import zmq
from msgspec.structs import replace
from vehicle import bdd_train, running

from roadscene.data.videos import video_frames
from roadscene.engines.choice import open_backend
from roadscene.engines.timing import Latency, time_model, timed
from roadscene.export.on_demand import ready
from roadscene.models.familiarity import Recognition
from roadscene.models.manifest import ModelFolder
from roadscene.runtime.client import Control
from roadscene.runtime.client.connection import connect
from roadscene.runtime.diagnostics import bench
from roadscene.runtime.versions.live_model import Inference, LiveModel
from roadscene.train.inputs import ImageFiles

CLIP = "videos/highway_540p.mp4"
record = partial(rig.record, "interfaces")


def seconds(*words: object) -> float:
    return timed(lambda: rig.roadscene(*words), 1)[0] / 1000


def starter_daemon(data: Path) -> None:
    """First label, memory, and keeping up with a 25 fps clip."""
    bundle, starts = ready(ModelFolder.named("starter")).path, []
    for _ in range(5):  # each on a new state folder, so the copy of the bundle counts
        started = time.monotonic()
        with running(bundle, data / CLIP):
            starts.append(time.monotonic() - started)
    with running(bundle, data / CLIP) as (vehicle, daemon):
        time.sleep(20)
        camera = Control(vehicle.state).status().cameras["front"]
        figures = {
            "first_label_s": statistics.median(starts),
            "rss_mb": psutil.Process(daemon.pid).memory_info().rss / 1e6,
        }
        record("starter daemon", figures | {"frames": camera.frames, "drops": camera.drops} | camera.latency_ms)
        state = ["--state", vehicle.state]
        commands = {
            "--help": ["--help"],
            "status": ["status", *state],
            "label": ["label", "scene=highway", "--last", "5s", *state],
        }
        figures = {name: statistics.median(seconds(*words) for _ in range(9)) for name, words in commands.items()}
        record("command start", figures | {"watch": statistics.median(first_line(vehicle.endpoint) for _ in range(9))})


def first_line(endpoint: str) -> float:
    started = time.monotonic()
    with subprocess.Popen([*rig.ROADSCENE, "watch", "--json", "--connect", endpoint], stdout=subprocess.PIPE) as watch:
        watch.stdout.readline()
        watch.kill()
        return time.monotonic() - started


def camera_away(_: Path) -> None:
    with running("starter", "/dev/video63") as (_, daemon):
        time.sleep(5)
        record("camera away", {"percent_of_a_core": psutil.Process(daemon.pid).cpu_percent(20)})


def serve_without_model(subscribers: int, endpoint: str, images: bench.Images) -> None:
    bundle = ready(ModelFolder.named("starter"))
    features, classes = np.ones((1, *bundle.architecture.feature_shape), np.float32), sum(bundle.schema.sizes)
    LiveModel.__call__ = lambda *_: Inference(
        "none", np.full((1, classes), 0.5, np.float32), [Recognition(True, True)], lambda: features
    )
    others = [connect(zmq.SUB, endpoint) for _ in range(subscribers - 1)]
    for socket in others:
        socket.subscribe("frame/")
    bench.serve_daemon(str(bundle.path), "auto", 1, endpoint, images)


def own_cost(_: Path) -> None:
    """The real daemon, with the model's call taken out."""
    for subscribers in (1, 10, 50):
        with bench.stopwatch(partial(serve_without_model, subscribers)) as time_frame:
            times = [(time.sleep(0.005), time_frame())[1] for _ in range(800)]
        record(f"own cost, {subscribers} subscribers", msgspec.to_builtins(Latency.of(times)))


def offline(data: Path) -> None:
    bundle, video = ready(ModelFolder.named("starter")), rig.WORK / "long.mp4"
    if not video.exists():
        writer = cv2.VideoWriter(str(video), cv2.VideoWriter.fourcc(*"mp4v"), 25, (960, 540))
        for image in (frame.image() for _ in range(14) for frame in video_frames(data / CLIP, print)):
            writer.write(image)
        writer.release()
    images = [data / name for name in ("bdd100k", "dawn", "rtk", "kitti", "rtk")]
    table, one = (
        rig.table("to-score", [replace(e, split=None) for e in bdd_train(data)[:3000]]),
        bdd_train(data)[0].path,
    )
    _, tip = open_backend("auto", bundle)
    record("classify one image", {"seconds": seconds("classify", one)})
    for name, words in {
        "classify video": ["classify", video],
        "classify images": ["classify", *images],
        "eval": ["eval", "starter", table],
    }.items():
        before, started = time_model(bundle, tip, 100).median_ms, time.monotonic()
        lines = rig.roadscene(*words, "--json").splitlines()
        took, count = time.monotonic() - started, 3000 if name == "eval" else len(lines)
        model_ms = (before + time_model(bundle, tip, 100).median_ms) / 2
        record(name, {"frames": count, "ms_a_frame": 1000 * took / count, "model_ms": model_ms})


def importing(data: Path) -> None:
    """Images are made distinct by a mirror, since the same picture is stored only once."""
    examples, folder = bdd_train(data)[:5000], rig.WORK / "mirrored"
    folder.mkdir(exist_ok=True)
    for example in examples:
        cv2.imwrite(str(folder / example.path.name), cv2.imread(str(example.path))[:, ::-1])
    examples += [replace(example, path=folder / example.path.name) for example in examples]
    (config := rig.WORK / "large-quota.toml").write_text("buffer.quota_mb = 3000\n")
    for count in (1000, 10_000):
        with running("starter", "/dev/video63", "--config", config) as (vehicle, _):
            table = rig.table("to-import", examples[:count])
            record(f"import {count}", {"seconds": seconds("buffer", "import", table, "--state", vehicle.state)})
    shutil.rmtree(folder)


def input_pipeline(data: Path) -> None:
    """One loader core, with augmentation, on JPEGs of two sizes."""
    for name, size in (("720p", (1280, 720)), ("224 high", (398, 224))):
        cv2.imwrite(
            str(path := rig.WORK / "loaded.jpg"),
            cv2.resize(next(video_frames(data / "videos/highway_720p.mp4", print)).image(), size),
        )
        cv2.setNumThreads(1)
        frames = ImageFiles([path], 224, augment=True)
        record(f"loader, {name}", {"images_a_second": 1000 / statistics.median(timed(partial(frames.load, 0, 1), 200))})


PARTS = {f.__name__: f for f in (starter_daemon, camera_away, own_cost, offline, importing, input_pipeline)}

if __name__ == "__main__":
    args = rig.arguments(__doc__, PARTS)
    for part in args.only:
        PARTS[part](args.data)
