"""The Triton kernels, as far as the interpreter and the compiler can check them. test_export.py runs them on a GPU."""

import os
import subprocess
import sys

import pytest
import torch

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from roadscene.engines.engine import Part
from roadscene.engines.fused import program, tune
from roadscene.engines.triton_graph import tip_program, trunk_program
from roadscene.models.manifest import Architecture, ModelFolder
from roadscene.models.network import SceneNet
from roadscene.models.schema import Schema

ORIN_SHARED_BYTES = 163 << 10
POINTERS = {torch.float16: "*fp16", torch.float32: "*fp32", torch.uint8: "*u8", torch.int32: "*i32"}

# Triton reads TRITON_INTERPRET as it is imported, so this has a process of its own.
INTERPRETED = """
import sys, torch
from roadscene.engines.triton_graph import tip_program, trunk_program
from roadscene.models.manifest import Architecture
from roadscene.models.network import SceneNet
from roadscene.models.schema import Schema

size, window, width, batch, tiling = map(int, sys.argv[1:])
torch.manual_seed(0)
architecture = Architecture("t", size, window, width, (1, 1, 2, 1), tuple(width * 2**stage // 16 for stage in range(4)), 40)
network = SceneNet(architecture, Schema.of({"a": "xyz", "b": "pq"})).eval().requires_grad_(False)
for name, value in network.named_parameters():
    if "norm" in name or "bias" in name:
        value += 0.3 * torch.randn_like(value)
network.tip.temperature += 0.5
frames = torch.randint(0, 256, (batch, size, size, 3), dtype=torch.uint8)
features = network.trunk(frames)[0]
trunk, tip = ({k: v.numpy() for k, v in part.state_dict().items()} for part in (network.trunk, network.tip))
for (source, launches, result), given, expected in (
    (trunk_program(trunk, architecture, batch, "cpu"), frames, features),
    (tip_program(tip, architecture, network.schema, batch, "cpu"), features, network.tip.probabilities(network.tip(features).logits)),
):
    source.copy_(given)
    for launch in launches:
        launch(launch.tilings[tiling])
    print(float((result - expected).norm() / expected.norm()))
"""  # noqa: E501


@pytest.mark.parametrize(("size", "window", "width", "batch", "tiling"), [(224, 7, 16, 1, -1), (64, 2, 48, 2, 0)])
def test_the_kernels_give_timms_results_in_the_interpreter(size, window, width, batch, tiling):
    command = [sys.executable, "-c", INTERPRETED, *map(str, (size, window, width, batch, tiling))]
    errors = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "1"}, text=True).split()
    assert len(errors) == 2 and max(map(float, errors)) < 0.005


def compiled(launch, tiling, capability):
    given = dict(zip(launch.kernel.arg_names, launch.arguments))
    constants = launch.constants | tiling
    signature = {name: POINTERS[v.dtype] if torch.is_tensor(v) else "i32" for name, v in given.items()}
    aligned = {(index,): [["tt.divisibility", 16]] for index, v in enumerate(given.values()) if torch.is_tensor(v)}
    source = ASTSource(launch.kernel, signature | dict.fromkeys(constants, "constexpr"), constants, aligned)
    return triton.compile(source, target=GPUTarget("cuda", capability, 32))


def test_swin_b_compiles_for_an_orin_in_four_launches_a_block(campaign):
    """Stage III with 2 blocks has every kernel that it has with 18."""
    architecture = Architecture("b", 224, 7, 128, (2, 2, 2, 2), (4, 8, 16, 32))
    network = SceneNet(architecture, Schema.of({"a": "xyz"}))
    trunk, tip = ({k: v.numpy() for k, v in part.state_dict().items()} for part in (network.trunk, network.tip))
    launches = trunk_program(trunk, architecture, 1, "cpu").launches
    launches += tip_program(tip, architecture, network.schema, 1, "cpu").launches
    assert len(launches) == 4 * 8 + 11
    kinds = {launch.shape if campaign else launch.shape.partition("]")[0][:60]: launch for launch in launches}
    for launch in kinds.values():
        for tiling in launch.tilings[: None if campaign else 1]:
            kernel = compiled(launch, tiling, 87)
            assert kernel.asm["cubin"] and kernel.metadata.shared <= ORIN_SHARED_BYTES, (launch.shape, tiling)


def test_tilings_are_chosen_once_and_kept(bundle):
    def tuned(cost):
        launches = program(Part(ModelFolder(bundle), "trunk", "fp16", 1), "cpu").launches
        tune(launches, cost, "a machine")
        return [launch.tilings for launch in launches]

    first = tuned(lambda _, tiling: tiling.get("TOKEN_TILE", 0))
    assert first[0][0]["TOKEN_TILE"] == 16 and all(len(tilings) == 1 for tilings in first)
    assert tuned(lambda *_: pytest.fail("it timed a launch again")) == first
