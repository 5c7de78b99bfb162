"""Attention in one kernel, with a running softmax over blocks of keys, so its scratch has a fixed size.

Both forms make a block's weights in scratch and then add its weighted values into the result:

- `Strips` puts a query in each lane. K is read in place, and maxima and sums never cross lanes.
- `Single` takes one query at a time and puts a key in each lane.
"""

import functools
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..codegen import maths
from ..codegen.builder import Function
from ..codegen.kernel import Frame, Kernel, Launch
from ..codegen.values import Index, Value, choose, minimum
from ..codegen.vectors import Vectors, join, resize
from ..core.cpus import CPU
from .lines import finite_or_zero, scaled, softmax_scale
from .matrix import Matrix, load_row, pack, spans
from .numbers import Layout, assemble, late, separate
from .problem import Attention, count
from .shapes import PORTS, ceil_div, general_width, ladder
from .tile import Accumulators, each_tile, multiply_panels, pieces, tile_count, zeros
from .tiled import SWEEP_ROWS
from .worklist import Blocks, Worklist, batch_arguments

FEW_QUERIES = 3
STRIP_VECTORS = 2
TASK_STRIPS = 16
BLOCK_KEYS = 64


class Schedule(NamedTuple):
    queries: Index
    keys: Index
    depth: int
    value_depth: int
    layouts: tuple[Layout, ...]  # of q, k, v, the masks and the result
    scale: float
    causal: bool
    hidden: float
    blanks: str
    block: Index  # keys
    task_queries: Index
    blocks: Blocks


def rejects_single(problem: Attention, cpu: CPU) -> str | None:
    return (
        f"{problem.queries} queries are above its limit of {FEW_QUERIES}"
        if problem.queries > FEW_QUERIES
        else None
    )


def single(problem: Attention, cpu: CPU, threads: int) -> Launch:
    return _launch(Single, problem, cpu, 1, 1)


def strips(problem: Attention, cpu: CPU, threads: int) -> Launch:
    """A task's strips share each packed block of V, so tasks are large unless threads would go short."""
    strip = STRIP_VECTORS * Vectors.widest(cpu, problem.dtype).width
    total, items = ceil_div(problem.queries, strip), count(problem.axes)
    wanted = (
        1 if threads == 1 or items % threads == 0 or items >= 8 * threads else ceil_div(4 * threads, items)
    )
    return _launch(Strips, problem, cpu, strip, ceil_div(total, max(wanted, ceil_div(total, TASK_STRIPS))))


def _launch(form: type["Form"], problem: Attention, cpu: CPU, strip: int, strips_in_task: int) -> Launch:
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
    scratch = (
        rows * STRIP_VECTORS * width * size + BLOCK_KEYS * (p.value_depth + _value_strip(cpu, width)) * size
    )
    order, arguments = tuple(range(len(layouts))), arguments + batch_arguments(p.axes)
    return Launch(form(schedule), order, arguments, items * tasks, cycles, scratch)


def _value_strip(cpu: CPU, width: int) -> int:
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
        self.dtype = self.out.dtype
        self.vectors = Vectors.widest(f.cpu, self.dtype)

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


def _groups(f: Function, extent: Index, most: int) -> Iterator[tuple[Index, int]]:
    """The start and size of whole groups, and then of each one left over."""
    whole = extent - extent % most
    yield from ((start, most) for start in f.range(0, whole, most))
    yield from ((start, 1) for start in f.range(whole, extent))


@dataclass(frozen=True)
class Strips(Form):
    def summary(self) -> str:
        return "running softmax, a query in each lane"

    def _task(self, head: Head, task: Index) -> None:
        StripTask(head).emit(task * head.s.task_queries)


class StripTask:
    """The scratch holds a block of V, of scores and of each mask, then each strip's Q, maxima and sums."""

    def __init__(self, head: Head) -> None:
        self.head, self.f, self.s, self.vectors = head, head.f, head.s, head.vectors
        size, self.strip = head.dtype.itemsize, STRIP_VECTORS * head.vectors.width
        self.value_strip = _value_strip(head.f.cpu, head.vectors.width)
        self.values = Matrix.dense(head.scratch, head.dtype, self.value_strip * size)
        value_rows = ceil_div(self.s.value_depth, self.value_strip) * BLOCK_KEYS
        self.scores = Matrix.dense(self.values.element(value_rows, 0), head.dtype, self.strip * size)
        self.masks = [self.scores.at((1 + index) * BLOCK_KEYS, 0) for index in range(len(head.masks))]
        self.states = self.scores.at((1 + len(head.masks)) * BLOCK_KEYS, 0)

    def emit(self, first: Index) -> None:
        f, s, head, whole = self.f, self.s, self.head, self.vectors._replace(width=self.strip)
        end = minimum(first + s.task_queries, s.queries)

        def strips() -> Iterator[tuple[Index, Index, Matrix]]:
            for query in f.range(first, end, self.strip):
                state = self.states.at((query - first) // self.strip * (s.depth + 2), 0)
                yield query, minimum(self.strip, end - query), state

        for query, queries, state in strips():
            q = head.q.at(query, 0).T
            for full in f.branch(queries >= self.strip):
                f.call_shared(pack, self.vectors, q, state, s.depth, self.strip if full else queries)
            for row in f.range(s.depth):
                state.element(row, 0).store(state.element(row, 0).load(whole.type) * s.scale)
            for row, initial in enumerate((-math.inf, 0)):
                state.element(s.depth + row, 0).store(f.value(initial, whole.type))
        for start in f.range(0, head.seen(end), s.block):
            self._pack_values(head.block(start, end))
            for query, queries, state in strips():
                block = head.block(start, query + queries)
                for _ in f.when(block.keys > 0):
                    self._strip(query, queries, state, block)

    def _pack_values(self, block: Block) -> None:
        for row in self.f.range(0, block.keys, SWEEP_ROWS):
            for column, size in self.head.value_strips(self.value_strip):
                source, target = (
                    self.head.v.at(block.start + row, column),
                    self._packed_values(column).at(row, 0),
                )
                pack(self.f, self.vectors, source, target, minimum(SWEEP_ROWS, block.keys - row), size)

    def _packed_values(self, column: Index) -> Matrix:
        return self.values.at(column // self.value_strip * BLOCK_KEYS, 0)

    def _strip(self, query: Index, queries: Index, state: Matrix, block: Block) -> None:
        f, head, whole = self.f, self.head, self.vectors._replace(width=self.strip)
        masks = [mask.at(query, block.start).T for mask in head.masks]
        for index, mask in enumerate(masks):
            if isinstance(mask.column_stride, Value):
                f.call_shared(pack, self.vectors, mask, self.masks[index], block.keys, queries)
                masks[index] = self.masks[index]
        top, total = (state.element(self.s.depth + row, 0) for row in (0, 1))
        raised = f.variable(top.load(whole.type))
        for wide in f.branch(queries > self.vectors.width):
            raised.set(self._score(query, state, masks, block, STRIP_VECTORS if wide else 1, raised.get()))
        sums, factors = head.advance(
            top.load(whole.type),
            total.load(whole.type),
            raised.get(),
            lambda shift: self._weigh(block.keys, shift),
        )
        top.store(raised.get())
        total.store(sums)
        for column, size in head.value_strips(self.value_strip):
            for row, height in _groups(f, queries, 4):
                weights, out = self.scores.T.at(row, 0), head.out.at(query + row, column)
                head.add_values(
                    weights, self._packed_values(column), out, factors.at(row, 0), height, size, block
                )

    def _score(
        self, query: Index, q: Matrix, masks: list[Matrix], block: Block, across: int, top: Value
    ) -> Value:
        """Puts the masked scores in scratch, and gives the maxima raised by them."""
        f, s, head, vectors = self.f, self.s, self.head, self.vectors
        loads = pieces(across * vectors.width, vectors.width)
        tops = Accumulators(
            f, [[vectors.pick(top, range(column, column + filled)) for column, filled in loads]]
        )
        for key, height in _groups(f, block.keys, min(8, f.cpu.vector_registers // 2 // across)):
            k = head.k.at(block.start + key, 0)
            tile = multiply_panels(f, vectors, k, q, height, loads, s.depth, 8 if height > 1 else 2)
            tile.change(
                lambda i, j, vector: head.masked(
                    vector,
                    [load_row(vectors, mask.at(key + i, loads[j][0]), vectors.width) for mask in masks],
                )
            )
            ahead = block.start + key - query  # of the strip's first query
            for _ in f.when(s.causal and ahead + height > 1):
                tile.change(
                    lambda i, j, vector: choose(~vectors.first(f, ahead + i - loads[j][0]), vector, -math.inf)
                )
            tile.store(vectors, self.scores.at(key, 0), loads)
            tops.change(
                lambda _, j, most: functools.reduce(maths.at_least, [row[j] for row in tile.get()], most)
            )
        return resize(join(tops.get()[0]), top.type.lanes)

    def _weigh(self, keys: Index, shift: Value) -> Value:
        f = self.f
        total = f.variable(f.value(0, shift.type))
        for key in f.range(keys):
            weights = maths.exp_nonpositive(self.scores.element(key, 0).load(shift.type) - shift)
            self.scores.element(key, 0).store(weights)
            total.set(total.get() + weights)
        return total.get()


@dataclass(frozen=True)
class Single(Form):
    def summary(self) -> str:
        return "running softmax, a key in each lane"

    def _task(self, head: Head, task: Index) -> None:
        f, s, vectors, dtype = head.f, head.s, head.vectors, head.dtype
        scores, width = Matrix.dense(head.scratch, dtype, 0), vectors.width

        def score(start: Index, keys: Index, top: Value) -> Value:
            tops = f.variable(top)
            for key, filled in spans(f, keys, width):
                rows = [head.k.at(start + key + minimum(i, filled - 1), 0) for i in range(width)]
                dots = Accumulators(f, zeros(f, vectors, 1, width))
                for step, length in spans(f, s.depth, width, unroll=4):
                    q = load_row(vectors, head.q.at(task, step), length)
                    dots.change(
                        lambda _, i, dot: maths.fma(q, load_row(vectors, rows[i].at(0, step), length), dot)
                    )
                masks = [load_row(vectors, mask.at(task, start + key), filled) for mask in head.masks]
                vector = head.masked(vectors.sums(dots.get()[0]) * s.scale, masks)
                vector = choose(vectors.first(f, filled), vector, -math.inf)
                scores.element(0, key).store(vector)
                tops.set(maths.at_least(tops.get(), vector))
            return vectors.fold(tops.get(), maths.at_least)

        def weigh(keys: Index, shift: Value) -> Value:
            total = f.variable(f.value(0, vectors.type))
            for key in f.range(0, keys, width):
                weights = maths.exp_nonpositive(scores.element(0, key).load(vectors.type) - shift)
                scores.element(0, key).store(weights)
                total.set(total.get() + weights)
            return vectors.fold(total.get(), Value.__add__)

        top, total = f.variable(f.value(-math.inf, vectors.type)), f.variable(f.value(0, vectors.type))
        for start in f.range(0, head.seen(task + 1), s.block):
            block = head.block(start, task + 1)
            raised = score(start, block.keys, top.get())
            sums, factors = head.advance(
                top.get(), total.get(), raised, lambda shift: weigh(block.keys, shift)
            )
            top.set(raised)
            total.set(sums)
            for column, size in head.value_strips(8 * width):
                head.add_values(
                    scores, head.v.at(start, column), head.out.at(task, column), factors, 1, size, block
                )
