"""Opening the back end that was asked for, or choosing one."""

import logging
import math

import msgspec

from ..core.errors import RoadsceneError
from ..core.storage import DamagedError
from ..models.manifest import ModelFolder
from . import gpu
from .backend import CPU_NAMES, GPU_NAMES, NAMES, Backend, LoadedTip
from .cache import recall
from .cpu import lacks_vnni
from .engine import UnavailableError
from .qualification import is_qualified

log = logging.getLogger(__name__)


def open_backend(
    name: str, bundle: ModelFolder, *, cameras: int = 1, threads: int = 0, thorough: bool = False
) -> tuple[Backend, LoadedTip]:
    """The named back end or a refusal, with the bundle's tip. `auto` is the best that passes its checks here."""
    refuse_unknown(name)
    if name != "auto":
        backend = Backend(name, bundle, cameras=cameras, threads=threads, thorough=thorough)
        tip = backend.load_tip(bundle)
        backend.check_chain(tip, bundle)
        return backend, tip

    timings = msgspec.json.decode(recall(*timings_key(bundle)) or b"{}", type=dict[str, float])
    has_gpu = gpu.has_gpu()
    prefer_onnx_runtime = lacks_vnni() and is_qualified("onnxruntime_cpu", bundle)  # its INT8 is the fast one there
    refusals: dict[str, str] = {}
    for candidate in by_preference(timings, has_gpu, prefer_onnx_runtime):
        try:
            backend, tip = open_backend(candidate, bundle, cameras=cameras, threads=threads, thorough=thorough)
        except DamagedError:
            raise
        except RoadsceneError as error:
            log.log(logging.DEBUG if isinstance(error, UnavailableError) else logging.WARNING, "%s", error)
            refusals[candidate] = str(error)
            continue
        if has_gpu and candidate not in GPU_NAMES:
            reasons = "; ".join(refusals[refused] for refused in GPU_NAMES)
            backend.unused_gpu = f"this machine has a GPU, but the model runs on its CPU: {reasons}"
        return backend, tip
    reasons = "; ".join(refusals.values())
    raise RoadsceneError(f"no back end runs this model; install the `cpu` or `gpu` extra ({reasons})")


def by_preference(timings: dict[str, float], has_gpu: bool, prefer_onnx_runtime: bool = False) -> list[str]:
    """Those on the GPU, then those on the CPU. Within each, the fastest that `export` timed here, then the rest."""
    on_gpu = [name for name in GPU_NAMES if has_gpu or name != "fused"]  # which imports torch to look for a GPU
    on_cpu = sorted(CPU_NAMES, key=lambda name: prefer_onnx_runtime and name == "openvino")

    def milliseconds(name: str) -> float:
        return timings.get(name, math.inf)

    return sorted(on_gpu, key=milliseconds) + sorted(on_cpu, key=milliseconds)


def refuse_unknown(name: str) -> None:
    if name != "auto" and name not in NAMES:
        raise RoadsceneError(f"unknown back end {name!r}; use auto or one of: {', '.join(NAMES)}")


def timings_key(bundle: ModelFolder) -> tuple[object, ...]:
    return "timings", NAMES, lacks_vnni(), bundle.architecture, bundle.manifest.int8_loss
