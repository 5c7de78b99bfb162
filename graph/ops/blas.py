"""The BLAS routines, as functions from their operands and their output's old value to its new one.

A general product is spelled out in plain nodes. Each of the others is one of the ops in `routines.py`.
Transposes, and the right side, are views.
"""

from typing import Any, NamedTuple

import numpy as np

from ...core.dtypes import FLOAT32, FLOAT64, HALVES, INT32, DType, listed, promoted
from ...core.errors import ArgumentError, DTypeError, ShapeError
from ...core.sizes import Shape, show
from ..value import Value
from . import integers, layout, pointwise, products
from .routines import FLOATS, LOWER, OPS, UPPER

_CHOICES = {"trans": ("n", "t", "c"), "uplo": ("lower", "upper"), "side": ("left", "right")}


class Special(NamedTuple):
    """Whether alpha and beta are each 0 or 1, or None for any other number."""

    alpha: int | None
    beta: int | None

    @staticmethod
    def of(alpha: Any, beta: Any) -> Special:
        return Special(*(0 if factor == 0 else 1 if factor == 1 else None for factor in (alpha, beta)))

    def apply(self, y: Value, alpha: Value, beta: Value, old: Value | None) -> Value:
        """alpha y + beta old. What 0 multiplies has no effect, even if it is NaN."""
        if self.alpha != 1:
            y = pointwise.apply("where", False, y, 0) if self.alpha == 0 else alpha * y
        if self.beta == 0 or old is None:
            return y
        return y + (beta * old if self.beta is None or old.dtype.kind in "iu" else old)


def choice(routine: str, name: str, given: Any) -> str:
    """Any letter case will do, and so will a first letter."""
    valid = _CHOICES[name.partition("_")[0]]
    for option in valid if isinstance(given, str) else ():
        if given.lower() in (option, option[0]):
            return option
    raise ArgumentError(f"{routine}: {name} must be {' or '.join(map(repr, valid))}, got {given!r}")


def triangle(routine: str, uplo: Any) -> int:
    return LOWER if choice(routine, "uplo", uplo) == "lower" else UPPER


def unit(routine: str, given: Any) -> bool:
    if not isinstance(given, int | np.bool_) or given not in (False, True):
        raise ArgumentError(f"{routine}: unit_diagonal must be True or False, got {given!r}")
    return bool(given)


def common_dtype(routine: str, inputs: list[DType], output: DType | None) -> DType:
    valid = (*FLOATS, *HALVES) if routine == "gemm_batch" else FLOATS
    needed = promoted(*inputs)
    dtype = needed if output is None else output
    if dtype not in valid:
        raise DTypeError(f"{routine} takes {listed(valid)}, got {dtype}")
    if promoted(needed, dtype) != dtype:
        raise DTypeError(f"{routine}: the output is {dtype}, which cannot hold what {needed} operands give")
    return dtype


class Call:
    """The checks that all routines share."""

    def __init__(
        self, routine: str, factors: Value, old: Value | None, *inputs: tuple[str, Value, int]
    ) -> None:
        """Each input comes with its name and its least rank."""
        self.routine, self.old, self.graph = routine, old, factors.graph
        self.what = f"{routine} of {', '.join(f'{name} {show(x.shape)}' for name, x, _ in inputs)}"
        for name, x, rank in inputs:
            if x.ndim < rank:
                raise ShapeError(
                    f"{self.what}: {name} must be a {('vector', 'matrix')[rank - 1]} or a stack of them"
                )
        if routine != "gemm_bias":
            self.dtype = common_dtype(
                routine, [x.dtype for _, x, _ in inputs], None if old is None else old.dtype
            )
            if factors.dtype.kind == "c" and self.dtype.kind != "c":
                raise DTypeError(
                    f"{routine}: a complex alpha or beta needs complex operands, got {self.dtype}"
                )
            factors = factors.astype(FLOAT32 if self.dtype in HALVES else self.dtype)
        self.factors = factors

    def operand(self, x: Value, name: str, trans: Any) -> Value:
        how = choice(self.routine, name, trans)
        return x if how == "n" else conjugate(x).mT if how == "c" else x.mT

    def shape(self, inputs: list[Shape], sides: Shape) -> Shape:
        """The output's. `inputs` are the operands' batches, which may broadcast to its."""
        shape = (*layout.broadcast_shape(self.graph, inputs, self.what, "batch sizes"), *sides)
        if self.old is None:
            return shape
        given, rank = self.old.shape, len(sides)
        what = f"{self.what}: the result is {show(shape)}, and the output {show(given)}"
        if len(given) < len(shape):
            raise ShapeError(what)
        for position, (size, other) in enumerate(zip(shape[::-1], given[::-1], strict=False)):
            if position < rank or size != 1:
                self.graph.same(size, other, what, "their sizes must be equal")
        return given

    def inner(self, left: Any, right: Any) -> None:
        self.graph.same(left, right, self.what, "the summed sizes must be equal")

    def node(
        self,
        inputs: list[Value],
        old: Value | None,
        shape: Shape,
        special: Special,
        triangle: int = 0,
        **more: Any,
    ) -> Value:
        self._check_beta(special, old)
        olds = [old] if old is not None and (special.beta != 0 or triangle) else []
        operands = (*(x.astype(self.dtype) for x in inputs), self.factors, *olds)
        settings = {"inputs": len(inputs), **special._asdict(), "triangle": triangle, **more}
        return self.graph.add(OPS[self.routine], *operands, what=self.what, shape=shape, **settings)

    def _check_beta(self, special: Special, old: Value | None) -> None:
        if old is None and special.beta != 0:
            raise ArgumentError(
                f"{self.routine}: beta multiplies the output's old value, and no output is given"
            )

    def scaled(self, y: Value, special: Special, shape: Shape) -> Value:
        self._check_beta(special, self.old)
        if special.alpha == 0:  # then the product is dead, and its operands are never read
            y, special = pointwise.number(self.graph, 0, y.dtype), special._replace(alpha=1)
        return layout.broadcast_to(special.apply(y, self.factors[0], self.factors[1], self.old), shape)


def conjugate(x: Value) -> Value:
    return pointwise.apply("conjugate", x) if x.dtype.kind == "c" else x


def gemm_batch(
    a: Value, b: Value, factors: Value, c: Value | None, special: Special, trans_a: Any, trans_b: Any
) -> Value:
    call = Call("gemm_batch", factors, c, ("a", a, 2), ("b", b, 2))
    a, b = call.operand(a, "trans_a", trans_a), call.operand(b, "trans_b", trans_b)
    call.inner(a.shape[-1], b.shape[-2])
    shape = call.shape([a.shape[:-2], b.shape[:-2]], (a.shape[-2], b.shape[-1]))
    return pointwise.narrow(
        call.scaled(products.matmul(a, b, call.factors.dtype), special, shape), call.dtype
    )


def gemm_bias(
    a: Value,
    b: Value,
    factors: Value,
    a_offset: Any,
    b_offset: Any,
    c_offset: Any,
    c: Value | None,
    special: Special,
) -> Value:
    """Whole factors come as int32, and then all the arithmetic is exact."""
    call = Call("gemm_bias", factors, c, ("a", a, 2), ("b", b, 2))
    integers.check_bytes(call.what, a.dtype, b.dtype)
    if (c is not None and c.dtype != INT32) or factors.dtype not in (INT32, FLOAT64):
        raise DTypeError(f"{call.what}: the output must be int32, and alpha and beta real")
    call.inner(a.shape[-1], b.shape[-2])
    shape = call.shape([a.shape[:-2], b.shape[:-2]], (a.shape[-2], b.shape[-1]))
    y = call.scaled(
        integers.centre(call.what, products.matmul(a, b, INT32), a, b, a_offset, b_offset), special, shape
    )
    if c_offset is not None:
        integers.check_zero_point(f"{call.what}: c_offset", c_offset, shape)
        y = y + c_offset.astype(INT32)
    return y if y.dtype == INT32 else pointwise.saturate(y, INT32)


def gemv_batch(a: Value, x: Value, factors: Value, y: Value | None, special: Special, trans: Any) -> Value:
    if (
        choice("gemv_batch", "trans", trans) == "c" and a.dtype.kind == "c"
    ):  # the vectors are cheaper to conjugate
        return conjugate(
            gemv_batch(a, conjugate(x), conjugate(factors), None if y is None else conjugate(y), special, "t")
        )
    call = Call("gemv_batch", factors, y, ("a", a, 2), ("x", x, 1))
    a = call.operand(a, "trans", trans)
    call.inner(a.shape[-1], x.shape[-1])
    shape = call.shape([a.shape[:-2], x.shape[:-1]], a.shape[-2:-1])
    return layout.squeeze(
        call.node([a, x[..., None]], None if y is None else y[..., None], (*shape, 1), special), -1
    )


def syrk_batch(a: Value, factors: Value, c: Value | None, special: Special, uplo: Any, trans: Any) -> Value:
    call = Call("syrk_batch", factors, c, ("a", a, 2))
    a = a.astype(call.dtype) if choice("syrk_batch", "trans", trans) == "n" else a.astype(call.dtype).mT
    shape = call.shape([a.shape[:-2]], (a.shape[-2],) * 2)
    return call.node([a, a.mT], c, shape, special, triangle("syrk_batch", uplo))


def gemmt(
    a: Value,
    b: Value,
    factors: Value,
    c: Value | None,
    special: Special,
    uplo: Any,
    trans_a: Any,
    trans_b: Any,
) -> Value:
    call = Call("gemmt", factors, c, ("a", a, 2), ("b", b, 2))
    a, b = call.operand(a, "trans_a", trans_a), call.operand(b, "trans_b", trans_b)
    call.inner(a.shape[-1], b.shape[-2])
    side = call.graph.same(a.shape[-2], b.shape[-1], call.what, "the result must be square")
    shape = call.shape([a.shape[:-2], b.shape[:-2]], (side, side))
    return call.node([a, b], c, shape, special, triangle("gemmt", uplo))


def trsm_batch(
    a: Value, factors: Value, b: Value, special: Special, side: Any, uplo: Any, trans: Any, unit_diagonal: Any
) -> Value:
    call = Call("trsm_batch", factors, b, ("a", a, 2), ("b", b, 2))
    right, held = choice("trsm_batch", "side", side) == "right", triangle("trsm_batch", uplo)
    call.shape([a.shape[:-2]], b.shape[-2:])
    a, b = (x.mT if right else x for x in (call.operand(a, "trans", trans), b))
    held *= -1 if right != (choice("trsm_batch", "trans", trans) != "n") else 1
    solved = call.node([a, b], None, b.shape, special, held=held, unit=unit("trsm_batch", unit_diagonal))
    return solved.mT if right else solved


def dgmm_batch(a: Value, x: Value, factors: Value, c: Value | None, special: Special, side: Any) -> Value:
    call = Call("dgmm_batch", factors, c, ("a", a, 2), ("x", x, 1))
    right = choice("dgmm_batch", "side", side) == "right"
    shape = call.shape([a.shape[:-2], x.shape[:-1]], a.shape[-2:])
    return call.node([a, layout.expand_dims(x, -2 if right else -1)], None, shape, special, right=right)


def update(x: Value, factors: Value, y: Value, special: Special, routine: str) -> Value:
    """axpy_batch, axpby or copy_batch."""
    call = Call(routine, factors, y, ("x", x, 1), ("y", y, 1))
    shape = call.shape([x.shape[:-1]], x.shape[-1:])
    return layout.squeeze(call.node([x[..., None]], y[..., None], (*shape, 1), special), -1)
