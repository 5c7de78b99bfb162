"""One loop nest round the register tile, for every size and layout.

    for each task: a block of rows by a block of columns of one item
      for each `kc` steps of the sum
        pack that block of B into strips, or leave it in place     (stays in L2)
        for each tile's rows of A, packed or in place              (stay in L1)
          for each strip: one tile of C

The numbers come from `blocking`. None of them but `kc` changes the order of any sum.
"""

from dataclasses import dataclass
from typing import NamedTuple

from ..codegen.builder import Function
from ..codegen.kernel import CACHE_LINE, Frame, Kernel
from ..codegen.values import Index, Value, minimum, select
from ..codegen.vectors import Vectors
from .matrix import Matrix, either, pack, write
from .numbers import Layout, assemble
from .tile import Accumulators, Run, each_tile, even_depth, multiply_panels, pieces, position, share
from .worklist import Blocks, Worklist

PACKED_ROWS = 48  # of A at once, so that packing a transposed A uses whole cache lines
SWEEP_ROWS = 8  # of a row-major B are packed across all strips at once: few streams to read, long runs to write


class Schedule(NamedTuple):
    m: Index
    n: Index
    k: Index
    a: Layout
    b: Layout
    c: Layout
    width: int  # elements in a vector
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
    c_panel: Index | None  # where sums gather in the scratch, if they are too many passes for C itself
    c_panel_stride: Index
    next_b_bytes: Index  # of the next item's B that each tile prefetches
    far_c: bool  # C is unlikely to be in a near cache
    b_ahead: Index  # how far ahead of a streamed B the inner loop prefetches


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
            Task(f, schedule, frame.scratch, addresses, work.steps[1]).emit(row_block, column_block)


class Task:
    def __init__(self, f: Function, schedule: Schedule, scratch: Value, addresses: list[Value], b_step: Value) -> None:
        self.f, self.s, self.scratch, self.dtype = f, schedule, scratch, schedule.c.dtype
        self.a, self.b, self.c = (
            Matrix(address, *layout)
            for address, layout in zip(addresses, (schedule.a, schedule.b, schedule.c), strict=True)
        )
        self.vectors = Vectors(f.cpu, self.dtype, schedule.width)
        self.ragged = isinstance(schedule.n, Value)
        self.next_b = f.variable(self.b.address + b_step)
        self.packed_start, self.packed_end = f.variable(0), f.variable(0)  # the rows of A in its panel

    def emit(self, row_block: Index, column_block: Index) -> None:
        f, s = self.f, self.s
        first, last = share(s.columns, column_block, s.blocks.columns)
        row_tiles = share(s.rows, row_block, s.blocks.rows)
        left = position(s.columns, first)
        sums = self.c
        if s.c_panel is not None:
            sums = Matrix.dense(self.scratch + s.c_panel, self.dtype, s.c_panel_stride).at(0, 0 - left)
        for start in f.range(0, s.k, s.kc):
            depth, a, b = even_depth(s.k, s.kc, start), self.a.at(0, start), self.b.at(start, 0)
            self._pack_b(b, depth, first, last)
            self.packed_end.set(0)
            for _, row, height in each_tile(f, s.rows, *row_tiles):
                panel = self._a_panel(a, row, height, depth)
                for strip, column, size in each_tile(f, s.columns, first, last):
                    width, c = self._width(column, size), sums.at(row, column)
                    packed = (s.pack_b > 0) | (width < size)
                    strip_of_b = either(packed, self._strip(strip - first, size), b.at(0, column))
                    self._prefetch(c, height, size)
                    totals = self._multiply(panel, strip_of_b, height, size, depth)
                    self._store(totals, c, size, width if s.c_panel is None else size, add=start)
        if s.c_panel is not None:
            columns = minimum(position(s.columns, last), s.n) - left
            write(f, self.vectors, sums.at(0, left), self.c.at(0, left), s.m, columns, 0)

    def _width(self, column: Index, size: int) -> Index:
        return minimum(size, self.s.n - column) if self.ragged else size

    def _strip(self, index: Index, size: int) -> Matrix:
        row_bytes = len(pieces(size, self.s.width)) * self.s.width * self.dtype.itemsize
        return Matrix.dense(self.scratch + index * self.s.strip_bytes, self.dtype, row_bytes)

    def _pack_b(self, b: Matrix, depth: Index, first: Index, last: Index) -> None:
        f, s = self.f, self.s
        whole = minimum(last, s.n // s.columns[0].size) if self.ragged else last
        sweep = select(b.by_rows, SWEEP_ROWS, depth)
        for _ in f.when(s.pack_b > 0):
            for row in f.range(0, depth, sweep):
                rows = even_depth(depth, sweep, row) if sweep is not depth else depth
                for strip, column, size in each_tile(f, s.columns[: 1 if self.ragged else None], first, whole):
                    pack(f, self.vectors, b.at(row, column), self._strip(strip - first, size).at(row, 0), rows, size)
        if self.ragged:  # a last strip that is cut short is always packed, so that tiles load whole vectors
            for strip, column, size in each_tile(f, s.columns, whole, last):
                target = self._strip(strip - first, size)
                self._pack_shared(b.at(0, column), target, depth, self._width(column, size))

    def _pack_shared(self, source: Matrix, target: Matrix, rows: Index, columns: Index) -> None:
        target = target._replace(row_stride=self.f.value(target.row_stride))
        self.f.call_shared(pack, Vectors.widest(self.f.cpu, self.dtype), source, target, rows, columns)

    def _a_panel(self, a: Matrix, row: Index, height: int, depth: Index) -> Matrix:
        f, s = self.f, self.s
        panel = Matrix.dense(self.scratch + s.a_panel, self.dtype, s.a_panel_stride)
        for _ in f.when(s.pack_a > 0):
            for _ in f.when(self.packed_end.get() < row + height):
                rows = minimum(PACKED_ROWS, s.m - row)
                self._pack_shared(a.at(row, 0), panel, rows, depth)
                self.packed_start.set(row)
                self.packed_end.set(row + rows)
        return either(s.pack_a > 0, panel.at(row - self.packed_start.get(), 0), a.at(row, 0))

    def _prefetch(self, c: Matrix, height: int, size: int) -> None:
        f, s = self.f, self.s
        if s.far_c:
            row_bytes = size * self.dtype.itemsize
            for row in range(height):
                for offset in range(row_bytes - 1, -1, -CACHE_LINE):
                    (c.element(row, 0) + offset).prefetch()
        start = self.next_b.get()
        for offset in f.range(0, s.next_b_bytes, CACHE_LINE):
            (start + offset).prefetch()
        self.next_b.set(start + s.next_b_bytes)

    def _multiply(self, a: Matrix, b: Matrix, height: int, size: int, depth: Index) -> Accumulators:
        s = self.s
        # Packed strips are padded, which spares the last vector a mask.
        loads = [(column, s.width if s.pack_b is True else count) for column, count in pieces(size, s.width)]
        # Unrolling the tiles at the edges would cost more in compiling than it saves.
        common = size == s.columns[0].size and (height == s.rows[0].size or isinstance(s.m, int))
        unroll = s.unroll if common else min(s.unroll, 2)
        return multiply_panels(self.f, self.vectors, a, b, height, loads, depth, unroll, s.b_ahead)

    def _store(self, totals: Accumulators, c: Matrix, size: int, width: Index, add: Index) -> None:
        f, vectors, columns = self.f, self.vectors, pieces(size, self.s.width)
        height, row_bytes = len(totals.get()), len(columns) * vectors.width * self.dtype.itemsize
        # A tile that C cannot take as it stands goes through a buffer.
        detour = select(c.by_rows, width, 0) < size
        buffer = Matrix.dense(f.stack(height * row_bytes), self.dtype, row_bytes)
        target = either(detour, buffer, c)
        places = [[(target.element(row, column), count) for column, count in columns] for row in range(height)]
        for _ in f.when(select(detour, 0, add) > 0):
            totals.set(
                [
                    [vectors.load(address, self.dtype, count) + total for (address, count), total in zip(*row, strict=True)]
                    for row in zip(places, totals.get(), strict=True)
                ]
            )
        for row in zip(places, totals.get(), strict=True):
            for (address, count), total in zip(*row, strict=True):
                vectors.store(address, total, count)
        for _ in f.when(detour):
            source = buffer._replace(row_stride=f.value(row_bytes))
            f.call_shared(write, vectors, source, c, f.value(height), f.value(width), add)
