"""Steps written in Python, as users' own implementations are."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from ..core.dtypes import Array, DType
from .workspace import Workspace

_WORDS = ctypes.POINTER(ctypes.c_int64)
_KERNEL = ctypes.CFUNCTYPE(ctypes.c_int64, _WORDS, _WORDS, _WORDS, *[ctypes.c_int64] * 3)
_failure = threading.local()


class Strided(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class PythonKernel:
    """Calls `function(*operands, result)` with arrays over the step's memory."""

    def __init__(self, function: Callable[..., object], layouts: Sequence[Strided], space: Workspace) -> None:
        def run(places: Sequence[int], _: object, buffers: Sequence[int], *unused: int) -> int:
            # The function may call us again on this thread, and must not be given the workspace in use.
            held, space.buffer = space.buffer, Workspace.buffer
            try:
                addresses = (
                    buffers[places[2 * index]] + places[2 * index + 1] for index in range(len(layouts))
                )
                *operands, result = map(_array, addresses, layouts, strict=True)
                for operand in operands:
                    operand.flags.writeable = False
                function(*operands, result)
            except BaseException as error:  # it cannot cross native code, so the entry raises it afterwards
                _failure.error = error
                return 1
            finally:
                space.buffer = held
            return 0

        self._code = _KERNEL(run)
        self.address = ctypes.cast(self._code, ctypes.c_void_p).value or 0


def raise_failure() -> None:
    raise _failure.__dict__.pop("error")


def _array(address: int, layout: Strided) -> Array:
    interface = {
        "data": (address, False),
        "typestr": f"|V{layout.dtype.itemsize}",
        "shape": layout.shape,
        "strides": layout.strides,
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface)).view(layout.dtype)
