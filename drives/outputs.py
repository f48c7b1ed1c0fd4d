"""What `classify` can write beside its lines: a table, a video with the labels drawn on, and a timeline."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import groupby
from pathlib import Path

import cv2
import numpy as np

from ..core.errors import RoadsceneError
from ..core.storage import atomic
from ..data.tables import write_table
from ..models.schema import Schema
from ..runtime.messages import Reading
from ..runtime.publish.smoothing import Smoother
from ..runtime.settings import SmoothingSettings
from .classify import Result

Output = Callable[[Result], None]

_CODECS = {".mp4": "mp4v", ".mkv": "mp4v", ".mov": "mp4v", ".avi": "MJPG"}
_PLOTS = (".png", ".svg", ".pdf")
_IMAGES_PER_S = 2


@contextmanager
def table_output(path: Path, schema: Schema) -> Iterator[Output]:
    """Unsmoothed, like the lines."""
    rows, folder = [], path.resolve().parent

    def add(result: Result) -> None:
        shown = os.path.relpath(result.path.resolve(), folder).encode(errors="replace").decode()
        row = [shown, str(result.frame), f"{result.seconds:.3f}"]
        for probs in result.probs.values():
            leader = max(probs, key=probs.__getitem__)
            row += [leader, str(probs[leader])]
        rows.append(row)

    yield add
    columns = [column for name in schema.attributes for column in (name, f"{name}_confidence")]
    write_table(path, ["path", "frame", "seconds", *columns], rows)


@contextmanager
def video_output(path: Path, _: Schema) -> Iterator[Output]:
    """At the size and rate of the first input, with the labels that the daemon would have published."""
    if path.suffix.lower() not in _CODECS:
        raise RoadsceneError(f"cannot write {path}; name the video with one of: {', '.join(_CODECS)}")
    smooth, opened = _Smoothing(), []
    with atomic(path) as partial, ExitStack() as stack:

        def add(result: Result) -> None:
            assert result.image is not None
            if not opened:
                size, codec = result.image.shape[1::-1], cv2.VideoWriter.fourcc(*_CODECS[path.suffix.lower()])
                writer = cv2.VideoWriter(str(partial), codec, _rate(result), size)
                stack.callback(writer.release)
                if not writer.isOpened():
                    raise RoadsceneError(f"OpenCV cannot write {path}; check its folder, or try .avi")
                opened.append((writer, size))
            writer, size = opened[0]
            writer.write(_captioned(cv2.resize(result.image, size), smooth(result)))

        yield add
        if not opened:
            raise RoadsceneError(f"no frame could be read, so {path} was not written")


@contextmanager
def timeline_output(path: Path, schema: Schema) -> Iterator[Output]:
    """The inputs one after another, smoothed."""
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    if path.suffix.lower() not in _PLOTS:
        raise RoadsceneError(f"cannot write {path}; name the plot with one of: {', '.join(_PLOTS)}")
    smooth = _Smoothing()
    steps: list[dict[str, tuple[str | None, float | None]]] = []  # each frame's label and confidence, by attribute
    times = [0.0]  # when each frame begins, and then when the last one ends

    def add(result: Result) -> None:
        steps.append({name: (reading.label, reading.confidence) for name, reading in smooth(result).items()})
        times.append(smooth.seconds)

    yield add
    figure = Figure(figsize=(11, 0.5 + 1.3 * len(schema.attributes)), layout="constrained")
    plots = figure.subplots(len(schema.attributes), sharex=True, squeeze=False)[:, 0]
    for plot, (name, classes) in zip(plots, schema.attributes.items()):
        stretches = _stretches([step[name][0] for step in steps], times)
        for index, label in enumerate(classes):
            if label in stretches:
                plot.broken_barh(stretches[label], (0, 1), color=colormaps["Set3"](index % 12), label=label)
        confidences = [step[name][1] for step in steps]
        plot.plot(times[1:], confidences, color="black", linewidth=0.8, label="confidence")
        plot.set(ylabel=name.replace("_", " "), ylim=(0, 1.02), xlim=(0, max(times[-1], 0.1)))
        plot.legend(loc="center left", bbox_to_anchor=(1, 0.5), fontsize="small", frameon=False)
    plots[-1].set_xlabel("seconds")
    with atomic(path) as partial:
        figure.savefig(partial, dpi=100)


def _stretches(labels: list[str | None], times: list[float]) -> dict[str | None, list[tuple[float, float]]]:
    """By label, the start and the length of each run of it."""
    stretches = defaultdict(list)
    first = 0
    for label, run in groupby(labels):
        after = first + len(list(run))
        stretches[label].append((times[first], times[after] - times[first]))
        first = after
    return stretches


class _Smoothing:
    """Each file starts afresh."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._smoothers: dict[str, Smoother] = defaultdict(lambda: Smoother(SmoothingSettings()))

    def __call__(self, result: Result) -> dict[str, Reading]:
        if result.frame == 0:
            self._smoothers.clear()
        self.seconds += 1 / _rate(result)
        return {name: self._smoothers[name].update(p, int(self.seconds * 1e9)) for name, p in result.probs.items()}


def _rate(result: Result) -> float:
    return 1 / result.interval_s if result.interval_s else _IMAGES_PER_S


def _captioned(image: np.ndarray, readings: dict[str, Reading]) -> np.ndarray:
    scale, font = max(image.shape[0] / 800, 0.4), cv2.FONT_HERSHEY_SIMPLEX
    lines = [f"{name}: {r.label or 'unsure'} {r.confidence:.0%}".replace("_", " ") for name, r in readings.items()]
    step, thickness = round(38 * scale), max(round(1.6 * scale), 1)
    width = max(cv2.getTextSize(line, font, scale, thickness)[0][0] for line in lines)
    image[: step * len(lines) + step // 2, : width + step] //= 3
    for row, line in enumerate(lines, 1):
        cv2.putText(image, line, (step // 2, row * step), font, scale, (255, 255, 255), thickness, cv2.LINE_AA)
    return image
