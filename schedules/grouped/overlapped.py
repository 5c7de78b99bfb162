"""Small products of sizes that are known only when they run, with no masks and no copies.

A tile that would pass the last row repeats it, and a vector that would pass the last column moves back over
its neighbour. Both just compute some results twice, and the few shapes of tile leave little to mispredict.
"""

from ...codegen.builder import Function
from ...codegen.kernel import CACHE_LINE
from ...codegen.roster import A, B, C, Entry
from ...codegen.values import Index, ceil_div, equal, maximum, minimum, select
from ...codegen.vectors import Vectors
from ..common.matrix import Matrix
from ..matmul.panels import plain_reader
from ..matmul.shapes import tallest
from ..matmul.tile import Accumulators, accumulate, row_starts, zeros

LEAST_FETCHED_WORK = 20_000  # before smaller products, the CPU's own prefetching does as well


class Fetcher:
    """Brings the next product's operands into the cache, a few lines before each tile."""

    def __init__(self, f: Function, following: Entry, tiles: Index, work: Index) -> None:
        self._f = f
        self._wanted = f.value(work >= LEAST_FETCHED_WORK)
        self._streams = [(f.variable(following.address), f.variable(0)) for _ in range(3)]
        for _ in f.when(self._wanted):
            m, n, k = following.sizes
            for (index, sizes), (cursor, step) in zip(
                ((B, (k, n)), (A, (m, k)), (C, (m, n))), self._streams, strict=True
            ):
                address, *strides = following.operand(index)
                span = f.value(maximum(*(size * stride for size, stride in zip(sizes, strides, strict=True))))
                cursor.set(address)
                step.set(
                    select(
                        span.compare("ule", f.cpu.l2_bytes // 4),
                        ceil_div(span, tiles * CACHE_LINE) * CACHE_LINE,
                        0,
                    )
                )

    def advance(self) -> None:
        for _ in self._f.when(self._wanted):
            for cursor, step in self._streams:
                for offset in self._f.range(0, step.get(), CACHE_LINE):
                    (cursor.get() + offset).prefetch()
                cursor.set(cursor.get() + step.get())


def multiply(
    f: Function, a: Matrix, b: Matrix, c: Matrix, m: Index, n: Index, k: Index, following: Entry
) -> None:
    """All three have contiguous rows."""
    widest = Vectors.widest(f.cpu, c.dtype)
    most = 4 if f.cpu.vector_registers > 16 else 3
    fetcher = Fetcher(f, following, ceil_div(m, 4) * ceil_div(n, most * widest.width), m * n * k)
    widths = [widest.width >> halvings for halvings in range(widest.width.bit_length())]
    for case in f.cases(*(n >= width for width in widths[:-1])):
        vectors = widest._replace(width=widths[case])
        if case:  # two of these span any n up to the next width
            _strip(f, vectors, fetcher, a, b, c, m, k, [0, n - vectors.width][: 1 + (vectors.width > 1)])
            continue
        column = f.variable(0)
        for _ in f.repeat(lambda: column.get() < n, first=True):
            left = (n - column.get() + (vectors.width - 1)) // vectors.width
            # A last strip of one vector would wait on its few sums.
            across = select(equal(left, most + 1), most - 1, minimum(left, most))
            for fewer in f.cases(*(equal(across, count) for count in range(most, 1, -1))):
                starts = [column.get() + index * vectors.width for index in range(most - fewer)]
                _strip(
                    f, vectors, fetcher, a, b, c, m, k, [*starts[:-1], minimum(starts[-1], n - vectors.width)]
                )
            column.set(column.get() + across * vectors.width)


def _strip(
    f: Function,
    vectors: Vectors,
    fetcher: Fetcher,
    a: Matrix,
    b: Matrix,
    c: Matrix,
    m: Index,
    k: Index,
    columns: list[Index],
) -> None:
    height = min(4 if f.cpu.vector_registers == 16 else 6, tallest(vectors, len(columns)))
    b = b.at(0, columns[0])
    offsets = [index * vectors.width for index in range(len(columns) - 1)] + [columns[-1] - columns[0]]
    read = plain_reader(vectors, b, [(offset, vectors.width) for offset in offsets])
    for top in f.range(0, m, height):
        rows = [top, *(minimum(top + row, m - 1) for row in range(1, height))]
        fetcher.advance()
        totals = Accumulators(f, zeros(f, vectors, height, len(columns)))
        accumulate(f, vectors, totals, a, row_starts(a, rows), b, read, k, 1)
        for row, sums in zip(rows, totals.get(), strict=True):
            for column, vector in zip(columns, sums, strict=True):
                c.element(row, column).store(vector)
