"""Our own kernels on an x86: the trunk in INT8, and the tip in 16-bit integers."""

import os
from collections.abc import Callable
from pathlib import Path

import llvmlite
import msgspec
import numpy as np
from safetensors.numpy import load_file

from ..core.storage import sha256_of
from ..models import manifest as files
from .cache import cached
from .engine import Engine, Part, UnavailableError
from .qualification import FUSED_CPU_PAIRS, is_qualified
from .quantise import BOUND_PAIRS
from .simd.instructions import InstructionSet, instruction_sets
from .simd.plan import Program
from .simd.running import Team
from .simd.tip import tip_program
from .simd.trunk import trunk_program

MOST_THREADS = 4  # stage III is most of the work, and has four windows
_HERE = Path(__file__).parent
_SOURCES = [_HERE / "graph.py", _HERE / "quantise.py", *sorted(_HERE.glob("simd/*.py"))]
_COMPILER = [sha256_of(source) for source in _SOURCES], llvmlite.__version__  # all the code that shapes a program


class FusedCpu:
    on_gpu = False

    def __init__(self, threads: int) -> None:
        self.runnable = instruction_sets()
        if not self.runnable:
            raise UnavailableError("it needs an x86 processor with AVX2")
        self.threads = min(threads or len(os.sched_getaffinity(0)), MOST_THREADS)

    def load(self, part: Part) -> Engine:
        architecture, lanes = part.model.architecture, self.runnable[0].lanes
        if any((architecture.width << stage) // heads % lanes for stage, heads in enumerate(architecture.heads)):
            raise UnavailableError(f"the width of each attention head must be a multiple of {lanes}")
        return self._trunk(part) if part.name == "trunk" else self._tip(part)

    def _trunk(self, part: Part) -> Engine:
        architecture, ranges = part.model.architecture, load_file(part.model.file(files.RANGES))
        may_pair = BOUND_PAIRS in ranges and is_qualified(FUSED_CPU_PAIRS, part.model)
        instructions = next(one for one in self.runnable if may_pair or one.products != "pairs")
        program = _cached(part, instructions, lambda: trunk_program(part.weights(), ranges, architecture, instructions))
        frame = np.zeros((1, architecture.size, architecture.size, 3), np.uint8)
        return Team(program, frame, (1, *architecture.feature_shape), self.threads)

    def _tip(self, part: Part) -> Engine:
        architecture, schema, instructions = part.model.architecture, part.model.schema, self.runnable[0]
        program = _cached(part, instructions, lambda: tip_program(part.weights(), architecture, schema, instructions))
        features = np.zeros((1, *architecture.feature_shape), np.float32)
        logits = Team(program, features, (1, sum(schema.sizes)), self.threads)
        return lambda batch: _softmax(logits(batch), schema.sizes)


def _cached(part: Part, instructions: InstructionSet, build: Callable[[], Program]) -> Program:
    key = "fused_cpu", _COMPILER, instructions, part.key, part.model.architecture, part.model.schema.sizes
    return msgspec.msgpack.decode(cached(lambda: msgspec.msgpack.encode(build()), *key), type=Program)


def _softmax(logits: np.ndarray, sizes: list[int]) -> np.ndarray:
    """Within each attribute's columns."""
    starts = np.cumsum([0, *sizes[:-1]])
    shares = np.exp(logits - np.maximum.reduceat(logits, starts, 1).repeat(sizes, 1))
    return shares / np.add.reduceat(shares, starts, 1).repeat(sizes, 1)
