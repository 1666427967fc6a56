"""Compile the kernels for this CPU into an object file: `python -m` this module, with its path.

The file needs nothing of Numba or Python, so the process that generates never imports Numba.
"""

import os
import sys
from pathlib import Path
from typing import Any

from filelock import FileLock

from steadyrun.models.generation.native import machine_code


def optimised() -> tuple[Any, Any]:
    """The kernels as one module of LLVM, and the machine to emit it for."""
    import llvmlite.binding as llvm
    import numba

    from steadyrun.models.generation.native import kernels

    module = llvm.parse_assembly("")
    for name in machine_code.KERNELS:
        function = numba.cfunc("void(int64)", **kernels.OPTIONS)(getattr(kernels, name))
        part = llvm.parse_assembly(function.inspect_llvm())
        part.get_function(function.native_name).name = name
        module.link_in(part)
    # With the rest private, LLVM sees that nothing raises, and drops the calls into Python.
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name not in machine_code.KERNELS:
            value.linkage = "internal"
    cpu, features = machine_code.processor()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    machine = target.create_target_machine(cpu, features, opt=3, reloc="pic", codemodel="small")
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2))
    passes.getModulePassManager().run(module, passes)
    return module, machine


def build(path: Path) -> None:
    with FileLock(path.with_suffix(".lock")):
        if machine_code.read(path) is None:  # else another process has just built it
            module, machine = optimised()
            machine_code.write(path, machine.emit_object(module))


if __name__ == "__main__":
    os.nice(5)  # the sample that is being made meanwhile comes first
    build(Path(sys.argv[1]))
