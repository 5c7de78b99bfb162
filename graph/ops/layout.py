"""The views: ops that move no data."""

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ...core.dtypes import Array
from ...core.errors import ShapeError
from ...core.sizes import Shape, as_shape, show
from ...core.symbols import Size, quotient
from ..op import Op, Sizes, TensorType, expect
from ..value import Value, numpy_function

if TYPE_CHECKING:
    from ..ir import Graph


def _infer_view(what: str, x: Value, *, axes: tuple[Any, ...]) -> TensorType:
    kept = [axis for axis in axes if axis is not None]
    are_axes = all(type(axis) is int and 0 <= axis < x.ndim for axis in kept)
    expect(are_axes and len(set(kept)) == len(kept), what, "it takes each axis at most once")
    for axis in range(x.ndim) if len(kept) < x.ndim else ():
        if axis not in kept:
            x.graph.require(x.shape[axis], "==", 1, f"{what}: a dropped axis must have length 1")
    return as_shape([1 if axis is None else x.shape[axis] for axis in axes], what), x.dtype


def _viewed(node: Value, x: Array, *, axes: tuple[Any, ...]) -> Array:
    kept = [axis for axis in axes if axis is not None]
    dropped = [axis for axis in range(x.ndim) if axis not in kept]
    return x.transpose((*kept, *dropped)).reshape([1 if axis is None else x.shape[axis] for axis in axes])


# Axis i of the result is axis `axes[i]` of the operand, or a new one for None.
VIEW = Op(
    "view",
    infer=_infer_view,
    reference=_viewed,
    samples=[lambda s: view(s.numbers((2, 1, 3)), (2, None, 0))],
    attributes={"axes": tuple},
    is_view=True,
)


def _infer_reshape(what: str, x: Value, *, shape: Shape) -> TensorType:
    old, new = element_count(x.shape), element_count(shape)
    if isinstance(old, int) and isinstance(new, int) and old != new:
        raise ShapeError(f"{what}: the element counts must be equal, got {old} and {new}")
    x.graph.require(old, "==", new, what)
    return shape, x.dtype


# It is copied only where no strides can express it.
RESHAPE = Op(
    "reshape",
    infer=_infer_reshape,
    reference=lambda _, x, shape: x.reshape(shape),
    samples=[lambda s: s.numbers((4, 6), by_rows=False).reshape(3, -1)],
    declared=("shape",),
    is_view=True,
)


def _infer_slice(what: str, x: Value, *, starts: Shape, steps: tuple[int, ...], shape: Shape) -> TensorType:
    """Its lowering rule holds it to its bounds."""
    expect(x.ndim == len(shape) == len(starts) == len(steps), what, "it takes a range of each axis")
    expect(all(type(step) is int and step for step in steps), what, "a step is a number other than 0")
    return shape, x.dtype


def _sliced(node: Value, x: Array, *, starts: Any, steps: Any, shape: Any) -> Any:
    onwards = [slice(max(start, 0), None, step) for start, step in zip(starts, steps, strict=True)]
    keys: Any = (*onwards, ...), (*map(slice, shape), ...)
    return x[keys[0]][keys[1]].reshape(shape)


SLICE = Op(
    "slice",
    infer=_infer_slice,
    reference=_sliced,
    samples=[lambda s: s.numbers((5, 7))[::-2, 1:4]],
    attributes={"starts": Sizes, "steps": tuple},
    declared=("shape",),
    is_view=True,
)


def _infer_broadcast(what: str, x: Value, *, shape: Shape) -> TensorType:
    check_broadcasts(x, shape, what)
    return shape, x.dtype


BROADCAST: Op = Op(
    "broadcast",
    infer=_infer_broadcast,
    reference=lambda _, x, shape: np.broadcast_to(x, shape),
    samples=[lambda s: s.graph.add(BROADCAST, s.numbers((3, 1)), shape=(2, 3, 4))],
    declared=("shape",),
    is_view=True,
)


def _infer_diagonal(what: str, x: Value, *, first: int, second: int) -> TensorType:
    expect(0 <= first < second < x.ndim, what, "a diagonal takes two axes, in order")
    shape = list(x.shape)
    shape[first] = x.graph.same(shape[first], shape.pop(second), what, "their sizes must be equal")
    return tuple(shape), x.dtype


# It steps along two axes at once, and takes the place of the first.
DIAGONAL: Op = Op(
    "diagonal",
    infer=_infer_diagonal,
    reference=lambda _, x, first, second: np.moveaxis(np.diagonal(x, 0, first, second), -1, first),
    samples=[lambda s: s.graph.add(DIAGONAL, s.numbers((3, 2, 3)), first=0, second=2)],
    attributes={"first": int, "second": int},
    is_view=True,
)

# It changes nothing, but asks that its operand be computed into C order.
ORDERED: Op = Op(
    "ordered",
    infer=lambda _, x: (x.shape, x.dtype),
    reference=lambda _, x: x,
    samples=[lambda s: s.graph.add(ORDERED, (-s.numbers((3, 4))).T)],
    is_view=True,
)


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
    if x.op is VIEW:  # a view of a view is one view
        axes, x = [None if axis is None else x.attributes["axes"][axis] for axis in axes], x.operands[0]
    if list(axes) == list(range(x.ndim)):
        return x
    return x.graph.add(VIEW, x, what="a view", axes=tuple(axes))


@numpy_function("transpose")
def transpose(x: Value, axes: Sequence[int] | None = None) -> Value:
    order = range(x.ndim)[::-1] if axes is None else as_axes(axes, x.ndim, "transpose")
    if len(order) != x.ndim:
        raise ShapeError(f"transpose: axes {axes!r} must name each axis of {show(x.shape)} once")
    return view(x, order)


@numpy_function("swapaxes")
def swap_axes(x: Value, first: int, second: int) -> Value:
    first, second = (as_axis(axis, x.ndim, "swapaxes") for axis in (first, second))
    return view(x, [{first: second, second: first}.get(axis, axis) for axis in range(x.ndim)])


@numpy_function("matrix_transpose")
def matrix_transpose(x: Value) -> Value:
    if x.ndim < 2:
        raise ShapeError(f".mT needs a rank of at least 2, got {show(x.shape)}")
    return swap_axes(x, -1, -2)


@numpy_function("expand_dims")
def expand_dims(x: Value, axis: Any) -> Value:
    rank = x.ndim + (len(axis) if isinstance(axis, Sequence) else 1)
    added, old = as_axes(axis, rank, "expand_dims"), itertools.count()
    return view(x, [None if position in added else next(old) for position in range(rank)])


@numpy_function("squeeze")
def squeeze(x: Value, axis: Any = None) -> Value:
    dropped = (
        [i for i, size in enumerate(x.shape) if size == 1]
        if axis is None
        else as_axes(axis, x.ndim, "squeeze")
    )
    for position in dropped:
        x.graph.same(x.shape[position], 1, f"squeeze of {show(x.shape)}", "a dropped axis must have length 1")
    return view(x, [position for position in range(x.ndim) if position not in dropped])


@numpy_function("reshape")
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
    source = x
    if x.op is RESHAPE:  # the two become one, and x's own count may be the only one that is a number
        _infer_reshape(what, x, shape=tuple(new))
        (source,) = x.operands
    if tuple(new) in (x.shape, source.shape):
        return x if tuple(new) == x.shape else source
    return x.graph.add(RESHAPE, source, what=what, shape=tuple(new))


def element_count(shape: Sequence[Any]) -> Size:
    count: Size = math.prod(shape)
    return count


def broadcast_shape(graph: Graph, shapes: Sequence[Shape], what: str, kind: str = "sizes") -> Shape:
    if len(distinct := {*shapes} - {()}) < 2:  # as most are
        return distinct.pop() if distinct else ()
    result = []
    for sizes in itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1):
        common: Size = 1
        for size in sizes:
            if size != 1:
                common = size if common == 1 else graph.same(common, size, what, f"{kind} must be equal or 1")
        result.append(common)
    return as_shape(result[::-1], what)


@numpy_function("broadcast_to")
def broadcast_to(x: Value, shape: Any) -> Value:
    wanted = x.graph.shape(shape, "broadcast_to")
    what = f"broadcast of {show(x.shape)} to {show(wanted)}"
    return x if wanted == x.shape else x.graph.add(BROADCAST, x, what=what, shape=wanted)


def check_broadcasts(x: Value, shape: Shape, what: str) -> None:
    if x.ndim > len(shape):
        raise ShapeError(f"{what}: it has more axes than {show(shape)}")
    for size, wanted in zip(x.shape[::-1], shape[::-1], strict=False):
        if size != 1:
            x.graph.same(size, wanted, what, "each size must be 1 or the one wanted")
