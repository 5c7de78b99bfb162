"""Products. All are `batch_matmul` nodes, which multiply the last two axes and broadcast the others."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ...core.dtypes import (
    BYTES,
    COMPUTED,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    SHORT_FLOATS,
    Array,
    DType,
    as_dtype,
    limits,
    promoted,
    widened,
)
from ...core.errors import ArgumentError, DTypeError, ShapeError
from ...core.sizes import Shape, as_shape, show
from ...core.symbols import Size
from ..op import FLAG, Op, TensorType, expect
from ..value import Value
from . import layout, pointwise


def infer_product(
    what: str, a: Value, b: Value, *, dtype: DType, transpose_a: bool = False, transpose_b: bool = False
) -> TensorType:
    """`dtype` is that of the sums."""
    a_batch, m, k = matrices(a.shape, transpose_a)
    b_batch, b_rows, n = matrices(b.shape, transpose_b)
    a.graph.same(k, b_rows, what, "the summed sizes must be equal")
    batch = layout.broadcast_shape(a.graph, (a_batch, b_batch), what, "batch sizes")
    holds_operands = dtype.kind == "c" or "c" not in (a.dtype.kind, b.dtype.kind)
    expect(dtype in COMPUTED and holds_operands, what, "it cannot sum in this dtype")
    return as_shape((*batch, m, n), what), dtype


def multiplied(
    node: Value, a: Array, b: Array, *, dtype: DType, transpose_a: bool = False, transpose_b: bool = False
) -> Any:
    """NumPy has no fast product of integers, so small ones go through floats, which hold them exactly."""
    a = (a.mT if transpose_a else a).astype(np.promote_types(a.dtype, dtype))
    b = (b.mT if transpose_b else b).astype(np.promote_types(b.dtype, dtype))
    if a.dtype.kind == b.dtype.kind == "i":
        x, y = a.astype(float), b.astype(float)
        if abs(x).max(initial=0) * abs(y).max(initial=0) * a.shape[-1] < 2**53:
            return (x @ y).astype(np.int64)
    return a @ b


BATCH_MATMUL = Op(
    "batch_matmul",
    infer=infer_product,
    reference=multiplied,
    samples=[
        lambda s: s.numbers((2, 1, 5, 9)) @ s.numbers((3, 9, 7)),
        lambda s: dense(s.numbers((40, 33), "int8"), s.numbers((24, 33), "int8"), "int32"),
    ],
    attributes={"transpose_a": FLAG, "transpose_b": FLAG},
    declared=("dtype",),
    is_product=True,
    is_for_libraries=True,
    takes_epilogue=True,
)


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
    flags = transpose_flag("batch_matmul", transpose_a), transpose_flag("batch_matmul", transpose_b)
    return _product("batch_matmul", a, b, *flags, out_dtype)


def transpose_flag(what: str, given: object) -> bool:
    if not isinstance(given, int | np.bool_) or given not in (False, True):
        raise ArgumentError(f"{what}: a transpose flag is True or False, got {given!r}")
    return bool(given)


def matmul(a: Value, b: Value, out_dtype: DTypeLike | None = None) -> Value:
    return _product("matmul", a, b, False, False, out_dtype)


def dense(x: Value, w: Value, out_dtype: DTypeLike | None = None) -> Value:
    if w.ndim != 2:
        raise ShapeError(f"dense needs weights of rank 2, as [units, depth], got {show(w.shape)}")
    if "packed" in w.attributes:
        raise ArgumentError(
            "packed weights are [depth, units], and dense takes the transpose. Use matmul(x, pack(w.T))"
        )
    return _product("dense", x, w, False, True, out_dtype)


def matrices(shape: Shape, transposed: bool) -> tuple[Shape, Size, Size]:
    """A stack's batch, and the rows and columns of its matrices."""
    *batch, rows, columns = shape
    return (tuple(batch), columns, rows) if transposed else (tuple(batch), rows, columns)


def describe_product(a: Value, b: Value, transpose_a: bool = False, transpose_b: bool = False) -> str:
    return f"{show(a.shape)}{'^T' * transpose_a} x {show(b.shape)}{'^T' * transpose_b}"


def _product(
    op: str, a: Value, b: Value, transpose_a: bool, transpose_b: bool, out_dtype: DTypeLike | None
) -> Value:
    what = f"{op} of {describe_product(a, b, transpose_a, transpose_b)}"
    if not a.ndim or not b.ndim:
        raise ShapeError(f"{what}: an operand is a scalar, and needs at least one axis")
    k = a.shape[-2 if transpose_a else -1]
    dtype = result_dtype(what, a.dtype, weight_dtype(b), out_dtype)
    sums = summed_in(a.dtype, b.dtype, dtype, k)

    # A vector becomes a matrix of one row or column, and loses that axis again in the result.
    operands = (
        a if a.ndim > 1 else layout.view(a, (None, 0)),
        b if b.ndim > 1 else layout.view(b, (0, None)),
    )
    flags = {"transpose_a": transpose_a, "transpose_b": transpose_b}
    result = a.graph.add(BATCH_MATMUL, *operands, what=what, dtype=sums, **flags)
    result = stored(result, dtype, asked=out_dtype is not None)
    added = {result.ndim - 2: a.ndim == 1, result.ndim - 1: b.ndim == 1}
    kept = [axis for axis in range(result.ndim) if not added.get(axis)]
    return result if len(kept) == result.ndim else layout.view(result, kept)


def weight_dtype(b: Value) -> DType | None:
    """None for quantised weights, which leave the choice of float to the other operand."""
    packed = b.attributes.get("packed")
    return None if packed and packed.scaling else b.dtype


def result_dtype(what: str, a: DType, b: DType | None, out_dtype: DTypeLike | None) -> DType:
    b = (a if a in SHORT_FLOATS else FLOAT32) if b is None else b
    dtype = promoted(a, b) if out_dtype is None else as_dtype(out_dtype, f"{what}: out_dtype")
    for operand in (a, b):
        if not np.can_cast(widened(operand), INT64 if _saturates(dtype) else widened(dtype), "same_kind"):
            raise DTypeError(f"{what}: a {operand} operand cannot give a {dtype} result without losing data")
    return dtype


def _saturates(dtype: DType) -> bool:
    return widened(dtype).kind in "iu" and dtype.itemsize < 4


def exact_depth(a: DType, b: DType) -> int:
    """The longest sum of their products that int32 is sure to hold, if both are of 8 bits or fewer."""
    if widened(a) not in BYTES or widened(b) not in BYTES:
        return -1
    return (2**31 - 1) // math.prod(max(map(abs, limits(dtype))) for dtype in (a, b))


def summed_in(a: DType, b: DType, result: DType, k: Size) -> DType:
    """Bytes are summed exactly, whatever the result is stored as."""
    depth = exact_depth(a, b)
    if result == INT32 or (isinstance(k, int) and k <= depth):
        return INT32
    if widened(result).kind not in "fc":
        return INT64
    if depth > 0 and result.kind != "c":
        return FLOAT64
    return result if result in COMPUTED else FLOAT64 if FLOAT64 in (a, b) else FLOAT32


def stored(x: Value, dtype: DType, asked: bool) -> Value:
    """A short integer type saturates if the user asked for it, and otherwise wraps, as in NumPy."""
    if x.dtype == dtype:
        return x
    if widened(dtype).kind in "iu" and (x.dtype.kind == "f" or (asked and dtype.itemsize < x.dtype.itemsize)):
        return pointwise.saturate(x, dtype)
    return pointwise.narrow(x, dtype) if dtype in SHORT_FLOATS and x.dtype == FLOAT32 else x.astype(dtype)
