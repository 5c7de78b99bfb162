"""Any CBLAS, through plain GEMM in a native loop. NumPy's own comes first."""

import ctypes
import os
from collections.abc import Iterator
from typing import Any

import threadpoolctl

from ...core.errors import UnavailableError
from . import calling
from .library import Binding, Library
from .rows import Rows

# How builds spell their routines, and how wide their integers are sure to be.
_SPELLINGS = (
    ("scipy_cblas_{}64_", 64),
    ("cblas_{}64_", 64),
    ("cblas_{}_64", 64),
    ("scipy_cblas_{}", 32),
    ("cblas_{}", 32),
)
_GEMMS = [f"{letter}gemm" for letter in calling.LETTERS.values()]
_OTHERS = [
    letter + name for letter in calling.LETTERS.values() for name in ("gemv", "syrk", "trsm", "axpy", "copy")
]
_SYSTEM = (
    "libopenblas.so.0",
    "libblis.so.4",
    "libcblas.so.3",
    "libblas.so.3",
    "/System/Library/Frameworks/Accelerate.framework/Accelerate",
)
_TITLES = {"openblas": "OpenBLAS", "blis": "BLIS", "mkl": "MKL", "flexiblas": "FlexiBLAS"}


def _in_process() -> list[dict[str, Any]]:
    return list(threadpoolctl.ThreadpoolController().select(user_api="blas").info())


def _places() -> Iterator[str]:
    yield from sorted((found["filepath"] for found in _in_process()), key=lambda path: "numpy" not in path)
    yield from _SYSTEM


def _bind(path: str, handle: ctypes.CDLL) -> Binding:
    for spelling, bits in _SPELLINGS:
        symbols = {name: spelling.format(name) for name in _GEMMS}
        if all(hasattr(handle, symbol) for symbol in symbols.values()):
            others = {name: spelling.format(name) for name in _OTHERS}
            symbols |= {name: symbol for name, symbol in others.items() if hasattr(handle, symbol)}
            return Binding(path, _title(path), symbols, bits, handle)
    raise UnavailableError(f"{path}: no cblas_sgemm, cblas_dgemm, cblas_cgemm and cblas_zgemm")


def _title(path: str) -> str:
    for found in _in_process():
        if found["filepath"] == os.path.realpath(path):
            return f"{_TITLES.get(found['internal_api'], 'CBLAS')} {found['version'] or ''}".strip()
    return os.path.basename(path)


LIBRARY = Library("cblas", "Install one, such as OpenBLAS with `apt install libopenblas0`", _places, _bind)


def _spelling(name: str) -> str | None:
    return f"cblas_{name}" if name in (*_GEMMS, *_OTHERS) else None


ROWS = Rows(LIBRARY, _spelling).all()
