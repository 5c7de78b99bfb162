"""Products with no tile to share: a thread sums a few rows of one column, straight from memory.

That suits stacks of small matrices, which the caches hold. For a thin result, a warp shares each long sum.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ...codegen import ptx
from ...codegen.builder import Function
from ...codegen.grid import Grid
from ...codegen.ptx import WARP
from ...codegen.values import Index, Value, ceil_div, equal, minimum
from ...codegen.vectors import Vectors
from ..matrix import spans
from ..numbers import late, separate
from ..problem import Axis, Product
from .products import Numbers
from .threads import Template, blocks_for, element, item, late_axes, multiply_add, tasks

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
    team: int


def launch(problem: Product, multiprocessors: int) -> Grid:
    p = problem.oriented()
    return _launch(
        p, max(p.m, p.n, p.k) <= LIMIT and (p.exact or p.batch >= _REPAYS_COMPILING), 1, multiprocessors
    )


def launch_thin(problem: Product, multiprocessors: int) -> Grid:
    p = problem.arranged()
    along_k = p.b.by_columns if p.m <= p.n else p.a.by_rows
    shares = p.k > LIMIT and (along_k or p.batch * ceil_div(p.m, ROWS) * p.n < _ENOUGH_THREADS)
    return _launch(p, False, WARP if shares else 1, multiprocessors)


def _launch(p: Product, exact: bool, team: int, multiprocessors: int) -> Grid:
    rows = ceil_div(p.m, ceil_div(p.m, ROWS)) if exact or p.m == 1 else ROWS
    total = p.batch * ceil_div(p.m, rows) * p.n
    schedule, arguments = separate(Schedule(Numbers.of(p, exact), late_axes(p.axes), late(total), rows, team))
    return Grid(
        Columns(schedule, len(p.order)), p.order, arguments, blocks_for(total * team, multiprocessors)
    )


class Columns(Template[Schedule]):
    @property
    def family(self) -> str:
        return "small" if self.schedule.team == 1 else "rows"

    def summary(self) -> str:
        return f"a {'thread' if self.schedule.team == 1 else 'warp'} for each {self.schedule.rows}x1 tile"

    def body(self, f: Function, s: Schedule, addresses: list[Value]) -> None:
        (m, n, k), vectors = s.product[:3], Vectors(f.cpu, s.product.dtype, 1)
        down, member = ceil_div(m, s.rows), ptx.thread(f) % s.team if s.team > 1 else 0
        for index in tasks(f, s.total, s.team):
            column, top = index % n, index // n % down * s.rows
            p = s.product.bind(item(s.axes, addresses, index // n // down))
            rows = [p.a.at(minimum(top + row, m - 1), 0) for row in range(s.rows)]
            sums = [f.variable(f.value(0, vectors.type)) for _ in rows]
            for step in _steps(f, k, vectors) if isinstance(k, int) else f.range(member, k, s.team):
                b = element(p.b.element(step, column), p.b.dtype, vectors.dtype)
                for a, total in zip(rows, sums, strict=True):
                    factor = element(a.element(0, step), a.dtype, vectors.dtype)
                    total.set(multiply_add(vectors, factor, b, total.get()))
            totals = [ptx.warp_total(x.get(), Value.__add__) if s.team > 1 else x.get() for x in sums]
            for _ in f.when(equal(member, 0)):
                for row, value in enumerate(totals):
                    p.store(top + row, column, value)


def _steps(f: Function, k: int, vectors: Vectors) -> Iterator[Index]:
    """Unrolled only so far, as ptxas gives each load a register."""
    stretches = spans(f, k, _UNROLLED_BYTES // vectors.dtype.itemsize)
    return (start + step for start, length in stretches for step in range(int(length)))
