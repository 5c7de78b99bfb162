"""NumPy's functions on graph values, other than its ufuncs."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..core.errors import ArgumentError
from . import einsum, indexing, layout, lines, pointwise
from .value import Value

if TYPE_CHECKING:
    from .ir import Graph


def apply(graph: Graph, name: str, arguments: Sequence[Any], options: Mapping[str, Any]) -> Value:
    function = _functions(graph).get(name)
    if function is None:
        raise ArgumentError(f"np.{name} is not supported on graph values")
    try:
        inspect.signature(function).bind(*arguments, **options)
    except TypeError as error:
        raise ArgumentError(f"this use of np.{name} is not supported on graph values: {error}") from None
    return function(*arguments, **options)


def _functions(graph: Graph) -> dict[str, Callable[..., Value]]:
    lift = graph.lift
    return {
        **{kind: functools.partial(_reduce, kind) for kind in ("sum", "mean", "prod", "max", "min")},
        **{
            name: getattr(layout, name)
            for name in ("transpose", "reshape", "squeeze", "expand_dims", "broadcast_to")
        },
        "einsum": lambda subscripts, *operands, optimize=True: einsum.einsum(
            subscripts, *map(lift, operands)
        ),
        "astype": pointwise.cast,
        "swapaxes": layout.swap_axes,
        "cumsum": lines.cumsum,
        "where": lambda condition, x, y: pointwise.apply("where", condition, x, y),
        "clip": lambda x, min=None, max=None: pointwise.clip(lift(x), min, max),
        "concatenate": lambda pieces, axis=0: indexing.concat([*map(lift, pieces)], axis),
        "take": lambda x, indices, axis=None: indexing.take(lift(x), lift(indices), axis),
        "take_along_axis": lambda x, indices, axis=-1: indexing.take_along_axis(lift(x), lift(indices), axis),
    }


def _reduce(kind: str, x: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
    return lines.reduce(x, kind, axis, keepdims)
