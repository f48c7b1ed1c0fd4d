"""What a team would use without roadscene: timm's Swin-B in each common runtime, behind an ordinary capture loop.

The GPU branches have never run.
"""

import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import cv2
import numpy as np
import rig
import timm
import torch
import zmq

from roadscene.engines.open_vino import import_openvino
from roadscene.models.prepare import PIXEL_MEAN, PIXEL_STD
from roadscene.runtime.diagnostics.bench import Images
from roadscene.runtime.messages import Frame, Reading, encode
from roadscene.train import machine

CLASSES = 24
ON_GPU = torch.cuda.is_available()

Model = Callable[[np.ndarray], np.ndarray]


def stock_model() -> torch.nn.Module:
    return timm.create_model(rig.SWIN_B, num_classes=CLASSES).eval()


def stock_onnx() -> Path:
    path, dtype = rig.WORK / f"stock-{machine.device().type}.onnx", torch.float16 if ON_GPU else torch.float32
    if not path.exists():
        torch.onnx.export(
            stock_model().to(dtype), (torch.zeros(1, 3, 224, 224, dtype=dtype),), path, external_data=False
        )
    return path


def in_torch(compiled: bool) -> Model:
    """In 16 bits wherever the hardware has them."""
    dtype = torch.float16 if ON_GPU else machine.half_precision() or torch.float32
    model: Any = stock_model().to(machine.device(), dtype)
    if compiled:
        torch._inductor.config.freezing = True
        model = torch.compile(model, mode="reduce-overhead" if ON_GPU else None)

    @torch.no_grad()
    def run(batch: np.ndarray) -> np.ndarray:
        return model(torch.from_numpy(batch).to(machine.device(), dtype)).float().cpu().numpy()

    return run


def in_onnx_runtime() -> Model:
    import onnxruntime

    if ON_GPU:
        onnxruntime.preload_dlls()
    provider, dtype = ("CUDAExecutionProvider", np.float16) if ON_GPU else ("CPUExecutionProvider", np.float32)
    session = onnxruntime.InferenceSession(stock_onnx(), providers=[provider])
    return lambda batch: session.run(None, {session.get_inputs()[0].name: batch.astype(dtype, copy=False)})[0]


def in_openvino() -> Model:
    compiled = import_openvino().Core().compile_model(stock_onnx(), "CPU", {"PERFORMANCE_HINT": "LATENCY"})
    return lambda batch: compiled(batch)[0]


def in_tensorrt() -> Model:
    """With a CUDA graph and pinned buffers, as NVIDIA advises and as roadscene's own engines run."""
    from roadscene.engines.tensor_rt import TensorRt

    return TensorRt("tensorrt").load(
        SimpleNamespace(half_graph=lambda **_: stock_onnx().read_bytes(), batch=1, key="stock")
    )


PEERS: dict[str, Callable[[], Model]] = {
    "timm, eager": lambda: in_torch(compiled=False),
    "timm, torch.compile": lambda: in_torch(compiled=True),
    "stock ONNX, ONNX Runtime": in_onnx_runtime,
    **({"stock ONNX, TensorRT": in_tensorrt} if ON_GPU else {"stock ONNX, OpenVINO": in_openvino}),
}


def serve(name: str, model_ms: Any, endpoint: str, images: Images) -> None:
    """Leaves the time of each frame's model call in the shared `model_ms`."""
    model, socket = PEERS[name](), zmq.Context().socket(zmq.PUB)
    socket.bind(endpoint)
    mean, std = np.float32(PIXEL_MEAN), np.float32(PIXEL_STD)
    for seq, image in enumerate(images()):
        captured_ns = time.monotonic_ns()
        rgb = cv2.cvtColor(cv2.resize(image, (224, 224)), cv2.COLOR_BGR2RGB)
        batch = np.ascontiguousarray(((rgb - mean) / std).transpose(2, 0, 1)[None])
        started = time.perf_counter()
        logits = model(batch)[0]
        model_ms.value = 1000 * (time.perf_counter() - started)
        shares = np.exp(logits - logits.max())
        reading = Reading(str(logits.argmax()), float(shares.max() / shares.sum()))
        header = {"run": "", "camera": "front", "seq": seq, "time": time.time(), "latency_ms": 0, "model": name}
        socket.send(
            encode("frame/front", Frame(**header, captured_ns=captured_ns, valid=True, attributes={"": reading}))
        )
