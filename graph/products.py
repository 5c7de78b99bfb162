"""Products. All are `batch_matmul` nodes, which multiply the last two axes and broadcast the others."""

import numpy as np
from numpy.typing import DTypeLike

from ..core.dtypes import COMPUTED, DType, as_dtype, listed
from ..core.errors import ArgumentError, DTypeError, ShapeError
from ..core.sizes import Shape, as_shape, show
from ..core.symbols import Size
from . import layout
from .value import Value


def batch_matmul(
    a: Value,
    b: Value,
    transpose_a: bool = False,
    transpose_b: bool = False,
    out_dtype: DTypeLike | None = None,
) -> Value:
    if a.ndim != 3 or b.ndim != 3:
        raise ShapeError(
            f"batch_matmul needs two operands of rank 3, got {show(a.shape)} and {show(b.shape)}. "
            "matmul takes any rank"
        )
    for flag in (transpose_a, transpose_b):
        if not isinstance(flag, int | np.bool_) or flag not in (False, True):
            raise ArgumentError(f"batch_matmul: a transpose flag is True or False, got {flag!r}")
    return _product("batch_matmul", a, b, bool(transpose_a), bool(transpose_b), out_dtype)


def matmul(a: Value, b: Value, out_dtype: DTypeLike | None = None) -> Value:
    return _product("matmul", a, b, False, False, out_dtype)


def dense(x: Value, w: Value, out_dtype: DTypeLike | None = None) -> Value:
    if w.ndim != 2:
        raise ShapeError(f"dense needs weights of rank 2, as [units, depth], got {show(w.shape)}")
    return _product("dense", x, w, False, True, out_dtype)


def matrices(shape: Shape, transposed: bool) -> tuple[Shape, Size, Size]:
    """A stack's batch, and the rows and columns of its matrices."""
    *batch, rows, columns = shape
    return (tuple(batch), columns, rows) if transposed else (tuple(batch), rows, columns)


def describe_product(a: Value, b: Value, transpose_a: bool, transpose_b: bool) -> str:
    return f"{show(a.shape)}{'^T' * transpose_a} x {show(b.shape)}{'^T' * transpose_b}"


def _product(
    op: str, a: Value, b: Value, transpose_a: bool, transpose_b: bool, out_dtype: DTypeLike | None
) -> Value:
    what = f"{op} of {describe_product(a, b, transpose_a, transpose_b)}"
    if not a.ndim or not b.ndim:
        raise ShapeError(f"{what}: an operand is a scalar, and needs at least one axis")
    a_batch, m, k = matrices(a.shape if a.ndim > 1 else (1, *a.shape), transpose_a)
    b_batch, b_rows, n = matrices(b.shape if b.ndim > 1 else (*b.shape, 1), transpose_b)
    a.graph.same(k, b_rows, what, "the summed sizes must be equal")
    shape = as_shape((*layout.broadcast_shape(a.graph, (a_batch, b_batch), what, "batch sizes"), m, n), what)
    dtype = _result_dtype(what, a.dtype, b.dtype, out_dtype)

    # A vector becomes a matrix of one row or column, and loses that axis again in the result.
    operands = (
        a if a.ndim > 1 else layout.view(a, (None, 0)),
        b if b.ndim > 1 else layout.view(b, (0, None)),
    )
    result = a.graph.add(
        "batch_matmul", operands, shape, dtype, transpose_a=transpose_a, transpose_b=transpose_b
    )
    added = {result.ndim - 2: a.ndim == 1, result.ndim - 1: b.ndim == 1}
    kept = [axis for axis in range(result.ndim) if not added.get(axis)]
    return result if len(kept) == result.ndim else layout.view(result, kept)


def _result_dtype(what: str, a: DType, b: DType, out_dtype: DTypeLike | None) -> DType:
    dtype = np.promote_types(a, b) if out_dtype is None else as_dtype(out_dtype, f"{what}: out_dtype")
    if dtype not in COMPUTED:
        raise DTypeError(f"{what}: the result would be {dtype}. Set out_dtype to one of {listed(COMPUTED)}")
    for operand in (a, b):
        if not np.can_cast(operand, dtype, "same_kind"):
            raise DTypeError(f"{what}: a {operand} operand cannot give a {dtype} result without losing data")
    return dtype
