"""Intel's oneMKL, through its strided batch routines."""

import contextlib
import ctypes
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from ...codegen.kernel import Launch
from ...core.errors import UnavailableError
from ...core.target import Target
from ...schedules.problem import Product
from ..row import LIBRARY as PRIORITY
from ..row import Row
from . import gemm
from .library import Binding, Library

# The plain names take whichever integers the user's MKL_INTERFACE_LAYER says. These always take 64 bits.
SYMBOLS = {
    **{f"{letter}gemm": f"cblas_{letter}gemm_batch_strided_64" for letter in gemm.LETTERS.values()},
    "get_threads": "MKL_Get_Max_Threads",
    "set_threads": "MKL_Set_Num_Threads_Local",
    "version": "MKL_Get_Version_String",
}
_PATTERN = "libmkl_rt.so*"


def _places() -> Iterator[str]:
    import importlib.metadata  # slow to import, and needed only here

    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        yield from (
            os.path.normpath(file.locate())
            for file in importlib.metadata.files("mkl") or ()
            if file.match(_PATTERN)
        )
    for prefix in filter(None, (sys.prefix, os.environ.get("CONDA_PREFIX"), os.environ.get("MKLROOT"))):
        for folder in ("lib", "lib/intel64"):
            yield from map(str, sorted(Path(prefix, folder).glob(_PATTERN), reverse=True))
    yield from ("libmkl_rt.so.3", "libmkl_rt.so.2", "libmkl_rt.so")


def _bind(path: str, handle: ctypes.CDLL) -> Binding:
    if missing := [symbol for symbol in SYMBOLS.values() if not hasattr(handle, symbol)]:
        raise UnavailableError(f"{path}: no {missing[0]}, so it is too old or is not MKL")
    text = ctypes.create_string_buffer(256)
    handle[SYMBOLS["version"]](text, len(text) - 1)
    version = re.search(r"Version ([\d.]+)", text.value.decode(errors="replace"))
    return Binding(path, f"MKL {version[1]}" if version else "MKL", SYMBOLS, 64, handle)


LIBRARY = Library("mkl", "Install it with `pip install mkl` (x86-64 only)", _places, _bind)


def _rejects(product: Product, target: Target) -> str | None:
    if target.cpu.architecture != "x86_64":
        return "MKL runs only on x86-64"
    return gemm.rejects(product, LIBRARY.if_open())


def _summary(product: Product, target: Target) -> str:
    binding = LIBRARY.if_open()
    return f"{SYMBOLS[gemm.routine(product.dtype)]}, {binding.title if binding else 'MKL'}"


def _launch(product: Product, target: Target, threads: int) -> Launch:
    binding = LIBRARY.open()
    control = binding.address("get_threads"), binding.address("set_threads"), threads
    return gemm.launch(product, target.cpu, binding, batched=True, thread_control=control)


ROWS = (Row("batch_matmul.mkl", PRIORITY, _rejects, _summary, _launch),)
