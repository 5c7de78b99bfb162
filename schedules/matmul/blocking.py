"""The rules that give the tiled kernel its numbers, from the problem and the CPU.

A rule may look at whether sizes are fixed only for choices that leave the order of sums alone, so
that an any-size kernel and an exact one give the same bits.
"""

import enum
from dataclasses import replace

from ...codegen.dot import dot_for
from ...codegen.kernel import CACHE_LINE, Launch
from ...codegen.values import Index, ceil_div, maximum, minimum
from ...codegen.vectors import Vectors
from ...core.cpus import CPU
from ...core.dtypes import BYTES, COMPUTED, FLOAT32, HALVES, INT4, INT32, INT64, SHORT_FLOATS, DType, parts
from ...core.packing import Format, Scaling
from ..common.matrix import padded_row
from ..common.numbers import Layout, dynamic, separate
from ..common.problem import Operand, Product
from ..common.worklist import Blocks, batch_arguments
from ..elementwise.pointwise import Fused
from . import shapes
from .shapes import Tiling
from .sharing import can_be_cut, column_blocks, cycles, grid
from .tile import tile_count
from .tiled import Prefetching, Schedule, Scratch, Tiled

MIN_DEPTH, MAX_DEPTH = 128, 1024
LEAST_STRIPS = 4  # that each read of a tile's rows of A is used for
MODEST_ROWS = 32  # packing B costs about six rows' work, which this few rows seldom repay
FEW_ROWS = 16
TALL = 1024
LEAST_PREPACKED_BYTES, MOST_DUPLICATED_BYTES = 2048, 2**20
SHORT_PANEL_ROWS = 48  # enough for packing a transposed A to use whole cache lines
TALL_PANEL_BYTES = 3 * 2**20
FAR_BYTES = 24 * 2**20  # of A and C, which then leave the last cache between two groups of strips
LONG_A_ROW_BYTES = 1024
GATHERED_SIDE = 512  # of a task whose sums wait in scratch for the next block of k
STREAMS = 8  # rows of B read side by side: as many as the CPU prefetches, and as L1 has ways
SHORT_ROW_BYTES = 4096  # too short for the CPU's own prefetching to get going


class BSource(enum.Enum):
    """How the tiles come by B."""

    IN_PLACE, PACKED, STREAMED, PREPACKED = range(4)


def depth_block[Size: (int, Index)](k: Size, cpu: CPU, prepacked: bool = False) -> Size:
    """`kc`: equal blocks, as long as lets a few strips of B share half of L2. Each block is a pass over C."""
    fitting = cpu.l2_bytes // 2 // (LEAST_STRIPS * shapes.general_width(cpu) * cpu.vector_bytes)
    blocks = ceil_div(k, min(MAX_DEPTH, max(MIN_DEPTH, fitting)) << prepacked)
    multiple = 32 if prepacked else 8  # of the commonest group of scales, and of any dot's steps
    return minimum(k, ceil_div(k, maximum(blocks, 1) * multiple) * multiple)


def weight_format(
    cpu: CPU, a: DType, b: DType, sums: DType, scaling: Scaling | None = None, short: bool = False
) -> Format:
    """How constant weights are packed, for every row count. Narrow ones stay narrow."""
    width = shapes.general_width(cpu) * Vectors.widest(cpu, sums).width
    if dot := dot_for(cpu, a, b, sums, short):
        return Format(b, width, dot.depth)
    narrow = b.itemsize < sums.itemsize and (b != INT4 or sums == FLOAT32)
    return Format(b if narrow else sums, width, 1, scaling)


def packing_format(cpu: CPU, dtype: DType, scaling: Scaling | None = None) -> Format:
    """For weights that the user packs, whose first operand is not yet known."""
    if scaling:
        return weight_format(cpu, FLOAT32, INT4, FLOAT32, scaling)
    exact = INT32 if dtype in BYTES else FLOAT32 if dtype == INT4 or dtype in SHORT_FLOATS else INT64
    return weight_format(cpu, dtype, dtype, dtype if dtype in COMPUTED else exact)._replace(dtype=dtype)


def _b_bytes(product: Product) -> int:
    return product.k * product.n * product.b.dtype.itemsize


def is_tall(product: Product) -> bool:
    """Long lists of short rows come in every length, and one kernel does as well for all."""
    return product.m >= TALL and product.n * product.k <= TALL


def padding_cycles(product: Product, cpu: CPU) -> float:
    """What tiles for any width spend past the last column, and exact ones do not."""
    vectors = Vectors.widest(cpu, product.dtype)
    idle = -product.n % (shapes.general_width(cpu) // 2 * vectors.width)
    turns = vectors.turns(product.n + idle) - vectors.narrowed(product.n).turns(product.n)
    return product.batch * product.m * product.k * turns * vectors.parts / shapes.PORTS


def _is_far(product: Product) -> bool:
    m, n, k = product.m, product.n, product.k
    return min(n, k) >= 2 * MIN_DEPTH and m * (n + k) * product.dtype.itemsize >= FAR_BYTES


def _fits_l1(size: int, cpu: CPU) -> bool:
    return size <= cpu.l1_bytes * 3 // 4


def rejects_direct(product: Product, cpu: CPU) -> str | None:
    product = product.arranged()
    if product.converts:
        return "the operands need converting"
    if depth_block(product.k, cpu) < product.k:
        return f"k = {product.k} needs more than one cache block"
    size = _b_bytes(product)
    if not _fits_l1(size, cpu) and (product.m > MODEST_ROWS or size > cpu.l2_bytes // 4):
        return f"a {size // 1024} KiB operand does not stay in the nearest cache"
    return None


def direct(product: Product, cpu: CPU, threads: int) -> Launch:
    """Operands stay in place wherever vectors can load them."""
    product = product.arranged()
    spread = abs(product.b.row_stride) * product.k > 2 * cpu.l1_bytes and product.m > MODEST_ROWS
    reading = BSource.IN_PLACE if product.b.by_rows and not spread else BSource.PACKED
    return _launch(product, cpu, threads, product.k, reading)


def blocked(product: Product, cpu: CPU, threads: int) -> Launch:
    product = product.arranged()
    return _launch(product, cpu, threads, depth_block(product.k, cpu), BSource.PACKED)


def rejects_prepacked(product: Product, cpu: CPU) -> str | None:
    """It must not depend on m or the batch, or one module would hold its weights in two forms."""
    if product.weights == "no":
        return "the second operand is not a constant matrix"
    if product.scaling:
        return None
    if product.weights == "shared" and _b_bytes(product) > MOST_DUPLICATED_BYTES:
        return "other nodes read these weights too, so packing would hold them twice"
    if not repays_packing(product.n, product.k, product.dtype, cpu):
        return "the weights are too small or narrow to gain by it"
    return None


def repays_packing(n: int, k: int, sums: DType, cpu: CPU) -> bool:
    return n >= Vectors.widest(cpu, sums).width and n * k * sums.itemsize > LEAST_PREPACKED_BYTES


def prepacked(product: Product, cpu: CPU, threads: int) -> Launch:
    product = product.folded().folded()
    b = Operand(INT4 if product.scaling else product.b.dtype, 0, 0, True)
    product = replace(product, b=b, fixed=product.fixed._replace(n=True, k=True))
    return _launch(product, cpu, threads, depth_block(product.k, cpu, prepacked=True), BSource.PREPACKED)


def expands(form: Format, m: int) -> bool:
    """Whether weights cost so much to read, and have so many rows to serve, that once is enough."""
    return m > FEW_ROWS and form.dtype == INT4


def streamed_rows(b: DType, sums: DType) -> int:
    """Each row of tiles converts B again."""
    return FEW_ROWS // parts(sums) ** 2 if b == sums else FEW_ROWS // 4 if b in (*HALVES, *BYTES, INT4) else 0


def streams(product: Product, cpu: CPU) -> bool:
    """Whether B is used so few times that it is best read once, in place and in order."""
    b, wide = product.b, product.n * product.dtype.itemsize >= 2 * cpu.vector_bytes
    return (
        product.m <= streamed_rows(b.dtype, product.dtype)
        and b.by_rows
        and wide
        and _b_bytes(product) > cpu.l1_bytes
    )


def streamed(product: Product, cpu: CPU, threads: int) -> Launch:
    return _launch(product, cpu, threads, min(STREAMS, product.k), BSource.STREAMED)


def _launch(product: Product, cpu: CPU, threads: int, kc: int, reading: BSource) -> Launch:
    nest = Nest(product, cpu, threads, kc, reading)
    scratch, scratch_bytes = nest.scratch()
    fixed, b_fixed = product.layout_fixed, product.b_fixed
    schedule, arguments = separate(
        Schedule(
            m=dynamic(product.m, nest.m_fixed),
            n=dynamic(product.n, b_fixed),
            k=dynamic(product.k, b_fixed),
            a=Layout.of(product.a, fixed),
            b=Layout.of(product.b, b_fixed),
            c=(Layout.by_kind if product.epilogue else Layout.of)(product.c, fixed),
            dtype=product.dtype,
            dot=nest.vectors.dot,
            width=nest.vectors.width,
            rows=nest.tiling.rows,
            columns=nest.tiling.columns,
            kc=dynamic(kc, b_fixed),
            unroll=unrolling(kc if b_fixed else None, nest.vectors, nest.tiling, nest.prepacked),
            blocks=Blocks(dynamic(nest.down, nest.whole), dynamic(nest.across, nest.whole)),
            panel_tiles=dynamic(nest.panel, nest.whole) if nest.panelled else None,
            group_strips=dynamic(nest.group, nest.whole) if nest.panelled else None,
            pack_a=dynamic(nest.pack_a, fixed or product.a.dtype != product.dtype),
            pack_b=dynamic(nest.pack_b, b_fixed or nest.streaming or product.b.dtype != product.dtype),
            scratch=scratch,
            prefetching=nest.prefetching(),
            epilogue=product.epilogue and Fused.of(product.epilogue, product.extras, fixed),
            triangle=product.triangle,
            prepacked=nest.prepacked,
        )
    )
    tasks, arguments = product.batch * nest.down * nest.across, arguments + batch_arguments(product.axes)
    cost = cycles(product, cpu)
    return Launch(
        Tiled(schedule),
        product.order,
        arguments,
        tasks,
        cost,
        scratch_bytes,
        prepacked=((1, nest.prepacked),) if nest.prepacked else (),
    )


class Nest:
    """How one product is cut up, from tasks down to tiles."""

    def __init__(self, product: Product, cpu: CPU, threads: int, kc: int, reading: BSource) -> None:
        self.product, self.cpu, self.kc = product, cpu, kc
        a, size = product.a, product.dtype.itemsize
        self.m_fixed = product.exact and not is_tall(product)
        near = (
            product.layout_fixed and 0 < abs(a.column_stride) * kc <= cpu.l1_bytes
        )  # then any stride will do
        self.pack_a = a.dtype != product.dtype or not (a.by_rows or near) or _is_far(product)
        self.pack_b, self.streaming = reading is BSource.PACKED, reading is BSource.STREAMED

        self.prepacked, dtypes = None, (a.dtype, product.b.dtype, product.dtype)
        if reading is BSource.PREPACKED:
            self.prepacked = weight_format(cpu, *dtypes, product.scaling, product.short)
            self.pack_b = expands(self.prepacked, product.m)
        vectors = Vectors.widest(cpu, product.dtype)._replace(
            dot=None if self.streaming else dot_for(cpu, *dtypes, product.short)
        )
        keeps_width = not product.b_fixed or self.prepacked or vectors.dot
        self.vectors = vectors = vectors if keeps_width else vectors.narrowed(product.n)
        self.tiling = tiling = _tiling(product, vectors, kc, reading)
        self.row_tiles, self.strips = int(tile_count(tiling.rows)), int(tile_count(tiling.columns))
        self.tallest = max(run.size for run in tiling.rows)
        widths = [ceil_div(run.size, vectors.width) * vectors.width * size for run in tiling.columns]
        self.strip_width, self.widest = widths[0], max(widths)  # in bytes, as sums
        stays_narrow = vectors.dot or (self.prepacked and not self.pack_b)
        strip_bytes = kc * self.strip_width // size * (product.b.dtype.itemsize if stays_narrow else size)

        # So many strips of packed B, or of a streamed product's sums, stay in a near cache.
        if self.streaming:
            room = max(1, 2 * cpu.l1_bytes // (product.m * self.strip_width))
            least = ceil_div(self.strips, room)
            self.down, self.across = 1, column_blocks(product, cpu, threads, least, self.strips)
        else:
            room = max(LEAST_STRIPS, cpu.l2_bytes // 4 // strip_bytes)
            if self.prepacked:  # the next group is on its way into L2 as well
                room = max(LEAST_STRIPS // 2, cpu.l2_bytes // 8 // strip_bytes)
            elif not self.pack_b:
                room = self.strips
            least = 1 if self.pack_a else ceil_div(self.strips, room)  # wide tasks pack A less often
            tiles = self.row_tiles, self.strips
            self.down, self.across = grid(
                product,
                cpu,
                threads * (3 if product.triangle and threads > 1 else 1),
                least,
                tiles,
                self.pack_a,
                self.pack_b,
            )
        # An item that no thread count would cut has all of this built in.
        self.whole = self.m_fixed and self.strips <= room and not can_be_cut(product, cpu)
        if product.gathers and (kc < product.k or product.triangle) and not self.streaming:
            self.down *= ceil_div(product.m, self.down * GATHERED_SIDE)
            self.across *= ceil_div(product.n, self.across * GATHERED_SIDE)
            self.whole = self.whole and self.down == self.across == 1

        task_tiles, task_strips = ceil_div(self.row_tiles, self.down), ceil_div(self.strips, self.across)
        self.group = _even_part(task_strips, room)
        # Unless B is one group, it is packed again for each panel, so then panels are tall.
        rows = SHORT_PANEL_ROWS if self.group == task_strips else TALL_PANEL_BYTES // (kc * size)
        several = self.pack_a and (product.m > SHORT_PANEL_ROWS or self.strips > room or not self.m_fixed)
        self.panelled = not self.streaming and (several or not product.layout_fixed)
        self.panel = _even_part(task_tiles, rows // self.tallest) if several else task_tiles

    def scratch(self) -> tuple[Scratch, int]:
        """Its layout and its size."""
        b_fixed, others = self.product.b_fixed, self.group - 1
        strip_bytes = self.pack_b * padded_row(self.kc * self.strip_width)
        # A ragged last strip is packed even when the others are not.
        a_panel = others * strip_bytes + (self.pack_b or not b_fixed) * padded_row(self.kc * self.widest)
        dot, size = self.vectors.dot, self.product.dtype.itemsize
        a_stride = padded_row(self.kc * dot.a.itemsize + 4 if dot else self.kc * size)
        c_panel = a_panel + self.pack_a * self.panel * self.tallest * a_stride
        rows, strips = self.tallest, self.group
        if self.kc < self.product.k or self.product.triangle:
            rows, strips = rows * ceil_div(self.row_tiles, self.down), ceil_div(self.strips, self.across)
        gathers = self.streaming or self.product.gathers
        c_stride = gathers * padded_row(strips * self.widest)
        layout = Scratch(
            strip_bytes=dynamic(strip_bytes, b_fixed),
            a_panel=dynamic(a_panel, self.whole),
            a_stride=dynamic(a_stride, b_fixed),
            c_panel=dynamic(c_panel, self.whole) if gathers else None,
            c_stride=dynamic(c_stride, self.whole),
        )
        return layout, c_panel + rows * c_stride

    def prefetching(self) -> Prefetching:
        product, b, size = self.product, self.product.b, _b_bytes(self.product)
        if self.streaming:
            short = self.group * self.strip_width * self.vectors.parts < SHORT_ROW_BYTES
            short &= self.cpu.vector_bytes < CACHE_LINE  # or it would double the loads
            return Prefetching(0, False, dynamic(short * self.kc * b.row_stride, self.whole))
        dense = max(abs(b.row_stride) * product.k, abs(b.column_stride) * product.n) == size
        fetches = (
            dense and not self.prepacked and self.down * self.across == 1 and size <= self.cpu.l2_bytes // 4
        )
        lines = ceil_div(size, self.row_tiles * self.strips * ceil_div(product.k, self.kc) * CACHE_LINE)
        short_tiles = product.b_fixed and product.k < 64
        near_c = self.m_fixed and product.m * product.n * product.dtype.itemsize <= self.cpu.l2_bytes
        next_block = bool(self.prepacked) and self.tallest > 2 and size > self.cpu.l1_bytes
        row_bytes = self.kc * product.a.dtype.itemsize
        long = row_bytes >= LONG_A_ROW_BYTES
        next_a = long and product.m * row_bytes > self.cpu.l2_bytes and not self.pack_a
        return Prefetching(
            dynamic(fetches * lines * CACHE_LINE, self.whole),
            not (short_tiles or near_c),
            None,
            next_block,
            dynamic(next_a, self.m_fixed or (product.b_fixed and not long)),
        )


def _even_part(total: int, most: int) -> int:
    return ceil_div(total, ceil_div(total, most))


def _tiling(product: Product, vectors: Vectors, kc: int, reading: BSource) -> Tiling:
    m, n, cpu = product.m, product.n, vectors.cpu
    flat = reading in (BSource.STREAMED, BSource.PREPACKED) and m <= 2
    if reading is BSource.PREPACKED:
        return shapes.in_strips(vectors, m, n, kc, product.exact and not is_tall(product), flat)
    if flat or not product.layout_fixed:
        return shapes.general(vectors, m, n, product.exact, product.b_fixed, flat)
    block = kc * n * product.dtype.itemsize
    close = reading is BSource.PACKED and block <= cpu.l2_bytes // 2
    b_cycles = 0 if _fits_l1(block, cpu) else shapes.L2_CYCLES if close else 2.2
    if product.exact and not is_tall(product):
        return shapes.fitted(vectors, m, n, kc, b_cycles)
    return shapes.any_height(vectors, m, n, kc, b_cycles, tall=product.exact)


def unrolling(kc: int | None, vectors: Vectors, tiling: Tiling, form: Format | None) -> int:
    """Steps in one pass of the inner loop: about 64 multiply-adds, and none left over if that can be."""
    if form and form.dtype == INT4 and tiling.rows[0].size <= 2:  # its scales fill the registers
        return 1
    step = tiling.rows[0].size * ceil_div(tiling.columns[0].size, vectors.width) * vectors.parts
    # Separate multiplies are hoisted by LLVM until they spill, and are slow enough to hide the loop anyway.
    fused = vectors.type.is_float and vectors.cpu.fuses_multiply_add
    if vectors.dot:
        fused, kc = True, kc and ceil_div(kc, vectors.dot.depth)
    most = max(1, min(8, 64 // step)) if fused else 1
    if kc is None:
        return 1 << most.bit_length() - 1
    return min(range(most, most // 2, -1), key=lambda unroll: kc % unroll) if kc > most else kc
