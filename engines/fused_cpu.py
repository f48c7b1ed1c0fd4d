"""Our own kernels for the INT8 trunk on an x86. The tip runs in OpenVINO."""

import os
import platform
import threading
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import msgspec
import numpy as np
from safetensors.numpy import load_file

from ..core.storage import sha256_of
from ..models import manifest as files
from ..models.manifest import Architecture
from .cache import cached
from .engine import Engine, Part, UnavailableError
from .open_vino import OpenVino
from .qualification import is_qualified
from .quantise import BOUND_PAIRS
from .simd import INSTRUCTION_SETS, Function, InstructionSet
from .simd_graph import ALIGNMENT, ENTRY, Program, trunk_program

_SOURCES = ("graph.py", "quantise.py", "simd.py", "simd_graph.py", "simd_kernels.py")  # of what is cached


class FusedCpu:
    on_gpu = False

    def __init__(self, threads: int) -> None:
        if not instruction_sets():
            raise UnavailableError("it needs an x86 processor with AVX2")
        self.threads, self._for_tips = threads, OpenVino(threads)

    def load(self, part: Part) -> Engine:
        if part.name == "tip":
            return self._for_tips.load(part)
        architecture, ranges = part.model.architecture, load_file(part.model.file(files.RANGES))
        may_pair = BOUND_PAIRS in ranges and is_qualified("onnxruntime_cpu", part.model)  # which rounds that way too
        instructions = next(one for one in instruction_sets() if may_pair or one.products != "pairs")
        heads = [(architecture.width << stage) // architecture.heads[stage] for stage in range(3)]
        if any(head % instructions.lanes for head in heads):
            raise UnavailableError(f"the width of each attention head must be a multiple of {instructions.lanes}")

        def build() -> bytes:
            return msgspec.msgpack.encode(trunk_program(part.weights(), ranges, architecture, instructions))

        sources = [sha256_of(Path(__file__).with_name(name)) for name in _SOURCES]
        built = cached(build, "fused_cpu", sources, llvmlite.__version__, instructions, part.key)
        threads = min(self.threads or len(os.sched_getaffinity(0)), _windows_in_stage_three(architecture))
        return CompiledTrunk(msgspec.msgpack.decode(built, type=Program), architecture, threads)


class CompiledTrunk:
    """The caller's thread and its helpers all run the same code, and share out its windows as they go."""

    def __init__(self, program: Program, architecture: Architecture, threads: int) -> None:
        self._frame = np.zeros((1, architecture.size, architecture.size, 3), np.uint8)
        tokens = _aligned(bytes(program.tokens_bytes))
        shared = self._frame, _aligned(program.weights), _aligned(program.constants), tokens
        self._result = np.ndarray((1, *architecture.feature_shape), np.float32, tokens.data, program.result_offset)
        self._counters = program.counters
        self._work = partial(Function(bytes(program.machine_code), ENTRY), *shared)
        self._scratch = _aligned(bytes(program.scratch_bytes))
        self._inboxes: list[SimpleQueue[np.ndarray | None]] = [SimpleQueue() for _ in range(threads - 1)]
        for inbox in self._inboxes:
            work = partial(self._work, _aligned(bytes(program.scratch_bytes)))
            threading.Thread(target=_help, args=(inbox, work), name="trunk", daemon=True).start()
            weakref.finalize(self, inbox.put, None)

    def __call__(self, batch: np.ndarray) -> np.ndarray:
        """Each frame has new counters, so a helper that wakes too late for its frame finds nothing left to do."""
        self._frame[:] = batch
        counters = np.zeros(self._counters, np.int32)
        for inbox in self._inboxes:
            inbox.put(counters)
        self._work(self._scratch, counters)
        return self._result


def _help(inbox: SimpleQueue[np.ndarray | None], work: Callable[[np.ndarray], None]) -> None:
    while (counters := inbox.get()) is not None:
        work(counters)


def instruction_sets() -> list[InstructionSet]:
    """Those that this processor has, the fastest first."""
    features: Any = llvm.get_host_cpu_features() if platform.machine() == "x86_64" else {}
    return [instructions for instructions in INSTRUCTION_SETS if features.get(instructions.feature)]


def _windows_in_stage_three(architecture: Architecture) -> int:
    """It is most of the work, so more threads than this would mostly wait."""
    return max(architecture.size // 16 // architecture.window, 1) ** 2


def _aligned(content: bytes | memoryview) -> np.ndarray:
    """A copy that begins on a cache line. NumPy asks for huge pages, which speed up reading the weights."""
    memory = np.empty(len(content) + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    memory[start : start + len(content)] = np.frombuffer(content, np.uint8)
    return memory[start : start + len(content)]
