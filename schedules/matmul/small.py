"""The kernel for tiny matrices of one exact shape: straight-line code with B in registers."""

from dataclasses import dataclass
from functools import partial

from ...codegen.builder import Function
from ...codegen.dot import dot_for
from ...codegen.kernel import Frame, Kernel, Launch
from ...codegen.values import Value
from ...codegen.vectors import Vectors
from ...core.cpus import CPU
from ..common.matrix import Matrix, load_row, load_transposing, store_row
from ..common.numbers import Layout
from ..common.problem import Product
from ..common.worklist import Worklist, batch_arguments
from ..elementwise.pointwise import Fused, triangle_span
from .sharing import cycles
from .tile import multiply_step, pieces, zeros

MAX_EXTENT = 16
MAX_STEPS = 160  # vector multiply-adds in one item; past this, loops are as fast and compile sooner


def rejects(product: Product, cpu: CPU) -> str | None:
    for name, extent in zip("mnk", (product.m, product.n, product.k), strict=True):
        if extent > MAX_EXTENT:
            return f"{name} = {extent} is above its limit of {MAX_EXTENT}"
    if not product.exact:
        return "the matrices' sizes are not fixed"
    if (dot := dot_for(cpu, product.a.dtype, product.b.dtype, product.dtype)) and product.dtype.kind == "f":
        return f"the any-size kernel sums {dot.depth} products at a time, which rounds differently"
    if not rounds_alike(product):
        return "its complex sums would round differently from the any-size kernel's"
    product = product.oriented()
    vectors = Vectors.widest(cpu, product.dtype)
    steps = product.m * product.k * len(pieces(product.n, vectors.width)) * vectors.parts
    if product.epilogue:
        steps += int(product.m * len(pieces(product.n, vectors.width)) * product.epilogue.cycles)
    held = product.k * len(pieces(product.n, vectors.width)) * vectors.parts
    if product.m > 2 and held > cpu.vector_registers - 4:
        return f"the second operand would fill {held} registers"
    return f"{steps} vector operations are too many to unroll" if steps > MAX_STEPS else None


def rounds_alike(product: Product) -> bool:
    """Whether an item taken by itself gives the bits that it does in its batch, which may be folded."""
    return product.dtype.kind != "c" or product.oriented().swapped == product.arranged().swapped


def launch(product: Product, cpu: CPU, threads: int) -> Launch:
    product = product.oriented()
    a, b, c = (Layout.of(operand, fixed=True) for operand in (product.a, product.b, product.c))
    extras = [extra._replace(fixed=True) for extra in product.extras]
    epilogue = product.epilogue and Fused.of(product.epilogue, extras, fixed=True)
    kernel = Small(product.m, product.n, product.k, a, b, c, epilogue, product.triangle)
    return Launch(kernel, product.order, batch_arguments(product.axes), product.batch, cycles(product, cpu))


@dataclass(frozen=True)
class Small(Kernel):
    m: int
    n: int
    k: int
    a: Layout
    b: Layout
    c: Layout
    epilogue: Fused | None
    triangle: int

    def summary(self) -> str:
        return f"unrolled for {self.m}x{self.n}x{self.k}"

    def emit(self, f: Function, frame: Frame) -> None:
        operands = 3 + (len(self.epilogue.layouts) if self.epilogue else 0)
        for addresses in Worklist(f, frame, frame.arguments, operands).items():
            self.emit_item(f, addresses, frame.scratch)

    def emit_item(self, f: Function, addresses: list[Value], scratch: Value) -> None:
        dtype = self.epilogue.formula.inputs[0] if self.epilogue else self.c.dtype
        vectors = Vectors.widest(f.cpu, dtype).narrowed(self.n)
        a, b, c = Matrix(addresses[0], *self.a), Matrix(addresses[1], *self.b), Matrix(addresses[2], *self.c)
        columns = pieces(self.n, vectors.width)
        b_rows = list(
            zip(*(self._load(vectors, b.at(0, start), count) for start, count in columns), strict=True)
        )
        for row in range(self.m):
            tile = zeros(f, vectors, 1, len(columns))
            for step, b_row in enumerate(b_rows):
                tile = multiply_step(vectors, tile, partial(a.at(row, step).broadcast, vectors), b_row)
            first, last = triangle_span(self.triangle, row, self.n)
            for (start, count), vector in zip(columns, tile[0], strict=True):
                if (kept := min(start + count, last) - (left := max(start, first))) <= 0:
                    continue
                narrow = vectors.narrowed(kept) if self.triangle else vectors
                vector = vectors.pick(vector, range(left - start, left - start + narrow.width))
                if self.epilogue:
                    vector = self.epilogue.bind(addresses[3:]).at(row, left).compute(narrow, kept, vector)
                store_row(narrow._replace(dtype=c.dtype), c.at(row, left), vector, kept)

    def _load(self, vectors: Vectors, b: Matrix, columns: int) -> list[Value]:
        if b.by_rows or not b.T.by_rows:
            return [load_row(vectors, b.at(row, 0), columns) for row in range(self.k)]
        return [
            vector
            for row, count in pieces(self.k, vectors.granule)
            for vector in load_transposing(vectors, b.at(row, 0), count, columns)
        ]
