"""Converters for products, norms, attention and the ops of vision transformers."""

import math
import string

import numpy as np
import onnx

from ...graph import attention, indexing, layout, lines, pointwise, products
from ...graph.value import Value
from .node import Node, converts


@converts("MatMul")
def matmul(node: Node) -> Value:
    return node[0] @ node[1]


@converts("Gemm")
def gemm(node: Node) -> Value:
    a, b = (x.mT if node.get(flag) else x for x, flag in ((node[0], "transA"), (node[1], "transB")))
    alpha, beta, bias = node.get("alpha", 1.0), node.get("beta", 1.0), node.optional(2)
    result = a @ b if alpha == 1 else a @ b * alpha
    return (result if bias is None or not beta else result + (bias if beta == 1 else bias * beta)).astype(a.dtype)


@converts("Softmax", "LogSoftmax")
def softmax(node: Node) -> Value:
    x, function = node[0], lines.softmax if node.op == "Softmax" else lines.log_softmax
    if node.opset >= 13:
        return function(x, node.get("axis", -1))
    return function(_trailing_as_one(x, node.get("axis", 1)), -1).reshape(x.shape)


def _trailing_as_one(x: Value, axis: int) -> Value:
    axis = layout.as_axis(axis, x.ndim, "the axis")
    return x.reshape(*x.shape[:axis], layout.element_count(x.shape[axis:]))


@converts("LayerNormalization", "RMSNormalization")
def normalization(node: Node) -> list[Value]:
    x, axis, eps, bias = node[0], node.get("axis", -1), node.get("epsilon", 1e-5), node.optional(2)
    op = "layer_norm" if node.op == "LayerNormalization" else "rms_norm"
    result = lines.normalize(op, _trailing_as_one(x, axis), None, None, eps).reshape(x.shape) * node[1]
    results = [result if bias is None else result + bias]
    if node.output_count > 1:
        axes = list(range(axis % x.ndim, x.ndim))
        mean = x.mean(axes, keepdims=True)
        inverse = 1 / pointwise.apply("sqrt", ((x - mean) ** 2).mean(axes, keepdims=True) + eps)
        results += [mean.astype(np.float32), inverse.astype(np.float32)]
    return results


def _heads_first(x: Value, heads: int | None) -> Value:
    """[batch, length, heads * depth] as [batch, heads, length, depth]."""
    return x if x.ndim == 4 else x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2)


def _heads_joined(x: Value, like: Value) -> Value:
    return x if like.ndim == 4 else x.swapaxes(1, 2).reshape(x.shape[0], x.shape[2], x.shape[1] * x.shape[3])


_ATTENTION_ATTRIBUTES = {"is_causal", "kv_num_heads", "q_num_heads", "scale", "softmax_precision", "qk_matmul_output_mode", "softcap"}


@converts("Attention")
def attend(node: Node) -> list[Value]:
    for name in node.attributes.keys() - _ATTENTION_ATTRIBUTES:
        node.require(node.get(name) == -1, name)
    node.require(not node.get("softcap"), "softcap")
    q = _heads_first(node[0], node.get("q_num_heads"))
    k, v = (_heads_first(node[index], node.get("kv_num_heads")) for index in (1, 2))
    mask, lengths, causal = node.optional(3), node.optional(6), bool(node.get("is_causal"))
    offset = None  # of the first query among the keys
    if node.optional(4) is not None:
        offset = node.graph.lift(node[4].shape[2])
        k, v = indexing.concat([node[4], k], 2), indexing.concat([node[5], v], 2)
    if mask is not None and isinstance(missing := k.shape[2] - mask.shape[-1], int) and missing > 0:
        fill = pointwise.number(node.graph, False if mask.dtype == bool else -math.inf, mask.dtype)
        mask = indexing.concat([mask, layout.broadcast_to(fill, (*mask.shape[:-1], missing))], -1)
    keys, allowed = node.graph.range(0, k.shape[2], 1), []
    if lengths is not None:
        allowed.append(keys < lengths[:, None, None, None])
        offset = lengths[:, None, None, None] - node.graph.lift(q.shape[2])
    if causal and offset is not None:
        allowed.append(keys <= node.graph.range(0, q.shape[2], 1)[:, None] + offset)
    for seen in allowed:
        mask = seen if mask is None else mask & seen if mask.dtype == bool else pointwise.apply("where", seen, mask, -math.inf)
    result = attention.attention(q, k, v, mask, causal and offset is None, node.get("scale"))
    return [_heads_joined(result, node[0]), k, v]


@converts("RotaryEmbedding")
def rotary_embedding(node: Node) -> Value:
    x, positions = _heads_first(node[0], node.get("num_heads")), node.optional(3)
    cos, sin = ((table if positions is None else table[positions])[:, None] for table in (node[1], node[2]))
    turned = node.get("rotary_embedding_dim") or x.shape[-1]
    cos, sin, interleaved = cos[..., : turned // 2], sin[..., : turned // 2], node.get("interleaved")
    first, second = (x[..., :turned:2], x[..., 1:turned:2]) if interleaved else (x[..., : turned // 2], x[..., turned // 2 : turned])
    pair = [first * cos - second * sin, first * sin + second * cos]
    if interleaved:
        pair = [indexing.concat([half[..., None] for half in pair], -1).reshape(*x.shape[:-1], turned)]
    return _heads_joined(indexing.concat([*pair, x[..., turned:]], -1), node[0])


@converts("Conv")
def patches(node: Node) -> Value:
    """Where the stride equals the kernel, patches do not overlap: a reshape and a product."""
    x, weights, bias = node[0], node[1], node.optional(2)
    kernel, spatial = list(weights.shape[2:]), range(x.ndim - 2)
    plain = node.get("group", 1) == 1 and not any(node.get("pads", [])) and set(node.get("dilations", [1])) == {1}
    plain = plain and node.get("auto_pad", "NOTSET") in ("NOTSET", "VALID")
    node.require(plain and node.get("strides", [1] * len(kernel)) == kernel, "anything but a stride equal to the kernel")
    counts = [size // side for size, side in zip(x.shape[2:], kernel, strict=True)]
    x = x[(..., *(slice(count * side) for count, side in zip(counts, kernel, strict=True)))]
    x = x.reshape(*x.shape[:2], *(size for pair in zip(counts, kernel, strict=True) for size in pair))
    x = x.transpose(0, *(2 + 2 * axis for axis in spatial), 1, *(3 + 2 * axis for axis in spatial))
    weights = weights.reshape(weights.shape[0], -1)
    result = products.dense(x.reshape(x.shape[0], layout.element_count(counts), weights.shape[1]), weights)
    return (result if bias is None else result + bias).mT.reshape(x.shape[0], weights.shape[0], *counts)


@converts("Resize")
def resize(node: Node) -> Value:
    """Of a constant, as position embeddings are. It is linear along each axis, so one matrix for each does it."""
    data, options = node.array(0), [None if node.optional(i) is None else node.array(i) for i in (1, 2, 3)]
    node.require(all(x is None or x.dtype != object for x in options), "a size that is known only at call time")
    _, scales, sizes = (None if x is None or not x.size else x for x in options)
    attributes = {name: node.get(name) for name in node.attributes if name != "axes"}
    node.require(node.get("coordinate_transformation_mode") != "tf_crop_and_resize", "tf_crop_and_resize")
    node.require(node.get("keep_aspect_ratio_policy", "stretch") == "stretch", "keeping the aspect ratio")
    result, name = data.astype(float), "scales" if sizes is None else "sizes"
    proto = onnx.helper.make_node("Resize", ["x", "", *[""] * (sizes is not None), name], ["y"], **attributes)
    from onnx.reference import ReferenceEvaluator  # slow to import, and seldom needed

    evaluator = ReferenceEvaluator(proto)
    for axis, amount in zip(node.get("axes", range(data.ndim)), scales if sizes is None else sizes, strict=True):
        if amount != (1 if sizes is None else data.shape[axis]):
            matrix = np.stack([evaluator.run(None, {"x": unit, name: amount[None]})[0] for unit in np.eye(data.shape[axis])])
            result = np.moveaxis(np.tensordot(result, matrix, (axis, 0)), -1, axis)
    return node.graph.constant(result.astype(data.dtype))


@converts("Einsum")
def einsum(node: Node) -> Value:
    """Sums and products of operands in turn. An index may not repeat within one operand."""
    left, arrow, right = node.get("equation").replace(" ", "").partition("->")
    spare = "".join(letter for letter in string.ascii_letters if letter not in left)
    texts = list(zip(left.split(","), node.inputs, strict=True))
    terms = [(text.replace("...", spare[len(spare) - x.ndim + len(text) - 3 :]), x) for text, x in texts]
    used = "".join(labels for labels, _ in terms)
    dots = "".join(letter for letter in spare if letter in used)
    wanted = right.replace("...", dots) if arrow else dots + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    node.require(all(len(set(labels)) == len(labels) for labels, _ in terms), "an index repeated within an operand")
    labels, x = terms[0]
    for position, (others, y) in enumerate(terms[1:], 2):
        later = wanted + "".join(rest for rest, _ in terms[position:])
        (labels, x), (others, y) = _summed(labels, x, later + others), _summed(others, y, later + labels)
        batch, inner = ("".join(c for c in labels if c in others and (c in later) == kept) for kept in (True, False))
        rows, columns = ("".join(c for c in own if c not in batch + inner) for own in (labels, others))
        product = _grouped(labels, x, batch, rows, inner) @ _grouped(others, y, batch, inner, columns)
        sizes = [x.shape[labels.index(c)] for c in rows] + [y.shape[others.index(c)] for c in columns]
        labels, x = batch + rows + columns, product.reshape(*product.shape[:-2], *sizes)
    labels, x = _summed(labels, x, wanted)
    return x.transpose([labels.index(c) for c in wanted]).astype(node[0].dtype)


def _summed(labels: str, x: Value, kept: str) -> tuple[str, Value]:
    axes = [axis for axis, label in enumerate(labels) if label not in kept]
    return "".join(label for label in labels if label in kept), x.sum(axes) if axes else x


def _grouped(labels: str, x: Value, batch: str, rows: str, columns: str) -> Value:
    sizes = [layout.element_count([x.shape[labels.index(c)] for c in group]) for group in (*batch, rows, columns)]
    return x.transpose([labels.index(c) for c in batch + rows + columns]).reshape(sizes)
