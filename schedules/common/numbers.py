"""The numbers that shape a kernel, each either built into its code or passed when it runs.

A template keeps its numbers in nested named tuples. The rule that computes them marks some as `Dynamic`.
The template then sees ints for the rest and run-time values for those, and need not care which.
"""

import itertools
from typing import Any, NamedTuple

from ...codegen.builder import map_leaves
from ...codegen.values import WORD, Index, Value
from ...core.dtypes import DType
from .problem import Operand


class Dynamic(int):
    """A number that is passed when the kernel runs."""


def dynamic[Size: (int, Index)](number: Size, unless: bool = False) -> Size:
    """A rule that runs in generated code has run-time values already."""
    return number if unless or isinstance(number, Value) else Dynamic(number)


def separate[Numbers: tuple[Any, ...]](numbers: Numbers) -> tuple[Numbers, tuple[int, ...]]:
    """The numbers with a hole for each dynamic one, and the dynamic ones."""
    passed: list[int] = []

    def take(number: Dynamic) -> object:
        passed.append(int(number))
        return ...

    return map_leaves(numbers, Dynamic, take), tuple(passed)


def assemble[Numbers: tuple[Any, ...]](numbers: Numbers, arguments: Value) -> tuple[Numbers, Value]:
    """The numbers with their holes filled from a kernel's arguments, and the arguments that are left."""
    positions = itertools.count()
    filled = map_leaves(numbers, type(...), lambda _: arguments.word(next(positions)))
    return filled, arguments + next(positions) * WORD


class Layout(NamedTuple):
    dtype: DType
    row_stride: Index
    column_stride: Index

    @staticmethod
    def of(operand: Operand, fixed: bool) -> Layout:
        return Layout(
            operand.dtype, dynamic(operand.row_stride, fixed), dynamic(operand.column_stride, fixed)
        )

    @staticmethod
    def by_kind(operand: Operand, fixed: bool) -> Layout:
        """Even where strides are not fixed, steps of 0, 1 and 2 elements get code of their own."""
        size = operand.dtype.itemsize
        kind_known = fixed or operand.column_stride in (0, size, 2 * size)
        return Layout(
            operand.dtype, dynamic(operand.row_stride, fixed), dynamic(operand.column_stride, kind_known)
        )
