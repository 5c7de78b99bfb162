"""Scaled dot-product attention.

The node's operands are q, k, v and then its masks. In order, it scales the scores, puts `hidden` where
a boolean mask is false, adds a float mask, and hides later keys if it is causal. If its `scale` is None, that
is its last operand.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core.dtypes import FLOAT32, HALVES, DType, promoted, widened
from ..core.errors import ArgumentError, DTypeError, ShapeError
from ..core.sizes import Shape, show
from ..core.symbols import Size
from . import layout, lines, pointwise, products
from .value import Parameter, Value


def attention(
    q: Value, k: Value, v: Value, mask: Value | None, causal: bool, scale: float | Parameter | None
) -> Value:
    what = f"attention of {show(q.shape)}, {show(k.shape)} and {show(v.shape)}"
    stored = promoted(q.dtype, k.dtype, v.dtype)
    dtype = widened(stored)
    if dtype.kind != "f" or (mask is not None and widened(mask.dtype).kind not in "bf"):
        got = dtype if dtype.kind != "f" or mask is None else f"a mask of {mask.dtype}"
        raise DTypeError(f"{what}: it takes floats, and a mask of bool or float; got {got}")
    if min(q.ndim, k.ndim, v.ndim) < 2:
        raise ShapeError(f"{what}: each needs at least the axes [length, depth]")
    depth = q.graph.same(q.shape[-1], k.shape[-1], what, "the depths of q and k must be equal")
    if not isinstance(depth, int) or not isinstance(v.shape[-1], int) or not depth:
        raise ShapeError(f"{what}: the depths must be numbers, from 1 up")
    if not (scale is None or isinstance(pointwise.like(scale), int | float | np.floating)) or causal not in (
        False,
        True,
    ):
        raise ArgumentError(f"{what}: scale must be a number and causal a bool, got {scale!r} and {causal!r}")
    masks = [] if mask is None else [mask if mask.dtype == bool else pointwise.cast(mask, dtype)]
    q, k, v = (
        x
        if is_read_as(x.dtype, dtype) and not x.attributes.get("implied")
        else pointwise.cast(pointwise.widen(x), dtype)
        for x in (q, k, v)
    )
    settings = {"causal": bool(causal), "hidden": -math.inf, "blanks": "empty"}
    if isinstance(scale, Parameter):
        result = node(q, k, v, [*masks, scale.as_value(dtype)], scale=None, **settings)
    else:
        result = node(
            q, k, v, masks, scale=1 / math.sqrt(depth) if scale is None else float(scale), **settings
        )
    return pointwise.narrow(result, stored)


def is_read_as(stored: DType, dtype: DType) -> bool:
    """Whether a node of this dtype takes an operand that is stored so."""
    return stored == dtype or (stored in HALVES and dtype == FLOAT32)


def node(q: Value, k: Value, v: Value, masks: Sequence[Value], **attributes: Any) -> Value:
    what = f"attention of {show(q.shape)}, {show(k.shape)} and {show(v.shape)}"
    keys = q.graph.same(k.shape[-2], v.shape[-2], what, "the lengths of k and v must be equal")
    groups = group_size(q.shape, k.shape, v.shape)
    batches = [q.shape[:-2], *((*x.shape[:-3], 1) if groups > 1 else x.shape[:-2] for x in (k, v))]
    batch = layout.broadcast_shape(
        q.graph, batches, f"{what} (key heads must divide query heads)", "batch sizes"
    )
    for mask in masks:
        layout.check_broadcasts(mask, (*batch, q.shape[-2], keys), f"{what}: the mask of {show(mask.shape)}")
    return q.graph.add(
        "attention", (q, k, v, *masks), (*batch, q.shape[-2], v.shape[-1]), widened(q.dtype), **attributes
    )


def group_size(q: Sequence[Size], k: Sequence[Size], v: Sequence[Size]) -> int:
    """How many neighbouring query heads share each key head, given the shapes."""
    if min(len(q), len(k), len(v)) < 3 or k[-3] != v[-3]:
        return 1
    heads, key_heads = q[-3], k[-3]
    return (
        heads // key_heads
        if isinstance(heads, int)
        and isinstance(key_heads, int)
        and 1 < key_heads < heads
        and not heads % key_heads
        else 1
    )


def grouped_shape(shape: Shape, heads: Size, groups: int) -> Shape:
    """An operand's shape with its head axis as [key heads, group], so that it broadcasts."""
    if groups == 1 or len(shape) < 3:
        return shape
    return (*shape[:-3], *((heads // groups, groups) if shape[-3] == heads else (shape[-3], 1)), *shape[-2:])


def spelled_out(
    operands: Sequence[Value], scale: float | None, causal: bool, hidden: float, blanks: str
) -> list[Value]:
    """The same as two products round a softmax. Gives the scores, the weights and the result."""
    groups = group_size(*(value.shape for value in operands[:3]))
    heads = operands[0].shape[-3] if groups > 1 else 1
    q, k, v, *masks = (layout.reshape(x, grouped_shape(x.shape, heads, groups)) for x in operands)
    q, k, v = (pointwise.cast(x, widened(x.dtype)) for x in (q, k, v))
    product = products.matmul(q, k.mT)
    scores = product * (masks.pop() if scale is None else scale)
    for mask in masks:
        scores = pointwise.apply("where", mask, scores, hidden) if mask.dtype == bool else scores + mask
    if causal:
        rows, columns = (q.graph.range(0, size, 1) for size in scores.shape[-2:])
        scores = pointwise.apply("where", rows[:, None] >= columns, scores, -math.inf)
    weights = lines.softmax(scores, -1, blanks)
    result = (
        _weighted_sum(weights, v) if (masks or causal) and blanks == "empty" else products.matmul(weights, v)
    )
    return [
        product,
        weights,
        result if groups == 1 else layout.reshape(result, (*result.shape[:-4], heads, *result.shape[-2:])),
    ]


def _weighted_sum(weights: Value, v: Value) -> Value:
    """Values that are not finite reach only the queries that see one. A product would keep 0 times NaN."""
    is_finite = abs(v) < math.inf
    result = products.matmul(weights, pointwise.apply("where", is_finite, v, 0))
    others = pointwise.apply("where", is_finite, 0, v)
    sees_one = ((weights != 0) & ~is_finite.min(-1)[..., None, :]).max(-1, keepdims=True)
    return result + pointwise.apply("where", sees_one, others.sum(-2, keepdims=True), 0)
