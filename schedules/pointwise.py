"""Applies a formula to strided matrices: as a kernel of its own, and as the epilogue of others."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..codegen.builder import Function
from ..codegen.formulas import Formula
from ..codegen.kernel import CACHE_LINE, Frame, Kernel, Launch
from ..codegen.values import I64, Index, Size, Value, ceil_div, maximum, minimum, select
from ..codegen.vectors import GRANULE_BYTES, Vectors
from ..core.cpus import CPU
from .matrix import Matrix, load_row, spans, store_row, transpose
from .numbers import Layout, assemble, late, separate
from .problem import Operand, Pointwise, count
from .worklist import Blocks, Worklist, batch_arguments

TASK_ELEMENTS = 4096
SIDE = math.isqrt(TASK_ELEMENTS)
_BLOCK_BYTES = 8 * (TASK_ELEMENTS + SIDE)
UNROLLED_ROWS = 32
LONG_ROW_BYTES = 2048
TASKS_PER_THREAD = 4


class Expression(NamedTuple):
    """A formula in generated code, with its inputs' matrices. The first may come as a vector instead."""

    formula: Formula
    inputs: tuple[Matrix, ...]

    def at(self, row: Index, column: Index) -> "Expression":
        return self._replace(inputs=tuple(matrix.at(row, column) for matrix in self.inputs))

    def compute(self, vectors: Vectors, count: Index, *first: Value) -> Value:
        """The start of the first row."""
        loaded = (load_row(vectors._replace(dtype=matrix.dtype), matrix, count) for matrix in self.inputs)
        return self.formula.evaluate(vectors, [*first, *loaded])

    def after(self, first: Matrix) -> "Expression":
        return self._replace(inputs=(first, *self.inputs))


class Fused(NamedTuple):
    """An expression's part of a schedule."""

    formula: Formula
    layouts: tuple[Layout, ...]

    @staticmethod
    def of(formula: Formula, operands: Sequence[Operand], fixed: bool = False) -> "Fused":
        return Fused(formula, tuple(Layout.by_kind(operand, fixed and operand.fixed) for operand in operands))

    def bind(self, addresses: Sequence[Value]) -> Expression:
        pairs = zip(addresses, self.layouts, strict=True)
        return Expression(self.formula, tuple(Matrix(address, *layout) for address, layout in pairs))


def _vectors_for(cpu: CPU, formula: Formula, target: Matrix, columns: Index, scatters: bool) -> Vectors:
    """Several registers wide, so that the steps of a long formula overlap."""
    width = cpu.vector_bytes // formula.itemsize * (4 if 8 <= formula.cycles < 100 else 2)
    vectors = Vectors(cpu, target.dtype, width if target.by_rows is True else 4 if scatters else 1)
    return vectors.narrowed(columns) if isinstance(columns, int) else vectors


def apply(
    f: Function, expression: Expression, target: Matrix, rows: Index, columns: Index, long: bool = False
) -> None:
    """Rows that may be `long` take more code, for a loop that is unrolled and stores whole cache lines."""
    vectors = _vectors_for(f.cpu, expression.formula, target, columns, long)
    long = long and target.by_rows is True and expression.formula.cycles < 8
    for row in f.range(rows):
        line, results = expression.at(row, 0), target.at(row, 0)
        # LLVM cannot know that the stores leave these alone.
        held = [
            load_row(vectors._replace(dtype=x.dtype), x, 1) if x.column_stride == 0 else None
            for x in line.inputs
        ]

        def run(start: Index, length: Index, unroll: int = 1) -> None:
            for first, filled in spans(f, length, vectors.width, unroll):
                inputs = zip(line.at(0, start + first).inputs, held, strict=True)
                loaded = [
                    load_row(vectors._replace(dtype=x.dtype), x, filled) if known is None else known
                    for x, known in inputs
                ]
                store_row(
                    vectors, results.at(0, start + first), line.formula.evaluate(vectors, loaded), filled
                )

        if not long:
            run(0, columns)
            continue
        size, step = target.dtype.itemsize, 2 * vectors.width
        misaligned = (0 - results.address.cast("ptrtoint", I64)) & CACHE_LINE - 1
        head = select(columns * size >= LONG_ROW_BYTES, misaligned // size, 0)
        tail = columns - (columns - head) % step
        for end in f.range(select(head > 0, 0, 1), 2):
            run(select(end > 0, tail, 0), select(end > 0, columns - tail, head))
        for start in f.range(head, tail, step):
            run(start, step, 2)


def apply_to_triangle(
    f: Function,
    expression: Expression,
    target: Matrix,
    rows: Index,
    columns: Index,
    triangle: int,
    diagonal: Index,
) -> None:
    """Or to all of it, if `triangle` is 0. The first row meets the diagonal in column `diagonal`."""
    if not triangle:
        apply(f, expression, target, rows, columns)
        return
    known = (
        isinstance(rows, int)
        and isinstance(columns, int)
        and isinstance(diagonal, int)
        and rows <= UNROLLED_ROWS
    )
    for row in range(int(rows)) if known else f.range(rows):
        first, last = triangle_span(triangle, row + diagonal, columns)
        for _ in f.when(first < last):
            apply(f, expression.at(row, first), target.at(row, first), 1, last - first)


def triangle_span(triangle: int, diagonal: Size, columns: Size) -> tuple[Size, Size]:
    """Where a row that meets the diagonal in this column starts and ends."""
    return maximum(diagonal, 0) if triangle < 0 else 0, minimum(
        diagonal + 1, columns
    ) if triangle > 0 else columns


class Cut(NamedTuple):
    """A matrix as tasks of about equal size."""

    rows: Index
    columns: Index
    height: Index
    width: Index
    blocks: Blocks

    @staticmethod
    def of(rows: int, columns: int, width: int, elements: int = TASK_ELEMENTS, fixed: bool = False) -> "Cut":
        """Blocks are `width` wide, and as tall as it takes to hold so many elements."""
        height = ceil_div(elements, width)
        blocks = Blocks(late(ceil_div(rows, height), fixed), late(ceil_div(columns, width), fixed))
        return Cut(late(rows, fixed), late(columns, fixed), late(height, fixed), late(width, fixed), blocks)

    @property
    def tasks(self) -> int:
        return int(self.blocks.rows) * int(self.blocks.columns)

    def block(self, down: Index, across: Index) -> tuple[Index, Index, Index, Index]:
        """Its first row and column, and how many it has of each."""
        row, column = down * self.height, 0 if self.blocks.columns == 1 else across * self.width
        return row, column, minimum(self.height, self.rows - row), minimum(self.width, self.columns - column)


class Schedule(NamedTuple):
    cut: Cut
    fused: Fused
    target: Layout
    triangle: int
    crossed: tuple[int, ...]  # the inputs whose blocks are first transposed into the scratch


def cycles(formula: Formula, elements: int, cpu: CPU) -> float:
    return elements * formula.itemsize / cpu.vector_bytes * (1 + formula.cycles)


def launch(problem: Pointwise, cpu: CPU, threads: int) -> Launch:
    *sources, target = problem.operands
    rows, columns, fixed = problem.rows, problem.columns, problem.exact
    # Square blocks use each cache line of a transposed operand in full.
    transposes = any(abs(source.row_stride) < CACHE_LINE <= abs(source.column_stride) for source in sources)
    crossed = tuple(
        index
        for index, x in enumerate(sources)
        if x.by_columns and abs(x.column_stride) > x.dtype.itemsize and target.by_rows and not fixed
        if min(rows, columns) >= GRANULE_BYTES // x.dtype.itemsize > 1
    )
    elements = max(TASK_ELEMENTS, count(problem.axes) * rows * columns // (threads * TASKS_PER_THREAD) & -64)
    elements = TASK_ELEMENTS if fixed or transposes or crossed else elements
    cut = Cut.of(rows, columns, min(columns, SIDE if transposes or crossed else elements), elements, fixed)
    fused = Fused.of(problem.formula, sources, fixed)
    schedule, arguments = separate(
        Schedule(cut, fused, Layout.by_kind(target, fixed), problem.triangle, crossed)
    )
    scratch = len(crossed) * _BLOCK_BYTES
    items, order = count(problem.axes), tuple(range(len(problem.operands)))
    cost = cycles(problem.formula, items * rows * columns, cpu) + items * rows * 4
    return Launch(
        Mapping(schedule), order, arguments + batch_arguments(problem.axes), items * cut.tasks, cost, scratch
    )


@dataclass(frozen=True)
class Mapping(Kernel):
    schedule: Schedule

    def summary(self) -> str:
        return "one vectorised pass" if self.schedule.fused.formula.steps else "strided copy"

    def emit(self, f: Function, frame: Frame) -> None:
        s, arguments = assemble(self.schedule, frame.arguments)
        for addresses, down, across in Worklist(f, frame, arguments, len(s.fused.layouts) + 1).tasks(
            s.cut.blocks
        ):
            _task(f, s, addresses, frame.scratch, down, across)

    def emit_item(self, f: Function, addresses: list[Value], scratch: Value) -> None:
        _task(f, self.schedule, addresses, scratch, 0, 0)


def _task(
    f: Function, s: Schedule, addresses: list[Value], scratch: Value, down: Index, across: Index
) -> None:
    row, column, rows, columns = s.cut.block(down, across)
    target = Matrix(addresses[-1], *s.target).at(row, column)
    expression = s.fused.bind(addresses[:-1]).at(row, column)
    inputs = list(expression.inputs)
    for number, index in enumerate(s.crossed):
        source, bits = inputs[index], np.dtype(f"u{inputs[index].dtype.itemsize}")
        block = Matrix.dense(scratch + number * _BLOCK_BYTES, bits, s.cut.width * bits.itemsize)
        transpose(f, source._replace(dtype=bits, row_stride=bits.itemsize), block, rows, columns)
        inputs[index] = block._replace(dtype=source.dtype)
    expression = expression._replace(inputs=tuple(inputs))
    if s.triangle:
        apply_to_triangle(f, expression, target, rows, columns, s.triangle, row - column)
    else:
        apply(f, expression, target, rows, columns, long=isinstance(columns, Value))
