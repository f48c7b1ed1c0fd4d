"""Our CPU kernels, in every instruction set that this processor can run."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import until

pytest.importorskip("llvmlite")

from llvmlite import ir

from roadscene.engines.engine import UnavailableError
from roadscene.engines.onnx_graph import layer_inputs_graph
from roadscene.engines.simd import functions, kernels
from roadscene.engines.simd.code import Code
from roadscene.engines.simd.compiling import Function, compiled
from roadscene.engines.simd.instructions import INSTRUCTION_SETS, instruction_sets
from roadscene.engines.simd.products import packed
from roadscene.engines.simd.running import Team
from roadscene.engines.simd.tip import tip_program
from roadscene.engines.simd.trunk import trunk_program
from roadscene.models.manifest import Architecture
from roadscene.models.network import SceneNet
from roadscene.models.schema import Schema

SWINS = {
    "shifted windows of 49": Architecture("a", 224, 7, 32, (2, 1, 2, 1), (1, 2, 4, 8), 8),
    "Swin-T's widths": Architecture("b", 64, 4, 96, (1, 2, 2, 2), (3, 6, 12, 24), 8),
    "a window larger than a stage": Architecture("c", 96, 12, 16, (2, 2, 2, 1), (1, 1, 1, 1), 8),
}


@pytest.fixture(scope="module", params=INSTRUCTION_SETS, ids=lambda one: f"{one.feature} {one.products}")
def instructions(request):
    if request.param not in instruction_sets():
        pytest.skip(f"this processor lacks {request.param.feature}")
    return request.param


def run(kernel, instructions, *arrays, **constants):
    arrays, module = [np.ascontiguousarray(array) for array in arrays], ir.Module()
    code = Code(module, "entry", instructions, [array.dtype for array in arrays])
    code.call(kernel, code.arguments, constants)
    code.finish()
    Function(compiled(module, instructions), "entry")(*arrays)


@settings(max_examples=5)
@given(st.integers(0, 2**32), st.sampled_from([4, 11, 49]), st.sampled_from([16, 96]), st.sampled_from([16, 48, 64]))
def test_an_int8_product_is_exact_at_the_extremes(instructions, seed, rows, inputs, outputs):
    random = np.random.default_rng(seed)
    x = random.choice([0, 1, 200, 255], (rows, inputs))
    largest = 64 if instructions.products == "pairs" else 127
    weight = random.choice([-largest, -3, 1, largest], (inputs, outputs))
    affine, out = np.float32([np.ones(outputs), np.arange(outputs)]), np.full((rows, outputs), np.nan, np.float32)
    weights, shape = packed(weight.astype(np.int8), instructions), {"inputs": inputs, "outputs": outputs}
    run(kernels.linear, instructions, x.astype(instructions.rounded_type), weights, affine, out, rows=rows, **shape)
    assert np.array_equal(out, x @ weight + np.arange(outputs))


@pytest.mark.parametrize(
    ("ours", "exact", "span", "tolerance"),
    [
        (functions.gelu, torch.nn.functional.gelu, (-50, 50), 3e-4),
        (functions.power_of_two, torch.exp2, (-300, 0), 1e-5),
    ],
)
def test_the_polynomials_follow_their_functions(instructions, ours, exact, span, tolerance):
    def apply(code, x):
        for part in code.loop(len(values) // code.lanes):
            x[part * code.lanes] = ours(x[part * code.lanes])

    values = np.linspace(*span, 16_000, dtype=np.float32)
    expected = exact(torch.from_numpy(values)).numpy()
    run(apply, instructions, values)
    np.testing.assert_allclose(values, expected, atol=tolerance, rtol=1e-4)


@cache
def random_network(architecture):
    torch.manual_seed(0)
    network = SceneNet(architecture, Schema.of({"a": "xyz", "b": "pq"})).eval().requires_grad_(False)
    for name, value in network.named_parameters():
        if "position" in name:
            value += 2 * torch.randn_like(value)
        elif "norm" in name or "bias" in name:
            value += 0.1 * torch.randn_like(value)
        elif "blocks" in name:  # so that each block matters
            value.normal_(std=value.shape[1] ** -0.5)
    return network


@cache
def random_swin(architecture):
    """Its trunk's weights and ranges, a frame, and timm's features of that."""
    trunk = random_network(architecture).trunk
    frame = torch.randint(0, 256, (1, architecture.size, architecture.size, 3), dtype=torch.uint8)
    weights = {name: value.numpy() for name, value in trunk.state_dict().items()}
    graph = layer_inputs_graph(weights, architecture)
    session = onnxruntime.InferenceSession(graph.SerializeToString(), providers=["CPUExecutionProvider"])
    inputs = zip(session.get_outputs(), session.run(None, {"frames": frame.numpy()}))
    ranges = {layer.name: np.stack([x[0].min(0), x[0].max(0), x[0].mean(0)]) for layer, x in inputs}
    return weights, ranges, frame.numpy(), trunk(frame)[0].numpy()


@cache
def program_of(architecture, instructions):
    return trunk_program(*random_swin(architecture)[:2], architecture, instructions)


def trunk_of(architecture, instructions, threads):
    frame = np.zeros((1, architecture.size, architecture.size, 3), np.uint8)
    return Team(program_of(architecture, instructions), frame, (1, *architecture.feature_shape), threads)


def tip_of(architecture, instructions):
    network = random_network(architecture)
    weights = {name: value.numpy() for name, value in network.tip.state_dict().items()}
    program = tip_program(weights, architecture, network.schema, instructions)
    return Team(program, np.zeros((1, *architecture.feature_shape), np.float32), (1, 5), threads=2)


@pytest.mark.parametrize("architecture", SWINS.values(), ids=SWINS)
def test_the_trunk_gives_timms_features(instructions, architecture):
    frame, expected = random_swin(architecture)[2:]
    features = trunk_of(architecture, instructions, threads=2)(frame)
    assert np.linalg.norm(features - expected) / np.linalg.norm(expected) < 0.03


@pytest.mark.parametrize("architecture", SWINS.values(), ids=SWINS)
def test_the_tip_gives_timms_logits_even_where_one_channel_is_far_the_largest(instructions, architecture):
    tip, usual = tip_of(architecture, instructions), random_swin(architecture)[3]
    lopsided = usual + np.float32(1500) * (np.arange(usual.shape[2]) == 3)
    for features in (usual, lopsided, np.zeros_like(usual)):
        expected = random_network(architecture).tip(torch.from_numpy(features)).logits.numpy()
        assert np.abs(tip(features) - expected).max() < 0.003 * np.abs(expected).max()
    assert np.isnan(tip(np.full_like(usual, np.nan))).all()


def test_a_tip_with_several_windows_is_left_to_other_back_ends():
    with pytest.raises(UnavailableError, match="more than one window"):
        tip_of(Architecture("d", 128, 2, 16, (1, 1, 1, 1), (1, 1, 1, 1), 8), instruction_sets()[0])


def test_any_number_of_threads_gives_the_same_bits_on_a_crowded_machine():
    architecture = SWINS["shifted windows of 49"]
    frames = np.random.default_rng(0).integers(0, 256, (40, 1, 224, 224, 3), np.uint8)

    def features_with(threads):
        trunk = trunk_of(architecture, instruction_sets()[0], threads)
        return np.stack([trunk(frame).copy() for frame in frames])

    with ThreadPoolExecutor(4) as at_once:
        alone, *others = at_once.map(features_with, [1, 2, 3, 8])
    assert all(np.array_equal(alone, other) for other in others) and not np.array_equal(alone[0], alone[1])


def test_a_trunk_that_is_let_go_takes_its_threads_with_it():
    architecture, before = SWINS["shifted windows of 49"], set(threading.enumerate())
    trunk = trunk_of(architecture, instruction_sets()[0], threads=3)
    helpers = set(threading.enumerate()) - before
    assert len(helpers) == 2
    del trunk
    assert until(lambda: not any(helper.is_alive() for helper in helpers))
