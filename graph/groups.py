"""Products that differ in size. Each of a group is a node of its own, and lowering runs them together."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..core.dtypes import FLOAT32, FLOAT64, INT32, INT64, DType, as_dtype, widened
from ..core.errors import ArgumentError, DTypeError, ShapeError
from ..core.sizes import show
from . import products
from .value import Value

CENTRED_DEPTH = 2**31 // 383**2  # the longest sum of bytes, less zero points of 8 bits, that fits in int32


def dtypes(
    what: str,
    a: DType,
    b: DType | None,
    k: Any,
    out_dtype: DTypeLike | None,
    post_ops: bool,
    centres: bool = False,
) -> tuple[DType, DType]:
    """Of the sums and of the result. After post-ops, any real sums may be stored as any dtype."""
    summed = FLOAT32 if b is None else b
    bytewise = products.exact_depth(a, summed) > 0
    # Promotion would give bytes a type that they wrap round in at once.
    default = INT32 if bytewise else None
    dtype = products.result_dtype(what, a, b, default if post_ops or out_dtype is None else out_dtype)
    if centres:
        dtype = dtype if out_dtype is None else as_dtype(out_dtype, f"{what}: out_dtype")
        fits = (dtype == INT32 and not post_ops) or (isinstance(k, int) and k <= CENTRED_DEPTH)
        return INT32 if fits else INT64, dtype
    if not post_ops:
        return products.summed_in(a, summed, dtype, k), dtype
    exact = FLOAT32 if bytewise else INT64 if widened(dtype).kind in "biu" else dtype
    return products.summed_in(a, summed, exact, k), dtype if out_dtype is None else as_dtype(
        out_dtype, f"{what}: out_dtype"
    )


def member(what: str, a: Value, b: Value, sums: DType) -> Value:
    check(what, a, b)
    return a.graph.add("grouped_matmul", (a, b), (a.shape[0], b.shape[1]), sums)


def check(what: str, a: Value, b: Value) -> None:
    what = f"{what} of {show(a.shape)} x {show(b.shape)}"
    if a.ndim != 2 or b.ndim != 2:
        raise ShapeError(f"{what}: both must be matrices")
    a.graph.same(a.shape[1], b.shape[0], what, "the summed sizes must be equal")


def factor_dtype(sums: DType, *factors: Any) -> DType:
    """Of alpha and beta. Whole ones keep integer sums exact."""
    given = [np.asarray(factor, complex if np.iscomplexobj(factor) else float) for factor in factors]
    if any(factor.dtype.kind == "c" for factor in given) and sums.kind != "c":
        raise DTypeError(f"a complex alpha or beta needs complex operands, and these are summed in {sums}")
    if sums.kind != "i":
        return sums
    return (
        INT64
        if all(((abs(factor) < 2**31) & (factor == np.round(factor))).all() for factor in given)
        else FLOAT64
    )


def post_ops(y: Value, bytewise: bool, epilogue: Callable[..., Any], extras: Sequence[Value]) -> Value:
    """For sums of bytes they run in float32."""
    result = epilogue(y.astype(FLOAT32) if bytewise else y, *extras)
    if not isinstance(result, Value) or result.ndim != 2:
        raise ArgumentError(f"an epilogue must return a tensor shaped as its first argument, got {result!r}")
    for size, wanted in zip(result.shape, y.shape, strict=True):
        y.graph.same(size, wanted, f"an epilogue's result of {show(result.shape)}", "it must keep its shape")
    return y.graph.lift(result)


def segment_matmul(x: Value, w: Value, offsets: Value, out_dtype: DTypeLike | None = None) -> Value:
    what = f"segment_matmul of {show(x.shape)} x {show(w.shape)} at offsets of {show(offsets.shape)}"
    if (x.ndim, w.ndim, offsets.ndim) != (2, 3, 1):
        raise ShapeError(f"{what}: it takes x as [rows, k], w as [groups, k, n] and offsets as [groups + 1]")
    if offsets.dtype.kind not in "iu":
        raise DTypeError(f"{what}: offsets must be integers, got {offsets.dtype}")
    k = x.graph.same(x.shape[1], w.shape[1], what, "the summed sizes must be equal")
    x.graph.require(
        offsets.shape[0], "==", w.shape[0] + 1, f"{what}: there must be one more offset than groups"
    )
    sums, dtype = dtypes(what, x.dtype, products.weight_dtype(w), k, out_dtype, post_ops=False)
    node = x.graph.add("segment_matmul", (x, w, offsets), (x.shape[0], w.shape[2]), sums)
    return products.stored(node, dtype, asked=out_dtype is not None)
