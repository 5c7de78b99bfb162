"""The general product, for every dtype and layout. Slabs of A and B pass through shared memory.

Each of 16x16 threads sums squares of 4x4, and reads the next slab into registers meanwhile.
"""

from typing import NamedTuple

from ...codegen import ptx
from ...codegen.builder import Function
from ...codegen.grid import Grid
from ...codegen.ptx import CHUNK
from ...codegen.values import Index, Value
from ...codegen.vectors import Vectors
from ...core.gpus import GPU
from ..common.matrix import Matrix
from ..common.problem import Product
from . import worklists
from .threads import THREADS, Template, element, multiply_add
from .worklists import Tiled, Worklist

SQUARE = 4
SIDE = 16 * SQUARE
_SLAB = 1024  # elements


class Schedule(NamedTuple):
    work: Worklist
    side: int


def launch(problem: Tiled, gpu: GPU) -> Grid:
    p = worklists.arranged(problem)
    fills = min(p.m, p.n) > SIDE and p.batch * p.m * p.n >= gpu.multiprocessors * (2 * SIDE) ** 2
    side = 2 * SIDE if fills and p.dtype.itemsize == 4 and isinstance(problem, Product) else SIDE
    return worklists.launch(
        problem, side, 8 * gpu.multiprocessors, lambda work, operands: Squares(Schedule(work, side), operands)
    )


class Slab:
    """One operand, as [place along the tile, k]. In shared memory it is the transpose, in the sums' dtype."""

    def __init__(self, source: Matrix, places: Index, k: Index, shared: Matrix, side: int) -> None:
        self.source, self.places, self.k, self.shared = source, places, k, shared
        self.f = f = source.address.function
        self.single, depth = Vectors(f.cpu, shared.dtype, 1), _SLAB // side
        mine = (ptx.thread(f) + first for first in range(0, _SLAB, THREADS))
        self.mine = [
            (i // depth, i % depth) if source.by_rows is True else (i % side, i // side) for i in mine
        ]
        self.held = [f.variable(f.value(0, self.single.type)) for _ in self.mine]

    def fetch(self, start: Index) -> None:
        for (place, step), held in zip(self.mine, self.held, strict=True):
            held.set(0)
            for _ in self.f.when((place < self.places) & (start + step < self.k)):
                held.set(
                    element(self.source.element(place, start + step), self.source.dtype, self.shared.dtype)
                )

    def share(self) -> None:
        for (place, step), held in zip(self.mine, self.held, strict=True):
            self.single.store(self.shared.element(step, place), held.get(), 1)


class Squares(Template[Schedule]):
    family = "tiled"

    @property
    def _row_bytes(self) -> int:
        """Padded, so that the threads that write a column meet few banks twice."""
        return (self.schedule.side + SQUARE) * self.schedule.work.product.dtype.itemsize

    @property
    def shared_bytes(self) -> int:
        return self.schedule.side * self._row_bytes

    def summary(self) -> str:
        return f"{self.schedule.side}x{self.schedule.side} tiles through shared memory"

    def body(self, f: Function, s: Schedule, addresses: list[Value]) -> None:
        vectors, depth = Vectors(f.cpu, s.work.product.dtype, SQUARE), _SLAB // s.side
        shared = Matrix.dense(ptx.shared_memory(f), vectors.dtype, self._row_bytes)
        rows, columns = (
            [place * SQUARE + first for first in range(0, s.side, SIDE)]
            for place in (ptx.thread(f) // 16, ptx.thread(f) % 16)
        )
        for whole, top, left in s.work.tiles(f, addresses, s.side):
            p = whole.part(top, left)
            slabs = Slab(p.a, p.m, p.k, shared, s.side), Slab(p.b.T, p.n, p.k, shared.at(depth, 0), s.side)
            sums = [
                [f.variable(f.value(0, vectors.type)) for _ in columns] for _ in range(len(rows) * SQUARE)
            ]
            for slab in slabs:
                slab.fetch(0)
            for start in f.range(0, p.k, depth):
                for slab in slabs:
                    slab.share()
                ptx.barrier(f)
                for slab in slabs:
                    slab.fetch(start + depth)
                for step in range(depth):
                    a, b = (
                        [slab.shared.element(step, place).load(vectors.type, CHUNK) for place in places]
                        for slab, places in zip(slabs, (rows, columns), strict=True)
                    )
                    for row, line in enumerate(sums):
                        factor = vectors.pick(a[row // SQUARE], [row % SQUARE] * SQUARE)
                        for total, other in zip(line, b, strict=True):
                            total.set(multiply_add(vectors, factor, other, total.get()))
                ptx.barrier(f)
            for row, line in enumerate(sums):
                for total, column in zip(line, columns, strict=True):
                    shared.element(rows[row // SQUARE] + row % SQUARE, column).store(total.get(), CHUNK)
            ptx.barrier(f)
            whole.store_tile(top, left, shared, s.side, THREADS)
            ptx.barrier(f)
