"""Triangular solves by substitution, with a thread for each column of each right side."""

from typing import NamedTuple

from ...codegen.builder import Function
from ...codegen.formulas import FORMULAS
from ...codegen.grid import Grid
from ...codegen.values import Index, Value
from ...codegen.vectors import Vectors
from ...core.gpus import GPU
from ..common.matrix import Matrix
from ..common.numbers import Layout, dynamic, separate
from ..common.problem import Axis, Solve, count
from .threads import Template, blocks_for, dynamic_axes, element, item, multiply_add, tasks


class Schedule(NamedTuple):
    n: Index
    columns: Index
    total: Index
    layouts: tuple[Layout, ...]
    axes: tuple[Axis, ...]
    lower: bool
    unit: bool


def launch(problem: Solve, gpu: GPU) -> Grid:
    total, order = count(problem.axes) * problem.columns, tuple(range(3 + problem.scaled))
    layouts = tuple(Layout.of(operand, False) for operand in (problem.a, problem.b, problem.x))
    sizes = dynamic(problem.n), dynamic(problem.columns), dynamic(total)
    schedule, arguments = separate(
        Schedule(*sizes, layouts, dynamic_axes(problem.axes), problem.triangle > 0, problem.unit)
    )
    return Grid(Substitution(schedule, len(order)), order, arguments, blocks_for(total, gpu))


class Substitution(Template[Schedule]):
    family = "solve"

    def summary(self) -> str:
        return "a thread for each column"

    def body(self, f: Function, s: Schedule, addresses: list[Value]) -> None:
        vectors = Vectors(f.cpu, s.layouts[-1].dtype, 1)

        def read(address: Value) -> Value:
            return element(address, vectors.dtype)

        for index in tasks(f, s.total):
            column, here = index % s.columns, item(s.axes, addresses, index // s.columns)
            a, b, x = (Matrix(address, *layout) for address, layout in zip(here, s.layouts, strict=False))
            for step in f.range(s.n):
                row, total = step if s.lower else s.n - 1 - step, f.variable(f.value(0, vectors.type))
                for known in f.range(row) if s.lower else f.range(row + 1, s.n):
                    factors = read(a.element(row, known)), read(x.element(known, column))
                    total.set(multiply_add(vectors, *factors, total.get()))
                side = read(b.element(row, column))
                rest = (
                    FORMULAS["multiply"](vectors, read(here[3]), side) if here[3:] else side
                ) - total.get()
                solved = rest if s.unit else FORMULAS["divide"](vectors, rest, read(a.element(row, row)))
                vectors.store(x.element(row, column), solved, 1)
