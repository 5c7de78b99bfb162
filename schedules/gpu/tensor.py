"""The persistent product on tensor cores, for short floats with float32 sums.

Each of four warps sums a quarter of a 128x128 tile. Slabs of A and B are copied into a ring of stages in
shared memory, two ahead of the one that is being multiplied.
"""

from typing import NamedTuple

from ...codegen import ptx
from ...codegen.builder import Function
from ...codegen.conversions import lane_type
from ...codegen.grid import Grid
from ...codegen.ptx import CHUNK, WARP
from ...codegen.values import Index, Value, ceil_div, choose, maximum, minimum, select
from ...codegen.vectors import join, splat
from ...core.dtypes import FLOAT8, FLOAT32, SHORT_FLOATS, listed
from ..matrix import Matrix
from ..problem import Operand, Product
from . import worklists
from .threads import Template
from .worklists import Tiled, Worklist

SIDE, STAGES, THREADS = 128, 3, 4 * WARP
QUARTER, FRAGMENT = SIDE // 2, 16
DEPTH_BYTES = 128
SLAB_BYTES = SIDE * DEPTH_BYTES
_RESIDENT = 2  # blocks on a multiprocessor, so that one multiplies while the other stores


class Reading(NamedTuple):
    """How an operand, taken as [place along the tile, k], gets to shared memory."""

    by_chunks: bool  # or else an element at a time
    transposed: bool  # it lies there as [k, place]

    @staticmethod
    def of(p: Product, operand: Operand, position: int) -> "Reading":
        transposed = not operand.by_rows and operand.by_columns and operand.dtype != FLOAT8
        stored = operand.T if transposed else operand
        strides = stored.row_stride, *(axis.strides[position] for axis in p.axes)
        return Reading(p.aligned and stored.by_rows and not any(x % CHUNK for x in strides), transposed)


class Schedule(NamedTuple):
    work: Worklist
    a: Reading
    b: Reading


def rejects(problem: Tiled) -> str | None:
    p = worklists.arranged(problem)
    if p.a.dtype == p.b.dtype and p.a.dtype in SHORT_FLOATS and p.dtype == FLOAT32:
        return None
    return f"it takes two operands of one of {listed(SHORT_FLOATS)}, summed in float32"


def launch(problem: Tiled, multiprocessors: int) -> Grid:
    p = worklists.arranged(problem)
    readings = Reading.of(p, p.a, 0), Reading.of(p, p.b.T, 1)
    return worklists.launch(
        problem,
        SIDE,
        _RESIDENT * multiprocessors,
        lambda work, count: Persistent(Schedule(work, *readings), count),
    )


class Slab:
    def __init__(self, source: Matrix, places: Index, k: Index, reading: Reading, first: Index) -> None:
        """`first` is where this warp's places start."""
        self.source, self.places, self.k, self.reading, self.first = source, places, k, reading, first
        self.f, self.size = source.address.function, source.dtype.itemsize
        self.row_bytes = SIDE * self.size if reading.transposed else DEPTH_BYTES

    def _chunk(self, stage: Value, row: Index, chunk: Index) -> Value:
        """Each row has its chunks in another order, so that eight rows of a column are in different banks."""
        return stage + row * self.row_bytes + (self.f.value(chunk) ^ row % 8) * CHUNK

    def fetch(self, stage: Value, start: Index) -> None:
        """Zeros stand for all that is outside the operand."""
        f, source, rows, columns = self.f, self.source.at(0, start), self.places, self.k - start
        if self.reading.transposed:
            source, rows, columns = source.T, columns, rows
        if self.reading.by_chunks:
            across = self.row_bytes // CHUNK
            top, chunk = ptx.thread(f) // across, ptx.thread(f) % across
            size = minimum(maximum(columns * self.size - chunk * CHUNK, 0), CHUNK)
            mine, shared = source.element(top, 0) + chunk * CHUNK, self._chunk(stage, top, chunk)
            for down in range(0, SLAB_BYTES // self.row_bytes, THREADS // across):
                inside = (top + down < rows) & (size > 0)
                address = choose(inside, mine + down * source.row_stride, source.address)
                ptx.start_copy(shared + down * self.row_bytes, address, select(inside, size, 0))
            return
        type = lane_type(source.dtype)
        for byte in f.range(ptx.thread(f) * self.size, SLAB_BYTES, THREADS * self.size):
            row, offset, bits = byte // self.row_bytes, byte % self.row_bytes, f.variable(f.value(0, type))
            for _ in f.when((row < rows) & (offset // self.size < columns)):
                bits.set(source.element(row, offset // self.size).load(type))
            (self._chunk(stage, row, offset // CHUNK) + offset % CHUNK).store(bits.get())

    def fragments(self, stage: Value, place: int, step: Index) -> list[list[Value]]:
        """Of 16 places and two chunks of k. Each has the upper and lower 8 for one half of k, then again."""
        lane = ptx.thread(self.f) % WARP
        places, half = self.first + place + lane // 8 % 2 * 8, 2 * step + lane // 16
        row, chunk = (half * 8, places // 8) if self.reading.transposed else (places, half)
        words = ptx.load_matrices(self._chunk(stage, row + lane % 8, chunk), self.reading.transposed)
        if self.source.dtype != FLOAT8:
            return [words]
        # This shuffles k, and does so alike for A and B.
        pairs = [ptx.float16_pairs(word) for word in words]
        return [[upper[0], lower[0], upper[1], lower[1]] for upper, lower in (pairs[:2], pairs[2:])]


class Persistent(Template[Schedule]):
    family, threads, shared_bytes = "tensor", THREADS, STAGES * 2 * SLAB_BYTES

    def summary(self) -> str:
        pipelined = self.schedule.a.by_chunks and self.schedule.b.by_chunks
        loads = f"{STAGES} stages" if pipelined else "unaligned operands read by elements"
        return f"persistent {SIDE}x{SIDE} tiles on tensor cores, {loads}"

    def body(self, f: Function, s: Schedule, addresses: list[Value]) -> None:
        shared, warp, lane = ptx.shared_memory(f), ptx.thread(f) // WARP, ptx.thread(f) % WARP
        firsts, dtype = (warp // 2 * QUARTER, warp % 2 * QUARTER), s.work.product.a.dtype
        depth, zero = DEPTH_BYTES // dtype.itemsize, f.value(0, lane_type(FLOAT32))
        places = range(0, QUARTER, FRAGMENT)

        def stages(number: Index) -> tuple[Value, Value]:
            stage = shared + number % STAGES * 2 * SLAB_BYTES
            return stage, stage + SLAB_BYTES

        for whole, top, left in s.work.tiles(f, addresses, SIDE):
            p = whole.part(top, left)
            slabs = Slab(p.a, p.m, p.k, s.a, firsts[0]), Slab(p.b.T, p.n, p.k, s.b, firsts[1])
            sums = {
                (i, j): [f.variable(zero) for _ in range(4)] for i in places for j in range(0, QUARTER, 8)
            }
            count = ceil_div(p.k, depth)
            for number in f.range(count + (STAGES - 1)):
                ptx.await_copies(f, but=STAGES - 2)
                ptx.barrier(f)  # all have also finished with the stage that is filled next
                for _ in f.when(number < count):
                    for slab, stage in zip(slabs, stages(number), strict=True):
                        slab.fetch(stage, number * depth)
                ptx.close_copies(f)
                for _ in f.when(number >= STAGES - 1):
                    ready = stages(number + 1)
                    for step in f.range(DEPTH_BYTES // CHUNK // 2) if dtype == FLOAT8 else range(4):
                        a, b = (
                            {place: slab.fragments(stage, place, step) for place in places}
                            for slab, stage in zip(slabs, ready, strict=True)
                        )
                        for (i, j), totals in sums.items():
                            values = [total.get() for total in totals]
                            for x, y in zip(a[i], b[j - j % FRAGMENT], strict=True):
                                values = ptx.multiply_matrices(dtype, x, y[j // 8 % 2 :: 2], values)
                            for total, value in zip(totals, values, strict=True):
                                total.set(value)
            ptx.barrier(f)
            tile = Matrix.dense(shared, FLOAT32, (SIDE + 8) * FLOAT32.itemsize)
            mine = tile.at(firsts[0] + lane // 4, firsts[1] + lane % 4 * 2)
            for (i, j), totals in sums.items():
                for down, pair in ((0, totals[:2]), (8, totals[2:])):
                    mine.element(i + down, j).store(join([splat(total.get(), 1) for total in pair]), 8)
            ptx.barrier(f)
            whole.store_tile(top, left, tile, SIDE, THREADS)
