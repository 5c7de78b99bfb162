"""The rules that give the tiled kernel its numbers, from the problem and the CPU.

A rule may look at whether sizes are fixed only for choices that leave the order of sums alone, so
that an any-size kernel and an exact one give the same bits.
"""

import enum

from ..codegen.kernel import CACHE_LINE, Launch
from ..codegen.vectors import Vectors
from ..core.cpus import CPU
from . import shapes
from .matrix import padded_row
from .numbers import Layout, late, separate
from .problem import Product
from .shapes import Tiling, ceil_div
from .sharing import MIN_TASK_CYCLES, column_blocks, cycles, grid
from .tile import tile_count
from .tiled import PACKED_ROWS, Schedule, Tiled
from .worklist import Blocks, batch_arguments

MIN_DEPTH, MAX_DEPTH = 128, 1024
LEAST_STRIPS = 4  # that each read of a tile's rows of A is used for
MODEST_ROWS = 32  # packing B costs about as much as multiplying six rows, so so few seldom repay it
FEW_ROWS = 16
STREAMS = 8  # rows of B read side by side: as many as the CPU prefetches, and as L1 has ways
SHORT_ROW_BYTES = 2048  # too short for the CPU's own prefetching to get going


class Reading(enum.Enum):
    """How the tiles come by B."""

    IN_PLACE, PACKED, STREAMED = range(3)


def depth_block(product: Product, cpu: CPU) -> int:
    """`kc`: equal blocks, as long as lets a few strips of B share half of L2. Each block is a pass over C."""
    # A is packed again for every block of columns, so then those must be wide.
    strips = LEAST_STRIPS * (1 if product.a.by_rows and product.a.dtype == product.dtype else 4)
    fitting = cpu.l2_bytes // 2 // (strips * shapes.general_width(cpu) * cpu.vector_bytes)
    blocks = ceil_div(product.k, min(MAX_DEPTH, max(MIN_DEPTH, fitting)))
    return product.k if blocks <= 1 else ceil_div(product.k, blocks * 8) * 8


def _b_bytes(product: Product) -> int:
    return product.k * product.n * product.dtype.itemsize


def _fits_l1(size: int, cpu: CPU) -> bool:
    return size <= cpu.l1_bytes * 3 // 4


def rejects_direct(product: Product, cpu: CPU) -> str | None:
    product = product.arranged()
    if product.converts:
        return "the operands need converting"
    if depth_block(product, cpu) < product.k:
        return f"k = {product.k} needs more than one cache block"
    size = _b_bytes(product)
    if not _fits_l1(size, cpu) and (product.m > MODEST_ROWS or size > cpu.l2_bytes // 4):
        return f"a {size // 1024} KiB operand does not stay in the nearest cache"
    return None


def direct(product: Product, cpu: CPU, threads: int) -> Launch:
    """Operands stay in place wherever vectors can load them."""
    product = product.arranged()
    spread = abs(product.b.row_stride) * product.k > 2 * cpu.l1_bytes and product.m > MODEST_ROWS
    reading = Reading.IN_PLACE if product.b.by_rows and not spread else Reading.PACKED
    return _launch(product, cpu, threads, product.k, reading)


def blocked(product: Product, cpu: CPU, threads: int) -> Launch:
    product = product.arranged()
    return _launch(product, cpu, threads, depth_block(product, cpu), Reading.PACKED)


def streams(product: Product, cpu: CPU) -> bool:
    """Whether B is used so few times that it is best read once, in place and in order."""
    b, wide = product.b, product.n * product.dtype.itemsize >= 2 * cpu.vector_bytes
    readable = b.by_rows and b.dtype == product.dtype
    return product.m <= FEW_ROWS and readable and wide and _b_bytes(product) > cpu.l1_bytes


def streamed(product: Product, cpu: CPU, threads: int) -> Launch:
    return _launch(product, cpu, threads, min(STREAMS, product.k), Reading.STREAMED)


def _launch(product: Product, cpu: CPU, threads: int, kc: int, reading: Reading) -> Launch:
    m, n, k, a, b = product.m, product.n, product.k, product.a, product.b
    exact, size = product.exact, product.dtype.itemsize
    pack_b, streaming = reading is Reading.PACKED, reading is Reading.STREAMED
    near = exact and 0 < abs(a.column_stride) * kc <= cpu.l1_bytes  # then any stride is as good as another
    pack_a = a.dtype != product.dtype or not (a.by_rows or near)

    vectors = Vectors.widest(cpu, product.dtype).narrowed(n if b.fixed else cpu.vector_bytes)
    tiling = _tiling(product, vectors, kc, reading)
    row_tiles, strips = int(tile_count(tiling.rows)), int(tile_count(tiling.columns))
    widths = [ceil_div(run.size, vectors.width) * vectors.width * size for run in tiling.columns]
    strip_bytes = padded_row(kc * widths[0])

    if streaming:
        least = ceil_div(strips, max(1, 2 * cpu.l1_bytes // (m * widths[0])))
        blocks = Blocks(1, column_blocks(product, cpu, threads, least, strips))
    else:
        room = cpu.l2_bytes // (2 if pack_a else 4)
        least = ceil_div(strips, max(LEAST_STRIPS, ceil_div(room, strip_bytes))) if pack_b else 1
        blocks = grid(product, cpu, threads, least, Blocks(row_tiles, strips), pack_b)
    whole = exact and least == 1 and cycles(product, cpu) < 2 * MIN_TASK_CYCLES * product.batch  # never cut

    # The scratch holds packed B, then packed A, then a streamed product's sums. A ragged last strip is
    # packed even when the others are not.
    other_strips = ceil_div(strips, int(blocks.columns)) - 1
    a_panel = pack_b * other_strips * strip_bytes + (pack_b or not b.fixed) * padded_row(kc * max(widths))
    c_panel = a_panel + pack_a * min(m, PACKED_ROWS) * padded_row(kc * size)
    c_panel_stride = streaming * padded_row(other_strips * widths[0] + max(widths))

    dense_b = max(abs(b.row_stride) * k, abs(b.column_stride) * n) == _b_bytes(product)
    fetches_next = dense_b and blocks == (1, 1) and _b_bytes(product) <= cpu.l2_bytes // 4 and not streaming
    next_b_lines = fetches_next * ceil_div(_b_bytes(product), row_tiles * strips * ceil_div(k, kc) * CACHE_LINE)
    b_ahead = kc * b.row_stride * (abs(b.row_stride) < SHORT_ROW_BYTES)

    schedule, arguments = separate(
        Schedule(
            m=late(m, exact),
            n=late(n, b.fixed),
            k=late(k, b.fixed),
            a=Layout.of(a, exact),
            b=Layout.of(b, b.fixed),
            c=Layout.of(product.c, exact),
            width=vectors.width,
            rows=tiling.rows,
            columns=tiling.columns,
            kc=late(kc, b.fixed),
            unroll=_unroll(kc if b.fixed else None, vectors, tiling),
            blocks=Blocks(*(late(int(count), whole) for count in blocks)),
            pack_a=late(pack_a, exact),
            pack_b=late(pack_b, b.fixed or streaming),
            strip_bytes=late(pack_b * strip_bytes, b.fixed),
            a_panel=late(a_panel, whole),
            a_panel_stride=late(padded_row(kc * size), b.fixed),
            c_panel=late(c_panel, whole) if streaming else None,
            c_panel_stride=late(c_panel_stride, whole),
            next_b_bytes=late(next_b_lines * CACHE_LINE, whole or streaming),
            far_c=not streaming and (not exact or m * n * size > cpu.l2_bytes),
            b_ahead=late(b_ahead, b.fixed) if streaming else 0,
        )
    )
    return Launch(
        Tiled(schedule),
        product.order,
        arguments + batch_arguments(product.axes),
        tasks=product.batch * int(blocks.rows) * int(blocks.columns),
        cycles=cycles(product, cpu),
        scratch_bytes=c_panel + m * c_panel_stride,
    )


def _tiling(product: Product, vectors: Vectors, kc: int, reading: Reading) -> Tiling:
    m, n, cpu = product.m, product.n, vectors.cpu
    flat = reading is Reading.STREAMED and m <= 2
    if flat or not product.exact:
        return shapes.general(vectors, m, n, product.exact, product.b.fixed, flat)
    block = kc * n * product.dtype.itemsize
    close = reading is Reading.PACKED and block <= cpu.l2_bytes // 4
    return shapes.fitted(vectors, m, n, kc, b_load_cost=1 if _fits_l1(block, cpu) else 1.2 if close else 2)


def _unroll(kc: int | None, vectors: Vectors, tiling: Tiling) -> int:
    """Steps in one pass of the inner loop: about 64 multiply-adds, and none left over if that can be."""
    step = tiling.rows[0].size * ceil_div(tiling.columns[0].size, vectors.width) * vectors.parts
    most = max(1, min(8, 64 // step))
    if kc is None:
        return 1 << most.bit_length() - 1
    return min(range(most, most // 2, -1), key=lambda unroll: kc % unroll) if kc > most else kc
