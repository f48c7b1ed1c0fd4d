"""ONNX Runtime, on the CPU or on CUDA. The CUDA provider has never been run."""

from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from safetensors.numpy import load_file

from ..models import manifest as files
from .cache import cached
from .cpu import lacks_vnni
from .engine import Engine, Part, UnavailableError
from .quantise import BOUND_PAIRS
from .runner import Cuda, DeviceArray, Runner

_CUDA = "CUDAExecutionProvider"
_DTYPES = {"tensor(uint8)": np.dtype(np.uint8), "tensor(float)": np.dtype(np.float32)}


class OnnxRuntimeCpu:
    on_gpu = False

    def __init__(self, threads: int) -> None:
        self.threads = threads

    def load(self, part: Part) -> Engine:
        options = _options(part, self.threads)
        graph: Path | bytes = part.model.file(part.graph_file)
        if part.name == "trunk" and part.precision == "int8":
            ranges = load_file(part.model.file(files.RANGES))
            graph = cached(
                lambda: _fused_int8_graph(part, ranges), "onnx runtime int8", part.key, BOUND_PAIRS in ranges
            )
            if lacks_vnni() and BOUND_PAIRS not in ranges:
                options.add_session_config_entry("session.x64quantprecision", "1")  # slower, and cannot overflow
        session = _session(graph, options, "CPUExecutionProvider", {})
        source = session.get_inputs()[0].name
        return lambda batch: np.asarray(session.run(None, {source: batch})[0])


class OnnxRuntimeCuda:
    on_gpu = True

    def __init__(self) -> None:
        if _CUDA not in onnxruntime.get_available_providers():
            raise UnavailableError("this ONNX Runtime has no CUDA; install onnxruntime-gpu in its place")
        if hasattr(onnxruntime, "preload_dlls"):  # from 1.21; JetPack's own libraries need no loading
            onnxruntime.preload_dlls()
        self.cuda = Cuda()

    def load(self, part: Part) -> Runner:
        options = _options(part, threads=1)
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        on_our_stream = {"user_compute_stream": str(int(self.cuda.stream))}
        session = _session(cached(part.half_graph, "onnx", part.key), options, _CUDA, on_our_stream)
        if session.get_providers()[0] != _CUDA:
            raise UnavailableError("ONNX Runtime could not start CUDA; check the driver and the CUDA version")
        return bound_runner(self.cuda, session, part.batch, "cuda")


def bound_runner(cuda: Cuda, session: Any, batch: int, device: str) -> Runner:
    """The session reads and writes our buffers, and does not wait. It has its stream for good, so it has no graph."""
    binding, arrays = session.io_binding(), []
    for tensor, bind in (
        (session.get_inputs()[0], binding.bind_input),
        (session.get_outputs()[0], binding.bind_output),
    ):
        shape, dtype = (batch, *tensor.shape[1:]), _DTYPES[tensor.type]
        arrays.append(DeviceArray(cuda, shape, dtype))
        bind(tensor.name, device, 0, dtype.type, shape, arrays[-1].address)
    without_waiting = onnxruntime.RunOptions()
    without_waiting.add_run_config_entry("disable_synchronize_execution_providers", "1")
    source, result = arrays
    return Runner(source, result, lambda _: session.run_with_iobinding(binding, without_waiting), capture=False)


def _options(part: Part, threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_free_dimension_override_by_name("batch", part.batch)
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def _fused_int8_graph(part: Part, ranges: dict[str, np.ndarray]) -> bytes:
    from .onnx_graph import trunk_graph
    from .onnx_runtime_graph import OnnxRuntimeOps

    return trunk_graph(part.weights(), part.model.architecture, OnnxRuntimeOps(ranges)).SerializeToString()


def _session(graph: Path | bytes, options: Any, provider: str, provider_options: dict[str, str]) -> Any:
    return onnxruntime.InferenceSession(graph, options, providers=[(provider, provider_options)], enable_fallback=False)
