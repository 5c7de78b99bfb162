"""Slices, gathers and concatenation."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...core.dtypes import Array, promoted
from ...core.errors import ArgumentError, DTypeError, OutOfRangeError, ShapeError
from ...core.sizes import MAX_ELEMENTS, as_shape, show
from ...core.symbols import Size, Symbol, greatest, least, quotient, surely_at_least
from ..op import FLAG, Op, TensorType, expect
from ..value import Value, numpy_function
from . import layout, pointwise


@numpy_function("__getitem__")
def subscript(x: Value, key: Any) -> Value:
    """NumPy's basic indexing, or one array of indices by itself."""
    if isinstance(key, Value | np.ndarray | list):
        return take(x, x.graph.lift(key), 0)
    items = list(key) if isinstance(key, tuple) else [key]
    if not all(item is None or item is ... or isinstance(item, slice) or _is_index(item) for item in items):
        raise ArgumentError(
            f"an index is a whole number, a slice, None or ..., got {key!r}. For arrays use take"
        )
    spare = x.ndim - sum(item is not None and item is not ... for item in items)
    if spare < 0 or items.count(...) > 1:
        raise ShapeError(f"{key!r} has too many indices for {show(x.shape)}")
    position = items.index(...) if ... in items else len(items)
    items[position : position + 1] = [slice(None)] * spare
    ranges: list[tuple[Size, Size, int]] = []
    axes: list[int | None] = []
    for item in items:
        if item is None:
            axes.append(None)
        elif isinstance(item, slice):
            axes.append(len(ranges))
            ranges.append(_range(x, x.shape[len(ranges)], item))
        else:
            size, index = x.shape[len(ranges)], item if isinstance(item, Symbol) else int(item)
            start = size + index if surely_at_least(-1, index) else index
            for left, right in ((start, 0), (size, start + 1)):
                x.graph.require(left, ">=", right, f"index {index} is outside an axis of size {size}")
            ranges.append((start, 1, 1))
    starts, shape, steps = (tuple(entry[part] for entry in ranges) for part in range(3))
    if shape != x.shape or any(starts) or any(step != 1 for step in steps):
        x = x.graph.add(layout.SLICE, x, shape=shape, starts=starts, steps=steps)
    return layout.view(x, axes)


def _is_index(item: Any) -> bool:
    return isinstance(item, int | np.integer | Symbol) and not isinstance(item, bool)


def _range(x: Value, size: Size, item: slice) -> tuple[Size, Size, int]:
    """The start, length and step of a slice of one axis."""
    step = 1 if item.step is None else item.step
    bounds = [bound for bound in (item.start, item.stop) if bound is not None]
    if not all(map(_is_index, (step, *bounds))) or isinstance(step, Symbol) or step == 0:
        raise ArgumentError(f"{item} needs whole numbers, and a step that is a number other than 0")
    if not any(isinstance(bound, Symbol) for bound in (size, *bounds)):
        taken = range(int(size))[item]
        return (taken.start if taken else 0), len(taken), taken.step if len(taken) > 1 else 1

    if step > 0:
        return *_forwards(x, size, item.start, item.stop, int(step)), int(step)
    first, last = (None if bound is None else -1 - _whole(bound) for bound in (item.start, item.stop))
    start, length = _forwards(x, size, first, last, -int(step))  # along the reversed axis
    return size - 1 - start, length, int(step)


def _whole(bound: Any) -> Size:
    return bound if isinstance(bound, Symbol) else int(bound)


def _forwards(x: Value, size: Size, first: Any, last: Any, step: int) -> tuple[Size, Size]:
    """The start and the length. The size is in the length's formula only once, where that is possible."""

    def position(bound: Any) -> Size:
        """Counted from the front, and not yet clipped."""
        if not isinstance(bound := _whole(bound), Symbol):
            return (
                size if bound >= MAX_ELEMENTS else -1 if bound < -MAX_ELEMENTS else bound + size * (bound < 0)
            )
        from_the_end: Any = least(greatest(-bound, 0), 1)  # 1 if the bound is negative, else 0
        counted: Size = bound + size * from_the_end
        return counted

    start = 0 if first is None else position(first)
    stop = size if last is None else least(position(last), size)
    # Users expect the first element alone, and the last, to have a length of 1.
    if isinstance(size, Symbol) and (start, stop) == (size - 1, size):
        x.graph.require(size, ">=", 1, "a slice of the last element")
        return start, 1
    if start == 0 and last is not None and _whole(last) == 1:
        x.graph.require(size, ">=", 1, "a slice of the first element")
        return 0, 1
    taken = least(stop, stop - start) if isinstance(stop - start, int) else stop - greatest(start, 0)
    return greatest(start, 0), greatest(quotient(taken + step - 1, step), 0)


def _infer_gather(what: str, x: Value, *indices: Value, axis: int, aligned: bool) -> TensorType:
    first, last = indices[0], axis + len(indices)
    expect(0 <= axis <= (first.ndim if aligned else x.ndim), what, "its first axis is out of range")
    expect(last <= x.ndim, what, "there are more indices than axes")
    for index in indices:
        if index.dtype.kind not in "iu":
            raise DTypeError(f"indices must be integers, got {index.dtype}")
        for size, other in zip(index.shape, first.shape, strict=True):
            x.graph.require(size, "==", other, f"{what}: the indices must have one shape")
    for size, other in zip(x.shape[:axis], first.shape[:axis], strict=True) if aligned else ():
        x.graph.same(size, other, what, "the other axes must be equal")
    leading = () if aligned else x.shape[:axis]
    return as_shape((*leading, *first.shape, *x.shape[last:]), what), x.dtype


def _gathered(node: Value, x: Array, *indices: Array, axis: int, aligned: bool) -> Any:
    for index, size in zip(indices, x.shape[axis:], strict=False):
        for bad in index[(index < -size) | (index >= size)][:1]:
            raise OutOfRangeError.of(node.graph.names()[node], int(bad), size)
    leading = np.indices(indices[0].shape, sparse=True)[:axis] if aligned else (slice(None),) * axis
    key: Any = (*leading, *indices, ...)
    return x[key]


GATHER = Op(
    "gather",
    infer=_infer_gather,
    reference=_gathered,
    samples=[
        lambda s: take(s.numbers((4, 70)), s.numbers((9,), "int64") - 2, 0),
        lambda s: take_along_axis(s.numbers((3, 5)), s.numbers((3, 2), "int32")),
    ],
    attributes={"axis": int, "aligned": FLAG},
)


def gather(x: Value, indices: Sequence[Value], axis: int, aligned: bool = False) -> Value:
    """Indexes as many axes from `axis` on as there are index tensors, which have one shape.

    The indices' axes replace those. With `aligned`, their first `axis` axes run along with x's.
    """
    what = f"gather from {show(x.shape)} by {show(indices[0].shape)}"
    return x.graph.add(GATHER, x, *indices, what=what, axis=axis, aligned=aligned)


def take(x: Value, indices: Value, axis: int | None = None) -> Value:
    indices = indices.astype(np.int64) if 0 in indices.shape else indices  # an empty list comes as floats
    x, axis = (x.reshape(-1), 0) if axis is None else (x, axis)
    return gather(x, [indices], layout.as_axis(axis, x.ndim, "take"))


def take_along_axis(x: Value, indices: Value, axis: int = -1) -> Value:
    what = f"take_along_axis of {show(x.shape)} by {show(indices.shape)}"
    axis = layout.as_axis(axis, x.ndim, what)
    if indices.ndim != x.ndim:
        raise ShapeError(f"{what}: the ranks must be equal")
    pair = [layout.swap_axes(value, axis, -1) for value in (x, indices)]
    others = layout.broadcast_shape(x.graph, [value.shape[:-1] for value in pair], what)
    x, indices = (layout.broadcast_to(value, (*others, value.shape[-1])) for value in pair)
    return layout.swap_axes(gather(x, [indices], x.ndim - 1, aligned=True), axis, -1)


def _infer_concat(what: str, first: Value, *others: Value, axis: int) -> TensorType:
    expect(0 <= axis < first.ndim, what, "it has no such axis")
    shape: list[Any] = list(first.shape)
    for piece in others:
        expect(piece.ndim == first.ndim, what, "the ranks must be equal")
        expect(piece.dtype == first.dtype, what, "the dtypes must be equal")
        for position, size in enumerate(piece.shape):
            if position == axis:
                shape[position] += size
            else:
                shape[position] = first.graph.same(
                    shape[position], size, what, "the other axes must be equal"
                )
    return as_shape(shape, what), first.dtype


CONCAT = Op(
    "concat",
    infer=_infer_concat,
    reference=lambda _, *pieces, axis: np.concatenate(pieces, axis),
    samples=[
        lambda s: concat([s.numbers((2, 5)), s.numbers((3, 5))], 0),
        lambda s: concat([s.numbers((7, 1)), s.numbers((7, 1))], 1),
    ],
    attributes={"axis": int},
)


def concat(pieces: Sequence[Value], axis: int = 0) -> Value:
    what = f"concat of {', '.join(show(piece.shape) for piece in pieces[:8])}"
    axis = layout.as_axis(axis, pieces[0].ndim, what)
    dtype = promoted(*{piece.dtype for piece in pieces})
    return pieces[0].graph.add(CONCAT, *(pointwise.cast(x, dtype) for x in pieces), what=what, axis=axis)


def with_slice(x: Value, starts: Sequence[int], steps: Sequence[int], new: Value) -> Value:
    """x with `new` in the place of one of its slices. All the sizes are numbers."""
    if 0 in new.shape:
        return x
    ranges = [
        range(start, start + step * int(size), step)
        for start, step, size in zip(starts, steps, new.shape, strict=True)
    ]
    key = [slice(each.start, each.stop if each.stop >= 0 else None, each.step) for each in ranges]
    for axis in reversed(range(x.ndim)):
        new = _with_positions(x[tuple(key[:axis])], axis, ranges[axis], new)
    return new


def _with_positions(x: Value, axis: int, positions: range, new: Value) -> Value:
    if positions.step == 1:
        before, after = (
            x[(*[slice(None)] * axis, part)] for part in (slice(positions.start), slice(positions.stop, None))
        )
        pieces = [piece for piece in (before, new, after) if piece.shape[axis]]
        return concat(pieces, axis) if len(pieces) > 1 else new
    sources = np.full(int(x.shape[axis]), -1)
    sources[positions] = range(len(positions))
    replaced = (sources >= 0).reshape(-1, *[1] * (x.ndim - 1 - axis))
    return pointwise.apply("where", replaced, take(new, x.graph.constant(sources), axis), x)
