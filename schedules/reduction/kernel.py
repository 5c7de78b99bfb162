"""Shares the lines out, and chooses the vectors for each."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...codegen.builder import Function
from ...codegen.kernel import Frame, Kernel, Launch
from ...codegen.values import Index, Value, ceil_div, maximum
from ...codegen.vectors import Vectors, power_of_two
from ...core.cpus import CPU
from ..common.matrix import Matrix, spans
from ..common.numbers import Layout, assemble, separate
from ..common.problem import Lines, count
from ..common.worklist import Worklist, batch_arguments
from ..elementwise import pointwise
from ..elementwise.pointwise import Cut, Fused
from . import normalising
from .line import BLOCK, Line, Pass
from .reducing import COMBINERS, Band, accumulate, total_dtype

REGISTERS = 4  # in each vector, so that a sum does not wait on itself
_FEW_LINES = 8  # side by side. Each such count has its own kernel, which needs no masks
_LEAST_LINES, _MOST_LINES = 256, 2048  # side by side in a task
_LEAST_INTERLEAVED = 64  # elements


class Schedule(NamedTuple):
    op: Pass
    lines: Cut  # as one row
    before: Fused
    after: Fused
    target: Layout


def _interleaved(problem: Lines) -> Lines | None:
    """A few lines whose elements take turns in memory, as one line."""
    lines, walked = problem.lines, problem.operands[: -1 if problem.kind in COMBINERS else None]
    dense = all(
        x.column_stride in (0, x.dtype.itemsize) and x.row_stride == lines * x.column_stride for x in walked
    )
    elements = problem.length * lines
    worthwhile = elements >= _LEAST_INTERLEAVED and count(problem.axes) * elements >= pointwise.TASK_ELEMENTS
    if problem.along or problem.kind == "cumsum" or not (1 < lines < 2 * _FEW_LINES and dense and worthwhile):
        return None
    return replace(problem, along=True, length=elements, lines=1, terms=problem.terms or problem.length)


def launch(given: Lines, cpu: CPU, threads: int) -> Launch:
    problem = _interleaved(given) or given
    inputs, length = len(problem.before.inputs), problem.length
    # Across lines, a task takes whole cache lines of each row.
    items, order = count(problem.axes), tuple(range(len(problem.operands)))
    share = min(_MOST_LINES, max(_LEAST_LINES, ceil_div(items * problem.lines, threads * 2 * 64) * 64))
    width = max(1 if problem.along else share, pointwise.TASK_ELEMENTS // max(length, 1))
    few = not problem.along and problem.lines < _FEW_LINES and items * length >= pointwise.TASK_ELEMENTS
    cut = Cut.of(1, problem.lines, problem.lines if few else width, elements=1, fixed=few)
    schedule, arguments = separate(
        Schedule(
            op=Pass.of(problem, problem.along, problem.length_fixed)._replace(
                period=1 if problem is given else given.lines
            ),
            lines=cut,
            before=Fused.of(problem.before, problem.operands[:inputs]),
            after=Fused.of(problem.after, problem.operands[inputs:-1]),
            target=Layout.by_kind(problem.operands[-1], False),
        )
    )
    elements = items * problem.lines * (length + 32)
    cost = pointwise.cycles(problem.before, elements, cpu) * (1 if problem.kind in COMBINERS else 3)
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
        inputs, dtype = len(s.before.layouts), s.before.formula.dtype
        work = Worklist(f, frame, arguments, inputs + len(s.after.layouts) + 1)
        for addresses, _, block in work.tasks(s.lines.blocks):
            before, after = s.before.bind(addresses[:inputs]), s.after.bind(addresses[inputs:-1])
            target = Matrix(addresses[-1], *s.target)
            stores_vectors = target.by_rows is True and not (s.op.along and s.op.kind == "cumsum")
            wide = stores_vectors or s.op.kind in COMBINERS
            register = f.cpu.vector_bytes // max(4, s.before.formula.itemsize)
            vectors = Vectors(f.cpu, dtype, REGISTERS * register if wide else 1)
            _, first, _, lines = s.lines.block(0, block)
            for band in _bands(f, s.op, frame.scratch):
                for used, line, filled in _lines(f, s.op, vectors, vectors.narrowed(register), lines):
                    place = (first + line, 0) if s.op.along else (0, first + line)
                    each = Line(f, s.op, used, before.at(*place), after.at(*place), target.at(*place), filled)
                    size = total_dtype(s.op.kind, dtype).itemsize
                    emit_line(each, band and band._replace(carry=band.carry + line * size))


def emit_line(line: Line, band: Band | None = None) -> None:
    if line.op.kind == "softmax":
        normalising.softmax(line)
    elif line.op.kind in ("layer_norm", "rms_norm"):
        normalising.norm(line)
    else:
        accumulate(line, band)


def _bands(f: Function, op: Pass, scratch: Value) -> Iterator[Band | None]:
    """A pass down all the rows at once would fetch a little from each of many pages."""
    if op.along or op.kind not in (*COMBINERS, "cumsum"):
        yield None
        return
    yield from (Band(start, scratch) for start in f.range(0, maximum(op.length, 1), BLOCK))


def _lines(
    f: Function, op: Pass, wide: Vectors, narrow: Vectors, count: Index
) -> Iterator[tuple[Vectors, Index, Index]]:
    """The vectors to use, the first line and how many they serve. Short sides would leave wide ones empty."""
    if op.period > 1:
        yield wide._replace(width=max(wide.width, power_of_two(2 * op.period))), 0, op.period
        return
    if not op.along:
        narrow = narrow.narrowed(count) if isinstance(count, int) else narrow
        whole = count - count % wide.width
        yield from ((wide, line, wide.width) for line in f.range(0, whole, wide.width))
        for line, filled in spans(f, count - whole, narrow.width) if wide.width > 1 else ():
            yield narrow, whole + line, filled
        return
    known = isinstance(op.length, int)
    for short in f.branch(not known and narrow != wide and op.length <= narrow.width):
        used = narrow if short else wide.narrowed(int(op.length)) if known else wide
        yield from ((used, line, 1) for line in f.range(count))
