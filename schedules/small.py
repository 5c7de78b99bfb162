"""The kernel for tiny matrices of one exact shape: straight-line code with B in registers."""

from dataclasses import dataclass
from functools import partial

from ..codegen.builder import Function
from ..codegen.kernel import Frame, Kernel, Launch
from ..codegen.values import Value
from ..codegen.vectors import Vectors
from ..core.cpus import CPU
from .matrix import Matrix, load_row, load_transposing, store_row
from .numbers import Layout
from .problem import Product
from .sharing import cycles
from .tile import multiply_step, pieces, zeros
from .worklist import Worklist, batch_arguments

MAX_EXTENT = 16
MAX_STEPS = 160  # vector multiply-adds in one item; past this, loops are as fast and compile sooner


def rejects(product: Product, cpu: CPU) -> str | None:
    for name, extent in zip("mnk", (product.m, product.n, product.k), strict=True):
        if extent > MAX_EXTENT:
            return f"{name} = {extent} is above its limit of {MAX_EXTENT}"
    if not product.exact:
        return "the matrices' sizes are not fixed"
    if product.converts:
        return "the operands need converting"
    product = product.oriented()
    vectors = Vectors.widest(cpu, product.dtype)
    steps = product.m * product.k * len(pieces(product.n, vectors.width)) * vectors.parts
    return f"{steps} vector operations are too many to unroll" if steps > MAX_STEPS else None


def launch(product: Product, cpu: CPU, threads: int) -> Launch:
    product = product.oriented()
    layouts = (Layout.of(operand, fixed=True) for operand in (product.a, product.b, product.c))
    kernel = Small(product.m, product.n, product.k, *layouts)
    return Launch(kernel, product.order, batch_arguments(product.axes), product.batch, cycles(product, cpu))


@dataclass(frozen=True)
class Small(Kernel):
    m: int
    n: int
    k: int
    a: Layout
    b: Layout
    c: Layout

    def summary(self) -> str:
        return f"unrolled for {self.m}x{self.n}x{self.k}"

    def emit(self, f: Function, frame: Frame) -> None:
        vectors = Vectors.widest(f.cpu, self.c.dtype).narrowed(self.n)
        for a, b, c in Worklist(f, frame, frame.arguments, 3).items():
            self._multiply(f, vectors, Matrix(a, *self.a), Matrix(b, *self.b), Matrix(c, *self.c))

    def _multiply(self, f: Function, vectors: Vectors, a: Matrix, b: Matrix, c: Matrix) -> None:
        columns = pieces(self.n, vectors.width)
        b_rows = list(
            zip(*(self._load(vectors, b.at(0, start), count) for start, count in columns), strict=True)
        )
        for row in range(self.m):
            tile = zeros(f, vectors, 1, len(columns))
            for step, b_row in enumerate(b_rows):
                tile = multiply_step(vectors, tile, partial(a.at(row, step).broadcast, vectors), b_row)
            for (start, count), vector in zip(columns, tile[0], strict=True):
                store_row(vectors, c.at(row, start), vector, count)

    def _load(self, vectors: Vectors, b: Matrix, columns: int) -> list[Value]:
        if b.by_rows or not b.T.by_rows:
            return [load_row(vectors, b.at(row, 0), columns) for row in range(self.k)]
        return [
            vector
            for row, count in pieces(self.k, vectors.granule)
            for vector in load_transposing(vectors, b.at(row, 0), count, columns)
        ]
