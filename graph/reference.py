"""What each op means, in NumPy and in double precision. It shares nothing with the kernels.

Constants are folded with it and kernels are tested against it. Arrays of objects may hold named sizes,
which is how shape arithmetic in a model file is worked out.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..core.dtypes import Array, DType, limits, widened
from ..core.errors import ArgumentError, OutOfRangeError
from ..core.sizes import resolve
from ..core.symbols import evaluate
from . import blas
from .ir import Graph
from .value import VIEWS, Value

_FRACTIONS_IN_RANGE = 1000  # each is at least a half
_erf, _erfc = (np.vectorize(function, otypes=[float]) for function in (math.erf, math.erfc))


def _sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


def _gated(x: Array, gate: Array) -> Any:
    return np.where(gate == 0, 0, x * gate)  # the limit at -inf is 0


def _truncate_divide(x: Array, y: Array) -> Any:
    return np.trunc(x / y) if x.dtype.kind == "f" else (x - np.fmod(x, y)) // y


def _power(x: Array, y: Array) -> Any:
    """NumPy refuses negative powers of integers. They are rounded towards zero."""
    return (
        np.power(x, y)
        if x.dtype.kind != "i"
        else np.where(y < 0, (abs(x) == 1) * x ** (y & 1), x ** np.maximum(y, 0))
    )


# The rest are NumPy's functions of the same name.
POINTWISE: dict[str, Callable[..., Any]] = {
    "truncate_divide": _truncate_divide,
    "power": _power,
    "rint": np.round,
    "relu": lambda x: np.maximum(x, 0),
    "erf": _erf,
    "sigmoid": _sigmoid,
    "silu": lambda x: _gated(x, _sigmoid(x)),
    "gelu": lambda x: _gated(x, _erfc(-x / math.sqrt(2)) / 2),
    "gelu_tanh": lambda x: _gated(x, _sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
}


def run(graph: Graph, *inputs: Array) -> list[Array]:
    values = dict(zip(graph.inputs.values(), inputs, strict=True))
    sizes = {
        size: actual
        for value, array in values.items()
        for size, actual in zip(value.shape, array.shape, strict=True)
        if isinstance(size, str)
    }
    for node in graph.live_nodes():
        if node.op != "input":
            values[node] = compute(node, [values[operand] for operand in node.operands], sizes)
    return [values[value] for value in graph.outputs.values()]


def compute(node: Value, operands: Sequence[Array], sizes: Mapping[Any, int]) -> Array:
    if node.op in VIEWS:
        return rearrange(node, operands[0], sizes)
    with np.errstate(all="ignore"):
        wide = [x.astype(_wide(x.dtype), copy=False) for x in operands]
        result = _compute(node, wide, resolve(node.shape, sizes), sizes)
        if any(x.dtype == object for x in operands):
            return np.array(result, object)
        return np.asarray(result).astype(node.dtype, copy=False)


def _wide(dtype: DType) -> DType:
    dtype = widened(dtype)
    return np.promote_types(dtype, float) if dtype.kind in "fc" else dtype


def rearrange(node: Value, x: Array, sizes: Mapping[Any, int]) -> Array:
    """The ops that move no data."""
    shape = resolve(node.shape, sizes)
    if node.op == "view":
        kept = [axis for axis in node.attributes["axes"] if axis is not None]
        x = x.transpose((*kept, *(axis for axis in range(x.ndim) if axis not in kept)))
    if node.op == "diagonal":
        first = node.attributes["first"]
        x = np.moveaxis(np.diagonal(x, 0, first, node.attributes["second"]), -1, first)
    if node.op == "slice":
        ranges = zip(resolve(node.attributes["starts"], sizes), node.attributes["steps"], strict=True)
        onwards: Any = (*(slice(max(start, 0), None, step) for start, step in ranges), ...)
        enough: Any = (*map(slice, shape), ...)
        x = x[onwards][enough]
    return np.broadcast_to(x, shape) if node.op == "broadcast" else x.reshape(shape)


def _compute(node: Value, operands: list[Array], shape: tuple[int, ...], sizes: Mapping[Any, int]) -> Any:
    settings, x = node.attributes, operands[0] if operands else np.empty(0)
    match node.op:
        case "constant":
            return settings["load"]()
        case "sizes":
            return np.reshape([evaluate(size, sizes) for size in settings["values"]], shape)
        case "range":
            return evaluate(settings["start"], sizes) + settings["step"] * np.arange(shape[0])
        case "concat":
            return np.concatenate(operands, settings["axis"])
        case "gather":
            return _gather(node, x, operands[1:], **settings)
        case "cast":
            return _cast(x, node.dtype)
        case "batch_matmul" | "grouped_matmul":
            a, b = (y.astype(np.promote_types(y.dtype, node.dtype)) for y in operands)
            return _matmul(
                a.mT if settings.get("transpose_a") else a, b.mT if settings.get("transpose_b") else b
            )
        case "segment_matmul":
            return _segments(node, *operands)
        case op if op in blas.OPS:
            return np.broadcast_to(_routine(op, operands, **settings), shape)
        case "reduce":
            return _reduce(x, **settings)
        case "cumsum":
            return np.cumsum(x, settings["axis"])
        case "softmax":
            return _softmax(x, **settings)
        case "layer_norm" | "rms_norm":
            return _norm(x, operands[1] if operands[1:] else settings["eps"], node.op == "layer_norm")
        case "attention":
            return _attention(node.dtype, *operands, **settings)
    return (POINTWISE.get(node.op) or getattr(np, node.op))(*operands)


def _matmul(a: Array, b: Array) -> Any:
    """NumPy has no fast product of integers, so small ones go through floats, which hold them exactly."""
    if a.dtype.kind == b.dtype.kind == "i":
        x, y = a.astype(float), b.astype(float)
        if abs(x).max(initial=0) * abs(y).max(initial=0) * a.shape[-1] < 2**53:
            return (x @ y).astype(np.int64)
    return a @ b


def _cast(x: Array, dtype: DType) -> Any:
    """Floats saturate on their way to integers, and NaN becomes 0."""
    if x.dtype.kind != "f" or widened(dtype).kind not in "iu":
        return x
    low, high = limits(dtype)
    inside = np.where((x > low) & (x < high), x, 0).astype(widened(dtype))
    return np.where(x >= high, high, np.where(x <= low, low, inside))


def _routine(
    op: str, operands: list[Array], inputs: int, triangle: int, held: int = 0, unit: bool = False, **_: Any
) -> Any:
    (a, *others), (alpha, beta), old = operands[:inputs], operands[inputs], operands[inputs + 1 :]
    if op == "trsm_batch":
        y = np.array(others[0])
        for row in range(a.shape[-1])[::held]:
            known = slice(row) if held > 0 else slice(row + 1, None)
            y[..., row, :] -= (a[..., row, known, None] * y[..., known, :]).sum(-2)
            y[..., row, :] /= 1 if unit else a[..., row, row, None]
    else:
        y = a @ others[0] if op in blas.PRODUCTS else a * others[0] if others else a
    y = (alpha * y if alpha else np.zeros_like(y)) + (beta * old[0] if beta else 0)
    kept = np.tri(y.shape[-2], y.shape[-1], dtype=np.int8) > 0
    return np.where(kept if triangle > 0 else kept.T, y, old[0] if old else 0) if triangle else y


def _segments(node: Value, x: Array, w: Array, offsets: Array) -> Array:
    bounds = [0, *offsets.tolist(), len(x)]
    if bounds != sorted(bounds):
        raise ArgumentError(f"{node.graph.names()[node]!r}: offsets must rise from 0 up to the {len(x)} rows")
    result = np.zeros((len(x), w.shape[2]), np.promote_types(x.dtype, node.dtype))
    for weights, start, end in zip(w, bounds[1:], bounds[2:], strict=False):
        result[start:end] = x[start:end].astype(result.dtype) @ weights
    return result


def _gather(node: Value, x: Array, indices: list[Array], axis: int, aligned: bool) -> Any:
    for index, size in zip(indices, x.shape[axis:], strict=False):
        for bad in index[(index < -size) | (index >= size)][:1]:
            raise OutOfRangeError.of(node.graph.names()[node], int(bad), size)
    leading = np.indices(indices[0].shape, sparse=True)[:axis] if aligned else (slice(None),) * axis
    key: Any = (*leading, *indices, ...)
    return x[key]


def _reduce(x: Array, kind: str, axis: int) -> Any:
    if kind in ("max", "min"):
        ends = (
            (-np.inf, np.inf)
            if x.dtype.kind == "f"
            else (False, True)
            if x.dtype == bool
            else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
        )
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


def _norm(x: Array, eps: Any, centres: bool) -> Any:
    """A power of two keeps the squares in range. A second mean takes off what rounding left of the first."""
    largest = abs(x).max(-1, keepdims=True, initial=0)
    _, exponent = np.frexp(np.maximum(largest, np.sqrt(eps)))
    x = np.ldexp(x, -exponent)
    for _ in range(2 * centres):
        x = x - _reduce(x, "mean", -1)
    root = np.sqrt(_reduce(x * x, "mean", -1) + np.ldexp(eps, -2 * exponent))
    return x / np.where((root == 0) & (eps > 0), 1, root)


def _softmax(x: Array, axis: int, blanks: str) -> Any:
    top = _reduce(x, "max", axis)
    weights = np.exp(x - top)
    weights = weights / weights.sum(axis, keepdims=True)
    return np.where({"nan": False, "empty": top == -np.inf, "any": np.isnan(weights)}[blanks], 0, weights)


def _attention(
    dtype: DType,
    q: Array,
    k: Array,
    v: Array,
    *others: Array,
    scale: float | None,
    causal: bool,
    hidden: float,
    blanks: str,
) -> Any:
    if min(q.ndim, k.ndim, v.ndim) > 2 and 1 < k.shape[-3] < q.shape[-3]:
        k, v = (np.repeat(x, q.shape[-3] // k.shape[-3], -3) for x in (k, v))
    masks = list(others)
    scores = q @ k.mT * (masks.pop() if scale is None else scale)
    for mask in masks:  # a huge mask swallows the scores in the node's own precision
        scores = (
            np.where(mask, scores, hidden)
            if mask.dtype == bool
            else (scores + mask).astype(dtype).astype(float)
        )
    if causal:
        scores = np.where(np.tri(scores.shape[-2], scores.shape[-1]) > 0, scores, -np.inf)
    weights = _softmax(scores, -1, blanks)
    if blanks != "empty" or np.isfinite(v).all():
        return weights @ v
    return np.where(scores[..., None] == -np.inf, 0, weights[..., None] * v[..., None, :, :]).sum(-2)
