"""A thread for each element: formulas, gathers, and the check of a gather's indices."""

from functools import partial
from typing import NamedTuple

from ...codegen.builder import Function
from ...codegen.formulas import Formula
from ...codegen.grid import Grid
from ...codegen.ptx import CHUNK
from ...codegen.values import Index, Value
from ...codegen.vectors import Vectors
from ...core.dtypes import DType
from ...core.gpus import GPU
from ..common.numbers import dynamic, separate
from ..common.problem import Axis, Gather, Pointwise, count
from ..indexing import gather
from .threads import (
    Template,
    blocks_for,
    coordinates,
    dynamic_axes,
    element,
    element_axes,
    in_triangle,
    item,
    load_chunk,
    located,
    store_chunk,
    tasks,
)

_WIDEST = 8
_COSTLY_CYCLES = 100  # such a formula is limited by its arithmetic, and slow to compile


class Schedule(NamedTuple):
    total: Index
    axes: tuple[Axis, ...]
    dtypes: tuple[DType, ...]
    formula: Formula
    triangle: int = 0
    indexed: tuple[tuple[Index, Index], ...] = ()
    width: int = 1  # of the neighbours that a thread takes together
    contiguous: tuple[bool, ...] = ()  # which operands have that many, and not one for all


def launch(problem: Pointwise | Gather, gpu: GPU) -> Grid:
    dtypes = tuple(operand.dtype for operand in problem.operands)
    order, axes = tuple(range(len(dtypes))), element_axes(problem, not getattr(problem, "triangle", 0))
    width = _width(problem, axes[-1]) if isinstance(problem, Pointwise) else 1
    extent, strides = axes[-1]
    axes = (*axes[:-1], Axis(extent // width, tuple(stride * width for stride in strides)))
    common, blocks = (dynamic(count(axes)), dynamic_axes(axes), dtypes), blocks_for(count(axes), gpu)
    if isinstance(problem, Pointwise):
        contiguous = tuple(width > 1 and stride > 0 for stride in strides)
        schedule, arguments = separate(
            Schedule(*common, problem.formula, problem.triangle, (), width, contiguous)
        )
        return Grid(Mapping(schedule, len(order)), order, arguments, blocks)
    indexed = tuple((dynamic(size), dynamic(stride)) for size, stride in problem.indexed)
    schedule, arguments = separate(Schedule(*common, Formula(dtypes[:1]), indexed=indexed))
    if len(order) > 1:
        return Grid(Gathering(schedule, len(order)), order, arguments, blocks)
    return Grid(Bounds(schedule, 2), order, arguments, blocks, partial(gather.out_of_range, problem))


def _width(problem: Pointwise, innermost: Axis) -> int:
    """Memory runs at its full speed only for wide accesses."""
    dtypes = [operand.dtype for operand in problem.operands]
    width = min(CHUNK // max(dtype.itemsize for dtype in dtypes), _WIDEST)
    steps_on = all(stride in (0, x.itemsize) for stride, x in zip(innermost.strides, dtypes, strict=True))
    is_plain = not problem.triangle and all(dtype.kind != "b" for dtype in dtypes)
    is_cheap = problem.formula.cycles < _COSTLY_CYCLES
    return width if steps_on and is_plain and is_cheap and not innermost.extent % width else 1


class Mapping(Template[Schedule]):
    @property
    def family(self) -> str:
        return "wide pointwise" if self.schedule.width > 1 else "pointwise"

    def summary(self) -> str:
        width = self.schedule.width
        return f"a thread for each {width} elements" if width > 1 else "a thread for each element"

    def body(self, f: Function, s: Schedule, addresses: list[Value]) -> None:
        vectors = Vectors(f.cpu, s.dtypes[-1], s.width)

        def read(address: Value, dtype: DType, is_contiguous: bool) -> Value:
            own = vectors._replace(dtype=dtype)
            if is_contiguous:
                return load_chunk(own, address, dtype)
            return own.pick(element(address, dtype), [0] * s.width)

        for index in tasks(f, s.total):
            position = coordinates(s.axes, index)
            *sources, target = located(s.axes, addresses, position)
            for _ in f.when(not s.triangle or in_triangle(s.triangle, *position[-2:])):
                result = s.formula.evaluate(
                    vectors, [*map(read, sources, s.dtypes, s.contiguous, strict=False)]
                )
                if s.width > 1:
                    store_chunk(vectors, target, result)
                else:
                    vectors.store(target, result, 1)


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
