"""TensorRT and TensorRT for RTX: FP16, pinned buffers, and one CUDA graph an engine.

The builder is tested against NVIDIA's library. What is in this file has never run on a GPU.
"""

import ctypes
import importlib
import math
import weakref
from contextlib import ExitStack
from typing import Any

import numpy as np

from ..core.errors import RoadsceneError
from .cache import recall, remember
from .engine import Engine, Part, UnavailableError
from .tensorrt_engine import build_engine, checked, logger, takes_layer_norm


def _ok(result: tuple[Any, ...]) -> Any:
    """CUDA's bindings return a status and then any values."""
    status, *values = result
    if int(status):
        raise RoadsceneError(f"CUDA failed with {status.name}")
    return values[0] if values else None


class TensorRt:
    on_gpu = True

    def __init__(self, package: str) -> None:
        self.cuda: Any = importlib.import_module("cuda.bindings.runtime")
        try:
            gpu = _ok(self.cuda.cudaGetDeviceProperties(0))
        except (RoadsceneError, RuntimeError) as error:
            raise UnavailableError(f"there is no usable NVIDIA GPU ({error})") from error
        self.trt: Any = importlib.import_module(package)
        self.machine = (package, self.trt.__version__, str(gpu.name), gpu.major, gpu.minor)
        self.runtime = checked(self.trt.Runtime(logger(self.trt)), "start its runtime")

    def load(self, part: Part) -> Engine:
        return _CapturedEngine(self, load_engine(self.trt, self.runtime, self.machine, part))


def load_engine(trt: Any, runtime: Any, machine: object, part: Part) -> Any:
    """From the cache. A plan that is missing there, or that TensorRT refuses, is built and takes its place."""
    cached_plan = recall(machine, part.key)
    if cached_plan and (engine := runtime.deserialize_cuda_engine(cached_plan)) is not None:
        return engine
    graph = part.half_graph(layer_norm_operator=takes_layer_norm(trt))
    plan, timings = build_engine(trt, graph, part.batch, recall("timings", machine) or b"")
    remember(timings, "timings", machine)
    remember(plan, machine, part.key)
    return checked(runtime.deserialize_cuda_engine(plan), "load the engine")


class _CapturedEngine:
    """The copy in, the engine and the copy out, replayed as one launch."""

    def __init__(self, library: TensorRt, engine: Any) -> None:
        self.library, self.engine = library, engine  # each must outlive what was made from it
        self.context = checked(engine.create_execution_context(), "create an execution context")
        cuda = self.cuda = library.cuda
        self._owned = ExitStack()
        weakref.finalize(self, self._owned.close)
        self.stream = _ok(cuda.cudaStreamCreateWithFlags(cuda.cudaStreamNonBlocking))
        self._owned.callback(cuda.cudaStreamDestroy, self.stream)
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        names.sort(key=lambda name: engine.get_tensor_mode(name) != library.trt.TensorIOMode.INPUT)
        (self.source, source_on_gpu), (self.result, result_on_gpu) = map(self._buffers, names)

        def enqueue() -> None:
            up, down = cuda.cudaMemcpyKind.cudaMemcpyHostToDevice, cuda.cudaMemcpyKind.cudaMemcpyDeviceToHost
            _ok(cuda.cudaMemcpyAsync(source_on_gpu, self.source.ctypes.data, self.source.nbytes, up, self.stream))
            checked(self.context.execute_async_v3(int(self.stream)), "run the engine")
            _ok(cuda.cudaMemcpyAsync(self.result.ctypes.data, result_on_gpu, self.result.nbytes, down, self.stream))

        enqueue()  # TensorRT does set-up work on its first run, which cannot be captured
        _ok(cuda.cudaStreamSynchronize(self.stream))
        # Thread-local, since a new tip is captured while the frame loop goes on launching.
        _ok(cuda.cudaStreamBeginCapture(self.stream, cuda.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal))
        try:
            enqueue()
        finally:
            graph = _ok(cuda.cudaStreamEndCapture(self.stream))
        self._owned.callback(cuda.cudaGraphDestroy, graph)
        self.launchable = _ok(cuda.cudaGraphInstantiate(graph, 0))
        self._owned.callback(cuda.cudaGraphExecDestroy, self.launchable)

    def __call__(self, batch: np.ndarray) -> np.ndarray:
        self.source[:] = batch
        _ok(self.cuda.cudaGraphLaunch(self.launchable, self.stream))
        _ok(self.cuda.cudaStreamSynchronize(self.stream))
        return self.result

    def _buffers(self, name: str) -> tuple[np.ndarray, int]:
        """A pinned array on the host, and its twin's address on the GPU."""
        shape = tuple(self.engine.get_tensor_shape(name))
        dtype = np.dtype(self.library.trt.nptype(self.engine.get_tensor_dtype(name)))
        size = math.prod(shape) * dtype.itemsize
        host = int(_ok(self.cuda.cudaMallocHost(size)))
        self._owned.callback(self.cuda.cudaFreeHost, host)
        device = int(_ok(self.cuda.cudaMalloc(size)))
        self._owned.callback(self.cuda.cudaFree, device)
        checked(self.context.set_tensor_address(name, device), f"bind {name}")
        array = np.ctypeslib.as_array((ctypes.c_byte * size).from_address(host)).view(dtype).reshape(shape)
        array[:] = 0
        return array, device
