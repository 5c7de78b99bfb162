"""Walks a strided batch of any rank. Its sizes are always arguments, so one kernel serves every batch."""

from collections.abc import Iterator
from typing import NamedTuple

from ...codegen.builder import Function
from ...codegen.kernel import Frame
from ...codegen.values import WORD, Index, Value, ceil_div, minimum, select
from .problem import Axis


def batch_arguments(axes: tuple[Axis, ...]) -> tuple[int, ...]:
    return (len(axes), *(word for axis in reversed(axes) for word in (axis.extent, *axis.strides)))


class Blocks(NamedTuple):
    """How many tasks one item's result is cut into, down and across."""

    rows: Index
    columns: Index


class Worklist:
    def __init__(self, f: Function, frame: Frame, arguments: Value, operands: int) -> None:
        self._f, self._frame = f, frame
        self._rank, self._axes = arguments.word(0), arguments + WORD
        self._origins = [frame.operand(index) for index in range(operands)]
        self.steps = [self._axes.word(1 + index) for index in range(operands)]  # along the innermost axis

    def runs(self, tasks_each: Index = 1) -> Iterator[tuple[list[Value], Index]]:
        """The addresses and length of each evenly spaced run of items."""
        f, last, extent = self._f, ceil_div(self._frame.last, tasks_each), self._axes.word(0)
        cursor, onward = f.variable(self._frame.first // tasks_each), f.variable(0)
        starts, length = [f.variable(origin) for origin in self._origins], f.variable(0)
        second = self._axes + minimum(self._rank - 1, 1) * (1 + len(starts)) * WORD
        for _ in f.repeat(lambda: cursor.get() < last):
            item = cursor.get()
            # Dividing costs as much as a few tiny items, so whole runs step along the second axis.
            for stepping in f.branch(onward.get() > 0):
                if stepping:
                    moved = [start.get() + second.word(1 + index) for index, start in enumerate(starts)]
                    left, steps = extent, onward.get() - 1
                else:
                    moved, left = self._locate(item), extent - item % extent
                    steps = f.value(
                        select(left < extent, 0, second.word(0) - 1 - item // extent % second.word(0))
                    )
                for variable, value in zip(
                    (*starts, length, onward), (*moved, minimum(left, last - item), steps), strict=True
                ):
                    variable.set(value)
            yield [start.get() for start in starts], length.get()
            cursor.set(item + length.get())

    def items(self, tasks_each: Index = 1) -> Iterator[list[Value]]:
        for starts, length in self.runs(tasks_each):
            for item in self._f.range(length):
                yield [start + item * step for start, step in zip(starts, self.steps, strict=True)]

    def tasks(self, blocks: Blocks) -> Iterator[tuple[list[Value], Index, Index]]:
        """The addresses of each task's item, and the row and column of its block. They go row by row."""
        if blocks == (1, 1):
            yield from ((addresses, 0, 0) for addresses in self.items())
            return
        f, first, each = self._f, self._frame.first, blocks.rows * blocks.columns
        down, across = f.variable(first % each // blocks.columns), f.variable(first % blocks.columns)
        left = f.variable(self._frame.last - first)
        for addresses in self.items(each):
            for _ in f.repeat(lambda: (down.get() < blocks.rows) & (left.get() > 0)):
                yield addresses, down.get(), across.get()
                wraps = across.get() + 1 >= blocks.columns
                across.set(select(wraps, 0, across.get() + 1))
                down.set(select(wraps, down.get() + 1, down.get()))
                left.set(left.get() - 1)
            down.set(0)

    def _locate(self, item: Value) -> list[Value]:
        f = self._f
        rest, addresses = f.variable(item), [f.variable(origin) for origin in self._origins]
        for position in f.range(self._rank):
            axis = self._axes + position * (1 + len(addresses)) * WORD
            index = rest.get() % axis.word(0)
            rest.set(rest.get() // axis.word(0))
            for operand, address in enumerate(addresses):
                address.set(address.get() + index * axis.word(1 + operand))
        return [address.get() for address in addresses]
