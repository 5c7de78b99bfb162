"""Rebuilds a graph without dead or repeated nodes, with constants folded and spelled-out ops recognised."""

import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from ..core.dtypes import DType
from ..core.sizes import Shape
from ..graph import attention, blas, layout, pointwise, products, reference
from ..graph.ir import Graph
from ..graph.value import VIEWS, Value, sizes_of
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

    def add(
        self, op: str, operands: tuple[Value, ...], shape: Shape, dtype: DType, **attributes: Any
    ) -> Value:
        if op == "input":
            return super().add(op, operands, shape, dtype)
        settings: Hashable = tuple(attributes.items())
        if op == "constant" and math.prod(shape) <= _MOST_COMPARED:
            settings = attributes["load"]().tobytes()
        key = op, tuple(map(id, operands)), shape, dtype, settings
        if key not in self._seen:
            node = super().add(op, operands, shape, dtype, **attributes)
            self._seen[key] = node if (better := self._improved(node)) is None else better
        return self._seen[key]

    def forget_constants(self) -> None:
        self._seen.clear()
        super().forget_constants()

    def _improved(self, node: Value) -> Value | None:
        if (folded := self._folded(node)) is not None:
            return folded
        rules = [*patterns.RULES.get(node.op, ()), *_RULES.get(node.op, ())]
        if node.op == "batch_matmul" and not self._keep_products:
            rules.append(patterns.fused_attention)
        return next((better for rule in rules if (better := rule(node)) is not None), None)

    def _folded(self, node: Value) -> Value | None:
        if not all(isinstance(size, int) for size in sizes_of(node)):
            return None
        if not all(operand in self._static for operand in node.operands):
            return None
        count, largest = (
            math.prod(map(int, node.shape)),
            max((self._static[x] for x in node.operands), default=0),
        )
        if node.op == "constant" or node.op in VIEWS:  # folding a view would only copy its weights
            self._static[node] = largest if node.operands else count
            return None
        if count > max(_FREELY_FOLDED, largest) or (
            self._keep_products and node.op in (*products.OPS, *blas.OPS, "attention")
        ):
            return None
        return self.constant(reference.compute(node, [_contents(operand) for operand in node.operands], {}))


def _contents(value: Value) -> Any:
    views = []
    while value.op in VIEWS:
        views.append(value)
        (value,) = value.operands
    array = value.attributes["load"]()
    for view in reversed(views):
        array = reference.compute(view, [array], {})
    return array


def simplify(graph: Graph, keep_products: bool, spell_out_attention: bool) -> Simplifying:
    """With `keep_products`, each product stays a node of its own, for a library or a forced row to serve."""
    names = graph.names()

    def special(node: Value, operands: tuple[Value, ...]) -> Value | None:
        if node.op != "attention" or not spell_out_attention:
            return None
        scores, weights, result = attention.spelled_out(operands, **node.attributes)
        result.graph.labels |= {scores: f"{names[node]}.scores", weights: f"{names[node]}.weights"}
        return result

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
        if node.op == "input":
            continue
        operands = tuple(mapped[operand] for operand in node.operands)
        value = special(node, operands)
        if value is None and node.op == "view":
            value = layout.view(operands[0], node.attributes["axes"])
        elif value is None and node.op == "reshape":
            value = layout.reshape(operands[0], node.shape)
        elif value is None:
            value = new.add(node.op, operands, node.shape, node.dtype, **node.attributes)
        mapped[node] = value
        # The name goes to the node that does the work.
        new.labels.setdefault(
            value.operands[0] if value.op == "reshape" and node.op not in VIEWS else value, names[node]
        )
    for name, value in graph.outputs.items():
        new.output(name, mapped[value])
    return new


def _rows_regrouped(x: Value) -> Value | None:
    """What x is a reshape of, if that left the last axis alone."""
    keeps_rows = (
        x.op == "reshape" and x.ndim > 1 and x.operands[0].ndim > 1 and x.operands[0].shape[-1] == x.shape[-1]
    )
    return x.operands[0] if keeps_rows else None


# Exporters flatten a stack of rows round each product. These two rules move the reshape past the product
# and its bias, where it meets its inverse, so that the rest of the epilogue can be fused.
def _product_before_reshape(node: Value) -> Value | None:
    a, b = node.operands
    if a.op != "reshape" or a.ndim != 2 or b.ndim != 2 or node.attributes["transpose_a"]:
        return None
    stacks = (a.operands[0].shape[:rank] for rank in range(a.operands[0].ndim - 1, 1, -1))
    if (stack := next((each for each in stacks if layout.element_count(each) == a.shape[0]), None)) is None:
        return None
    source = layout.reshape(a, (*stack, a.shape[1]))
    product = node.graph.add(
        node.op, (source, b), (*source.shape[:-1], node.shape[-1]), node.dtype, **node.attributes
    )
    return layout.reshape(product, node.shape)


def _pointwise_before_reshape(node: Value) -> Value | None:
    full = [operand for operand in node.operands if operand.ndim > 1]
    source = _rows_regrouped(full[0]) if len(full) == 1 and full[0].shape == node.shape else None
    if source is None or (source.op != "batch_matmul" and source.op not in pointwise.OPS):
        return None
    operands = tuple(source if operand is full[0] else operand for operand in node.operands)
    return layout.reshape(
        node.graph.add(node.op, operands, source.shape, node.dtype, **node.attributes), node.shape
    )


def _pointwise_before_broadcast(node: Value) -> Value | None:
    """Computes each distinct element once."""
    operands = tuple(
        operand.operands[0] if operand.op == "broadcast" else operand for operand in node.operands
    )
    if not any(operand.op == "broadcast" for operand in node.operands):
        return None
    shape = layout.broadcast_shape(node.graph, [operand.shape for operand in operands], node.op)
    return layout.broadcast_to(node.graph.add(node.op, operands, shape, node.dtype), node.shape)


def _transpose_without_reshapes(node: Value) -> Value | None:
    """Exporters flatten a batch to swap its last two axes, and restore it."""
    (swapped,) = node.operands
    if swapped.op != "view" or swapped.attributes["axes"] != (0, 2, 1) or swapped.operands[0].op != "reshape":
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
    name = "scale" if node.op == "attention" else "eps"
    *operands, last = node.operands
    if node.attributes[name] is not None or (number := pointwise.scalar(last)) is None:
        return None
    return node.graph.add(
        node.op, tuple(operands), node.shape, node.dtype, **{**node.attributes, name: number}
    )


_RULES: dict[str, tuple[Callable[[Value], Value | None], ...]] = {
    **dict.fromkeys(pointwise.OPS, (_pointwise_before_broadcast, _pointwise_before_reshape)),
    **dict.fromkeys(("attention", "layer_norm", "rms_norm"), (_with_number_built_in,)),
    "batch_matmul": (_product_before_reshape,),
    "reshape": (_transpose_without_reshapes,),
}
_RULES["multiply"] += (_without_ones,)
