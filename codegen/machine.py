"""Everything that LLVM itself does: from IR to assembly or object bytes, and from those to callable code."""

import contextlib
import ctypes
import functools
import mmap
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from ..core import signals
from ..core.cpus import CPU, GENERIC
from ..core.errors import OutOfMemoryError, UnavailableError
from ..core.gpus import REMEDY
from .maths import LIBDEVICE_PREFIX

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
VERSION = ".".join(map(str, llvm.llvm_version_info))

# Branching to a 32-bit division triples the blocks that LLVM must compile, round code that is never hot.
_TUNING = {"x86_64": ["-idivq-to-divl"], "aarch64": [], "nvptx64": []}

lock = threading.RLock()
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


@contextlib.contextmanager
def locked() -> Iterator[None]:
    """A fork waits for this, so that no child inherits LLVM in the middle of a job.

    Signals wait too. If interrupted, llvmlite keeps its lock or frees a thing twice, and Python 3.14's `with`
    can keep ours.
    """
    with signals.deferred(), lock:
        yield


def exclusive[**Options, Result](function: Callable[Options, Result]) -> Callable[Options, Result]:
    @functools.wraps(function)
    def call(*positional: Options.args, **named: Options.kwargs) -> Result:
        with locked():
            return function(*positional, **named)

    return call


def _check_room(input_bytes: int) -> None:
    """LLVM aborts the process when an allocation fails, so this first asks for more than it will need."""
    size = 16 * 2**20 + 128 * input_bytes
    try:
        mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE).close()
    except OSError as error:
        raise OutOfMemoryError(f"cannot allocate {size / 2**20:,.0f} MiB for the compiler") from error


@exclusive
def object_code(ir: str, cpu: CPU, opt_level: int) -> bytes:
    """For a GPU it is PTX, which the driver compiles."""
    if cpu.is_gpu:
        return assembly(ir, cpu, opt_level).encode()
    with _optimised(ir, cpu, opt_level) as (module, machine):
        return bytes(machine.emit_object(module))


@exclusive
def assembly(ir: str, cpu: CPU, opt_level: int) -> str:
    with _optimised(ir, cpu, opt_level) as (module, machine):
        return str(machine.emit_assembly(module))


class LoadedCode:
    """Object bytes made executable. Once this object is gone, the next load frees the code."""

    @exclusive
    def __init__(self, code: bytes, cpu: CPU) -> None:
        while _dropped:
            for resource in _resources.pop(_dropped.pop()):
                resource.close()
        _check_room(len(code))
        context = llvm.create_context()
        empty = llvm.parse_assembly("", context)
        self._engine = llvm.create_mcjit_compiler(empty, _target_machine(cpu, 0), use_lmm=True)
        # The collector may come anywhere, and drops what is raised within it, so it runs no Python.
        _resources[weakref.ref(self, _dropped.append)] = self._engine, context
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    @exclusive
    def address(self, name: str) -> int:
        return int(self._engine.get_global_value_address(name))


_resources: dict[weakref.ref[LoadedCode], tuple[Any, Any]] = {}
_dropped: list[weakref.ref[LoadedCode]] = []
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_resources))  # other threads may be running code as Python exits


@contextlib.contextmanager
def _optimised(ir: str, cpu: CPU, opt_level: int) -> Iterator[tuple[Any, Any]]:
    _check_room(len(ir))
    # LLVM never frees a context's types and constants, so each job has a context of its own.
    with (
        llvm.create_context() as context,
        llvm.parse_assembly(ir, context) as module,
        _target_machine(cpu, opt_level) as machine,
        llvm.create_pipeline_tuning_options(0) as options,
        llvm.create_pass_builder(machine, options) as builder,
    ):
        if f"@{LIBDEVICE_PREFIX}" in ir:
            _link_libdevice(module, context, builder)
        module.verify()  # bad IR would abort the process
        _passes().run(module, builder)
        yield module, machine


def _link_libdevice(module: Any, context: Any, builder: Any) -> None:
    try:
        from cuda.pathfinder import find_bitcode_lib

        path = Path(find_bitcode_lib("device"))
    except (ImportError, RuntimeError) as error:
        raise UnavailableError(
            f"libdevice, for trigonometry and powers, was not found: {error}. {REMEDY}"
        ) from error
    kernels = {function.name for function in module.functions if not function.is_declaration}
    library = llvm.parse_bitcode(path.read_bytes(), context)
    library.triple, library.data_layout = module.triple, module.data_layout
    module.link_in(library)
    for function in module.functions:
        if not function.is_declaration and function.name not in kernels:
            function.linkage = "internal"
    passes = llvm.create_new_module_pass_manager()
    passes.add_always_inliner_pass()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, builder)


@functools.cache
def _passes() -> Any:
    """Templates emit the loops and vectors that they want, so tidying up is all that is left."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_aggressive_dce_pass()
    return passes


def _target_machine(cpu: CPU, opt_level: int) -> Any:
    return llvm.Target.from_triple(cpu.triple).create_target_machine(
        cpu=cpu.name if cpu.is_gpu else GENERIC[cpu.architecture],
        features=",".join([*(f"+{feature}" for feature in cpu.features), *_TUNING[cpu.architecture]]),
        opt=opt_level,
        reloc="pic",
        codemodel="small",
    )
