"""`index` on an hour of 1080p30 H.264 beside ffmpeg and timm, its memory over ten hours, and `find` on 10,000 hours."""

import subprocess
import time
from pathlib import Path

import numpy as np
import peers
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import rig
import torch

from roadscene.core.storage import remove
from roadscene.drives.index.folder import TEXT, IndexFolder
from roadscene.drives.index.indexing import record_for
from roadscene.export.on_demand import ready
from roadscene.models.manifest import ModelFolder
from roadscene.models.prepare import PIXEL_MEAN, PIXEL_STD

LOOP_S, HOUR_S = 15, 3600
BATCH = 8
SYNTHETIC_HOURS, STRETCH_S, FILE_S = 10_000, 10, 180


def ffmpeg(*words: object) -> list[str]:
    return ["ffmpeg", "-v", "error", "-y", "-nostdin", *map(str, words)]


def drive(data: Path, name: str, seconds: int, size: str = "1920x1080") -> Path:
    """A real clip over and over, encoded as a dashcam does it: a key frame a second, and no B frames."""
    loop, out = rig.WORK / f"loop-{size}.mp4", rig.WORK / f"{name}.mp4"
    if not loop.exists():
        encoding = ["-s", size, "-r", 30, "-g", 30, "-bf", 0, "-sc_threshold", 0, "-preset", "veryfast", "-an"]
        subprocess.run(ffmpeg("-i", data / "videos/work_zone.mp4", "-t", LOOP_S, *encoding, loop), check=True)
    if not out.exists():
        subprocess.run(ffmpeg("-stream_loop", seconds // LOOP_S - 1, "-i", loop, "-c", "copy", out), check=True)
    return out


def indexed(video: Path) -> dict[str, float]:
    """The whole command's time, and the most memory that it took."""
    remove(out := rig.WORK / "index")
    started, most = time.monotonic(), 0
    child = psutil.Popen([*rig.ROADSCENE, "index", str(video), "--out", str(out)])
    while child.poll() is None:
        most = max(most, child.memory_info().rss)
        time.sleep(0.2)
    return {"seconds": time.monotonic() - started, "mb": most / 1e6}


def with_ffmpeg_and_timm(video: Path) -> float:
    """ffmpeg decodes only the key frames and scales them itself, while timm runs the same model, in batches.

    Its start and its compilation are not timed.
    """
    model = peers.in_torch(ready(ModelFolder.named("starter")).path, None, BATCH, "compiled")
    model(np.zeros((BATCH, 224, 224, 3), np.float32).transpose(0, 3, 1, 2))
    started = time.monotonic()
    frames = ffmpeg("-skip_frame", "nokey", "-i", video, "-fps_mode", "passthrough", "-s", "224x224")
    with subprocess.Popen([*frames, "-f", "rawvideo", "-pix_fmt", "rgb24", "-"], stdout=subprocess.PIPE) as decoder:
        while content := decoder.stdout.read(BATCH * 224 * 224 * 3):
            pixels = (np.frombuffer(content, np.uint8).reshape(-1, 224, 224, 3) - np.float32(PIXEL_MEAN)) / np.float32(
                PIXEL_STD
            )
            model(pixels.transpose(0, 3, 1, 2))
    return time.monotonic() - started


def hour(data: Path) -> None:
    video = drive(data, "hour", HOUR_S)
    ready(ModelFolder.named("starter"))
    rig.record("indexing", "roadscene", indexed(video) | {"megabits_a_second": video.stat().st_size * 8e-6 / HOUR_S})
    rig.record(
        "indexing", "ffmpeg and timm", {"seconds": with_ffmpeg_and_timm(video), "threads": torch.get_num_threads()}
    )


def memory(data: Path) -> None:
    """One small video of each length. A pass over 1080p would take the same memory, and far longer."""
    for hours in (1, 10):
        rig.record(
            "indexing", f"{hours} hours, small", indexed(drive(data, f"small-{hours}", hours * HOUR_S, "320x180"))
        )


def searching(_data: Path) -> None:
    """Only the table of stretches is made, since `find` reads nothing else. Some label changes every ten seconds."""
    remove(out := rig.WORK / "synthetic-index")
    folder, random = IndexFolder(out), np.random.default_rng(0)
    folder.begin(record := record_for(folder, "starter", None, None, teacher=False))
    count, a_file = SYNTHETIC_HOURS * HOUR_S // STRETCH_S, FILE_S // STRETCH_S
    with pq.ParquetWriter(folder.stretches_file, schema := folder.stretch_schema()) as writer:
        for first in range(0, count, 180_000):
            rows = np.arange(first, min(first + 180_000, count))
            names = pa.array([f"/drives/{file:07}.mp4" for file in range(rows[0] // a_file, rows[-1] // a_file + 1)])
            paths = pa.DictionaryArray.from_arrays(np.int32((rows - first) // a_file), names)
            starts = rows % a_file * float(STRETCH_S)
            columns = {"path": paths, "part": paths, "camera": pa.array(["front"] * len(rows), TEXT)}
            columns |= {
                "start_s": starts,
                "end_s": starts + STRETCH_S,
                "time": (1_700_000_000 + rows * STRETCH_S) * 1000,
            }
            columns |= dict.fromkeys(("latitude", "longitude"), random.uniform(10, 50, len(rows)))
            columns |= dict.fromkeys(("valid", "familiar"), np.ones(len(rows), bool))
            for name, classes in record.schema.attributes.items():
                codes = random.integers(len(classes), size=len(rows) // 6 + 1).repeat(6)[: len(rows)]
                codes = np.roll(codes, random.integers(6))
                columns[name] = pa.DictionaryArray.from_arrays(np.int32(codes), pa.array(classes))
            writer.write_table(pa.table({name: columns[name] for name in schema.names}, schema))
    terms, times, lines = ["weather=rainy", "time_of_day=night", "scene=tunnel"], [], ""
    for _ in range(5):
        started = time.monotonic()
        lines = rig.roadscene("find", out, *terms, "--json")
        times.append(time.monotonic() - started)
    rig.record("indexing", "find", {"seconds": float(np.median(times)), "stretches": lines.count("\n"), "rows": count})


PARTS = {part.__name__: part for part in (hour, memory, searching)}

if __name__ == "__main__":
    args = rig.arguments(__doc__, PARTS)
    for part in args.only:
        PARTS[part](args.data)
