"""Swin-B at 224, batch 1, from a decoded 1080p frame to a subscriber: roadscene beside its peers, rounds interleaved.

On a machine with a GPU this one command checks and times every back end. It needs no data.
"""

import logging
import multiprocessing
import time
from collections import defaultdict
from contextlib import ExitStack
from functools import partial

import msgspec
import numpy as np
import peers
import rig
import torch
import torch.utils.flop_counter

from roadscene.core.errors import RoadsceneError
from roadscene.core.settings import load_settings
from roadscene.data import rendered_drive
from roadscene.engines.backend import NAMES
from roadscene.engines.timing import Latency, runnable, timed
from roadscene.export.bundle import measure_ranges, with_int8, write_bundle
from roadscene.models.backbone import new_network
from roadscene.models.checkpoint import save_checkpoint
from roadscene.models.manifest import ModelFolder
from roadscene.models.prepare import prepare
from roadscene.models.schema import Schema
from roadscene.runtime.diagnostics.bench import serve_daemon, stopwatch
from roadscene.train.settings import TrainSettings

ROUNDS, FRAMES = 12, 100 if peers.ON_GPU else 10
DSI = rig.HERE.parent / "configs" / "dsi.toml"


def swin_b_bundle() -> ModelFolder:
    """Random weights and the DSI schema. They have no accuracy to lose, so INT8 is marked as qualified."""
    out = rig.WORK / "swin-b-int8"
    if (out / "ranges.safetensors").exists():
        return ModelFolder(out)
    torch.manual_seed(0)
    network = new_network(rig.SWIN_B, Schema.of(load_settings(TrainSettings, DSI).schema), pretrained=False)
    probes = np.zeros((0, *network.architecture.feature_shape), np.float32)
    bundle = write_bundle(save_checkpoint(network, probes, rig.WORK / "swin-b"), out)
    ranges = measure_ranges(bundle, [prepare(rendered_drive.render(second), 224) for second in range(1, 12, 3)])
    return with_int8(bundle, ranges, {"openvino": 0, "onnxruntime_cpu": 0})


def side_by_side() -> None:
    bundle, frame = swin_b_bundle(), prepare(rendered_drive.render(1), 224)[None]
    peers.stock_onnx()
    model_ms = multiprocessing.get_context("spawn").Value("d")
    whole, model_only = defaultdict(list), defaultdict(list)
    ours = {f"roadscene, {backend}": (backend, tip) for backend, tip in runnable(bundle, NAMES)}
    servers = {name: partial(serve_daemon, str(bundle.path), b.name, 1) for name, (b, _) in ours.items()}
    with ExitStack() as stack:
        watches = {}
        for name, serve in (servers | {name: partial(peers.serve, name, model_ms) for name in peers.PEERS}).items():
            try:
                watches[name] = stack.enter_context(stopwatch(serve))
            except RoadsceneError as error:
                print(f"{name} does not run here: {error}")
        for _ in range(ROUNDS):
            for name, time_frame in watches.items():
                time.sleep(0.3)  # for the threads of the one before to stop spinning
                time_frame()
                for _ in range(FRAMES):
                    whole[name].append(time_frame())
                    model_only[name] += [] if name in ours else [model_ms.value]
                if name in ours:
                    backend, tip = ours[name]
                    model_only[name] += timed(lambda b=backend, tip=tip: tip(b.trunk(frame)), FRAMES + 1)[1:]
    for name in watches:
        figures = {"end_to_end": Latency.of(whole[name]), "model_only": Latency.of(model_only[name])}
        rig.record("speed", name, msgspec.to_builtins(figures))


def cameras() -> None:
    for count in (1, 4, 8):
        with stopwatch(partial(serve_daemon, str(swin_b_bundle().path), "auto", count), count) as time_frame:
            latency = Latency.of([time_frame() for _ in range(2 * FRAMES)])
        rig.record("speed_more", f"{count} cameras", msgspec.to_builtins(latency))


def floor() -> None:
    """What arithmetic and memory alone would take, from the best rates that this machine shows."""
    device, network = peers.machine.device(), peers.stock_model()
    with torch.utils.flop_counter.FlopCounterMode(display=False) as counter, torch.no_grad():
        network(torch.zeros(1, 3, 224, 224))
    weights = sum(parameter.numel() for parameter in network.parameters())
    wait = torch.cuda.synchronize if peers.ON_GPU else lambda: None
    square = torch.ones(2048, 2048, dtype=torch.float16 if peers.ON_GPU else torch.int8, device=device)
    multiply, block = torch.mm if peers.ON_GPU else torch._int_mm, torch.ones(64 << 20, device=device)
    operations_ms = min(timed(lambda: (multiply(square, square), wait()), 10)) / (2 * 2048**3)
    byte_ms = min(timed(lambda: (block.sum(), wait()), 10)) / block.nbytes
    figures = {"operations": counter.get_total_flops(), "weights": weights}
    figures["arithmetic_ms"] = operations_ms * figures["operations"]
    figures["memory_ms"] = byte_ms * weights * square.element_size()
    rig.record("speed_more", "floor", figures)


PARTS = {"side_by_side": side_by_side, "cameras": cameras, "floor": floor}

if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    for part in rig.arguments(__doc__, PARTS, data=False).only:
        PARTS[part]()
