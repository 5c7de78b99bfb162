"""Rebuilds a graph without dead or repeated nodes, with constants folded and spelled-out ops recognised."""

import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from ...graph import reference
from ...graph.ir import Graph
from ...graph.op import Op
from ...graph.ops import layout, pointwise
from ...graph.ops.attention import ATTENTION
from ...graph.ops.layout import BROADCAST, RESHAPE, VIEW
from ...graph.ops.products import BATCH_MATMUL
from ...graph.ops.reductions import LAYER_NORM, RMS_NORM
from ...graph.ops.sources import CONSTANT, INPUT
from ...graph.value import Value, named_sizes
from . import patterns

_MOST_COMPARED = 64  # elements of constants that are merged when equal
_FREELY_FOLDED = 65536  # elements; a larger result is folded only if an operand was as large


class Simplifying(Graph):
    """Simplifies each node as it is added, so a rule's own nodes are simplified too."""

    def __init__(self, keep_products: bool) -> None:
        super().__init__()
        self.trusting, self._keep_products = True, keep_products
        self._seen: dict[Hashable, Value] = {}
        self._static: dict[Value, int] = {}  # constants and views of them, with the constant's element count

    def _append(self, node: Value) -> Value:
        if node.op is INPUT:
            return super()._append(node)
        settings: Hashable = tuple(node.attributes.items())
        if node.op is CONSTANT and math.prod(node.shape) <= _MOST_COMPARED:
            settings = node.attributes["load"]().tobytes()
        key = node.op, tuple(map(id, node.operands)), node.shape, node.dtype, settings
        if key not in self._seen:
            super()._append(node)
            self._seen[key] = node if (better := self._improved(node)) is None else better
        return self._seen[key]

    def forget_constants(self) -> None:
        self._seen.clear()
        super().forget_constants()

    def _improved(self, node: Value) -> Value | None:
        if (folded := self._folded(node)) is not None:
            return folded
        rules = [*patterns.RULES.get(node.op, ()), *_RULES.get(node.op, ())]
        if node.op is BATCH_MATMUL and not self._keep_products:
            rules.append(patterns.fused_attention)
        return next((better for rule in rules if (better := rule(node)) is not None), None)

    def _folded(self, node: Value) -> Value | None:
        if named_sizes(node):
            return None
        if not all(operand in self._static for operand in node.operands):
            return None
        count, largest = (
            math.prod(map(int, node.shape)),
            max((self._static[x] for x in node.operands), default=0),
        )
        if node.op is CONSTANT or node.op.is_view:  # folding a view would only copy its weights
            self._static[node] = largest if node.operands else count
            return None
        if count > max(_FREELY_FOLDED, largest) or (self._keep_products and node.op.is_for_libraries):
            return None
        return self.constant(reference.compute(node, [_contents(operand) for operand in node.operands], {}))


def _contents(value: Value) -> Any:
    views = []
    while value.op.is_view:
        views.append(value)
        (value,) = value.operands
    array = value.attributes["load"]()
    for view in reversed(views):
        array = reference.compute(view, [array], {})
    return array


def simplify(graph: Graph, keep_products: bool, decomposes: Callable[[Op], bool]) -> Simplifying:
    """With `keep_products`, each product stays a node of its own, for a library or a forced row to serve."""
    names = graph.names()

    def special(node: Value, operands: tuple[Value, ...]) -> Value | None:
        if not (node.op.decompose and decomposes(node.op)):
            return None
        return node.op.decompose(names[node], *operands, **node.settings)

    return rebuilt(graph, names, keep_products, special)


def rebuilt(
    graph: Graph,
    names: Mapping[Value, str],
    keep_products: bool,
    special: Callable[[Value, tuple[Value, ...]], Value | None],
) -> Simplifying:
    """`special(node, its new operands)` may give a node's replacement."""
    new = Simplifying(keep_products)
    mapped = {value: new.input(name, value.shape, value.dtype) for name, value in graph.inputs.items()}
    new.conditions = dict(graph.conditions)
    for node in graph.live_nodes():
        if node.op is INPUT:
            continue
        operands = tuple(mapped[operand] for operand in node.operands)
        value = special(node, operands)
        if value is None and node.op is VIEW:
            value = layout.view(operands[0], node.attributes["axes"])
        elif value is None and node.op is RESHAPE:
            value = layout.reshape(operands[0], node.shape)
        elif value is None:
            value = new.add_copy(node, operands)
        mapped[node] = value
        # The name goes to the node that does the work.
        new.labels.setdefault(
            value.operands[0] if value.op is RESHAPE and not node.op.is_view else value, names[node]
        )
    for name, value in graph.outputs.items():
        new.output(name, mapped[value])
    return new


def _rows_regrouped(x: Value) -> Value | None:
    """What x is a reshape of, if that left the last axis alone."""
    keeps_rows = (
        x.op is RESHAPE and x.ndim > 1 and x.operands[0].ndim > 1 and x.operands[0].shape[-1] == x.shape[-1]
    )
    return x.operands[0] if keeps_rows else None


# Exporters flatten a stack of rows round each product. These two rules move the reshape past the product
# and its bias, where it meets its inverse, so that the rest of the epilogue can be fused.
def _product_before_reshape(node: Value) -> Value | None:
    a, b = node.operands
    if a.op is not RESHAPE or a.ndim != 2 or b.ndim != 2 or node.attributes["transpose_a"]:
        return None
    stacks = (a.operands[0].shape[:rank] for rank in range(a.operands[0].ndim - 1, 1, -1))
    if (stack := next((each for each in stacks if layout.element_count(each) == a.shape[0]), None)) is None:
        return None
    source = layout.reshape(a, (*stack, a.shape[1]))
    return layout.reshape(node.graph.add(node.op, source, b, **node.settings), node.shape)


def _pointwise_before_reshape(node: Value) -> Value | None:
    full = [operand for operand in node.operands if operand.ndim > 1]
    source = _rows_regrouped(full[0]) if len(full) == 1 and full[0].shape == node.shape else None
    if source is None or (source.op is not BATCH_MATMUL and not source.op.is_pointwise):
        return None
    operands = tuple(source if operand is full[0] else operand for operand in node.operands)
    return layout.reshape(node.graph.add(node.op, *operands, **node.settings), node.shape)


def _pointwise_before_broadcast(node: Value) -> Value | None:
    """Computes each distinct element once."""
    operands = tuple(operand.operands[0] if operand.op is BROADCAST else operand for operand in node.operands)
    if not any(operand.op is BROADCAST for operand in node.operands):
        return None
    return layout.broadcast_to(node.graph.add(node.op, *operands, **node.settings), node.shape)


def _transpose_without_reshapes(node: Value) -> Value | None:
    """Exporters flatten a batch to swap its last two axes, and restore it."""
    (swapped,) = node.operands
    if (
        swapped.op is not VIEW
        or swapped.attributes["axes"] != (0, 2, 1)
        or swapped.operands[0].op is not RESHAPE
    ):
        return None
    flat = swapped.operands[0]
    (source,) = flat.operands
    restores = source.shape[-2:] == flat.shape[-2:] and node.shape == (
        *source.shape[:-2],
        *swapped.shape[-2:],
    )
    return source.mT if restores and flat.ndim == 3 else None


def _without_ones(node: Value) -> Value | None:
    x, factor = node.operands
    return x if node.dtype.kind != "c" and pointwise.scalar(factor) == 1 and x.shape == node.shape else None


def _with_number_built_in(node: Value) -> Value | None:
    """For a norm's `eps` or attention's `scale` that is an operand, and has turned out to be a constant."""
    name = "scale" if node.op is ATTENTION else "eps"
    *operands, last = node.operands
    if node.attributes[name] is not None or (number := pointwise.scalar(last)) is None:
        return None
    return node.graph.add(node.op, *operands, **node.settings | {name: number})


_RULES: dict[Op, tuple[Callable[[Value], Value | None], ...]] = {
    **dict.fromkeys(
        (*pointwise.OPS.values(), pointwise.CAST), (_pointwise_before_broadcast, _pointwise_before_reshape)
    ),
    **dict.fromkeys((ATTENTION, LAYER_NORM, RMS_NORM), (_with_number_built_in,)),
    BATCH_MATMUL: (_product_before_reshape,),
    RESHAPE: (_transpose_without_reshapes,),
}
_RULES[pointwise.OPS["multiply"]] += (_without_ones,)
