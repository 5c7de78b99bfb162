"""From a description of code to code that can be called, through the memory and disk caches."""

import weakref
from collections.abc import Callable

from ..codegen import machine, maths
from ..codegen.kernel import SYMBOL, Code
from ..core.cpus import CPU
from . import cache, capi


class LoadedKernel:
    def __init__(self, code: machine.LoadedCode) -> None:
        self._code, self.address = code, code.address(SYMBOL)
        if table := code.address(maths.LIBM_TABLE):
            capi.fill(table, maths.LIBM)


_loaded: weakref.WeakValueDictionary[tuple[Code, CPU, int], LoadedKernel] = weakref.WeakValueDictionary()


def object_code(description: object, ir: Callable[[CPU], str], cpu: CPU, opt_level: int) -> bytes:
    key = cache.key(repr((description, cpu, opt_level)))
    with machine.locked():  # threads that want the same code compile it once
        code = cache.read(key)
        if code is None:
            code = machine.object_code(ir(cpu), cpu, opt_level)
            cache.write(key, code)
    return code


def load(kernel: Code, cpu: CPU, opt_level: int) -> LoadedKernel:
    """The kernel's code, shared by all who hold it and freed after the last."""
    loaded = _loaded.get((kernel, cpu, opt_level))
    if loaded is None:
        code = machine.LoadedCode(object_code(kernel, kernel.ir, cpu, opt_level), cpu)
        loaded = _loaded[kernel, cpu, opt_level] = LoadedKernel(code)
    return loaded
