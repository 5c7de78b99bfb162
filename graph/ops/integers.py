"""Arithmetic on quantised integers. It is all products and pointwise ops, so it fuses as they do."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ...core.dtypes import BYTES, FLOAT32, INT32, INT64, DType, as_dtype, widened
from ...core.errors import DTypeError
from ...core.sizes import Shape, show
from ..ir import Graph
from ..value import Value
from . import layout, pointwise, products


def integer_matmul(a: Value, b: Value, a_zero_point: Any = 0, b_zero_point: Any = 0) -> Value:
    what = f"integer_matmul of {show(a.shape)} x {show(b.shape)}"
    check_bytes(what, a.dtype, b.dtype)
    if a.ndim == 1 or b.ndim == 1:
        added = [axis for axis, x in ((-2, a), (-1, b)) if x.ndim == 1]
        matrices = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
        return layout.squeeze(integer_matmul(*matrices, a_zero_point, b_zero_point), added)
    return centre(what, products.matmul(a, b, INT32), a, b, a_zero_point, b_zero_point)


def centre(what: str, sums: Value, a: Value, b: Value, a_zero_point: Any, b_zero_point: Any) -> Value:
    """Given a @ b. There may be a zero point for each row of a, and for each column of b."""
    check_bytes(what, a.dtype, b.dtype)
    graph, k = a.graph, a.shape[-1]
    a_zero = _zero_point(f"{what}: a_zero_point", graph, a_zero_point, (*a.shape[:-1], 1))
    b_zero = _zero_point(f"{what}: b_zero_point", graph, b_zero_point, (*b.shape[:-2], 1, b.shape[-1]))
    ones = layout.broadcast_to(graph.constant(np.ones((), np.uint8)), (1, k))
    # Sums of constants are folded, and those that no zero point needs are dropped.
    row_sums, column_sums = products.matmul(a, ones.mT, sums.dtype), products.matmul(ones, b, sums.dtype)
    return centred(sums, a_zero, b_zero, row_sums, column_sums, graph.lift(k))


def check_bytes(what: str, *dtypes: DType) -> None:
    for dtype in dtypes:
        if widened(dtype) not in BYTES:
            raise DTypeError(f"{what}: zero points are for int8 and uint8 operands, got {dtype}")


def check_zero_point(what: str, value: Value, shape: Shape) -> None:
    if widened(value.dtype).kind not in "iu":
        raise DTypeError(f"{what} must be of whole numbers, got {value.dtype}")
    layout.check_broadcasts(value, shape, f"{what} of {show(value.shape)} against {show(shape)}")


def _zero_point(what: str, graph: Graph, given: Any, shape: Shape) -> Value | None:
    """As int32, or None if it is known to be 0."""
    if given is None:
        return None
    check_zero_point(what, value := graph.lift(given), shape)
    return None if pointwise.is_all(value, 0) else value.astype(INT32)


def centred(
    sums: Value, a_zero: Value | None, b_zero: Value | None, row_sums: Value, column_sums: Value, k: Value
) -> Value:
    """The product of operands less their zero points, from that of the operands. Overflows cancel."""

    def term(x: Value) -> Value:
        return x.astype(sums.dtype)

    if a_zero is not None:
        columns = term(column_sums) if b_zero is None else term(column_sums) - term(b_zero) * term(k)
        sums = sums - term(a_zero) * columns
    return sums if b_zero is None else sums - term(row_sums) * term(b_zero)


def requantize(x: Value, scale: Any, zero_point: Any, dtype: DTypeLike) -> Value:
    wanted = as_dtype(dtype, "requantize")
    if widened(wanted).kind not in "iu" or x.dtype.kind == "c":
        raise DTypeError(f"requantize takes real numbers to an integer type, got {x.dtype} to {wanted}")
    x = x.astype(FLOAT32) if x.dtype.kind != "f" and x.dtype != INT64 else pointwise.widen(x)
    return pointwise.saturate(x * scale + zero_point, wanted)
