"""A view is its operand's memory with other strides. Only a reshape may need a copy."""

from collections.abc import Sequence

from ...core.errors import ShapeError
from ...core.sizes import resolve
from ...graph.ops.layout import BROADCAST, DIAGONAL, ORDERED, RESHAPE, SLICE, VIEW
from ...graph.ops.reductions import REDUCE
from ...graph.value import Value
from ..planning.tensors import Tensor, in_arena
from .context import Context, lowers


@lowers(VIEW)
def _view(context: Context) -> Tensor:
    return context.operands[0].view(**context.node.attributes)


@lowers(DIAGONAL)
def _diagonal(context: Context) -> Tensor:
    return context.operands[0].diagonal(**context.node.attributes)


@lowers(ORDERED)
def _ordered(context: Context) -> Tensor:
    return context.operands[0]


@lowers(BROADCAST)
def _broadcast(context: Context) -> Tensor:
    return context.operands[0].broadcast_to(context.placement.dense(context.node))


@lowers(SLICE)
def _slice(context: Context) -> Tensor:
    (source,), attributes = context.operands, context.node.attributes
    starts, steps = resolve(attributes["starts"], context.placement.sizes), attributes["steps"]
    like = context.placement.dense(context.node)
    for size, start, step, (length, *_) in zip(source.shape, starts, steps, like, strict=True):
        if length and not (0 <= start < size and 0 <= start + step * (length - 1) < size):
            # Only a forged saved module gets here.
            raise ShapeError(f"{context.name!r} (slice) breaks its op's rules")
    return source.sliced(starts, steps, like)


@lowers(RESHAPE)
def _reshape(context: Context) -> Tensor:
    node = context.node
    like = context.placement.dense(node)
    source = _in_memory_order(context.operands[0], node, context.placement.users[node])
    if reshaped := source.reshaped(like):
        return reshaped
    return context.jobs.copy(
        context.name, source, in_arena(node.dtype, source.dimensions), node
    ).with_dimensions(like)


def _in_memory_order(source: Tensor, reshape: Value, users: Sequence[Value | None]) -> Tensor:
    """Axes that are joined only to be reduced may be taken in any order, and this one needs no copy."""
    user, *others = users
    if others or user is None or user.op is not REDUCE:
        return source
    first, shape = user.attributes["axis"], reshape.operands[0].shape
    last = len(shape) - (reshape.ndim - 1 - first)
    if last <= first or (shape[:first], shape[last:]) != (reshape.shape[:first], reshape.shape[first + 1 :]):
        return source
    joined = sorted(source.dimensions[first:last], key=lambda dimension: -abs(dimension.stride))
    return source.with_dimensions((*source.dimensions[:first], *joined, *source.dimensions[last:]))
