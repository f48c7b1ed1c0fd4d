"""From `Code` to a function that this process can call."""

import ctypes
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from .instructions import InstructionSet

_LEVELS = {8: "x86-64-v3", 16: "x86-64-v4"}  # by lanes


class Function:
    """One function of an object file, to be called with NumPy arrays. Other Python threads run meanwhile."""

    def __init__(self, machine_code: bytes, name: str) -> None:
        _start_llvm()
        linker = llvm.JITLibraryBuilder().add_object_img(machine_code).add_current_process().export_symbol(name)
        self._library = linker.link(llvm.create_lljit_compiler(), name)  # which owns the code
        self._function = ctypes.CFUNCTYPE(None)(self._library[name])

    def __call__(self, *arrays: np.ndarray) -> None:
        self._function(*(ctypes.c_void_p(array.ctypes.data) for array in arrays))


def compiled(module: Any, instructions: InstructionSet) -> bytes:
    """An object file."""
    _start_llvm()
    target, level = llvm.Target.from_default_triple(), _LEVELS[instructions.lanes]
    # The large code model, since the loader may put the code and its constants more than 2 GB apart.
    machine = target.create_target_machine(level, f"+{instructions.feature}", opt=3, reloc="static", codemodel="large")
    parsed = llvm.parse_assembly(str(module))
    parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
    parsed.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = False  # it would only slow the compiler
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(parsed, passes)
    return machine.emit_object(parsed)


def _start_llvm() -> None:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
