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
from ..codegen.kernel import CACHE_LINE, Frame, Kernel, Launch
from ..codegen.values import I32, Index, Value, choose, minimum
from ..codegen.vectors import Vectors, join
from ..core.cpus import CPU
from .lines import finite_or_zero, scaled, softmax_scale
from .matrix import Matrix, load_row, pack, padded_row, spans
from .numbers import Layout, assemble, late, separate
from .problem import Attention, count
from .shapes import PORTS, ceil_div, ladder
from .tile import Accumulators, each_tile, multiply_panels, pieces, tile_count, zeros
from .worklist import Blocks, Worklist, batch_arguments

import os
FEW_QUERIES = 3
STRIP_VECTORS = 2
BLOCK_KEYS = int(os.environ.get("KB", 128))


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
    blocks: Blocks


def rejects_single(problem: Attention, cpu: CPU) -> str | None:
    return f"{problem.queries} queries are above its limit of {FEW_QUERIES}" if problem.queries > FEW_QUERIES else None


def single(problem: Attention, cpu: CPU, threads: int) -> Launch:
    return _launch(Single, problem, cpu, 1)


def strips(problem: Attention, cpu: CPU, threads: int) -> Launch:
    return _launch(Strips, problem, cpu, STRIP_VECTORS * Vectors.widest(cpu, problem.dtype).width)


def _launch(form: type["Form"], problem: Attention, cpu: CPU, queries_in_task: int) -> Launch:
    p, width, size = problem, Vectors.widest(cpu, problem.dtype).width, problem.dtype.itemsize
    tasks, items = ceil_div(p.queries, queries_in_task), count(p.axes)
    block = ceil_div(p.keys, ceil_div(p.keys, BLOCK_KEYS) * 16) * 16
    layouts = tuple(Layout.by_kind(operand, False) for operand in p.operands)
    # A mask that is the same for every query is read as scalars, so that much is built in.
    layouts = tuple(
        layout._replace(row_stride=0) if 2 < index < len(layouts) - 1 and not layout.row_stride else layout
        for index, layout in enumerate(layouts)
    )
    sizes = late(p.queries), late(p.keys), p.depth, p.value_depth
    schedule, arguments = separate(
        Schedule(*sizes, layouts, p.scale, p.causal, p.hidden, p.blanks, late(block), Blocks(late(tasks), 1))
    )
    pairs = items * tasks * max(queries_in_task, 4) * p.keys / (2 if p.causal else 1)
    cycles = pairs * ((p.depth + p.value_depth) / PORTS + 6) / width
    scratch = padded_row((p.depth + (len(layouts) - 3) * BLOCK_KEYS) * STRIP_VECTORS * width * size)
    order, arguments = tuple(range(len(layouts))), arguments + batch_arguments(p.axes)
    return Launch(form(schedule), order, arguments, items * tasks, cycles, scratch)


@dataclass(frozen=True)
class Form(Kernel):
    schedule: Schedule

    def emit(self, f: Function, frame: Frame) -> None:
        s, arguments = assemble(self.schedule, frame.arguments)
        for addresses, task, _ in Worklist(f, frame, arguments, len(s.layouts)).tasks(s.blocks):
            matrices = [Matrix(address, *layout) for address, layout in zip(addresses, s.layouts, strict=True)]
            self._task(Head(f, s, matrices, frame.scratch), task)

    @abstractmethod
    def _task(self, head: "Head", task: Index) -> None: ...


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

    def run(self, vectors: Vectors, first: Index, queries: Index, weights: Matrix, score: "Scorer", weigh: "Weigher") -> None:
        """The running softmax for the queries from `first` on. Its vectors have a lane for each."""
        f, s = self.f, self.s
        top, total = f.variable(f.value(-math.inf, vectors.type)), f.variable(f.value(0, vectors.type))
        factors = Matrix.dense(f.stack(2 * vectors.width * self.dtype.itemsize), self.dtype, vectors.width * self.dtype.itemsize).T
        end = minimum(s.keys, first + queries) if s.causal else s.keys
        for start in f.range(0, end, s.block):
            keys = minimum(s.block, end - start)
            raised = score(start, keys, top.get())
            shift = finite_or_zero(raised)
            fading = maths.exp_nonpositive(top.get() - shift)  # of all that earlier blocks added
            top.set(raised)
            total.set(maths.fma(total.get(), fading, weigh(keys, shift)))
            factors.element(0, 0).store(fading)
            factors.element(0, 1).store(softmax_scale(total.get(), s.blanks))
            self._add_values(weights, factors, first, queries, start, keys, last=start + keys >= end)

    def _add_values(
        self, weights: Matrix, factors: Matrix, first: Index, queries: Index, start: Index, keys: Index, last: Index
    ) -> None:
        f, s, vectors = self.f, self.s, self.vectors
        one_query = isinstance(queries, int)
        across = (8 if one_query else f.cpu.vector_registers // 8) * vectors.width
        columns = ladder(s.value_depth, (across, s.value_depth % across or across), True)
        for _, column, size in each_tile(f, columns, 0, tile_count(columns)):
            loads = pieces(size, vectors.width)
            for row, height in [(0, 1)] if one_query else _groups(f, queries, 4):
                values, unroll = self.v.at(start, column), 4 if height > 1 else 2
                totals = multiply_panels(f, vectors, weights.at(row, 0), values, height, loads, keys, unroll)
                out, factor = self.out.at(first + row, column), factors.at(row, 0)
                for _ in f.when(start > 0):
                    totals.change(
                        lambda i, j, total: maths.fma(
                            load_row(vectors, out.at(i, loads[j][0]), loads[j][1]), factor.broadcast(vectors, i, 0), total
                        )
                    )
                for _ in f.when(last):
                    totals.change(lambda i, _, total: scaled(total, factor.at(0, 1).broadcast(vectors, i, 0), s.blanks))
                totals.store(vectors, out, loads)


# Puts the masked scores of so many keys from a start in scratch, and gives the maxima raised by them.
Scorer = Callable[[Index, Index, Value], Value]
# Turns so many scores, less a shift, into weights, and gives their sums.
Weigher = Callable[[Index, Value], Value]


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
        width = head.vectors.width
        first = task * STRIP_VECTORS * width
        queries = minimum(STRIP_VECTORS * width, head.s.queries - first)
        for wide in head.f.branch(queries > width):
            self._strip(head, first, queries, STRIP_VECTORS if wide else 1)

    def _strip(self, head: Head, first: Index, queries: Index, across: int) -> None:
        f, s, vectors, dtype = head.f, head.s, head.vectors, head.dtype
        strip, loads = vectors._replace(width=across * vectors.width), pieces(across * vectors.width, vectors.width)
        scratch = Matrix.dense(head.scratch, dtype, strip.width * dtype.itemsize)
        q, scores, *blocks = (scratch.at(row, 0) for row in (0, *(s.depth + i * BLOCK_KEYS for i in range(len(head.masks) + 1))))
        f.call_shared(pack, vectors, head.q.at(first, 0).T, q, s.depth, queries)
        for row in f.range(s.depth):
            q.element(row, 0).store(q.element(row, 0).load(strip.type) * s.scale)

        def score(start: Index, keys: Index, top: Value) -> Value:
            masks = [mask.at(first, start).T for mask in head.masks]
            for index, mask in enumerate(masks):
                if isinstance(mask.column_stride, Value):
                    f.call_shared(pack, vectors, mask, blocks[index], keys, queries)
                    masks[index] = blocks[index]
            tops = Accumulators(f, [[vectors.pick(top, range(column, column + filled)) for column, filled in loads]])
            for key, height in _groups(f, keys, min(8, f.cpu.vector_registers // 2 // across)):
                _prefetch_rows(head.v.at(start + key, 0), height, s.value_depth)
                tile = multiply_panels(f, vectors, head.k.at(start + key, 0), q, height, loads, s.depth, 8 if height > 1 else 2)
                tile.change(
                    lambda i, j, vector: head.masked(
                        vector, [load_row(vectors, mask.at(key + i, loads[j][0]), vectors.width) for mask in masks]
                    )
                )
                for _ in f.when(s.causal and start + key + height > first + 1):
                    tile.change(
                        lambda i, j, vector: choose(
                            ~vectors.first(f, start + key + i - first - loads[j][0]), vector, -math.inf
                        )
                    )
                tile.store(vectors, scores.at(key, 0), loads)
                tops.change(lambda _, j, most: functools.reduce(maths.at_least, [row[j] for row in tile.get()], most))
            return join(tops.get()[0])

        def weigh(keys: Index, shift: Value) -> Value:
            total = f.variable(f.value(0, strip.type))
            for key, height in _groups(f, keys, int(os.environ.get("EU", 2))):
                # Neighbouring keys make one vector, so that their steps overlap.
                address, shifts = scores.element(key, 0), join([shift] * height)
                weights = maths.exp_nonpositive(address.load(shifts.type) - shifts)
                address.store(weights)
                parts = (strip.pick(weights, range(i, i + strip.width)) for i in range(0, height * strip.width, strip.width))
                total.set(total.get() + functools.reduce(Value.__add__, parts))
            return total.get()

        head.run(strip, first, queries, scores.T, score, weigh)


def _prefetch_rows(matrix: Matrix, rows: int, columns: int) -> None:
    if "NP" in os.environ: return
    for row in range(rows):
        for offset in range(0, min(columns * matrix.dtype.itemsize, 8 * CACHE_LINE), CACHE_LINE):
            (matrix.element(row, 0) + offset).prefetch()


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
                    dots.change(lambda _, i, dot: maths.fma(q, load_row(vectors, rows[i].at(0, step), length), dot))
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

        head.run(vectors, task, 1, scores, score, weigh)
