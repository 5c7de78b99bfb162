"""Shapes, whose sizes are numbers or names that get their value at call time."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from .errors import ShapeError
from .symbols import Size, Symbol

type Shape = tuple[Size, ...]

MAX_RANK = 64  # NumPy's limit
MAX_ELEMENTS = 2**58  # keeps every byte offset of the widest dtype within 63 bits


def as_size(size: Any, what: str) -> int:
    if isinstance(size, bool) or not isinstance(size, int | np.integer) or size < 0:
        raise ShapeError(f"{what}: {size!r} is not a size. Use a whole number from 0 up")
    return int(size)


def as_shape(shape: Any, what: str) -> Shape:
    """A user's shape, checked; `what` says whose it is in an error."""
    if not isinstance(shape, tuple | list):
        raise ShapeError(f"{what}: the shape must be a tuple of sizes and names, got {shape!r}")
    if len(shape) > MAX_RANK:
        raise ShapeError(f"{what}: rank {len(shape)} is above the limit of {MAX_RANK}")
    checked = tuple(
        [size if type(size) is int and size >= 0 else _as_size_or_name(size, what) for size in shape]
    )
    if math.prod(size for size in checked if isinstance(size, int) and size) > MAX_ELEMENTS:
        raise ShapeError(f"{what}: {show(checked)} is above the limit of 2**58 elements")
    return checked


def _as_size_or_name(size: Any, what: str) -> Size:
    if isinstance(size, Symbol):
        return size
    if size is None or (isinstance(size, str) and not size.isidentifier()):
        raise ShapeError(f"{what}: {size!r} is not a size. One known at call time needs a name: 'batch'")
    return Symbol.named(size) if isinstance(size, str) else as_size(size, what)


def resolve(shape: Shape, sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple([size if isinstance(size, int) else size.value(sizes) for size in shape])


def dense_strides(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    """The strides, in bytes, of a C-ordered array."""
    strides = []
    for size in reversed(shape):
        strides.append(itemsize)
        itemsize *= max(size, 1)
    return tuple(reversed(strides))


def show(shape: Iterable[object]) -> str:
    return f"[{','.join(map(str, shape))}]"
