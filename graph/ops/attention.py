"""Scaled dot-product attention.

The node's operands are q, k, v and then its masks. In order, it scales the scores, puts `hidden` where
a boolean mask is false, adds a float mask, and hides later keys if it is causal. If its `scale` is None, that
is its last operand.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ...core.dtypes import FLOAT32, HALVES, Array, DType, promoted, widened
from ...core.errors import ArgumentError, DTypeError
from ...core.sizes import Shape, show
from ...core.symbols import Size
from ..op import FLAG, NUMBER, Op, TensorType, expect
from ..value import Parameter, Value
from . import layout, pointwise, products, reductions

if TYPE_CHECKING:
    from ..samples import Sample


def attention(
    q: Value, k: Value, v: Value, mask: Value | None, causal: bool, scale: float | Parameter | None
) -> Value:
    what = _described(q, k, v)
    stored = promoted(q.dtype, k.dtype, v.dtype)
    dtype = widened(stored)
    if dtype.kind != "f" or (mask is not None and widened(mask.dtype).kind not in "bf"):
        got = dtype if dtype.kind != "f" or mask is None else f"a mask of {mask.dtype}"
        raise DTypeError(f"{what}: it takes floats, and a mask of bool or float; got {got}")
    depth = _depth(what, q, k, v)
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
    return q.graph.add(ATTENTION, q, k, v, *masks, what=_described(q, k, v), **attributes)


def _described(q: Value, k: Value, v: Value) -> str:
    return f"attention of {show(q.shape)}, {show(k.shape)} and {show(v.shape)}"


def _depth(what: str, q: Value, k: Value, v: Value) -> int:
    expect(min(q.ndim, k.ndim, v.ndim) > 1, what, "each needs at least the axes [length, depth]")
    depth = q.graph.same(q.shape[-1], k.shape[-1], what, "the depths of q and k must be equal")
    are_known = isinstance(depth, int) and isinstance(v.shape[-1], int)
    expect(are_known and depth, what, "the depths must be numbers, from 1 up")
    return int(depth)


def _infer(what: str, q: Value, k: Value, v: Value, *others: Value, scale: Any, **_: Any) -> TensorType:
    dtype = widened(q.dtype)
    masks = others[:-1] if scale is None else others
    expect(scale is not None or (others[-1].shape, others[-1].dtype) == ((), dtype), what, "it needs a scale")
    expect(dtype.kind == "f" and all(is_read_as(x.dtype, dtype) for x in (q, k, v)), what, "it takes floats")
    mask_dtypes = [mask.dtype for mask in masks]
    expect(mask_dtypes in ([], [bool], [dtype], [bool, dtype]), what, "it does not take these masks")
    _depth(what, q, k, v)
    keys = q.graph.same(k.shape[-2], v.shape[-2], what, "the lengths of k and v must be equal")
    groups = group_size(q.shape, k.shape, v.shape)
    batches = [q.shape[:-2], *((*x.shape[:-3], 1) if groups > 1 else x.shape[:-2] for x in (k, v))]
    batch = layout.broadcast_shape(
        q.graph, batches, f"{what} (key heads must divide query heads)", "batch sizes"
    )
    for mask in masks:
        layout.check_broadcasts(mask, (*batch, q.shape[-2], keys), f"{what}: the mask of {show(mask.shape)}")
    return (*batch, q.shape[-2], v.shape[-1]), dtype


def _attended(
    node: Value,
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
    for mask in masks:
        if mask.dtype == bool:
            scores = np.where(mask, scores, hidden)
        else:  # a huge mask swallows the scores in the node's own precision
            scores = (scores + mask).astype(node.dtype).astype(float)
    if causal:
        scores = np.where(np.tri(scores.shape[-2], scores.shape[-1]) > 0, scores, -np.inf)
    weights = reductions.softmax_of_array(scores, -1, blanks)
    if blanks != "empty" or np.isfinite(v).all():
        return weights @ v
    return np.where(scores[..., None] == -np.inf, 0, weights[..., None] * v[..., None, :, :]).sum(-2)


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


def _decomposed(
    name: str, *operands: Value, scale: float | None, causal: bool, hidden: float, blanks: str
) -> Value:
    """Two products round a softmax."""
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
    weights = reductions.softmax(scores, -1, blanks)
    result = (
        _weighted_sum(weights, v) if (masks or causal) and blanks == "empty" else products.matmul(weights, v)
    )
    q.graph.labels |= {product: f"{name}.scores", weights: f"{name}.weights"}
    return result if groups == 1 else layout.reshape(result, (*result.shape[:-4], heads, *result.shape[-2:]))


def _weighted_sum(weights: Value, v: Value) -> Value:
    """Values that are not finite reach only the queries that see one. A product would keep 0 times NaN."""
    is_finite = abs(v) < math.inf
    result = products.matmul(weights, pointwise.apply("where", is_finite, v, 0))
    others = pointwise.apply("where", is_finite, 0, v)
    sees_one = ((weights != 0) & ~is_finite.min(-1)[..., None, :]).max(-1, keepdims=True)
    return result + pointwise.apply("where", sees_one, others.sum(-2, keepdims=True), 0)


def _sample(s: Sample) -> Value:
    q, k, v = (s.numbers(shape) for shape in ((4, 9, 8), (2, 11, 8), (2, 11, 6)))
    return attention(q, k, v, s.numbers((11,), bool), causal=True, scale=None)


ATTENTION = Op(
    "attention",
    infer=_infer,
    reference=_attended,
    samples=[_sample],
    attributes={"scale": NUMBER | None, "causal": FLAG, "hidden": NUMBER, "blanks": reductions.BLANKS},
    decompose=_decomposed,
    is_for_libraries=True,
)
