"""Ops without operands need no job: their elements are there before a call starts."""

from ...graph import reference
from ...graph.ops.sources import CONSTANT, INPUT, RANGE, SIZES
from ..planning.tensors import Tensor, constant_tensor
from .context import Context, lowers


@lowers(INPUT)
def _input(context: Context) -> Tensor:
    return context.placement.tensors[context.node]


@lowers(CONSTANT)
def _constant(context: Context) -> Tensor:
    node, placement = context.node, context.placement
    return Tensor(placement.constants[node], node.dtype, placement.dense(node))


@lowers(SIZES, RANGE)
def _from_sizes(context: Context) -> Tensor:
    data = reference.compute(context.node, [], context.placement.sizes)
    return constant_tensor(
        data, [dimension.size_fixed for dimension in context.placement.dense(context.node)]
    )
