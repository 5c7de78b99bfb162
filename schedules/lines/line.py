"""A line in generated code, and the passes that can be made over it."""

import copy
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

from ...codegen.builder import Function
from ...codegen.values import Index, Value, choose, minimum, select
from ...codegen.vectors import Vectors, splat
from ..matrix import Matrix, spans, store_row
from ..numbers import late
from ..pointwise import LONG_ROW_BYTES, Expression
from ..problem import Lines

BLOCK = 16  # vectors that are summed in their own precision, before they join the total
AHEAD_BYTES = 512

# Gives the vector at a row and a column, of so many elements.
Term: TypeAlias = Callable[[Index, Index, Index], Value]
Combine: TypeAlias = Callable[[Value, Value], Value]


class Pass(NamedTuple):
    kind: str
    setting: str | float | None
    along: bool
    length: Index
    terms: Index
    period: int = 1  # so many lines are interleaved, and are walked along as one

    @staticmethod
    def of(problem: Lines, along: bool, fixed: bool) -> "Pass":
        sizes = late(problem.length, fixed), late(problem.terms or problem.length, fixed)
        return Pass(problem.kind, problem.setting, along, *sizes)


class Line:
    """One line, or a vector's worth of neighbouring ones."""

    sums_in_blocks = True

    def __init__(
        self,
        f: Function,
        op: Pass,
        vectors: Vectors,
        before: Expression,
        after: Expression,
        target: Matrix,
        lines: Index,
    ) -> None:
        self.f, self.op, self.vectors, self.lines = f, op, vectors, lines
        self.before, self.after, self.target = before, after, target
        self.step = vectors.width - vectors.width % op.period  # elements in a whole vector

    def part(self, start: Index, most: int) -> "Line":
        part, place = copy.copy(self), (0, start) if self.op.along else (start, 0)
        part.op = self.op._replace(length=minimum(self.op.length - start, most))
        part.before, part.after = self.before.at(*place), self.after.at(*place)
        part.target = self.target.at(*place)
        return part

    def walk(self) -> Iterator[tuple[Index, Index, Index]]:
        """The row, column and element count of each vector."""
        if self.op.along:
            return ((0, start, filled) for start, filled in spans(self.f, self.op.length, self.step))
        return self._walk_down()

    def _walk_down(self) -> Iterator[tuple[Index, Index, Index]]:
        """The CPU's own prefetching follows it neither through short rows nor along so many long ones."""
        for row in self.f.range(self.op.length):
            for x in (x for x in self.before.inputs if isinstance(x.column_stride, int)):
                ahead = select(x.row_stride < LONG_ROW_BYTES, BLOCK * x.row_stride, AHEAD_BYTES)
                x._replace(address=x.element(row, 0) + ahead).prefetch(self.vectors.width)
            yield row, 0, self.lines

    def read(self, row: Index, column: Index, filled: Index) -> Value:
        return self.before.at(row, column).compute(self.vectors, filled)

    def fold(self, vectors: Vectors, start: float, combine: Combine, term: Term) -> Value:
        """Combines the terms of the line."""
        total = self.f.variable(self.f.value(start, vectors.type))
        for row, column, filled in self.walk():
            combined = combine(total.get(), term(row, column, filled))
            tail = self._is_tail(filled)
            total.set(choose(vectors.first(self.f, filled), combined, total.get()) if tail else combined)
        return self.joined(vectors, total.get(), combine)

    def joined(self, vectors: Vectors, total: Value, combine: Combine) -> Value:
        """The line's total, from that of each lane."""
        return vectors.fold(total, combine, self.op.period) if self.op.along else total

    def _is_tail(self, filled: Index) -> bool:
        return self.op.along and filled is not self.step

    def kept(self, term: Term) -> tuple[Term, Term]:
        """A term for one pass, and for later ones. It waits in the result's memory, if that holds it."""
        # Part of a vector would have to wait for the store of the row before, which it overlaps.
        ragged = not self.op.along and self.lines is not self.vectors.width
        if ragged or self.target.dtype != self.vectors.dtype:
            return term, term
        tail = self.f.variable(self.f.value(0, self.vectors.type))  # it would be slow to load

        def first(row: Index, column: Index, filled: Index) -> Value:
            vector = term(row, column, filled)
            if self._is_tail(filled):
                tail.set(vector)
            else:
                self.vectors.store(self.target.element(row, column), vector, filled)
            return vector

        def again(row: Index, column: Index, filled: Index) -> Value:
            if self._is_tail(filled):
                return tail.get()
            return self.vectors.load(self.target.element(row, column), self.target.dtype, filled)

        return first, again

    def finish(self, term: Term) -> None:
        """The pass that writes the result."""
        results = self.vectors._replace(dtype=self.target.dtype)
        for row, column, filled in self.walk():
            vector = self.after.at(row, column).compute(self.vectors, filled, term(row, column, filled))
            store_row(results, self.target.at(row, column), vector, filled)

    def mean(self, total: Value) -> Value:
        return total / splat(
            self.f.value(self.op.terms).cast("sitofp", total.type.vector(0)), total.type.lanes
        )
