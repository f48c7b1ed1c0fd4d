"""The files of a bundle, and of an updated tip."""

from collections.abc import Iterable
from pathlib import Path

import cv2
import numpy as np
import torch
from msgspec.structs import replace
from safetensors.numpy import load_file, save

from ..core.storage import write_atomic
from ..data import rendered_drive
from ..engines.onnx_graph import OnnxOps, layer_inputs_graph, tip_graph, trunk_graph
from ..engines.quantise import BOUND_PAIRS
from ..models import manifest as files
from ..models.averages import Averages
from ..models.checkpoint import Extras, load_network, load_probes, save_checkpoint, save_weights
from ..models.familiarity import Alignment, Familiarity
from ..models.manifest import Architecture, Manifest, ModelFolder
from ..models.network import Tip
from ..models.prepare import prepare
from ..models.reference import Reference

CARRIED_OVER = (files.RETENTION, files.TEACHER, files.REMEMBERED)  # for as long as the blocks stay the same
_REFERENCE_PROBES = 4


def write_bundle(model: ModelFolder, out: Path, extras: Extras | None = None) -> ModelFolder:
    """The checkpoint with its FP32 graphs and reference outputs. INT8, a retention set and a teacher carry over."""
    network, probes = load_network(model), load_probes(model)
    checkpoint = save_checkpoint(network, probes, out, extras or Extras.of(model))
    graph = trunk_graph(load_file(out / files.TRUNK_WEIGHTS), model.architecture)
    write_atomic(out / files.TRUNK_GRAPH, graph.SerializeToString())
    frames = _reference_frames(model.architecture.size)
    with torch.no_grad():
        features = np.concatenate([network.trunk(torch.from_numpy(frames))[0].numpy(), probes[:_REFERENCE_PROBES]])
    written = [files.TRUNK_GRAPH, *_write_tip_graph(network.tip, model.architecture, frames, features, out)]
    for name in CARRIED_OVER:
        if model.has(name) and not checkpoint.has(name):
            write_atomic(out / name, model.file(name).read_bytes())
            written.append(name)
    bundle = ModelFolder.seal(out, replace(checkpoint.manifest, kind="bundle", origin=model.identity), written)
    if model.has(files.RANGES):
        return with_int8(bundle, load_file(model.file(files.RANGES)), model.manifest.int8_loss)
    return bundle


def write_tip(
    tip: Tip,
    factory: ModelFolder,
    out: Path,
    familiarity: Familiarity | None,
    alignment: Alignment,
    averages: Averages | None = None,
) -> ModelFolder:
    save_weights(tip, out / files.TIP_WEIGHTS)
    frames, features, _ = Reference.load(factory.file(files.REFERENCE))
    written = _write_tip_graph(tip.cpu().eval(), factory.architecture, frames[:0], features, out)
    if familiarity:
        write_atomic(out / files.FAMILIARITY, familiarity.as_file())
        write_atomic(out / files.ALIGNMENT, save(alignment))
        written += [files.FAMILIARITY, files.ALIGNMENT]
    if averages:
        write_atomic(out / files.AVERAGES, averages.as_file())
        written.append(files.AVERAGES)
    manifest = Manifest(kind="tip", architecture=factory.architecture, schema=factory.schema)
    return ModelFolder.seal(out, manifest, [files.TIP_WEIGHTS, *written])


def with_int8(bundle: ModelFolder, ranges: dict[str, np.ndarray], loss: dict[str, float]) -> ModelFolder:
    graph = trunk_graph(load_file(bundle.file(files.TRUNK_WEIGHTS)), bundle.architecture, OnnxOps(ranges=ranges))
    write_atomic(bundle.path / files.TRUNK_INT8_GRAPH, graph.SerializeToString())
    write_atomic(bundle.path / files.RANGES, save(ranges))
    manifest = replace(bundle.manifest, int8_loss=loss)
    return ModelFolder.seal(bundle.path, manifest, [files.TRUNK_INT8_GRAPH, files.RANGES])


def measure_ranges(bundle: ModelFolder, frames: Iterable[np.ndarray]) -> dict[str, np.ndarray]:
    """The low, high and mean of each channel that enters each linear layer, on these frames and the reference's."""
    import onnxruntime

    graph = layer_inputs_graph(load_file(bundle.file(files.TRUNK_WEIGHTS)), bundle.architecture)
    session = onnxruntime.InferenceSession(graph.SerializeToString(), providers=["CPUExecutionProvider"])
    seen: dict[str, list[np.ndarray]] = {output.name: [] for output in session.get_outputs()}
    for frame in (*frames, *_reference_frames(bundle.architecture.size)):
        for name, value in zip(seen, session.run(None, {"frames": frame[None]})):
            tokens = np.asarray(value)[0]
            seen[name].append(np.stack([tokens.min(0), tokens.max(0), tokens.mean(0)]))
    ranges = {BOUND_PAIRS: np.ones(1, np.float32)}
    for name, by_frame in seen.items():
        lows, highs, means = np.stack(by_frame, 1)  # each [frames, channels]
        ranges[name] = np.stack([lows.min(0), highs.max(0), means.mean(0)])
    return ranges


def _write_tip_graph(
    tip: Tip, architecture: Architecture, frames: np.ndarray, features: np.ndarray, out: Path
) -> list[str]:
    graph = tip_graph(load_file(out / files.TIP_WEIGHTS), architecture, tip.schema)
    write_atomic(out / files.TIP_GRAPH, graph.SerializeToString())
    with torch.no_grad():
        probs = tip.probabilities(tip(torch.from_numpy(features)).logits).numpy()
    Reference(frames, features, probs).save(out / files.REFERENCE)
    return [files.TIP_GRAPH, files.REFERENCE]


def _reference_frames(size: int) -> np.ndarray:
    """Day and night, then the extremes that overflow low precision: glare, black and white."""
    day, night = rendered_drive.render(0), rendered_drive.render(rendered_drive.DURATION_S)
    height, width = night.shape[:2]
    glare = cv2.circle(night.copy(), (width // 2, height // 3), height // 3, (255, 255, 255), -1)
    return np.stack([prepare(frame, size) for frame in (day, night, glare, np.zeros_like(day), np.full_like(day, 255))])
