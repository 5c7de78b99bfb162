"""Small products of sizes that are known only when they run, with no masks and no copies.

A tile that would pass the last row repeats it, and a vector that would pass the last column moves back over
its neighbour. Both just compute some results twice, and the few shapes of tile leave little to mispredict.
"""

from ...codegen.builder import Function
from ...codegen.roster import Entry
from ...codegen.values import Index, equal, minimum, select
from ...codegen.vectors import Vectors
from ..matrix import Matrix
from ..panels import plain_reader
from ..shapes import tallest
from ..tile import Accumulators, accumulate, row_starts, zeros


def multiply(
    f: Function, a: Matrix, b: Matrix, c: Matrix, m: Index, n: Index, k: Index, following: Entry
) -> None:
    """All three have contiguous rows."""
    widest = Vectors.widest(f.cpu, c.dtype)
    most = 4 if f.cpu.vector_registers > 16 else 3
    widths = [widest.width >> halvings for halvings in range(widest.width.bit_length())]
    for case in f.cases(*(n >= width for width in widths[:-1])):
        vectors = widest._replace(width=widths[case])
        if case:  # two of these span any n up to the next width
            _strip(f, vectors, a, b, c, m, k, [0, n - vectors.width][: 1 + (vectors.width > 1)])
            continue
        column = f.variable(0)
        for _ in f.repeat(lambda: column.get() < n, first=True):
            left = (n - column.get() + (vectors.width - 1)) // vectors.width
            # A last strip of one vector would wait on its few sums.
            across = select(equal(left, most + 1), most - 1, minimum(left, most))
            for fewer in f.cases(*(equal(across, count) for count in range(most, 1, -1))):
                starts = [column.get() + index * vectors.width for index in range(most - fewer)]
                _strip(f, vectors, a, b, c, m, k, [*starts[:-1], minimum(starts[-1], n - vectors.width)])
            column.set(column.get() + across * vectors.width)


def _strip(
    f: Function, vectors: Vectors, a: Matrix, b: Matrix, c: Matrix, m: Index, k: Index, columns: list[Index]
) -> None:
    height = min(4 if f.cpu.vector_registers == 16 else 6, tallest(vectors, len(columns)))
    b = b.at(0, columns[0])
    offsets = [index * vectors.width for index in range(len(columns) - 1)] + [columns[-1] - columns[0]]
    read = plain_reader(vectors, b, [(offset, vectors.width) for offset in offsets])
    for top in f.range(0, m, height):
        rows = [top, *(minimum(top + row, m - 1) for row in range(1, height))]
        totals = Accumulators(f, zeros(f, vectors, height, len(columns)))
        accumulate(f, vectors, totals, a, row_starts(a, rows), b, read, k, 1)
        for row, sums in zip(rows, totals.get(), strict=True):
            for column, vector in zip(columns, sums, strict=True):
                c.element(row, column).store(vector)
