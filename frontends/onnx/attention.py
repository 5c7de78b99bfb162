"""Converters for the Attention and RotaryEmbedding ops."""

import math

from ...core.symbols import greatest
from ...graph.ops import attention, indexing, layout, pointwise, reductions
from ...graph.value import Value
from .node import Node, converts


def _heads_first(x: Value, heads: int | None) -> Value:
    """[batch, length, heads * depth] as [batch, heads, length, depth]."""
    return x if x.ndim == 4 else x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2)


def _heads_joined(x: Value, like: Value) -> Value:
    x = x if x.dtype == like.dtype else x.astype(like.dtype)
    return x if like.ndim == 4 else x.swapaxes(1, 2).reshape(x.shape[0], x.shape[2], x.shape[1] * x.shape[3])


@converts("Attention")
def attend(node: Node) -> list[Value]:
    q = _heads_first(node[0], node.get("q_num_heads"))
    k, v = (_heads_first(node[index], node.get("kv_num_heads")) for index in (1, 2))
    if node.optional(4) is not None:
        k, v = indexing.concat([node[4], k], 2), indexing.concat([node[5], v], 2)
    spelled_out = node.output_count > 3 or node.get("softcap")
    # The kernel's own causal mask puts the first query at the first key.
    causal = bool(node.get("is_causal")) and not spelled_out and node.optional(4) is node.optional(6) is None
    mask = _mask(node, q, k, causal=bool(node.get("is_causal")) and not causal)
    if not spelled_out:
        return [_heads_joined(attention.attention(q, k, v, mask, causal, node.get("scale")), node[0]), k, v]

    heads = node.graph.range(0, q.shape[1], 1) // (q.shape[1] // k.shape[1])
    raw = q @ indexing.take(k, heads, 1).mT * node.get("scale", int(q.shape[-1]) ** -0.5)
    capped = pointwise.apply("tanh", raw / cap) * cap if (cap := node.get("softcap")) else raw
    masked = capped if mask is None else _hiding(mask, capped) if mask.dtype == bool else capped + mask
    weights = reductions.softmax(masked, -1, "empty")
    result = _heads_joined(weights @ indexing.take(v, heads, 1), node[0])
    return [result, k, v, (raw, capped, masked, weights)[node.get("qk_matmul_output_mode", 0)]]


def _hiding(seen: Value, scores: Value) -> Value:
    return pointwise.apply("where", seen, scores, -math.inf)


def _mask(node: Node, q: Value, k: Value, causal: bool) -> Value | None:
    """The node's own mask, with its windows and its count of real keys."""
    graph, mask, lengths = node.graph, node.optional(3), node.optional(6)
    if mask is not None and node.opset >= 24 and (missing := greatest(k.shape[2] - mask.shape[-1], 0)) != 0:
        fill = pointwise.number(graph, False if mask.dtype == bool else -math.inf, mask.dtype)
        mask = indexing.concat([mask, layout.broadcast_to(fill, (*mask.shape[:-1], missing))], -1)
    keys, queries, allowed = graph.range(0, k.shape[2], 1), graph.range(0, q.shape[2], 1)[:, None], []
    if lengths is not None:
        allowed.append(keys < lengths[:, None, None, None])
    if node.optional(4) is not None:
        queries = queries + node[4].shape[2]
    elif lengths is not None:
        queries = queries + lengths[:, None, None, None] - q.shape[2]
    if (left := node.get("left_window_size", -1)) >= 0:
        allowed.append(keys >= queries - left)
    if (right := 0 if causal else node.get("right_window_size", -1)) >= 0:
        allowed.append(keys <= queries + right)
    for seen in allowed:
        mask = seen if mask is None else mask & seen if mask.dtype == bool else _hiding(seen, mask)
    return mask


@converts("RotaryEmbedding")
def rotary_embedding(node: Node) -> Value:
    x, positions = _heads_first(node[0], node.get("num_heads")), node.optional(3)
    cos, sin = ((table if positions is None else table[positions])[:, None] for table in (node[1], node[2]))
    turned = node.get("rotary_embedding_dim") or x.shape[-1]
    cos, sin, interleaved = cos[..., : turned // 2], sin[..., : turned // 2], node.get("interleaved")
    first, second = (
        (x[..., :turned:2], x[..., 1:turned:2])
        if interleaved
        else (x[..., : turned // 2], x[..., turned // 2 : turned])
    )
    pair = [first * cos - second * sin, first * sin + second * cos]
    if interleaved:
        pair = [indexing.concat([half[..., None] for half in pair], -1).reshape(*x.shape[:-1], turned)]
    return _heads_joined(indexing.concat([*pair, x[..., turned:]], -1), node[0])
