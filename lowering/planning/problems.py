"""Turns tensors into the problems that kernels solve."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ...codegen.formulas import Formula
from ...codegen.ptx import CHUNK
from ...schedules.common.problem import Axis, Fixed, Operand, Pointwise, Product, count, merged
from .tensors import Tensor

MOST_EXACT = 32  # rows and columns of a formula or a solve that gains by being built round its sizes
_MANY_ROWS = 64


def product_of(tensors: Sequence[Tensor], epilogue: Formula | None = None) -> Product:
    """Of A, B, C and the epilogue's extras, which all have the same batch."""
    a, b, c, *extras = tensors
    (*batch, m, n), k = c.dimensions, a.dimensions[-1]
    fixed = Fixed(all(axis.size_fixed for axis in batch), m.size_fixed, n.size_fixed, k.size_fixed)
    matrices, others = (a.matrix(), b.matrix(), c.matrix()), tuple(extra.matrix() for extra in extras)
    return Product(
        *(m.size, n.size, k.size),
        *matrices,
        batch_axes(tensors, 2),
        fixed,
        epilogue,
        others,
        in_place=any(extra.storage is c.storage for extra in extras),
        aligned=not (a.offset | b.offset | c.offset) % CHUNK,
    )


def axes_of(tensors: Sequence[Tensor], positions: Sequence[int], guide: int = -1) -> list[Axis]:
    """These axes of tensors that share them, in the order in which one of the tensors lies in memory."""
    axes = (
        Axis(
            tensors[guide].dimensions[position].size,
            tuple([tensor.dimensions[position].stride for tensor in tensors]),
        )
        for position in positions
    )
    return sorted(axes, key=lambda axis: -abs(axis.strides[guide]))


def batch_axes(tensors: Sequence[Tensor], guide: int = -1) -> tuple[Axis, ...]:
    return merged(axes_of(tensors, range(tensors[guide].rank - 2), guide), len(tensors))


class Loops(NamedTuple):
    """Tensors of one shape as a stack of matrices."""

    rows: int
    columns: int
    operands: tuple[Operand, ...]
    axes: tuple[Axis, ...]

    @staticmethod
    def of(tensors: Sequence[Tensor], rows: Axis, columns: Axis, outer: Sequence[Axis]) -> Loops:
        strides = zip(tensors, rows.strides, columns.strides, strict=True)
        operands = tuple(Operand(tensor.dtype, down, across, False) for tensor, down, across in strides)
        return Loops(rows.extent, columns.extent, operands, merged(outer, len(tensors)))


def innermost(
    tensors: Sequence[Tensor], without: int | None = None, guide: int = -1
) -> tuple[Axis, list[Axis]]:
    """The finest axis, with all that merge into it, and the others.

    A named axis counts even when its size is 1, so that the kernel is the same for every size.
    """
    dimensions = tensors[guide].dimensions
    positions = [i for i, dimension in enumerate(dimensions) if not dimension.trivial and i != without]
    *outer, inner = axes_of(tensors, positions, guide) or [
        Axis(1, tuple(tensor.dtype.itemsize for tensor in tensors))
    ]
    while outer and (
        outer[-1].extent == 1 or outer[-1].strides == tuple(s * inner.extent for s in inner.strides)
    ):
        inner = Axis(inner.extent * outer.pop().extent, inner.strides)
    return inner, outer


def loops(tensors: Sequence[Tensor]) -> Loops:
    columns, others = innermost(tensors)
    outer = list(merged(others, len(tensors)))
    # Taking the axis along which a strided source is contiguous lets it be transposed in blocks.
    crossing = (
        axis
        for index, tensor in enumerate(tensors)
        for axis in outer
        if axis.strides[index] == tensor.dtype.itemsize < abs(columns.strides[index])
    )
    outer.remove(rows := next(crossing, outer[-1]))
    return Loops.of(tensors, rows, columns, outer)


def matrices(tensors: Sequence[Tensor]) -> Loops:
    """With their last two axes kept as they are."""
    rows, columns = tensors[-1].shape[-2:]
    return Loops(rows, columns, tuple(tensor.matrix() for tensor in tensors), batch_axes(tensors))


def pointwise_of(formula: Formula, tensors: Sequence[Tensor]) -> Pointwise:
    """Short rows that cannot be run together are built in, where they are the same in every call."""
    rows, columns, operands, axes = loops(tensors)
    sides = tensors[-1].dimensions
    fixed = math.prod(side.size for side in sides[1:]) * (
        sides[0].size if sides and sides[0].size_fixed else 1
    )
    known = all(side.stride_fixed for tensor in tensors for side in tensor.dimensions) and all(
        side.size_fixed for side in sides[1:]
    )
    if not (known and 0 < columns <= MOST_EXACT and columns <= fixed and has_short_rows(rows, columns, axes)):
        return Pointwise(formula, rows, columns, operands, axes)
    if not 0 < rows <= min(MOST_EXACT, fixed // columns):  # they join the batch
        axes = merged((*axes, Axis(rows, tuple(operand.row_stride for operand in operands))), len(operands))
        rows, operands = 1, tuple(operand._replace(row_stride=0) for operand in operands)
    return Pointwise(
        formula, rows, columns, tuple(operand._replace(fixed=True) for operand in operands), axes, exact=True
    )


def has_short_rows(rows: int, columns: int, axes: Sequence[Axis]) -> bool:
    """And enough of them for that to matter."""
    return columns <= MOST_EXACT and rows * count(axes) >= _MANY_ROWS
