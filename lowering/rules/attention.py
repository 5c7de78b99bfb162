"""The job for attention, and the copies that give it contiguous rows."""

import numpy as np

from ...graph.ops import attention
from ...schedules.common.problem import Attention, Operand
from ..planning.problems import batch_axes
from ..planning.tensors import UNIT, Dimension, Tensor, constant_tensor, in_arena
from .context import Context, lowers


@lowers(attention.ATTENTION)
def _attention(context: Context) -> None:
    jobs, name, node, result = context.jobs, context.name, context.node, context.result
    q, k, v, *masks = context.operands
    if not k.shape[-2]:
        jobs.copy(name, constant_tensor(np.zeros((), node.dtype)), result, node)
        return
    q, k, v = (
        x if x.has_contiguous_rows else jobs.copy(f"{name}.rows", x, in_arena(x.dtype, x.dimensions), like)
        for x, like in zip((q, k, v), node.operands, strict=False)
    )
    out = result if result.has_contiguous_rows else in_arena(result.dtype, result.dimensions)
    masks = [mask.broadcast_to((*out.dimensions[:-1], k.dimensions[-2])) for mask in masks]
    groups = attention.group_size(q.shape, k.shape, v.shape)
    *tensors, last = (_grouped(x, out.shape[-3], groups) if groups > 1 else x for x in (q, k, v, *masks, out))
    tensors = [*(x.broadcast_to(last.dimensions[:-2], 2) for x in tensors), last]
    operands = tuple(
        Operand(
            x.dtype,
            x.strides[-2],
            x.strides[-1] if 2 < index < len(tensors) - 1 else x.dtype.itemsize,
            False,
        )
        for index, x in enumerate(tensors)
    )
    sizes = q.shape[-2], k.shape[-2], q.shape[-1], v.shape[-1]
    problem = Attention(*sizes, operands, batch_axes(tensors), **node.attributes)
    fused = ["mask"] * (len(masks) - (problem.scale is None)) + ["causal"] * node.attributes["causal"]
    jobs.append(name, node.op.name, problem, tensors, out, node, context.region, fused)
    if out is not result:
        jobs.copy(f"{name}.result", out, result, node)


def _grouped(x: Tensor, heads: int, groups: int) -> Tensor:
    """With its head axis as [key heads, group]."""
    if x.rank < 3:
        return x
    *batch, head, rows, columns = x.dimensions
    split = (Dimension(heads // groups, head.stride * groups), head._replace(size=groups))
    return x.with_dimensions((*batch, *(split if head.size == heads else (head, UNIT)), rows, columns))
