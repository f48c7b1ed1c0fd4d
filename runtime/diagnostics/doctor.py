"""`roadscene doctor`: what this machine lacks, and the mend for each lack."""

import importlib.util
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import msgspec

from ...core.errors import RoadsceneError, how_to_install
from ...engines import gpu
from ...models.manifest import ModelFolder
from ..settings import DaemonSettings
from ..state import State

if TYPE_CHECKING:
    from ..capture.sources import Opened

_LIBRARIES = ("cv2", "numpy", "onnx", "safetensors", "zmq", "timm", "torch", "torchvision")
_DISTRIBUTIONS = ("numpy", "onnx", "onnxruntime", "onnxruntime-gpu", "openvino", "pyzmq", "tensorrt", "timm", "torch")
_DISTRIBUTIONS += ("llvmlite",)


class Finding(msgspec.Struct):
    check: str
    result: Literal["ok", "note", "failed"]
    detail: str  # ends with the mend, unless all is well


def examine(settings: DaemonSettings) -> Iterator[Finding]:
    yield (libraries := _finding("libraries", _libraries))
    yield _finding("disk", lambda: _disk(settings))
    if libraries.result == "ok":
        yield _finding("gstreamer", _gstreamer, "failed" if gpu.JETSON_RELEASE.exists() else "note")
        yield _finding("gpu", _gpu, "failed" if gpu.has_gpu() else "note")
        yield from _cameras(settings)
        yield _finding("model", lambda: _model(settings))


def _finding(check: str, look: Callable[[], str], otherwise: Literal["note", "failed"] = "failed") -> Finding:
    try:
        return Finding(check, "ok", look())
    except (RoadsceneError, OSError, ImportError) as error:
        return Finding(check, otherwise, str(error))


def _libraries() -> str:
    if missing := [name for name in _LIBRARIES if not importlib.util.find_spec(name)]:
        raise RoadsceneError(f"{', '.join(missing)} missing; {how_to_install(missing[-1])}")
    installed = {found.name.lower().replace("_", "-"): found.version for found in metadata.distributions()}
    if {"onnxruntime", "onnxruntime-gpu"} <= installed.keys():
        raise RoadsceneError("onnxruntime and onnxruntime-gpu share a folder; uninstall both, then install one")
    if int(installed.get("tensorrt", "10").partition(".")[0]) < 10:
        raise RoadsceneError(f"TensorRT {installed['tensorrt']} is too old; install 10.3 or later (JetPack 6.1)")

    import cv2

    return ", ".join([f"opencv {cv2.__version__}", *(f"{n} {installed[n]}" for n in _DISTRIBUTIONS if n in installed)])


def _disk(settings: DaemonSettings) -> str:
    state = State(settings.state).path
    nearest = next(path for path in (state, *state.parents) if path.exists())
    if not os.access(nearest, os.W_OK):
        raise RoadsceneError(f"{nearest} cannot be written; give --state a folder that this user owns")
    free_mb, floor_mb = shutil.disk_usage(nearest).free // 10**6, settings.buffer.free_floor_mb
    if free_mb <= floor_mb:
        raise RoadsceneError(f"{free_mb} MB is free at {state}; free more than buffer.free_floor_mb ({floor_mb})")
    return f"{free_mb} MB is free at {state}"


def _gstreamer() -> str:
    import cv2

    if not cv2.videoio_registry.hasBackend(cv2.CAP_GSTREAMER):
        raise RoadsceneError("this OpenCV lacks it; for CSI cameras, uninstall PyPI's OpenCV and use the system's")
    return "OpenCV has it"


def _gpu() -> str:
    import torch

    if not torch.cuda.is_available():
        raise RoadsceneError("torch sees none, so the CPU is used; check `nvidia-smi`, and that torch is a CUDA build")
    return torch.cuda.get_device_name()


def _cameras(settings: DaemonSettings) -> Iterator[Finding]:
    if not settings.sources:
        devices = ", ".join(map(str, sorted(Path("/dev").glob("video*")))) or "none"
        yield Finding("camera", "note", f"not checked; give --source (video devices here: {devices})")
    for number, text in enumerate(settings.sources, 1):
        yield _finding(f"camera {number}", lambda text=text: _camera(text, settings))


def _camera(text: str, settings: DaemonSettings) -> str:
    """Reads it as the daemon would, until its first frame or its first failure."""
    from ..capture.sources import parse_sources

    return ", ".join(_first_frame(opened, settings) for opened in parse_sources([text]))


def _first_frame(opened: "Opened", settings: DaemonSettings) -> str:
    from ...core.threads import background
    from ..capture.camera import Camera
    from ..capture.live import FIRST_FRAME_WITHIN_S, LiveFeed
    from ..capture.playback import Playback
    from ..capture.problems import NO_ANSWER
    from ..capture.sources import frames

    camera = Camera(opened.source, 224, settings, threading.Event())
    feed = LiveFeed(camera) if opened.source.live else Playback(camera, opened, frames, loop=False)
    deadline = time.monotonic() + FIRST_FRAME_WITHIN_S
    with background({"camera": feed.run}):
        while camera.problem == NO_ANSWER and not camera.ended and time.monotonic() < deadline:
            time.sleep(0.05)
    capture = camera.take()
    if problem := capture.fault if capture else camera.problem:
        raise camera.failure or RoadsceneError(problem.detail)
    return " x ".join(map(str, camera.resolution or ()))


def _model(settings: DaemonSettings) -> str:
    from ...engines.choice import open_backend
    from ...export.on_demand import ready
    from ...export.signing import refuse_untrusted

    state = State(settings.state)
    own = not settings.model and state.record()
    given = state.line().factory if own else ModelFolder.named(settings.model or "starter")
    refuse_untrusted(given, settings.trusted_keys)
    model = ready(given)
    if model.verified().manifest.kind != "bundle":
        return f"{model.path} is a whole checkpoint, which `run` will export"
    backend, _ = open_backend(settings.backend, model)
    if backend.unused_gpu:
        raise RoadsceneError(backend.unused_gpu)
    if own and (problem := state.line().load_current(backend.load_tip).passed_over):
        raise RoadsceneError(problem)
    return f"{model.path} is whole, and matches its reference on {backend}"
