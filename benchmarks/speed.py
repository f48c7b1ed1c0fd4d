"""Swin-B at 224, from a decoded 1080p frame to a subscriber: roadscene beside its peers, in interleaved rounds.

With DATA it uses the trained Swin-B, adds the INT8 peers and scores every row. Without, the weights are random: on a
machine with a GPU that one command checks and times every back end, and needs no download.
"""

import logging
import multiprocessing
import os
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest.mock import patch

import msgspec
import numpy as np
import peers
import rig
import torch
import torch.utils.flop_counter
from trained_swin_b import bdd_split, prepared, trained_bundle

from roadscene.core.errors import RoadsceneError
from roadscene.core.settings import load_settings
from roadscene.core.storage import remove
from roadscene.data import rendered_drive
from roadscene.data.examples import label_matrix
from roadscene.data.metrics import accuracies
from roadscene.engines.backend import GPU_NAMES, NAMES
from roadscene.engines.timing import Latency, runnable, timed
from roadscene.export.bundle import write_bundle
from roadscene.models import manifest as files
from roadscene.models.backbone import new_network
from roadscene.models.checkpoint import Extras, save_checkpoint
from roadscene.models.manifest import ModelFolder
from roadscene.models.prepare import prepare
from roadscene.models.schema import Schema
from roadscene.runtime.diagnostics.bench import serve_daemon, stopwatch
from roadscene.train import familiar
from roadscene.train.settings import TrainSettings

ROUNDS, FRAMES = 12, 100 if peers.ON_GPU else 8
DSI = rig.HERE.parent / "configs" / "dsi.toml"
OUR_BACKENDS = GPU_NAMES if peers.ON_GPU else NAMES
RESULTS = f"speed-{torch.cuda.get_device_name().replace(' ', '-').lower()}" if peers.ON_GPU else "speed"


def swin_b(data: Path | None) -> ModelFolder:
    return trained_bundle(data) if data else with_random_weights("swin-b", rig.SWIN_B)


def with_random_weights(name: str, architecture: str) -> ModelFolder:
    out = rig.WORK / f"{name}-random"
    if (out / "model.json").exists():
        return ModelFolder(out)
    torch.manual_seed(0)
    network = new_network(architecture, Schema.of(load_settings(TrainSettings, DSI).schema), pretrained=False)
    probes = np.zeros((0, *network.architecture.feature_shape), np.float32)
    pooled = np.random.default_rng(0).normal(size=(200, probes.shape[2])).astype(np.float32)
    familiarity = familiar.fit(pooled[:150], pooled[150:])  # so that its cost is timed too
    extras = Extras(contents={files.FAMILIARITY: familiarity.as_file()})
    return write_bundle(save_checkpoint(network, probes, rig.WORK / name, extras), out)


def unqualified(bundle: ModelFolder) -> ModelFolder:
    """As a user's own model is before `export --check`."""
    remove(out := rig.WORK / "swin-b-unqualified")
    shutil.copytree(bundle.path, out, copy_function=os.link)
    return ModelFolder.seal(out, msgspec.structs.replace(bundle.manifest, int8_loss={}), [])


def our_rows(bundle: ModelFolder, batch: int = 1) -> dict[str, tuple[ModelFolder, str, Callable]]:
    """By title: the bundle, the back end, and a function from prepared frames to probabilities."""
    rows, choices = {}, [(bundle, OUR_BACKENDS)]
    if not peers.ON_GPU:
        choices.append((unqualified(bundle), ["openvino"]))
    for model, names in choices:
        for backend, tip in runnable(model, names, batch):
            rows[f"roadscene, {backend}"] = model, backend.name, tip.probabilities
    return rows


def peer_names(data: Path | None) -> list[str]:
    return [name for name in peers.peers() if data or "NNCF" not in name]


def accuracy(data: Path | None) -> None:
    """On BDD100K's test split, from the same prepared frames. The peers in FP32 share the score of our FP32."""
    if data is None:
        return
    bundle, test = swin_b(data), bdd_split(data, "test")
    frames, labels = prepared(test), label_matrix(test, bundle.schema)

    def score(name: str, model: Callable[[np.ndarray], np.ndarray]) -> None:
        outputs = np.concatenate([np.array(model(frame)) for frame in frames])
        rig.record(f"{RESULTS}-accuracy", name, accuracies(bundle.schema, outputs, labels))

    for name, (_, _, model) in our_rows(bundle).items():
        score(name, lambda frame, model=model: model(frame[None]))
    for name in peer_names(data):
        if not name.endswith("(fp32)"):
            model = peers.peers()[name](bundle.path, data, 1)
            score(name, lambda frame, model=model: model(peers.normalised([frame])))


def side_by_side(data: Path | None) -> None:
    bundle = swin_b(data)
    ours, frame = our_rows(bundle), prepare(rendered_drive.render(1), 224)[None]
    if any(name.startswith("stock ONNX") for name in peer_names(data)):
        peers.stock_onnx(bundle.path, 1)
    model_ms = multiprocessing.get_context("spawn").Value("d")
    servers = {name: partial(serve_daemon, str(model.path), backend, 1) for name, (model, backend, _) in ours.items()}
    servers |= {name: partial(peers.serve, name, bundle.path, data, model_ms) for name in peer_names(data)}
    whole, model_only = defaultdict(list), defaultdict(list)
    with ExitStack() as stack:
        stopwatches = {}
        with ThreadPoolExecutor(max(os.cpu_count() // 4, 1)) as pool:  # some take minutes to compile
            starting = {name: pool.submit(stack.enter_context, stopwatch(serve)) for name, serve in servers.items()}
        for name, started in starting.items():
            try:
                stopwatches[name] = started.result()
            except RoadsceneError as error:
                print(f"{name} does not run here: {error}")
        for _ in range(ROUNDS):
            for name, time_frame in stopwatches.items():
                time.sleep(0.3)  # for the threads of the one before to stop spinning
                time_frame()
                for _ in range(FRAMES):
                    whole[name].append(time_frame())
                    if name not in ours:
                        model_only[name].append(model_ms.value)
                if name in ours:
                    model_only[name] += timed(partial(ours[name][2], frame), FRAMES + 1)[1:]
    for name in stopwatches:
        figures = {"end_to_end": Latency.of(whole[name]), "model_only": Latency.of(model_only[name])}
        rig.record(RESULTS, name, msgspec.to_builtins(figures))


def batch_of_eight(data: Path | None) -> None:
    """On a GPU. A CPU gains nothing from a batch."""
    if peers.ON_GPU:
        model_alone("batch-8", swin_b(data), data, batch=8)


def swin_t(_: Path | None) -> None:
    """On a GPU, where widths that are no powers of two could slow our kernels."""
    if peers.ON_GPU:
        model_alone("swin-t", with_random_weights("swin-t", rig.SWIN_T), None, batch=1)


def model_alone(title: str, bundle: ModelFolder, data: Path | None, batch: int) -> None:
    images = [rendered_drive.render(second) for second in range(batch)]
    frames = np.stack([prepare(image, 224) for image in images])
    pixels = peers.normalised(images).astype(np.float16)
    runs = {name: partial(model, frames) for name, (_, _, model) in our_rows(bundle, batch).items()}
    for name in peer_names(data):
        try:
            runs[name] = partial(peers.peers()[name](bundle.path, data, batch), pixels)
        except (RoadsceneError, ImportError, RuntimeError) as error:
            print(f"{name} does not run here: {error}")
    times = defaultdict(list)
    for _ in range(ROUNDS):
        for name, run in runs.items():
            times[name] += timed(run, FRAMES + 1)[1:]
    for name in runs:
        rig.record(f"{RESULTS}-{title}", name, msgspec.to_builtins(Latency.of(times[name])))


def first_start(data: Path | None) -> None:
    """From starting the daemon's process to its first labels, with nothing compiled or tuned before."""
    serve = partial(serve_daemon, str(swin_b(data).path), "auto", 1)
    with tempfile.TemporaryDirectory() as empty, patch.dict(os.environ, XDG_CACHE_HOME=empty, TRITON_CACHE_DIR=empty):
        started = time.monotonic()
        with stopwatch(serve):
            rig.record(f"{RESULTS}_more", "first start", {"seconds": time.monotonic() - started})


def cameras(data: Path | None) -> None:
    for count in (1, 4, 8):
        with stopwatch(partial(serve_daemon, str(swin_b(data).path), "auto", count), count) as time_frame:
            latency = Latency.of([time_frame() for _ in range(2 * FRAMES)])
        rig.record(f"{RESULTS}_more", f"{count} cameras", msgspec.to_builtins(latency))


def floor(data: Path | None) -> None:
    """What arithmetic and memory alone would take, from the best rates that this machine shows."""
    device, network = peers.machine.device(), peers.StockModel(swin_b(data).path)
    with torch.utils.flop_counter.FlopCounterMode(display=False) as counter, torch.no_grad():
        network(torch.zeros(1, 3, 224, 224))
    parts = (network.network.trunk, network.network.tip)
    weights = sum(parameter.numel() for part in parts for parameter in part.parameters())
    wait = torch.cuda.synchronize if peers.ON_GPU else lambda: None
    square = torch.ones(2048, 2048, dtype=torch.float16 if peers.ON_GPU else torch.int8, device=device)
    multiply, block = torch.mm if peers.ON_GPU else torch._int_mm, torch.ones(64 << 20, device=device)
    operation_ms = min(timed(lambda: (multiply(square, square), wait()), 10)) / (2 * 2048**3)
    byte_ms = min(timed(lambda: (block.sum(), wait()), 10)) / block.nbytes
    figures = {"operations": counter.get_total_flops(), "weights": weights}
    figures["arithmetic_ms"] = operation_ms * figures["operations"]
    figures["memory_ms"] = byte_ms * weights * square.element_size()
    rig.record(f"{RESULTS}_more", "floor", figures)


PARTS = {part.__name__: part for part in (accuracy, side_by_side, batch_of_eight, swin_t, first_start, cameras, floor)}

if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    arguments = rig.arguments(__doc__, PARTS, data=None)
    for part in arguments.only:
        PARTS[part](arguments.data)
