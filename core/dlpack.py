"""Arrays to and from other libraries.

NumPy reads and writes DLPack's capsules. What it would refuse, which is a GPU's memory and the dtypes of
`ml_dtypes`, is relabelled on the way.
"""

import contextlib
import ctypes
import sys
from typing import Any

import numpy as np

from .dtypes import BFLOAT16, FLOAT8, Array, DType

CPU, CUDA, CUDA_MANAGED = 1, 2, 13  # DLDeviceType
LEGACY_STREAM = 1  # CUDA's default stream, to DLPack and to the driver alike
_UNSIGNED = 1  # DLDataTypeCode
_CODES = {BFLOAT16: 4, FLOAT8: 10}
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}  # by the capsule's name

_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Labels(ctypes.Structure):
    """The start of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )

    @staticmethod
    def of(capsule: Any) -> Labels:
        name = _name(capsule)
        return Labels.from_address(_pointer(capsule, name) + _TENSOR_OFFSETS[name])


class Remote(np.ndarray[Any, Any]):
    """The layout of an array on a GPU. Its elements cannot be touched, so users are never given one."""

    gpu: int
    __array_ufunc__ = None  # type: ignore[assignment]

    @staticmethod
    def of(array: Array, gpu: int) -> Remote:
        remote = array.view(Remote)
        remote.gpu = gpu
        return remote

    def __repr__(self) -> str:
        return f"<{self.dtype} {list(self.shape)} on a GPU>"

    __str__ = __repr__


class Resident:
    """An array of our own on a GPU."""

    _remote: Remote


class _Relabelling:
    def __init__(self, source: Any, **options: Any) -> None:
        self._source, self._options = source, options
        self.dtype: DType | None = None

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._source.__dlpack__(**options | self._options)
        labels = Labels.of(capsule)
        if self._options:
            labels.device_type, labels.device = CPU, 0
        for dtype, code in _CODES.items():
            if (labels.code, labels.bits) == (code, dtype.itemsize * 8):
                labels.code, self.dtype = _UNSIGNED, dtype
        return capsule

    def array(self) -> Array:
        array = np.from_dlpack(self)
        return array if self.dtype is None else array.view(self.dtype)


def to_numpy(thing: Any) -> Array:
    name = str(getattr(thing, "dtype", BFLOAT16))
    return _Relabelling(thing).array() if "bfloat16" in name or "float8" in name else np.from_dlpack(thing)


def gpu_of(thing: Any) -> int | None:
    """The number of the GPU that holds it, if one does."""
    if isinstance(thing, np.ndarray) or not hasattr(thing, "__dlpack_device__"):
        return thing.gpu if type(thing) is Remote else None
    kind, number = thing.__dlpack_device__()
    return int(number) if kind in (CUDA, CUDA_MANAGED) else None


def to_remote(thing: Any, gpu: int) -> Remote:
    """Its owner makes the default stream, which is the one that we use, wait for its elements."""
    if isinstance(thing, Resident):
        return thing._remote
    torch = sys.modules.get("torch")  # it exports only from its current GPU
    with torch.cuda.device(gpu) if torch and isinstance(thing, torch.Tensor) else contextlib.nullcontext():
        return Remote.of(_Relabelling(thing, stream=LEGACY_STREAM).array(), gpu)


def capsule_of(array: Array, max_version: tuple[int, int] | None = None) -> Any:
    code = _CODES.get(array.dtype)
    plain = array.view(array.dtype if code is None else f"u{array.itemsize}", np.ndarray)
    capsule = plain.__dlpack__(max_version=max_version) if max_version else plain.__dlpack__()
    labels = Labels.of(capsule)
    labels.code = labels.code if code is None else code
    if isinstance(array, Remote):
        labels.device_type, labels.device = CUDA, array.gpu
    return capsule


class Exported:
    """A NumPy array of any dtype that DLPack has, for another library's `from_dlpack`."""

    def __init__(self, array: Array) -> None:
        self._array = array

    def __dlpack_device__(self) -> tuple[int, int]:
        return CPU, 0

    def __dlpack__(self, *, max_version: Any = None, copy: bool | None = None, **_: Any) -> Any:
        return capsule_of(self._array.copy() if copy else self._array, max_version)
