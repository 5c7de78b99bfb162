"""A thread for each element: formulas, gathers, and the check of a gather's indices."""

from functools import partial
from typing import NamedTuple

from ...codegen.builder import Function
from ...codegen.formulas import Formula
from ...codegen.grid import Grid
from ...codegen.values import Index, Value
from ...codegen.vectors import Vectors
from ...core.dtypes import DType
from .. import gather
from ..numbers import late, separate
from ..problem import Axis, Gather, Pointwise, count
from .threads import (
    Template,
    blocks_for,
    coordinates,
    element,
    element_axes,
    in_triangle,
    item,
    late_axes,
    located,
    tasks,
)


class Schedule(NamedTuple):
    total: Index
    axes: tuple[Axis, ...]
    dtypes: tuple[DType, ...]
    formula: Formula
    triangle: int = 0
    indexed: tuple[tuple[Index, Index], ...] = ()


def launch(problem: Pointwise | Gather, multiprocessors: int) -> Grid:
    dtypes = tuple(operand.dtype for operand in problem.operands)
    order, axes = tuple(range(len(dtypes))), element_axes(problem, not getattr(problem, "triangle", 0))
    common, blocks = (late(count(axes)), late_axes(axes), dtypes), blocks_for(count(axes), multiprocessors)
    if isinstance(problem, Pointwise):
        schedule, arguments = separate(Schedule(*common, problem.formula, problem.triangle))
        return Grid(Mapping(schedule, len(order)), order, arguments, blocks)
    indexed = tuple((late(size), late(stride)) for size, stride in problem.indexed)
    schedule, arguments = separate(Schedule(*common, Formula(dtypes[:1]), indexed=indexed))
    if len(order) > 1:
        return Grid(Gathering(schedule, len(order)), order, arguments, blocks)
    return Grid(Bounds(schedule, 2), order, arguments, blocks, partial(gather.out_of_range, problem))


class Mapping(Template[Schedule]):
    family = "pointwise"

    def summary(self) -> str:
        return "a thread for each element"

    def body(self, f: Function, s: Schedule, addresses: list[Value]) -> None:
        vectors = Vectors(f.cpu, s.dtypes[-1], 1)
        for index in tasks(f, s.total):
            position = coordinates(s.axes, index)
            *sources, target = located(s.axes, addresses, position)
            for _ in f.when(not s.triangle or in_triangle(s.triangle, *position[-2:])):
                vectors.store(target, s.formula.evaluate(vectors, [*map(element, sources, s.dtypes)]), 1)


class Gathering(Template[Schedule]):
    family = "gather"

    def summary(self) -> str:
        return "a thread for each element"

    def body(self, f: Function, s: Schedule, addresses: list[Value]) -> None:
        for index in tasks(f, s.total):
            source, *indices, target = item(s.axes, addresses, index)
            for address, dtype, (size, stride) in zip(indices, s.dtypes[1:], s.indexed, strict=False):
                # A failed check stops nothing here, and an empty axis has no element to clip to.
                for _ in f.when(size < 1):
                    f.finish()
                source += gather.clipped(gather.read_index(address, dtype), size) * stride
            Vectors(f.cpu, s.dtypes[-1], 1).store(target, element(source, s.dtypes[0]), 1)


class Bounds(Template[Schedule]):
    family = "gather"

    def summary(self) -> str:
        return "checks each index"

    def body(self, f: Function, s: Schedule, addresses: list[Value]) -> None:
        for index in tasks(f, s.total):
            (address,) = item(s.axes, addresses[:1], index)
            for status in gather.faults(address, s.dtypes[0], s.indexed[0][0]):
                addresses[1].store(status)
