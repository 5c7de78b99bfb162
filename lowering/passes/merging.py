"""Products of one input with several weights, as for q, k and v, become slices of one product."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...graph.ir import Graph
from ...graph.ops import pointwise
from ...graph.ops.attention import ATTENTION
from ...graph.ops.products import BATCH_MATMUL
from ...graph.ops.sources import CONSTANT
from ...graph.value import Value
from .simplify import Simplifying, rebuilt


class Projection(NamedTuple):
    product: Value
    bias: Value | None
    result: Value  # the product, or its sum with the bias

    @property
    def width(self) -> int:
        return int(self.product.shape[-1])


def merge_products(graph: Simplifying) -> Simplifying:
    siblings: dict[Hashable, list[Projection]] = {}
    for each in _projections(graph.users()):
        a, b = each.product.operands
        siblings.setdefault((id(a), b.dtype, each.product.dtype, each.bias is None), []).append(each)
    groups = [group for group in siblings.values() if len(group) > 1]
    if not groups:
        return graph
    names, slices = graph.names(), dict[Value, Value]()
    firsts = {group[0].product: group for group in groups}

    def special(node: Value, operands: tuple[Value, ...]) -> Value | None:
        if node in firsts:
            slices.update(_merged(firsts[node], operands[0], names[node]))
        return slices.get(node)

    return rebuilt(graph, names, False, special)


def _projections(users: Mapping[Value, Sequence[Value | None]]) -> Iterator[Projection]:
    for node in users:
        if node.op is not BATCH_MATMUL or any(node.attributes.values()):
            continue
        found, weights = Projection(node, None, node), node.operands[1]
        if len(users[node]) == 1 and (add := users[node][0]) is not None and add.op is pointwise.OPS["add"]:
            other = add.operands[add.operands[0] is node]
            if other.op is CONSTANT and other.shape == node.shape[-1:]:
                found = Projection(node, other, add)
        # Any other use could be fused into its product, which gains more than merging.
        only_viewed = all(
            user is not None and (user.op.is_view or user.op is ATTENTION) for user in users[found.result]
        )
        plain = weights.op is CONSTANT and "packed" not in weights.attributes
        if plain and weights.ndim == 2 and len(users[weights]) == 1 and only_viewed:
            yield found


def _merged(group: list[Projection], a: Value, name: str) -> Iterator[tuple[Value, Value]]:
    """Each old result, and the slice of the merged product of `a` that replaces it."""
    graph, first = a.graph, group[0].product
    weights = _side_by_side(graph, [each.product.operands[1] for each in group])
    whole = graph.add(first.op, a, weights, **first.settings)
    graph.labels[whole] = f"{name} (merged with {len(group) - 1})"
    if biases := [each.bias for each in group if each.bias is not None]:
        whole = whole + _side_by_side(graph, biases)
    start = 0
    for each in group:
        yield each.result, whole[..., start : start + each.width]
        start += each.width


def _side_by_side(graph: Graph, constants: list[Value]) -> Value:
    """Joined only when read, so that the joined copy is dropped once it is packed."""
    loads = [value.attributes["load"] for value in constants]
    shape = (*map(int, constants[0].shape[:-1]), sum(int(value.shape[-1]) for value in constants))
    return graph.deferred(lambda: np.concatenate([load() for load in loads], -1), shape, constants[0].dtype)
