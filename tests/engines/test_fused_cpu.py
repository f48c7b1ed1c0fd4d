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
from roadscene.engines.graph import Linear
from roadscene.engines.onnx_graph import layer_inputs_graph
from roadscene.engines.simd import attention, functions, kernels, runs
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


def product(instructions, x, weight, zero=0, guarded=True):
    """In INT8, with a bias of each column's number, which is taken off again."""
    (rows, inputs), outputs = x.shape, weight.shape[1]
    rounded = np.zeros(rows * (inputs + runs.lengths_bytes(inputs, instructions.lanes)), instructions.rounded_type)
    rounded[: x.size] = x.ravel()
    if guarded and runs.are_used(np.int8, inputs, instructions):
        run(runs.measure, instructions, rounded, np.int16([zero, zero]), rows=rows, inputs=inputs)
    affine, out = np.float32([np.ones(outputs), np.arange(outputs)]), np.full((rows, outputs), np.nan, np.float32)
    weights = packed(weight.astype(np.int8), instructions, zero)
    run(kernels.linear, instructions, rounded, weights, affine, out, rows=rows, inputs=inputs, outputs=outputs)
    return out - np.arange(outputs)


@settings(max_examples=5)
@given(st.integers(0, 2**32), st.sampled_from([4, 11, 49]), st.sampled_from([16, 96]), st.sampled_from([16, 48, 64]))
def test_an_int8_product_is_exact_at_the_extremes(instructions, seed, rows, inputs, outputs):
    random = np.random.default_rng(seed)
    x = random.choice([0, 1, 200, 255], (rows, inputs))
    largest = 64 if instructions.products == "pairs" else 127
    weight = random.choice([-largest, -3, 1, largest], (inputs, outputs))
    assert np.array_equal(product(instructions, x, weight, zero=int(random.integers(256))), x @ weight)


@pytest.mark.parametrize("zero", [0, 7, 128, 255])
@pytest.mark.parametrize("lane", range(4))
def test_a_run_in_16_bits_is_taken_only_while_it_cannot_overflow(zero, lane):
    """One lane's 16 inputs lie along its weights of 64, so it overflows from a distance of 32 on."""
    if not (pairs := [one for one in instruction_sets() if one.products == "pairs"]):
        pytest.skip("this processor lacks AVX2")
    random, distances = np.random.default_rng(lane), np.arange(24, 40)
    in_lane = (np.arange(64) // 32 == lane // 2) & (np.arange(64) // 2 % 2 == lane % 2)
    x = np.full((len(distances), 7, 64), zero)  # a tile for each distance, in which one row has it
    x[np.arange(len(x)), random.integers(7, size=len(x))] += np.outer(distances, in_lane) * (1 if zero < 255 else -1)
    x, weight = x.reshape(-1, 64), random.integers(-20, 21, (64, 64))
    weight[in_lane, random.integers(64)] = 64 if zero < 255 else -64
    assert np.array_equal(product(pairs[0], x, weight, zero), x @ weight)
    is_wrong = product(pairs[0], x, weight, zero, guarded=False) != x @ weight
    assert np.array_equal(is_wrong.reshape(len(distances), -1).any(1), distances >= 32)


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


@pytest.mark.parametrize("shade", [0, 255])
def test_a_blank_frames_tokens_stay_equal_to_the_last_bit(instructions, shade):
    trunk = trunk_of(SWINS["shifted windows of 49"], instructions, threads=2)
    tokens = trunk(np.full((1, 224, 224, 3), shade, np.uint8))[0]
    assert (tokens == tokens[0]).all() and tokens[0].std() > 0


def test_no_token_can_overflow_attention():
    """Each token is the one that a head's queries, keys or values answer most strongly."""
    random, width, heads = np.random.default_rng(0), 64, 2
    strong = np.outer(random.normal(size=width), random.normal(size=3 * width))
    qkv = Linear("qkv", strong + random.normal(size=strong.shape), 5 * random.normal(size=3 * width))
    outputs, factors, left_out, _ = attention.heads_of(qkv, heads)
    for part, columns in enumerate(outputs.reshape(3 * heads, -1)):
        token = np.linalg.svd(qkv.weight[:, columns])[0][:, 0] * np.sqrt(width)
        words = ((np.stack([token, -token]) @ qkv.weight + qkv.bias - left_out) * factors)[:, columns]
        size = np.abs(words).max() if part % 3 == 2 else np.linalg.norm(words, axis=1).max()
        assert 2**13 < size <= 2**14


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
