"""What alignment wins back on simulated cameras, and what it costs on drives that show one thing only.

Each case goes through an update's own alignment step, on a state folder whose buffer holds the drive.
"""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import rig
from kaa import ATTRIBUTES
from other_cameras import SCORED_ON, TUNED_ON, Camera
from starter import looked_at
from vehicle import bdd_bundle, split

from roadscene.data.examples import Example, label_matrix, merged
from roadscene.data.images import read_image, to_png
from roadscene.data.metrics import accuracies
from roadscene.models.prepare import prepare
from roadscene.runtime.buffer.frames import NewFrame
from roadscene.runtime.settings import DaemonSettings
from roadscene.runtime.state import State
from roadscene.runtime.updates.aligning import align_cameras
from roadscene.runtime.updates.view import ModelsView
from roadscene.runtime.updates.workbench import Assignment
from roadscene.runtime.versions.install import install

FRAMES, SCORED = 300, 500


class Vehicle:
    def __init__(self, folder: Path, model: str) -> None:
        self.state = State(folder)
        self.state.lines.mkdir(parents=True)
        self.state.remember(install(self.state.lines, model, print), DaemonSettings(model=model))
        self.task = Assignment(state=str(folder), backend="auto", parent=0, newest_label=0, set_aside=[])

    def try_drive(self, drive: Sequence[Example], scored: Sequence[Example], camera: Camera) -> dict[str, object]:
        buffer = self.state.buffer()
        buffer.purge()
        frames = [NewFrame("drive", to_png(frame), 0, camera="front") for frame in filmed(drive, camera)]
        buffer.db.write(lambda: [buffer.frames.add(frame) for frame in frames])
        view = ModelsView(self.state, self.task)
        aligned = align_cameras(view, left_alone=())
        features, schema = view.backend.trunk(filmed(scored, camera)), view.factory.schema

        def accuracy(shift: np.ndarray | float) -> float:
            found = accuracies(schema, view.probabilities(features - shift), label_matrix(scored, schema))
            return float(np.mean([found[name] for name in ATTRIBUTES if name in found]))

        before = accuracy(0.0)
        after = accuracy(view.tip.shift_of("front")) if aligned.cameras else before
        return {"frames": len(drive), "aligned": bool(aligned.cameras), "before": before, "after": after}


def filmed(examples: Sequence[Example], camera: Camera) -> np.ndarray:
    return np.stack([prepare(camera(read_image(example.path)), 224) for example in examples])


def unchanged(image: np.ndarray) -> np.ndarray:
    return image


def cameras(data: Path, folder: Path, kinds: dict[str, Camera], scored: list[Example], results: str) -> None:
    vehicle, drive = Vehicle(folder, "starter"), split(data, "bdd100k", "val")[-FRAMES:]
    for name, camera in ({"usual": unchanged} | kinds).items():
        rig.record(results, f"camera: {name}", vehicle.try_drive(drive, scored[:SCORED], camera))


def one_thing_only(data: Path, folder: Path) -> None:
    """A drive is scored on its own frames and on ordinary ones, since the vehicle will meet both afterwards.

    Its frames are unseen ones, repeated where there are too few, as a drive's frames repeat too.
    """
    unseen = merged([*split(data, "bdd100k", "val"), *split(data, "bdd100k", "test"), *looked_at(data, "held_out")])
    kinds = ["time_of_day=night", "time_of_day=dawn_dusk", "scene=highway", "scene=residential", "scene=tunnel"]
    kinds += ["weather=rainy", "weather=snowy", "grade_separation=overhead_bridge"]
    drives = {kind: [e for e in unseen if tuple(kind.split("=")) in e.labels.items()] for kind in kinds}
    storms = split(data, "dawn", "train") + split(data, "dawn", "test")
    new_to_it = {f"DAWN's {name}": [e for e in storms if e.labels["weather"] == name] for name in ("snowy", "foggy")}
    ordinary = split(data, "bdd100k", "test")[: SCORED // 3]
    for name, model, own in (("starter", "starter", drives), ("bdd", str(bdd_bundle(data)), new_to_it)):
        vehicle = Vehicle(folder / name, model)
        for kind, examples in own.items():
            drive = (examples * FRAMES)[: max(min(len(examples), FRAMES), 120)]
            rig.record("alignment", f"drive: {kind}", vehicle.try_drive(drive, drive[:120] + ordinary, unchanged))


PARTS = {
    "tuning": lambda data, folder: cameras(data, folder, TUNED_ON, split(data, "bdd100k", "val"), "alignment-tuning"),
    "cameras": lambda data, folder: cameras(data, folder, SCORED_ON, split(data, "bdd100k", "test"), "alignment"),
    "drives": one_thing_only,
}

if __name__ == "__main__":
    args = rig.arguments(__doc__, PARTS)
    for part in args.only:
        with tempfile.TemporaryDirectory(prefix="rs-") as scratch:
            PARTS[part](args.data, Path(scratch) / "state")
