"""One loop nest round the register tile, for every size and layout.

    for each task: a block of rows by a block of columns of one item
      for each `kc` steps of the sum
        for each panel of rows: pack that much of A, or leave it in place
          for each group of strips: pack that much of B, or leave it in place     (stays in L2)
            for each tile's rows of A                                             (stay in L1)
              for each strip: one tile of C

The numbers come from `blocking`. None of them but `kc` changes the order of any sum.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ..codegen.builder import Function
from ..codegen.kernel import CACHE_LINE, Frame, Kernel
from ..codegen.values import Index, Value, equal, maximum, minimum, select
from ..codegen.vectors import Vectors
from . import pointwise
from .matrix import Matrix, either, load_row, pack, write
from .numbers import Layout, assemble
from .pointwise import Expression, Fused
from .tile import (
    Accumulators,
    Run,
    Span,
    Stream,
    each_tile,
    even_depth,
    multiply_panels,
    pieces,
    position,
    share,
)
from .worklist import Blocks, Worklist

SWEEP_ROWS = (
    8  # of a row-major B are packed across all strips at once: few streams to read, long runs to write
)


SHORT_EPILOGUE = 4  # cycles for each vector


class Scratch(NamedTuple):
    """Offsets and strides in a thread's scratch, which starts with the packed strips of B."""

    strip_bytes: Index
    a_panel: Index
    a_stride: Index
    # Where sums gather when `kc` is short: threads that took turns at a cache line of C would crawl.
    c_panel: Index | None
    c_stride: Index


class Prefetching(NamedTuple):
    next_b_bytes: Index  # of the next item's B, by each tile
    c: bool  # each tile's part of C, as the tile starts
    b_ahead: Index  # a streamed B, so many bytes ahead, by the inner loop
    next_block: bool = False  # of a prepacked B, by the inner loop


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
    panel_tiles: Index | None  # rows of tiles in a panel, and strips in a group; None for all of the task's
    group_strips: Index | None
    pack_a: Index
    pack_b: Index
    scratch: Scratch
    prefetching: Prefetching
    epilogue: Fused | None
    prepacked: int  # if not 0, B is already in strips of so many columns, each with all of k


@dataclass(frozen=True)
class Tiled(Kernel):
    schedule: Schedule

    def summary(self) -> str:
        s = self.schedule
        sizes = (
            "this shape" if isinstance(s.m, int) else "any row count" if isinstance(s.n, int) else "any size"
        )
        return f"{s.rows[0].size}x{s.columns[0].size} tiles for {sizes}"

    def emit(self, f: Function, frame: Frame) -> None:
        schedule, arguments = assemble(self.schedule, frame.arguments)
        work = Worklist(f, frame, arguments, 3 + (len(schedule.epilogue.layouts) if schedule.epilogue else 0))
        for addresses, row_block, column_block in work.tasks(schedule.blocks):
            Task(f, schedule, frame.scratch, addresses, work.steps[1]).emit(row_block, column_block)

    def emit_item(self, f: Function, addresses: list[Value], scratch: Value) -> None:
        schedule = self.schedule._replace(prefetching=Prefetching(0, False, 0))
        Task(f, schedule, scratch, addresses, 0).emit(0, 0)


class Task:
    def __init__(
        self, f: Function, s: Schedule, scratch: Value, addresses: list[Value], b_step: Index
    ) -> None:
        self.f, self.s, self.scratch, self.dtype = f, s, scratch, s.c.dtype
        self.a, self.b, self.c = (
            Matrix(addresses[0], *s.a),
            Matrix(addresses[1], *s.b),
            Matrix(addresses[2], *s.c),
        )
        self.vectors = Vectors(f.cpu, self.dtype, s.width)
        self.ragged = isinstance(s.n, Value)
        self.next_b = f.variable(self.b.address + b_step)
        self.epilogue = s.epilogue and s.epilogue.bind(addresses[3:])
        # A short epilogue runs on the tile in registers. A long one runs on each row of tiles while that is
        # in L1, so that its code is not repeated for every vector of every shape of tile.
        whole_tiles = self.c.by_rows is True and not self.ragged and s.scratch.c_panel is None
        self.in_registers = bool(
            self.epilogue and whole_tiles and self.epilogue.formula.cycles <= SHORT_EPILOGUE
        )

    def emit(self, row_block: Index, column_block: Index) -> None:
        f, s = self.f, self.s
        row_tiles = share(s.rows, row_block, s.blocks.rows)
        strips = share(s.columns, column_block, s.blocks.columns)
        left, sums = position(s.columns, strips[0]), self.c
        if s.scratch.c_panel is not None:
            sums = Matrix.dense(self.scratch + s.scratch.c_panel, self.dtype, s.scratch.c_stride)
            sums = sums.at(0, 0 - left)
        for start in f.range(0, s.k, s.kc):
            depth = even_depth(s.k, s.kc, start)
            for panel in _batches(f, row_tiles, s.panel_tiles):
                a = self._pack_a(self.a.at(0, start), depth, *panel)
                for group in _batches(f, strips, s.group_strips):
                    # A task's only group is still packed from the panel before.
                    only = equal(group[1] - group[0], strips[1] - strips[0])
                    for _ in f.when(s.panel_tiles is None or equal((panel[0] > row_tiles[0]) & only, 0)):
                        self._pack_b(self.b.at(start, 0), depth, *group)
                    self._tiles(a, sums, panel, group, start, depth)
        if s.scratch.c_panel is not None:
            write(f, self.vectors, sums.at(0, left), self.c.at(0, left), s.m, self._columns(strips), 0)
            self._apply_epilogue(0, s.m, strips)

    def _columns(self, strips: Span) -> Index:
        return minimum(position(self.s.columns, strips[1]), self.s.n) - position(self.s.columns, strips[0])

    def _tiles(self, a: Matrix, sums: Matrix, panel: Span, group: Span, start: Index, depth: Index) -> None:
        f, s = self.f, self.s
        last = start + depth >= s.k
        for tile, row, height in each_tile(f, s.rows, *panel):
            for strip, column, size in each_tile(f, s.columns, *group):
                width, c = self._width(column, size), sums.at(row, column)
                self._prefetch(c, height, size)
                b = self._b_strip(start, column, strip - group[0], size, width)
                stream = self._next_block(b, tile - panel[0], panel, group, depth, last)
                totals = self._multiply(a.at(row, 0), b, height, size, depth, stream)
                finish = self.epilogue.at(row, column) if self.epilogue and self.in_registers else None
                self._store(
                    totals, c, size, width if s.scratch.c_panel is None else size, start, finish, last
                )
            for _ in f.when(last if s.scratch.c_panel is None and not self.in_registers else False):
                self._apply_epilogue(row, f.value(height), group)

    def _apply_epilogue(self, row: Index, height: Index, strips: Span) -> None:
        if self.epilogue:
            left = position(self.s.columns, strips[0])
            c = self.c.at(row, left)
            self.f.call_shared(
                pointwise.apply, self.epilogue.at(row, left).after(c), c, height, self._columns(strips)
            )

    def _b_strip(self, start: Index, column: Index, index: Index, size: int, width: Index) -> Matrix:
        s = self.s
        if s.prepacked:
            strips = Matrix.dense(self.b.address, self.dtype, s.prepacked * self.dtype.itemsize)
            return strips.at(start, column * s.k)
        return either((s.pack_b > 0) | (width < size), self._strip(index, size), self.b.at(start, column))

    def _next_block(
        self, b: Matrix, turn: Index, panel: Span, group: Span, depth: Index, last: Index
    ) -> Stream | None:
        """Weights come from far away, so each row of tiles fetches its share of the strip used next."""
        s = self.s
        if not s.prefetching.next_block:
            return None
        onwards = select(last, (group[1] - group[0] - 1) * s.k + depth, depth)
        step_bytes = b.row_stride // maximum(panel[1] - panel[0], 2) + 1
        return Stream(b.element(onwards, 0) + turn * depth * step_bytes, step_bytes)

    def _width(self, column: Index, size: int) -> Index:
        return minimum(size, self.s.n - column) if self.ragged else size

    def _strip(self, index: Index, size: int) -> Matrix:
        row_bytes = len(pieces(size, self.s.width)) * self.s.width * self.dtype.itemsize
        return Matrix.dense(self.scratch + index * self.s.scratch.strip_bytes, self.dtype, row_bytes)

    def _pack_b(self, b: Matrix, depth: Index, first: Index, last: Index) -> None:
        f, s = self.f, self.s
        whole = minimum(last, s.n // s.columns[0].size) if self.ragged else last
        sweep = select(b.by_rows, SWEEP_ROWS, depth)
        for _ in f.when(s.pack_b > 0):
            for row in f.range(0, depth, sweep):
                rows = even_depth(depth, sweep, row) if sweep is not depth else depth
                runs = s.columns[:1] if self.ragged else s.columns
                for strip, column, size in each_tile(f, runs, first, whole):
                    target = self._strip(strip - first, size).at(row, 0)
                    pack(f, self.vectors, b.at(row, column), target, rows, size)
        if self.ragged:  # a last strip that is cut short is always packed, so that tiles load whole vectors
            for strip, column, size in each_tile(f, s.columns, whole, last):
                target = self._strip(strip - first, size)
                self._pack_shared(b.at(0, column), target, depth, self._width(column, size))

    def _pack_shared(self, source: Matrix, target: Matrix, rows: Index, columns: Index) -> None:
        target = target._replace(row_stride=self.f.value(target.row_stride))
        self.f.call_shared(pack, Vectors.widest(self.f.cpu, self.dtype), source, target, rows, columns)

    def _pack_a(self, a: Matrix, depth: Index, first: Index, last: Index) -> Matrix:
        """Gives the matrix to read in place of A, with its rows numbered as A's are."""
        s = self.s
        panel = Matrix.dense(self.scratch + s.scratch.a_panel, self.dtype, s.scratch.a_stride)
        top = position(s.rows, first)
        for _ in self.f.when(s.pack_a > 0):
            self._pack_shared(a.at(top, 0), panel, position(s.rows, last) - top, depth)
        return either(s.pack_a > 0, panel.at(0 - top, 0), a)

    def _prefetch(self, c: Matrix, height: int, size: int) -> None:
        f, s = self.f, self.s
        if s.prefetching.c:
            row_bytes = size * self.dtype.itemsize
            for row in range(height):
                for last_byte in range(row_bytes - 1, -1, -CACHE_LINE):
                    (c.element(row, 0) + last_byte).prefetch()
        start = self.next_b.get()
        for offset in f.range(0, s.prefetching.next_b_bytes, CACHE_LINE):
            (start + offset).prefetch()
        self.next_b.set(start + s.prefetching.next_b_bytes)

    def _multiply(
        self, a: Matrix, b: Matrix, height: int, size: int, depth: Index, stream: Stream | None
    ) -> Accumulators:
        s, loads = self.s, pieces(size, self.s.width)
        if s.prepacked:  # a flat tile spans several strips
            loads = [
                (column % s.prepacked + (column - column % s.prepacked) * int(s.k), s.width)
                for column, _ in loads
            ]
        elif s.pack_b is True:  # strips are padded, which spares the last vector a mask
            loads = [(column, s.width) for column, _ in loads]
        # Unrolling the tiles at the edges would cost more in compiling than it saves.
        tall = height == s.rows[0].size or (isinstance(s.m, int) and s.m < 64) or (s.prepacked and height > 2)
        unroll = s.unroll if tall and size == s.columns[0].size else min(s.unroll, 2)
        return multiply_panels(
            self.f, self.vectors, a, b, height, loads, depth, unroll, s.prefetching.b_ahead, stream
        )

    def _store(
        self,
        totals: Accumulators,
        c: Matrix,
        size: int,
        width: Index,
        add: Index,
        finish: Expression | None,
        last: Index,
    ) -> None:
        f, vectors, columns = self.f, self.vectors, pieces(size, self.s.width)
        height, row_bytes = len(totals.get()), len(columns) * vectors.width * self.dtype.itemsize
        # A tile that C cannot take as it stands goes through a buffer.
        detour = select(c.by_rows, width, 0) < size
        buffer = Matrix.dense(f.stack(height * row_bytes), self.dtype, row_bytes)
        target = either(detour, buffer, c)
        for _ in f.when(select(detour, 0, add) > 0):
            totals.change(
                lambda i, j, total: load_row(vectors, target.at(i, columns[j][0]), columns[j][1]) + total
            )
        if finish:
            for _ in f.when(last):
                totals.change(
                    lambda i, j, total: finish.at(i, columns[j][0]).compute(vectors, columns[j][1], total)
                )
        totals.store(vectors, target, columns)
        for _ in f.when(detour):
            source = buffer._replace(row_stride=f.value(row_bytes))
            f.call_shared(write, vectors, source, c, f.value(height), f.value(width), add)


def _batches(f: Function, span: Span, size: Index | None) -> Iterator[Span]:
    if size is None:
        yield span
        return
    for first in f.range(*span, size):
        yield first, minimum(first + size, span[1])
