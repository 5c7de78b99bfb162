"""Products that differ in size. Each of a group is a node of its own, and lowering runs them together."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ...core.dtypes import FLOAT32, FLOAT64, INT32, INT64, Array, DType, as_dtype, widened
from ...core.errors import ArgumentError, DTypeError
from ...core.sizes import show
from ..op import Op, TensorType, expect
from ..value import Value
from . import products

CENTRED_DEPTH = 2**31 // 383**2  # the longest sum of bytes, less zero points of 8 bits, that fits in int32


def _infer_member(what: str, a: Value, b: Value, *, dtype: DType) -> TensorType:
    expect(a.ndim == b.ndim == 2, what, "both must be matrices")
    return products.infer_product(what, a, b, dtype=dtype)


GROUPED_MATMUL = Op(
    "grouped_matmul",
    infer=_infer_member,
    reference=products.multiplied,
    samples=[lambda s: member("a sample", s.numbers((5, 9)), s.numbers((9, 7)), FLOAT32)],
    declared=("dtype",),
    is_product=True,
    is_for_libraries=True,
    takes_epilogue=True,
)


def _infer_segments(what: str, x: Value, w: Value, offsets: Value, *, dtype: DType) -> TensorType:
    ranks = "it takes x as [rows, k], w as [groups, k, n] and offsets as [groups + 1]"
    expect((x.ndim, w.ndim, offsets.ndim) == (2, 3, 1), what, ranks)
    expect(offsets.dtype.kind in "iu", what, f"offsets must be integers, got {offsets.dtype}", DTypeError)
    (_, rows, columns), _ = products.infer_product(what, x, w, dtype=dtype)
    x.graph.require(
        offsets.shape[0], "==", w.shape[0] + 1, f"{what}: there must be one more offset than groups"
    )
    return (rows, columns), dtype


def _segments(node: Value, x: Array, w: Array, offsets: Array, *, dtype: DType) -> Array:
    bounds = [0, *offsets.tolist(), len(x)]
    if bounds != sorted(bounds):
        raise ArgumentError(f"{node.graph.names()[node]!r}: offsets must rise from 0 up to the {len(x)} rows")
    result = np.zeros((len(x), w.shape[2]), np.promote_types(x.dtype, dtype))
    for weights, start, end in zip(w, bounds[1:], bounds[2:], strict=False):
        result[start:end] = x[start:end].astype(result.dtype) @ weights
    return result


def _spread_offsets(node: Value, arrays: Sequence[Array | None]) -> None:
    if (offsets := arrays[2]) is not None:
        offsets[...] = np.linspace(0, int(node.shape[0]), len(offsets))


SEGMENT_MATMUL = Op(
    "segment_matmul",
    infer=_infer_segments,
    reference=_segments,
    samples=[
        lambda s: segment_matmul(s.numbers((9, 5)), s.numbers((3, 5, 7)), s.given(np.array([1, 4, 4, 8])))
    ],
    declared=("dtype",),
    condition=_spread_offsets,
    is_product=True,
    is_for_libraries=True,
    takes_epilogue=True,
)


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
    return a.graph.add(GROUPED_MATMUL, a, b, what=_described(what, a, b), dtype=sums)


def check(what: str, a: Value, b: Value) -> None:
    """Of the shapes, for when the dtype of the sums is still to be chosen."""
    _infer_member(_described(what, a, b), a, b, dtype=np.dtype(complex))


def _described(what: str, a: Value, b: Value) -> str:
    return f"{what} of {show(a.shape)} x {show(b.shape)}"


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
    k = x.shape[-1] if x.ndim else 0
    sums, dtype = dtypes(what, x.dtype, products.weight_dtype(w), k, out_dtype, post_ops=False)
    node = x.graph.add(SEGMENT_MATMUL, x, w, offsets, what=what, dtype=sums)
    return products.stored(node, dtype, asked=out_dtype is not None)
