"""A bundle's trunk and tip on one library, each compared with the reference before it is used."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from ..core.errors import NewProcessNeededError, RoadsceneError
from ..core.storage import DamagedError
from ..models import manifest as files
from ..models.familiarity import Familiarity, alignment_of, pooled
from ..models.manifest import ModelFolder
from ..models.reference import FEATURE_TOLERANCE, PROBABILITY_TOLERANCE, Precision, Reference
from .cpu import lacks_vnni
from .engine import Engine, Library, Part, PartName, UnavailableError
from .gpu import is_lasting_fault
from .qualification import is_qualified
from .runner import Runner

GPU_NAMES = ("tensorrt", "tensorrt_rtx", "onnxruntime_cuda", "fused")
CPU_NAMES = ("fused_cpu", "openvino", "onnxruntime_cpu")
NAMES = GPU_NAMES + CPU_NAMES


class Classified(NamedTuple):
    probs: np.ndarray
    distances: np.ndarray | None  # from what the version is familiar with; None where it cannot say
    fetch_features: Callable[[], np.ndarray]  # from the GPU, if they lie there; call it before the next frames go in


class Backend:
    """`thorough` lets a library tune for as long as it likes."""

    def __init__(
        self,
        name: str,
        bundle: ModelFolder,
        *,
        cameras: int = 1,
        threads: int = 0,
        precision: Precision | None = None,
        thorough: bool = False,
    ) -> None:
        self.name = name
        self.unused_gpu: str | None = None  # why `auto` came down to the CPU, on a machine with a GPU
        with self._failures():
            if name == "fused_cpu" and not is_qualified(name, bundle):
                raise UnavailableError("it needs a model that has qualified for INT8; see `export --check`")
            self._library = _library(name, threads, thorough)
        self.precision: Precision = precision or self._best_precision(bundle)
        self._batch = cameras if self._library.on_gpu else 1  # a CPU gains nothing from a batch
        self.features_key = f"{bundle.manifest.files.get(files.TRUNK_WEIGHTS)} {self.precision}"

        reference = Reference.load(bundle.file(files.REFERENCE))
        described = (bundle.architecture.size, bundle.architecture.feature_shape, sum(bundle.schema.sizes))
        if (reference.frames.shape[1], reference.features.shape[1:], reference.probs.shape[1]) != described:
            raise DamagedError(f"{bundle.path / files.MANIFEST} does not describe these graphs; export the model again")
        self._trunk = self._load(bundle, "trunk")
        self._compare("trunk", reference.feature_error(self.trunk(reference.frames)), FEATURE_TOLERANCE)

    def __str__(self) -> str:
        return f"{self.name} ({self.precision})"

    def trunk(self, frames: np.ndarray) -> np.ndarray:
        """Any number of prepared frames to their features."""
        return self._run(self._trunk, frames)

    def load_tip(self, model: ModelFolder) -> "LoadedTip":
        """It leaves the trunk alone, so another thread may be labelling meanwhile."""
        reference = Reference.load(model.file(files.REFERENCE))
        tip = LoadedTip(self, self._load(model, "tip"), model)
        self._compare("tip", reference.probability_error(tip(reference.features)), PROBABILITY_TOLERANCE)
        return tip

    def check_chain(self, tip: "LoadedTip", bundle: ModelFolder) -> None:
        """On a GPU, frames take a way from trunk to tip that neither's own check has taken."""
        if self._library.on_gpu:
            frames = Reference.load(bundle.file(files.REFERENCE)).frames[: self._batch]
            features, chained = self.trunk(frames), tip.classify(frames)
            error = np.abs(chained.probs - tip(features)).max()
            self._compare("chain from trunk to tip", float(error), PROBABILITY_TOLERANCE)
            if tip.familiarity and chained.distances is not None:
                error = np.abs(chained.distances / tip.familiarity.distances(pooled(features)) - 1).max()
                self._compare("familiarity", float(error), FEATURE_TOLERANCE)

    def _best_precision(self, bundle: ModelFolder) -> Precision:
        if self._library.on_gpu:
            return "fp16"
        if self.name == "openvino" and lacks_vnni():  # where its INT8 is slower than its FP32
            return "fp32"
        return "int8" if is_qualified(self.name, bundle) else "fp32"

    def _load(self, model: ModelFolder, name: PartName) -> Engine:
        with self._failures():
            return self._library.load(Part(model, name, self.precision, self._batch))

    def _run(self, engine: Engine, inputs: np.ndarray) -> np.ndarray:
        with self._failures():
            return _in_batches(engine, inputs, self._batch)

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


class LoadedTip:
    """A version's tip, with its familiarity and its cameras' alignment."""

    def __init__(self, backend: Backend, engine: Engine, model: ModelFolder) -> None:
        self._backend, self._engine = backend, engine
        self.familiarity, self.alignment = Familiarity.of(model), alignment_of(model)
        self._is_watchful = Part(model, "tip", backend.precision, batch=1).is_watchful
        self._classes = sum(model.schema.sizes)
        self._no_shift = np.zeros(model.architecture.feature_shape[1], np.float32)
        self._shifts_on_the_device_for: tuple[str | None, ...] | None = None  # these cameras

    def __call__(self, features: np.ndarray) -> np.ndarray:
        """Any number of frames' features, aligned already, to their probabilities."""
        if self._is_watchful:
            self._shifts_on_the_device_for = None
            features = np.pad(features, [(0, 0), (0, 1), (0, 0)])
        return self._backend._run(self._engine, features)[:, : self._classes]

    def shift_of(self, camera: str | None) -> np.ndarray:
        """What is taken off each token of that camera's features."""
        return self.alignment.get(camera or "", self._no_shift)

    def classify(self, frames: np.ndarray, cameras: Sequence[str | None] = ()) -> Classified:
        """Prepared frames, through the trunk and this tip. `cameras` names each one's."""
        cameras = tuple(cameras or [None] * len(frames))
        trunk, engine = self._backend._trunk, self._engine
        if isinstance(trunk, Runner) and isinstance(engine, Runner) and len(frames) <= len(trunk.source.host):
            return self._classify_on_the_device(frames, cameras, trunk, engine)
        features = self._backend.trunk(frames)
        aligned = features - self._shifts(cameras)[:, None] if self.alignment else features
        distances = self.familiarity.distances(pooled(aligned)) if self.familiarity else None
        return Classified(self(aligned), distances, lambda: features)

    def probabilities(self, frames: np.ndarray) -> np.ndarray:
        return self.classify(frames).probs

    def _shifts(self, cameras: Sequence[str | None]) -> np.ndarray:
        return np.array([self.shift_of(camera) for camera in cameras])

    def _classify_on_the_device(
        self, frames: np.ndarray, cameras: tuple[str | None, ...], trunk: Runner, tip: Runner
    ) -> Classified:
        def fetch_features() -> np.ndarray:
            with self._backend._failures():
                return trunk.result.download()[: len(frames)].astype(np.float32)

        with self._backend._failures():
            if self._is_watchful and cameras != self._shifts_on_the_device_for:
                tip.source.set_last_tokens(self._shifts(cameras))
                self._shifts_on_the_device_for = cameras
            result = trunk.feed(frames, tip)[: len(frames)]
        whitened = result[:, self._classes :]
        distances = np.square(whitened).sum(1) if self._is_watchful else None
        return Classified(result[:, : self._classes].copy(), distances, fetch_features)


def _library(name: str, threads: int, thorough: bool) -> Library:
    if name.startswith("tensorrt"):
        from .tensor_rt import TensorRt

        return TensorRt(name)
    if name == "fused":
        from .fused import Fused

        return Fused(thorough)
    if name == "fused_cpu":
        from .fused_cpu import FusedCpu

        return FusedCpu(threads)
    if name == "openvino":
        from .open_vino import OpenVino

        return OpenVino(threads)
    from .onnx_runtime import OnnxRuntimeCpu, OnnxRuntimeCuda

    return OnnxRuntimeCuda() if name == "onnxruntime_cuda" else OnnxRuntimeCpu(threads)


def _in_batches(engine: Engine, inputs: np.ndarray, size: int) -> np.ndarray:
    batches = [inputs[start : start + size] for start in range(0, len(inputs), size)]
    results = [engine(batch)[: len(batch)].astype(np.float32) for batch in batches]  # which also copies
    return results[0] if len(results) == 1 else np.concatenate(results)
