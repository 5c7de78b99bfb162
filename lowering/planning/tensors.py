"""Where each value of a graph lies in one call."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...core.dtypes import Array, DType
from ...core.sizes import dense_strides
from ...schedules.common.problem import Operand
from .constants import Constant


@dataclass(frozen=True, eq=False)
class Storage:
    """An array of the call, a constant, or (with neither) bytes of the arena."""

    array: int | None = None
    constant: Constant | None = None
    size: int = 0

    @property
    def in_arena(self) -> bool:
        return self.array is None and self.constant is None


class Dimension(NamedTuple):
    size: int
    stride: int
    # Whether each of those is the same in every call.
    size_fixed: bool = True
    stride_fixed: bool = True

    @property
    def trivial(self) -> bool:
        return self.size == 1 and self.size_fixed


UNIT = Dimension(1, 0)


class Tensor(NamedTuple):
    storage: Storage
    dtype: DType
    dimensions: tuple[Dimension, ...]
    offset: int = 0

    @staticmethod
    def dense(storage: Storage, dtype: DType, shape: Sequence[int], fixed: Sequence[bool]) -> Tensor:
        """C-ordered, so that each stride depends on every later size."""
        strides = dense_strides(shape, dtype.itemsize)
        dimensions = (
            Dimension(size, strides[i], fixed[i], all(fixed[i + 1 :])) for i, size in enumerate(shape)
        )
        return Tensor(storage, dtype, tuple(dimensions))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple([dimension.size for dimension in self.dimensions])

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple([dimension.stride for dimension in self.dimensions])

    @property
    def rank(self) -> int:
        return len(self.dimensions)

    @property
    def has_contiguous_rows(self) -> bool:
        last = self.dimensions[-1]
        return last.trivial or last.stride == self.dtype.itemsize

    def with_dimensions(self, dimensions: Sequence[Dimension], shift: int = 0) -> Tensor:
        return Tensor(self.storage, self.dtype, tuple(dimensions), self.offset + shift)

    def view(self, axes: Sequence[int | None]) -> Tensor:
        """Axis i is this tensor's `axes[i]`, or a new one of length 1 for None."""
        return self.with_dimensions([UNIT if axis is None else self.dimensions[axis] for axis in axes])

    def unview(self, axes: Sequence[int | None], rank: int) -> Tensor:
        """The tensor of this rank whose view by `axes` is this one."""
        return self.view([axes.index(axis) if axis in axes else None for axis in range(rank)])

    def transposed(self) -> Tensor:
        *batch, rows, columns = self.dimensions
        return self.with_dimensions((*batch, columns, rows))

    def diagonal(self, first: int, second: int) -> Tensor:
        kept, other = self.dimensions[first], self.dimensions[second]
        joined = kept._replace(
            stride=kept.stride + other.stride, stride_fixed=kept.stride_fixed and other.stride_fixed
        )
        return self.with_dimensions(
            [joined if axis == first else x for axis, x in enumerate(self.dimensions) if axis != second]
        )

    def coincides(self, other: Tensor) -> bool:
        """Whether the two are the very same elements."""
        steps = [[side[:2] for side in tensor.dimensions if side.size > 1] for tensor in (self, other)]
        return self.storage is other.storage and self.offset == other.offset and steps[0] == steps[1]

    def broadcast_to(self, like: Sequence[Dimension], kept: int = 0) -> Tensor:
        """Broadcasts all but the last `kept` axes to these sizes."""
        own = (UNIT,) * (len(like) + kept - self.rank) + self.dimensions
        dimensions = [
            Dimension(wanted.size, 0, wanted.size_fixed) if have.trivial or have.size != wanted.size else have
            for have, wanted in zip(own, like, strict=False)
        ]
        return self.with_dimensions((*dimensions, *own[len(like) :]))

    def sliced(self, starts: Sequence[int], steps: Sequence[int], like: Sequence[Dimension]) -> Tensor:
        shift = sum(start * own.stride for start, own in zip(starts, self.dimensions, strict=True))
        dimensions = (
            Dimension(wanted.size, own.stride * step, wanted.size_fixed, own.stride_fixed)
            for own, step, wanted in zip(self.dimensions, steps, like, strict=True)
        )
        return self.with_dimensions(tuple(dimensions), shift)

    def cut(self, axis: int, start: int, parts: int, size: int) -> Tensor:
        """With an axis, from `start` on, as two: so many parts, each of this size."""
        whole = self.dimensions[axis]
        pair = (
            Dimension(parts, whole.stride * size, False, False),
            whole._replace(size=size, size_fixed=False),
        )
        return self.with_dimensions(
            (*self.dimensions[:axis], *pair, *self.dimensions[axis + 1 :]), start * whole.stride
        )

    def reshaped(self, like: Sequence[Dimension]) -> Tensor | None:
        """With these sizes, if strides can express that."""
        if 0 in self.shape:
            return self.with_dimensions(like)
        old = [dimension for dimension in self.dimensions if dimension.size > 1]
        result: list[Dimension] = []
        # From the innermost axis out, `left` elements of a contiguous run are still to be given a place.
        left, stride, fixed = 1, self.dtype.itemsize, True
        for wanted in reversed(like):
            if left == 1 and wanted.size > 1:
                left, stride, _, fixed = old.pop()
            while left % wanted.size:
                if old[-1].stride != stride * left:
                    return None
                left *= old.pop().size
            result.append(Dimension(wanted.size, stride, wanted.size_fixed, fixed))
            left, stride, fixed = left // wanted.size, stride * wanted.size, fixed and wanted.size_fixed
        return self.with_dimensions(result[::-1])

    def matrix(self) -> Operand:
        rows, columns = self.dimensions[-2:]
        fixed = rows.stride_fixed and columns.stride_fixed
        return Operand.of(self.dtype, (rows.size, columns.size), (rows.stride, columns.stride), fixed)

    def distinct_matrices(self) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
        """Its offset, shape and strides, less the batch axes along which nothing changes."""
        kept = self.with_dimensions(
            [*(x for x in self.dimensions[:-2] if x.stride and x.size > 1), *self.dimensions[-2:]]
        )
        return self.offset, kept.shape, kept.strides

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def in_arena(dtype: DType, like: Sequence[Dimension]) -> Tensor:
    shape = [dimension.size for dimension in like]
    storage = Storage(size=math.prod(shape) * dtype.itemsize)
    return Tensor.dense(storage, dtype, shape, [dimension.size_fixed for dimension in like])


def constant_tensor(array: Array, fixed: Sequence[bool] = ()) -> Tensor:
    return Tensor.dense(Storage(constant=Constant(lambda: array)), array.dtype, array.shape, fixed)
