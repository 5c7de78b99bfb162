"""A line in generated code, and the passes that can be made over it."""

import copy
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ...codegen.builder import Function, Variable
from ...codegen.values import Index, Value, choose, minimum, select
from ...codegen.vectors import Vectors, power_of_two, splat
from ...core.dtypes import FLOAT32, DType
from ..common.matrix import Matrix, spans, store_row
from ..common.numbers import dynamic
from ..common.problem import Lines
from ..elementwise.pointwise import LONG_ROW_BYTES, Expression

BLOCK = 16  # vectors that are summed in their own precision, before they join the total
AHEAD_BYTES = 512

# Gives the vector at a row and a column, of so many elements.
type Term = Callable[[Index, Index, Index], Value]
type Combine = Callable[[Value, Value], Value]


class Pass(NamedTuple):
    kind: str
    setting: str | float | None
    along: bool
    length: Index
    terms: Index
    period: int = 1  # so many lines are interleaved, and are walked along as one

    @staticmethod
    def of(problem: Lines, along: bool, fixed: bool) -> Pass:
        sizes = dynamic(problem.length, fixed), dynamic(problem.terms or problem.length, fixed)
        return Pass(problem.kind, problem.setting, along, *sizes)


def in_double(dtype: DType) -> DType:
    return np.promote_types(dtype, np.float64)


class RunningSum:
    """If it is `compensated`, it keeps what each addition rounds off."""

    def __init__(self, f: Function, vectors: Vectors, compensated: bool) -> None:
        self._zero = f.value(0, vectors.type)
        self._total = f.variable(self._zero)
        self._lost = f.variable(self._zero) if compensated else None

    def add(self, term: Value) -> None:
        before = self._total.get()
        self._total.set(after := before + term)
        if self._lost:
            taken = after - before
            self._lost.set(self._lost.get() + ((before - (after - taken)) + (term - taken)))

    def get(self) -> Value:
        if not self._lost:
            return self._total.get()
        lost = self._lost.get()  # it is NaN once the total is infinite
        return self._total.get() + choose(lost.compare("eq", lost), lost, self._zero)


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
        self._longest = op.length

    def part(self, start: Index, most: int) -> Line:
        part, place = copy.copy(self), (0, start) if self.op.along else (start, 0)
        part.op = self.op._replace(length=minimum(self.op.length - start, most))
        part.before, part.after = self.before.at(*place), self.after.at(*place)
        part.target, part._longest = self.target.at(*place), most
        return part

    def walk(self, start: Index = 0, length: Index | None = None) -> Iterator[tuple[Index, Index, Index]]:
        """The row, column and element count of each vector, of the whole line or of a stretch of it."""
        length = self.op.length if length is None else length
        if self.op.along:
            return ((0, start + at, filled) for at, filled in spans(self.f, length, self.step))
        return self._walk_down(start, start + length)

    def _walk_down(self, start: Index, stop: Index) -> Iterator[tuple[Index, Index, Index]]:
        """The CPU's own prefetching follows it neither through short rows nor along so many long ones."""
        for row in self.f.range(start, stop):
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
            self.update(vectors, total, combine(total.get(), term(row, column, filled)), filled)
        return self.joined(vectors, total.get(), combine)

    def update(self, vectors: Vectors, variable: Variable, value: Value, filled: Index) -> None:
        """Only in the lanes that hold elements of the line."""
        tail = self._is_tail(filled)
        variable.set(choose(vectors.first(self.f, filled), value, variable.get()) if tail else value)

    def totals(self, dtype: DType) -> Vectors:
        """With an element for each line."""
        return Vectors(
            self.f.cpu, dtype, power_of_two(self.op.period) if self.op.along else self.vectors.width
        )

    def as_totals(self, vectors: Vectors, folded: Value, totals: Vectors) -> Value:
        return totals.convert(vectors.pick(folded, range(totals.width)), vectors.dtype)

    def spread(self, total: Value) -> Value:
        """Each line's element of `totals`, in all its lanes."""
        lanes = range(self.vectors.width)
        return self.vectors.pick(total, [lane % self.op.period for lane in lanes]) if self.op.along else total

    def sum(self, term: Term) -> tuple[Vectors, Value]:
        """Of floats, as totals. Its error does not grow with the length, as blocks are summed apart."""
        f, dtype = self.f, self.vectors.dtype
        vectors = self.vectors if self.sums_in_blocks else self.vectors._replace(dtype=in_double(dtype))

        def block_sum(start: Index, length: Index) -> Value:
            total = f.variable(f.value(0, vectors.type))
            for place in self.walk(start, length):
                self.update(vectors, total, total.get() + vectors.convert(term(*place), dtype), place[2])
            return self.joined(vectors, total.get(), Value.__add__)

        if self._is_one_block(BLOCK):  # rounding twice would give the same bits
            totals = self.totals(vectors.dtype)
            return totals, self.as_totals(vectors, block_sum(0, self.op.length), totals)
        totals = self.totals(in_double(dtype))
        running = RunningSum(f, totals, compensated=totals.dtype == dtype)
        for block in self.blocks(BLOCK):
            running.add(self.as_totals(vectors, block_sum(*block), totals))
        return totals, running.get()

    def rounded_sum(self, term: Term, divides: bool = False) -> Value:
        """As totals of the line's own dtype. If it `divides`, that is the mean."""
        totals, total = self.sum(term)
        return self.totals(self.vectors.dtype).convert(self.mean(total) if divides else total, totals.dtype)

    def in_any_line(self, mask: Value) -> Value:
        """Of a comparison of totals."""
        return (mask & self.totals(FLOAT32).first(self.f, self.lines)).any()

    def blocks(self, vectors: int) -> Iterator[tuple[Index, Index]]:
        """The start and length of each stretch of so many vectors."""
        length, most = self.op.length, vectors * (self.step if self.op.along else 1)
        if self._is_one_block(vectors):
            return iter([(0, length)])
        return ((start, minimum(length - start, most)) for start in self.f.range(0, length, most))

    def _is_one_block(self, vectors: int) -> bool:
        most = vectors * (self.step if self.op.along else 1)
        return not self.sums_in_blocks or (isinstance(self._longest, int) and self._longest <= most)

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
