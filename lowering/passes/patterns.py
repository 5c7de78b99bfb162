"""Recognises the ops that exporters and users spell out: the norms, GELU, SiLU and attention.

Each rule is given a node whose operands are already simplified, and gives its replacement or None.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np

from ...core.dtypes import DType
from ...graph.op import Op
from ...graph.ops import attention, layout, pointwise, reductions
from ...graph.ops.layout import BROADCAST, RESHAPE
from ...graph.ops.pointwise import scalar
from ...graph.ops.products import BATCH_MATMUL
from ...graph.ops.reductions import LAYER_NORM, REDUCE, RMS_NORM, SOFTMAX
from ...graph.value import Value

_MOST_FACTORS = 6
ADD, SUBTRACT, MULTIPLY, DIVIDE = (pointwise.OPS[name] for name in ("add", "subtract", "multiply", "divide"))
SQRT, ERF, TANH, SIGMOID = (pointwise.OPS[name] for name in ("sqrt", "erf", "tanh", "sigmoid"))
WHERE, ISNAN = (pointwise.OPS[name] for name in ("where", "isnan"))


def _close(number: float, expected: float, dtype: DType) -> bool:
    """As close as rounding to this dtype leaves a constant, or a product of two or three."""
    return abs(number - expected) <= 1.75 * float(np.finfo(dtype).eps) * abs(expected)


def _either_way(node: Value, op: Op) -> Iterator[tuple[Value, Value]]:
    if node.op is op:
        left, right = node.operands
        yield from ((left, right), (right, left))


def _is_moderate(factor: float) -> bool:
    """Whether applying it sooner or later leaves all but the most extreme operands in range."""
    return 2**-16 <= abs(factor) <= 2**16


def _scaled(node: Value) -> tuple[float, Value]:
    """A node as a number times another of the same shape."""
    factor = 1.0
    for _ in range(_MOST_FACTORS):
        options = [(x, scalar(c)) for x, c in _either_way(node, MULTIPLY)]
        if node.op is DIVIDE and (divisor := scalar(node.operands[1])):
            options.append((node.operands[0], 1 / divisor))
        usable = [
            (x, c)
            for x, c in options
            if isinstance(c, float) and _is_moderate(factor * c) and x.shape == node.shape
        ]
        if not usable:
            break
        node, factor = usable[0][0], factor * usable[0][1]
    return factor, node


def _factors(node: Value, whole: Value | None = None) -> tuple[float, list[Value]]:
    """A short product as a number and its other factors. `whole` is not taken apart."""
    number, found, pending = 1.0, list[Value](), [node]
    while pending and len(found) + len(pending) <= _MOST_FACTORS:
        item = pending.pop()
        if item is not whole and item.op is MULTIPLY:
            pending += item.operands
        elif item is not whole and item.op is DIVIDE and scalar(item.operands[1]):
            number /= scalar(item.operands[1])
            pending.append(item.operands[0])
        elif scalar(item) is not None:
            number *= scalar(item)
        else:
            found.append(item)
    return number, found + pending


def _is_power(node: Value, x: Value, number: float, power: int) -> bool:
    factor, found = _factors(node, x)
    return _close(factor, number, node.dtype) and len(found) == power and all(item is x for item in found)


def _gelu_argument(gate: Value) -> tuple[str, Value] | None:
    """For 1 + erf(x / sqrt 2) or its tanh form: which GELU that is, and x."""
    for one, curve in _either_way(gate, ADD):
        if scalar(one) != 1 or curve.op not in (ERF, TANH):
            continue
        (inner,) = curve.operands
        if curve.op is ERF:
            for x in inner.operands:
                if _is_power(inner, x, math.sqrt(0.5), 1):
                    return "gelu", x
        else:
            slope, cubic = _scaled(inner)
            for x, rest in _either_way(cubic, ADD):
                if _close(slope, math.sqrt(2 / math.pi), gate.dtype) and _is_power(rest, x, 0.044715, 3):
                    return "gelu_tanh", x
    return None


def activation(node: Value) -> Value | None:
    if node.dtype.kind != "f":
        return None
    for x, gate in _either_way(node, MULTIPLY):
        if gate.op is SIGMOID and gate.operands[0] is x:
            return pointwise.apply("silu", x)
    for gate in _factors(node)[1]:
        if match := _gelu_argument(gate):
            op, x = match
            number, found = _factors(node, x)
            if (
                number == 0.5
                and sorted(map(id, found)) == sorted((id(x), id(gate)))
                and x.shape == node.shape
            ):
                return pointwise.apply(op, x)
    return None


def _mean_of(node: Value) -> Value | None:
    is_mean = node.op is REDUCE and node.attributes == {"kind": "mean", "axis": node.ndim - 1}
    return node.operands[0] if is_mean else None


def norm(node: Value) -> Value | None:
    """x over the root of its mean square and epsilon, where x may have had its mean taken off."""
    options = [node.operands] if node.op is DIVIDE else []
    for x, inverse in _either_way(node, MULTIPLY):
        if inverse.op is DIVIDE and scalar(inverse.operands[0]) == 1:
            options.append((x, inverse.operands[1]))
    for x, root in options:
        for mean, eps in _either_way(root.operands[0], ADD) if root.op is SQRT else ():
            square, epsilon = _mean_of(mean), scalar(eps)
            if square is None or epsilon is None or not epsilon >= 0 or x.shape != node.shape:
                continue
            if square.op is MULTIPLY and all(operand is x for operand in square.operands):
                centred = x.op is SUBTRACT and _mean_of(x.operands[1]) is x.operands[0]
                op, source = (LAYER_NORM, x.operands[0]) if centred else (RMS_NORM, x)
                return reductions.normalize(op, source, None, None, epsilon)
    return None


def blanked_softmax(node: Value) -> Value | None:
    """where(isnan(p), 0, p). A softmax's line is all NaN or has none."""
    test, zero, weights = node.operands
    if weights.op is SOFTMAX and test.op is ISNAN and test.operands[0] is weights and scalar(zero) == 0:
        fits = weights.shape == node.shape
        return reductions.softmax(weights.operands[0], weights.attributes["axis"], "any") if fits else None
    return None


def fused_attention(node: Value) -> Value | None:
    weights, v = _matrices(node)
    if weights.op is not SOFTMAX or weights.attributes["axis"] != weights.ndim - 1:
        return None
    (scores,) = weights.operands
    for rest, biases in [*((rest, [bias]) for rest, bias in _either_way(scores, ADD)), (scores, [])]:
        rest, kept, hidden = _hidden(rest)
        scale, product = _scaled(rest)
        if product.op is not BATCH_MATMUL or product.shape != scores.shape:
            continue
        (q_scale, q), (k_scale, k) = map(_scaled, _matrices(product))
        depths_known = isinstance(q.shape[-1], int) and isinstance(v.shape[-1], int) and q.shape[-1]
        if (
            depths_known
            and q.dtype == k.dtype == v.dtype == scores.dtype == node.dtype
            and v.shape[:-2] in (scores.shape[:-2], ())
        ):
            masks = [mask for mask in (*kept, *biases) if not pointwise.is_all(mask, mask.dtype == bool)]
            settings = {
                "scale": scale * q_scale * k_scale,
                "hidden": hidden,
                "blanks": weights.attributes["blanks"],
            }
            k, v = _ungrouped(q, k.mT, v)
            return attention.node(q, k, v, masks, causal=False, **settings)
    return None


def _matrices(product: Value) -> list[Value]:
    flags = product.attributes["transpose_a"], product.attributes["transpose_b"]
    return [operand.mT if flag else operand for operand, flag in zip(product.operands, flags, strict=True)]


def _hidden(scores: Value) -> tuple[Value, list[Value], float]:
    """Under a `where` with a number on one side: the scores, the mask of those kept, and the number."""
    if scores.op is WHERE:
        mask, then, otherwise = scores.operands
        if scalar(otherwise) is not None:
            return then, [mask], scalar(otherwise)
        if scalar(then) is not None:
            return otherwise, [~mask], scalar(then)
    return scores, [], -math.inf


def _ungrouped(q: Value, k: Value, v: Value) -> list[Value]:
    """Keys and values as they were before each head was repeated for its group of queries."""
    sources = []
    for x in (k, v):
        repeated = x.operands[0] if x.op is RESHAPE else x
        if repeated.op is not BROADCAST or repeated.ndim != x.ndim + 1 or x.ndim < 3:
            return [k, v]
        (source,) = repeated.operands
        heads, copies = repeated.shape[-4:-2]
        expected = ((*x.shape[:-3], heads, count, *x.shape[-2:]) for count in (1, copies))
        if (source.shape, repeated.shape) != tuple(expected):
            return [k, v]
        sources.append(layout.squeeze(source, -3))
    shares = (
        sources[0].shape[-3] == sources[1].shape[-3] == 1
        or attention.group_size(q.shape, *(x.shape for x in sources)) > 1
    )
    return sources if shares and q.ndim > 2 and q.shape[-3] == k.shape[-3] == v.shape[-3] else [k, v]


RULES: dict[Op, tuple[Callable[[Value], Value | None], ...]] = {
    MULTIPLY: (activation, norm),
    DIVIDE: (activation, norm),
    WHERE: (blanked_softmax,),
}
