"""Microsoft's trained Swin-B: against transformers' own output, in FP32 and FP16, and on a clip over RTSP."""

import random
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import rig
import torch
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from torch.nn import functional
from vehicle import running

from roadscene.data.examples import Example, label_matrix, read_examples
from roadscene.data.images import read_image
from roadscene.data.metrics import accuracies
from roadscene.engines.backend import Backend
from roadscene.engines.engine import Part
from roadscene.models.backbone import new_network
from roadscene.models.manifest import ModelFolder
from roadscene.models.prepare import PIXEL_MEAN, PIXEL_STD, prepare
from roadscene.models.schema import Schema
from roadscene.runtime.client import Subscriber

TRAINING_IMAGES = 2000
CALIBRATION_IMAGES = 200
COMPARED_IMAGES = 16
LISTEN_S = 7  # the clip lasts nine


def bdd_split(data: Path, name: str) -> list[Example]:
    return [example for example in read_examples(data / "bdd100k.csv") if example.split == name]


def prepared(examples: list[Example]) -> np.ndarray:
    return np.stack([prepare(read_image(example.path), 224) for example in examples])


def trained_bundle(data: Path) -> ModelFolder:
    """The tip learns part of the training split. The validation split qualifies INT8."""
    train = random.Random(0).sample(bdd_split(data, "train"), TRAINING_IMAGES)
    val = bdd_split(data, "val")
    table = rig.table("swin-b-training", train + val[:CALIBRATION_IMAGES])
    classes = rig.HERE.parent / "configs" / "bdd100k.toml"
    checkpoint = rig.made("swin-b-bdd", "refine", rig.TRAINED_SWIN_B, table, "--epochs", 4, "--config", classes)
    return ModelFolder(rig.made("swin-b-bdd-bundle", "export", checkpoint, "--check", rig.table("swin-b-check", val)))


def against_transformers(data: Path) -> None:
    from transformers import SwinModel

    frames = torch.from_numpy(prepared(bdd_split(data, "val")[:COMPARED_IMAGES]))
    pixels = (frames.flip(-1) - torch.tensor(PIXEL_MEAN)) / torch.tensor(PIXEL_STD)
    network = new_network(rig.TRAINED_SWIN_B, Schema.of({"any": "ab"})).eval()
    with torch.no_grad():
        theirs = SwinModel.from_pretrained(rig.TRAINED_SWIN_B)(pixels.permute(0, 3, 1, 2)).last_hidden_state
        features = network.trunk(frames)[0].unflatten(1, (7, 7))
        ours = network.tip.norm(network.tip.blocks(features)).flatten(1, 2)
    figures = {"images": COMPARED_IMAGES, "largest value": float(theirs.abs().max())}
    rig.record("trained_swin_b", "transformers", figures | {"largest difference": f"{(ours - theirs).abs().max():.1e}"})


class RoundedGraph:
    """Runs an ONNX graph with each result rounded to the type that the graph states, as a GPU would store it.

    CPU runtimes keep FP32 between operators, which would hide an overflow. Products add up in FP32, as on tensor cores.
    """

    def __init__(self, graph: bytes) -> None:
        self.largest = 0.0  # of any FP16 result
        functions = {"MatMul": torch.matmul, "Add": torch.add, "Mul": torch.mul, "Div": torch.div, "Erf": torch.erf}
        functions["Softmax"] = lambda x, axis: x.softmax(axis)
        functions["LayerNormalization"] = lambda x, scale, shift, epsilon, **_: functional.layer_norm(
            x, scale.shape, scale, shift, epsilon
        )
        functions["Cast"] = lambda x, **_: x
        operators = [self._operator(name, function) for name, function in functions.items()]
        self._evaluator = ReferenceEvaluator(graph, new_ops=operators)

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        return self._evaluator.run(None, {self._evaluator.input_names[0]: inputs})[0]

    def _operator(self, name: str, function: Callable[..., torch.Tensor]) -> type[OpRun]:
        """NumPy's own FP16 arithmetic would take minutes an image."""

        def run(_: OpRun, *inputs: np.ndarray, **attributes: object) -> tuple[np.ndarray]:
            result = function(*(torch.tensor(x).float() for x in inputs), **attributes)
            in_fp16 = attributes["to"] == onnx.TensorProto.FLOAT16 if name == "Cast" else inputs[0].dtype == np.float16
            if not in_fp16:
                return (result.numpy(),)
            self.largest = max(self.largest, float(result.max()), -float(result.min()))
            return (result.half().numpy(),)

        return type(name, (OpRun,), {"op_domain": "", "_run": run})


def in_fp16(data: Path) -> None:
    """Beside FP32, on the test split. speed.py scores INT8 there."""
    bundle, test = trained_bundle(data), bdd_split(data, "test")
    frames, labels = prepared(test), label_matrix(test, bundle.schema)
    fp32 = Backend("openvino", bundle, precision="fp32").load_tip(bundle)
    trunk, tip = (RoundedGraph(Part(bundle, part, "fp16", 1).half_graph()) for part in ("trunk", "tip"))
    exact = fp32.probabilities(frames)
    rounded = np.concatenate([tip(trunk(frames[start : start + 5])) for start in range(0, len(frames), 5)])

    def figures(probs: np.ndarray) -> dict[str, object]:
        same = [probs[:, own].argmax(1) == exact[:, own].argmax(1) for own in bundle.schema.columns.values()]
        return {
            "accuracy": accuracies(bundle.schema, probs, labels),
            "same answers": float(np.mean(same)),
            "largest change in probability": float(np.abs(probs - exact).max()),
        }

    rig.record("trained_swin_b", "FP32", figures(exact))
    largest = max(trunk.largest, tip.largest)
    rig.record("trained_swin_b", "FP16, simulated", figures(rounded) | {"largest_value": largest})


def over_rtsp(data: Path) -> None:
    """A real clip as H.264 from GStreamer's RTSP server, through the daemon on this Python, to a subscriber."""
    clip, scenes = data / "videos" / "highway_540p.mp4", []
    serve = ["/usr/bin/python3", rig.HERE.parent / "tests" / "rtsp_server.py", "--clip", clip]
    with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = f"rtsp://127.0.0.1:{int(server.stdout.readline())}/road"
            with (
                running(trained_bundle(data).path, address) as (vehicle, _),
                Subscriber(vehicle.endpoint) as subscriber,
            ):
                until = time.monotonic() + LISTEN_S
                while (left_s := until - time.monotonic()) > 0:
                    if (scene := subscriber.receive(left_s)) and scene.valid:
                        scenes.append(scene)
                status = vehicle.command("status")
        finally:
            server.kill()
    figures = {
        "backend": f"{status['backend']} ({status['precision']})",
        "frames": len({scene.seq for scene in scenes}),
        "dropped": status["cameras"]["front"]["drops"],
        "median latency, ms": statistics.median(scene.latency_ms for scene in scenes),
        "labels": Counter(f"{scene.attribute}={scene.label}" for scene in scenes),
    }
    rig.record("trained_swin_b", f"RTSP, Python {sys.version_info.major}.{sys.version_info.minor}", figures)


PARTS = {"transformers": against_transformers, "bundle": trained_bundle, "fp16": in_fp16, "rtsp": over_rtsp}

if __name__ == "__main__":
    arguments = rig.arguments(__doc__, PARTS)
    for part in arguments.only:
        PARTS[part](arguments.data)
