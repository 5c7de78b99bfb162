"""Applies a formula to strided matrices: as a kernel of its own, and as the epilogue of others."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...codegen.builder import Function
from ...codegen.formulas import Formula
from ...codegen.kernel import CACHE_LINE, Frame, Kernel, Launch
from ...codegen.values import I64, Index, Value, ceil_div, choose, equal, maximum, minimum
from ...codegen.vectors import GRANULE_BYTES, Vectors
from ...core.cpus import CPU
from ..common.matrix import Matrix, load_row, spans, store_row, transpose
from ..common.numbers import Layout, assemble, dynamic, separate
from ..common.problem import Operand, Pointwise, count
from ..common.worklist import Blocks, Worklist, batch_arguments

TASK_ELEMENTS = 4096
SIDE = math.isqrt(TASK_ELEMENTS)
_BLOCK_BYTES = 8 * (TASK_ELEMENTS + SIDE)
UNROLLED_ROWS = 32
LONG_ROW_BYTES = 2048
TASKS_PER_THREAD = 4
GATHERED = 8  # elements in a vector
UNCACHED_BYTES = 34 * 2**20  # of arrays, which push a job's own results out of the last cache


class Expression(NamedTuple):
    """A formula in generated code, with its inputs' matrices. The first may come as a vector instead."""

    formula: Formula
    inputs: tuple[Matrix, ...]

    def at(self, row: Index, column: Index) -> Expression:
        return self._replace(inputs=tuple(matrix.at(row, column) for matrix in self.inputs))

    def compute(self, vectors: Vectors, count: Index, *first: Value) -> Value:
        """The start of the first row."""
        loaded = (load_row(vectors._replace(dtype=matrix.dtype), matrix, count) for matrix in self.inputs)
        return self.formula.evaluate(vectors, [*first, *loaded])

    def after(self, first: Matrix) -> Expression:
        return self._replace(inputs=(first, *self.inputs))


class Fused(NamedTuple):
    """An expression's part of a schedule."""

    formula: Formula
    layouts: tuple[Layout, ...]

    @staticmethod
    def of(formula: Formula, operands: Sequence[Operand], fixed: bool = False) -> Fused:
        return Fused(formula, tuple(Layout.by_kind(operand, fixed and operand.fixed) for operand in operands))

    def bind(self, addresses: Sequence[Value]) -> Expression:
        pairs = zip(addresses, self.layouts, strict=True)
        return Expression(self.formula, tuple(Matrix(address, *layout) for address, layout in pairs))


def _vectors_for(cpu: CPU, expression: Expression, target: Matrix, columns: Index, scatters: bool) -> Vectors:
    """Several registers wide, so that the steps of a long formula overlap."""
    cycles, register = expression.formula.cycles, cpu.vector_bytes // expression.formula.itemsize
    width = register * (4 if 8 <= cycles < 100 else 2)
    if any(isinstance(x.column_stride, Value) for x in expression.inputs):  # gathering takes most of the time
        width = min(width, GATHERED) if cycles < 8 else register
    vectors = Vectors(cpu, target.dtype, width if target.by_rows is True else 4 if scatters else 1)
    return vectors.narrowed(columns) if isinstance(columns, int) else vectors


def apply(
    f: Function,
    expression: Expression,
    target: Matrix,
    rows: Index,
    columns: Index,
    long: bool = False,
    past_caches: bool = False,
) -> None:
    """Rows that may be `long` take more code, for a loop that is unrolled and stores whole cache lines."""
    wide = _vectors_for(f.cpu, expression, target, columns, long)
    for index in f.range(rows):
        row = Row(f, wide, expression.at(index, 0), target.at(index, 0))
        if isinstance(columns, int) or wide.width == 1:
            for column, filled in spans(f, columns, wide.width):
                row.put(wide, column, filled)
        elif long and target.by_rows is True:
            row.put_long(columns, past_caches)
        else:
            whole = columns - columns % wide.width
            for column in f.range(0, whole, wide.width):
                row.put(wide, column, wide.width)
            row.put_ragged(whole, columns)


class Row:
    """One row of an expression, and where it goes."""

    def __init__(self, f: Function, wide: Vectors, expression: Expression, target: Matrix) -> None:
        self.f, self.wide, self.expression, self.target = f, wide, expression, target
        # LLVM cannot know that the stores leave these alone.
        self._held = [
            load_row(wide._replace(dtype=x.dtype), x, 1) if x.column_stride == 0 else None
            for x in expression.inputs
        ]

    def _compute(self, vectors: Vectors, column: Index, filled: Index) -> Value:
        loaded = []
        for x, held in zip(self.expression.at(0, column).inputs, self._held, strict=True):
            own = vectors._replace(dtype=x.dtype)
            loaded.append(load_row(own, x, filled) if held is None else own.pick(held, range(own.width)))
        return self.expression.formula.evaluate(vectors, loaded)

    def put(self, vectors: Vectors, column: Index, filled: Index) -> None:
        store_row(vectors, self.target.at(0, column), self._compute(vectors, column, filled), filled)

    def put_ragged(self, start: Index, stop: Index) -> None:
        """A register at a time, so that a short stretch costs little."""
        narrow = self.wide.narrowed(self.f.cpu.vector_bytes // self.expression.formula.itemsize)
        for column in self.f.range(start, stop, narrow.width):
            self.put(narrow, column, minimum(stop - column, narrow.width))

    def put_long(self, columns: Value, past_caches: bool) -> None:
        f, wide, size = self.f, self.wide, self.target.dtype.itemsize
        step = max(
            wide.width * (2 if self.expression.formula.cycles < 8 else 1), past_caches * CACHE_LINE // size
        )
        gap = (0 - self.target.address.cast("ptrtoint", I64)) & CACHE_LINE - 1
        head = choose(columns * size >= LONG_ROW_BYTES, gap // size, 0)
        tail = columns - (columns - head) % step
        self.put_ragged(0, head)
        for streaming in f.branch(past_caches and equal(head * size, gap)):
            for start in f.range(head, tail, step):
                for column in (start + offset for offset in range(0, step, wide.width)):
                    if streaming:
                        wide.stream(self.target.element(0, column), self._compute(wide, column, wide.width))
                    else:
                        self.put(wide, column, wide.width)
        self.put_ragged(tail, columns)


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


def triangle_span[Size: (int, Index)](triangle: int, diagonal: Size, columns: Size) -> tuple[Size, Size]:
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
    def of(rows: int, columns: int, width: int, elements: int = TASK_ELEMENTS, fixed: bool = False) -> Cut:
        """Blocks are `width` wide, and as tall as it takes to hold so many elements."""
        height = ceil_div(elements, width)
        blocks = Blocks(dynamic(ceil_div(rows, height), fixed), dynamic(ceil_div(columns, width), fixed))
        return Cut(
            dynamic(rows, fixed),
            dynamic(columns, fixed),
            dynamic(height, fixed),
            dynamic(width, fixed),
            blocks,
        )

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
    past_caches: bool  # its results go straight to memory, which spares reading their old values


def cycles(formula: Formula, elements: int, cpu: CPU) -> float:
    return elements * formula.itemsize / cpu.datapath_bytes * (1 + formula.cycles)


def _footprint(problem: Pointwise) -> int:
    """The bytes of its operands, with each element of a broadcast one counted once."""
    total = 0
    for index, x in enumerate(problem.operands):
        sides = [(problem.rows, x.row_stride), (problem.columns, x.column_stride)]
        sides += ((extent, strides[index]) for extent, strides in problem.axes)
        total += x.dtype.itemsize * math.prod(extent for extent, stride in sides if stride)
    return total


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
    items, order = count(problem.axes), tuple(range(len(problem.operands)))
    far = _footprint(problem) >= UNCACHED_BYTES and not (transposes or crossed)
    schedule, arguments = separate(
        Schedule(cut, fused, Layout.by_kind(target, fixed), problem.triangle, crossed, far)
    )
    scratch = len(crossed) * _BLOCK_BYTES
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
        apply(f, expression, target, rows, columns, isinstance(columns, Value), s.past_caches)
