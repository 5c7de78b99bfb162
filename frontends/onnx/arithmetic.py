"""Converters for pointwise ops and reductions."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ...core.dtypes import DType, widened
from ...graph.ops import indexing, layout, pointwise, reductions
from ...graph.ops.pointwise import apply
from ...graph.value import Value
from .node import CONVERTERS, Node, converts, dtype_of

_SAME = "Add Ceil Cos Cosh Equal Erf Exp Floor Greater IsNaN Less Log Relu"
_SAME += " Sigmoid Sign Sin Sinh Sqrt Tan Tanh Where"
_RENAMED = {
    **{op: op.lower() for op in _SAME.split()},
    **{op: f"arc{op[1:]}" for op in ("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh")},
    **{prefix + op: f"bitwise_{op.lower()}" for op in ("And", "Or", "Xor") for prefix in ("", "Bitwise")},
    "Abs": "absolute",
    "BitwiseNot": "invert",
    "GreaterOrEqual": "greater_equal",
    "LessOrEqual": "less_equal",
    "Mul": "multiply",
    "Neg": "negative",
    "Not": "invert",
    "Round": "rint",
    "Sub": "subtract",
}
_VARIADIC = {"Max": "maximum", "Min": "minimum", "Sum": "add"}
CONVERTERS.update(dict.fromkeys(_RENAMED, lambda node: apply(_RENAMED[node.op], *node.inputs)))
CONVERTERS.update(
    dict.fromkeys(
        _VARIADIC, lambda node: functools.reduce(functools.partial(apply, _VARIADIC[node.op]), node.inputs)
    )
)


def _softplus(x: Value) -> Value:
    return apply("relu", x) + apply("log1p", apply("exp", -abs(x)))


def _elu(x: Value, alpha: float) -> Value:
    return apply("where", x > 0, x, alpha * apply("expm1", x))


def _where(condition: Value, then: Any, otherwise: Any) -> Value:
    return apply("where", condition, then, otherwise)


# Each is given its first input and the node.
_COMPOSED: dict[str, Callable[[Value, Node], Value]] = {
    "CastLike": lambda x, node: x.astype(node[1].dtype),
    "Celu": lambda x, node: node.get("alpha", 1.0) * _elu(x / node.get("alpha", 1.0), 1.0),
    "Clip": lambda x, node: pointwise.clip(x, node.optional(1), node.optional(2)),
    "Div": lambda x, node: apply(
        "divide" if widened(x.dtype).kind in "fc" else "truncate_divide", x, node[1]
    ),
    "Elu": lambda x, node: _elu(x, node.get("alpha", 1.0)),
    "Gelu": lambda x, node: pointwise.gelu(x, node.get("approximate", "none")),
    "HardSigmoid": lambda x, node: pointwise.clip(node.get("alpha", 0.2) * x + node.get("beta", 0.5), 0, 1),
    "HardSwish": lambda x, node: x * pointwise.clip(x / 6 + 0.5, 0, 1),
    "Identity": lambda x, node: x,
    "LeakyRelu": lambda x, node: _where(x < 0, node.get("alpha", 0.01) * x, x),
    "Mean": lambda x, node: functools.reduce(Value.__add__, node.inputs) / len(node.inputs),
    "Mish": lambda x, node: x * apply("tanh", _softplus(x)),
    "Mod": lambda x, node: apply("fmod" if node.get("fmod") else "remainder", x, node[1]),
    "PRelu": lambda x, node: _where(x < 0, node[1] * x, x),
    "Reciprocal": lambda x, node: 1 / x,
    "Selu": lambda x, node: (
        node.get("gamma", 1.0507009873554805) * _elu(x, node.get("alpha", 1.6732632423543772))
    ),
    "Softplus": lambda x, node: _softplus(x),
    "Softsign": lambda x, node: x / (1 + abs(x)),
    "Swish": lambda x, node: x * apply("sigmoid", x * node.get("alpha", 1.0)),
    "ThresholdedRelu": lambda x, node: _where(x > node.get("alpha", 1.0), x, 0),
}
CONVERTERS.update(dict.fromkeys(_COMPOSED, lambda node: _COMPOSED[node.op](node[0], node)))


@converts("Cast")
def cast(node: Node) -> Value:
    dtype = dtype_of(node.get("to"))
    return node[0].astype(dtype)


@converts("Pow")
def power(node: Node) -> Value:
    """The result has the base's type."""
    x, y = node.inputs
    dtype = widened(x.dtype)
    if dtype.kind != "f":  # a signed type with uint64 would promote to a float
        return (x ** (y.astype(np.int64) if y.dtype == np.uint64 and x.dtype != y.dtype else y)).astype(
            x.dtype
        )
    fits = np.can_cast(widened(y.dtype), dtype) and y.dtype not in (np.int64, np.uint64)
    if fits or _is_exact(pointwise.scalar(y), dtype):
        return pointwise.narrow(x ** (y if y.dtype == x.dtype else y.astype(dtype)), x.dtype)
    base, exponent = x.astype(float), y.astype(float)
    if y.dtype.kind == "f":
        return (base**exponent).astype(x.dtype)
    # Above 2**53 a float has forgotten whether it is odd.
    size, is_negative = abs(base) ** exponent, (base < 0) | (1 / base < 0)
    return _where(is_negative & ((y & 1) == 1), -size, size).astype(x.dtype)


def _is_exact(number: float | None, dtype: DType) -> bool:
    return number is not None and abs(number) < 2**24 and float(dtype.type(number)) == number


@converts("IsInf")
def is_inf(node: Node) -> Value:
    above, below = node[0] == math.inf, node[0] == -math.inf
    return (above & bool(node.get("detect_positive", 1))) | (below & bool(node.get("detect_negative", 1)))


@converts("Dropout")
def dropout(node: Node) -> list[Value]:
    node.require(node.optional(2) is None or not node.array(2).any(), "training mode")
    return [node[0], layout.broadcast_to(node.graph.constant(True), node[0].shape)]


def _as_float(x: Value) -> Value:
    return x.astype(float) if x.dtype.kind in "iu" else x


def _log_sum_exp(x: Value, reduce: Callable[[Value, str], Value]) -> Value:
    x = _as_float(x)
    top = reduce(x, "max")
    top = _where(apply("isinf", top), 0, top)
    return apply("log", reduce(apply("exp", x - top), "sum")) + top


# Each is given its input, and a function that reduces over the node's axes and keeps them.
_REDUCTIONS: dict[str, Callable[[Value, Callable[[Value, str], Value]], Value]] = {
    "ReduceL1": lambda x, reduce: reduce(abs(x), "sum"),
    "ReduceL2": lambda x, reduce: apply("sqrt", reduce(_as_float(x) ** 2, "sum")),
    "ReduceLogSum": lambda x, reduce: apply("log", reduce(x, "sum")),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": lambda x, reduce: reduce(x, "max"),
    "ReduceMean": lambda x, reduce: reduce(x, "mean"),
    "ReduceMin": lambda x, reduce: reduce(x, "min"),
    "ReduceProd": lambda x, reduce: reduce(x, "prod"),
    "ReduceSum": lambda x, reduce: reduce(x, "sum"),
    "ReduceSumSquare": lambda x, reduce: reduce(x * x, "sum"),
}


@converts(*_REDUCTIONS)
def reduction(node: Node) -> Value:
    x = node[0]
    axes = node.numbers(1, "axes") or ([] if node.get("noop_with_empty_axes") else list(range(x.ndim)))
    result = _REDUCTIONS[node.op](x, lambda value, kind: reductions.reduce(value, kind, axes, True)).astype(
        x.dtype
    )
    return result if node.get("keepdims", 1) else layout.squeeze(result, axes)


@converts("ArgMax", "ArgMin")
def extreme_position(node: Node) -> Value:
    x = node[0]
    axis, last = layout.as_axis(node.get("axis", 0), x.ndim, node.op), node.get("select_last_index")
    positions = node.graph.range(0, x.shape[axis], 1)[(slice(None), *[None] * (x.ndim - 1 - axis))]
    hits = (x == reductions.reduce(x, node.op[3:].lower(), axis, True)) | (x != x)
    misses = -1 if last else np.iinfo(np.int64).max
    return reductions.reduce(
        _where(hits, positions, misses), "max" if last else "min", axis, bool(node.get("keepdims", 1))
    )


@converts("CumSum")
def cumulative_sum(node: Node) -> Value:
    x = layout.swap_axes(node[0], axis := node.numbers(1)[0], 0)
    order = slice(None, None, -1 if node.get("reverse") else 1)
    x = x[order]
    if node.get("exclusive"):
        x = indexing.concat(
            [layout.broadcast_to(pointwise.number(node.graph, 0, x.dtype), (1, *x.shape[1:])), x]
        )[:-1]
    sums = reductions.cumsum(layout.swap_axes(x, 0, axis), axis).astype(x.dtype)
    return layout.swap_axes(layout.swap_axes(sums, axis, 0)[order], 0, axis)
