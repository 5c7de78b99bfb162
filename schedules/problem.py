"""The problems that kernels solve, as sizes and strides. Strides are in bytes."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..core.dtypes import DType, parts


class Operand(NamedTuple):
    """How one matrix of a stack lies in memory."""

    dtype: DType
    row_stride: int
    column_stride: int
    fixed: bool  # its strides are the same in every call, so code may be built round them

    @staticmethod
    def of(dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...], fixed: bool) -> "Operand":
        """The matrix in the last two axes. An axis of length 1 has any stride, so it counts as contiguous."""
        row, column = (strides[axis] if shape[axis] > 1 else dtype.itemsize for axis in (-2, -1))
        return Operand(dtype, row, column, fixed)

    @property
    def T(self) -> "Operand":
        return Operand(self.dtype, self.column_stride, self.row_stride, self.fixed)

    @property
    def by_rows(self) -> bool:
        """Whether each row is contiguous."""
        return self.column_stride == self.dtype.itemsize

    @property
    def by_columns(self) -> bool:
        return self.row_stride == self.dtype.itemsize


class Axis(NamedTuple):
    """An axis of the batch, with a stride for each operand. A shared operand's is 0."""

    extent: int
    strides: tuple[int, ...]


def merged(axes: Iterable[Axis], operands: int) -> tuple[Axis, ...]:
    """The same batch in the fewest axes, and never none. The innermost is last."""
    result: list[Axis] = []
    for axis in axes:
        if axis.extent == 1:
            continue
        if result and result[-1].strides == tuple(stride * axis.extent for stride in axis.strides):
            axis = Axis(result.pop().extent * axis.extent, axis.strides)
        result.append(axis)
    return tuple(result) or (Axis(1, (0,) * operands),)


def count(batch: Iterable[Axis]) -> int:
    return math.prod(axis.extent for axis in batch)


class Fixed(NamedTuple):
    """Which sizes are the same in every call."""

    batch: bool
    m: bool
    n: bool
    k: bool


@dataclass(frozen=True)
class Product:
    """C = A B for each item of a batch, where A is m by k and B is k by n."""

    m: int
    n: int
    k: int
    a: Operand
    b: Operand
    c: Operand
    axes: tuple[Axis, ...]
    fixed: Fixed
    order: tuple[int, ...] = (0, 1, 2)  # which of the node's operands A, B and C are

    @property
    def batch(self) -> int:
        return count(self.axes)

    @property
    def dtype(self) -> DType:
        return self.c.dtype

    @property
    def b_fixed(self) -> bool:
        """Whether B's sizes and strides are."""
        return self.fixed.n and self.fixed.k and self.b.fixed

    @property
    def layout_fixed(self) -> bool:
        """Whether all is, except perhaps m and the batch."""
        return self.b_fixed and self.a.fixed and self.c.fixed

    @property
    def exact(self) -> bool:
        return self.layout_fixed and self.fixed.m

    @property
    def converts(self) -> bool:
        return not self.a.dtype == self.b.dtype == self.dtype

    @property
    def multiply_adds(self) -> int:
        """Real ones, in one item."""
        return self.m * self.n * self.k * parts(self.dtype) ** 2

    @property
    def item_bytes(self) -> int:
        return (self.m * self.k + self.k * self.n + self.m * self.n) * self.dtype.itemsize

    def transposed(self) -> "Product":
        """The same job as C' = B' A'."""
        axes = tuple(Axis(extent, (b, a, c)) for extent, (a, b, c) in self.axes)
        first, second, result = self.order
        operands = self.b.T, self.a.T, self.c.T
        fixed = self.fixed._replace(m=self.fixed.n, n=self.fixed.m)
        return Product(self.n, self.m, self.k, *operands, axes, fixed, (second, first, result))

    def oriented(self) -> "Product":
        """This or its transpose, whichever has rows of C that suit vectors."""
        tall = self.c.by_columns and self.m > 1 and (self.n == 1 or not self.c.by_rows)
        return self.transposed() if tall else self

    def arranged(self) -> "Product":
        """Oriented, and folded on whichever side can be."""
        return self.folded().oriented().folded().oriented()

    def folded(self) -> "Product":
        """The same job as fewer, taller products, where items share B and their rows follow on."""
        *outer, (extent, (a_step, b_step, c_step)) = self.axes
        follows = (a_step, c_step) == (self.m * self.a.row_stride, self.m * self.c.row_stride)
        if extent < 2 or b_step or not (follows or self.m == 1):
            return self
        a, c = self.a._replace(row_stride=a_step // self.m), self.c._replace(row_stride=c_step // self.m)
        fixed = self.fixed._replace(m=self.fixed.m and self.fixed.batch)
        return replace(self, m=self.m * extent, a=a, c=c, axes=merged(outer, 3), fixed=fixed)


@dataclass(frozen=True)
class Copy:
    """A stack of matrices written out in another layout."""

    rows: int
    columns: int
    source: Operand
    target: Operand
    axes: tuple[Axis, ...]
