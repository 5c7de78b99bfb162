"""The batched BLAS routines of the oneMKL specification, with NumPy's manners.

A stacked array is the strided form. A list of arrays is the group form, where each scalar or flag may be a
list too. An output is updated in place and returned, or allocated if it is left out. Given graph values, a
routine gives the output's new value.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...core.dtypes import INT32, Array
from ...core.errors import ArgumentError
from ...core.target import TargetLike
from ...graph.ops import blas
from ...graph.ops.blas import Special
from ..eager.call_cache import operator
from ..eager.dispatch import DEFAULT_TARGET as LLVM
from ..eager.dispatch import needed, update
from ..tracing import numbers
from . import lists

__all__ = [
    "axpby", "axpy_batch", "copy_batch", "dgmm_batch", "gemm_batch", "gemm_bias", "gemmt", "gemv_batch",
    "syrk_batch", "trsm_batch",
]  # fmt: skip

_LISTS = (list, tuple)


@operator
def gemm_batch(
    a: Any,
    b: Any,
    c: Any = None,
    *,
    alpha: Any = 1,
    beta: Any = 0,
    trans_a: Any = "n",
    trans_b: Any = "n",
    target: TargetLike = LLVM,
) -> Any:
    """`C = alpha op(A) op(B) + beta C`. It also takes float16 and bfloat16, into the same type or float32."""
    if isinstance(a, _LISTS):
        return lists.run(gemm_batch, locals())
    return _run(blas.gemm_batch, (a, b), c, alpha, beta, (trans_a, trans_b), target)


@operator
def gemv_batch(
    a: Any,
    x: Any,
    y: Any = None,
    *,
    alpha: Any = 1,
    beta: Any = 0,
    trans: Any = "n",
    target: TargetLike = LLVM,
) -> Any:
    """`y = alpha op(A) x + beta y`."""
    if isinstance(a, _LISTS):
        return lists.run(gemv_batch, locals())
    return _run(blas.gemv_batch, (a, x), y, alpha, beta, (trans,), target)


@operator
def syrk_batch(
    a: Any,
    c: Any = None,
    *,
    alpha: Any = 1,
    beta: Any = 0,
    uplo: Any = "lower",
    trans: Any = "n",
    target: TargetLike = LLVM,
) -> Any:
    """One triangle of `C = alpha op(A) op(A)^T + beta C`. It never conjugates."""
    if isinstance(a, _LISTS):
        return lists.run(syrk_batch, locals())
    return _run(blas.syrk_batch, (a,), c, alpha, beta, (uplo, trans), target)


@operator
def gemmt(
    a: Any,
    b: Any,
    c: Any = None,
    *,
    alpha: Any = 1,
    beta: Any = 0,
    uplo: Any = "lower",
    trans_a: Any = "n",
    trans_b: Any = "n",
    target: TargetLike = LLVM,
) -> Any:
    """One triangle of a square `C = alpha op(A) op(B) + beta C`."""
    if isinstance(a, _LISTS):
        return lists.run(gemmt, locals())
    return _run(blas.gemmt, (a, b), c, alpha, beta, (uplo, trans_a, trans_b), target)


@operator
def trsm_batch(
    a: Any,
    b: Any,
    *,
    alpha: Any = 1,
    side: Any = "left",
    uplo: Any = "lower",
    trans: Any = "n",
    unit_diagonal: Any = False,
    target: TargetLike = LLVM,
) -> Any:
    """Solves `op(A) X = alpha B`, or on the right `X op(A) = alpha B`, for a triangular A. X replaces B."""
    if isinstance(a, _LISTS):
        return lists.run(trsm_batch, locals())
    return _run(blas.trsm_batch, (a,), needed(b), alpha, 0, (side, uplo, trans, unit_diagonal), target)


@operator
def dgmm_batch(a: Any, x: Any, c: Any = None, *, side: Any = "left", target: TargetLike = LLVM) -> Any:
    """`C = diag(x) A`, or on the right side `C = A diag(x)`."""
    if isinstance(a, _LISTS):
        return lists.run(dgmm_batch, locals())
    return _run(blas.dgmm_batch, (a, x), c, 1, 0, (side,), target)


@operator
def axpy_batch(x: Any, y: Any, *, alpha: Any = 1, target: TargetLike = LLVM) -> Any:
    """`y += alpha x`."""
    if isinstance(x, _LISTS):
        return lists.run(axpy_batch, locals())
    return _run(blas.update, (x,), needed(y), alpha, 1, ("axpy_batch",), target)


@operator
def axpby(x: Any, y: Any, *, alpha: Any = 1, beta: Any = 1, target: TargetLike = LLVM) -> Any:
    """`y = alpha x + beta y`."""
    if isinstance(x, _LISTS):
        return lists.run(axpby, locals())
    return _run(blas.update, (x,), needed(y), alpha, beta, ("axpby",), target)


@operator
def copy_batch(x: Any, y: Any, *, target: TargetLike = LLVM) -> Any:
    """`y = x`."""
    if isinstance(x, _LISTS):
        return lists.run(copy_batch, locals())
    return _run(blas.update, (x,), needed(y), 1, 0, ("copy_batch",), target)


@operator
def gemm_bias(
    a: Any,
    b: Any,
    c: Any = None,
    *,
    alpha: Any = 1,
    beta: Any = 0,
    a_offset: Any = 0,
    b_offset: Any = 0,
    c_offset: Any = 0,
    target: TargetLike = LLVM,
) -> Any:
    """`C = alpha (A - a_offset)(B - b_offset) + beta C + c_offset`, from int8 or uint8 into int32."""
    if isinstance(a, _LISTS):
        return lists.run(gemm_bias, locals())
    factors, special = _factors(alpha, beta, _exact_factors)
    offsets = map(_offset, "abc", (a_offset, b_offset, c_offset), strict=True)
    return update(blas.gemm_bias, (needed(a), needed(b), factors, *offsets), c, (special,), target)


def _run(
    op: Callable[..., Any],
    inputs: Sequence[Any],
    output: Any,
    alpha: Any,
    beta: Any,
    flags: Sequence[Any],
    target: Any,
) -> Any:
    factors, special = _factors(alpha, beta)
    return update(op, (*map(needed, inputs), factors), output, (special, *flags), target)


def _offset(name: str, given: Any) -> Any:
    if isinstance(given, int | np.integer) and not -(2**31) <= given < 2**31:
        raise ArgumentError(f"gemm_bias: {name}_offset must fit in int32, got {given}")
    return None if type(numbers.peek(given)) is int and not given else needed(given)


def _factor_array(alpha: Any, beta: Any) -> Array:
    return np.array((lists.number(alpha), lists.number(beta)))


def _exact_factors(alpha: Any, beta: Any) -> Array:
    """As int32, if both are whole."""
    factors = _factor_array(alpha, beta)
    whole = factors.dtype.kind == "f" and all(
        abs(factor) < 2**31 and factor % 1 == 0 for factor in factors.tolist()
    )
    return factors.astype(INT32) if whole else factors


def _factors(
    alpha: Any, beta: Any, as_array: Callable[[Any, Any], Array] = _factor_array
) -> tuple[Any, Special]:
    """They are passed as data, so that new values cause no compile."""
    factors = numbers.apply(as_array, alpha, beta)
    return factors, Special.of(
        *(x if numbers.can_change(numbers.peek(x)) else lists.number(x) for x in (alpha, beta))
    )
