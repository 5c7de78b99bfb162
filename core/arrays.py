"""Turns what users pass into arrays that the native entry takes as they are."""

import math
from typing import Any

import numpy as np

from . import dlpack
from .dtypes import Array, DType, widened
from .errors import ArgumentError, OutOfMemoryError

ALIGNMENT = 64


def view(thing: Any, what: str, anywhere: bool = False) -> Array:
    """`thing` as a plain ndarray, over the same memory where it has any. On a GPU, it gives a `Remote`."""
    if type(thing) is np.ndarray:
        return thing
    if isinstance(thing, np.ndarray) and np.ma.is_masked(thing):
        raise ArgumentError(f"{what} has masked elements, which a product would use. Fill them first")
    if getattr(thing, "requires_grad", False):
        raise ArgumentError(f"{what} requires gradients, which stratagemm does not record. Detach it first")
    # PyTorch marks a negated view with a flag that DLPack drops.
    if hasattr(thing, "resolve_neg") and thing.is_neg():
        raise ArgumentError(f"{what} is a lazily negated tensor. Call resolve_neg() on it first")
    try:
        if (gpu := dlpack.gpu_of(thing)) is None:
            return dlpack.to_numpy(thing) if is_foreign(thing) else np.asarray(thing)
        if anywhere:
            return thing if isinstance(thing, np.ndarray) else dlpack.to_remote(thing, gpu)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise ArgumentError(f"{what} cannot be read as an array in this machine's memory: {error}") from None
    raise ArgumentError(f"{what} is on a GPU. Pass it as an operand for a cuda target, or copy it to the CPU")


def writable_view(thing: Any, what: str, anywhere: bool = False) -> Array:
    if not isinstance(thing, np.ndarray) and not hasattr(thing, "__dlpack__"):
        raise ArgumentError(f"{what} must be an array, got {type(thing).__name__}")
    array = view(thing, what, anywhere)
    if not array.flags.writeable:
        raise ArgumentError(f"{what} is read-only")
    if (
        any(size > 1 and stride == 0 for size, stride in zip(array.shape, array.strides, strict=True))
        and array.size
    ):
        raise ArgumentError(f"{what} is a broadcast view, whose elements share memory")
    return array


def is_plain(array: Array) -> bool:
    """Whether kernels and libraries can read it in place."""
    return array.flags.aligned and array.dtype.isnative


def plain(array: Array) -> Array:
    kept = is_plain(array) or isinstance(array, dlpack.Remote)
    return array if kept else copy(array, array.dtype.newbyteorder("="))


def copy(array: Array, dtype: DType) -> Array:
    try:
        return np.array(array, dtype, order="C")
    except MemoryError as error:
        raise OutOfMemoryError(f"a copy of an array does not fit in memory: {error}") from None


def as_bytes(array: Array) -> memoryview:
    """In C order, and without a copy if it is so."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def refuse_self_overlap(array: Array, what: str) -> None:
    """By marking each element's bytes on a map of them all."""
    if array.size and not takes_results(array):
        strides = (*map(abs, array.strides), 1)
        marks = np.zeros(
            sum(stride * (size - 1) for stride, size in zip(strides, array.shape, strict=False))
            + array.itemsize,
            bool,
        )
        np.lib.stride_tricks.as_strided(marks, (*array.shape, array.itemsize), strides)[...] = True
        if np.count_nonzero(marks) < array.nbytes:
            raise ArgumentError(f"parts of {what} share memory")


def takes_results(array: Array) -> bool:
    """Whether threads can write it in place: each axis steps clear of all the finer ones."""
    covered = array.itemsize
    for stride, size in sorted(
        (abs(stride), size) for stride, size in zip(array.strides, array.shape, strict=True)
    ):
        if size > 1 and stride < covered and array.size:
            return False
        covered += stride * (size - 1)
    return is_plain(array) and array.flags.writeable


def empty(what: str, shape: tuple[int, ...], dtype: DType) -> Array:
    """Aligned as JAX needs, to take it without a copy."""
    try:
        memory = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
        return np.ndarray(shape, dtype, memory, -memory.ctypes.data % ALIGNMENT)
    except (MemoryError, ValueError) as error:
        raise OutOfMemoryError(f"{what} does not fit in memory: {error}") from None


def for_sharing(results: Any) -> Any:
    """A call's result or tuple of them, aligned. Large ones are already."""
    if isinstance(results, tuple):
        return tuple(map(for_sharing, results))
    if type(results) is not np.ndarray or not results.ctypes.data % ALIGNMENT:
        return results
    aligned = empty("a result", results.shape, results.dtype)
    aligned[...] = results
    return aligned


def is_foreign(thing: Any) -> bool:
    return hasattr(thing, "__dlpack__") and not isinstance(thing, np.ndarray)


def made_up(name: str, shape: tuple[int, ...], dtype: DType) -> Array:
    """An input of random floats, or else of ones, which suit both masks and token ids."""
    array = empty(f"input {name!r}", shape, dtype)
    array[...] = (
        np.random.default_rng(0).standard_normal(shape, np.float32) if widened(dtype).kind == "f" else 1
    )
    return array
