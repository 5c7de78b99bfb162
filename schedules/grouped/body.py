"""One piece of a roster's product. Here the rules of `blocking` have a short form, which runs natively.

The form of the sum follows from the whole product, not the piece, so that bits do not depend on threads.
"""

from dataclasses import dataclass
from typing import NamedTuple

from ...codegen.builder import Function
from ...codegen.dot import Dot, dot_for
from ...codegen.formulas import Formula
from ...codegen.kernel import CACHE_LINE, Subroutine
from ...codegen.roster import EXTRAS, A, B, C, Entry, Field
from ...codegen.values import I64, PTR, Index, Value, ceil_div, choose, equal, maximum, minimum, select
from ...codegen.vectors import Vectors
from ...core.cpus import CPU
from ...core.dtypes import DType
from ...core.packing import Format
from ..common.matrix import Matrix, either, pack, padded_row
from ..common.numbers import Layout
from ..common.problem import Kind, Structure
from ..common.worklist import Blocks
from ..elementwise import pointwise
from ..elementwise.pointwise import triangle_span
from ..linalg import solve
from ..matmul import blocking, dots, shapes, tiled
from ..matmul.tile import tile_count
from . import epilogue, overlapped
from .epilogue import matrix_of

# Sums for an epilogue gather in scratch, a chunk at a time. After that come packed B and packed A.
CHUNK_ROWS, CHUNK_ROW_BYTES = 480, 2048
SUMS_BYTES = CHUNK_ROWS * padded_row(CHUNK_ROW_BYTES)
A_BYTES = 2**21
TINY = 32  # a power of two; no such product is ever cut


def _b_bytes(cpu: CPU) -> int:
    """Enough for a group of strips, each with its padding."""
    deepest = blocking.depth_block(2**30, cpu, prepacked=True)
    return max(
        cpu.l2_bytes, 2 * blocking.LEAST_STRIPS * shapes.general_width(cpu) * cpu.vector_bytes * deepest
    )


def scratch_bytes(cpu: CPU) -> int:
    return SUMS_BYTES + _b_bytes(cpu) + A_BYTES + 2**16


class Piece(NamedTuple):
    a: Matrix
    b: Matrix
    c: Matrix
    m: Index
    n: Index
    k: Index
    whole_m: Index
    whole_n: Index

    def transposed_if(self, condition: Index) -> Piece:
        other = Piece(self.b.T, self.a.T, self.c.T, self.n, self.m, self.k, self.whole_n, self.whole_m)
        matrices = (
            Matrix(
                choose(condition, x.address, y.address),
                x.dtype,
                *map(select, [condition] * 2, x[2:], y[2:], strict=True),
            )
            for x, y in zip((other.a, other.b, other.c), (self.a, self.b, self.c), strict=True)
        )
        m, n, k, whole_m, whole_n = map(select, [condition] * 5, other[3:], self[3:], strict=True)
        return Piece(next(matrices), next(matrices), next(matrices), m, n, k, whole_m, whole_n)

    @property
    def addresses(self) -> list[Value]:
        return [self.a.address, self.b.address, self.c.address]

    @property
    def layouts(self) -> list[Layout]:
        return [Layout(*matrix[1:]) for matrix in (self.a, self.b, self.c)]


def piece_of(entry: Entry, a: DType, b: DType, sums: DType) -> Piece:
    """The whole product. An axis of length 1 counts as contiguous."""
    m, n, k = entry.sizes

    def matrix(index: int, dtype: DType, *sizes: Value) -> Matrix:
        address, _, *strides = matrix_of(entry, index, dtype)
        return Matrix(
            address,
            dtype,
            *(select(size > 1, x, dtype.itemsize) for size, x in zip(sizes, strides, strict=True)),
        )

    return Piece(matrix(A, a, m, k), matrix(B, b, k, n), matrix(C, sums, m, n), m, n, k, m, n)


def fill_with_zeros(f: Function, c: Matrix, rows: Index, columns: Index) -> None:
    zero = f.stack(16)
    zero.store(f.value(0, I64.vector(2)))
    zeros = pointwise.Expression(Formula((c.dtype,)), (Matrix(zero, c.dtype, 0, 0),))
    for by_rows in f.branch(c.by_rows):
        pointwise.apply(f, zeros, c.known_by_rows() if by_rows else c, rows, columns)


@dataclass(frozen=True)
class Body(Subroutine):
    a: DType
    b: DType
    sums: DType
    packed: Format | None
    triangle: int

    PARAMETERS = (PTR, PTR, I64, I64, I64, I64, PTR)

    def emit(self, f: Function) -> None:
        row, following, top, left, rows, columns, scratch = f.parameters
        entry, size = Entry(row), self.sums.itemsize
        if self.a == self.b == self.sums and not self.packed:
            _finish_if_tiny(f, entry, self.sums, Entry(following))
        whole, gathers = piece_of(entry, self.a, self.b, self.sums), entry(Field.EPILOGUE).compare("ne", 0)
        b = matrix_of(entry, B, self.b) if self.packed else whole.b
        # With a short sum, chunks are low enough to stay in a near cache.
        height = select(gathers, minimum(whole.k // 48 * 48 + 48, 96 if self.triangle else CHUNK_ROWS), rows)
        width = select(gathers, CHUNK_ROW_BYTES // size, columns)
        sums = Matrix.dense(
            scratch, self.sums, select(whole.n > 1, padded_row(minimum(columns, width) * size), size)
        )
        for start in f.range(left, left + columns, width):
            for first_row in f.range(top, top + rows, height):
                m, most = minimum(height, top + rows - first_row), minimum(width, left + columns - start)
                skipped = triangle_span(self.triangle, first_row - start, most)[0]
                n, first_column = (
                    triangle_span(self.triangle, first_row + m - 1 - start, most)[1] - skipped,
                    start + skipped,
                )
                c = whole.c.at(first_row, first_column)
                c = Matrix(
                    choose(gathers, sums.address, c.address),
                    c.dtype,
                    *map(select, [gathers] * 2, sums[2:], c[2:], strict=True),
                )
                piece = whole._replace(a=whole.a.at(first_row, 0), b=b.at(0, first_column), c=c, m=m, n=n)
                for _ in f.when(n > 0 if self.triangle else True):
                    self._multiply(f, piece, scratch + SUMS_BYTES, Entry(following))
                    for _ in f.when(gathers):
                        epilogue.call(f, entry, sums, first_row, first_column, m, n)

    def _multiply(self, f: Function, piece: Piece, scratch: Value, following: Entry) -> None:
        multiplier = Multiplier(f, self, scratch, following)
        for empty in f.branch(equal(piece.k, 0)):
            if empty:
                fill_with_zeros(f, piece.c, piece.m, piece.n)
            elif self.packed:
                multiplier.by_weights(piece, self.packed)
            else:
                multiplier.by_matrix(piece)


@dataclass(frozen=True)
class SolvingBody(Subroutine):
    """Its only extra is alpha. A piece has all the rows, and no more of them than `MOST_SOLVED`."""

    dtype: DType
    structure: Structure

    PARAMETERS = Body.PARAMETERS

    def emit(self, f: Function) -> None:
        row, _, _, left, rows, columns, scratch = f.parameters
        p, vectors = piece_of(Entry(row), *[self.dtype] * 3), Vectors.widest(f.cpu, self.dtype)
        p = p._replace(b=p.b.at(0, left), c=p.c.at(0, left))
        (a, b, x), tiling = p.layouts, shapes.general(vectors, rows, columns, False, False, False)
        flags = self.structure.triangle > 0, self.structure.unit, True
        schedule = solve.Schedule(rows, columns, a, b, x, *flags, vectors.width, tiling, Blocks(1, 1))
        solver = solve.Solver(f, schedule, [*p.addresses, Entry(row).operand(EXTRAS)[0]], scratch)
        solver.in_strips(0, tile_count(tiling.columns))


def _finish_if_tiny(f: Function, entry: Entry, dtype: DType, following: Entry) -> None:
    """For these, choosing a form would take a fifth of the time."""
    (m, n, k), (a, b, c) = entry.sizes, (matrix_of(entry, index, dtype) for index in (A, B, C))
    odd = (
        (a.column_stride ^ dtype.itemsize)
        | (b.column_stride ^ dtype.itemsize)
        | (c.column_stride ^ dtype.itemsize)
    )
    for _ in f.when(equal(odd | entry(Field.EPILOGUE) | (m | n | k) & -TINY, 0)):
        f.call_shared(overlapped.multiply, *(x.known_by_rows() for x in (a, b, c)), m, n, k, following)
        f.finish()


class Multiplier:
    def __init__(self, f: Function, body: Body, scratch: Value, following: Entry) -> None:
        self.f, self.cpu, self.scratch, self.following = f, f.cpu, scratch, following
        self.vectors, self.size = Vectors.widest(f.cpu, body.sums), body.sums.itemsize
        self.dot = dot_for(f.cpu, body.a, body.b, body.sums)

    def by_weights(self, p: Piece, form: Format) -> None:
        few = [p.whole_m <= 2, *[p.whole_m <= blocking.FEW_ROWS] * blocking.expands(form, blocking.TALL)]
        for case in self.f.cases(*few):
            self.f.call_shared(_blocked, p, self.scratch, self.dot, form, case == 2, case == 0)

    def by_matrix(self, p: Piece) -> None:
        f, cpu, width = self.f, self.cpu, self.vectors.width
        if p.a.dtype == p.b.dtype:
            thin = (p.whole_n < p.whole_m) & (p.whole_n <= dots.TILE_COLUMNS)
            by_dots = thin & p.a.by_rows & (p.k >= 2 * width * p.whole_n)
            by_columns = p.c.T.by_rows & (~f.value(p.c.by_rows) | thin & p.a.T.by_rows)
            p = p.transposed_if(by_dots | by_columns)
        b_bytes, a_bytes = (p.k * side * self.size for side in (p.whole_n, p.whole_m))
        by_dots = p.b.T.by_rows & (p.whole_m <= minimum(dots.MAX_ROWS, p.k // width)) & (p.k >= 2 * width)
        streams = (
            (p.whole_m <= blocking.streamed_rows(p.b.dtype, p.c.dtype))
            & p.b.by_rows
            & (b_bytes > cpu.l1_bytes)
        )
        streams = streams & (p.whole_n >= 2 * width)
        span = select(p.b.by_rows, maximum(p.b.row_stride, 0 - p.b.row_stride) * p.k, 0)
        near = (maximum(b_bytes, span) <= cpu.l2_bytes // 4) & (p.k <= blocking.depth_block(p.k, cpu))
        small = near & p.c.by_rows & (a_bytes <= cpu.l2_bytes // 2) & (p.whole_m <= 1024)
        # Tiny products do not repay packing for a dot, but floats must round as they do in large ones.
        small = (
            (self.vectors.dtype.kind == "i" and small & (p.whole_m * b_bytes <= 8192)) if self.dot else small
        )
        for case in f.cases(by_dots, streams, small):
            if case == 0:
                f.call_shared(_dots, p, self.scratch)
            elif case == 1:
                for flat in f.branch(p.whole_m <= 2):
                    f.call_shared(_streamed, p._replace(b=p.b.known_by_rows()), self.scratch, flat)
            elif case == 2:
                self._small(p)
            else:
                f.call_shared(_blocked, p, self.scratch, self.dot, None, True, False)

    def _small(self, p: Piece) -> None:
        f, dtype, operands = self.f, self.vectors.dtype, []
        for source, rows, columns, offset in ((p.a, p.m, p.k, _b_bytes(self.cpu)), (p.b, p.k, p.n, 0)):
            panel = Matrix.dense(self.scratch + offset, dtype, padded_row(columns * self.size))
            packs = source.dtype != dtype or ~f.value(source.by_rows)
            for _ in f.when(packs):
                f.call_shared(pack, self.vectors, source, panel, rows, columns)
            operands.append(either(packs, panel, source))
        a, b = operands
        f.call_shared(overlapped.multiply, a, b, p.c.known_by_rows(), p.m, p.n, p.k, self.following)


def _dots(f: Function, p: Piece, scratch: Value) -> None:
    a, b, c = p.layouts
    kc = minimum(p.k, dots.DEPTH_BYTES // c.dtype.itemsize)
    rows, columns = dots.tiling(Vectors.widest(f.cpu, c.dtype), p.m, p.n)
    pack_a = a.dtype != c.dtype or select(p.a.by_rows, 0, 1)
    layouts, stride = (a, b._replace(row_stride=b.dtype.itemsize), c), padded_row(kc * c.dtype.itemsize)
    schedule = dots.Schedule(
        p.m, p.k, *layouts, rows, columns, kc, Blocks(1, 1), pack_a, stride, None, 0, None
    )
    dots.task(f, schedule, p.addresses, scratch, 0)


def _schedule(
    p: Piece, vectors: Vectors, flat: bool, kc: Index, form: Format | None = None
) -> tiled.Schedule:
    """With nothing packed."""
    tiling = shapes.general(vectors, p.m, p.n, False, False, flat)
    a, b, c = p.layouts
    return tiled.Schedule(
        m=p.m,
        n=p.n,
        k=p.k,
        a=a,
        b=b,
        c=c,
        dtype=c.dtype,
        dot=vectors.dot,
        width=vectors.width,
        rows=shapes.even_rows(p.m, tiling.rows[0].size),
        columns=tiling.columns,
        kc=kc,
        unroll=blocking.unrolling(None, vectors, tiling, form),
        blocks=Blocks(1, 1),
        panel_tiles=None,
        group_strips=None,
        pack_a=a.dtype != c.dtype or select(p.a.by_rows, 0, 1),
        pack_b=False,
        scratch=tiled.Scratch(0, _b_bytes(vectors.cpu), padded_row(kc * c.dtype.itemsize + 4), None, 0),
        prefetching=tiled.Prefetching(0, True, None, not flat),
        epilogue=None,
        triangle=0,
        prepacked=form,
    )


def _streamed(f: Function, p: Piece, scratch: Value, flat: bool) -> None:
    vectors, size = Vectors.widest(f.cpu, p.c.dtype), p.c.dtype.itemsize
    s = _schedule(p, vectors, flat, minimum(blocking.STREAMS, p.k))
    blocks = ceil_div(p.m * p.n * size, 2 * f.cpu.l1_bytes)
    row_bytes = ceil_div(tile_count(s.columns), blocks) * (s.columns[0].size * size)
    ahead = select(row_bytes < blocking.SHORT_ROW_BYTES, s.kc * p.b.row_stride, 0)
    sums = _b_bytes(f.cpu) + blocking.FEW_ROWS * 4 * CACHE_LINE  # after the few rows of A
    s = s._replace(
        blocks=Blocks(1, blocks),
        scratch=s.scratch._replace(c_panel=sums, c_stride=padded_row(row_bytes)),
        prefetching=tiled.Prefetching(0, False, ahead),
    )
    for block in f.range(blocks):
        tiled.Task(f, s, scratch, p.addresses, 0).emit(0, block)


def _blocked(
    f: Function, p: Piece, scratch: Value, dot: Dot | None, form: Format | None, pack_b: bool, flat: bool
) -> None:
    vectors = Vectors.widest(f.cpu, p.c.dtype)._replace(dot=dot)
    s = _schedule(p, vectors, flat, blocking.depth_block(p.k, f.cpu, form is not None), form)
    strip_bytes, strips = (
        padded_row(s.kc * (s.columns[0].size * s.dtype.itemsize) + 4 * CACHE_LINE),
        tile_count(s.columns),
    )
    room = maximum(blocking.LEAST_STRIPS, f.cpu.l2_bytes // 4 // strip_bytes)
    room = room if pack_b else room // 2  # the next group of weights is on its way into L2 as well
    rows = select(strips <= room, blocking.SHORT_PANEL_ROWS, A_BYTES // s.scratch.a_stride)
    s = s._replace(
        pack_b=pack_b,
        panel_tiles=select(s.pack_a > 0, rows // s.rows[0].size, tile_count(s.rows)),
        group_strips=ceil_div(strips, ceil_div(strips, room)),
        scratch=s.scratch._replace(strip_bytes=strip_bytes),
    )
    tiled.Task(f, s, scratch, p.addresses, 0).emit(0, 0)


def code_for(kind: Kind) -> tuple[Subroutine, Subroutine | None]:
    """Its body and its epilogue."""
    if kind.structure.solves:
        return SolvingBody(kind.c, kind.structure), None
    finish = kind.epilogue and epilogue.Epilogue(kind.epilogue, kind.scalars, kind.structure.triangle)
    return Body(kind.a, kind.b, kind.sums, kind.packed, kind.structure.triangle), finish
