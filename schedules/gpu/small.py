"""Products with no tile to share: a thread sums a few rows of a few columns, straight from memory.

That suits stacks of small matrices, which the caches hold. For a thin result, a warp shares each long sum.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from ...codegen import ptx
from ...codegen.builder import Function
from ...codegen.grid import Grid
from ...codegen.ptx import CHUNK, WARP
from ...codegen.values import Index, Value, ceil_div, equal, minimum
from ...codegen.vectors import Vectors
from ...core.gpus import GPU
from ..common.matrix import Matrix, spans
from ..common.numbers import dynamic, separate
from ..common.problem import Axis, Operand, Product
from .products import Numbers
from .threads import Template, aligned_elements, blocks_for, dynamic_axes, item, multiply_add, tasks

LIMIT, ROWS = 32, 4
_REPAYS_COMPILING = 4096  # items
_UNROLLED_BYTES = 64
_ENOUGH_THREADS = 2**15


def rejects(problem: Product) -> str | None:
    p = problem.oriented()
    sizes = (("n", p.n), ("k", p.k), ("m", p.m * (max(p.n, p.k) > LIMIT // 2)))
    return next(
        (f"{name} = {size} is above its limit of {LIMIT}" for name, size in sizes if size > LIMIT), None
    )


def rejects_thin(problem: Product) -> str | None:
    p = problem.arranged()
    return f"m = {p.m} and n = {p.n} are both above its limit of {ROWS}" if min(p.m, p.n) > ROWS else None


class Schedule(NamedTuple):
    product: Numbers
    axes: tuple[Axis, ...]
    total: Index
    rows: int  # for each thread
    columns: int
    team: int
    depth: int  # the steps along k that one access reads


def launch(problem: Product, gpu: GPU) -> Grid:
    p = problem.oriented()
    return _launch(p, max(p.m, p.n, p.k) <= LIMIT and (p.exact or p.batch >= _REPAYS_COMPILING), 1, gpu)


def launch_thin(problem: Product, gpu: GPU) -> Grid:
    p = problem.arranged()
    along_k = p.b.by_columns if p.m <= p.n else p.a.by_rows
    shares = p.k > LIMIT and (along_k or p.batch * ceil_div(p.m, ROWS) * p.n < _ENOUGH_THREADS)
    return _launch(p, False, WARP if shares else 1, gpu)


def _launch(p: Product, exact: bool, team: int, gpu: GPU) -> Grid:
    rows = ceil_div(p.m, ceil_div(p.m, ROWS)) if exact or p.m == 1 else ROWS
    depth, columns = _widest(p, 0, p.a, p.m, p.k) if exact or team > 1 else 1, 1
    if team > 1:
        depth = min(depth, _widest(p, 1, p.b.T, p.n, p.k))
    elif exact and not p.triangle:
        columns = min(_widest(p, 1, p.b, p.k, p.n), _widest(p, 2, p.c, p.m, p.n), ROWS)
    total = p.batch * ceil_div(p.m, rows) * p.n // columns
    numbers = Numbers.of(p, exact), dynamic_axes(p.axes), dynamic(total)
    schedule, arguments = separate(Schedule(*numbers, rows, columns, team, depth))
    return Grid(Columns(schedule, len(p.order)), p.order, arguments, blocks_for(total * team, gpu))


def _widest(p: Product, position: int, x: Operand, count: int, length: int) -> int:
    """How many elements of each of `count` rows one aligned access can take."""
    if not (p.aligned and x.by_rows and x.dtype.kind != "b"):
        return 1
    strides = x.row_stride if count > 1 else 0, *(axis.strides[position] for axis in p.axes)
    return max(math.gcd(CHUNK, length * x.dtype.itemsize, *strides) // x.dtype.itemsize, 1)


class Columns(Template[Schedule]):
    @property
    def family(self) -> str:
        return "small" if self.schedule.team == 1 else "rows"

    def summary(self) -> str:
        s = self.schedule
        return f"a {'thread' if s.team == 1 else 'warp'} for each {s.rows}x{s.columns} tile"

    def body(self, f: Function, s: Schedule, addresses: list[Value]) -> None:
        down, across = ceil_div(s.product.m, s.rows), s.product.n // s.columns
        for index in tasks(f, s.total, s.team):
            left, top = index % across * s.columns, index // across % down * s.rows
            p = s.product.bind(item(s.axes, addresses, index // across // down))
            rows = [p.a.at(minimum(top + row, p.m - 1), 0) for row in range(s.rows)]
            totals = (_shared_sums if s.team > 1 else _own_sums)(f, s, rows, p.b.at(0, left))
            for _ in f.when(s.team == 1 or equal(ptx.thread(f) % s.team, 0)):
                for row, value in enumerate(totals):
                    p.store(top + row, left, value, s.columns)


def _own_sums(f: Function, s: Schedule, rows: list[Matrix], b: Matrix) -> list[Value]:
    k, dtype = s.product.k, s.product.dtype
    along, across = Vectors(f.cpu, dtype, s.depth), Vectors(f.cpu, dtype, s.columns)
    sums = [f.variable(f.value(0, across.type)) for _ in rows]
    for start in _steps(f, k, s.depth, along) if isinstance(k, int) else f.range(k):
        factors = [aligned_elements(along, a.element(0, start), a.dtype) for a in rows]
        for step in range(s.depth):
            line = aligned_elements(across, b.element(start + step, 0), b.dtype)
            for factor, total in zip(factors, sums, strict=True):
                total.set(multiply_add(across, along.pick(factor, [step] * s.columns), line, total.get()))
    return [total.get() for total in sums]


def _steps(f: Function, k: int, depth: int, vectors: Vectors) -> Iterator[Index]:
    """Unrolled only so far, as ptxas gives each load a register."""
    stretches = spans(f, k, max(_UNROLLED_BYTES // vectors.dtype.itemsize, depth))
    return (start + step for start, length in stretches for step in range(0, int(length), depth))


def _shared_sums(f: Function, s: Schedule, rows: list[Matrix], b: Matrix) -> list[Value]:
    """Of one column."""
    vectors = Vectors(f.cpu, s.product.dtype, s.depth)
    sums = [f.variable(f.value(0, vectors.type)) for _ in rows]
    for start in f.range(ptx.thread(f) % s.team * s.depth, s.product.k, s.team * s.depth):
        column = aligned_elements(vectors, b.element(start, 0), b.dtype)
        for a, total in zip(rows, sums, strict=True):
            factors = aligned_elements(vectors, a.element(0, start), a.dtype)
            total.set(multiply_add(vectors, factors, column, total.get()))
    lanes = ([vectors.pick(total.get(), [lane]) for lane in range(s.depth)] for total in sums)
    return [ptx.warp_total(functools.reduce(Value.__add__, each), Value.__add__) for each in lanes]
