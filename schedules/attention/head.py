"""What both forms share: the schedule, the running softmax and the product with V."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...codegen import maths
from ...codegen.builder import Function
from ...codegen.kernel import Frame, Kernel, Launch
from ...codegen.values import Index, Value, ceil_div, equal, minimum
from ...codegen.vectors import Vectors
from ...core.cpus import CPU
from ..common.matrix import Matrix, load_row
from ..common.numbers import Layout, assemble, dynamic, separate
from ..common.problem import Attention, count
from ..common.worklist import Blocks, Worklist, batch_arguments
from ..matmul.shapes import PORTS, general_width, ladder
from ..matmul.tile import each_tile, multiply_panels, pieces, tile_count
from ..reduction.normalising import finite_or_zero, scaled, softmax_scale
from . import careful

STRIP_VECTORS = 2
BLOCK_KEYS = 64
SPAN_KEYS = 64 * BLOCK_KEYS  # among very many, those that are summed apart


class Schedule(NamedTuple):
    queries: Index
    keys: Index
    depth: int
    value_depth: int
    layouts: tuple[Layout, ...]  # of q, k, v, the masks and the result
    scale: float | None
    causal: bool
    hidden: float
    blanks: str
    block: Index  # keys
    task_queries: Index
    spans_offset: Index | None  # in the scratch, of the totals that very many keys need
    blocks: Blocks


def launch_form(form: type[Form], problem: Attention, cpu: CPU, strip: int, strips_in_task: int) -> Launch:
    p, width, size = problem, Vectors.widest(cpu, problem.dtype).width, problem.dtype.itemsize
    tasks, items = ceil_div(p.queries, strip * strips_in_task), count(p.axes)
    block = ceil_div(p.keys, ceil_div(p.keys, BLOCK_KEYS) * 16) * 16
    q, k, v, *masks, out = (Layout.by_kind(operand, False) for operand in p.operands)
    # A mask that is the same for every query is read as scalars, so that much is built in.
    layouts = (q, k, v, *(mask if mask.row_stride else mask._replace(row_stride=0) for mask in masks), out)
    sizes = dynamic(p.queries), dynamic(p.keys), p.depth, p.value_depth
    settings, cut = (p.scale, p.causal, p.hidden, p.blanks), (dynamic(block), dynamic(strip * strips_in_task))
    pairs = items * ceil_div(p.queries, strip) * max(strip, 4) * p.keys / (2 if p.causal else 1)
    cycles = pairs * ((p.depth + p.value_depth) / PORTS + 6) / width
    rows = (1 + len(masks)) * BLOCK_KEYS + strips_in_task * (p.depth + 2)
    columns = p.value_depth + value_strip(cpu, width) + (k.dtype != p.dtype) * (p.depth + width)
    scratch = (rows * STRIP_VECTORS * width + BLOCK_KEYS * columns) * size
    spans_offset = dynamic(scratch) if p.keys > 2 * SPAN_KEYS else None
    scratch += strip * strips_in_task * careful.row_bytes(cpu, p.value_depth) if spans_offset else 0
    schedule, arguments = separate(
        Schedule(*sizes, layouts, *settings, *cut, spans_offset, Blocks(dynamic(tasks), 1))
    )
    order, arguments = tuple(range(len(layouts))), arguments + batch_arguments(p.axes)
    return Launch(form(schedule), order, arguments, items * tasks, cycles, scratch)


def value_strip(cpu: CPU, width: int) -> int:
    return general_width(cpu) * width


@dataclass(frozen=True)
class Form(Kernel):
    schedule: Schedule

    def emit(self, f: Function, frame: Frame) -> None:
        s, arguments = assemble(self.schedule, frame.arguments)
        for addresses, task, _ in Worklist(f, frame, arguments, len(s.layouts)).tasks(s.blocks):
            matrices = [
                Matrix(address, *layout) for address, layout in zip(addresses, s.layouts, strict=True)
            ]
            head = Head(f, s, matrices, frame.scratch)
            self._task(head, task)
            head.mend(task * s.task_queries, minimum((task + 1) * s.task_queries, s.queries))

    @abstractmethod
    def _task(self, head: Head, task: Index) -> None: ...


class Block(NamedTuple):
    start: Index
    keys: Index
    continues: Index  # the result holds the sum of earlier blocks
    last: Index


class Head:
    """One head's matrices, and the steps that both forms share."""

    def __init__(self, f: Function, s: Schedule, matrices: Sequence[Matrix], scratch: Value) -> None:
        self.f, self.s, self.scratch = f, s, scratch
        self.q, self.k, self.v, *self.masks, self.out = matrices
        self._scale = self.masks.pop() if s.scale is None else s.scale
        self.dtype = self.out.dtype
        self.vectors = Vectors.widest(f.cpu, self.dtype)
        self._check = f.variable(
            f.value(0, self.vectors.type)
        )  # a sum of the results: it is finite if they are

    def scale(self, vectors: Vectors) -> Value | float:
        return self._scale.broadcast(vectors, 0, 0) if isinstance(self._scale, Matrix) else self._scale

    def masked(self, scores: Value, masks: Sequence[Value]) -> Value:
        """`masks` holds a vector of each, converted to the scores' type."""
        return careful.masked(scores, self.masks, masks, self.s.hidden)

    def advance(
        self, top: Value, total: Value, raised: Value, weigh: Callable[[Value], Value]
    ) -> tuple[Value, Matrix]:
        """One block of the running softmax, with a lane for each query.

        `raised` is `top` raised by the block's scores, and `weigh(shift)` turns those into weights and sums
        them. Gives the new total, and for each query a row of two factors: that by which the earlier blocks
        fade, and that which would finish its result.
        """
        lanes, size = top.type.lanes, self.dtype.itemsize
        factors = Matrix.dense(self.f.stack(2 * lanes * size), self.dtype, lanes * size).T
        shift = finite_or_zero(raised)
        fading = maths.exp_nonpositive(top - shift)
        total = maths.fma(total, fading, weigh(shift))
        factors.element(0, 0).store(fading)
        factors.element(0, 1).store(softmax_scale(total, self.s.blanks))
        return total, factors

    def add_values(
        self,
        weights: Matrix,
        values: Matrix,
        out: Matrix,
        factors: Matrix,
        height: int,
        size: int,
        block: Block,
    ) -> None:
        """One tile of the result."""
        f, vectors, loads = self.f, self.vectors, pieces(size, self.vectors.width)
        totals = multiply_panels(
            f, vectors, weights, values, height, loads, block.keys, 8 if height > 1 else 2
        )
        for _ in f.when(block.continues):
            totals.change(
                lambda i, j, total: maths.fma(
                    load_row(vectors, out.at(i, loads[j][0]), loads[j][1]),
                    factors.broadcast(vectors, i, 0),
                    total,
                )
            )
        for _ in f.when(block.last if self.s.spans_offset is None else False):
            totals.change(
                lambda i, _, total: scaled(total, factors.at(0, 1).broadcast(vectors, i, 0), self.s.blanks)
            )
            self._include(*(vector for row in totals.get() for vector in row))
        totals.store(vectors, out, loads)

    def _include(self, *results: Value) -> None:
        terms = [self._check.get(), *results]
        while len(terms) > 1:
            terms = [*terms[2:], terms[0] + terms[1]]
        self._check.set(terms[0])

    def end_span(self, block: Block, first: Index, queries: Index, tops: Matrix, totals: Matrix) -> None:
        """After a block. `tops` and `totals` have a column for each of these queries of the task."""
        f, s = self.f, self.s
        if s.spans_offset is None:
            return
        for _ in f.when(block.last | equal((block.start + block.keys) % SPAN_KEYS, 0)):
            for lane in f.range(queries):
                place = (first + lane) % s.task_queries * careful.row_bytes(f.cpu, s.value_depth)
                sums = careful.WideSums(f, self.scratch + s.spans_offset + place, s.value_depth)
                out = self.out.at(first + lane, 0)
                for _ in f.when(block.start < SPAN_KEYS):
                    sums.clear()
                sums.add(sums.load(tops.at(0, lane)), sums.load(totals.at(0, lane)), out)
                self.vectors.narrowed(1).store(
                    totals.element(0, lane), f.value(0, self.vectors.narrowed(1).type), 1
                )
                for _ in f.when(block.last):
                    sums.finish(out, s.blanks)
            self._check.set(f.value(math.nan, self.vectors.type))  # so that `mend` looks at them

    def mend(self, first: Index, end: Index) -> None:
        """Works out again, with care, any of these queries whose result is not finite."""
        f, s, check = self.f, self.s, self._check.get()
        for _ in f.when((check - check).compare("ne", 0).any()):
            operands = careful.Operands(self.q, self.k, self.v, tuple(self.masks), self._scale, self.out)
            settings = careful.Settings(s.keys, s.depth, s.value_depth, s.causal, s.hidden, s.blanks)
            f.call_shared(careful.mend, operands, settings, f.value(first), f.value(end), self.scratch)

    def value_strips(self, across: int) -> Iterator[tuple[Index, int]]:
        """The first column and the width of each."""
        columns = ladder(self.s.value_depth, (across, self.s.value_depth % across or across), True)
        return ((column, size) for _, column, size in each_tile(self.f, columns, 0, tile_count(columns)))

    def seen(self, queries_end: Index) -> Index:
        """How many keys the queries before this one can see."""
        return minimum(self.s.keys, queries_end) if self.s.causal else self.s.keys

    def block(self, start: Index, queries_end: Index) -> Block:
        left = self.seen(queries_end) - start
        continues = (start if self.s.spans_offset is None else start % SPAN_KEYS) > 0
        return Block(start, minimum(self.s.block, left), continues, left <= self.s.block)


def groups(f: Function, extent: Index, most: int) -> Iterator[tuple[Index, int]]:
    """The start and size of whole groups, and then of each one left over."""
    whole = extent - extent % most
    yield from ((start, most) for start in f.range(0, whole, most))
    yield from ((start, 1) for start in f.range(whole, extent))
