"""Arrays from other libraries. NumPy refuses DLPack's bfloat16, so that is relabelled on its way in."""

import ctypes
from typing import Any

import numpy as np

from .dtypes import BFLOAT16, Array

_UNSIGNED, _BFLOAT = 1, 4  # DLDataTypeCode
# Where the tensor's type code lies, by the capsule's name. Its bit count follows.
_TYPE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}

_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Relabelling:
    def __init__(self, source: Any) -> None:
        self._source, self.relabelled = source, False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._source.__dlpack__(**options)
        name = _name(capsule)
        dtype = (ctypes.c_uint8 * 2).from_address(_pointer(capsule, name) + _TYPE_OFFSETS[name])
        if list(dtype) == [_BFLOAT, 16]:
            dtype[0], self.relabelled = _UNSIGNED, True
        return capsule


def to_numpy(thing: Any) -> Array:
    if "bfloat16" not in str(getattr(thing, "dtype", "bfloat16")):
        return np.from_dlpack(thing)
    source: Any = _Relabelling(thing)
    array = np.from_dlpack(source)
    return array.view(BFLOAT16) if source.relabelled else array
