"""Converters for products, norms and the ops of vision transformers."""

from typing import Any

import numpy as np
import onnx

from ...core.dtypes import limits
from ...graph.ops import layout, pointwise, products, reductions
from ...graph.ops.einsum import einsum
from ...graph.value import Value
from .node import Node, converts

_MOST_WEIGHTS = 2**22  # in the matrix that resizes one axis, each of which is worked out in Python


@converts("MatMul")
def matmul(node: Node) -> Value:
    return node[0] @ node[1]


@converts("Gemm")
def gemm(node: Node) -> Value:
    a, b = (
        x.mT if node.get(flag) and x.ndim > 1 else x for x, flag in ((node[0], "transA"), (node[1], "transB"))
    )
    alpha, beta, bias = node.get("alpha", 1.0), node.get("beta", 1.0), node.optional(2)
    if a.dtype.kind == "i":  # a float factor would round large integers
        alpha, beta = (int(factor) if factor.is_integer() else factor for factor in (alpha, beta))
    result = a @ b if alpha == 1 else a @ b * alpha
    result = result if bias is None or not beta else result + (bias if beta == 1 else bias * beta)
    return result if result.dtype == a.dtype else result.astype(a.dtype)


@converts("Softmax", "LogSoftmax")
def softmax(node: Node) -> Value:
    x, function = node[0], reductions.softmax if node.op == "Softmax" else reductions.log_softmax
    if node.opset >= 13:
        return function(x, node.get("axis", -1))
    return function(_trailing_as_one(x, node.get("axis", 1)), -1).reshape(x.shape)


def _trailing_as_one(x: Value, axis: int) -> Value:
    axis = layout.as_axis(axis, x.ndim, "the axis")
    return x.reshape(*x.shape[:axis], layout.element_count(x.shape[axis:]))


@converts("LayerNormalization", "RMSNormalization")
def normalization(node: Node) -> list[Value]:
    x, axis, eps, bias = node[0], node.get("axis", -1), node.get("epsilon", 1e-5), node.optional(2)
    op = reductions.LAYER_NORM if node.op == "LayerNormalization" else reductions.RMS_NORM
    result = reductions.normalize(op, _trailing_as_one(x, axis), None, None, eps).reshape(x.shape) * node[1]
    result = result if result.dtype == node[1].dtype else result.astype(node[1].dtype)
    results = [result if bias is None else result + bias]
    if node.output_count > 1:
        x, axes = pointwise.widen(x), list(range(axis % x.ndim, x.ndim))
        mean = x.mean(axes, keepdims=True)
        inverse = 1 / pointwise.apply("sqrt", ((x - mean) ** 2).mean(axes, keepdims=True) + eps)
        results += [mean.astype(np.float32), inverse.astype(np.float32)]
    return results


@converts("Conv")
def patches(node: Node) -> Value:
    """Where the stride equals the kernel, patches do not overlap: a reshape and a product."""
    kernel = node.get("kernel_shape") or list(node[1].shape[2:])
    plain = (
        node.get("group", 1) == 1 and not any(node.get("pads", [])) and set(node.get("dilations", [1])) == {1}
    )
    plain = plain and node.get("auto_pad", "NOTSET") in ("NOTSET", "VALID")
    node.require(
        plain and node.get("strides", [1] * len(kernel)) == kernel,
        "anything but a stride equal to the kernel",
    )
    x, weights, bias = node[0], node[1], node.optional(2)
    spatial = range(x.ndim - 2)
    counts = [size // side for size, side in zip(x.shape[2:], kernel, strict=True)]
    x = x[(..., *(slice(count * side) for count, side in zip(counts, kernel, strict=True)))]
    x = x.reshape(*x.shape[:2], *(size for pair in zip(counts, kernel, strict=True) for size in pair))
    x = x.transpose(0, *(2 + 2 * axis for axis in spatial), 1, *(3 + 2 * axis for axis in spatial))
    weights = weights.reshape(weights.shape[0], -1)
    result = products.dense(x.reshape(x.shape[0], layout.element_count(counts), weights.shape[1]), weights)
    return (result if bias is None else result + bias).mT.reshape(x.shape[0], weights.shape[0], *counts)


@converts("Resize")
@np.errstate(all="ignore")
def resize(node: Node) -> Value:
    """Of a constant, as position embeddings are. It is linear, so one matrix for each axis does it."""
    from onnx.reference import ReferenceEvaluator  # slow to import, and seldom needed

    coordinates = node.get("coordinate_transformation_mode", "")
    node.require(not coordinates.startswith("tf_"), coordinates)
    node.require(node.get("keep_aspect_ratio_policy", "stretch") == "stretch", "keeping the aspect ratio")
    node.require(not node.is_unknown(0), "resizing anything but a constant")
    data, sizes = node.array(0), node.numbers(3)
    name, amounts = ("sizes", sizes) if sizes else ("scales", node.numbers(2))
    node.require(not any(isinstance(amount, str) for amount in amounts), "a size known only at call time")
    attributes = {key: node.get(key) for key in node.attributes if key != "axes"}
    inputs = ["x", "", "", name] if sizes else ["x", "", name]
    evaluator: Any = ReferenceEvaluator(onnx.helper.make_node("Resize", inputs, ["y"], **attributes))
    result = data.astype(float)
    node.require(np.isfinite(result).all(), "resizing infinities or NaN")
    for axis, amount in zip(node.get("axes", range(data.ndim)), amounts, strict=True):
        if amount != (data.shape[axis] if sizes else 1):
            size = data.shape[axis]
            resized = amount if sizes else size * amount
            node.require(
                size * max(size, resized) <= _MOST_WEIGHTS, f"resizing an axis of {size} to {resized}"
            )
            given = {name: np.array([amount], np.int64 if sizes else np.float32)}
            matrix = np.stack([evaluator.run(None, {"x": unit, **given})[0] for unit in np.eye(size)])
            result = np.moveaxis(np.tensordot(result, matrix, (axis, 0)), -1, axis)
    result = np.rint(result).clip(*limits(data.dtype)) if data.dtype.kind in "iu" else result
    return node.graph.constant(result.astype(data.dtype))


@converts("Einsum")
def contraction(node: Node) -> Value:
    return einsum(node.get("equation"), *node.inputs)
