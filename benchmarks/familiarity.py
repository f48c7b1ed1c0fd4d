"""Which pictures a starter takes for a road scene, as `classify` says, and what that check costs.

PHOTOS is a folder of photographs of other things.
"""

import argparse
import json
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path

import cv2
import numpy as np
import rig
from vehicle import split

from roadscene.data.images import read_image
from roadscene.engines.choice import open_backend
from roadscene.engines.timing import timed
from roadscene.export.on_demand import ready
from roadscene.models.familiarity import pooled
from roadscene.models.manifest import ModelFolder
from roadscene.models.prepare import prepare
from roadscene.runtime.publish.smoothing import Smoother
from roadscene.runtime.settings import SmoothingSettings

BLURS = (5, 7, 10)  # pixels, in a picture 224 high


def classified(*paths: Path) -> list[dict]:
    return [json.loads(line) for line in rig.roadscene("classify", *paths, "--json").splitlines()]


def record(name: str, lines: list[dict]) -> None:
    shares = {key: float(np.mean([bool(line[key]) for line in lines])) for key in ("valid", "familiar")}
    rig.record("familiarity", name, {"frames": len(lines)} | shares)


def saved(name: str, images: Iterable[np.ndarray]) -> Path:
    (folder := rig.WORK / name).mkdir(exist_ok=True)
    for number, image in enumerate(images):
        cv2.imwrite(str(folder / f"{number}.png"), image)
    return folder


def roads(data: Path) -> None:
    bdd, dawn = split(data, "bdd100k", "test"), split(data, "dawn", "test")
    sets = {"BDD100K by day": [e for e in bdd if e.labels.get("time_of_day") != "night"]}
    sets["BDD100K at night"] = [e for e in bdd if e.labels.get("time_of_day") == "night"]
    sets |= {f"DAWN, {name}": [e for e in dawn if e.labels["weather"] == name] for name in ("foggy", "rainy", "snowy")}
    sets["RTK, KITTI and ROADWork"] = [e for name in ("rtk", "kitti", "roadwork") for e in split(data, name, "test")]
    lines = {line["path"]: line for line in classified(*(e.path for examples in sets.values() for e in examples))}
    for name, examples in sets.items():
        record(f"road: {name}", [lines[str(example.path)] for example in examples])


def clips(data: Path) -> None:
    smoothing = SmoothingSettings().by_attribute(ModelFolder.named("starter").manifest)["time_of_day"]
    for clip in sorted((data / "videos").glob("*.mp4")):
        lines, smoother = classified(clip), Smoother(smoothing)
        record(f"road: {clip.name}", lines)
        step_ns = 1e9 / cv2.VideoCapture(str(clip)).get(cv2.CAP_PROP_FPS)
        valid = [line for line in lines if line["valid"]]
        labels = [smoother.update(line["probs"]["time_of_day"], int(line["frame"] * step_ns)).label for line in valid]
        rig.record("familiarity", f"changes of time_of_day: {clip.name}", sum(a != b for a, b in pairwise(labels)))


def others(data: Path, photos: Path) -> None:
    random, sharp = np.random.default_rng(7), [read_image(e.path) for e in split(data, "bdd100k", "test")[:60]]
    noise = [random.integers(0, 256, (224, 398, 3), np.uint8) for _ in range(20)]
    for mean, spread in random.uniform((20, 15), (200, 60), (20, 2)):
        noise.append(np.clip(random.normal(mean, spread, (480, 640, 3)), 0, 255).astype(np.uint8))
    blurred = [cv2.GaussianBlur(image, (0, 0), BLURS[number % len(BLURS)]) for number, image in enumerate(sharp)]
    record("other: photos of other things", classified(photos))
    record("other: noise", classified(saved("noise", noise)))
    record("other: out of focus", classified(saved("out-of-focus", blurred)))


def cost(data: Path) -> None:
    """Each check follows a pass of the model, so its matrix is out of the processor's cache, as in the daemon."""
    backend, tip = open_backend("auto", ready(ModelFolder.named("starter")))
    frame = prepare(read_image(split(data, "bdd100k", "test")[0].path), 224)[None]
    features, model_ms, check_ms = backend.trunk(frame), [], []
    for _ in range(200):
        model_ms += timed(lambda: tip(backend.trunk(frame)), 1)
        check_ms += timed(lambda: tip.familiarity.distances(pooled(features)), 1)
    rig.record("familiarity", "cost", {"model_ms": float(np.median(model_ms)), "check_ms": float(np.median(check_ms))})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "photos"):
        parser.add_argument(name, type=lambda text: Path(text).resolve())
    args = parser.parse_args()
    roads(args.data)
    clips(args.data)
    others(args.data, args.photos)
    cost(args.data)
