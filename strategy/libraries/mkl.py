"""Intel's oneMKL, through its strided batch and group routines."""

import contextlib
import ctypes
import functools
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ...codegen import machine
from ...core.errors import UnavailableError
from ...core.target import Target
from . import calling, mkl_layers
from .library import Binding, Library
from .rows import Rows

_OTHERS = {
    **{name: f"{name}_batch_strided" for name in ("gemv", "syrk", "trsm", "dgmm", "axpy", "copy")},
    "axpby": "axpby",
    "gemmt": "gemmtr",
}
_OPTIONAL = {
    "ssyrk_single": "cblas_ssyrk_64",
    **{name: f"cblas_{name}_64" for name in calling.NARROW.values()},
    **{
        letter + name: f"cblas_{letter}{spelled}_64"
        for letter in calling.LETTERS.values()
        for name, spelled in _OTHERS.items()
    },
}
# The plain names take whichever integers the user's MKL_INTERFACE_LAYER says. These always take 64 bits.
SYMBOLS = {
    **{f"{letter}gemm": f"cblas_{letter}gemm_batch_strided_64" for letter in calling.LETTERS.values()},
    **{f"{letter}gemm_group": f"cblas_{letter}gemm_batch_64" for letter in calling.LETTERS.values()},
    **_OPTIONAL,
    "get_threads": "MKL_Get_Max_Threads",
    "set_threads": "MKL_Set_Num_Threads_Local",
    "version": "MKL_Get_Version_String",
}
_BYTES = "gemm_s8u8s32"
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
    symbols = {name: symbol for name, symbol in SYMBOLS.items() if hasattr(handle, symbol)}
    for name in (f"{letter}gemmt" for letter in calling.LETTERS.values()):  # its name before 2025
        if name not in symbols and hasattr(handle, f"cblas_{name}_64"):
            symbols[name] = f"cblas_{name}_64"
    if missing := [SYMBOLS[name] for name in SYMBOLS if name not in (*symbols, *_OPTIONAL)]:
        raise UnavailableError(f"{path}: no {missing[0]}, so it is too old or is not MKL")
    text = ctypes.create_string_buffer(256)
    handle[SYMBOLS["version"]](text, len(text) - 1)
    version = re.search(r"Version ([\d.]+)", text.value.decode(errors="replace"))
    is_exact = functools.cache(lambda name: name != _BYTES or _sums_bytes_exactly(handle[SYMBOLS[name]]))
    return Binding(path, f"MKL {version[1]}" if version else "MKL", symbols, 64, handle, is_exact)


def _sums_bytes_exactly(routine: Any) -> bool:
    """Without VNNI it may saturate at 16 bits. Sizes choose its kernel, so several are tried."""
    wide, flags = ctypes.c_int64, (calling.ROW_MAJOR, *[calling.NO_TRANSPOSE] * 2, calling.FIXED_OFFSET)
    for m, n, k in ((1, 1, 2), (1, 64, 601), (48, 48, 601)):
        a, b, c = np.full((m, k), 255, np.uint8), np.full((k, n), 127, np.int8), np.zeros((m, n), np.int32)
        operands = a.ctypes, wide(k), 0, b.ctypes, wide(n), 0, ctypes.c_float(0), c.ctypes, wide(n)
        with machine.locked():  # which a fork waits for
            routine(
                *flags,
                wide(m),
                wide(n),
                wide(k),
                ctypes.c_float(1),
                *operands,
                ctypes.byref(ctypes.c_int32()),
            )
        if (c != 255 * 127 * k).any():
            return False
    return True


LIBRARY = Library("mkl", "Install it with `pip install mkl` (x86-64 only)", _places, _bind)


def _elsewhere(target: Target) -> str | None:
    return None if target.cpu.architecture == "x86_64" else "MKL runs only on x86-64"


def _thread_control(threads: int) -> tuple[int, ...]:
    binding = LIBRARY.open()
    return binding.address("get_threads"), binding.address("set_threads"), mkl_layers.usable_threads(threads)


ROWS = Rows(LIBRARY, SYMBOLS.get, _elsewhere, _thread_control).all()
