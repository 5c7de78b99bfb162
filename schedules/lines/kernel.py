"""Kernels that pass along one axis: reductions, running sums, softmax and the norms.

Vectors lie along the line where it is the finest axis in memory, and otherwise across neighbouring lines.
"""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from ..codegen import maths
from ..codegen.builder import Function, Variable
from ..codegen.formulas import FORMULAS
from ..codegen.kernel import CACHE_LINE, Frame, Kernel, Launch
from ..codegen.values import Index, Value, ceil_div, choose, maximum, minimum, select
from ..codegen.vectors import Vectors, splat
from ..core.cpus import CPU
from ..core.dtypes import DType
from . import pointwise
from .matrix import Matrix, spans, store_row
from .numbers import Layout, assemble, late, separate
from .pointwise import Cut, Expression, Fused
from .problem import Lines, count
from .worklist import Worklist, batch_arguments

REGISTERS = 4  # in each vector, so that a sum does not wait on itself
BLOCK = 16  # vectors that are summed in their own precision, before they join the total
_FEW_LINES = 8  # side by side. Each such count has its own kernel, which needs no masks
_LEAST_LINES, _MOST_LINES = 256, 2048  # side by side in a task
_COMBINERS = {"sum": "add", "mean": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}


class Pass(NamedTuple):
    kind: str
    setting: str | float
    along: bool
    length: Index
    terms: Index

    @staticmethod
    def of(problem: Lines, along: bool, fixed: bool) -> "Pass":
        sizes = late(problem.length, fixed), late(problem.terms or problem.length, fixed)
        return Pass(problem.kind, problem.setting, along, *sizes)


class Schedule(NamedTuple):
    op: Pass
    lines: Cut  # as one row
    before: Fused
    after: Fused
    target: Layout


def launch(problem: Lines, cpu: CPU, threads: int) -> Launch:
    inputs, length = len(problem.before.inputs), problem.length
    # Across lines, a task takes whole cache lines of each row.
    items, order = count(problem.axes), tuple(range(len(problem.operands)))
    share = min(_MOST_LINES, max(_LEAST_LINES, ceil_div(items * problem.lines, threads * 2 * 64) * 64))
    width = max(1 if problem.along else share, pointwise.TASK_ELEMENTS // max(length, 1))
    few = not problem.along and problem.lines < _FEW_LINES and items * length >= pointwise.TASK_ELEMENTS
    cut = Cut.of(1, problem.lines, problem.lines if few else width, elements=1, fixed=few)
    schedule, arguments = separate(
        Schedule(
            op=Pass.of(problem, problem.along, problem.length_fixed),
            lines=cut,
            before=Fused.of(problem.before, problem.operands[:inputs]),
            after=Fused.of(problem.after, problem.operands[inputs:-1]),
            target=Layout.by_kind(problem.operands[-1], False),
        )
    )
    elements = items * problem.lines * (length + 32)
    cost = pointwise.cycles(problem.before, elements, cpu) * (1 if problem.kind in _COMBINERS else 3)
    carries = 0 if problem.along or length <= BLOCK else 16 * (width + 64)
    arguments += batch_arguments(problem.axes)
    return Launch(Passes(schedule), order, arguments, items * cut.tasks, cost, carries)


@dataclass(frozen=True)
class Passes(Kernel):
    schedule: Schedule

    def summary(self) -> str:
        return f"vectors {'along each line' if self.schedule.op.along else 'across lines'}"

    def emit(self, f: Function, frame: Frame) -> None:
        s, arguments = assemble(self.schedule, frame.arguments)
        inputs, dtype = len(s.before.layouts), s.target.dtype
        work = Worklist(f, frame, arguments, inputs + len(s.after.layouts) + 1)
        for addresses, _, block in work.tasks(s.lines.blocks):
            before, after = s.before.bind(addresses[:inputs]), s.after.bind(addresses[inputs:-1])
            target = Matrix(addresses[-1], *s.target)
            stores_vectors = target.by_rows is True and not (s.op.along and s.op.kind == "cumsum")
            wide = stores_vectors or s.op.kind in _COMBINERS
            register = f.cpu.vector_bytes // max(4, s.before.formula.itemsize)
            vectors = Vectors(f.cpu, dtype, REGISTERS * register if wide else 1)
            _, first, _, lines = s.lines.block(0, block)
            for band in _bands(f, s.op, frame.scratch):
                for used, line, filled in _lines(f, s.op, vectors, vectors.narrowed(register), lines):
                    place = (first + line, 0) if s.op.along else (0, first + line)
                    each = Line(f, s.op, used, before.at(*place), after.at(*place), target.at(*place), filled)
                    each.emit(band and band._replace(carry=band.carry + line * _summed(s.op, dtype).itemsize))


class Band(NamedTuple):
    """`BLOCK` rows from `start` on, and where the totals of those before are kept."""

    start: Index
    carry: Value


def _bands(f: Function, op: Pass, scratch: Value) -> Iterator[Band | None]:
    """A pass down all the rows at once would fetch a little from each of many pages."""
    if op.along or op.kind not in (*_COMBINERS, "cumsum"):
        yield None
        return
    yield from (Band(start, scratch) for start in f.range(0, maximum(op.length, 1), BLOCK))


def _summed(op: Pass, dtype: DType) -> DType:
    """The totals of single precision are kept in double."""
    rounds = dtype.kind in "fc" and op.kind in ("sum", "mean", "prod", "cumsum")
    return np.promote_types(dtype, np.float64) if rounds else dtype


def _lines(
    f: Function, op: Pass, wide: Vectors, narrow: Vectors, count: Index
) -> Iterator[tuple[Vectors, Index, Index]]:
    """The vectors to use, the first line and how many they serve. Short sides would leave wide ones empty."""
    if not op.along:
        whole = count - count % wide.width
        yield from ((wide, line, wide.width) for line in f.range(0, whole, wide.width))
        for line, filled in spans(f, count - whole, narrow.width) if wide.width > 1 else ():
            yield narrow, whole + line, filled
        return
    known = isinstance(op.length, int)
    for short in f.branch(not known and narrow != wide and op.length <= narrow.width):
        used = narrow if short else wide.narrowed(int(op.length)) if known else wide
        yield from ((used, line, 1) for line in f.range(count))


class Line:
    """One line, or a vector's worth of neighbouring ones."""

    def __init__(
        self,
        f: Function,
        s: Pass,
        vectors: Vectors,
        before: Expression,
        after: Expression,
        target: Matrix,
        lines: Index,
    ) -> None:
        self.f, self.s, self.vectors, self.lines = f, s, vectors, lines
        self.before, self.after, self.target = before, after, target
        self._tail = f.variable(f.value(0, vectors.type))

    def emit(self, band: Band | None = None) -> None:
        if self.s.kind == "softmax":
            self._softmax()
        elif self.s.kind in ("layer_norm", "rms_norm"):
            self._norm()
        else:
            self._accumulate(band)

    def _walk(self) -> Iterator[tuple[Index, Index, Index]]:
        """The row, column and element count of each vector."""
        if self.s.along:
            return ((0, start, filled) for start, filled in spans(self.f, self.s.length, self.vectors.width))
        return self._walk_down()

    def _walk_down(self) -> Iterator[tuple[Index, Index, Index]]:
        """The CPU's own prefetching does not follow it through short rows."""
        for row in self.f.range(self.s.length):
            for x in (x for x in self.before.inputs if x.by_rows is True):
                ahead = x.element(row + select(x.row_stride < pointwise.LONG_ROW_BYTES, BLOCK, 0), 0)
                for offset in range(0, self.vectors.width * x.dtype.itemsize, CACHE_LINE):
                    (ahead + offset).prefetch()
            yield row, 0, self.lines

    def _fold(
        self,
        vectors: Vectors,
        start: float,
        combine: Callable[[Value, Value], Value],
        term: Callable[..., Value],
    ) -> Value:
        """Combines `term(row, column, count)` over the line."""
        total = self.f.variable(self.f.value(start, vectors.type))
        for row, column, filled in self._walk():
            combined = combine(total.get(), term(row, column, filled))
            tail = self._is_tail(filled)
            total.set(choose(vectors.first(self.f, filled), combined, total.get()) if tail else combined)
        return self._joined(vectors, total.get(), combine)

    def _joined(self, vectors: Vectors, total: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """The line's total, from that of each lane."""
        return vectors.fold(total, combine) if self.s.along else total

    def _is_tail(self, filled: Index) -> bool:
        return self.s.along and filled is not self.vectors.width

    def _keep(self, row: Index, column: Index, filled: Index, vector: Value) -> Value:
        """For the next pass, in the result's own memory. A tail is held, as it would be slow to load."""
        if self._is_tail(filled):
            self._tail.set(vector)
        else:
            self.vectors.store(self.target.element(row, column), vector, filled)
        return vector

    def _first_read(self, row: Index, column: Index, filled: Index) -> Value:
        return self._keep(row, column, filled, self.before.at(row, column).compute(self.vectors, filled))

    def _kept(self, row: Index, column: Index, filled: Index) -> Value:
        if self._is_tail(filled):
            return self._tail.get()
        return self.vectors.load(self.target.element(row, column), self.target.dtype, filled)

    def _finish(self, change: Callable[[Value], Value]) -> None:
        for row, column, filled in self._walk():
            vector = self.after.at(row, column).compute(
                self.vectors, filled, change(self._kept(row, column, filled))
            )
            self.vectors.store(self.target.element(row, column), vector, filled)

    def _length(self, like: Value) -> Value:
        return splat(self.f.value(self.s.terms).cast("sitofp", like.type.vector(0)), like.type.lanes)

    def _accumulate(self, band: Band | None) -> None:
        kind, dtype = self.s.kind, self.vectors.dtype
        wide = self.vectors._replace(
            dtype=_summed(self.s, dtype), width=1 if self.s.along else self.vectors.width
        )
        total = self.f.variable(self.f.value(_identity(kind, dtype), wide.type))
        for _ in self.f.when(band.start > 0) if band else ():
            assert band
            total.set(band.carry.load(wide.type))
        for part in [self._part(band.start, BLOCK)] if band else self._parts():
            if kind == "cumsum":
                part._run_on(wide, total)
            else:
                total.set(FORMULAS[_COMBINERS[kind]](wide, total.get(), part._combined(wide)))
        for more in self.f.branch(band.start + BLOCK < self.s.length if band else False):
            if band and more:
                band.carry.store(total.get())
            elif kind != "cumsum":
                whole = total.get() / self._length(total.get()) if kind == "mean" else total.get()
                result = wide._replace(dtype=dtype)
                store_row(result, self.target, result.convert(whole, wide.dtype), self.lines)

    def _in_own_dtype(self) -> bool:
        """Whether the parts of a rounded total are short enough to be summed as they are."""
        return self.s.kind != "prod"

    def _parts(self) -> Iterator["Line"]:
        step = BLOCK * self.vectors.width
        if self.vectors.dtype.kind in "fc" and self.s.kind in ("sum", "mean") and self._in_own_dtype():
            return (self._part(start, step) for start in self.f.range(0, self.s.length, step))
        return iter([self])

    def _part(self, start: Index, most: int) -> "Line":
        part, place = copy.copy(self), (0, start) if self.s.along else (start, 0)
        part.s = self.s._replace(length=minimum(self.s.length - start, most))
        part.before, part.target = self.before.at(*place), self.target.at(*place)
        return part

    def _read(self, vectors: Vectors, row: Index, column: Index, filled: Index) -> Value:
        return vectors.convert(self.before.at(row, column).compute(self.vectors, filled), self.vectors.dtype)

    def _combined(self, wide: Vectors) -> Value:
        kind = self.s.kind
        vectors = self.vectors if self._in_own_dtype() else self.vectors._replace(dtype=wide.dtype)
        combine, read = partial(FORMULAS[_COMBINERS[kind]], vectors), partial(self._read, vectors)
        total = self._fold(vectors, _identity(kind, wide.dtype), combine, read)
        return wide.convert(vectors.pick(total, range(wide.width)), vectors.dtype)

    def _run_on(self, wide: Vectors, total: Variable) -> None:
        for row, column, filled in self._walk():
            total.set(total.get() + self._read(wide, row, column, filled))
            self.vectors.store(
                self.target.element(row, column), self.vectors.convert(total.get(), wide.dtype), filled
            )

    def _softmax(self) -> None:
        shift = finite_or_zero(self._fold(self.vectors, -math.inf, maths.at_least, self._first_read))

        def weight(*place: Index) -> Value:
            row, column, filled = place
            return self._keep(
                row, column, filled, maths.exp_nonpositive(self._kept(row, column, filled) - shift)
            )

        scale = softmax_scale(self._fold(self.vectors, 0, Value.__add__, weight), str(self.s.setting))
        self._finish(lambda vector: scaled(vector, scale, str(self.s.setting)))

    def _norm(self) -> None:
        def mean(term: Callable[..., Value]) -> Value:
            total = self._fold(self.vectors, 0, Value.__add__, term)
            return total / self._length(total)

        def square(vector: Value) -> Value:
            return vector * vector

        centre: Value | int = 0
        if self.s.kind == "layer_norm":
            centre = mean(self._first_read)
        read = self._kept if self.s.kind == "layer_norm" else self._first_read
        spread = maths.intrinsic(
            "sqrt", mean(lambda *place: square(read(*place) - centre)) + float(self.s.setting)
        )
        scale = self.f.value(1, spread.type) / spread
        self._finish(lambda vector: (vector - centre) * scale)


def finite_or_zero(top: Value) -> Value:
    """What to subtract before exp: a line that is all -inf must give zeros there, not NaN."""
    return choose(top > -math.inf, top, 0)


def softmax_scale(total: Value, blanks: str) -> Value:
    """One over the sum of the weights, or 0 for a line that is to be blank."""
    scale = total.function.value(1, total.type) / total
    return (
        scale
        if blanks == "nan"
        else choose(total > 0 if blanks == "any" else total.compare("ne", 0), scale, 0)
    )


def scaled(vector: Value, scale: Value, blanks: str) -> Value:
    return vector * scale if blanks == "nan" else choose(scale.compare("ne", 0), vector * scale, 0)


def _identity(kind: str, dtype: DType) -> float:
    if kind not in ("max", "min"):
        return int(kind == "prod")
    ends = (
        (-math.inf, math.inf)
        if dtype.kind == "f"
        else (0, 1)
        if dtype.kind == "b"
        else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    )
    return ends[kind == "min"]
