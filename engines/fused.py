"""Triton kernels in one CUDA graph. What is in this file, apart from `tune`, has never run on a GPU."""

import math
from collections.abc import Callable

import msgspec
import numpy as np
import torch
import triton
import triton.testing

from .cache import recall, remember
from .engine import Engine, Part, UnavailableError
from .triton_graph import Launch, Program, Tiling, tip_program, trunk_program


def program(part: Part, device: str) -> Program:
    if part.name == "trunk":
        return trunk_program(part.weights(), part.model.architecture, part.batch, device)
    return tip_program(part.weights(), part.model.architecture, part.model.schema, part.batch, device)


def tune(launches: list[Launch], cost: Callable[[Launch, Tiling], float], machine: object) -> None:
    """Leaves each launch its cheapest tiling. The choices are kept on disk, so a restart times nothing."""
    known = msgspec.json.decode(recall("tilings", machine) or b"{}", type=dict[str, Tiling])
    for launch in launches:
        shape = launch.shape
        if len(launch.tilings) > 1 and known.get(shape) not in launch.tilings:
            known[shape] = min(launch.tilings, key=lambda tiling: cost(launch, tiling))
            remember(msgspec.json.encode(known), "tilings", machine)
        launch.tilings = [known.get(shape, launch.tilings[0])]


class Fused:
    on_gpu = True

    def __init__(self) -> None:
        if not torch.cuda.is_available():
            raise UnavailableError("torch sees no NVIDIA GPU")
        self.machine = (triton.__version__, torch.cuda.get_device_name())

    def load(self, part: Part) -> Engine:
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        with torch.cuda.stream(stream):
            source, launches, result = kept = program(part, "cuda")
            tune(launches, _milliseconds, self.machine)
        given, taken = (torch.zeros_like(tensor, device="cpu").pin_memory() for tensor in (source, result))
        inputs, outputs = given.numpy(), taken.numpy()

        def enqueue() -> None:
            source.copy_(given, non_blocking=True)
            for launch in kept.launches:
                launch()
            taken.copy_(result, non_blocking=True)

        with torch.cuda.stream(stream):
            enqueue()  # compiling cannot be captured
        # Thread-local, since a new tip is captured while the frame loop goes on launching.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            enqueue()

        def run(batch: np.ndarray, _owner: object = enqueue) -> np.ndarray:  # the graph's buffers live in `enqueue`
            inputs[:] = batch
            with torch.cuda.stream(stream):
                graph.replay()
            stream.synchronize()
            return outputs.astype(np.float32, copy=False)

        return run


def _milliseconds(launch: Launch, tiling: Tiling) -> float:
    try:
        return float(triton.testing.do_bench_cudagraph(lambda: launch(tiling), rep=3))  # pyright: ignore
    except triton.OutOfResources:
        return math.inf
