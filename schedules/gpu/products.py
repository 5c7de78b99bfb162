"""One product as a kernel sees it, and the storing of its sums through the epilogue."""

from collections.abc import Sequence
from typing import NamedTuple

from ...codegen import ptx
from ...codegen.formulas import Formula
from ...codegen.ptx import CHUNK
from ...codegen.values import I64, Index, Value, equal
from ...codegen.vectors import Vectors
from ...core.dtypes import DType
from ..common.matrix import Matrix
from ..common.numbers import Layout, dynamic
from ..common.problem import Operand, Product
from ..elementwise.pointwise import Expression, Fused
from .threads import in_triangle


class Bound(NamedTuple):
    m: Index
    n: Index
    k: Index
    a: Matrix
    b: Matrix
    c: Matrix
    epilogue: Expression
    triangle: int

    def part(self, top: Index, left: Index) -> Bound:
        """From this element of C on."""
        matrices = self.a.at(top, 0), self.b.at(0, left), self.c.at(top, left)
        return Bound(
            self.m - top, self.n - left, self.k, *matrices, self.epilogue.at(top, left), self.triangle
        )

    def store(self, row: Index, column: Index, total: Value, width: int = 1) -> None:
        """One element, if C has it. Or so many, at an address that is a multiple of their size."""
        f, address = total.function, self.c.element(row, column)
        vectors = Vectors(f.cpu, self.c.dtype, width)
        for _ in f.when((row < self.m) & (column < self.n) & in_triangle(self.triangle, row, column)):
            result = self.epilogue.at(row, column).compute(vectors, width, total)
            if width > 1:
                address.store(result, width * self.c.dtype.itemsize)
            else:
                vectors.store(address, result, 1)

    def store_tile(self, top: Index, left: Index, sums: Matrix, side: int, threads: int) -> None:
        """From shared memory. So the epilogue is emitted once, and neighbouring threads write neighbours."""
        f, width = sums.address.function, min(8, CHUNK // self.c.dtype.itemsize)
        size = width * self.c.dtype.itemsize
        wide: Index = False
        if self.c.by_rows is True and not self.triangle and self.c.dtype.kind != "b":
            wide = equal((self.c.address.cast("ptrtoint", I64) | self.c.row_stride) % size, 0) & (
                left + side <= self.n
            )
        for by_chunks in f.branch(wide):
            step = width if by_chunks else 1
            for index in f.range(ptx.thread(f) * step, side * side, threads * step):
                address, row, column = (
                    sums.element(index // side, index % side),
                    top + index // side,
                    left + index % side,
                )
                type = Vectors(f.cpu, sums.dtype, step).type
                total = address.load(type, min(CHUNK, step * sums.dtype.itemsize))
                self.store(row, column, total, step)


class Numbers(NamedTuple):
    m: Index
    n: Index
    k: Index
    a: Layout
    b: Layout
    c: Layout
    epilogue: Fused
    triangle: int

    @staticmethod
    def of(p: Product, exact: bool = False) -> Numbers:
        epilogue = Fused.of(p.epilogue or Formula((p.dtype,)), p.extras)
        layouts = (Layout.of(x, True) if exact else _by_kind(x) for x in (p.a, p.b, p.c))
        a, b, c = layouts
        return Numbers(
            dynamic(p.m, exact), dynamic(p.n, exact), dynamic(p.k, exact), a, b, c, epilogue, p.triangle
        )

    @property
    def dtype(self) -> DType:
        """Of the sums."""
        return self.epilogue.formula.inputs[0]

    def bind(self, addresses: Sequence[Value]) -> Bound:
        a, b, c = (Matrix(address, *layout) for address, layout in zip(addresses, self[3:6], strict=False))
        return Bound(self.m, self.n, self.k, a, b, c, self.epilogue.bind(addresses[3:]), self.triangle)


def _by_kind(x: Operand) -> Layout:
    """The stride of the contiguous axis is built in."""
    return Layout(
        x.dtype, dynamic(x.row_stride, x.by_columns and not x.by_rows), dynamic(x.column_stride, x.by_rows)
    )
