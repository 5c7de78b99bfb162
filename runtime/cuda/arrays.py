"""Arrays on a GPU: new ones, copies in both directions, and the results that users are given."""

import functools
import math
from typing import Any

import numpy as np

from ...core import arrays, dlpack
from ...core.dlpack import Remote
from ...core.dtypes import Array, DType
from ...core.sizes import dense_strides
from ..program import reach
from .device import Device, Memory
from .driver import call


class _Owned:
    """Has NumPy describe memory on a GPU, and keep it for as long as any view lasts."""

    def __init__(self, memory: Memory, size: int) -> None:
        self.memory = memory
        self.__array_interface__ = {
            "data": (memory.address, False),
            "shape": (size,),
            "typestr": "|u1",
            "version": 3,
        }


def _over(
    device: Device, memory: Memory, shape: tuple[int, ...], dtype: DType, strides: tuple[int, ...]
) -> Remote:
    low, high = reach(shape, strides, dtype.itemsize) if all(shape) else (0, 1)
    return Remote.of(
        np.ndarray(shape, dtype, np.asarray(_Owned(memory, high - low)), -low, strides), device.number
    )


def empty(device: Device, shape: tuple[int, ...], dtype: DType) -> Remote:
    return DeviceArray(device, shape, dtype)._remote


def copied(device: Device, array: Array) -> Remote:
    """From either side. The strides are kept, unless that would mean sending gaps from the CPU."""
    if not array.size:
        return empty(device, array.shape, array.dtype)
    low, high = reach(array.shape, array.strides, array.itemsize)
    remote = isinstance(array, Remote)
    if not remote and (high - low > array.nbytes or any(stride % array.itemsize for stride in array.strides)):
        array, low, high = arrays.copy(array, array.dtype), 0, array.nbytes
    memory = device.allocate(high - low)
    call("cuMemcpyDtoD" if remote else "cuMemcpyHtoD", memory.address, array.ctypes.data + low, high - low)
    return _over(device, memory, array.shape, array.dtype, array.strides)


def fetch(device: Device, source: Array, target: Array) -> Array:
    """The source is C-ordered."""
    if target.flags.c_contiguous and target.dtype == source.dtype:
        return device.download(source.ctypes.data, target)
    target[...] = device.download(source.ctypes.data, np.empty(source.shape, source.dtype))
    return target


class DeviceArray(dlpack.Resident):
    """A result on a GPU. `torch.from_dlpack` and `cupy.from_dlpack` take it without a copy."""

    def __init__(self, device: Device, shape: tuple[int, ...], dtype: DType) -> None:
        """A new one, in C order."""
        self._device, self._memory = device, device.allocate(math.prod(shape) * dtype.itemsize)
        self.gpu, self.address = device.number, self._memory.address
        self.shape, self.dtype, self.ndim = shape, dtype, len(shape)

    @functools.cached_property
    def _remote(self) -> Remote:  # type: ignore[override]
        strides = dense_strides(self.shape, self.dtype.itemsize)
        return _over(self._device, self._memory, self.shape, self.dtype, strides)

    def numpy(self) -> Array:
        """A copy on the CPU."""
        return self._device.run(fetch, self._device, self._remote, np.empty(self.shape, self.dtype))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("an array on a GPU cannot be read on the CPU without a copy")
        return np.asarray(self.numpy(), dtype)

    def __bool__(self) -> bool:
        return bool(self.numpy())

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self._device.number

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        """Its elements are ready, so no stream need wait."""
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("a DeviceArray is only shared where it is. Its numpy() makes a copy on the CPU")
        self._memory.lent[:] = [True]
        return dlpack.capsule_of(self._remote, max_version)

    def __repr__(self) -> str:
        return f"<DeviceArray {self.dtype} {list(self.shape)} on GPU {self._device.number}>"
