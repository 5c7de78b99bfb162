"""Products with an item of the batch in each lane, for stacks whose batch is their finest axis.

Every element of an operand is then a row of memory of its own. A task takes a short stretch of all of them,
and copies those that several tiles read: they lie far apart, often at strides that share a set of the cache.
"""

from dataclasses import dataclass
from typing import NamedTuple

from ...codegen.builder import Function
from ...codegen.formulas import Formula
from ...codegen.kernel import CACHE_LINE, Frame, Kernel, Launch
from ...codegen.values import Index, Value, ceil_div, minimum
from ...codegen.vectors import Vectors, power_of_two
from ...core.cpus import CPU
from ..common.matrix import Matrix, load_row, spans, write
from ..common.numbers import Layout, assemble, dynamic, separate
from ..common.problem import Axis, Operand, Product, merged
from ..common.worklist import Blocks, Worklist, batch_arguments
from ..elementwise.pointwise import Expression
from .shapes import ladder
from .sharing import cycles
from .tile import Accumulators, Run, each_tile, multiply_step, tile_count, zeros

MOST_COPIED = 2**15  # elements of an item, each of which takes a cache line of scratch
LEAST_ITEMS = 4
STRETCH_BYTES = 1024
AHEAD = 8  # steps of the sum


def _lane_axis(product: Product) -> Axis | None:
    def suits(axis: Axis) -> bool:
        steps = zip(axis.strides, (product.a, product.b), strict=False)
        return any(axis.strides[:2]) and all(step in (0, x.dtype.itemsize) for step, x in steps)

    return next((axis for axis in product.axes if axis.extent >= LEAST_ITEMS and suits(axis)), None)


def _tile(product: Product, cpu: CPU) -> tuple[int, int]:
    side = 4 if cpu.vector_registers > 16 else 3 - (Vectors.widest(cpu, product.dtype).spare_registers > 1)
    return min(product.m, side), min(product.n, side)


def _copied(product: Product, cpu: CPU, axis: Axis) -> tuple[int, int]:
    """How many elements of an item's A, and of its B, are copied to the scratch."""
    (height, width), (a_step, b_step, *_) = _tile(product, cpu), axis.strides
    return product.m * product.k * bool(a_step and product.n > width), product.k * product.n * bool(
        b_step and product.m > height
    )


def rejects(product: Product, cpu: CPU) -> str | None:
    if (axis := _lane_axis(product)) is None:
        return "the batch is not the operands' finest axis"
    if product.triangle:
        return "it writes whole matrices"
    if (
        not all(axis.strides[:2])
        and (product.m if axis.strides[1] else product.n) > 8 * _tile(product, cpu)[0]
    ):
        return "with a shared operand this large, tiles are faster"
    gathered = (product.m * bool(axis.strides[0]) + product.n * bool(axis.strides[1])) * product.k
    if axis.strides[2] != product.c.dtype.itemsize and product.m * product.n > 2 * gathered:
        return "it would scatter more results than tiles gather operands"
    return "the matrices are too large" if sum(_copied(product, cpu, axis)) > MOST_COPIED else None


class Stack(NamedTuple):
    """One operand: a matrix of rows of memory."""

    layout: Layout
    step: Index  # from one item to the next

    @staticmethod
    def of(operand: Operand, step: int) -> Stack:
        return Stack(Layout.of(operand, False), dynamic(step, step in (0, operand.dtype.itemsize)))

    def row(self, address: Value, row: Index, column: Index, item: Index) -> Matrix:
        start = Matrix(address, *self.layout).element(row, column)
        return Matrix(start, self.layout.dtype, 0, self.step).at(0, item)


class Schedule(NamedTuple):
    m: Index
    n: Index
    k: Index
    stacks: tuple[Stack, ...]  # A, B, C and the extras
    copies: tuple[bool, bool]
    rows: tuple[Run, ...]
    columns: tuple[Run, ...]
    width: int  # items in a vector, which may be several registers
    items: Index
    stretch: Index  # items in a task
    blocks: Blocks
    epilogue: Formula | None
    ahead: bool  # a long sum reads a little from each of many rows, which the CPU does not see coming


def launch(product: Product, cpu: CPU, threads: int) -> Launch:
    axis, size, exact = _lane_axis(product), product.dtype.itemsize, product.exact
    assert axis
    (height, across), copied = _tile(product, cpu), _copied(product, cpu, axis)
    width = Vectors.widest(cpu, product.dtype).width * power_of_two(8 // (height * across) // 2 + 1)
    fitting = max(CACHE_LINE, min(STRETCH_BYTES, cpu.l2_bytes // 8 // max(sum(copied), 1))) // size
    stretch = (
        max(width, fitting - fitting % width)
        if any(copied)
        else ceil_div(4096, width * ceil_div(product.k, 16)) * width
    )
    operands = (product.a, product.b, product.c, *product.extras)
    blocks = ceil_div(axis.extent, stretch)
    schedule, arguments = separate(
        Schedule(
            m=dynamic(product.m, exact),
            n=dynamic(product.n, exact),
            k=dynamic(product.k, exact),
            stacks=tuple(Stack.of(x, step) for x, step in zip(operands, axis.strides, strict=True)),
            copies=(bool(copied[0]), bool(copied[1])),
            rows=ladder(product.m, range(height, 0, -1), exact),
            columns=ladder(product.n, range(across, 0, -1), exact),
            width=width,
            items=dynamic(axis.extent),
            stretch=dynamic(stretch, exact),
            blocks=Blocks(1, dynamic(blocks)),
            epilogue=product.epilogue,
            ahead=product.k > 2 * AHEAD and not any(copied),
        )
    )
    others = merged((other for other in product.axes if other is not axis), len(operands))
    tasks, scratch = product.batch // axis.extent * blocks, sum(copied) * stretch * size
    return Launch(
        Lanes(schedule),
        product.order,
        arguments + batch_arguments(others),
        tasks,
        cycles(product, cpu),
        scratch,
    )


@dataclass(frozen=True)
class Lanes(Kernel):
    schedule: Schedule

    def summary(self) -> str:
        return "an item of the batch in each lane"

    def emit(self, f: Function, frame: Frame) -> None:
        s, arguments = assemble(self.schedule, frame.arguments)
        vectors = Vectors(f.cpu, s.epilogue.inputs[0] if s.epilogue else s.stacks[2].layout.dtype, s.width)
        for origins, _, block in Worklist(f, frame, arguments, len(s.stacks)).tasks(s.blocks):
            first, stacks, scratch = block * s.stretch, list(s.stacks), frame.scratch
            items = minimum(s.stretch, s.items - first)
            addresses = [origin + first * stack.step for origin, stack in zip(origins, stacks, strict=True)]
            for index, sides in enumerate(((s.m, s.k), (s.k, s.n))):
                if s.copies[index]:
                    stacks[index] = _copy(
                        f, vectors, stacks[index], addresses[index], scratch, *sides, items, s.stretch
                    )
                    addresses[index], scratch = scratch, scratch + sides[0] * stacks[index].layout.row_stride
            for _, row, height in each_tile(f, s.rows, 0, tile_count(s.rows)):
                for _, column, across in each_tile(f, s.columns, 0, tile_count(s.columns)):
                    for item, count in spans(f, items, vectors.width):

                        def at(index: int, down: Index, right: Index) -> Matrix:
                            return stacks[index].row(addresses[index], down, right, item)

                        totals = Accumulators(f, zeros(f, vectors, height, across))
                        for step in f.range(s.k):
                            if s.ahead:
                                for i in range(height):
                                    at(0, row + i, step + AHEAD).prefetch(vectors.width)
                                for j in range(across):
                                    at(1, step + AHEAD, column + j).prefetch(vectors.width)
                            right = [load_row(vectors, at(1, step, column + j), count) for j in range(across)]
                            totals.set(
                                multiply_step(
                                    vectors,
                                    totals.get(),
                                    lambda i, part: vectors.part(
                                        load_row(vectors, at(0, row + i, step), count), part
                                    ),
                                    right,
                                )
                            )
                        for i, line in enumerate(totals.get()):
                            for j, total in enumerate(line):
                                c, *extras = (
                                    at(index, row + i, column + j) for index in range(2, len(stacks))
                                )
                                if s.epilogue:
                                    total = Expression(s.epilogue, tuple(extras)).compute(
                                        vectors, count, total
                                    )
                                _store(f, vectors._replace(dtype=c.dtype), c, total, count)


def _copy(
    f: Function,
    vectors: Vectors,
    stack: Stack,
    address: Value,
    scratch: Value,
    rows: Index,
    columns: Index,
    items: Index,
    stretch: Index,
) -> Stack:
    size = vectors.dtype.itemsize
    copy = Stack(Layout(vectors.dtype, columns * stretch * size, stretch * size), size)
    for row in f.range(rows):
        for column in f.range(columns):
            for item, count in spans(f, items, vectors.width):
                source = stack.row(address, row, column, item)
                source.element(0, stretch).prefetch()
                copy.row(scratch, row, column, item).address.store(load_row(vectors, source, count))
    return copy


def _store(f: Function, vectors: Vectors, target: Matrix, vector: Value, count: Index) -> None:
    if target.by_rows is True:
        vectors.store(target.address, vector, count)
        return
    buffer = Matrix.dense(f.stack(vectors.width * target.dtype.itemsize), target.dtype, 0)
    vectors.store(buffer.address, vector, vectors.width)
    write(f, vectors.narrowed(1), buffer, target, 1, count, 0)
