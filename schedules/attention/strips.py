"""Attention with a query in each lane."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from ...codegen import maths
from ...codegen.kernel import Launch
from ...codegen.values import Index, Value, ceil_div, choose, minimum
from ...codegen.vectors import Vectors, join, resize
from ...core.cpus import CPU
from ..common.matrix import Matrix, load_row, pack
from ..common.problem import Attention, count
from ..matmul.tile import Accumulators, multiply_panels, pieces
from ..matmul.tiled import SWEEP_ROWS
from .head import BLOCK_KEYS, STRIP_VECTORS, Block, Form, Head, groups, launch_form, value_strip

TASK_STRIPS = 16


def launch(problem: Attention, cpu: CPU, threads: int) -> Launch:
    """A task's strips share each packed block of V, so tasks are as large as the threads allow."""
    strip = STRIP_VECTORS * Vectors.widest(cpu, problem.dtype).width
    total, items = ceil_div(problem.queries, strip), count(problem.axes)
    wanted = (
        1 if threads == 1 or items % threads == 0 or items >= 8 * threads else ceil_div(4 * threads, items)
    )
    return launch_form(
        Strips, problem, cpu, strip, ceil_div(total, max(wanted, ceil_div(total, TASK_STRIPS)))
    )


@dataclass(frozen=True)
class Strips(Form):
    def summary(self) -> str:
        return "running softmax, a query in each lane"

    def _task(self, head: Head, task: Index) -> None:
        StripTask(head).emit(task * head.s.task_queries)


class StripTask:
    """The scratch holds a block of a narrow K, of V, of scores and of each mask.

    Then come each strip's Q, maxima and sums.
    """

    def __init__(self, head: Head) -> None:
        self.head, self.f, self.s, self.vectors = head, head.f, head.s, head.vectors
        size, self.strip = head.dtype.itemsize, STRIP_VECTORS * head.vectors.width
        self.value_strip = value_strip(head.f.cpu, head.vectors.width)
        key_columns = (
            (head.k.dtype != head.dtype) * ceil_div(self.s.depth, self.vectors.width) * self.vectors.width
        )
        self.keys = Matrix.dense(head.scratch, head.dtype, key_columns * size)
        self.values = Matrix.dense(self.keys.element(BLOCK_KEYS, 0), head.dtype, self.value_strip * size)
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
                state.element(row, 0).store(state.element(row, 0).load(whole.type) * head.scale(whole))
            for row, initial in enumerate((-math.inf, 0)):
                state.element(s.depth + row, 0).store(f.value(initial, whole.type))
        for start in f.range(0, head.seen(end), s.block):
            self._pack(head.block(start, end))
            for query, queries, state in strips():
                block = head.block(start, query + queries)
                for _ in f.when(block.keys > 0):
                    self._strip(query, queries, state, block)

    def _pack(self, block: Block) -> None:
        if self.keys.row_stride:
            pack(self.f, self.vectors, self.head.k.at(block.start, 0), self.keys, block.keys, self.s.depth)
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
            for row, height in groups(f, queries, 4):
                weights, out = self.scores.T.at(row, 0), head.out.at(query + row, column)
                head.add_values(
                    weights, self._packed_values(column), out, factors.at(row, 0), height, size, block
                )
        head.end_span(block, query, queries, state.at(self.s.depth, 0), state.at(self.s.depth + 1, 0))

    def _score(
        self, query: Index, q: Matrix, masks: list[Matrix], block: Block, across: int, top: Value
    ) -> Value:
        """Puts the masked scores in scratch, and gives the maxima raised by them."""
        f, s, head, vectors = self.f, self.s, self.head, self.vectors
        loads = pieces(across * vectors.width, vectors.width)
        tops = Accumulators(
            f, [[vectors.pick(top, range(column, column + filled)) for column, filled in loads]]
        )
        for key, height in groups(f, block.keys, min(8, f.cpu.vector_registers // 2 // across)):
            k = self.keys.at(key, 0) if self.keys.row_stride else head.k.at(block.start + key, 0)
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
