"""Ops that work along one axis: reductions, running sums, softmax and the norms."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Concatenate

import numpy as np

from ...core.dtypes import SHORT_FLOATS, Array, limits, widened
from ...core.errors import ArgumentError, DTypeError
from ...core.sizes import Shape, show
from ..op import NUMBER, Op, TensorType, expect
from ..value import FUNCTIONS, Parameter, Value, numpy_function
from . import layout, pointwise

if TYPE_CHECKING:
    from ..samples import Sample

BLANKS = ("nan", "empty", "any")  # which lines of a softmax give zeros: none, those all -inf, or any with NaN
_REDUCED_KINDS = {"max": "biuf", "min": "biuf", "prod": "iuf", "sum": "iufc", "mean": "fc"}  # of dtypes
_FRACTIONS_IN_RANGE = 1000  # each is at least a half
_SAMPLED_LENGTHS = (8, 100, 2200)


def _check_line(what: str, x: Value, axis: int, kinds: str) -> None:
    expect(x.dtype == widened(x.dtype) and x.dtype.kind in kinds, what, "it does not take this dtype")
    expect(0 <= axis < x.ndim, what, "it has no such axis")


def _of_each_length(build: Callable[[Value], Value]) -> list[Callable[[Sample], Value]]:
    def sample(s: Sample, length: int) -> Value:
        return build(s.numbers((3, length)))

    return [functools.partial(sample, length=length) for length in _SAMPLED_LENGTHS]


def _infer_reduce(what: str, x: Value, *, kind: str, axis: int) -> TensorType:
    _check_line(what, x, axis, _REDUCED_KINDS[kind])
    return (*x.shape[:axis], 1, *x.shape[axis + 1 :]), x.dtype


def _reduced(x: Array, kind: str, axis: int) -> Any:
    if kind in ("max", "min"):
        is_integer = x.dtype.kind in "iu"
        ends = limits(x.dtype) if is_integer else (False, True) if x.dtype == bool else (-np.inf, np.inf)
        return getattr(np, kind)(x, axis, keepdims=True, initial=ends[kind == "min"])
    if kind == "prod":
        return _product(x, axis) if x.dtype.kind == "f" else x.prod(axis, keepdims=True)
    total = x.sum(axis, keepdims=True)
    return total / x.shape[axis] if kind == "mean" else total


def _product(x: Array, axis: int) -> Any:
    """Exponents are added apart, so that only the whole can leave the range."""
    fractions, exponents = np.frexp(x)
    total = exponents.sum(axis, keepdims=True)
    while fractions.shape[axis] > _FRACTIONS_IN_RANGE:
        starts = range(0, fractions.shape[axis], _FRACTIONS_IN_RANGE)
        fractions, exponents = np.frexp(np.multiply.reduceat(fractions, starts, axis))
        total += exponents.sum(axis, keepdims=True)
    return np.ldexp(fractions.prod(axis, keepdims=True), total)


REDUCE = Op(
    "reduce",
    infer=_infer_reduce,
    reference=lambda _, x, kind, axis: _reduced(x, kind, axis),
    samples=[*_of_each_length(lambda x: x.sum(1)), lambda s: s.numbers((5, 9), "int32").max(0)],
    attributes={"axis": int, "kind": tuple(_REDUCED_KINDS)},
    takes_prologue=True,
)


def _infer_cumsum(what: str, x: Value, *, axis: int) -> TensorType:
    _check_line(what, x, axis, "iufc")
    return x.shape, x.dtype


CUMSUM: Op = Op(
    "cumsum",
    infer=_infer_cumsum,
    reference=lambda _, x, axis: np.cumsum(x, axis),
    samples=_of_each_length(lambda x: _along(CUMSUM, x, 1)),
    attributes={"axis": int},
    takes_prologue=True,
)


def _infer_softmax(what: str, x: Value, *, axis: int, blanks: str) -> TensorType:
    _check_line(what, x, axis, "f")
    return x.shape, x.dtype


def softmax_of_array(x: Array, axis: int, blanks: str) -> Any:
    top = _reduced(x, "max", axis)
    weights = np.exp(x - top)
    weights = weights / weights.sum(axis, keepdims=True)
    return np.where({"nan": False, "empty": top == -np.inf, "any": np.isnan(weights)}[blanks], 0, weights)


SOFTMAX: Op = Op(
    "softmax",
    infer=_infer_softmax,
    reference=lambda _, x, axis, blanks: softmax_of_array(x, axis, blanks),
    samples=_of_each_length(lambda x: _along(SOFTMAX, x, 1, blanks="nan")),
    attributes={"axis": int, "blanks": BLANKS},
    takes_prologue=True,
    takes_epilogue=True,
)


def _infer_norm(what: str, x: Value, *epsilon: Value, axis: int, eps: float | None) -> TensorType:
    """If `eps` is None, it is a second operand."""
    _check_line(what, x, axis, "f")
    expect(axis == x.ndim - 1, what, "a norm is over the last axis")
    wanted = [((), x.dtype)] if eps is None else []
    expect([(each.shape, each.dtype) for each in epsilon] == wanted, what, "it takes one number for eps")
    return x.shape, x.dtype


def _normalised(x: Array, eps: Any, centres: bool) -> Any:
    """A power of two keeps the squares in range. A second mean takes off what rounding left of the first."""
    largest = abs(x).max(-1, keepdims=True, initial=0)
    _, exponent = np.frexp(np.maximum(largest, np.sqrt(eps)))
    x = np.ldexp(x, -exponent)
    for _ in range(2 * centres):
        x = x - _reduced(x, "mean", -1)
    root = np.sqrt(_reduced(x * x, "mean", -1) + np.ldexp(eps, -2 * exponent))
    return x / np.where((root == 0) & (eps > 0), 1, root)


def _define_norm(name: str, centres: bool) -> Op:
    op: Op = Op(
        name,
        infer=_infer_norm,
        reference=lambda _, x, *given, axis, eps: _normalised(x, given[0] if given else eps, centres),
        samples=_of_each_length(lambda x: normalize(op, x, None, None, 0.5)),
        attributes={"axis": int, "eps": NUMBER | None},
        takes_prologue=True,
        takes_epilogue=True,
    )
    return op


LAYER_NORM = _define_norm("layer_norm", centres=True)
RMS_NORM = _define_norm("rms_norm", centres=False)
OPS = (REDUCE, CUMSUM, SOFTMAX, LAYER_NORM, RMS_NORM)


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


def _as_numpy_takes_it(kind: str, x: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
    return reduce(x, kind, axis, keepdims)


FUNCTIONS.update({kind: functools.partial(_as_numpy_takes_it, kind) for kind in _REDUCED_KINDS})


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
            x = x.graph.add(REDUCE, x, kind=kind, axis=first)
    return x / terms if divides else x


def _reshaped(x: Value, shape: Shape) -> Value:
    """A cast goes after it, where it can fuse with what follows."""
    if x.op is not pointwise.CAST:
        return layout.reshape(x, shape)
    operand = layout.reshape(x.operands[0], shape)
    return x if operand is x.operands[0] else pointwise.cast(operand, x.dtype)


def _is_worth_a_pass(x: Value, axis: int) -> bool:
    """Joining it to others would keep a formula from fusing, and might need a copy."""
    size, computed = x.shape[axis], (x.operands[0] if x.op is pointwise.CAST else x).op.is_pointwise
    return size >= (16 if computed else 512) if isinstance(size, int) else computed


@numpy_function("cumsum")
@_via_float32
def cumsum(x: Value, axis: int | None = None) -> Value:
    return _along(CUMSUM, _in_64_bits(x.reshape(-1) if axis is None else x), 0 if axis is None else axis)


@_via_float32
def softmax(x: Value, axis: int = -1, blanks: str = "nan") -> Value:
    return _along(SOFTMAX, _real("softmax", x), axis, blanks=blanks)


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
    return normalize(LAYER_NORM, x, weight, bias, eps)


def rms_norm(x: Value, weight: Value | None = None, eps: float | None = None) -> Value:
    default = float(np.finfo(_real("rms_norm", pointwise.widen(x)).dtype).eps)
    return normalize(RMS_NORM, x, weight, None, default if eps is None else eps)


def normalize(op: Op, x: Value, weight: Value | None, bias: Value | None, eps: float | Parameter) -> Value:
    """`layer_norm` or `rms_norm`, over the last axis. A parameter for `eps` becomes a second operand."""
    known = pointwise.like(eps)
    if not isinstance(known, int | float | np.floating) or not known >= 0:
        raise ArgumentError(f"{op}: eps must be a number from 0 up, got {known!r}")
    wide = _real(op.name, pointwise.widen(x))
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


def _along(op: Op, x: Value, axis: int, *others: Value, **attributes: Any) -> Value:
    return x.graph.add(op, x, *others, axis=layout.as_axis(axis, x.ndim, op.name), **attributes)


def _floating(x: Value) -> Value:
    return x if x.dtype.kind in "fc" else pointwise.cast(x, np.float64)


def _real(op: str, x: Value) -> Value:
    if x.dtype.kind == "c":
        raise DTypeError(f"{op} does not take {x.dtype}")
    return _floating(x)


def _in_64_bits(x: Value) -> Value:
    """NumPy sums narrow integers in 64 bits."""
    return x if x.dtype.kind in "fc" else pointwise.cast(x, np.uint64 if x.dtype.kind == "u" else np.int64)
