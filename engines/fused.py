"""Our own Triton kernels, in FP16."""

import math
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import triton
import triton.testing

from ..models.familiarity import Familiarity
from .engine import Part, UnavailableError
from .runner import Cuda, DeviceArray, Runner
from .triton_graph import Program, TritonOps, tip_program, trunk_program
from .tuning import Trials, tune

FIRST_START_BUDGET_S = {"trunk": 20.0, "tip": 5.0}  # of tuning; `export` and `bench` take as long as it needs
_OVERLAPS_FROM = (9, 0)  # Hopper


class Fused:
    on_gpu = True

    def __init__(self, thorough: bool) -> None:
        if not torch.cuda.is_available():
            raise UnavailableError("torch sees no NVIDIA GPU")
        self.cuda, self.thorough = Cuda(), thorough
        self.machine = (triton.__version__, self.cuda.name)

    def load(self, part: Part) -> Runner:
        # torch's default stream would make a capture on any other fail.
        with torch.cuda.stream(torch.cuda.Stream()):
            built = program(part, TritonOps("cuda", overlap=self.cuda.capability >= _OVERLAPS_FROM))
            tune(built.launches, _measure, self.machine, None if self.thorough else FIRST_START_BUDGET_S[part.name])
            torch.cuda.current_stream().synchronize()

        def enqueue(stream: int) -> None:
            with torch.cuda.stream(torch.cuda.ExternalStream(stream)):
                built.run()

        return Runner(device_array(self.cuda, built.source), device_array(self.cuda, built.result), enqueue)


def program(part: Part, ops: TritonOps) -> Program:
    if part.name == "trunk":
        return trunk_program(ops, part.weights(), part.model.architecture, part.batch)
    model = part.model
    return tip_program(ops, part.weights(), model.architecture, model.schema, part.batch, Familiarity.of(model))


def device_array(cuda: Cuda, tensor: torch.Tensor) -> DeviceArray:
    dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
    return DeviceArray(cuda, tuple(tensor.shape), dtype, tensor.data_ptr())


def _measure(trials: Trials) -> list[float]:
    with ThreadPoolExecutor(os.cpu_count()) as compilers, triton.AsyncCompileMode(compilers):
        for launch, tiling in trials:
            launch.compile(tiling)
    times = []
    for launch, tiling in trials:
        try:
            median_ms = triton.testing.do_bench_cudagraph(lambda launch=launch, tiling=tiling: launch(tiling), rep=2)
            times.append(float(median_ms))  # pyright: ignore[reportArgumentType]
        except triton.OutOfResources:
            times.append(math.inf)
    return times
