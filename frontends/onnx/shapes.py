"""Converters for constants, shapes, layout and indexing."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ...core.dtypes import widened
from ...core.errors import ModelError
from ...core.symbols import Size, greatest, quotient
from ...graph.ops import indexing, layout, pointwise
from ...graph.ops.sources import SIZES
from ...graph.value import Value
from .node import Node, converts

_ENDS_IN_32_BITS = (2**31 - 1, -(2**31) + 1, -(2**31))
_PLAIN_CONSTANTS = {"value_float": "f4", "value_floats": "f4", "value_int": "i8", "value_ints": "i8"}


@converts("Constant")
def constant(node: Node) -> Value:
    ((name, value),) = node.attributes.items()
    node.require(name == "value" or name in _PLAIN_CONSTANTS, name)
    return (
        node.constant(value)
        if name == "value"
        else node.graph.constant(np.array(value, _PLAIN_CONSTANTS[name]))
    )


@converts("ConstantOfShape")
def constant_of_shape(node: Node) -> Value:
    value = (
        node.constant(node.get("value")) if "value" in node.attributes else node.graph.constant(np.float32(0))
    )
    return layout.broadcast_to(value.reshape(()), node.numbers(0))


@converts("Shape")
def shape(node: Node) -> Value:
    sizes = node[0].shape[node.get("start") : node.get("end")]
    return node.graph.add(SIZES, shape=(len(sizes),), values=sizes)


@converts("Size")
def size(node: Node) -> Value:
    return node.graph.add(SIZES, shape=(), values=(layout.element_count(node[0].shape),))


@converts("Range")
def value_range(node: Node) -> Value:
    start, stop, step = (node.numbers(index)[0] for index in range(3))
    node.require(not isinstance(step, str) and step, "a step that is 0 or depends on a size")
    if widened(node[0].dtype).kind != "f":
        return node.graph.range(start, stop, step).astype(node[0].dtype)
    counted = node.graph.range(0, math.ceil((stop - start) / step), 1).astype(widened(node[0].dtype))
    return (counted * node[2].reshape(()) + node[0].reshape(())).astype(node[0].dtype)


@converts("Reshape")
def reshape(node: Node) -> Value:
    x, keeps_zero = node[0], node.get("allowzero")
    return x.reshape(
        [x.shape[axis] if size == 0 and not keeps_zero else size for axis, size in enumerate(node.numbers(1))]
    )


@converts("Flatten")
def flatten(node: Node) -> Value:
    x, axis = node[0], node.get("axis", 1)
    return x.reshape(layout.element_count(x.shape[:axis]), layout.element_count(x.shape[axis:]))


@converts("Squeeze")
def squeeze(node: Node) -> Value:
    axes = node.numbers(1, "axes")
    node.require(
        axes is not None or all(isinstance(size, int) for size in node[0].shape),
        "squeezing named sizes without axes",
    )
    return layout.squeeze(node[0], axes)


@converts("Unsqueeze")
def unsqueeze(node: Node) -> Value:
    return layout.expand_dims(node[0], node.numbers(1, "axes"))


@converts("Transpose")
def transpose(node: Node) -> Value:
    return layout.transpose(node[0], node.get("perm"))


@converts("Expand")
def expand(node: Node) -> Value:
    wanted = node.graph.shape(node.numbers(1), "Expand")
    return layout.broadcast_to(node[0], layout.broadcast_shape(node.graph, [node[0].shape, wanted], "Expand"))


@converts("Tile")
def tile(node: Node) -> Value:
    x, pairs = node[0], list(zip(node.numbers(1), node[0].shape, strict=True))
    repeated = layout.broadcast_to(
        layout.expand_dims(x, range(0, 2 * x.ndim, 2)), [size for pair in pairs for size in pair]
    )
    return repeated.reshape([count * size for count, size in pairs])


def along(x: Value, axis: int, key: Any) -> Value:
    return x[(*[slice(None)] * layout.as_axis(axis, x.ndim, "a slice"), key)]


@converts("Slice")
def slices(node: Node) -> Value:
    x, starts, stops = node[0], node.numbers(1), node.numbers(2)
    axes, steps = node.numbers(3) or range(len(starts)), node.numbers(4) or [1] * len(starts)
    for axis, start, stop, step in zip(axes, starts, stops, steps, strict=True):
        size = x.shape[axis]
        if isinstance(size, str) and stop in _ENDS_IN_32_BITS:  # as the end, it leaves a simpler formula
            node.graph.require(2**31 - 2, ">=", size, "a slice whose end is the largest int32")
            stop *= 2**31
        # Going backwards from before the start, ONNX takes the first element and Python none.
        if step < 0 and isinstance(start, int) and start < -1:
            start = greatest(size + start, 0)
        x = along(x, axis, slice(start, stop, step))
    return x


@converts("Split")
def split(node: Node) -> list[Value]:
    x, axis, count = node[0], node.get("axis", 0), node.output_count
    each: Size = quotient(x.shape[axis] + count - 1, count)
    pieces, start = [], 0
    for length in node.numbers(1, "split") or [each] * count:
        pieces.append(along(x, axis, slice(start, start + length)))
        start += length
    return pieces


@converts("Concat")
def concat(node: Node) -> Value:
    return indexing.concat(node.inputs, node.get("axis"))


# Each maps positions, some outside an axis of this size, to positions within it.
_PADDINGS: dict[str, Callable[[Value, Any], Value]] = {
    "edge": lambda positions, size: pointwise.clip(positions, 0, size - 1),
    "wrap": lambda positions, size: positions % size,
    "reflect": lambda positions, size: abs(abs(positions % (2 * size - 2) - (size - 1)) - (size - 1)),
}


@converts("Pad")
def pad(node: Node) -> Value:
    x, pads, fill = node[0], node.numbers(1), node.optional(2)
    mode = node.get("mode", "constant")
    fill = pointwise.number(node.graph, 0, x.dtype) if fill is None else fill.reshape(())
    axes = layout.as_axes(node.numbers(3) or range(x.ndim), x.ndim, "Pad")
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        added, removed = ([greatest(sign * width, 0) for width in (before, after)] for sign in (1, -1))
        if mode == "constant" and any(added):
            edges = [
                layout.broadcast_to(fill, (*x.shape[:axis], size, *x.shape[axis + 1 :])) for size in added
            ]
            x = indexing.concat([edges[0], x, edges[1]], axis)
        if any(removed):
            x = along(x, axis, slice(removed[0], greatest(x.shape[axis] - removed[1], 0)))
        if mode != "constant" and any(added):
            positions = node.graph.range(-added[0], x.shape[axis] + added[1], 1)
            x = indexing.take(x, _PADDINGS[mode](positions, x.shape[axis]), axis)
    return x


@converts("Trilu")
def triangle(node: Node) -> Value:
    x, k = node[0], node.optional(1)
    rows, columns = (node.graph.range(0, size, 1) for size in x.shape[-2:])
    above, diagonal = columns - rows[:, None], 0 if k is None else k.reshape(())
    zero = pointwise.number(node.graph, 0, x.dtype)
    return pointwise.apply("where", above >= diagonal if node.get("upper", 1) else above <= diagonal, x, zero)


@converts("Gather")
def gather(node: Node) -> Value:
    x, indices, axis = node[0], node[1], node.get("axis", 0)
    index = pointwise.scalar(indices) if not indices.ndim else None
    return indexing.take(x, indices, axis) if index is None else along(x, axis, index)


@converts("GatherElements")
def gather_elements(node: Node) -> Value:
    x, indices = node.inputs
    axis = layout.as_axis(node.get("axis", 0), x.ndim, node.op)
    # The indices may cover only the start of the other axes.
    x = x[tuple(slice(None if position == axis else size) for position, size in enumerate(indices.shape))]
    return indexing.take_along_axis(x, indices, axis)


@converts("GatherND")
def gather_nd(node: Node) -> Value:
    x, indices = node.inputs
    if not isinstance(count := indices.shape[-1], int) or not 1 <= count <= x.ndim:
        raise ModelError(f"the indices' last axis must be a number from 1 to {x.ndim}, got {count}")
    return indexing.gather(
        x, [indices[..., i] for i in range(count)], node.get("batch_dims", 0), aligned=True
    )
