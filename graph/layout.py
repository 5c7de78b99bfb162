"""Ops that move no data.

- `view` reorders axes, and adds or drops axes of length 1.
- `reshape` regroups axes. It is copied only where no strides can express it.
- `slice` takes evenly spaced indices of each axis.
- `broadcast` stretches axes of length 1.
- `diagonal` steps along two axes at once.
- `ordered` changes nothing, but asks that its operand be computed into C order.
"""

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..core.errors import ShapeError
from ..core.sizes import Shape, as_shape, show
from ..core.symbols import Size, quotient
from .value import Value

if TYPE_CHECKING:
    from .ir import Graph


def as_axis(axis: Any, rank: int, what: str) -> int:
    if isinstance(axis, bool) or not isinstance(axis, int | np.integer) or not -rank <= axis < rank:
        raise ShapeError(f"{what}: axis {axis!r} is not one of a tensor of rank {rank}")
    return int(axis) % rank


def as_axes(axes: Any, rank: int, what: str) -> list[int]:
    checked = [
        as_axis(axis, rank, what)
        for axis in (axes if isinstance(axes, Sequence) or np.ndim(axes) else [axes])
    ]
    if len(set(checked)) < len(checked):
        raise ShapeError(f"{what}: axes {axes!r} must name each axis at most once")
    return checked


def view(x: Value, axes: Sequence[int | None]) -> Value:
    """Axis i of the result is axis `axes[i]` of x, or a new one for None."""
    shape = as_shape([1 if axis is None else x.shape[axis] for axis in axes], "a view")
    if x.op == "view":  # a view of a view is one view
        axes, x = [None if axis is None else x.attributes["axes"][axis] for axis in axes], x.operands[0]
    if list(axes) == list(range(x.ndim)):
        return x
    return x.graph.add("view", (x,), shape, x.dtype, axes=tuple(axes))


def transpose(x: Value, axes: Sequence[int] | None = None) -> Value:
    order = range(x.ndim)[::-1] if axes is None else as_axes(axes, x.ndim, "transpose")
    if len(order) != x.ndim:
        raise ShapeError(f"transpose: axes {axes!r} must name each axis of {show(x.shape)} once")
    return view(x, order)


def swap_axes(x: Value, first: int, second: int) -> Value:
    first, second = (as_axis(axis, x.ndim, "swapaxes") for axis in (first, second))
    return view(x, [{first: second, second: first}.get(axis, axis) for axis in range(x.ndim)])


def matrix_transpose(x: Value) -> Value:
    if x.ndim < 2:
        raise ShapeError(f".mT needs a rank of at least 2, got {show(x.shape)}")
    return swap_axes(x, -1, -2)


def expand_dims(x: Value, axis: Any) -> Value:
    rank = x.ndim + (len(axis) if isinstance(axis, Sequence) else 1)
    added, old = as_axes(axis, rank, "expand_dims"), itertools.count()
    return view(x, [None if position in added else next(old) for position in range(rank)])


def squeeze(x: Value, axis: Any = None) -> Value:
    dropped = (
        [i for i, size in enumerate(x.shape) if size == 1]
        if axis is None
        else as_axes(axis, x.ndim, "squeeze")
    )
    for position in dropped:
        x.graph.same(x.shape[position], 1, f"squeeze of {show(x.shape)}", "a dropped axis must have length 1")
    return view(x, [position for position in range(x.ndim) if position not in dropped])


def diagonal(x: Value, first: int, second: int, size: Size) -> Value:
    """It takes the place of the earlier axis, `first`."""
    shape = tuple(size if axis == first else old for axis, old in enumerate(x.shape) if axis != second)
    return x.graph.add("diagonal", (x,), shape, x.dtype, first=first, second=second)


def preferred_order(x: Value) -> Value:
    return x.graph.add("ordered", (x,), x.shape, x.dtype)


def reshape(x: Value, shape: Any) -> Value:
    """One size may be -1."""
    sizes = list(shape) if isinstance(shape, tuple | list) else [shape]
    what = f"reshape of {show(x.shape)} to {show(sizes)}"
    free = [axis for axis, size in enumerate(sizes) if isinstance(size, int | np.integer) and size == -1][:1]
    new = list(x.graph.shape([1 if axis in free else size for axis, size in enumerate(sizes)], what))
    for axis in free:
        if 0 in new:
            raise ShapeError(f"{what}: -1 could be anything beside a size of 0")
        new[axis] = quotient(element_count(x.shape), element_count(new))
    counts = element_count(x.shape), element_count(new)
    if counts[0] != counts[1] and all(isinstance(count, int) for count in counts):
        raise ShapeError(f"{what}: the element counts must be equal, got {counts[0]} and {counts[1]}")
    x.graph.require(counts[0], "==", counts[1], what)
    source = x.operands[0] if x.op == "reshape" else x
    if tuple(new) in (x.shape, source.shape):
        return x if tuple(new) == x.shape else source
    return x.graph.add("reshape", (source,), tuple(new), x.dtype)


def element_count(shape: Sequence[Any]) -> Size:
    count: Size = math.prod(shape)
    return count


def broadcast_shape(graph: Graph, shapes: Sequence[Shape], what: str, kind: str = "sizes") -> Shape:
    result = []
    for sizes in itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1):
        common: Size = 1
        for size in sizes:
            if size != 1:
                common = size if common == 1 else graph.same(common, size, what, f"{kind} must be equal or 1")
        result.append(common)
    return as_shape(result[::-1], what)


def broadcast_to(x: Value, shape: Any) -> Value:
    wanted = x.graph.shape(shape, "broadcast_to")
    check_broadcasts(x, wanted, f"broadcast of {show(x.shape)} to {show(wanted)}")
    return x if wanted == x.shape else x.graph.add("broadcast", (x,), wanted, x.dtype)


def check_broadcasts(x: Value, shape: Shape, what: str) -> None:
    if x.ndim > len(shape):
        raise ShapeError(f"{what}: it has more axes than {show(shape)}")
    for size, wanted in zip(x.shape[::-1], shape[::-1], strict=False):
        if size != 1:
            x.graph.same(size, wanted, what, "each size must be 1 or the one wanted")
