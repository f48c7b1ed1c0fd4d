"""What `classify` can write beside its lines: a table, a video with the labels drawn on, a timeline, and an MCAP."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import groupby
from pathlib import Path

import cv2
import msgspec
import numpy as np

from ..core.errors import RoadsceneError
from ..core.progress import warn_once
from ..core.storage import atomic
from ..data.tables import write_table
from ..models.manifest import Manifest
from ..runtime.messages import Reading
from ..runtime.publish.smoothing import Smoother
from ..runtime.settings import SmoothingSettings
from .classify import Result

Output = Callable[[Result], None]

_CODECS = {".mp4": "mp4v", ".mkv": "mp4v", ".mov": "mp4v", ".avi": "MJPG"}
_PLOTS = (".png", ".svg", ".pdf")
_IMAGES_PER_S = 2


@contextmanager
def table_output(path: Path, model: Manifest) -> Iterator[Output]:
    """Unsmoothed, like the lines."""
    rows, folder = [], path.resolve().parent

    def add(result: Result) -> None:
        shown = os.path.relpath(result.path.resolve(), folder).encode(errors="replace").decode()
        row = [shown, str(result.frame), f"{result.seconds:.3f}"]
        for name, leader in result.labels(model.schema).items():
            row += [leader, str(result.probs[name][leader])] if leader and result.probs else ["", ""]
        familiar = "" if result.familiar is None else str(result.familiar).lower()
        rows.append([*row, result.camera, result.reason or "", familiar])

    yield add
    columns = [column for name in model.schema.attributes for column in (name, f"{name}_confidence")]
    write_table(path, ["path", "frame", "seconds", *columns, "camera", "reason", "familiar"], rows)


@contextmanager
def video_output(path: Path, model: Manifest) -> Iterator[Output]:
    """At the size and rate of the first input, with the labels that the daemon would have published."""
    if path.suffix.lower() not in _CODECS:
        raise RoadsceneError(f"cannot write {path}; name the video with one of: {', '.join(_CODECS)}")
    smooth, opened = _Smoothing(model), []
    with atomic(path) as partial, ExitStack() as stack:

        def add(result: Result) -> None:
            assert result.image is not None
            if not smooth.follows(result):
                return
            if not opened:
                size, codec = result.image.shape[1::-1], cv2.VideoWriter.fourcc(*_CODECS[path.suffix.lower()])
                writer = cv2.VideoWriter(str(partial), codec, _rate(result), size)
                stack.callback(writer.release)
                if not writer.isOpened():
                    raise RoadsceneError(f"OpenCV cannot write {path}; check its folder, or try .avi")
                opened.append((writer, size))
            writer, size = opened[0]
            writer.write(_captioned(cv2.resize(result.image, size), smooth(result), result.reason))

        yield add
        if not opened:
            raise RoadsceneError(f"no frame could be read, so {path} was not written")


@contextmanager
def timeline_output(path: Path, model: Manifest) -> Iterator[Output]:
    """The inputs one after another, smoothed."""
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    if path.suffix.lower() not in _PLOTS:
        raise RoadsceneError(f"cannot write {path}; name the plot with one of: {', '.join(_PLOTS)}")
    smooth = _Smoothing(model)
    steps: list[dict[str, tuple[str | None, float | None]]] = []  # each frame's label and confidence, by attribute
    times = [0.0]  # when each frame begins, and then when the last one ends

    def add(result: Result) -> None:
        if smooth.follows(result):
            steps.append({name: (reading.label, reading.confidence) for name, reading in smooth(result).items()})
            times.append(smooth.seconds)

    yield add
    figure = Figure(figsize=(11, 0.5 + 1.3 * len(model.schema.attributes)), layout="constrained")
    plots = figure.subplots(len(model.schema.attributes), sharex=True, squeeze=False)[:, 0]
    for plot, (name, classes) in zip(plots, model.schema.attributes.items()):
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


@contextmanager
def mcap_output(path: Path, model: Manifest) -> Iterator[Output]:
    """Each line as JSON on `/roadscene/CAMERA`, logged at the same time as its picture was."""
    from mcap.writer import Writer

    def of_attributes(describe: Callable[[list[str]], dict]) -> dict:
        return {"type": "object", "properties": {name: describe(own) for name, own in model.schema.attributes.items()}}

    fields = {"frame": {"type": "integer"}, "valid": {"type": "boolean"}, "familiar": {"type": "boolean"}}
    fields |= {name: {"type": "string"} for name in ("path", "camera", "reason")}
    fields["labels"] = of_attributes(lambda _: {"type": "string"})
    fields["probs"] = of_attributes(lambda own: {"type": "object", "properties": {c: {"type": "number"} for c in own}})
    channels: dict[str, int] = {}
    with atomic(path) as partial, partial.open("wb") as file:
        writer = Writer(file)
        writer.start()
        described = msgspec.json.encode({"type": "object", "properties": fields})
        schema = writer.register_schema("roadscene.Labels", "jsonschema", described)

        def add(result: Result) -> None:
            if result.camera not in channels:
                channels[result.camera] = writer.register_channel(f"/roadscene/{result.camera}", "json", schema)
            logged_ns = result.logged_ns or result.stamp_ns or round(result.seconds * 1e9)
            line = msgspec.json.encode(result.as_line(model.schema))
            writer.add_message(channels[result.camera], logged_ns, line, result.stamp_ns or logged_ns, result.frame)

        yield add
        writer.finish()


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
    """Each file starts afresh. Of a recording's cameras, it follows the first."""

    def __init__(self, model: Manifest) -> None:
        self.seconds = 0.0
        self._smoothers = {name: Smoother(own) for name, own in SmoothingSettings().by_attribute(model).items()}
        self._following: tuple[Path, str] | None = None

    def follows(self, result: Result) -> bool:
        if self._following is None or self._following[0] != result.path:
            self._following = result.path, result.camera
            for smoother in self._smoothers.values():
                smoother.reset()
        if result.camera != self._following[1]:
            warn_once(f"{result.path}: only the camera {self._following[1]} is drawn; --topic picks another")
        return result.camera == self._following[1]

    def __call__(self, result: Result) -> dict[str, Reading]:
        self.seconds += 1 / _rate(result)
        if result.probs is None:
            return dict.fromkeys(self._smoothers, Reading())
        return {name: self._smoothers[name].update(p, int(self.seconds * 1e9)) for name, p in result.probs.items()}


def _rate(result: Result) -> float:
    return 1 / result.interval_s if result.interval_s else _IMAGES_PER_S


def _captioned(image: np.ndarray, readings: dict[str, Reading], reason: str | None) -> np.ndarray:
    scale, font = max(image.shape[0] / 800, 0.4), cv2.FONT_HERSHEY_SIMPLEX
    lines = [f"{name}: {r.label or 'unsure'} {r.confidence or 0:.0%}".replace("_", " ") for name, r in readings.items()]
    lines = [f"not valid: {reason}"] if reason else lines
    step, thickness = round(38 * scale), max(round(1.6 * scale), 1)
    width = max(cv2.getTextSize(line, font, scale, thickness)[0][0] for line in lines)
    image[: step * len(lines) + step // 2, : width + step] //= 3
    for row, line in enumerate(lines, 1):
        cv2.putText(image, line, (step // 2, row * step), font, scale, (255, 255, 255), thickness, cv2.LINE_AA)
    return image
