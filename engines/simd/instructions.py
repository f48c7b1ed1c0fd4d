"""The instruction sets that the kernels can be written in."""

import platform
from typing import Any, Literal, NamedTuple

import llvmlite.binding as llvm
import numpy as np


class InstructionSet(NamedTuple):
    """`products` is how it multiplies integers.

    `vnni` does INT8 in one instruction. Without that, `pairs` adds up neighbours in 16 bits, so the weights must be
    rounded to fit. `widened` is slower, and gives VNNI's very sums. `words` is for 16-bit inputs and weights.
    """

    feature: str  # as LLVM names it
    lanes: int  # 32-bit values in a vector
    products: Literal["vnni", "pairs", "widened", "words"]

    @property
    def rounded_type(self) -> np.dtype:
        """Of an input to such a product."""
        return np.dtype(np.uint8 if self.products in ("vnni", "pairs") else np.int16)

    @property
    def has_vnni(self) -> bool:
        return "vnni" in self.feature


INSTRUCTION_SETS = (  # the fastest first
    InstructionSet("avx512vnni", 16, "vnni"),
    InstructionSet("avx512bw", 16, "pairs"),
    InstructionSet("avx512bw", 16, "widened"),
    InstructionSet("avxvnni", 8, "vnni"),
    InstructionSet("avx2", 8, "pairs"),
    InstructionSet("avx2", 8, "widened"),
)


def instruction_sets() -> list[InstructionSet]:
    """Those that this processor has, the fastest first."""
    features: Any = llvm.get_host_cpu_features() if platform.machine() == "x86_64" else {}
    return [instructions for instructions in INSTRUCTION_SETS if features.get(instructions.feature)]
