"""What a team would use without roadscene: the same trained Swin-B in each common runtime, behind an ordinary loop.

Each gets what its makers advise: 16 bits or INT8 where that is faster, and on a GPU a CUDA graph and pinned input.
The GPU branches of ONNX Runtime and TensorRT have never run.
"""

import importlib.util
import os
import random
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import cv2
import numpy as np
import rig
import torch
import zmq

from roadscene.data.examples import read_examples
from roadscene.data.images import read_image
from roadscene.engines.cpu import lacks_vnni
from roadscene.engines.open_vino import import_openvino
from roadscene.models.checkpoint import load_network
from roadscene.models.manifest import ModelFolder
from roadscene.models.prepare import PIXEL_MEAN, PIXEL_STD
from roadscene.runtime.diagnostics.bench import Images
from roadscene.runtime.messages import Frame, Reading, encode
from roadscene.train import machine

ON_GPU = torch.cuda.is_available()
CALIBRATION_IMAGES = 300  # NNCF's default
INPUT_TYPE = np.float16 if ON_GPU else np.float32

Model = Callable[[np.ndarray], np.ndarray]  # normalised RGB [batch, 3, 224, 224] to logits


class StockModel(torch.nn.Module):
    """The bundle's network as timm's modules run it, on normalised pixels."""

    def __init__(self, bundle: Path) -> None:
        super().__init__()
        self.network = load_network(ModelFolder(bundle))

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        trunk, tip = self.network.trunk, self.network.tip
        x = trunk.patch_embed(pixels)
        for stage in trunk.stages:
            x = stage(x)
        embedding = tip.projector(tip.norm(tip.blocks(trunk.merge(x))).mean((1, 2)))
        return torch.cat([head(embedding) for head in tip.heads], 1)


def normalised(images: list[np.ndarray]) -> np.ndarray:
    """OpenCV's own one call, which resizes, swaps the channels and transposes."""
    batch = cv2.dnn.blobFromImages(images, size=(224, 224), mean=PIXEL_MEAN, swapRB=True)
    batch /= np.float32(PIXEL_STD)[:, None, None]
    return batch


@cache
def calibration_batches(data: Path) -> list[np.ndarray]:
    train = [example for example in read_examples(data / "bdd100k.csv") if example.split == "train"]
    return [normalised([read_image(example.path)]) for example in random.Random(0).sample(train, CALIBRATION_IMAGES)]


def stock_onnx(bundle: Path, batch: int) -> Path:
    path = rig.WORK / f"stock-{bundle.name}-{machine.device().type}-{batch}.onnx"
    if not path.exists():
        pixels = torch.from_numpy(np.zeros((batch, 3, 224, 224), INPUT_TYPE))
        model = StockModel(bundle).eval().to(pixels.dtype)
        torch.onnx.export(model, (pixels,), path, input_names=["pixels"], external_data=False)
    return path


def in_torch(bundle: Path, _data: Path | None, batch: int, mode: str) -> Model:
    dtype = torch.float16 if ON_GPU else machine.half_precision() or torch.float32
    model: Any = StockModel(bundle).eval().requires_grad_(False).to(machine.device(), dtype)
    if mode != "eager":
        torch._inductor.config.freezing = True
        model = torch.compile(model, mode="max-autotune-no-cudagraphs" if mode == "tuned" else None)
    if ON_GPU:
        return in_cuda_graph(model, batch)
    return torch.no_grad()(lambda pixels: model(torch.from_numpy(pixels).to(dtype)).float().numpy())


@torch.no_grad()
def in_cuda_graph(model: Any, batch: int) -> Model:
    """The copy in, the model and the copy out as one launch, with pinned FP16 buffers."""
    given = torch.zeros(batch, 3, 224, 224, dtype=torch.float16).pin_memory()
    source, stream, graph = given.cuda(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        for _ in range(3):
            taken = model(source).float().cpu().pin_memory()
    with torch.cuda.graph(graph, stream=stream):
        source.copy_(given, non_blocking=True)
        taken.copy_(model(source).float(), non_blocking=True)

    def run(pixels: np.ndarray, _kept: object = (model, source)) -> np.ndarray:
        given.copy_(torch.from_numpy(pixels))
        graph.replay()
        torch.cuda.synchronize()
        return taken.numpy()

    return run


def in_onnx_runtime(bundle: Path, data: Path | None, batch: int, int8: str | None = None) -> Model:
    import onnxruntime

    path = stock_onnx(bundle, batch)
    if not ON_GPU:
        session = onnxruntime.InferenceSession(quantised_by_onnx_runtime(path, data, int8) if int8 else path)
        return lambda pixels: session.run(None, {"pixels": pixels})[0]

    onnxruntime.preload_dlls()
    session = onnxruntime.InferenceSession(path, providers=[("CUDAExecutionProvider", {"enable_cuda_graph": "1"})])
    pinned, result = torch.zeros(batch, 3, 224, 224, dtype=torch.float16).pin_memory(), session.get_outputs()[0]
    source = onnxruntime.OrtValue.ortvalue_from_numpy(pinned.numpy(), "cuda")
    logits = onnxruntime.OrtValue.ortvalue_from_shape_and_type(result.shape, np.float16, "cuda")
    binding = session.io_binding()
    binding.bind_ortvalue_input("pixels", source)
    binding.bind_ortvalue_output(result.name, logits)

    def run(pixels: np.ndarray) -> np.ndarray:
        source.update_inplace(pinned.copy_(torch.from_numpy(pixels)).numpy())
        session.run_with_iobinding(binding)
        return logits.numpy()

    return run


def quantised_by_onnx_runtime(path: Path, data: Path | None, kind: str) -> Path:
    """`dynamic` is what its guide advises for transformers. Without VNNI it advises seven-bit weights."""
    from onnxruntime import quantization

    reduce_range = lacks_vnni()
    out = path.with_suffix(f".{kind}-{7 if reduce_range else 8}.onnx")
    if not out.exists():
        quantization.quant_pre_process(path, out, skip_symbolic_shape=True)
        how = {"op_types_to_quantize": ["MatMul", "Gemm"], "per_channel": True, "reduce_range": reduce_range}
        quantization.quantize_dynamic(out, out, weight_type=quantization.QuantType.QInt8, **how)
    return out


def in_openvino(bundle: Path, data: Path | None, batch: int, int8: bool = False, hint: str | None = None) -> Model:
    openvino = import_openvino()
    path = stock_onnx(bundle, batch)
    if int8:
        path = quantised_by_nncf(path, data)
    config = {"PERFORMANCE_HINT": "LATENCY"} | ({"INFERENCE_PRECISION_HINT": hint} if hint else {})
    request = openvino.Core().compile_model(path, "CPU", config).create_infer_request()
    return lambda pixels: request.infer(pixels, share_inputs=True, share_outputs=True)[0]


def quantised_by_nncf(path: Path, data: Path | None) -> Path:
    """With its settings for transformers, which include SmoothQuant. Without VNNI, also with its fix for overflow."""
    out = path.with_suffix(f".nncf-{rig.instruction_set()}.xml")
    if not out.exists():
        os.environ["NNCF_CI"] = "1"  # which switches its telemetry off
        openvino = import_openvino()
        import nncf

        calibration = nncf.Dataset(calibration_batches(data))
        how = {"model_type": nncf.ModelType.TRANSFORMER}
        if lacks_vnni():
            how["advanced_parameters"] = nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix.ENABLE)
        model = nncf.quantize(openvino.Core().read_model(path), calibration, **how)
        openvino.save_model(model, out, compress_to_fp16=False)
    return out


def in_tensorrt(bundle: Path, _data: Path | None, batch: int) -> Model:
    """Through roadscene's own runner, which has the CUDA graph and the pinned buffers that NVIDIA advises."""
    from roadscene.engines.tensor_rt import TensorRt

    graph = stock_onnx(bundle, batch).read_bytes()
    part = SimpleNamespace(half_graph=lambda **_: graph, batch=batch, key=("stock", bundle.name, batch))
    return TensorRt("tensorrt").load(part)


def peers() -> dict[str, Callable[[Path, Path | None, int], Model]]:
    """By name, which ends with the precision."""
    if ON_GPU:
        import onnxruntime

        found = {
            "timm in a CUDA graph (fp16)": partial(in_torch, mode="eager"),
            "timm, torch.compile (fp16)": partial(in_torch, mode="compiled"),
            "timm, torch.compile with max-autotune (fp16)": partial(in_torch, mode="tuned"),
        }
        if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
            found["stock ONNX, ONNX Runtime (fp16)"] = in_onnx_runtime
        if importlib.util.find_spec("tensorrt"):
            found["stock ONNX, TensorRT (fp16)"] = in_tensorrt
        return found
    floats = "bf16" if machine.half_precision() else "fp32"
    found = {
        f"timm, torch.compile ({floats})": partial(in_torch, mode="compiled"),
        "stock ONNX, ONNX Runtime (fp32)": in_onnx_runtime,
        "stock ONNX, ONNX Runtime's quantiser (int8)": partial(in_onnx_runtime, int8="dynamic"),
        "stock ONNX, OpenVINO (fp32)": partial(in_openvino, hint="f32"),
        "NNCF, OpenVINO (int8 and fp32)": partial(in_openvino, int8=True, hint="f32"),
    }
    if floats == "bf16":
        found["stock ONNX, OpenVINO (bf16)"] = in_openvino
        found["NNCF, OpenVINO (int8 and bf16)"] = partial(in_openvino, int8=True)
    return found


def serve(name: str, bundle: Path, data: Path | None, model_ms: Any, endpoint: str, images: Images) -> None:
    """Leaves the time of each frame's model call in the shared `model_ms`."""
    model, socket = peers()[name](bundle, data, 1), zmq.Context().socket(zmq.PUB)
    socket.bind(endpoint)
    for seq, image in enumerate(images()):
        captured_ns = time.monotonic_ns()
        pixels = normalised([image])
        started = time.perf_counter()
        logits = model(pixels)[0]
        model_ms.value = 1000 * (time.perf_counter() - started)
        shares = np.exp(logits - logits.max())
        reading = Reading(str(logits.argmax()), float(shares.max() / shares.sum()))
        header = {"run": "", "camera": "front", "seq": seq, "time": time.time(), "latency_ms": 0, "model": name}
        frame = Frame(**header, captured_ns=captured_ns, valid=True, attributes={"": reading})
        socket.send(encode("frame/front", frame))
