"""One loop nest round the register tile, for every size and layout.

    for each task: a block of rows by a block of columns of one item
      for each `kc` steps of the sum
        pack that block of B into strips `nr` wide, or leave it in place     (stays in L2)
        for each `mr` rows of A, packed or in place                          (stay in L1)
          for each strip: one tile of C

The numbers come from `blocking`. None of them but `kc` changes the order of any sum.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from ..codegen.builder import Function
from ..codegen.kernel import CACHE_LINE, Frame, Kernel
from ..codegen.values import Index, Value, choose, equal, minimum, select
from ..codegen.vectors import Vectors
from .matrix import Matrix, either, pack, write
from .numbers import Layout, assemble
from .tile import Accumulators, Run, each_tile, even_depth, multiply_step, pieces, share, unrolled, zeros
from .worklist import Blocks, Worklist

PACKED_ROWS = 48  # A is packed in this many rows at once, so that a transposed one uses whole cache lines


class Schedule(NamedTuple):
    m: Index
    n: Index
    k: Index
    a: Layout
    b: Layout
    c: Layout
    width: int  # elements in a vector
    nr: int
    rows: tuple[Run, ...]
    columns: tuple[Run, ...]  # when n is late, the last strip may be wider than what is left of C
    kc: Index
    unroll: int
    blocks: Blocks
    pack_a: Index
    pack_b: Index
    strip_bytes: Index  # from one packed strip of B to the next
    a_panel: Index  # where packed A starts in the scratch, after packed B
    a_panel_stride: Index


@dataclass(frozen=True)
class Tiled(Kernel):
    schedule: Schedule

    def summary(self) -> str:
        s = self.schedule
        sizes = "this shape" if isinstance(s.m, int) else "any row count" if isinstance(s.n, int) else "any size"
        return f"{s.rows[0].size}x{s.columns[0].size} tiles for {sizes}"

    def emit(self, f: Function, frame: Frame) -> None:
        schedule, arguments = assemble(self.schedule, frame.arguments)
        work = Worklist(f, frame, arguments, 3)
        for addresses, row_block, column_block in work.tasks(schedule.blocks):
            Task(f, schedule, frame.scratch, addresses).emit(row_block, column_block)


class Task:
    def __init__(self, f: Function, schedule: Schedule, scratch: Value, addresses: list[Value]) -> None:
        self.f, self.s, self.scratch = f, schedule, scratch
        self.a, self.b, self.c = (
            Matrix(address, *layout)
            for address, layout in zip(addresses, (schedule.a, schedule.b, schedule.c), strict=True)
        )
        self.dtype = schedule.c.dtype
        self.vectors = Vectors(f.cpu, self.dtype, schedule.width)
        self.ragged = isinstance(schedule.n, Value)

    def emit(self, row_block: Index, column_block: Index) -> None:
        f, s = self.f, self.s
        first_strip, last_strip = share(s.columns, column_block, s.blocks.columns)
        for start in f.range(0, s.k, s.kc):
            depth = even_depth(s.k, s.kc, start)
            a, b = self.a.at(0, start), self.b.at(start, 0)
            self._pack_b(b, depth, first_strip, last_strip)
            self.packed_start, self.packed_end = f.variable(0), f.variable(0)
            for _, row, height in each_tile(f, s.rows, *share(s.rows, row_block, s.blocks.rows)):
                panel = self._a_panel(a, row, height, depth)
                for strip, column, size in each_tile(f, s.columns, first_strip, last_strip):
                    width = minimum(size, s.n - column) if self.ragged else size
                    strip_of_b = self._b_strip(b.at(0, column), strip - first_strip, width, size)
                    self._tile(panel, strip_of_b, self.c.at(row, column), height, size, width, depth, start)

    def _packed_strip(self, index: Index) -> Matrix:
        s = self.s
        return Matrix.dense(self.scratch + index * s.strip_bytes, self.dtype, s.nr * self.dtype.itemsize)

    def _pack_b(self, b: Matrix, depth: Index, first: Index, last: Index) -> None:
        f, s, vectors = self.f, self.s, self.vectors
        whole = minimum(last, s.n // s.nr)
        # Contiguous rows are read straight across all the strips, which the CPU prefetches well.
        across = (s.pack_b > 0) & b.by_rows
        for _ in f.when(across):
            for row in f.range(depth):
                for strip in f.range(first, whole):
                    source, target = b.known_by_rows().at(row, strip * s.nr), self._packed_strip(strip - first)
                    for column, count in pieces(s.nr, vectors.width):
                        target.element(row, column).store(vectors.load(source.element(0, column), b.dtype, count))
        if self.ragged:  # a last strip of unknown width is always packed, so tiles load whole vectors
            for strip in f.range(select(across | equal(s.pack_b, 0), whole, first), last):
                width = minimum(s.nr, s.n - strip * s.nr)
                target = self._packed_strip(strip - first)
                f.call_shared(pack, vectors, b.at(0, strip * s.nr), target, depth, width)
            return
        for _ in f.when(s.pack_b > 0):
            for strip, column, size in each_tile(f, s.columns, first, last):
                for _ in f.when(equal(select(across, size, 0), 0) | (size < s.nr)):
                    pack(f, vectors, b.at(0, column), self._packed_strip(strip - first), depth, size)

    def _b_strip(self, b: Matrix, index: Index, width: Index, size: int) -> Matrix:
        packs = self.s.pack_b > 0
        return either(packs | (width < self.s.nr) if self.ragged else packs, self._packed_strip(index), b)

    def _a_panel(self, a: Matrix, row: Index, height: int, depth: Index) -> Matrix:
        f, s = self.f, self.s
        panel = Matrix.dense(self.scratch + s.a_panel, self.dtype, s.a_panel_stride)
        for _ in f.when(s.pack_a > 0):
            for _ in f.when(self.packed_end.get() < row + height):
                rows = minimum(PACKED_ROWS, s.m - row)
                f.call_shared(pack, Vectors.widest(f.cpu, self.dtype), a.at(row, 0), panel, rows, depth)
                self.packed_start.set(row)
                self.packed_end.set(row + rows)
        return either(s.pack_a > 0, panel.at(row - self.packed_start.get(), 0), a.at(row, 0))

    def _tile(
        self, a: Matrix, b: Matrix, c: Matrix, height: int, size: int, width: Index, depth: Index, add: Index
    ) -> None:
        f, s, vectors = self.f, self.s, self.vectors
        columns = pieces(size, vectors.width)
        padded = s.pack_b is not None and isinstance(s.pack_b, int) and s.pack_b
        totals = Accumulators(f, zeros(f, vectors, height, len(columns)))
        main = height == s.rows[0].size and size == s.columns[0].size
        for steps in unrolled(f, depth, s.unroll if main else 1):
            tile = totals.get()
            for step in steps:
                b_row = [
                    vectors.load(b.element(step, column), self.dtype, vectors.width if padded else count)
                    for column, count in columns
                ]
                tile = multiply_step(vectors, tile, partial(a.at(0, step).broadcast, vectors), b_row)
            totals.set(tile)

        # A tile that C cannot take as whole vectors goes through a buffer.
        detour = equal(select(c.by_rows, width, 0) < size, 1)
        row_bytes = len(columns) * vectors.width * self.dtype.itemsize
        buffer = Matrix.dense(f.stack(height * row_bytes), self.dtype, row_bytes)
        target = either(detour, buffer, c)
        for _ in f.when(select(detour, 0, add) > 0):
            totals.set(
                [
                    [
                        vectors.load(target.element(row, column), self.dtype, count) + vector
                        for (column, count), vector in zip(columns, sums, strict=True)
                    ]
                    for row, sums in enumerate(totals.get())
                ]
            )
        for row, sums in enumerate(totals.get()):
            for (column, count), vector in zip(columns, sums, strict=True):
                vectors.store(target.element(row, column), vector, count)
        for _ in f.when(detour):
            source = buffer._replace(row_stride=f.value(row_bytes))
            f.call_shared(write, vectors, source, c, f.value(height), f.value(width), add)
