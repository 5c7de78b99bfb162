"""Works out, on import, the values that depend on nothing but constants and sizes."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ...core.dtypes import Array
from ...core.sizes import resolve
from ...core.symbols import Symbol, greatest, least, quotient
from ...graph import reference
from ...graph.ops.pointwise import CAST
from ...graph.ops.sources import INPUT
from ...graph.value import Value

_MOST_ELEMENTS = 2**26  # in a value that is worked out on import


class Evaluator:
    """Its results may hold named sizes."""

    def __init__(self) -> None:
        self._known: dict[Value, Array | None] = {}

    def __call__(self, value: Value) -> Array | None:
        pending = [value]
        while pending:
            node = pending[-1]
            missing = [operand for operand in node.operands if operand not in self._known]
            if missing and self._possible(node):
                pending += missing
            elif pending.pop() not in self._known:
                self._known[node] = self._compute(node) if self._possible(node) else None
        return self._known[value]

    def _possible(self, node: Value) -> bool:
        numbers = (*node.shape, *node.attributes.get("starts", ()), node.attributes.get("start", 0))
        static = all(isinstance(number, int) for number in numbers)
        return node.op is not INPUT and static and math.prod(resolve(node.shape, {})) <= _MOST_ELEMENTS

    def _compute(self, node: Value) -> Array | None:
        if any(isinstance(size, Symbol) for size in node.attributes.get("values", ())):
            return np.array(node.attributes["values"], np.object_).reshape(resolve(node.shape, {}))
        operands = [x for operand in node.operands if (x := self._known[operand]) is not None]
        if len(operands) < len(node.operands):
            return None
        if not any(operand.dtype == object for operand in operands):
            return reference.compute(node, operands, {})
        try:
            result = _symbolic(node, operands)
        except TypeError, IndexError, ValueError:  # it takes more than arithmetic, or the sizes' values
            return None
        return (
            result
            if result is None or any(isinstance(x, Symbol) for x in result.flat)
            else result.astype(node.dtype)
        )


def _equal(left: Any, right: Any) -> bool:
    return bool(left == right or (left >= right and right >= left))


def _truncated(dividend: Any, divisor: Any) -> Any:
    if not divisor >= 0:
        return _truncated(-dividend, -divisor)
    above, below = (quotient(greatest(part, 0), divisor) for part in (dividend, -dividend))
    return operator.sub(above, below)


_SYMBOLIC: dict[str, Callable[..., Any]] = {
    "add": lambda x, y: x + y,
    "subtract": lambda x, y: x - y,
    "multiply": lambda x, y: x * y,
    "negative": lambda x: -x,
    "truncate_divide": _truncated,
    "remainder": lambda x, y: x % y,
    "maximum": greatest,
    "minimum": least,
    "equal": _equal,
    "less": lambda x, y: x < y,
    "greater": lambda x, y: x > y,
    "where": lambda condition, x, y: x if condition else y,
    "cast": lambda x: x,
}


def _symbolic(node: Value, operands: list[Array]) -> Array | None:
    if node.op.name not in _SYMBOLIC:
        return None if node.op.is_pointwise else reference.compute(node, operands, {})
    if node.dtype.kind not in ("i" if node.op is CAST else "ib"):
        return None
    result = np.empty(resolve(node.shape, {}), np.object_)
    arguments = np.broadcast_arrays(*(operand.astype(object) for operand in operands))
    for index in np.ndindex(result.shape):
        result[index] = _SYMBOLIC[node.op.name](*(argument[index] for argument in arguments))
    return result
