"""Bundles and back ends."""

import itertools
import json
import shutil
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from msgspec.structs import replace
from safetensors.numpy import load_file
from support import TINY, as_json, picture, roadscene

from roadscene.core.errors import RoadsceneError
from roadscene.engines import cache
from roadscene.engines.backend import CPU_NAMES, NAMES, Backend
from roadscene.engines.choice import open_backend
from roadscene.engines.cpu import lacks_vnni
from roadscene.engines.engine import Part, UnavailableError
from roadscene.engines.onnx_graph import trunk_graph
from roadscene.engines.tensorrt_engine import _use_timing_cache, build_engine, takes_layer_norm
from roadscene.export import command as export_command
from roadscene.export import int8_check
from roadscene.export.bundle import measure_ranges, with_int8, write_bundle
from roadscene.models import manifest as files
from roadscene.models.checkpoint import load_network, load_probes, save_checkpoint
from roadscene.models.manifest import ModelFolder
from roadscene.models.network import SceneNet
from roadscene.models.prepare import prepare
from roadscene.models.reference import Reference
from roadscene.models.schema import Schema

FRAMES = np.stack([prepare(picture(road, seed=n), 64) for n, road in enumerate(("red", "green", "blue"))])


def expected(model, frames):
    network = load_network(model)
    with torch.no_grad():
        return network.tip.probabilities(network(torch.from_numpy(frames)).logits).numpy()


def run_graph(graph, inputs):
    import onnxruntime

    session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
    return session.run(None, {session.get_inputs()[0].name: inputs})[0]


def opened(name, model, **how):
    try:
        return open_backend(name, model, **how)
    except UnavailableError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("cameras", [1, 2])
def test_three_images_in_a_batch_get_three_right_answers(bundle, name, cameras):
    backend, tip = opened(name, ModelFolder(bundle), cameras=cameras)
    tolerance = 0.02 if backend.precision == "fp16" else 1e-4
    np.testing.assert_allclose(tip(backend.trunk(FRAMES)), expected(ModelFolder(bundle), FRAMES), atol=tolerance)


def test_the_stored_graphs_take_any_batch(bundle):
    for name in (files.TRUNK_GRAPH, files.TIP_GRAPH):
        onnx.checker.check_model(bundle / name, full_check=True)
    probs = run_graph(bundle / files.TIP_GRAPH, run_graph(bundle / files.TRUNK_GRAPH, FRAMES))
    np.testing.assert_allclose(probs, expected(ModelFolder(bundle), FRAMES), atol=1e-4)


@pytest.mark.parametrize(("size", "window"), [(224, 7), (384, 12)])
def test_the_graph_is_timms_at_each_size_with_strong_position_biases(size, window):
    torch.manual_seed(0)
    architecture = replace(TINY, size=size, window=window)
    trunk = SceneNet(architecture, Schema.of({"a": "xy"})).trunk.eval().requires_grad_(False)
    for name, value in trunk.named_parameters():
        if "norm" in name or "position_bias" in name:
            value += 0.5 * torch.randn_like(value)
    frames = torch.randint(0, 256, (2, size, size, 3), dtype=torch.uint8)
    graph = trunk_graph({name: value.numpy() for name, value in trunk.state_dict().items()}, architecture)
    np.testing.assert_allclose(run_graph(graph.SerializeToString(), frames.numpy()), trunk(frames)[0], atol=1e-4)


def test_a_size_setting_is_refused_by_name(table, tmp_path):
    (tmp_path / "c.toml").write_text("size = 384")
    assert (
        "unknown key 'size'"
        in roadscene("train", table, "--out", tmp_path / "o", "--config", tmp_path / "c.toml", ok=False).stderr
    )


@pytest.mark.parametrize("layer_norm_operator", [True, False])
def test_black_white_and_glare_stay_finite_and_close_in_fp16(bundle, layer_norm_operator):
    """ONNX's reference evaluator keeps each tensor in the type that the graph states."""
    from onnx.reference import ReferenceEvaluator

    model, reference = ModelFolder(bundle), Reference.load(bundle / files.REFERENCE)
    graphs = [Part(model, name, "fp16", 1).half_graph(layer_norm_operator) for name in ("trunk", "tip")]
    assert all((b"LayerNormalization" in graph) == layer_norm_operator for graph in graphs)
    trunk, tip = map(ReferenceEvaluator, graphs)
    assert {0, 255} <= {frame.mean() for frame in reference.frames}
    assert 0 < reference.feature_error(trunk.run(None, {"frames": reference.frames})[0]) < 0.01
    result = tip.run(None, {"features": np.pad(reference.features, [(0, 0), (0, 1), (0, 0)])})[0]  # with no alignment
    assert reference.probability_error(result[:, : sum(model.schema.sizes)]) < 0.01


def test_tensorrt_before_10_6_gets_no_layer_norm_operator():
    versions = [SimpleNamespace(__name__="tensorrt", __version__=v) for v in ("10.3.0", "10.6.0.26", "10.13.3", "11.1")]
    assert list(map(takes_layer_norm, versions)) == [False, True, True, True]


def test_a_timing_cache_that_is_refused_gives_way_to_an_empty_one():
    """With a stand-in for the builder's config, since TensorRT for RTX has no timing cache."""
    config = SimpleNamespace(create_timing_cache=lambda blob: [blob], set_timing_cache=lambda c, _: c != [b"stale"])
    assert [_use_timing_cache(config, blob) for blob in (b"good", b"stale")] == [[b"good"], [b""]]


@pytest.mark.parametrize(("part", "batch", "operator"), [("trunk", 1, False), ("trunk", 4, True), ("tip", 1, True)])
def test_nvidias_builder_makes_a_real_engine(bundle, part, batch, operator):
    trt = pytest.importorskip("tensorrt_rtx")
    graph = Part(ModelFolder(bundle), part, "fp16", batch).half_graph(operator)
    assert len(build_engine(trt, graph, batch)[0]) > len(graph) / 2
    with pytest.raises(RoadsceneError, match="could not read the graph"):
        build_engine(trt, graph[:1000], batch)


@pytest.mark.parametrize("name", ["openvino", "onnxruntime_cpu"])
def test_other_weights_under_the_same_name_get_no_stale_engine(checkpoint, tmp_path, name):
    network, results = load_network(ModelFolder(checkpoint)).requires_grad_(False), []
    for _ in range(2):
        source = save_checkpoint(network, load_probes(ModelFolder(checkpoint)), tmp_path / "checkpoint")
        backend, tip = opened(name, write_bundle(source, tmp_path / "bundle"))
        results.append(tip(backend.trunk(FRAMES)))
        np.testing.assert_allclose(results[-1], expected(source, FRAMES), atol=1e-4)
        network.trunk.merge.reduction.weight.neg_()
        network.tip.heads[1].weight.neg_()
    assert np.abs(results[0] - results[1]).max() > 0.1


def test_a_damaged_cache_entry_is_built_again():
    assert cache.cached(lambda: b"first", "key") == cache.cached(lambda: b"second", "key") == b"first"
    cache._path(("key",)).write_bytes(bytes(37))
    assert cache.cached(lambda: b"third", "key") == b"third"


@pytest.fixture
def copy(bundle, tmp_path):
    return shutil.copytree(bundle, tmp_path / "bundle")


@pytest.mark.parametrize("field", ["features", "probs"])
def test_an_engine_that_strays_from_the_reference_is_refused(copy, field):
    reference = Reference.load(copy / files.REFERENCE)
    reference._replace(**{field: getattr(reference, field) * 0.9}).save(copy / files.REFERENCE)
    with pytest.raises(RoadsceneError, match="strays from the FP32 reference"):
        open_backend("auto", ModelFolder.seal(copy, ModelFolder(copy).manifest, [files.REFERENCE]))


@pytest.mark.parametrize("name", [files.MANIFEST, files.TRUNK_GRAPH, files.TIP_GRAPH, files.REFERENCE])
@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: bytes(len(b)), lambda b: b[: len(b) // 2]])
def test_a_damaged_file_is_named(copy, name, damage):
    (copy / name).write_bytes(damage((copy / name).read_bytes()))
    with pytest.raises(RoadsceneError, match=name):
        open_backend("onnxruntime_cpu", ModelFolder(copy))


@pytest.mark.parametrize(("change", "cause"), [({"format": 99}, "format 99"), ({"files": {"../x": ""}}, "damaged")])
def test_a_newer_format_or_a_file_outside_is_refused(copy, change, cause):
    (copy / files.MANIFEST).write_text(json.dumps(json.loads((copy / files.MANIFEST).read_text()) | change))
    with pytest.raises(RoadsceneError, match=cause):
        ModelFolder(copy)


def test_a_back_end_that_was_asked_for_runs_or_is_refused(bundle, clip, tmp_path):
    if torch.cuda.is_available():
        pytest.skip("this machine has a GPU")
    for name in ("tensorrt", "onnxruntime_cuda"):
        words = ["run", "--source", clip, "--model", bundle, "--state", tmp_path, "--publish", "tcp://127.0.0.1:*"]
        assert f"{name} cannot run here" in roadscene(*words, "--backend", name, ok=False).stderr


def test_int8_is_used_only_once_labelled_images_have_qualified_it(checkpoint, bundle, table, tmp_path):
    assert Backend("onnxruntime_cpu", ModelFolder(bundle)).precision == "fp32"
    roadscene("export", checkpoint, "--out", tmp_path / "checked", "--check", table)
    scores = as_json("eval", tmp_path / "checked", table, "--backend", "onnxruntime_cpu")
    assert scores["backend"] == "onnxruntime_cpu (int8)" and scores["attributes"]["road"]["accuracy"] > 0.95
    export_command.export(ModelFolder(tmp_path / "checked"), tmp_path / "again")
    again = ModelFolder(tmp_path / "again")
    assert Backend("onnxruntime_cpu", again).precision == "int8" and again.identity == ModelFolder(checkpoint).identity
    assert load_file(again.file(files.RANGES)).keys() == load_file(tmp_path / "checked" / files.RANGES).keys()


@pytest.mark.parametrize("name", CPU_NAMES)
def test_int8_holds_where_the_residual_stream_is_large(checkpoint, tmp_path, name):
    """A trained Swin-B's reaches 1,350. An offset that every norm takes out again would swamp bfloat16."""
    if name == "openvino" and lacks_vnni():
        pytest.skip("without VNNI, OpenVINO runs in FP32")
    network = load_network(ModelFolder(checkpoint)).requires_grad_(False)
    network.trunk.stages[2].blocks[0].attn.proj.bias += 100
    source = save_checkpoint(network, load_probes(ModelFolder(checkpoint)), tmp_path / "checkpoint")
    bundle = write_bundle(source, tmp_path / "bundle")
    backend, _ = opened(name, with_int8(bundle, measure_ranges(bundle, FRAMES), {name: 0}))
    reference = Reference.load(bundle.file(files.REFERENCE))
    assert backend.precision == "int8" and reference.feature_error(backend.trunk(reference.frames)) < 0.1


def test_int8_that_loses_accuracy_is_not_used(checkpoint, table, tmp_path, monkeypatch):
    real = int8_check.accuracies
    losses = itertools.chain([0], itertools.repeat(0.006))
    monkeypatch.setattr(int8_check, "accuracies", lambda *how: real(*how) | {"road": 1 - next(losses)})
    export_command.export(ModelFolder(checkpoint), tmp_path / "b", check=[table])
    assert ModelFolder(tmp_path / "b").manifest.int8_loss["onnxruntime_cpu"] == 0.6
    assert Backend("onnxruntime_cpu", ModelFolder(tmp_path / "b")).precision == "fp32"
