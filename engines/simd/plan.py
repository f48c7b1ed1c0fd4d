"""A graph as passes. Threads share out the tasks of a pass, and a task calls a few kernels in turn."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

import numpy as np
from llvmlite import ir

from .code import BYTE, CACHE_LINE, FLOAT, INT, Array, Code, Value
from .compiling import compiled
from .instructions import InstructionSet
from .products import packed, padded

ENTRY = "run"

Area = Literal["input", "weights", "constants", "shared", "scratch"]  # the entry's arguments, before its counters


class Program(NamedTuple):
    machine_code: memoryview
    weights: memoryview  # in the order that they are read
    constants: memoryview
    shared_bytes: int
    scratch_bytes: int  # for each thread
    result_offset: int  # in the shared area
    counters: int


@dataclass
class Place:
    area: Area
    offset: int  # in bytes
    dtype: np.dtype
    task_bytes: int = 0  # from one task's part to the next's

    @property
    def whole(self) -> "Place":
        """From the first task's part on, whichever task reads it."""
        return Place(self.area, self.offset, self.dtype)

    def among(self, areas: dict[Area, Array], task: Value) -> Array:
        return (areas[self.area] + (task * self.task_bytes + self.offset)).viewed_as(self.dtype)


class Step(NamedTuple):
    kernel: Callable[..., None]
    places: list[Place]
    constants: dict[str, int]


@dataclass
class Pass:
    tasks: int
    rows: int  # tokens in each
    steps: list[Step] = field(default_factory=list)


class Plan:
    def __init__(self, instructions: InstructionSet, most_shared_floats: int) -> None:
        """`most_shared_floats` is the largest result of a pass."""
        self.instructions, self._half_bytes = instructions, most_shared_floats * FLOAT.itemsize
        self._passes: list[Pass] = []
        self._stored = {"weights": bytearray(), "constants": bytearray()}
        self._scratch_bytes = self._scratch_in_use = 0

    @property
    def current(self) -> Pass:
        return self._passes[-1]

    def begin(self, tasks: int, rows: int) -> None:
        self._passes.append(Pass(tasks, rows))
        self._scratch_in_use = 0

    def add(self, kernel: Callable[..., None], places: list[Place], **constants: int) -> None:
        self.current.steps.append(Step(kernel, places, {"rows": self.current.rows} | constants))

    def tokens(self, width: int, dtype: np.dtype = FLOAT) -> Place:
        """Room for a task's."""
        return self.scratch(self.current.rows * width, dtype)

    def scratch(self, count: int, dtype: np.dtype = FLOAT) -> Place:
        place = Place("scratch", self._scratch_in_use, dtype)
        self._scratch_in_use += padded(count * dtype.itemsize, CACHE_LINE)
        self._scratch_bytes = max(self._scratch_bytes, self._scratch_in_use)
        return place

    def move_to_shared(self, result: Place, width: int) -> None:
        """The steps that write the pass's result will put it where the next pass can read it.

        Passes take the two halves of the shared area in turn.
        """
        if result.area == "scratch":
            result.area, result.offset = "shared", len(self._passes) % 2 * self._half_bytes
            result.task_bytes = self.current.rows * width * FLOAT.itemsize

    def constant(self, array: np.ndarray, by_task: bool = False) -> Place:
        """With `by_task`, each task has an equal part of it."""
        return self._store("constants", array.astype(np.float32) if array.dtype == np.float64 else array, by_task)

    def layer(
        self, weight: np.ndarray, scale: np.ndarray, bias: np.ndarray, *, by_task: bool = False, input_zero: int = 0
    ) -> list[Place]:
        """The `weights` and `affine` of a few products, from [products, inputs, outputs] and [products, outputs]."""
        weights = np.stack([packed(one, self.instructions, input_zero) for one in weight])
        return [self._store("weights", weights, by_task), self.constant(np.concatenate([scale, bias], 1), by_task)]

    def program(self, result: Place, width: int) -> Program:
        self.move_to_shared(result, width)
        module, names = ir.Module(), get_args(Area)
        code = Code(module, ENTRY, self.instructions, [BYTE] * len(names) + [INT])
        areas, counters = dict(zip(names, code.arguments)), code.arguments[-1]
        for number, one in enumerate(self._passes):
            for task in code.share_out(counters + 2 * number, one.tasks):
                for kernel, places, constants in one.steps:
                    code.call(kernel, [place.among(areas, task) for place in places], constants)
        code.finish()
        return Program(
            machine_code=memoryview(compiled(module, self.instructions)),
            weights=memoryview(self._stored["weights"]),
            constants=memoryview(self._stored["constants"]),
            shared_bytes=2 * self._half_bytes,
            scratch_bytes=self._scratch_bytes,
            result_offset=result.offset,
            counters=2 * len(self._passes),
        )

    def _store(self, area: Literal["weights", "constants"], array: np.ndarray, by_task: bool) -> Place:
        place = Place(area, len(self._stored[area]), array.dtype, array.nbytes // self.current.tasks if by_task else 0)
        self._stored[area] += array.tobytes() + bytes(-array.nbytes % CACHE_LINE)
        return place
