"""The Triton kernels, as far as the interpreter and the compiler can check them. test_export.py runs them on a GPU."""

import math
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from roadscene.core.errors import RoadsceneError
from roadscene.engines.engine import Part
from roadscene.engines.fused import program
from roadscene.engines.triton_graph import COMPILER_OPTIONS, TritonOps, tip_program, trunk_program
from roadscene.engines.tuning import tune
from roadscene.models.familiarity import Familiarity
from roadscene.models.manifest import Architecture, ModelFolder
from roadscene.models.network import SceneNet
from roadscene.models.schema import Schema

SHARED_BYTES = {87: 163 << 10, 90: 227 << 10}
POINTERS = {torch.float16: "*fp16", torch.float32: "*fp32", torch.uint8: "*u8", torch.int32: "*i32"}

# Triton reads TRITON_INTERPRET as it is imported, so this has a process of its own.
INTERPRETED = """
import sys, torch
from roadscene.engines.triton_graph import TritonOps, tip_program, trunk_program
from roadscene.models.familiarity import Familiarity
from roadscene.models.manifest import Architecture
from roadscene.models.network import SceneNet
from roadscene.models.schema import Schema

size, window, width, head, batch, tiling = map(int, sys.argv[1:])
torch.manual_seed(0)
architecture = Architecture("t", size, window, width, (1, 1, 2, 1), tuple(width * 2**n // head for n in range(4)), 40)
network = SceneNet(architecture, Schema.of({"a": "xyz", "b": "pq"})).eval().requires_grad_(False)
for name, value in network.named_parameters():
    if "norm" in name or "bias" in name:
        value += 0.3 * torch.randn_like(value)
network.tip.temperature += 0.5
frames = torch.randint(0, 256, (batch, size, size, 3), dtype=torch.uint8)
features = network.trunk(frames)[0]
probs = network.tip.probabilities(network.tip(features).logits)
trunk, tip = ({k: v.numpy() for k, v in part.state_dict().items()} for part in (network.trunk, network.tip))
mean, whitening, shifts = torch.randn(8 * width), torch.randn(8 * width, 8 * width) / 500, features[:, :1] / 2
familiarity = Familiarity(mean.numpy(), whitening.numpy(), None, 5.0)
watchful = tip_program(TritonOps("cpu"), tip, architecture, network.schema, batch, familiarity)
shifted, whitened = torch.cat([features + shifts, shifts], 1), (features.mean(1) - mean) @ whitening
for (source, launches, result), given, expected in (
    (trunk_program(TritonOps("cpu"), trunk, architecture, batch), frames, features),
    (tip_program(TritonOps("cpu"), tip, architecture, network.schema, batch), features, probs),
    (watchful, shifted, torch.cat([probs, whitened], 1)),
):
    source.copy_(given)
    for launch in launches:
        launch(launch.tilings[tiling % len(launch.tilings)])
    print(float((result - expected).norm() / expected.norm()))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape",
    ["224 7 16 16 1 0", "64 2 48 16 1 1", "32 4 96 32 4 0"],
    ids=["shifted windows of 49", "ragged widths", "Swin-T's widths in a batch, with QKV apart"],
)
def test_the_kernels_give_timms_results_in_the_interpreter(shape):
    command = [sys.executable, "-c", INTERPRETED, *shape.split()]
    errors = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "1"}, text=True).split()
    assert len(errors) == 3 and max(map(float, errors)) < 0.005


def compiled(launch, tiling, capability):
    given = dict(zip(launch.kernel.arg_names, launch.arguments))
    options = {name: value for name, value in tiling.items() if name.startswith("num_")}
    constants = launch.constants | {name: value for name, value in tiling.items() if name not in options}
    signature = {name: POINTERS[v.dtype] if torch.is_tensor(v) else "i32" for name, v in given.items()}
    aligned = {(index,): [["tt.divisibility", 16]] for index, v in enumerate(given.values()) if torch.is_tensor(v)}
    source = ASTSource(launch.kernel, signature | dict.fromkeys(constants, "constexpr"), constants, aligned)
    return triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options | COMPILER_OPTIONS)


def launches_of(width, batch, capability):
    """Stage III with 2 blocks has every kernel that it has with 18."""
    architecture = Architecture("s", 224, 7, width, (2, 2, 2, 2), tuple((width << n) // 32 for n in range(4)))
    network = SceneNet(architecture, Schema.of({"a": "xyz"}))
    trunk, tip = ({k: v.numpy() for k, v in part.state_dict().items()} for part in (network.trunk, network.tip))
    ops = TritonOps("cpu", overlap=capability >= 90)
    trunk_program(ops, trunk, architecture, batch)
    familiarity = Familiarity(np.zeros(8 * width, np.float32), np.eye(8 * width, dtype=np.float32), None, 5.0)
    return tip_program(ops, tip, architecture, network.schema, batch, familiarity).launches


@pytest.mark.slow
@pytest.mark.parametrize(("width", "batch", "capability"), [(128, 1, 87), (96, 1, 90), (128, 8, 90), (96, 8, 87)])
def test_swin_b_and_swin_t_compile_for_an_orin_and_a_hopper(width, batch, capability, campaign):
    """CI compiles the likeliest tiling of each kind of launch, and the campaign every tiling of every launch."""
    launches = launches_of(width, batch, capability)
    assert len(launches) == (4 if batch == 1 else 5) * 8 + 16

    def kind(launch):
        switches = [name for name, value in launch.constants.items() if value is True]
        return launch.shape if campaign else (launch.kernel, launch.constants.get("JOINED"), *switches)

    def check(launch):
        kernels = (compiled(launch, tiling, capability) for tiling in launch.tilings)
        fitting = (kernel for kernel in (list(kernels) if campaign else kernels) if fits(kernel))
        assert ("griddepcontrol.wait" in next(fitting).asm["ptx"]) == (capability >= 90), launch.shape

    def fits(kernel):
        return kernel.asm["cubin"] and kernel.metadata.shared <= SHARED_BYTES[capability]

    with ThreadPoolExecutor(2) as compilers:
        list(compilers.map(check, {kind(launch): launch for launch in reversed(launches)}.values()))


def tuned(bundle, measure, machine, budget_s=None):
    launches = program(Part(ModelFolder(bundle), "trunk", "fp16", 1), TritonOps("cpu")).launches
    tune(launches, lambda trials: [measure(tiling) for _, tiling in trials], machine, budget_s)
    assert all(len(launch.tilings) == 1 for launch in launches)
    return launches[0].tilings[0]


def test_tilings_are_chosen_once_and_kept(bundle):
    first = tuned(bundle, lambda tiling: tiling.get("TOKEN_TILE", 0), "a machine")
    assert first["TOKEN_TILE"] == 16
    assert tuned(bundle, lambda _: pytest.fail("it timed a launch again"), "a machine") == first


def test_a_first_start_tunes_within_its_budget_and_export_finishes_the_job(bundle):
    def cost(tiling):
        return math.inf if tiling.get("num_stages") == 5 else tiling.get("TOKEN_TILE", 0)

    hurried = tuned(bundle, cost, "a slow machine", budget_s=0)
    assert hurried["TOKEN_TILE"] == 64 and hurried["num_stages"] != 5
    assert tuned(bundle, lambda _: pytest.fail("a restart timed a launch"), "a slow machine", budget_s=99) == hurried
    assert tuned(bundle, cost, "a slow machine")["TOKEN_TILE"] == 16
    with pytest.raises(RoadsceneError, match="fits this GPU"):
        tuned(bundle, lambda _: math.inf, "a small machine")
