"""OpenVINO on the CPU."""

import io
import sys
from functools import cache
from typing import Any

import numpy as np

from .cache import recall, remember
from .engine import Engine, Part


def import_openvino() -> Any:
    """Without its model converter, which reports each import to Intel."""
    sys.modules.setdefault("openvino.tools.ovc", None)  # pyright: ignore[reportArgumentType]
    import openvino

    return openvino


@cache
def _core() -> Any:
    """One for the life of the process.

    Its CPU plugin lends a signal stack to the thread that loads it. Were another thread to free that, as a `load` does
    with the old model, the next signal would crash the daemon.
    """
    return import_openvino().Core()


class OpenVino:
    on_gpu = False

    def __init__(self, threads: int) -> None:
        self.openvino = import_openvino()
        self.core = _core()
        self.threads = threads

    def load(self, part: Part) -> Engine:
        # Pinned threads could not move away from a busy core, and the vehicle's cores are shared.
        config = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": self.threads, "ENABLE_CPU_PINNING": False}
        # Left to itself it takes bfloat16 where the CPU has it. That is too coarse between a trained trunk's INT8
        # products, where a few values are fifty times the rest.
        if part.precision == "fp32" or part.name == "trunk":
            config["INFERENCE_PRECISION_HINT"] = "f32"
        cpu = [self.core.get_property("CPU", name) for name in ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")]
        key = ("openvino", self.openvino.__version__, cpu, config.get("INFERENCE_PRECISION_HINT"), part.key)
        if blob := recall(*key):
            compiled = self.core.import_model(io.BytesIO(blob), "CPU", config)
        else:
            graph = self.core.read_model(part.model.file(part.graph_file))
            graph.reshape([part.batch, *(size.get_length() for size in list(graph.input().partial_shape)[1:])])
            for product in (node for node in graph.get_ops() if node.get_type_name() == "MatMul"):
                _transpose_keys_within(self.openvino.opset13, product)
            compiled = self.core.compile_model(graph, "CPU", config)
            compiled.export_model(stream := io.BytesIO())
            remember(stream.getvalue(), *key)
        request = compiled.create_infer_request()
        source, result = request.get_input_tensor().data, request.get_output_tensor().data

        def run(batch: np.ndarray) -> np.ndarray:
            source[:] = batch
            request.infer(share_outputs=True)
            return result

        return run


def _transpose_keys_within(ops: Any, product: Any) -> None:
    """OpenVINO's attention kernel takes in a product's own transposition, which ONNX cannot express."""
    keys = product.input_value(1).get_node()
    if keys.get_type_name() == "Transpose" and list(keys.input_value(1).get_node().data) == [0, 2, 3, 1]:
        by_head = ops.transpose(keys.input_value(0), [0, 2, 1, 3])
        product.output(0).replace(ops.matmul(product.input_value(0), by_head, False, True).output(0))
