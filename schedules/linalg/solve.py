"""Triangular solves, A X = alpha B, by substitution in a copy of B that vectors can load.

Wide right sides go in strips of columns: a tile takes off its product with the rows that are solved already,
and finishes in registers. Small narrow ones go with an item of the batch in each lane.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from ...codegen import maths
from ...codegen.builder import Function
from ...codegen.formulas import FORMULAS
from ...codegen.kernel import Frame, Kernel, Launch
from ...codegen.values import Index, Value, ceil_div, choose, maximum, minimum, select
from ...codegen.vectors import Vectors
from ...core.cpus import CPU
from ...core.dtypes import DType
from ..common.matrix import Matrix, either, load_row, pack, padded_row, unpack
from ..common.numbers import Layout, assemble, dynamic, separate
from ..common.problem import Solve, count
from ..common.worklist import Blocks, Worklist, batch_arguments
from ..matmul import shapes
from ..matmul.shapes import PORTS, Tiling
from ..matmul.tile import (
    Accumulators,
    each_tile,
    multiply_panels,
    multiply_step,
    pieces,
    position,
    share,
    tile_count,
    zeros,
)

MOST_IN_LANES = 32  # rows
PANEL_TILES = 8  # whose rows of a transposed A are packed together


class Schedule(NamedTuple):
    n: Index
    columns: Index
    a: Layout
    b: Layout
    x: Layout
    lower: bool
    unit: bool
    scaled: bool
    width: int
    tiling: Tiling | None  # None for an item in each lane
    blocks: Blocks


def _in_lanes(problem: Solve, cpu: CPU) -> bool:
    sides_apart = not (problem.x.by_rows or problem.x.by_columns)
    narrow = problem.columns < Vectors.widest(cpu, problem.dtype).width or sides_apart
    return narrow and max(problem.n, problem.columns) <= MOST_IN_LANES


def strips_together(n: Index, strip_bytes: Index, cpu: CPU) -> Index:
    return maximum(cpu.l2_bytes // 2 // (maximum(n, 1) * strip_bytes), 2)


def scratch_bytes(n: int, dtype: DType, cpu: CPU) -> int:
    """For strips, however many columns there are."""
    strip_bytes = shapes.general_width(cpu) * cpu.vector_bytes
    return max(cpu.l2_bytes // 2, 2 * n * strip_bytes) + PANEL_TILES * 6 * padded_row(n * dtype.itemsize)


def launch(problem: Solve, cpu: CPU, threads: int) -> Launch:
    p, vectors, items = problem, Vectors.widest(cpu, problem.dtype), count(problem.axes)
    cycles = (p.n * vectors.parts / 2 / PORTS + 6) * p.n * ceil_div(p.columns, vectors.width) + 50
    tiling, blocks, scratch = None, 1, p.n * (p.n + p.columns) * cpu.vector_bytes
    if not _in_lanes(p, cpu):
        vectors = vectors.narrowed(p.columns) if p.exact else vectors
        tiling = shapes.general(vectors, p.n, p.columns, p.exact, p.exact, False)
        wanted = 1 if items >= 4 * threads or items % threads == 0 else threads
        blocks = max(1, min(wanted, int(tile_count(tiling.columns)), int(cycles // 8000)))
        scratch = scratch_bytes(p.n, p.dtype, cpu)
    a, b, x = (Layout.of(operand, p.exact) for operand in (p.a, p.b, p.x))
    cut = Blocks(1, dynamic(blocks, p.exact and cycles < 16000))
    flags = p.triangle > 0, p.unit, p.scaled
    schedule, arguments = separate(
        Schedule(
            dynamic(p.n, p.exact), dynamic(p.columns, p.exact), a, b, x, *flags, vectors.width, tiling, cut
        )
    )
    order = tuple(range(3 + p.scaled))
    return Launch(
        Solving(schedule), order, arguments + batch_arguments(p.axes), items * blocks, items * cycles, scratch
    )


@dataclass(frozen=True)
class Solving(Kernel):
    schedule: Schedule

    def summary(self) -> str:
        return (
            f"substitution {'in strips of columns' if self.schedule.tiling else 'with an item in each lane'}"
        )

    def emit(self, f: Function, frame: Frame) -> None:
        s, arguments = assemble(self.schedule, frame.arguments)
        work = Worklist(f, frame, arguments, 3 + s.scaled)
        if s.tiling:
            for addresses, _, block in work.tasks(s.blocks):
                Solver(f, s, addresses, frame.scratch).in_strips(
                    *share(s.tiling.columns, block, s.blocks.columns)
                )
            return
        for starts, length in work.runs():
            for first in f.range(0, length, s.width):
                addresses = [start + first * step for start, step in zip(starts, work.steps, strict=True)]
                Solver(f, s, addresses, frame.scratch).in_lanes(work.steps, minimum(s.width, length - first))


class Solver:
    def __init__(self, f: Function, s: Schedule, addresses: list[Value], scratch: Value) -> None:
        self.f, self.s, self.scratch, self.dtype = f, s, scratch, s.x.dtype
        self.a, self.b, self.x = (
            Matrix(address, *layout) for address, layout in zip(addresses, s[2:5], strict=False)
        )
        self.vectors = Vectors(f.cpu, self.dtype, s.width)
        self.alpha = Matrix(addresses[3], self.dtype, 0, 0) if s.scaled else None

    def _solved(self, right_sides: list[Value], sums: list[Value], diagonal: Value | None) -> list[Value]:
        vectors, multiply = self.vectors, FORMULAS["multiply"]
        if self.alpha:
            alpha = load_row(vectors, self.alpha, vectors.width)
            right_sides = [multiply(vectors, alpha, b) for b in right_sides]
        rests = [b - total for b, total in zip(right_sides, sums, strict=True)]
        if diagonal is None:
            return rests
        if vectors.parts == 1:
            return [rest / diagonal for rest in rests]
        # The reciprocal of a subnormal number would overflow.
        size = maths.intrinsic("fabs", diagonal)
        tiny = maths.at_least(vectors.part(size, 0), vectors.part(size, 1)) < 2.0**-100
        boost, one = choose(tiny, self.f.value(2.0**64, size.type), 1), [1, 0] * vectors.width
        inverse = FORMULAS["divide"](vectors, self.f.vector(diagonal.type, one), diagonal * boost)
        return [multiply(vectors, inverse, rest) * boost for rest in rests]

    def _place(self, done: Index, height: Index) -> tuple[Index, Index]:
        """With so many rows solved: the first of the next rows, and the first of the solved ones."""
        return (done, 0) if self.s.lower else (self.s.n - done - height, self.s.n - done)

    def in_strips(self, first: Index, last: Index) -> None:
        f, s, size = self.f, self.s, self.dtype.itemsize
        assert s.tiling
        rows, columns = s.tiling
        row_bytes = ceil_div(columns[0].size, s.width) * s.width * size
        together = strips_together(s.n, row_bytes, f.cpu)
        for group in f.range(first, last, together):
            end = minimum(group + together, last)

            def strips() -> Iterator[tuple[Matrix, Index, int]]:
                for strip, column, width in each_tile(f, columns, group, end):
                    yield (
                        Matrix.dense(self.scratch + (strip - group) * s.n * row_bytes, self.dtype, row_bytes),
                        column,
                        width,
                    )

            for strip, column, width in strips():
                f.call_shared(
                    pack, self.vectors, self.b.at(0, column), strip, s.n, self._width(column, width)
                )
            for panel in f.range(0, tile_count(rows), PANEL_TILES):
                a = self._rows_of_a(
                    position(rows, panel), position(rows, panel + PANEL_TILES), together * s.n * row_bytes
                )
                for _, done, height in each_tile(f, rows, panel, panel + PANEL_TILES):
                    for strip, _, width in strips():
                        self._tile(a, strip, done, height, width)
            for strip, column, width in strips():
                f.call_shared(
                    unpack, self.vectors, strip, self.x.at(0, column), s.n, self._width(column, width)
                )

    def _width(self, column: Index, width: int) -> Index:
        return width if isinstance(self.s.columns, int) else minimum(width, self.s.columns - column)

    def _rows_of_a(self, done: Index, end: Index, offset: Index) -> Matrix:
        s, size = self.s, self.dtype.itemsize
        if (
            isinstance(s.a.column_stride, int)
            and 0 < abs(s.a.column_stride) * int(s.n) <= self.f.cpu.l1_bytes // 2
        ):
            return self.a
        top, packs = self._place(done, end - done)[0], select(self.a.by_rows, 0, 1) > 0
        left, panel = (
            0 if s.lower else top,
            Matrix.dense(self.scratch + offset, self.dtype, padded_row(s.n * size)),
        )
        for _ in self.f.when(packs):
            self.f.call_shared(pack, self.vectors, self.a.at(top, left), panel, end - done, end)
        return either(packs, panel.at(0 - top, 0 - left), self.a)

    def _tile(self, a: Matrix, strip: Matrix, done: Index, height: int, width: int) -> None:
        vectors, (top, solved) = self.vectors, self._place(done, height)
        loads = [(column, vectors.width) for column, _ in pieces(width, vectors.width)]
        unroll = 4 if height > 3 and vectors.parts == 1 else 1
        sums = multiply_panels(
            self.f, vectors, a.at(top, solved), strip.at(solved, 0), height, loads, done, unroll
        ).get()
        pending = list(range(height))[:: 1 if self.s.lower else -1]
        while pending:
            row = pending.pop(0)
            addresses = [strip.element(top + row, column) for column, _ in loads]
            on_diagonal = a.at(top + row, top + row)._replace(column_stride=0)
            diagonal = None if self.s.unit else load_row(vectors, on_diagonal, vectors.width)
            results = self._solved([address.load(vectors.type) for address in addresses], sums[row], diagonal)
            for address, result in zip(addresses, results, strict=True):
                address.store(result)
            for later in pending:
                (sums[later],) = multiply_step(
                    vectors, [sums[later]], partial(a.at(top + later, top + row).broadcast, vectors), results
                )

    def in_lanes(self, steps: list[Value], items: Index) -> None:
        f, s, vectors, size = self.f, self.s, self.vectors, self.s.width * self.dtype.itemsize
        a = Matrix(self.scratch, self.dtype, s.n * size, size)
        x = Matrix(a.element(s.n, 0), self.dtype, s.columns * size, size)
        a, x = (
            self._move(self.a, steps[0], a, s.n, items, True),
            self._move(self.b, steps[1], x, s.columns, items, True),
        )
        few = isinstance(s.n, int) and s.n <= 8
        for done in range(int(s.n)) if few else f.range(s.n):
            row, solved = self._place(done, 1)
            for column in f.range(s.columns):
                total = Accumulators(f, zeros(f, vectors, 1, 1))
                for step in range(int(solved), int(solved + done)) if few else f.range(solved, solved + done):
                    factor, known = (
                        a.element(row, step).load(vectors.type),
                        x.element(step, column).load(vectors.type),
                    )
                    total.set(
                        multiply_step(
                            vectors, total.get(), lambda _, part: vectors.part(factor, part), [known]
                        )
                    )
                diagonal, address = (
                    None if s.unit else a.element(row, row).load(vectors.type),
                    x.element(row, column),
                )
                address.store(self._solved([address.load(vectors.type)], total.get()[0], diagonal)[0])
        self._move(self.x, steps[2], x, s.columns, items, False)

    def _move(
        self, stack: Matrix, step: Value, lanes: Matrix, columns: Index, items: Index, inwards: bool
    ) -> Matrix:
        """Between some items and a matrix of vectors, which this gives. A dense item moves as one row."""
        f, rows, size = self.f, self.s.n, self.dtype.itemsize
        dense = (
            isinstance(columns, int)
            and isinstance(stack.row_stride, int)
            and stack.row_stride == columns * stack.column_stride
        )
        if dense or columns == 1:
            stack = stack._replace(column_stride=stack.column_stride if dense else stack.row_stride)
            rows, columns = 1, rows * columns
        for row in f.range(rows):
            elements = Matrix(stack.element(row, 0), self.dtype, stack.column_stride, step)
            held = Matrix.dense(lanes.element(row, 0), self.dtype, self.s.width * size)
            for full in f.branch(items >= self.s.width):
                filled = self.s.width if full else items
                mover, source, target = (pack, elements, held) if inwards else (unpack, held, elements)
                f.call_shared(mover, self.vectors, source, target, columns, filled)
        return lanes
