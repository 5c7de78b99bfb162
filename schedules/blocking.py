"""The rules that give the tiled kernel its numbers, from the problem and the CPU."""

from ..codegen.kernel import CACHE_LINE, Launch
from ..codegen.vectors import Vectors
from ..core.cpus import CPU
from . import shapes
from .matrix import padded_row
from .numbers import Layout, late, separate
from .problem import Product
from .shapes import PORTS, ceil_div
from .tile import tile_count
from .tiled import PACKED_ROWS, Schedule, Tiled
from .worklist import Blocks, batch_arguments

import os, math
K = lambda name, default: float(os.environ.get(name, default))

MIN_TASK_CYCLES = 8000
FEW_ROWS = 16
MAX_DEPTH = 1024
LEAST_STRIPS = 4
PAGE = 4096


def cycles(product: Product, cpu: CPU) -> float:
    """A rough cost on one core: the arithmetic, or the traffic from a near cache."""
    arithmetic = product.multiply_adds / (Vectors.widest(cpu, product.dtype).type.lanes * PORTS)
    return product.batch * (4 + max(arithmetic, product.item_bytes / 24))


def oriented(product: Product) -> Product:
    """The product or its transpose, whichever has rows of C that suit vectors."""
    c = product.c
    if c.by_columns and product.m > 1 and (product.n == 1 or not c.by_rows):
        return product.transposed()
    return product


def arranged(product: Product) -> Product:
    return oriented(oriented(product.folded()).folded())


def depth_block(product: Product, cpu: CPU) -> int:
    """`kc`: equal blocks, as long as lets a few strips of B share half of L2. Each block is a pass over C."""
    strip_row_bytes = shapes.general_width(cpu) * cpu.vector_bytes
    blocks = ceil_div(product.k, min(MAX_DEPTH, cpu.l2_bytes // 2 // LEAST_STRIPS // strip_row_bytes))
    return product.k if blocks <= 1 else ceil_div(product.k, blocks * 8) * 8


def b_bytes(product: Product) -> int:
    return product.k * product.n * product.dtype.itemsize


def rejects_direct(product: Product, cpu: CPU) -> str | None:
    product = arranged(product)
    if product.converts:
        return "the operands need converting"
    if depth_block(product, cpu) < product.k:
        return f"k = {product.k} needs more than one cache block"
    # Packing costs about as much as multiplying six rows, so a few rows never repay it.
    if b_bytes(product) > cpu.l1_bytes * (K("DIRECT", 0.75) if product.m > K("DM", 32) else 4):
        return f"a {b_bytes(product) // 1024} KiB operand does not stay in L1"
    return None


def direct(product: Product, cpu: CPU, threads: int) -> Launch:
    """Operands in place wherever vectors can load them."""
    product = arranged(product)
    spread = abs(product.b.row_stride) * product.k > 2 * cpu.l1_bytes and product.m > K("DM", 32)
    return _launch(product, cpu, threads, product.k, pack_b=spread or not product.b.by_rows)


def blocked(product: Product, cpu: CPU, threads: int) -> Launch:
    """B packed in blocks that fill half of L2."""
    product = arranged(product)
    return _launch(product, cpu, threads, depth_block(product, cpu), pack_b=True)


def streams(product: Product, cpu: CPU) -> bool:
    """Whether B is used so few times that it is best read once, in place and in order."""
    b = product.b
    return product.m <= K("FEW", FEW_ROWS) and b.by_rows and b.dtype == product.dtype and b_bytes(product) > cpu.l1_bytes


def streamed(product: Product, cpu: CPU, threads: int) -> Launch:
    """Eight rows of B at a time are as many streams as the CPU prefetches, and as L1 has ways."""
    rows = int(K("SK", 8 if product.m <= 4 or product.b.row_stride % PAGE == 0 else 16))
    return _launch(product, cpu, threads, min(rows, product.k), pack_b=False, streaming=True)


def _launch(product: Product, cpu: CPU, threads: int, kc: int, pack_b: bool, streaming: bool = False) -> Launch:
    m, n, k, a = product.m, product.n, product.k, product.a
    exact, b_fixed, size = product.exact, product.b.fixed, product.dtype.itemsize
    vectors = Vectors.widest(cpu, product.dtype)
    if b_fixed:
        vectors = vectors.narrowed(n)
    if exact and not (streaming and m <= 2):
        in_l1 = kc * n * size <= cpu.l1_bytes * 0.75
        tiling = shapes.fitted(vectors, m, n, kc, 1 if in_l1 else K("BL", 1.2) if pack_b else 2)
    else:
        tiling = shapes.general(vectors, m, n, b_fixed, m_fixed=exact, most_rows=2 if streaming and m <= 2 else 6)
    row_tiles, strips = int(tile_count(tiling.rows)), int(tile_count(tiling.columns))

    near = exact and 0 < abs(a.column_stride) * kc <= cpu.l1_bytes  # then any stride is as good as another
    pack_a = a.dtype != product.dtype or not (a.by_rows or near)
    strip_bytes, widest_bytes = (
        padded_row(kc * ceil_div(columns, vectors.width) * vectors.width * size)
        for columns in (tiling.columns[0].size, max(run.size for run in tiling.columns))
    )
    most_strips = max(LEAST_STRIPS, int(cpu.l2_bytes * K("L2", 0.27)) // strip_bytes) if pack_b else strips
    item_cycles = cycles(product, cpu) / product.batch
    whole = exact and item_cycles < 2 * MIN_TASK_CYCLES and strips <= most_strips  # never cut, so built in
    down, across = _blocks(product, threads, item_cycles, row_tiles, strips, most_strips, pack_b)
    if streaming:
        down, across = 1, min(strips, max(1, int(item_cycles // MIN_TASK_CYCLES)), 1 if product.batch >= 8 * threads else threads // math.gcd(threads, product.batch))
    strip_bytes *= pack_b  # otherwise only a ragged last strip is packed
    b_panel = (ceil_div(strips, across) - 1) * strip_bytes + widest_bytes * (pack_b or not b_fixed)
    dense_b = max(abs(product.b.row_stride) * k, abs(product.b.column_stride) * n) == b_bytes(product)
    fetches_next = dense_b and down * across == 1 and b_bytes(product) <= cpu.l2_bytes // 4 and not streaming
    next_b_bytes = ceil_div(b_bytes(product), strips * row_tiles * ceil_div(k, kc) * CACHE_LINE) * CACHE_LINE

    schedule, arguments = separate(
        Schedule(
            m=late(m, exact),
            n=late(n, b_fixed),
            k=late(k, b_fixed),
            a=Layout.of(a, exact),
            b=Layout.of(product.b, b_fixed),
            c=Layout.of(product.c, exact),
            width=vectors.width,
            rows=tiling.rows,
            columns=tiling.columns,
            kc=late(kc, b_fixed),
            unroll=_unroll(kc if b_fixed else None, vectors, tiling),
            blocks=Blocks(late(down, whole), late(across, whole)),
            pack_a=late(pack_a, exact),
            pack_b=late(pack_b, b_fixed),
            strip_bytes=late(strip_bytes, b_fixed),
            a_panel=late(b_panel, whole),
            a_panel_stride=late(padded_row(kc * size), b_fixed),
            next_b_bytes=late(next_b_bytes if fetches_next else 0, whole),
            far_c=not streaming and (not exact or k > kc or across > 1 and m * n * size > cpu.l2_bytes) and bool(K("PC",1)),
            b_ahead=late(kc * product.b.row_stride * (abs(product.b.row_stride) < K("AH", PAGE)), b_fixed) if streaming and (m <= 2 or b_fixed) else 0,
        )
    )
    return Launch(
        Tiled(schedule),
        product.order,
        arguments + batch_arguments(product.axes),
        tasks=product.batch * down * across,
        cycles=cycles(product, cpu),
        scratch_bytes=b_panel + pack_a * min(m, PACKED_ROWS) * padded_row(kc * size),
    )


def _unroll(kc: int | None, vectors: Vectors, tiling: shapes.Tiling) -> int:
    """Steps in one pass of the inner loop: about 64 multiply-adds, and none left over if that can be."""
    step = tiling.rows[0].size * ceil_div(tiling.columns[0].size, vectors.width) * vectors.parts
    most = max(1, min(8, int(K("UN", 64)) // step))
    if kc is None:
        return 1 << most.bit_length() - 1
    return min(range(most, most // 2, -1), key=lambda unroll: kc % unroll) if kc > most else kc


def _blocks(
    product: Product, threads: int, item_cycles: float, row_tiles: int, strips: int, most_strips: int, packs: bool
) -> tuple[int, int]:
    """How many blocks each item is cut into, down and across, so that the threads end together."""
    least = ceil_div(strips, most_strips)
    most_tasks = int(item_cycles // MIN_TASK_CYCLES)
    if threads == 1 or most_tasks < 2 or product.batch * least >= 16 * threads:
        return 1, least

    def cost(blocks: tuple[int, int]) -> float:
        down, across = blocks
        height, width = product.m / down, product.n / across
        share = ceil_div(row_tiles, down) / row_tiles * ceil_div(strips, across) / strips
        share = (share + 1 / (down * across)) / 2
        # Each task reads its own rows of A and packs its own columns of B.
        overhead = 1 + 2 / width + (6 if packs else 1) / height
        # Cores differ in speed, so some part of a task is lost at the end even when the count is even.
        return (ceil_div(product.batch * down * across, threads) + K("TAIL", 0.05)) * share * overhead

    counts = sorted({count * factor for count in (1, 2, 3, 4, 6, 8, 16) for factor in (1, threads)})
    acrosses = {least, *counts, *(ceil_div(least, threads) * threads * factor for factor in (1, 2))}
    options = [
        (down, across)
        for down in counts
        for across in sorted(acrosses)
        if down <= row_tiles and least <= across <= strips and down * across <= max(most_tasks, least)
    ]
    return min(options, key=cost)
