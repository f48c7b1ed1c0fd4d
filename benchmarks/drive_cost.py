"""The starter on real clips at 2 Hz and at the full rate: processor time, and how often the smoothed labels agree."""

import subprocess
import tempfile
from bisect import bisect_right
from pathlib import Path

import rig

from roadscene.export.on_demand import ready
from roadscene.models.manifest import ModelFolder
from roadscene.runtime.client import Subscriber
from roadscene.runtime.diagnostics.bench import processor_s_a_minute

RATE = 2
MEASURED_S = 20

Timeline = dict[str, tuple[list[float], list[str | None]]]  # by attribute: seconds into the clip, and the labels


def at_720p30(clip: Path) -> Path:
    """In H.264, as a camera would record it."""
    out = rig.WORK / f"{clip.stem}-720p30.mp4"
    if not out.exists():
        command = ["ffmpeg", "-v", "error", "-i", clip, "-an", "-vf", "scale=1280:720,fps=30", "-c:v", "libx264", out]
        subprocess.run(command, check=True)
    return out


def published(clip: Path, *options: object) -> tuple[Timeline, int]:
    """And how many frames were dropped."""
    timeline: Timeline = {}
    with tempfile.TemporaryDirectory(prefix="rs-") as folder, Subscriber(f"ipc://{folder}/labels") as subscriber:
        words = ["run", "--source", clip, "--state", f"{folder}/state", "--publish", f"ipc://{folder}/labels", *options]
        with subprocess.Popen([*rig.ROADSCENE, *map(str, words)], stderr=subprocess.DEVNULL) as daemon:
            scenes = []
            while (scene := subscriber.receive(0.5)) or daemon.poll() is None:
                scenes += [scene] if scene and scene.valid else []
    for scene in scenes:
        seconds, labels = timeline.setdefault(scene.attribute, ([], []))
        seconds.append((scene.captured_ns - scenes[0].captured_ns) / 1e9)
        labels.append(scene.label)
    return timeline, scenes[-1].seq - len({scene.seq for scene in scenes})


def agreement(full: Timeline, paced: Timeline) -> dict[str, float]:
    """By attribute: the share of the full rate's messages whose label a subscriber at the lower rate also held then."""
    shares = {}
    for attribute, (seconds, labels) in full.items():
        paced_seconds, paced_labels = paced[attribute]
        held = [paced_labels[bisect_right(paced_seconds, at) - 1] for at in seconds]
        shares[attribute] = sum(ours == theirs for ours, theirs in zip(held, labels)) / len(labels)
    return shares


if __name__ == "__main__":
    data, starter = rig.arguments(__doc__).data, ready(ModelFolder.named("starter"))
    for original in sorted((data / "videos").glob("*.mp4")):
        clip = at_720p30(original)
        (full, drops), (paced, _) = published(clip), published(clip, "--rate", RATE)
        figures = {
            "frames": len(next(iter(full.values()))[0]) + drops,
            "dropped at the full rate": drops,
            "agreement": agreement(full, paced),
            "processor_s, full rate": processor_s_a_minute(starter, "auto", 1, None, clip, MEASURED_S),
            f"processor_s, {RATE} Hz": processor_s_a_minute(starter, "auto", 1, RATE, clip, MEASURED_S),
        }
        rig.record("drive_cost", original.stem, figures)
