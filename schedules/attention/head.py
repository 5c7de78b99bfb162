"""What both forms share: the schedule, the running softmax and the product with V."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...codegen import maths
from ...codegen.builder import Function
from ...codegen.kernel import Frame, Kernel, Launch
from ...codegen.values import Index, Value, ceil_div, choose, minimum
from ...codegen.vectors import Vectors
from ...core.cpus import CPU
from ..lines.normalising import finite_or_zero, scaled, softmax_scale
from ..matrix import Matrix, load_row
from ..numbers import Layout, assemble, late, separate
from ..problem import Attention, count
from ..shapes import PORTS, general_width, ladder
from ..tile import each_tile, multiply_panels, pieces, tile_count
from ..worklist import Blocks, Worklist, batch_arguments

STRIP_VECTORS = 2
BLOCK_KEYS = 64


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
    blocks: Blocks


def launch_form(form: type["Form"], problem: Attention, cpu: CPU, strip: int, strips_in_task: int) -> Launch:
    p, width, size = problem, Vectors.widest(cpu, problem.dtype).width, problem.dtype.itemsize
    tasks, items = ceil_div(p.queries, strip * strips_in_task), count(p.axes)
    block = ceil_div(p.keys, ceil_div(p.keys, BLOCK_KEYS) * 16) * 16
    q, k, v, *masks, out = (Layout.by_kind(operand, False) for operand in p.operands)
    # A mask that is the same for every query is read as scalars, so that much is built in.
    layouts = (q, k, v, *(mask if mask.row_stride else mask._replace(row_stride=0) for mask in masks), out)
    sizes = late(p.queries), late(p.keys), p.depth, p.value_depth
    settings, cut = (p.scale, p.causal, p.hidden, p.blanks), (late(block), late(strip * strips_in_task))
    schedule, arguments = separate(Schedule(*sizes, layouts, *settings, *cut, Blocks(late(tasks), 1)))
    pairs = items * ceil_div(p.queries, strip) * max(strip, 4) * p.keys / (2 if p.causal else 1)
    cycles = pairs * ((p.depth + p.value_depth) / PORTS + 6) / width
    rows = (1 + len(masks)) * BLOCK_KEYS + strips_in_task * (p.depth + 2)
    columns = p.value_depth + value_strip(cpu, width) + (k.dtype != p.dtype) * (p.depth + width)
    scratch = (rows * STRIP_VECTORS * width + BLOCK_KEYS * columns) * size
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
            self._task(Head(f, s, matrices, frame.scratch), task)

    @abstractmethod
    def _task(self, head: "Head", task: Index) -> None: ...


class Block(NamedTuple):
    start: Index
    keys: Index
    last: Index


class Head:
    """One head's matrices, and the steps that both forms share."""

    def __init__(self, f: Function, s: Schedule, matrices: Sequence[Matrix], scratch: Value) -> None:
        self.f, self.s, self.scratch = f, s, scratch
        self.q, self.k, self.v, *self.masks, self.out = matrices
        self._scale = self.masks.pop() if s.scale is None else s.scale
        self.dtype = self.out.dtype
        self.vectors = Vectors.widest(f.cpu, self.dtype)

    def scale(self, vectors: Vectors) -> Value | float:
        return self._scale.broadcast(vectors, 0, 0) if isinstance(self._scale, Matrix) else self._scale

    def masked(self, scores: Value, masks: Sequence[Value]) -> Value:
        """`masks` holds a vector of each, converted to the scores' type."""
        for matrix, mask in zip(self.masks, masks, strict=True):
            scores = choose(mask > 0, scores, self.s.hidden) if matrix.dtype.kind == "b" else scores + mask
        return scores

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
        for _ in f.when(block.start > 0):
            totals.change(
                lambda i, j, total: maths.fma(
                    load_row(vectors, out.at(i, loads[j][0]), loads[j][1]),
                    factors.broadcast(vectors, i, 0),
                    total,
                )
            )
        for _ in f.when(block.last):
            totals.change(
                lambda i, _, total: scaled(total, factors.at(0, 1).broadcast(vectors, i, 0), self.s.blanks)
            )
        totals.store(vectors, out, loads)

    def value_strips(self, across: int) -> Iterator[tuple[Index, int]]:
        """The first column and the width of each."""
        columns = ladder(self.s.value_depth, (across, self.s.value_depth % across or across), True)
        return ((column, size) for _, column, size in each_tile(self.f, columns, 0, tile_count(columns)))

    def seen(self, queries_end: Index) -> Index:
        """How many keys the queries before this one can see."""
        return minimum(self.s.keys, queries_end) if self.s.causal else self.s.keys

    def block(self, start: Index, queries_end: Index) -> Block:
        left = self.seen(queries_end) - start
        return Block(start, minimum(self.s.block, left), left <= self.s.block)


def groups(f: Function, extent: Index, most: int) -> Iterator[tuple[Index, int]]:
    """The start and size of whole groups, and then of each one left over."""
    whole = extent - extent % most
    yield from ((start, most) for start in f.range(0, whole, most))
    yield from ((start, 1) for start in f.range(whole, extent))
