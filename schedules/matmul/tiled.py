"""One loop nest round the register tile, for every size and layout.

    for each task: a block of rows by a block of columns of one item
      for each `kc` steps of the sum
        for each panel of rows: pack that much of A, or leave it in place
          for each group of strips: pack that much of B, or leave it in place     (stays in L2)
            for each tile's rows of A                                             (stay in L1)
              for each strip: one tile of C

The numbers come from `blocking`. None of them but `kc` changes the order of any sum.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ...codegen.builder import Function
from ...codegen.dot import Dot
from ...codegen.kernel import CACHE_LINE, Frame, Kernel
from ...codegen.values import Index, Value, ceil_div, choose, equal, maximum, minimum, select
from ...codegen.vectors import Vectors, resize
from ...core.dtypes import DType
from ...core.packing import Format
from ..common.matrix import Matrix, either, load_row, pack, write
from ..common.numbers import Layout, assemble
from ..common.worklist import Blocks, Worklist
from ..elementwise import pointwise
from ..elementwise.pointwise import Fused
from .panels import Segment, Strips, interleave, pack_rows, plain_reader, strip_at
from .tile import (
    Accumulators,
    Run,
    Span,
    Stream,
    accumulate,
    each_tile,
    even_depth,
    pieces,
    position,
    row_starts,
    share,
)

# Rows of a row-major B that are packed across all strips at once: few streams to read, long runs to write.
SWEEP_ROWS = 8
A_LINES = 4  # of each row
SHORT_EPILOGUE = 4  # cycles for each vector


class Scratch(NamedTuple):
    """Offsets and strides in a thread's scratch, which starts with the packed strips of B."""

    strip_bytes: Index
    a_panel: Index
    a_stride: Index
    # Where sums gather if C has another dtype or is still to be read. They also do when `kc` is short,
    # as threads that took turns at a cache line of C would crawl.
    c_panel: Index | None
    c_stride: Index


class Prefetching(NamedTuple):
    next_b_bytes: Index  # of the next item's B, by each tile
    c: bool  # each tile's part of C, as the tile starts
    b_ahead: Index | None  # a streamed B, so many bytes ahead, by the inner loop
    next_block: bool = False  # of a prepacked B, by the inner loop
    next_a: Index = 0  # the start of the next rows of A, which sets the CPU's own prefetching going


class Schedule(NamedTuple):
    m: Index
    n: Index
    k: Index
    a: Layout
    b: Layout
    c: Layout
    dtype: DType  # of the sums
    dot: Dot | None
    width: int  # elements in a vector
    rows: tuple[Run, ...]
    columns: tuple[Run, ...]  # when n is dynamic, the last strip may be wider than what is left of C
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
    triangle: int  # its sums wait in scratch until the task ends
    prepacked: Format | None  # B is in strips already. Packing it again expands them


@dataclass(frozen=True)
class Tiled(Kernel):
    schedule: Schedule

    def summary(self) -> str:
        s = self.schedule
        sizes = (
            "this shape" if isinstance(s.m, int) else "any row count" if isinstance(s.n, int) else "any size"
        )
        steps = f", {s.dot.depth} steps to an instruction" if s.dot else ""
        weights = ", unpacking int4" if s.prepacked and s.prepacked.dtype.name == "int4" else ""
        return f"{s.rows[0].size}x{s.columns[0].size} tiles for {sizes}{steps}{weights}"

    def emit(self, f: Function, frame: Frame) -> None:
        schedule, arguments = assemble(self.schedule, frame.arguments)
        work = Worklist(f, frame, arguments, 3 + (len(schedule.epilogue.layouts) if schedule.epilogue else 0))
        for addresses, row_block, column_block in work.tasks(schedule.blocks):
            Task(f, schedule, frame.scratch, addresses, work.steps[1]).emit(row_block, column_block)

    def emit_item(self, f: Function, addresses: list[Value], scratch: Value) -> None:
        schedule = self.schedule._replace(prefetching=Prefetching(0, False, None))
        Task(f, schedule, scratch, addresses, 0).emit(0, 0)


class Task:
    def __init__(
        self, f: Function, s: Schedule, scratch: Value, addresses: list[Value], b_step: Index
    ) -> None:
        self.f, self.s, self.scratch, self.dtype = f, s, scratch, s.dtype
        self.a, self.b, self.c = (
            Matrix(addresses[0], *s.a),
            Matrix(addresses[1], *s.b),
            Matrix(addresses[2], *s.c),
        )
        self.vectors = Vectors(f.cpu, self.dtype, s.width, s.dot)
        self.weights = s.prepacked and Strips(self.b.address, s.prepacked, s.k)
        self.ragged = isinstance(s.n, Value)
        self.next_b = f.variable(self.b.address + b_step)
        self.epilogue = s.epilogue and s.epilogue.bind(addresses[3:])
        # A short epilogue runs on the tile in registers. A long one runs on each row of tiles while that is
        # in L1, so that its code is not repeated for every vector of every shape of tile.
        whole_tiles = (
            self.c.by_rows is True and not self.ragged and s.prefetching.b_ahead is None and not s.triangle
        )
        self.in_registers = bool(
            self.epilogue and whole_tiles and self.epilogue.formula.cycles <= SHORT_EPILOGUE
        )

    def emit(self, row_block: Index, column_block: Index) -> None:
        f, s = self.f, self.s
        row_tiles = share(s.rows, row_block, s.blocks.rows)
        strips = share(s.columns, column_block, s.blocks.columns)
        self.right = position(s.columns, strips[1])
        corner = position(s.rows, row_tiles[0]), position(s.columns, strips[0])
        for start in f.range(0, s.k, s.kc):
            depth = even_depth(s.k, s.kc, start)
            for panel in _batches(f, row_tiles, s.panel_tiles):
                a = self._pack_a(self.a.at(0, start), depth, *panel)
                for group in _batches(f, strips, s.group_strips):
                    # A task's only group is still packed from the panel before.
                    only = equal(group[1] - group[0], strips[1] - strips[0])
                    for _ in f.when(s.panel_tiles is None or equal((panel[0] > row_tiles[0]) & only, 0)):
                        self._pack_b(start, depth, *group)
                    self._tiles(a, corner, panel, group, start, depth)
        if self.epilogue and s.triangle:
            (top, left), c = corner, self.c.at(*corner)
            sums = self.epilogue.at(top, left).after(self._sums(corner, top, strips).at(top, left))
            rows = position(s.rows, row_tiles[1]) - top
            pointwise.apply_to_triangle(f, sums, c, rows, self._columns(strips), s.triangle, top - left)

    def _columns(self, strips: Span) -> Index:
        return minimum(position(self.s.columns, strips[1]), self.s.n) - position(self.s.columns, strips[0])

    def _tiles(self, a: Matrix, corner: Span, panel: Span, group: Span, start: Index, depth: Index) -> None:
        f, s = self.f, self.s
        last = start + depth >= s.k
        for tile, row, height in each_tile(f, s.rows, *panel):
            sums = self._sums(corner, row, group)
            for strip, column, size in each_tile(f, s.columns, *group):
                for _ in f.when(
                    column < row + height if s.triangle > 0 else not s.triangle or row < column + size
                ):
                    width = self._width(column, size)
                    self._prefetch(self.c.at(row, column), height, size)
                    for _ in f.when(select(s.prefetching.next_a > 0, strip + 2 - group[1], 0) > 0):
                        for line in range(height * A_LINES):
                            (
                                a.element(row + height + line // A_LINES, 0) + line % A_LINES * CACHE_LINE
                            ).prefetch()
                    streams = self._next_block(
                        start, column, size, tile - panel[0], panel, group, depth, last
                    )
                    segments = self._segments(start, depth, column, strip - group[0], size, width)
                    totals = self._multiply(a.at(row, 0), segments, height, size, streams)
                    width = width if s.scratch.c_panel is None else size
                    self._store(totals, sums, row, column, size, width, start, last)
            for _ in f.when(False if self.in_registers or s.triangle else last):
                self._finish_rows(sums, row, f.value(height), group)

    def _sums(self, corner: Span, row: Index, group: Span) -> Matrix:
        """Where they gather, numbered as C is. With one block of k, each row of tiles reuses one place."""
        s = self.s
        if s.scratch.c_panel is None:
            return self.c
        single = not s.triangle and s.k <= s.kc
        top, left = select(single, row, corner[0]), select(single, position(s.columns, group[0]), corner[1])
        return Matrix.dense(self.scratch + s.scratch.c_panel, self.dtype, s.scratch.c_stride).at(
            0 - top, 0 - left
        )

    def _finish_rows(self, sums: Matrix, row: Index, height: Index, strips: Span) -> None:
        left, columns = position(self.s.columns, strips[0]), self._columns(strips)
        source, c = sums.at(row, left), self.c.at(row, left)
        if self.epilogue:
            self.f.call_shared(pointwise.apply, self.epilogue.at(row, left).after(source), c, height, columns)
        elif sums is not self.c:
            self.f.call_shared(write, self.vectors, source, c, height, columns, 0)

    def _segments(
        self, start: Index, depth: Index, column: Index, index: Index, size: int, width: Index
    ) -> Iterator[Segment]:
        s = self.s
        if self.weights and not s.pack_b:
            return self.weights.segments(self.f, self.vectors, start, depth, column, size)
        loads = pieces(size, s.width)
        if s.pack_b is True:  # strips are padded, which spares the last vector a mask
            loads = [(first, s.width) for first, _ in loads]
        packed = True if s.pack_b is True else (s.pack_b > 0) | (width < size)
        b = either(packed, self._strip(index, size), self.b.at(start, column))
        return iter([Segment(0, depth, b, plain_reader(self.vectors, b, loads))])

    def _next_block(
        self,
        start: Index,
        column: Index,
        size: int,
        turn: Index,
        panel: Span,
        group: Span,
        depth: Index,
        last: Index,
    ) -> list[Stream]:
        """Weights come from far away, so each row of tiles fetches its share of the strip used next."""
        s = self.s
        if (ahead := s.prefetching.b_ahead) is not None and (isinstance(ahead, Value) or ahead):
            return [
                Stream(self.b.element(start, column) + ahead, self.b.row_stride, size * self.b.dtype.itemsize)
            ]
        if not s.prefetching.next_block:
            return []
        if not self.weights:
            onwards = position(s.columns, group[1]) - position(s.columns, group[0])
            wanted = (turn < s.unroll) & self.b.by_rows & (column + onwards < self.right)
            first = self.b.element(start + turn * (depth // s.unroll), column + onwards + (size - 1))
            return [
                Stream(
                    choose(wanted, first, self.scratch), select(wanted, self.b.row_stride, 0), by_passes=True
                )
            ]
        form, here = self.weights.form, self.weights.rows(start, column)
        next_group = self.weights.rows(0, column).address + (group[1] - group[0]) * self.weights.strip_bytes
        onwards = choose(last, next_group, here.element(depth // form.depth, 0))
        step_bytes = form.row_bytes // maximum(panel[1] - panel[0], 2) + 1
        first = onwards + turn * (depth // form.depth) * step_bytes
        return [Stream(first, step_bytes, most_bytes=min(CACHE_LINE, form.row_bytes) // 2)]

    def _width(self, column: Index, size: int) -> Index:
        return minimum(size, self.s.n - column) if self.ragged else size

    def _strip(self, index: Index, size: int) -> Matrix:
        s, width = self.s, len(pieces(size, self.s.width)) * self.s.width
        # A strip that may stand in for B in place has B's dtype.
        dtype = s.dot.b if s.dot else self.dtype if s.pack_b is True else self.b.dtype
        form = Format(dtype, width, s.dot.depth if s.dot else 1)
        address = self.scratch + index * s.scratch.strip_bytes
        return strip_at(address, form) if s.dot else Matrix.dense(address, dtype, width * dtype.itemsize)

    def _pack_b(self, start: Index, depth: Index, first: Index, last: Index) -> None:
        f, s = self.f, self.s
        if self.weights:
            for strip, column, size in each_tile(f, s.columns, first, last) if s.pack_b else ():
                self.weights.expand(
                    f, self.vectors, start, depth, column, size, self._strip(strip - first, size)
                )
            return
        b, whole = self.b.at(start, 0), minimum(last, s.n // s.columns[0].size) if self.ragged else last
        sweep = select(b.by_rows, SWEEP_ROWS, depth)
        for _ in f.when(s.pack_b > 0):
            for row in f.range(0, depth, sweep):
                rows = even_depth(depth, sweep, row) if sweep is not depth else depth
                runs = s.columns[:1] if self.ragged else s.columns
                for strip, column, size in each_tile(f, runs, first, whole):
                    target = self._strip(strip - first, size)
                    if s.dot:
                        interleave(f, s.dot, b.at(row, column), target.at(row // s.dot.depth, 0), rows, size)
                    else:
                        pack(
                            f,
                            self.vectors._replace(dtype=target.dtype),
                            b.at(row, column),
                            target.at(row, 0),
                            rows,
                            size,
                        )
        if self.ragged:  # a last strip that is cut short is always packed, so that tiles load whole vectors
            for strip, column, size in each_tile(f, s.columns, whole, last):
                target = self._strip(strip - first, size)
                self._pack_shared(interleave, b.at(0, column), target, depth, self._width(column, size))

    def _pack_shared(
        self, for_dot: Callable[..., None], source: Matrix, target: Matrix, rows: Index, columns: Index
    ) -> None:
        target = target._replace(row_stride=self.f.value(target.row_stride))
        vectors = Vectors.widest(self.f.cpu, self.dtype)._replace(dtype=target.dtype)
        packer, how = (for_dot, self.s.dot) if self.s.dot else (pack, vectors)
        self.f.call_shared(packer, how, source, target, rows, columns)

    def _pack_a(self, a: Matrix, depth: Index, first: Index, last: Index) -> Matrix:
        """Gives the matrix to read in place of A, with its rows numbered as A's are."""
        s, top = self.s, position(self.s.rows, first)
        panel = Matrix.dense(
            self.scratch + s.scratch.a_panel, s.dot.a if s.dot else self.dtype, s.scratch.a_stride
        )
        for _ in self.f.when(s.pack_a > 0):
            self._pack_shared(pack_rows, a.at(top, 0), panel, position(s.rows, last) - top, depth)
        # For a dot, the steps that share a lane are read as one number.
        return either(
            s.pack_a > 0, Matrix.dense(panel.address, self.dtype, panel.row_stride).at(0 - top, 0), a
        )

    def _prefetch(self, c: Matrix, height: int, size: int) -> None:
        f, s = self.f, self.s
        if s.prefetching.c:
            row_bytes = size * c.dtype.itemsize
            for row in range(height):
                for last_byte in range(row_bytes - 1, -1, -CACHE_LINE):
                    (c.element(row, 0) + last_byte).prefetch()
        start = self.next_b.get()
        for offset in f.range(0, s.prefetching.next_b_bytes, CACHE_LINE):
            (start + offset).prefetch()
        self.next_b.set(start + s.prefetching.next_b_bytes)

    def _multiply(
        self, a: Matrix, segments: Iterator[Segment], height: int, size: int, streams: list[Stream]
    ) -> Accumulators:
        f, s, flips = self.f, self.s, bool(self.s.dot and self.s.dot.flips)
        # Unrolling the tiles at the edges would cost more in compiling than it saves.
        tall = (
            height == s.rows[0].size
            or (isinstance(s.m, int) and s.m < 64)
            or (s.prefetching.next_block and height > 2)
        )
        unroll = s.unroll if tall and size == s.columns[0].size else min(s.unroll, 2)
        totals = Accumulators(
            f, [[f.value(0, x.type) for x in self.vectors.covering(size)]] * (height + flips)
        )
        for offset, steps, b, read in segments:
            rows, steps = (
                row_starts(a.at(0, offset), range(height)),
                ceil_div(steps, s.dot.depth if s.dot else 1),
            )
            ahead = [stream._replace(start=stream.start + offset * stream.step_bytes) for stream in streams]
            accumulate(f, self.vectors, totals, a, rows, b, read, steps, unroll, ahead)
        tile = [[resize(total, self.vectors.type.lanes) for total in row] for row in totals.get()]
        if not flips:
            return Accumulators(f, tile)
        *tile, excess = tile
        return Accumulators(
            f, [[total - extra for total, extra in zip(row, excess, strict=True)] for row in tile]
        )

    def _store(
        self,
        totals: Accumulators,
        sums: Matrix,
        row: Index,
        column: Index,
        size: int,
        width: Index,
        add: Index,
        last: Index,
    ) -> None:
        f, vectors, columns, c = self.f, self.vectors, pieces(size, self.s.width), sums.at(row, column)
        height, row_bytes = len(totals.get()), len(columns) * vectors.width * self.dtype.itemsize
        # A tile that C cannot take as it stands goes through a buffer.
        detour = select(c.by_rows, width, 0) < size
        buffer = Matrix.dense(f.stack(height * row_bytes), self.dtype, row_bytes)
        target = either(detour, buffer, c)
        for _ in f.when(select(detour, 0, add) > 0):
            totals.change(
                lambda i, j, total: load_row(vectors, target.at(i, columns[j][0]), columns[j][1]) + total
            )
        for finishing in f.branch(last if self.in_registers else False):
            if not (finishing and self.epilogue):
                totals.store(vectors, target, columns)
                continue
            finish, results = self.epilogue.at(row, column), vectors._replace(dtype=self.c.dtype)
            tile = [
                [
                    finish.at(i, first).compute(vectors, count, total)
                    for (first, count), total in zip(columns, line, strict=True)
                ]
                for i, line in enumerate(totals.get())
            ]
            Accumulators(f, tile).store(results, self.c.at(row, column), columns)
        for _ in f.when(detour):
            source = buffer._replace(row_stride=f.value(row_bytes))
            f.call_shared(write, vectors, source, c, f.value(height), f.value(width), add)


def _batches(f: Function, span: Span, size: Index | None) -> Iterator[Span]:
    if size is None:
        yield span
        return
    for first in f.range(*span, size):
        yield first, minimum(first + size, span[1])
