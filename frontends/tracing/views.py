"""Which traced arrays share memory, so that a write to one reaches the others as it does in NumPy.

NumPy's `reshape` gives a view or a copy, as the strides allow. So each view has a hollow array with its
strides, where those are known.
"""

import contextlib
import itertools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ...core.dtypes import Array
from ...core.errors import ArgumentError
from ...core.sizes import dense_strides, resolve
from ...graph import reference
from ...graph.ir import Graph
from ...graph.ops import indexing, layout, pointwise
from ...graph.ops.layout import RESHAPE, SLICE, VIEW
from ...graph.value import Value

_NOTHING = np.empty(1, np.dtype([]))  # its elements have no bytes, so any strides are safe


def hollow(shape: tuple[int, ...], strides: tuple[int, ...]) -> Array:
    return as_strided(_NOTHING, shape, strides)


def c_ordered(like: Value) -> Array:
    shape = resolve(like.shape, {})
    return hollow(shape, dense_strides(shape, 1))


def is_in_c_order(array: Array | None) -> bool:
    """With or without gaps."""
    if array is None:
        return False
    strides = [
        abs(stride) for size, stride in zip(array.shape, array.strides, strict=True) if size > 1 and stride
    ]
    return strides == sorted(strides, reverse=True)


class Memory:
    """What an array and all its views hold."""

    def __init__(self, value: Value) -> None:
        self.initial = self._value = value
        self._is_known = True
        self._sharers = [self]  # those that NumPy may or may not give the same memory

    @staticmethod
    def holding(value: Value, layout: Array | None) -> View:
        return View(Memory(value), layout)

    def may_share(self, other: Memory) -> None:
        other._sharers.append(self)
        self._sharers = other._sharers

    def read(self) -> Value:
        if not self._is_known:
            raise ArgumentError(
                "an array was changed in place after a reshape or an einsum, and whether NumPy would change "
                "the other too depends on how it lays them out. Take a .copy() of the one that is changed"
            )
        return self._value

    def write(self, value: Value) -> None:
        for memory in self._sharers:
            memory._is_known = memory is self
        self._value = value


class View:
    """The whole of a memory, or a view of another view.

    `reader` gives its value from the parent's. `writer` gives the parent's new value from its own new one.
    """

    def __init__(
        self,
        memory: Memory,
        layout: Array | None,
        parent: View | None = None,
        reader: Callable[[Value], Value] = lambda whole: whole,
        writer: Callable[[Value], Value] = lambda whole: whole,
    ) -> None:
        self.memory, self.layout = memory, layout
        self._parent, self._reader, self._writer = parent, reader, writer
        self._latest: tuple[Value, Value] | None = None  # what the memory held when this was last read

    def viewed(self, reader: Callable[[Value], Value]) -> View:
        """By layout ops."""
        present = self.read()
        steps = _steps(reader, present)
        if self.layout is None and not all(map(_never_copies, steps)):
            view = Memory.holding(reader(present), None)
            view.memory.may_share(self.memory)
            return view
        layout = self.layout
        for step in steps:
            if layout is not None and (layout := _after(step, layout)) is None:
                return Memory.holding(copy := reader(present), c_ordered(copy))

        def writer(value: Value) -> Value:
            for step in reversed(steps):
                value = _undone(step, value, self)
            return value

        return View(self.memory, layout, self, reader, writer)

    def at_index(self, axis: int, index: Value) -> View:
        """With that axis cut down to one place, which is known at run time and is not negative."""

        def writer(value: Value) -> Value:
            old = self.read()
            places = old.graph.range(0, old.shape[axis], 1).reshape(-1, *[1] * (old.ndim - 1 - axis))
            return pointwise.apply("where", places == index, value, old)

        layout = None if self.layout is None else self.layout[(*[slice(None)] * axis, slice(1))]
        return View(self.memory, layout, self, lambda x: indexing.take(x, index[None], axis), writer)

    def read(self) -> Value:
        whole = self.memory.read()
        if self._latest is None or self._latest[0] is not whole:
            self._latest = whole, self._reader(self._parent.read() if self._parent else whole)
        return self._latest[1]

    def write(self, value: Value) -> None:
        view = self
        while view._parent:
            view, value = view._parent, view._writer(value)
        self.memory.write(value)


def _steps(reader: Callable[[Value], Value], like: Value) -> list[Value]:
    """In a graph of their own, where they cannot merge with earlier ones."""
    steps = [reader(Graph().input("x", like.shape, like.dtype))]
    while steps[-1].operands:
        steps += steps[-1].operands
    return steps[-2::-1]


def _never_copies(step: Value) -> bool:
    """A reshape does not if it only splits axes."""
    old, new = (set(itertools.accumulate(x.shape, operator.mul, initial=1)) for x in (step.operands[0], step))
    return step.op is not RESHAPE or old <= new


def _after(step: Value, array: Array) -> Any:
    """None if that is a copy."""
    if step.op is not RESHAPE:
        return reference.compute(step, [array], {})
    with contextlib.suppress(ValueError):
        return array.reshape(resolve(step.shape, {}), copy=False)
    return None


def _undone(step: Value, value: Value, parent: View) -> Value:
    """What the step's operand holds if its result holds this. A slice is always the first step."""
    (source,) = step.operands
    if step.op is RESHAPE:
        return value.reshape(source.shape)
    if step.op is VIEW:
        axes = step.attributes["axes"]
        return layout.view(value, [axes.index(axis) if axis in axes else None for axis in range(source.ndim)])
    if step.op is SLICE:
        return indexing.with_slice(parent.read(), step.attributes["starts"], step.attributes["steps"], value)
    raise ArgumentError("a broadcast view is read-only")
