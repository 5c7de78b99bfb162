"""Those of NumPy's functions that may be given plain arrays beside values."""

from collections.abc import Sequence
from typing import Any

from ..value import UFUNCS, Value, graph_of, numpy_function
from . import einsum, indexing, pointwise, products


def _lifted(*operands: Any) -> list[Value]:
    return [*map(graph_of(*operands).lift, operands)]


def _matmul(a: Any, b: Any) -> Value:
    a, b = _lifted(a, b)
    return products.matmul(a, b)


UFUNCS["matmul"] = _matmul


@numpy_function("einsum")
def _einsum(subscripts: str, *operands: Any, optimize: Any = True) -> Value:
    return einsum.einsum(subscripts, *map(graph_of(subscripts, *operands).lift, operands))


@numpy_function("where")
def _where(condition: Any, x: Any, y: Any) -> Value:
    return pointwise.apply("where", condition, x, y)


@numpy_function("clip")
def _clip(x: Any, min: Any = None, max: Any = None) -> Value:
    return pointwise.clip(graph_of(x, min, max).lift(x), min, max)


@numpy_function("concatenate")
def _concatenate(pieces: Sequence[Any], axis: int = 0) -> Value:
    return indexing.concat(_lifted(*pieces), axis)


@numpy_function("take")
def _take(x: Any, indices: Any, axis: int | None = None) -> Value:
    x, indices = _lifted(x, indices)
    return indexing.take(x, indices, axis)


@numpy_function("take_along_axis")
def _take_along_axis(x: Any, indices: Any, axis: int = -1) -> Value:
    x, indices = _lifted(x, indices)
    return indexing.take_along_axis(x, indices, axis)
