"""Vector code for an x86 processor, written in Python and compiled by LLVM.

A kernel is a Python function that runs once, and writes the instructions that it describes. So Python's own loops are
unrolled, and a list of values becomes as many registers. `Code.loop` is a loop in the compiled code.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from .instructions import InstructionSet

FLOAT, INT, WORD, BYTE = np.dtype(np.float32), np.dtype(np.int32), np.dtype(np.int16), np.dtype(np.uint8)
CACHE_LINE = 64  # bytes

_INDEX, _INT, _POINTER, _VOID = ir.IntType(64), ir.IntType(32), ir.PointerType(), ir.VoidType()
_ELEMENTS = {"f4": ir.FloatType(), "f2": ir.HalfType(), "i4": _INT, "i2": ir.IntType(16), "i1": ir.IntType(8)}
_ELEMENTS["u1"] = _ELEMENTS["i1"]
_MAY_FUSE = ("contract",)  # a multiplication with the addition after it

# By lanes: the instructions that multiply neighbours and add up their products.
_ADD_FOURS_OF_BYTES = {8: "llvm.x86.avx512.vpdpbusd.256", 16: "llvm.x86.avx512.vpdpbusd.512"}
_ADD_PAIRS_OF_WORDS = {8: "llvm.x86.avx512.vpdpwssd.256", 16: "llvm.x86.avx512.vpdpwssd.512"}
_PAIRS_OF_BYTES = {8: "llvm.x86.avx2.pmadd.ub.sw", 16: "llvm.x86.avx512.pmaddubs.w.512"}
_PAIRS_OF_WORDS = {8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}


class Value:
    """An index, or a vector of floats or integers. A Python number stands for a constant of the same type."""

    def __init__(self, builder: Any, raw: Any) -> None:
        self._builder, self.raw = builder, raw

    @property
    def is_float(self) -> bool:
        return isinstance(getattr(self.raw.type, "element", None), ir.FloatType)

    @property
    def lanes(self) -> int:
        return self.raw.type.count

    def __add__(self, other: "Value | float") -> "Value":
        return self._arithmetic("add", other)

    def __sub__(self, other: "Value | float") -> "Value":
        return self._arithmetic("sub", other)

    def __mul__(self, other: "Value | float") -> "Value":
        return self._arithmetic("mul", other)

    __radd__, __rmul__ = __add__, __mul__

    def inverse(self) -> "Value":
        return self._new(self._builder.fdiv(self._like(1.0), self.raw))

    def root(self) -> "Value":
        return self._new(_call(self._builder, f"llvm.sqrt.v{self.lanes}f32", self.raw.type, self.raw))

    def at_least(self, other: "Value | float") -> "Value":
        return self._replaced_if("<", other)

    def at_most(self, other: "Value | float") -> "Value":
        return self._replaced_if(">", other)

    def to_floats(self) -> "Value":
        return self._new(self._builder.sitofp(self.raw, self._vector_of("f4")))

    def to_integers(self) -> "Value":
        """Rounding towards zero."""
        return self._new(self._builder.fptosi(self.raw, self._vector_of("i4")))

    def to_nearest_integers(self) -> "Value":
        name = f"llvm.lrint.v{self.lanes}i32.v{self.lanes}f32"
        return self._new(_call(self._builder, name, self._vector_of("i4"), self.raw))

    def to_words(self) -> "Value":
        """From unsigned bytes."""
        return self._new(self._builder.zext(self.raw, self._vector_of("i2")))

    def bits_as(self, dtype: np.dtype) -> "Value":
        """For a vector of integers."""
        count = self.lanes * self.raw.type.element.width // (8 * dtype.itemsize)
        return self._new(self._builder.bitcast(self.raw, ir.VectorType(_ELEMENTS[dtype.str[1:]], count)))

    def added_across(self, step: int = 1) -> "Value":
        """In each lane, the sum of all that lie a multiple of `step` from it. The step is a power of two."""
        total = self
        while step < self.lanes:
            total += total.shuffled(total, [lane ^ step for lane in range(self.lanes)])
            step *= 2
        return total

    def shuffled(self, other: "Value", lanes: Sequence[int]) -> "Value":
        """The lanes of `other` are numbered after this one's."""
        order = ir.Constant(ir.VectorType(_INT, len(lanes)), list(lanes))
        return self._new(self._builder.shuffle_vector(self.raw, other.raw, order))

    def _arithmetic(self, operation: str, other: "Value | float") -> "Value":
        if self.is_float:
            return self._new(getattr(self._builder, f"f{operation}")(self.raw, self._like(other), flags=_MAY_FUSE))
        return self._new(getattr(self._builder, operation)(self.raw, self._like(other)))

    def _replaced_if(self, comparison: str, other: "Value | float") -> "Value":
        """NaN stays."""
        is_replaced = self._builder.fcmp_ordered(comparison, self.raw, self._like(other))
        return self._new(self._builder.select(is_replaced, self._like(other), self.raw))

    def _like(self, other: "Value | float") -> Any:
        return other.raw if isinstance(other, Value) else ir.Constant(self.raw.type, other)

    def _vector_of(self, element: str) -> Any:
        return ir.VectorType(_ELEMENTS[element], self.lanes)

    def _new(self, raw: Any) -> "Value":
        return Value(self._builder, raw)


Index = Value | int


class Array:
    """Flat memory. `array[index]` is the vector that begins there, as floats."""

    def __init__(self, code: "Code", pointer: Any, dtype: np.dtype) -> None:
        self._code, self._builder, self.pointer, self.dtype = code, code.builder, pointer, dtype
        self._element = _ELEMENTS[dtype.str[1:]]

    def __add__(self, offset: Index) -> "Array":
        return Array(self._code, self._address(offset), self.dtype)

    def __getitem__(self, index: Index) -> Value:
        return self.floats(index, self._code.lanes)

    def __setitem__(self, index: Index, value: Value) -> None:
        """In an array of integers, floats are rounded to the nearest, and upper bits that do not fit are lost."""
        stored = value.raw
        if self.dtype.kind != "f":
            stored = value.to_nearest_integers().raw if value.is_float else stored
            stored = self._builder.trunc(stored, ir.VectorType(self._element, stored.type.count))
        self._builder.store(stored, self._address(index), align=1)

    def viewed_as(self, dtype: np.dtype) -> "Array":
        return Array(self._code, self.pointer, dtype)

    def floats(self, index: Index, count: int) -> Value:
        widen = self._builder.fpext if self.dtype.kind == "f" else self._builder.uitofp
        return Value(self._builder, widen(self._load(index, count), ir.VectorType(ir.FloatType(), count)))

    def integers(self, index: Index, count: int) -> Value:
        """As wide as they are stored."""
        return Value(self._builder, self._load(index, count))

    def spread(self, index: Index) -> Value:
        """In every lane, the 32 bits that begin there: one float, or a group of rounded inputs."""
        lane = ir.VectorType(self._element if self.dtype.kind == "f" else _INT, 1)
        one = Value(self._builder, self._builder.load(self._address(index), typ=lane, align=1))
        return one.shuffled(one, [0] * self._code.lanes)

    def number(self, index: Index) -> Value:
        """One element, to be used as an index."""
        element = self._builder.load(self._address(index), typ=self._element)
        return Value(self._builder, self._builder.sext(element, _INDEX))

    def prefetch(self, index: Index) -> None:
        """Asks for it to be brought near. It may lie past the end."""
        to_read, into_second_level, as_data = _INT(0), _INT(2), _INT(1)
        _call(self._builder, "llvm.prefetch.p0", _VOID, self._address(index), to_read, into_second_level, as_data)

    def _load(self, index: Index, count: int) -> Any:
        return self._builder.load(self._address(index), typ=ir.VectorType(self._element, count), align=1)

    def _address(self, index: Index) -> Any:
        offset = index.raw if isinstance(index, Value) else _INDEX(index)
        return self._builder.gep(self.pointer, [offset], source_etype=self._element)


class Variable:
    """A value that changes from one turn of a loop to the next. It lives in a register."""

    def __init__(self, code: "Code", first: Value) -> None:
        self._builder, self._type = code.builder, first.raw.type
        with self._builder.goto_entry_block():
            self._slot = self._builder.alloca(self._type)
        self.value = first

    @property
    def value(self) -> Value:
        return Value(self._builder, self._builder.load(self._slot, typ=self._type))

    @value.setter
    def value(self, new: Value) -> None:
        self._builder.store(new.raw, self._slot)


class Code:
    """The body of one function, whose arguments are arrays."""

    def __init__(self, module: Any, name: str, instructions: InstructionSet, dtypes: Sequence[np.dtype]) -> None:
        self.instructions, self.lanes = instructions, instructions.lanes
        self._function = ir.Function(module, ir.FunctionType(_VOID, [_POINTER] * len(dtypes)), name)
        self._function.attributes.add("noinline")
        entry, body = self._function.append_basic_block(), self._function.append_basic_block()
        ir.IRBuilder(entry).branch(body)  # the entry holds only variables
        self.builder: Any = ir.IRBuilder(body)
        self.arguments = [Array(self, pointer, dtype) for pointer, dtype in zip(self._function.args, dtypes)]

    def finish(self) -> None:
        self.builder.ret_void()

    def call(self, kernel: Callable[..., None], arrays: Sequence[Array], constants: dict[str, Any]) -> None:
        """It is compiled once for each set of constants."""
        module, dtypes = self._function.module, [array.dtype for array in arrays]
        name = f"{kernel.__name__} {' '.join(map(str, dtypes))} {constants}"
        if name not in module.globals:
            callee = Code(module, name, self.instructions, dtypes)
            kernel(callee, *callee.arguments, **constants)
            callee.finish()
        self.builder.call(module.globals[name], [array.pointer for array in arrays])

    def constant(self, number: float) -> Value:
        """In every lane. An `int` gives integers."""
        element = _INT if isinstance(number, int) else ir.FloatType()
        return Value(self.builder, ir.Constant(ir.VectorType(element, self.lanes), number))

    def loop(self, count: int) -> Iterator[Value]:
        """As `range`, for a count of at least one."""
        index, body = Variable(self, Value(self.builder, _INDEX(0))), self._next_block()
        yield index.value
        index.value += 1
        after = self.builder.append_basic_block()
        self.builder.cbranch(self.builder.icmp_signed("<", index.value.raw, _INDEX(count)), body, after)
        self.builder.position_at_end(after)

    def if_any_positive(self, value: Value) -> Any:
        """Gives two contexts: for the code that runs if a lane is, which is rare, and for that which runs if not."""
        builder, bits = self.builder, ir.IntType(value.lanes)
        are_positive = builder.bitcast(builder.fcmp_ordered(">", value.raw, value.raw.type(0.0)), bits)
        return builder.if_else(builder.icmp_unsigned("!=", are_positive, bits(0)), likely=False)

    def share_out(self, counters: Array, count: int) -> Iterator[Value]:
        """As `loop`, for all the threads that run it together. Each leaves it once every turn has been finished.

        The two counters start at zero. A thread that comes late holds nobody up, since the others take its turns.
        """
        builder, taken, finished = self.builder, counters.pointer, (counters + 1).pointer
        taking = self._next_block()
        turn = builder.atomic_rmw("add", taken, _INT(1), "monotonic")
        working, waiting = builder.append_basic_block(), builder.append_basic_block()
        builder.cbranch(builder.icmp_signed("<", turn, _INT(count)), working, waiting)
        builder.position_at_end(working)
        yield Value(builder, builder.sext(turn, _INDEX))
        builder.atomic_rmw("add", finished, _INT(1), "release")
        builder.branch(taking)

        builder.position_at_end(waiting)
        is_unfinished = builder.icmp_signed("<", builder.load_atomic(finished, "acquire", 4, typ=_INT), _INT(count))
        with builder.if_then(is_unfinished):
            _call(builder, "sched_yield", _INT)
            builder.branch(waiting)

    def add_products(self, sums: Value, inputs: Value, weights: Value) -> Value:
        """To each lane, those of its group of rounded inputs and its group of weights, which are bytes or words."""
        builder, in_words = self.builder, weights.raw.type.element == _ELEMENTS["i2"]
        of_32_bits, of_16_bits = sums.raw.type, ir.VectorType(_ELEMENTS["i2"], 2 * self.lanes)
        if self.instructions.has_vnni:
            name = (_ADD_PAIRS_OF_WORDS if in_words else _ADD_FOURS_OF_BYTES)[self.lanes]
            arguments = sums.raw, inputs.raw, builder.bitcast(weights.raw, of_32_bits)
            return Value(builder, _call(builder, name, of_32_bits, *arguments))
        if self.instructions.products == "pairs" and not in_words:
            return sums + self.widened(self._pairs(inputs, weights))
        factors = builder.bitcast(inputs.raw, of_16_bits), builder.sext(weights.raw, of_16_bits)
        return sums + Value(builder, _call(builder, _PAIRS_OF_WORDS[self.lanes], of_32_bits, *factors))

    def add_pairs(self, words: Value, inputs: Value, weights: Value) -> Value:
        """To each 16-bit lane, the products of its two bytes of each.

        The empty piece of assembly keeps LLVM from putting such additions off, which would leave it short of registers.
        """
        total = (words + self._pairs(inputs, weights)).raw
        signature, in_one_register = ir.FunctionType(total.type, [total.type]), "=v,0"
        return Value(self.builder, self.builder.asm(signature, "", in_one_register, [total], side_effect=True))

    def widened(self, words: Value) -> Value:
        """Each two neighbours, added up in 32 bits."""
        result, ones = ir.VectorType(_INT, self.lanes), words.raw.type(1)
        return Value(self.builder, _call(self.builder, _PAIRS_OF_WORDS[self.lanes], result, words.raw, ones))

    def _pairs(self, inputs: Value, weights: Value) -> Value:
        result, name = ir.VectorType(_ELEMENTS["i2"], 2 * self.lanes), _PAIRS_OF_BYTES[self.lanes]
        return Value(self.builder, _call(self.builder, name, result, inputs.bits_as(BYTE).raw, weights.raw))

    def _next_block(self) -> Any:
        block = self.builder.append_basic_block()
        self.builder.branch(block)
        self.builder.position_at_end(block)
        return block


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """One of LLVM's or the C library's own functions."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(builder.module.globals.get(name) or ir.Function(builder.module, signature, name), arguments)
