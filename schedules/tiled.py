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
from ..codegen.values import Index, Value, equal, minimum, select
from ..codegen.vectors import Vectors
from .matrix import Matrix, either, pack, write
from .numbers import Layout, assemble
from .tile import Accumulators, Run, Span, each_tile, even_depth, multiply_panels, pieces, position, share
from .worklist import Blocks, Worklist

SWEEP_ROWS = (
    8  # of a row-major B are packed across all strips at once: few streams to read, long runs to write
)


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
        work = Worklist(f, frame, arguments, 3)
        for addresses, row_block, column_block in work.tasks(schedule.blocks):
            Task(f, schedule, frame.scratch, addresses, work.steps[1]).emit(row_block, column_block)


class Task:
    def __init__(
        self, f: Function, schedule: Schedule, scratch: Value, addresses: list[Value], b_step: Value
    ) -> None:
        self.f, self.s, self.scratch, self.dtype = f, schedule, scratch, schedule.c.dtype
        self.a, self.b, self.c = (
            Matrix(address, *layout)
            for address, layout in zip(addresses, (schedule.a, schedule.b, schedule.c), strict=True)
        )
        self.vectors = Vectors(f.cpu, self.dtype, schedule.width)
        self.ragged = isinstance(schedule.n, Value)
        self.next_b = f.variable(self.b.address + b_step)

    def emit(self, row_block: Index, column_block: Index) -> None:
        f, s = self.f, self.s
        row_tiles, strips = (
            share(s.rows, row_block, s.blocks.rows),
            share(s.columns, column_block, s.blocks.columns),
        )
        left, sums = position(s.columns, strips[0]), self.c
        if s.scratch.c_panel is not None:
            sums = Matrix.dense(self.scratch + s.scratch.c_panel, self.dtype, s.scratch.c_stride).at(
                0, 0 - left
            )
        for start in f.range(0, s.k, s.kc):
            depth, b = even_depth(s.k, s.kc, start), self.b.at(start, 0)
            for panel in _batches(f, row_tiles, s.panel_tiles):
                a = self._pack_a(self.a.at(0, start), depth, *panel)
                for group in _batches(f, strips, s.group_strips):
                    # A task's only group is still packed from the panel before.
                    kept = s.panel_tiles is not None and (panel[0] > row_tiles[0]) & equal(
                        group[1] - group[0], strips[1] - strips[0]
                    )
                    for _ in f.when(equal(kept, 0)):
                        self._pack_b(b, depth, *group)
                    self._tiles(a, b, sums, panel, group, depth, add=start)
        if s.scratch.c_panel is not None:
            columns = minimum(position(s.columns, strips[1]), s.n) - left
            write(f, self.vectors, sums.at(0, left), self.c.at(0, left), s.m, columns, 0)

    def _tiles(
        self, a: Matrix, b: Matrix, sums: Matrix, panel: Span, group: Span, depth: Index, add: Index
    ) -> None:
        f, s = self.f, self.s
        for _, row, height in each_tile(f, s.rows, *panel):
            for strip, column, size in each_tile(f, s.columns, *group):
                width, c = self._width(column, size), sums.at(row, column)
                packed = (s.pack_b > 0) | (width < size)
                strip_of_b = either(packed, self._strip(strip - group[0], size), b.at(0, column))
                self._prefetch(c, height, size)
                totals = self._multiply(a.at(row, 0), strip_of_b, height, size, depth)
                self._store(totals, c, size, width if s.scratch.c_panel is None else size, add)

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
                for strip, column, size in each_tile(
                    f, s.columns[: 1 if self.ragged else None], first, whole
                ):
                    pack(
                        f,
                        self.vectors,
                        b.at(row, column),
                        self._strip(strip - first, size).at(row, 0),
                        rows,
                        size,
                    )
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
        panel, top = (
            Matrix.dense(self.scratch + s.scratch.a_panel, self.dtype, s.scratch.a_stride),
            position(s.rows, first),
        )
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

    def _multiply(self, a: Matrix, b: Matrix, height: int, size: int, depth: Index) -> Accumulators:
        s = self.s
        # Packed strips are padded, which spares the last vector a mask.
        loads = [(column, s.width if s.pack_b is True else count) for column, count in pieces(size, s.width)]
        # Unrolling the tiles at the edges would cost more in compiling than it saves.
        common = size == s.columns[0].size and (
            height == s.rows[0].size or (isinstance(s.m, int) and s.m < 64)
        )
        unroll = s.unroll if common else min(s.unroll, 2)
        return multiply_panels(
            self.f, self.vectors, a, b, height, loads, depth, unroll, s.prefetching.b_ahead
        )

    def _store(self, totals: Accumulators, c: Matrix, size: int, width: Index, add: Index) -> None:
        f, vectors, columns = self.f, self.vectors, pieces(size, self.s.width)
        height, row_bytes = len(totals.get()), len(columns) * vectors.width * self.dtype.itemsize
        # A tile that C cannot take as it stands goes through a buffer.
        detour = select(c.by_rows, width, 0) < size
        buffer = Matrix.dense(f.stack(height * row_bytes), self.dtype, row_bytes)
        target = either(detour, buffer, c)
        places = [
            [(target.element(row, column), count) for column, count in columns] for row in range(height)
        ]
        for _ in f.when(select(detour, 0, add) > 0):
            totals.set(
                [
                    [
                        vectors.load(address, self.dtype, count) + total
                        for (address, count), total in zip(*row, strict=True)
                    ]
                    for row in zip(places, totals.get(), strict=True)
                ]
            )
        for row in zip(places, totals.get(), strict=True):
            for (address, count), total in zip(*row, strict=True):
                vectors.store(address, total, count)
        for _ in f.when(detour):
            source = buffer._replace(row_stride=f.value(row_bytes))
            f.call_shared(write, vectors, source, c, f.value(height), f.value(width), add)


def _batches(f: Function, span: Span, size: Index | None) -> Iterator[Span]:
    if size is None:
        yield span
        return
    for first in f.range(*span, size):
        yield first, minimum(first + size, span[1])
