"""Ops that work along one axis: reductions, running sums, softmax and the norms."""

import functools
from collections.abc import Callable
from typing import Any, Concatenate

import numpy as np

from ..core.dtypes import SHORT_FLOATS
from ..core.errors import ArgumentError, DTypeError
from ..core.sizes import Shape, show
from . import layout, pointwise
from .value import Parameter, Value

OPS = frozenset({"reduce", "cumsum", "softmax", "layer_norm", "rms_norm"})


def _via_float32[**Options](
    op: Callable[Concatenate[Value, Options], Value],
) -> Callable[Concatenate[Value, Options], Value]:
    @functools.wraps(op)
    def widening(x: Value, /, *positional: Options.args, **named: Options.kwargs) -> Value:
        return pointwise.narrow(op(pointwise.widen(x), *positional, **named), x.dtype)

    return widening


def reduce(x: Value, kind: str, axis: Any = None, keepdims: bool = False) -> Value:
    """`kind` is sum, mean, prod, max or min. The max of nothing is the lowest number, and so on."""
    axes = sorted(range(x.ndim) if axis is None else layout.as_axes(axis, x.ndim, kind))
    if x.dtype.kind == "c" and kind not in ("sum", "mean"):
        raise DTypeError(f"{kind} does not take {x.dtype}")
    dtype, kept = x.dtype, tuple(1 if position in axes else size for position, size in enumerate(x.shape))
    if kept != x.shape or dtype not in SHORT_FLOATS:
        x = pointwise.widen(x)
        x = _floating(x) if kind == "mean" else x if kind in ("max", "min") else _in_64_bits(x)
    x = layout.reshape(_in_one_pass(x, axes) if kind == "prod" else _in_passes(x, kind, list(axes)), kept)
    return pointwise.narrow(x if keepdims else layout.squeeze(x, axes), dtype)


def _in_one_pass(x: Value, axes: list[int]) -> Value:
    """The product of a part may leave the range where that of the whole does not."""
    if len(axes) < 2:
        return _in_passes(x, "prod", list(axes))
    others = [axis for axis in range(x.ndim) if axis not in axes]
    factors = layout.element_count([x.shape[axis] for axis in axes])
    lines = layout.reshape(
        layout.transpose(x, (*others, *axes)), (*(x.shape[axis] for axis in others), factors)
    )
    return _in_passes(lines, "prod", [len(others)])


def _in_passes(x: Value, kind: str, axes: list[int]) -> Value:
    """Each run of neighbouring axes is reduced as one."""
    terms, divides = layout.element_count([x.shape[axis] for axis in axes]), False
    while axes:
        last = first = axes.pop()
        while axes and axes[-1] == first - 1 and not _is_worth_a_pass(x, last):
            first = axes.pop()
        if axes and kind == "mean":  # a mean of means would not be exact for whole numbers
            kind, divides = "sum", True
        before, after = x.shape[:first], x.shape[last + 1 :]
        x = _reshaped(x, (*before, layout.element_count(x.shape[first : last + 1]), *after))
        if x.shape[first] != 1:
            x = x.graph.add("reduce", (x,), (*before, 1, *after), x.dtype, kind=kind, axis=first)
    return x / terms if divides else x


def _reshaped(x: Value, shape: Shape) -> Value:
    """A cast goes after it, where it can fuse with what follows."""
    if x.op != "cast":
        return layout.reshape(x, shape)
    operand = layout.reshape(x.operands[0], shape)
    return x if operand is x.operands[0] else pointwise.cast(operand, x.dtype)


def _is_worth_a_pass(x: Value, axis: int) -> bool:
    """Joining it to others would keep a formula from fusing, and might need a copy."""
    size, computed = x.shape[axis], (x.operands[0] if x.op == "cast" else x).op in pointwise.OPS
    return size >= (16 if computed else 512) if isinstance(size, int) else computed


@_via_float32
def cumsum(x: Value, axis: int | None = None) -> Value:
    return _along("cumsum", _in_64_bits(x.reshape(-1) if axis is None else x), 0 if axis is None else axis)


@_via_float32
def softmax(x: Value, axis: int = -1, blanks: str = "nan") -> Value:
    """`blanks` says which lines give zeros in place of NaN: "nan" none, "empty" those all -inf, "any" all."""
    return _along("softmax", _real("softmax", x), axis, blanks=blanks)


@_via_float32
def log_softmax(x: Value, axis: int = -1) -> Value:
    x = _real("log_softmax", x)
    shifted = x - reduce(x, "max", axis, keepdims=True)
    # The largest term is 1. Leaving it out of the sum keeps the digits of a probability near 1.
    below = reduce(
        pointwise.apply("where", shifted < 0, pointwise.apply("exp", shifted), 0), "sum", axis, True
    )
    ties = reduce((shifted == 0).astype(x.dtype), "sum", axis, True) - 1
    return shifted - pointwise.apply("log1p", below + ties)


def layer_norm(x: Value, weight: Value | None = None, bias: Value | None = None, eps: float = 1e-5) -> Value:
    return normalize("layer_norm", x, weight, bias, eps)


def rms_norm(x: Value, weight: Value | None = None, eps: float | None = None) -> Value:
    default = float(np.finfo(_real("rms_norm", pointwise.widen(x)).dtype).eps)
    return normalize("rms_norm", x, weight, None, default if eps is None else eps)


def normalize(op: str, x: Value, weight: Value | None, bias: Value | None, eps: float | Parameter) -> Value:
    """`layer_norm` or `rms_norm`, over the last axis. A parameter for `eps` becomes a second operand."""
    known = pointwise.like(eps)
    if not isinstance(known, int | float | np.floating) or not known >= 0:
        raise ArgumentError(f"{op}: eps must be a number from 0 up, got {known!r}")
    wide = _real(op, pointwise.widen(x))
    if isinstance(eps, Parameter):
        normalised = _along(op, wide, -1, eps.as_value(wide.dtype), eps=None)
    else:
        normalised = _along(op, wide, -1, eps=float(eps))
    result = pointwise.narrow(normalised, x.dtype)
    for name, factor in (("weight", weight), ("bias", bias)):
        if factor is not None:
            layout.check_broadcasts(
                factor, x.shape, f"{op} of {show(x.shape)} with a {name} of {show(factor.shape)}"
            )
            result = result * factor if name == "weight" else result + factor
    return result


def _along(op: str, x: Value, axis: int, *others: Value, **attributes: Any) -> Value:
    return x.graph.add(
        op, (x, *others), x.shape, x.dtype, axis=layout.as_axis(axis, x.ndim, op), **attributes
    )


def _floating(x: Value) -> Value:
    return x if x.dtype.kind in "fc" else pointwise.cast(x, np.float64)


def _real(op: str, x: Value) -> Value:
    if x.dtype.kind == "c":
        raise DTypeError(f"{op} does not take {x.dtype}")
    return _floating(x)


def _in_64_bits(x: Value) -> Value:
    """NumPy sums narrow integers in 64 bits."""
    return x if x.dtype.kind in "fc" else pointwise.cast(x, np.uint64 if x.dtype.kind == "u" else np.int64)
