"""Kernels that pass along one axis: reductions, running sums, softmax and the norms.

Vectors lie along the line where it is the finest axis in memory, and otherwise across neighbouring lines.
"""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..codegen import maths
from ..codegen.builder import Function
from ..codegen.formulas import FORMULAS
from ..codegen.kernel import Frame, Kernel, Launch
from ..codegen.values import Index, Value, choose, minimum
from ..codegen.vectors import Vectors, splat
from ..core.cpus import CPU
from ..core.dtypes import DType
from . import pointwise
from .matrix import Matrix, spans
from .numbers import Layout, assemble, late, separate
from .pointwise import Cut, Expression, Fused
from .problem import Lines, count
from .worklist import Worklist, batch_arguments

REGISTERS = 4  # in each vector, so that a sum does not wait on itself
BLOCK = 16  # vectors that are summed in their own precision, before they join the total
_FEW_LINES = 8  # side by side. Each such count has its own kernel, which needs no masks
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
    width = max(1 if problem.along else 256, pointwise.TASK_ELEMENTS // max(length, 1))
    items, order = count(problem.axes), tuple(range(len(problem.operands)))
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
    return Launch(Passes(schedule), order, arguments + batch_arguments(problem.axes), items * cut.tasks, cost)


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
            wide = stores_vectors or (s.op.along and s.op.kind in _COMBINERS)
            register = f.cpu.vector_bytes // max(4, s.before.formula.itemsize)
            vectors = Vectors(f.cpu, dtype, REGISTERS * register if wide else 1)
            _, first, _, lines = s.lines.block(0, block)
            for used, line, filled in _lines(f, s.op, vectors, vectors.narrowed(register), lines):
                place = (first + line, 0) if s.op.along else (0, first + line)
                Line(f, s.op, used, before.at(*place), after.at(*place), target.at(*place), filled).emit()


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

    def emit(self) -> None:
        {
            "cumsum": self._cumsum,
            "softmax": self._softmax,
            "layer_norm": self._norm,
            "rms_norm": self._norm,
        }.get(self.s.kind, self._reduce)()

    def _walk(self) -> Iterator[tuple[Index, Index, Index]]:
        """The row, column and element count of each vector."""
        if self.s.along:
            return ((0, start, filled) for start, filled in spans(self.f, self.s.length, self.vectors.width))
        return ((row, 0, self.lines) for row in self.f.range(self.s.length))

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
            partial = self._is_tail(filled)
            total.set(choose(vectors.first(self.f, filled), combined, total.get()) if partial else combined)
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

    def _summing(self) -> Vectors:
        """Long sums of single precision are kept in double."""
        dtype = self.vectors.dtype
        sums = dtype.kind in "fc" and self.s.kind in ("sum", "mean", "cumsum")
        return self.vectors._replace(dtype=np.promote_types(dtype, np.float64)) if sums else self.vectors

    def _reduce(self) -> None:
        kind, dtype, wide = self.s.kind, self.vectors.dtype, self._summing()
        wide = wide.narrowed(1) if self.s.along else wide
        total = self.f.variable(self.f.value(_identity(kind, dtype), wide.type))
        for part in self._parts():
            partial = wide.convert(wide.pick(part.combined(self.vectors), range(wide.width)), dtype)
            total.set(FORMULAS[_COMBINERS[kind]](wide, total.get(), partial))
        self._store_total(wide, total.get())

    def _parts(self) -> Iterator["Line"]:
        """They bound the rounding error, and none waits for the one before."""
        along, length = self.s.along, self.s.length
        rounds = self.vectors.dtype.kind in "fc" and self.s.kind in ("sum", "mean")
        whole = self.s.kind == "prod" or (along and not rounds)
        step = 2**62 if whole else BLOCK * (self.vectors.width if along else 1)
        for start in self.f.range(0, length, step):
            part = copy.copy(self)
            part.s = self.s._replace(length=minimum(length - start, step))
            part.before = self.before.at(*((0, start) if along else (start, 0)))
            yield part

    def combined(self, vectors: Vectors) -> Value:
        """All of its elements, in the dtype of `vectors`."""
        kind, dtype = self.s.kind, self.vectors.dtype
        return self._fold(
            vectors,
            _identity(kind, dtype),
            lambda x, y: FORMULAS[_COMBINERS[kind]](vectors, x, y),
            lambda row, column, filled: vectors.convert(
                self.before.at(row, column).compute(self.vectors, filled), dtype
            ),
        )

    def _store_total(self, wide: Vectors, total: Value) -> None:
        total = total / self._length(total) if self.s.kind == "mean" else total
        result = wide._replace(dtype=self.vectors.dtype)
        result.store(self.target.address, result.convert(total, wide.dtype), self.lines)

    def _cumsum(self) -> None:
        wide = self._summing()
        total = self.f.variable(self.f.value(0, wide.type))
        for row, column, filled in self._walk():
            term = self.before.at(row, column).compute(self.vectors, filled)
            total.set(total.get() + wide.convert(term, self.vectors.dtype))
            running = self.vectors.convert(total.get(), wide.dtype)
            self.vectors.store(self.target.element(row, column), running, filled)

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
