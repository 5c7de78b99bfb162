"""Computes nodes with their ops' references, which share nothing with the kernels.

Constants are folded so, and kernels are tested against it. Arrays of objects may hold named sizes,
which is how shape arithmetic in a model file is worked out.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..core.dtypes import Array, DType, widened
from .ir import Graph
from .value import Value


def run(graph: Graph, *inputs: Array) -> list[Array]:
    values = dict(zip(graph.inputs.values(), inputs, strict=True))
    sizes = {
        size: actual
        for value, array in values.items()
        for size, actual in zip(value.shape, array.shape, strict=True)
        if isinstance(size, str)
    }
    for node in graph.live_nodes():
        if node not in values:
            values[node] = compute(node, [values[operand] for operand in node.operands], sizes)
    return [values[value] for value in graph.outputs.values()]


def compute(node: Value, operands: Sequence[Array], sizes: Mapping[Any, int]) -> Array:
    """A view's result is a view of its operand."""
    settings = node.settings_at(sizes)
    if node.op.is_view:
        view: Array = node.op.reference(node, *operands, **settings)
        return view
    with np.errstate(all="ignore"):
        wide = [x.astype(_wide(x.dtype), copy=False) for x in operands]
        result = node.op.reference(node, *wide, **settings)
        if any(x.dtype == object for x in operands):
            return np.array(result, object)
        return np.asarray(result).astype(node.dtype, copy=False)


def _wide(dtype: DType) -> DType:
    dtype = widened(dtype)
    return np.promote_types(dtype, float) if dtype.kind in "fc" else dtype
