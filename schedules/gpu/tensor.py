"""The persistent product on tensor cores, for short floats with float32 sums.

Each of four warps sums a quarter of a 128x128 tile. Slabs of A and B are copied into a ring of stages in
shared memory, two ahead of the one that is being multiplied.
"""

from typing import NamedTuple

from ...codegen import ptx
from ...codegen.builder import Function, Variable
from ...codegen.conversions import lane_type
from ...codegen.grid import Grid
from ...codegen.ptx import CHUNK, WARP
from ...codegen.values import I32, Index, Value, choose, maximum, minimum, select
from ...codegen.vectors import join, splat
from ...core.dtypes import FLOAT8, FLOAT32, SHORT_FLOATS, listed
from ...core.gpus import GPU
from ..common.matrix import Matrix
from ..common.problem import Operand, Product
from . import worklists
from .threads import Template
from .worklists import Tiled, Worklist

SIDE, STAGES, THREADS = 128, 3, 4 * WARP
QUARTER, FRAGMENT = SIDE // 2, 16
DEPTH_BYTES = 128
SLAB_BYTES = SIDE * DEPTH_BYTES
STAGE_BYTES = 2 * SLAB_BYTES
_PLACES = range(0, QUARTER, FRAGMENT)
_RESIDENT = 2  # blocks on a multiprocessor, where they fit: one multiplies while the other stores


class Reading(NamedTuple):
    """How an operand, taken as [place along the tile, k], gets to shared memory."""

    by_chunks: bool  # or else an element at a time
    transposed: bool  # it lies there as [k, place]

    @staticmethod
    def of(p: Product, operand: Operand, position: int) -> Reading:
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


def launch(problem: Tiled, gpu: GPU) -> Grid:
    p = worklists.arranged(problem)
    readings = Reading.of(p, p.a, 0), Reading.of(p, p.b.T, 1)
    return worklists.launch(
        problem,
        SIDE,
        _RESIDENT * gpu.multiprocessors,
        lambda work, count: Persistent(Schedule(work, *readings), count),
    )


def _clipped(f: Function, count: Index, most: int) -> Value:
    return f.value(minimum(maximum(count, 0), most)).cast("trunc", I32)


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
        source, rows, columns = self.source.at(0, start), self.places, self.k - start
        if self.reading.transposed:
            source, rows, columns = source.T, columns, rows
        (self._copy if self.reading.by_chunks else self._gather)(stage, source, rows, columns)

    def _copy(self, stage: Value, source: Matrix, rows: Index, columns: Index) -> None:
        f, across, height = self.f, self.row_bytes // CHUNK, SLAB_BYTES // self.row_bytes
        top, chunk, step = ptx.thread(f) // across, ptx.thread(f) % across, THREADS // across
        first, shared = source.element(top, 0) + chunk * CHUNK, self._chunk(stage, top, chunk)
        # A copy with a size takes four times the instructions.
        for whole in f.branch((rows >= height) & (columns * self.size >= self.row_bytes)):
            size, left = (
                _clipped(f, columns * self.size - chunk * CHUNK, CHUNK),
                _clipped(f, rows - top, SIDE),
            )
            for down in range(0, height, step):
                inside, address = whole or (left > down) & (size > 0), first + down * source.row_stride
                ptx.start_copy(
                    shared + down * self.row_bytes,
                    choose(inside, address, source.address),
                    None if whole else choose(inside, size, 0),
                )

    def _gather(self, stage: Value, source: Matrix, rows: Index, columns: Index) -> None:
        f, type = self.f, lane_type(source.dtype)
        for byte in f.range(ptx.thread(f) * self.size, SLAB_BYTES, THREADS * self.size):
            row, offset, bits = byte // self.row_bytes, byte % self.row_bytes, f.variable(f.value(0, type))
            for _ in f.when((row < rows) & (offset // self.size < columns)):
                bits.set(source.element(row, offset // self.size).load(type))
            (self._chunk(stage, row, offset // CHUNK) + offset % CHUNK).store(bits.get())

    def fragments(self, stage: Value, place: int, step: Index, second: bool) -> list[list[Value]]:
        """Of 16 places and two chunks of k, in the order of the registers that they are needed in.

        That has the halves of k outermost for the first operand, and the halves of the places for the second.
        """
        lane = ptx.thread(self.f) % WARP
        lower, half = (lane // 8 % 2, lane // 16)[:: -1 if second else 1]
        places = self.first + lower * 8
        if self.reading.transposed:
            row = (
                self._chunk(stage, half * 8 + lane % 8, places // 8 + place // 8) + step * 16 * self.row_bytes
            )
        else:
            row = self._chunk(stage, places + lane % 8, half + 2 * step) + place * self.row_bytes
        words = ptx.load_matrices(row, self.reading.transposed)
        if self.source.dtype != FLOAT8:
            return [words]
        # This shuffles k, and does so alike for A and B.
        pairs = [ptx.float16_pairs(word) for word in words]
        if second:
            return [pairs[i] + pairs[i + 2] for i in (0, 1)]
        return [[upper[0], lower[0], upper[1], lower[1]] for upper, lower in (pairs[:2], pairs[2:])]


class Persistent(Template[Schedule]):
    family, threads, shared_bytes = "tensor", THREADS, STAGES * STAGE_BYTES

    def summary(self) -> str:
        pipelined = self.schedule.a.by_chunks and self.schedule.b.by_chunks
        loads = f"{STAGES} stages" if pipelined else "unaligned operands read by elements"
        return f"persistent {SIDE}x{SIDE} tiles on tensor cores, {loads}"

    def body(self, f: Function, s: Schedule, addresses: list[Value]) -> None:
        shared, warp, lane = ptx.shared_memory(f), ptx.thread(f) // WARP, ptx.thread(f) % WARP
        firsts, depth = (
            (warp // 2 * QUARTER, warp % 2 * QUARTER),
            DEPTH_BYTES // s.work.product.a.dtype.itemsize,
        )
        for whole, top, left in s.work.tiles(f, addresses, SIDE):
            p, zero = whole.part(top, left), f.value(0, lane_type(FLOAT32))
            a, b = Slab(p.a, p.m, p.k, s.a, firsts[0]), Slab(p.b.T, p.n, p.k, s.b, firsts[1])
            sums = {
                (i, j): [f.variable(zero) for _ in range(4)] for i in _PLACES for j in range(0, QUARTER, 8)
            }

            def fetch(stage: Index, start: Index) -> None:
                for _ in f.when(start < p.k):
                    a.fetch(shared + stage, start)
                    b.fetch(shared + stage + SLAB_BYTES, start)
                ptx.close_copies(f)

            for number in f.range(STAGES - 1):
                fetch(number * STAGE_BYTES, number * depth)
            ready, free = f.variable(0), f.variable((STAGES - 1) * STAGE_BYTES)
            for start in f.range(0, p.k, depth):
                ptx.await_copies(f, but=STAGES - 2)
                ptx.barrier(f)  # all have also finished with the stage that is free
                fetch(free.get(), start + (STAGES - 1) * depth)
                _multiply(a, b, shared + ready.get(), sums)
                free.set(ready.get())
                ready.set(select(ready.get() < (STAGES - 1) * STAGE_BYTES, ready.get() + STAGE_BYTES, 0))
            ptx.barrier(f)
            tile = Matrix.dense(shared, FLOAT32, (SIDE + 8) * FLOAT32.itemsize)
            mine = tile.at(firsts[0] + lane // 4, firsts[1] + lane % 4 * 2)
            for (i, j), totals in sums.items():
                for down, pair in ((0, totals[:2]), (8, totals[2:])):
                    mine.element(i + down, j).store(join([splat(total.get(), 1) for total in pair]), 8)
            ptx.barrier(f)
            whole.store_tile(top, left, tile, SIDE, THREADS)
            ptx.barrier(f)


def _multiply(a: Slab, b: Slab, stage: Value, sums: dict[tuple[int, int], list[Variable]]) -> None:
    dtype, steps = a.source.dtype, DEPTH_BYTES // CHUNK // 2
    for step in a.f.range(steps) if dtype == FLOAT8 else range(steps):
        rows = {place: a.fragments(stage, place, step, False) for place in _PLACES}
        columns = {place: b.fragments(stage + SLAB_BYTES, place, step, True) for place in _PLACES}
        for (i, j), totals in sums.items():
            values = [total.get() for total in totals]
            for x, y in zip(rows[i], columns[j - j % FRAGMENT], strict=True):
                values = ptx.multiply_matrices(dtype, x, y[2:] if j % FRAGMENT else y[:2], values)
            for total, value in zip(totals, values, strict=True):
                total.set(value)
