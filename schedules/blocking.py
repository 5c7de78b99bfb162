"""The rules that give the tiled kernel its numbers, from the problem and the CPU."""

import functools
import math
from collections.abc import Iterable

from ..codegen.kernel import CACHE_LINE, Launch
from ..codegen.vectors import Vectors
from ..core.cpus import CPU
from .matrix import padded_row
from .numbers import Layout, late, separate
from .problem import Product
from .tile import Run
from .tiled import PACKED_ROWS, Schedule, Tiled
from .worklist import Blocks, batch_arguments

import os
K = lambda name, default: float(os.environ.get(name, default))

MIN_TASK_CYCLES = 8000
FEW_ROWS = 4
LATENCY = 4  # cycles from one multiply-add to the next on the same sum
PORTS = 2  # vector multiply-adds, and vector loads, that start in each cycle


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def cycles(product: Product, cpu: CPU) -> float:
    """A rough cost on one core: the arithmetic, or the traffic from a near cache."""
    vectors = Vectors.widest(cpu, product.dtype)
    arithmetic = product.multiply_adds / (vectors.type.lanes * PORTS)
    return product.batch * (4 + max(arithmetic, product.item_bytes / 24))


def oriented(product: Product) -> Product:
    """The product or its transpose, whichever has rows of C that suit vectors."""
    c = product.c
    if c.by_columns and product.m > 1 and (product.n == 1 or not c.by_rows):
        return product.transposed()
    return product


def arranged(product: Product) -> Product:
    return oriented(oriented(product.folded()).folded())


def ladder(extent: int, sizes: Iterable[int], fixed: bool) -> tuple[Run, ...]:
    """Takes as many tiles of each size as fit. For a late extent, every size needs its code."""
    runs = []
    for size in sizes:
        tiles, extent = divmod(extent, size)
        if tiles or not fixed:
            runs.append(Run(size, late(tiles, fixed)))
    return tuple(runs)


def balanced(extent: int, most: int) -> tuple[Run, ...]:
    """The fewest tiles, in two sizes that differ by one."""
    tiles = ceil_div(extent, most)
    size, larger = divmod(extent, tiles)
    return tuple(run for run in (Run(size + 1, larger), Run(size, tiles - larger)) if run.tiles)


def tallest(vectors: Vectors, columns: int) -> int:
    """The most rows that a tile of so many vectors can keep in registers."""
    free = vectors.cpu.vector_registers - 1 - vectors.spare_registers
    return (free - columns) // columns


def general_tile(vectors: Vectors) -> tuple[int, int]:
    """Rows and vectors of the tile for large or unknown sizes. Six rows leave registers for addresses."""
    columns = vectors.cpu.vector_registers // 8
    return min(6, tallest(vectors, columns)), columns


@functools.lru_cache(maxsize=1024)
def fitted_tile(vectors: Vectors, m: int, n: int, k: int) -> tuple[int, int]:
    """Rows and vectors of the tile that covers one exact shape in the fewest cycles."""
    across = ceil_div(n, vectors.width)

    def cost(shape: tuple[int, int]) -> float:
        mr, nv = shape
        return sum(
            tiles * strips * (k * _step_cycles(height, width) + height * width + 8)
            for height, tiles in balanced(m, mr)
            for width, strips in ((nv, across // nv), (across % nv, across % nv > 0))
        )

    shapes = [(min(tallest(vectors, nv), 12), nv) for nv in range(1, min(across, 8) + 1)]
    return min((shape for shape in shapes if shape[0] > 0), key=cost)


def _step_cycles(height: int, width: int) -> float:
    loads = height + 1.5 * width  # B is often unaligned, or comes from L2
    return max(height * width / PORTS, loads / PORTS, LATENCY) + 0.1 * loads


def depth_block(product: Product, cpu: CPU) -> int:
    """`kc`: equal blocks, short enough for a tile's rows of A to stay in L1."""
    most = int(K("KC", 2048)) // product.dtype.itemsize
    blocks = ceil_div(product.k, most)
    return product.k if blocks == 1 else ceil_div(product.k, blocks * 4) * 4


def rejects_direct(product: Product, cpu: CPU) -> str | None:
    product = arranged(product)
    if product.converts:
        return "the operands need converting"
    if product.k and depth_block(product, cpu) < product.k:
        return f"k = {product.k} needs more than one cache block"
    b_bytes = product.k * product.n * product.dtype.itemsize
    if b_bytes > cpu.l1_bytes * K("DIRECT", 1):
        return f"the second operand's {b_bytes // 1024} KiB do not stay in L1"
    return None


def direct(product: Product, cpu: CPU, threads: int) -> Launch:
    """Operands in place wherever vectors can load them."""
    product = arranged(product)
    b = product.b
    scattered = abs(b.row_stride) * product.k > 2 * cpu.l1_bytes and product.m > 24
    return _launch(product, cpu, threads, product.k, pack_b=not b.by_rows or scattered)


def blocked(product: Product, cpu: CPU, threads: int) -> Launch:
    """B packed in blocks that fill half of L2."""
    product = arranged(product)
    return _launch(product, cpu, threads, depth_block(product, cpu), pack_b=True)


def streams(product: Product, cpu: CPU) -> bool:
    """Whether B is used so few times that it is best read once, in place and in order."""
    product = arranged(product)
    b = product.b
    large = product.k * product.n * b.dtype.itemsize > cpu.l1_bytes
    return product.m <= K("FEW", FEW_ROWS) and b.by_rows and b.dtype == product.dtype and large


def streamed(product: Product, cpu: CPU, threads: int) -> Launch:
    product = arranged(product)
    kc = max(int(K("SK", 8)), int(K("SB", 16384)) // (product.n * product.dtype.itemsize) // 8 * 8)
    return _launch(product, cpu, threads, min(kc, depth_block(product, cpu)), pack_b=False)


def _launch(product: Product, cpu: CPU, threads: int, kc: int, pack_b: bool) -> Launch:
    m, n, k, a = product.m, product.n, product.k, product.a
    exact, columns_fixed, size = product.exact, product.b.fixed, product.dtype.itemsize
    vectors = Vectors.widest(cpu, product.dtype)
    if columns_fixed:
        vectors = vectors.narrowed(n)
    mr, nv = fitted_tile(vectors, m, n, kc) if exact else general_tile(vectors)
    if "MR" in os.environ: mr, nv = int(K("MR", 0)), int(K("NV", 0))
    nr = nv * vectors.width
    rows = balanced(m, mr) if exact else ladder(m, sorted({mr, min(4, mr), 2, 1}, reverse=True), False)
    if columns_fixed:
        columns = ladder(n, (nr, n % nr or nr), True)
    else:
        narrow = 0 < n % nr <= nr // 2
        columns = (Run(nr, late(ceil_div(n, nr) - narrow)), Run(nr // 2, late(narrow)))

    near = exact and abs(a.column_stride) * kc <= cpu.l1_bytes  # then any stride is as good as another
    pack_a = a.dtype != product.dtype or not (a.by_rows or near)
    strip_bytes = padded_row(kc * nr * size)
    strips, row_tiles = ceil_div(n, nr), sum(int(run.tiles) for run in rows)
    most_strips = max(1, int(cpu.l2_bytes * K("L2", 0.52)) // strip_bytes) if pack_b else strips
    item_cycles = cycles(product, cpu) / product.batch
    splits = item_cycles >= 2 * MIN_TASK_CYCLES or strips > most_strips
    down, across = _blocks(product, threads, item_cycles, row_tiles, strips, most_strips, pack_b)
    b_bytes = ceil_div(strips, across) * strip_bytes
    if not pack_b:  # only a ragged last strip is packed
        strip_bytes, b_bytes = 0, strip_bytes * (not columns_fixed)

    schedule, arguments = separate(
        Schedule(
            m=late(m, exact),
            n=late(n, columns_fixed),
            k=late(k, columns_fixed),
            a=Layout.of(a, exact),
            b=Layout.of(product.b, columns_fixed),
            c=Layout.of(product.c, exact),
            width=vectors.width,
            nr=nr,
            rows=rows,
            columns=columns,
            kc=late(kc, columns_fixed),
            unroll=(kc if columns_fixed and kc < 8 else int(K("UN", 4)) // vectors.parts),
            blocks=Blocks(late(down, exact and not splits), late(across, exact and not splits)),
            pack_a=late(pack_a, exact),
            pack_b=late(pack_b, columns_fixed),
            strip_bytes=late(strip_bytes, columns_fixed),
            a_panel=late(b_bytes, exact and not splits),
            a_panel_stride=late(padded_row(kc * size), columns_fixed),
        )
    )
    return Launch(
        Tiled(schedule),
        product.order,
        arguments + batch_arguments(product.axes),
        tasks=product.batch * down * across,
        cycles=cycles(product, cpu),
        scratch_bytes=b_bytes + pack_a * min(m, PACKED_ROWS) * padded_row(kc * size),
    )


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
