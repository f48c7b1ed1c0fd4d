"""Runs an engine on the GPU: its pinned buffers, its CUDA graph, and the chain from trunk to tip.

Every GPU back end goes through this. On a GPU it has run under `fused` alone.
"""

import ctypes
import importlib
import math
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from ..core.errors import RoadsceneError
from .engine import UnavailableError

Enqueue = Callable[[int], None]  # puts an engine's work on the stream with this handle, and does not wait


class Cuda:
    """CUDA's runtime, and the one stream on which a back end's engines take their turns."""

    def __init__(self, runtime: Any = None) -> None:
        self.runtime: Any = runtime or importlib.import_module("cuda.bindings.runtime")
        try:
            properties = self.call("cudaGetDeviceProperties", 0)
        except (RoadsceneError, RuntimeError) as error:
            raise UnavailableError(f"there is no usable NVIDIA GPU ({error})") from error
        self.name, self.capability = str(properties.name), (properties.major, properties.minor)
        self.stream = self.new_stream(owner=self)

    def call(self, function: str, *arguments: object) -> Any:
        """The bindings return a status, and then any value."""
        status, *values = getattr(self.runtime, function)(*arguments)
        if int(status):
            raise RoadsceneError(f"CUDA failed with {status.name} in {function}")
        return values[0] if values else None

    def release_with(self, owner: object, function: str, handle: object) -> None:
        weakref.finalize(owner, getattr(self.runtime, function), handle).atexit = False

    def new_stream(self, owner: object) -> Any:
        stream = self.call("cudaStreamCreateWithFlags", self.runtime.cudaStreamNonBlocking)
        self.release_with(owner, "cudaStreamDestroy", stream)
        return stream

    def copy(self, target: int, source: int, size: int) -> None:
        """Between any two of the host and the device, in its turn on the stream."""
        self.call("cudaMemcpyAsync", target, source, size, self.runtime.cudaMemcpyKind.cudaMemcpyDefault, self.stream)

    def copy_rows(self, target: int, target_step: int, source: int, source_step: int, size: int, rows: int) -> None:
        """`size` bytes of each row, where the rows lie a step apart."""
        kind = self.runtime.cudaMemcpyKind.cudaMemcpyDefault
        self.call("cudaMemcpy2DAsync", target, target_step, source, source_step, size, rows, kind, self.stream)

    def wait(self) -> None:
        self.call("cudaStreamSynchronize", self.stream)


class DeviceArray:
    """An array on the GPU, with a pinned twin on the host."""

    def __init__(self, cuda: Cuda, shape: tuple[int, ...], dtype: np.dtype, address: int | None = None) -> None:
        """`address` is for memory that another library owns."""
        self.cuda, self.size = cuda, math.prod(shape) * dtype.itemsize
        if address is None:
            address = int(cuda.call("cudaMalloc", self.size))
            cuda.release_with(self, "cudaFree", address)
        self.address = address
        self._host_address = int(cuda.call("cudaMallocHost", self.size))
        cuda.release_with(self, "cudaFreeHost", self._host_address)
        pinned = (ctypes.c_byte * self.size).from_address(self._host_address)
        self.host = np.ctypeslib.as_array(pinned).view(dtype).reshape(shape)
        self.host[:] = 0

    def upload(self) -> None:
        self.cuda.copy(self.address, self._host_address, self.size)

    def set_last_tokens(self, tokens: np.ndarray) -> None:
        """Of the first images of [images, tokens, channels]."""
        self.host[: len(tokens), -1] = tokens
        step, size = self.host.strides[:2]
        offset = step - size
        self.cuda.copy_rows(self.address + offset, step, self._host_address + offset, step, size, len(tokens))

    def download(self) -> np.ndarray:
        """Waits for all that is on the stream. The array is good until the next download."""
        self.cuda.copy(self._host_address, self.address, self.size)
        self.cuda.wait()
        return self.host


class Runner:
    """One engine over fixed buffers. Whatever `enqueue` refers to lives as long as this does."""

    def __init__(self, source: DeviceArray, result: DeviceArray, enqueue: Enqueue, capture: bool = True) -> None:
        self.cuda, self.source, self.result, self._enqueue = source.cuda, source, result, enqueue
        source.upload()
        enqueue(int(self.cuda.stream))  # a first run compiles and sets up, which cannot be captured
        self.cuda.wait()
        self._graph = self._captured() if capture else None

    def __call__(self, batch: np.ndarray) -> np.ndarray:
        self._start(batch)
        return self.result.download()

    def feed(self, batch: np.ndarray, following: "Runner") -> np.ndarray:
        """Runs this engine and then the following one, with one wait. What lies between stays on the device.

        It is copied there, so that a new tip can be checked on its own input while the trunk goes on.
        """
        self._start(batch)
        step, size = following.source.host.strides[0], self.result.host.strides[0]  # the tip may take one more token
        self.cuda.copy_rows(following.source.address, step, self.result.address, size, size, len(batch))
        following._launch()
        return following.result.download()

    def _start(self, batch: np.ndarray) -> None:
        self.source.host[: len(batch)] = batch  # the rest of a short batch is whatever was there
        self.source.upload()
        self._launch()

    def _launch(self) -> None:
        if self._graph is None:
            self._enqueue(int(self.cuda.stream))
        else:
            self.cuda.call("cudaGraphLaunch", self._graph, self.cuda.stream)

    def _captured(self) -> Any:
        """On a stream of its own and for this thread alone, since the frame loop may be launching meanwhile."""
        cuda = self.cuda
        stream = cuda.new_stream(owner=self)
        cuda.call("cudaStreamBeginCapture", stream, cuda.runtime.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal)
        try:
            self._enqueue(int(stream))
        finally:
            graph = cuda.call("cudaStreamEndCapture", stream)
        cuda.release_with(self, "cudaGraphDestroy", graph)
        launchable = cuda.call("cudaGraphInstantiate", graph, 0)
        cuda.release_with(self, "cudaGraphExecDestroy", launchable)
        return launchable
