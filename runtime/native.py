"""Builds and loads the runtime's own code, the front, the entry and the pool, once in a process."""

import ctypes
from collections.abc import Callable
from typing import Any

from ..codegen import machine
from ..codegen.builder import Unit
from ..core import cpus
from . import capi, entry, front, loader, pool
from .routes import CallCache

_METH_FASTCALL, _METH_KEYWORDS = 0x80, 0x2


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def python_api(name: str, result: Any, *parameters: Any) -> Callable[..., Any]:
    """A function of CPython's, with a prototype of our own: `ctypes.pythonapi` shares its with everyone."""
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


_new_function = python_api(
    "PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)
keep_for_ever = python_api("Py_IncRef", None, ctypes.py_object)


class Runtime:
    def __init__(self) -> None:
        cpu = cpus.host()
        # Optimising would double a first compile's wait to save 30 ns a call.
        code = machine.LoadedCode(loader.object_code(("runtime", capi.LAYOUT), _ir, cpu, opt_level=0), cpu)
        capi.fill(code.address(capi.TABLE), capi.FUNCTIONS, capi.OBJECTS.values())
        self.worker = code.address(pool.WORKER)
        self.operator_front = code.address(front.BY_TEXT)
        self.pool = (ctypes.c_int64 * (pool.POOL_BYTES // 8)).from_address(code.address(pool.POOL))
        self._entry, self._front = (
            _MethodDefinition(b"call", code.address(name), _METH_FASTCALL | _METH_KEYWORDS, None)
            for name in (entry.ENTRY, front.BY_SHAPES)
        )
        self._code = code
        # Workers run this code until the process ends, so it must outlive the interpreter's clean-up.
        keep_for_ever(self)

    def new_entry(self, hooks: entry.Hooks) -> Callable[..., Any]:
        function: Callable[..., Any] = _new_function(ctypes.addressof(self._entry), hooks, None)
        return function

    def new_front(self, cache: CallCache) -> Callable[..., Any]:
        """For routes that each serve arrays of one shape."""
        function: Callable[..., Any] = _new_function(ctypes.addressof(self._front), cache, None)
        return function


loaded: Runtime | None = None


def runtime() -> Runtime:
    global loaded
    if loaded is None:
        with machine.locked():
            loaded = loaded or Runtime()
    return loaded


def _ir(cpu: cpus.CPU) -> str:
    unit = Unit(cpu)
    capi.declare(unit)
    pool.define(unit)
    entry.define(unit)
    front.define(unit)
    return str(unit)
