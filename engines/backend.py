"""A bundle's trunk and tip on one library, each compared with the reference before it is used."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from ..core.errors import NewProcessNeededError, RoadsceneError
from ..core.storage import DamagedError
from ..models import manifest as files
from ..models.manifest import ModelFolder
from ..models.reference import FEATURE_TOLERANCE, PROBABILITY_TOLERANCE, Precision, Reference
from .engine import Engine, Library, Part, UnavailableError
from .gpu import is_lasting_fault

MAX_INT8_LOSS = 0.5  # points of accuracy, on any attribute
GPU_NAMES = ("tensorrt", "tensorrt_rtx", "onnxruntime_cuda", "fused")
CPU_NAMES = ("openvino", "onnxruntime_cpu")
NAMES = GPU_NAMES + CPU_NAMES

Stage = Callable[[np.ndarray], np.ndarray]  # any number of inputs in, a new array out


class Backend:
    def __init__(
        self, name: str, bundle: ModelFolder, *, cameras: int = 1, threads: int = 0, precision: Precision | None = None
    ) -> None:
        self.name = name
        self.unused_gpu: str | None = None  # why `auto` came down to the CPU, on a machine with a GPU
        with self._failures():
            self._library = _library(name, threads)
        qualified = bundle.manifest.int8_loss.get(name, 100) <= MAX_INT8_LOSS
        self.precision: Precision = precision or ("fp16" if self._library.on_gpu else "int8" if qualified else "fp32")
        self._batch = cameras if self._library.on_gpu else 1  # a CPU gains nothing from a batch
        self.features_key = f"{bundle.manifest.files.get(files.TRUNK_WEIGHTS)} {self.precision}"
        reference = Reference.load(bundle.file(files.REFERENCE))
        if reference.frames.shape[1] != bundle.architecture.size or reference.probs.shape[1] != sum(
            bundle.schema.sizes
        ):
            raise DamagedError(f"{bundle.path / files.MANIFEST} does not describe these graphs; export the model again")
        self.trunk = self._load(Part(bundle, "trunk", self.precision, self._batch))
        self._compare("trunk", reference.feature_error(self.trunk(reference.frames)), FEATURE_TOLERANCE)

    def __str__(self) -> str:
        return f"{self.name} ({self.precision})"

    def load_tip(self, model: ModelFolder) -> Stage:
        reference = Reference.load(model.file(files.REFERENCE))
        tip = self._load(Part(model, "tip", self.precision, self._batch))
        self._compare("tip", reference.probability_error(tip(reference.features)), PROBABILITY_TOLERANCE)
        return tip

    def _load(self, part: Part) -> Stage:
        with self._failures():
            engine = self._library.load(part)

        def stage(inputs: np.ndarray) -> np.ndarray:
            with self._failures():
                return _in_full_batches(engine, inputs, part.batch)

        return stage

    def _compare(self, part: str, error: float, tolerance: dict[Precision, float]) -> None:
        if not error <= tolerance[self.precision]:  # NaN fails too
            raise RoadsceneError(
                f"{self}: the {part} strays from the FP32 reference by {error:.3g}, and the limit is "
                f"{tolerance[self.precision]}; use another --backend"
            )

    @contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except (UnavailableError, ImportError) as error:
            raise UnavailableError(f"{self.name} cannot run here: {error}") from error
        except DamagedError:
            raise
        except Exception as error:  # ONNX Runtime's errors have no narrower base class.
            kind = NewProcessNeededError if is_lasting_fault(str(error)) else RoadsceneError
            raise kind(f"{self.name} failed: {' '.join(str(error).split())[:300]}") from error


def _library(name: str, threads: int) -> Library:
    if name.startswith("tensorrt"):
        from .tensor_rt import TensorRt

        return TensorRt(name)
    if name == "fused":
        from .fused import Fused

        return Fused()
    if name == "openvino":
        from .open_vino import OpenVino

        return OpenVino(threads)
    from .onnx_runtime import OnnxRuntime

    return OnnxRuntime(threads, on_gpu=name == "onnxruntime_cuda")


def _in_full_batches(engine: Engine, inputs: np.ndarray, size: int) -> np.ndarray:
    results = []
    for start in range(0, len(inputs), size):
        batch = inputs[start : start + size]
        full = batch if len(batch) == size else np.resize(batch, (size, *batch.shape[1:]))
        results.append(engine(full)[: len(batch)].copy())
    return results[0] if len(results) == 1 else np.concatenate(results)
