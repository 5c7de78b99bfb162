"""Converters for quantised models."""

import numpy as np

from ...core.dtypes import FLOAT32, INT4, INT32, UINT8, widened
from ...graph.ops import integers, layout, pointwise, reductions
from ...graph.ops.pointwise import apply
from ...graph.ops.sources import CONSTANT
from ...graph.value import Value
from ..weights import pack_int4
from .node import Node, converts, dtype_of


def _zero_point(node: Node, x: Value) -> Value | None:
    return None if node.optional(2) is None else _spread(node, node[2], x)


def _spread(node: Node, table: Value, x: Value) -> Value:
    """A scale or a zero point, so that it broadcasts to x."""
    if all(size == 1 for size in table.shape):
        return table.reshape(())
    axis, block = layout.as_axis(node.get("axis", 1), x.ndim, "the axis"), node.get("block_size", 0)
    if not block:
        return table.reshape(-1, *[1] * (x.ndim - 1 - axis))
    before, after = table.shape[:axis], table.shape[axis + 1 :]
    repeated = layout.broadcast_to(
        layout.expand_dims(table, axis + 1), (*before, table.shape[axis], block, *after)
    )
    return repeated.reshape(*before, table.shape[axis] * block, *after)[
        (*[slice(None)] * axis, slice(x.shape[axis]))
    ]


def _quantised(x: Value, scale: Value, zero: Value) -> Value:
    """The quotient is rounded before the zero point is added, which decides how ties fall."""
    steps = apply("rint", (x / scale).astype(widened(scale.dtype) if scale.dtype.itemsize < 4 else FLOAT32))
    return (steps + zero.astype(steps.dtype)).astype(zero.dtype)


@converts("QuantizeLinear")
def quantize(node: Node) -> Value:
    x, zero = node[0], _zero_point(node, node[0])
    scale, code = _spread(node, node[1], x), node.get("output_dtype", 0)
    zero = node.graph.constant(np.zeros((), dtype_of(code) if code else UINT8)) if zero is None else zero
    node.require(widened(zero.dtype).kind in "iu", f"quantising to {zero.dtype}")
    precision = dtype_of(node.get("precision")) if node.get("precision") else scale.dtype
    return _quantised(x.astype(precision), scale.astype(precision), zero)


@converts("DequantizeLinear")
def dequantize(node: Node) -> Value:
    x, code = node[0], node.get("output_dtype", 0)
    dtype, given = dtype_of(code) if code else node[1].dtype, [node.optional(index) for index in range(3)]
    constant = all(value is None or value.op is CONSTANT for value in given)
    if (
        constant
        and (x.dtype, x.ndim, dtype) == (INT4, 2, FLOAT32)
        and node.get("block_size")
        and node.get("axis", 1) in (0, -2)
    ):
        q, scales, zeros = (None if value is None else value.attributes["load"]() for value in given)
        return node.graph.constant(pack_int4(q, scales, zeros, group_size=node.get("block_size")))
    scale, zero = _spread(node, node[1], x), _zero_point(node, x)
    centred = x if zero is None else x.astype(INT32) - zero.astype(INT32)
    return (centred.astype(FLOAT32) * scale).astype(dtype)


@converts("DynamicQuantizeLinear")
def quantize_dynamically(node: Node) -> list[Value]:
    x = node[0]

    def extreme(kind: str) -> Value:
        """Of each row first, which threads can share."""
        return reductions.reduce(reductions.reduce(x, kind, -1) if x.ndim > 1 else x, kind)

    low, high = apply("minimum", extreme("min"), 0), apply("maximum", extreme("max"), 0)
    scale = apply("where", high == low, 1, (high - low) / 255)
    zero = pointwise.saturate(-low / scale, UINT8)
    return [_quantised(x, scale, zero), scale, zero]


def _by_rows(table: Value | None) -> Value | None:
    if table is None or table.ndim != 1:
        return table
    return table.reshape(()) if table.shape == (1,) else table[:, None]


def _product(a: Value, a_zero: Value | None, b: Value, b_zero: Value | None) -> Value:
    return integers.integer_matmul(a, b, _by_rows(a_zero), b_zero)


@converts("MatMulInteger")
def integer_product(node: Node) -> Value:
    return _product(node[0], node.optional(2), node[1], node.optional(3))


@converts("QLinearMatMul")
def requantised_product(node: Node) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = node.inputs
    a_scale = a_scale.astype(FLOAT32)
    factor = (_by_rows(a_scale) if b.ndim > 1 else a_scale) * b_scale.astype(FLOAT32) / scale.astype(FLOAT32)
    steps = apply("rint", _product(a, a_zero, b, b_zero).astype(FLOAT32) * factor)
    return (steps + zero.astype(FLOAT32)).astype(zero.dtype)
