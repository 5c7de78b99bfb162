"""The kernel for a few rows against a transposed B: dot products, vectorised along k."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from ...codegen.builder import Function
from ...codegen.kernel import Frame, Kernel, Launch
from ...codegen.values import Index, Value, ceil_div
from ...codegen.vectors import Vectors
from ...core.cpus import CPU
from ..common.matrix import Matrix, either, load_row, pack, padded_row, spans, store_row
from ..common.numbers import Layout, assemble, dynamic, separate
from ..common.problem import Product
from ..common.worklist import Blocks, Worklist, batch_arguments
from ..elementwise import pointwise
from ..elementwise.pointwise import Fused
from .shapes import Tiling, ladder
from .sharing import can_be_cut, column_blocks, cycles
from .tile import (
    Accumulators,
    Run,
    each_tile,
    even_depth,
    multiply_step,
    pieces,
    position,
    share,
    tile_count,
    zeros,
)

MAX_ROWS = 12
DEPTH_BYTES = 16384  # long sums go in blocks, which bounds the scratch and the rounding error
TILE_COLUMNS = 4
GATHERED_COLUMNS = 1040


def arranged(product: Product, cpu: CPU) -> Product | None:
    """The product with its few rows in A, if dot products suit it."""
    width = Vectors.widest(cpu, product.dtype).width
    # Each result costs a sum across a vector, which only a long enough k repays.
    few = min(MAX_ROWS, product.k // width)
    for way in sorted((product, product.transposed()), key=lambda way: way.m):
        fills_vectors = way.m >= width and way.a.by_columns and way.c.by_columns
        b = way.b  # without a contiguous axis, it is best gathered along its finer one, and only once
        along_k = b.by_columns or (
            not b.by_rows and way.m <= 3 and 0 < abs(b.row_stride) <= abs(b.column_stride)
        )
        if way.m <= few and along_k and not fills_vectors:
            return way
    return None


class Schedule(NamedTuple):
    m: Index
    k: Index
    a: Layout
    b: Layout
    c: Layout
    rows: tuple[Run, ...]
    columns: tuple[Run, ...]
    kc: Index
    blocks: Blocks
    pack_a: Index
    a_panel_stride: Index
    epilogue: Fused | None
    triangle: int
    sums: Index | None  # where in the scratch they gather, if not in C


def tiling(vectors: Vectors, m: Index, n: Index, m_fixed: bool = False, n_fixed: bool = False) -> Tiling:
    mr = min(3, (vectors.cpu.vector_registers - TILE_COLUMNS - vectors.spare_registers) // TILE_COLUMNS)
    widths = range(TILE_COLUMNS, 0, -1) if n_fixed else (TILE_COLUMNS, 1)
    return Tiling(ladder(m, range(mr, 0, -1), m_fixed), ladder(n, widths, n_fixed))


def launch(product: Product, cpu: CPU, threads: int) -> Launch:
    """`product` is as `arranged` gave it."""
    vectors = Vectors.widest(cpu, product.dtype)
    exact = replace(product, fixed=product.fixed._replace(n=True)).exact  # but perhaps for the long side
    m, n, k, size = product.m, product.n, product.k, product.dtype.itemsize
    kc = min(k, DEPTH_BYTES // size)
    rows, columns = tiling(vectors, m, n, exact, product.exact)
    pack_a = not product.a.by_rows or product.a.dtype != product.dtype
    whole = product.exact and not can_be_cut(product, cpu)
    # Each block reads its own stretch of B from end to end, so more of them cost nothing.
    blocks = column_blocks(product, cpu, 4 * threads if threads > 1 else 1, 1, n // TILE_COLUMNS)
    if product.gathers:
        blocks *= ceil_div(n, blocks * (GATHERED_COLUMNS - 2 * TILE_COLUMNS))
        whole = whole and blocks == 1
    a_bytes = pack_a * m * padded_row(kc * size)
    schedule = Schedule(
        m=dynamic(m, exact),
        k=dynamic(k, exact),
        a=Layout.of(product.a, exact),
        b=Layout.of(product.b, exact)._replace(row_stride=Layout.by_kind(product.b.T, exact).column_stride),
        c=(Layout.by_kind if product.epilogue else Layout.of)(product.c, exact),
        rows=rows,
        columns=columns,
        kc=dynamic(kc, exact),
        blocks=Blocks(1, dynamic(blocks, whole)),
        pack_a=dynamic(pack_a, exact or product.a.dtype != product.dtype),
        a_panel_stride=dynamic(padded_row(kc * size), exact),
        epilogue=product.epilogue and Fused.of(product.epilogue, product.extras, exact),
        triangle=product.triangle,
        sums=dynamic(a_bytes, exact) if product.gathers else None,
    )
    schedule, arguments = separate(schedule)
    return Launch(
        Dots(schedule),
        product.order,
        arguments + batch_arguments(product.axes),
        tasks=product.batch * blocks,
        cycles=cycles(product, cpu),
        scratch_bytes=a_bytes + product.gathers * m * GATHERED_COLUMNS * size,
    )


@dataclass(frozen=True)
class Dots(Kernel):
    schedule: Schedule

    def summary(self) -> str:
        return f"dot products for {'this shape' if isinstance(self.schedule.m, int) else 'any size'}"

    def emit(self, f: Function, frame: Frame) -> None:
        s, arguments = assemble(self.schedule, frame.arguments)
        work = Worklist(f, frame, arguments, 3 + (len(s.epilogue.layouts) if s.epilogue else 0))
        for addresses, _, block in work.tasks(s.blocks):
            task(f, s, addresses, frame.scratch, block)

    def emit_item(self, f: Function, addresses: list[Value], scratch: Value) -> None:
        task(f, self.schedule, addresses, scratch, 0)


def task(f: Function, s: Schedule, addresses: list[Value], scratch: Value, block: Index) -> None:
    dtype = s.epilogue.formula.inputs[0] if s.epilogue else s.c.dtype
    vectors, panel = Vectors.widest(f.cpu, dtype), Matrix.dense(scratch, dtype, s.a_panel_stride)
    c, strips = Matrix(addresses[2], *s.c), share(s.columns, block, s.blocks.columns)
    left, right = (position(s.columns, strip) for strip in strips)
    sums = (
        c
        if s.sums is None
        else Matrix.dense(scratch + s.sums, dtype, GATHERED_COLUMNS * dtype.itemsize).at(0, 0 - left)
    )
    for start in f.range(0, s.k, s.kc):
        depth = even_depth(s.k, s.kc, start)
        a, b = Matrix(addresses[0], *s.a).at(0, start), Matrix(addresses[1], *s.b).at(start, 0)
        for _ in f.when(s.pack_a > 0):
            f.call_shared(pack, vectors, a, panel, s.m, depth)
        a = either(s.pack_a > 0, panel, a)
        for _, column, width in each_tile(f, s.columns, *strips):
            for _, row, height in each_tile(f, s.rows, 0, tile_count(s.rows)):
                tile = _dot_tile(f, vectors, a.at(row, 0), b.at(0, column), height, width, depth)
                _store(f, vectors, sums.at(row, column), tile, start)
    if s.epilogue:
        finish = s.epilogue.bind(addresses[3:]).after(sums).at(0, left)
        pointwise.apply_to_triangle(f, finish, c.at(0, left), s.m, right - left, s.triangle, 0 - left)


def _dot_tile(
    f: Function, vectors: Vectors, a: Matrix, b: Matrix, height: int, width: int, depth: Index
) -> list[list[Value]]:
    totals = Accumulators(f, zeros(f, vectors, width, height))
    for step, count in spans(f, depth, vectors.width):
        rows = [vectors.load(a.element(row, step), a.dtype, count) for row in range(height)]

        def column_of_b(column: int, part: int) -> Value:
            return vectors.part(load_row(vectors, b.at(step, column).T, count), part)

        totals.set(multiply_step(vectors, totals.get(), column_of_b, rows))
    return [list(row) for row in zip(*totals.get(), strict=True)]


def _store(f: Function, vectors: Vectors, c: Matrix, tile: list[list[Value]], add: Index) -> None:
    for row, totals in enumerate(tile):
        for column, count in pieces(len(totals), vectors.width):
            target, narrow = c.at(row, column), vectors.narrowed(count)
            sums = f.variable(
                vectors.pick(vectors.sums(totals[column : column + count]), range(narrow.width))
            )
            for _ in f.when(add > 0):
                sums.set(load_row(narrow, target, count) + sums.get())
            store_row(narrow, target, sums.get(), count)
