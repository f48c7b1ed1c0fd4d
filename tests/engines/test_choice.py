"""What `auto` and INT8 do on processors with and without VNNI."""

import itertools
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from safetensors.numpy import load_file
from support import drive, import_table

pytest.importorskip("llvmlite")

from roadscene.core.errors import RoadsceneError
from roadscene.data.examples import read_examples
from roadscene.engines import backend, cache, choice, fused_cpu, timing
from roadscene.engines.engine import UnavailableError
from roadscene.engines.graph import Linear
from roadscene.engines.onnx_graph import trunk_graph
from roadscene.engines.onnx_runtime_graph import OnnxRuntimeOps
from roadscene.engines.quantise import BOUND_PAIRS, quantise
from roadscene.engines.simd.instructions import INSTRUCTION_SETS
from roadscene.export import int8_check
from roadscene.export.bundle import measure_ranges, with_int8, write_bundle
from roadscene.export.command import export
from roadscene.models.manifest import ModelFolder
from roadscene.models.prepare import prepare

FRAMES = np.stack([prepare(drive(road, 1)[0], 64) for road in ("red", "green", "blue")])


@pytest.fixture(scope="module")
def qualified(checkpoint, tmp_path_factory):
    bundle = write_bundle(ModelFolder(checkpoint), tmp_path_factory.mktemp("qualified"))
    return with_int8(bundle, measure_ranges(bundle, FRAMES), {"openvino": 0.01, "onnxruntime_cpu": 0.02})


def with_losses(bundle, losses):
    bundle = ModelFolder(bundle.path)
    bundle.manifest = replace(bundle.manifest, int8_loss=losses)
    return bundle


@given(st.integers(0, 2**32), st.sampled_from([2, 16, 96]), st.booleans())
def test_no_pair_of_int8_products_can_overflow_sixteen_bits(seed, inputs, centred):
    random = np.random.default_rng(seed)
    layer = Linear("any", random.standard_t(2, (inputs, 8)).astype(np.float32), np.zeros(8, np.float32))
    ranges = np.stack([-random.random(inputs), random.random(inputs), np.zeros(inputs)])
    pairs = quantise(layer, ranges, centred, bound_pairs=True).weight.astype(int).reshape(-1, 2, 8)
    assert 255 * pairs.clip(min=0).sum(1).max() < 2**15 and 255 * pairs.clip(max=0).sum(1).min() >= -(2**15)


def test_onnx_runtimes_own_operators_give_what_the_portable_int8_graph_does(qualified):
    import onnxruntime

    ranges = load_file(qualified.file("ranges.safetensors"))
    del ranges[BOUND_PAIRS]
    graph = trunk_graph(load_file(qualified.file("trunk.safetensors")), qualified.architecture, OnnxRuntimeOps(ranges))
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")
    expected, features = (
        onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"]).run(None, {"frames": FRAMES[:1]})[0]
        for source in (qualified.file("trunk.int8.onnx"), graph.SerializeToString())
    )
    assert np.linalg.norm(features - expected) / np.linalg.norm(expected) < 0.02


@pytest.mark.parametrize(
    ("lacks_vnni", "expected"), [(False, ("openvino (int8)", "int8")), (True, ("onnxruntime_cpu (int8)", "fp32"))]
)
def test_without_timings_auto_goes_by_the_instruction_set(qualified, monkeypatch, lacks_vnni, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(choice, "GPU_NAMES", ())
    for module in (backend, choice):
        monkeypatch.setattr(module, "lacks_vnni", lambda: lacks_vnni)
    assert str(choice.open_backend("auto", qualified)[0]) == "fused_cpu (int8)"
    monkeypatch.setitem(sys.modules, "roadscene.engines.fused_cpu", None)  # as where llvmlite is missing
    assert (
        str(choice.open_backend("auto", qualified)[0]),
        backend.Backend("openvino", qualified).precision,
    ) == expected


@pytest.mark.parametrize(
    ("losses", "expected"),
    [
        ({"openvino": 0.1}, True),
        ({"openvino": 0.6, "onnxruntime_cpu": 0.1}, False),
        ({"openvino": 0.1, "fused_cpu": 0.6}, False),
        ({"fused_cpu": 0.1}, True),
        ({}, False),
    ],
)
def test_fused_cpu_goes_by_its_own_check_or_else_by_openvinos(qualified, losses, expected):
    model = with_losses(qualified, losses)
    if expected:
        assert backend.Backend("fused_cpu", model).precision == "int8"
    else:
        with pytest.raises(UnavailableError, match="qualified for INT8"):
            backend.Backend("fused_cpu", model)


@pytest.fixture
def compiled_without_vnni(monkeypatch, tmp_path):
    """The products of each trunk that is compiled, from an empty cache."""
    used, build = [], fused_cpu.trunk_program
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(int8_check, "lacks_vnni", lambda: True)
    monkeypatch.setattr(fused_cpu, "instruction_sets", lambda: INSTRUCTION_SETS[-2:])
    monkeypatch.setattr(fused_cpu, "trunk_program", lambda *given: used.append(given[-1].products) or build(*given))
    return used


@pytest.mark.parametrize(
    ("losses", "products"),
    [
        ({"onnxruntime_cpu": 0.1}, "pairs"),
        ({"onnxruntime_cpu": 0.6}, "widened"),
        ({"onnxruntime_cpu": 0.6, "fused_cpu_pairs": 0.1}, "pairs"),
        ({"onnxruntime_cpu": 0.1, "fused_cpu_pairs": 0.6}, "widened"),
    ],
)
def test_without_vnni_the_coarser_rounding_is_used_only_where_it_has_qualified(
    qualified, compiled_without_vnni, losses, products
):
    for _ in range(2):  # the second time, from the cache
        backend.Backend("fused_cpu", with_losses(qualified, {"openvino": 0.1} | losses))
    assert compiled_without_vnni == [products]


def test_without_vnni_each_rounding_gets_a_check_of_its_own(qualified, table, compiled_without_vnni):
    before = {"openvino": 0.3, "onnxruntime_cpu": 0.2}
    checked = int8_check.with_missing_checks(with_losses(qualified, before), read_examples(table))
    assert compiled_without_vnni == ["widened", "pairs"]
    assert checked.manifest.int8_loss.keys() - before.keys() == {"fused_cpu", "fused_cpu_pairs"}
    assert before.items() <= checked.manifest.int8_loss.items()


@pytest.mark.parametrize(("others_s", "is_kept"), [(0, True), (100, False)])
def test_timings_from_a_busy_machine_are_not_kept(qualified, monkeypatch, others_s, is_kept):
    qualified = with_losses(qualified, {"openvino": 0.1 + others_s})  # a key of its own
    monkeypatch.setattr(timing, "_others_processor_s", itertools.count(step=others_s).__next__)
    timing.rank_backends(qualified)
    assert (cache.recall(*choice.timings_key(qualified)) is not None) == is_kept


def test_a_daemon_on_fused_cpu_swaps_in_an_update_and_imports_no_other_library(start, checkpoint, table, clip, lesson):
    export(ModelFolder(checkpoint), model := start.folder / "int8", retention=[table], check=[table])
    assert ModelFolder(model).manifest.int8_loss.keys() >= {"fused_cpu", "onnxruntime_cpu"}
    prelude = "import sys; sys.modules.update(dict.fromkeys(['torch', 'openvino', 'onnxruntime']))"
    daemon = start(clip, model=model, options=["--loop", "--backend", "fused_cpu"], prelude=prelude).ready()
    assert daemon.frames.first()["attributes"]["road"]["label"] == "red"
    import_table(daemon.state, lesson)
    version = daemon.control.update().version
    assert version.endswith("v1") and daemon.frames.first(lambda message: message["model"] == version)["valid"]
    status = daemon.control.status()
    assert (status.backend, status.precision, status.troubles) == ("fused_cpu", "int8", {})


@pytest.mark.parametrize(("change", "cause"), [({"width": 32}, "does not describe"), ({"window": 8}, "fused_cpu")])
def test_fused_cpu_refuses_a_manifest_that_does_not_describe_the_weights(qualified, change, cause):
    backend.Backend("fused_cpu", qualified)  # so that its code is in the cache
    edited = ModelFolder(qualified.path)
    edited.architecture = replace(edited.architecture, **change)
    with pytest.raises(RoadsceneError, match=cause):
        backend.Backend("fused_cpu", edited)
