"""ONNX Runtime, on the CPU or on CUDA."""

import numpy as np
import onnxruntime

from .cache import cached
from .engine import Engine, Part, UnavailableError

_CUDA = "CUDAExecutionProvider"


class OnnxRuntime:
    def __init__(self, threads: int, on_gpu: bool) -> None:
        self.threads, self.on_gpu = threads, on_gpu
        if on_gpu:
            if _CUDA not in onnxruntime.get_available_providers():
                raise UnavailableError("this ONNX Runtime has no CUDA; install onnxruntime-gpu in its place")
            onnxruntime.preload_dlls()

    def load(self, part: Part) -> Engine:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self.threads
        options.add_free_dimension_override_by_name("batch", part.batch)
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.add_session_config_entry("session.x64quantprecision", "1")  # or INT8 overflows on CPUs without VNNI
        provider = _CUDA if self.on_gpu else "CPUExecutionProvider"
        if self.on_gpu:
            options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        session = onnxruntime.InferenceSession(
            cached(part.half_graph, "onnx", part.key) if self.on_gpu else part.model.file(part.graph_file),
            options,
            providers=[provider],
            enable_fallback=False,
            # That fusion makes a float Gemm of each quantised product, which is then four times as slow.
            disabled_optimizers=["MatMulAddFusion"] if part.precision == "int8" else [],
        )
        if session.get_providers()[0] != provider:
            raise UnavailableError("ONNX Runtime could not start CUDA; check the driver and the CUDA version")
        source = session.get_inputs()[0].name
        return lambda batch: np.asarray(session.run(None, {source: batch})[0])
