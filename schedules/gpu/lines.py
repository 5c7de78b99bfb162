"""Ops along an axis. A thread, a warp or a block takes each line, and makes the same passes as a CPU does."""

from collections.abc import Iterator
from typing import NamedTuple

from ...codegen import ptx
from ...codegen.builder import Function
from ...codegen.grid import Grid
from ...codegen.ptx import CHUNK, WARP
from ...codegen.values import Index, Value
from ...codegen.vectors import Vectors
from ...core.gpus import GPU
from ..common.matrix import Matrix
from ..common.numbers import Layout, dynamic, separate
from ..common.problem import Axis, Lines, count, merged
from ..elementwise.pointwise import Fused
from ..reduction.kernel import emit_line
from ..reduction.line import Combine, Line, Pass
from .threads import THREADS, Template, blocks_for, dynamic_axes, item, tasks

SHORT, LONG = 8, 2048  # lengths
_MANY = 8192  # lines, which fill a GPU even with one thread each


class Schedule(NamedTuple):
    op: Pass
    team: int
    lines: Index
    axes: tuple[Axis, ...]
    before: Fused
    after: Fused
    target: Layout


def launch(problem: Lines, gpu: GPU) -> Grid:
    inputs, operands = len(problem.before.inputs), [x if problem.along else x.T for x in problem.operands]
    axes = merged((*problem.axes, Axis(problem.lines, tuple(x.row_stride for x in operands))), len(operands))
    lines, length = count(axes), problem.length
    alone = problem.kind == "cumsum" or length <= SHORT or (lines >= _MANY and not problem.along)
    team = 1 if alone else WARP if length <= LONG else THREADS
    before, after = Fused.of(problem.before, operands[:inputs]), Fused.of(problem.after, operands[inputs:-1])
    op, target = Pass.of(problem, True, False), Layout.by_kind(operands[-1], False)
    schedule, arguments = separate(
        Schedule(op, team, dynamic(lines), dynamic_axes(axes), before, after, target)
    )
    order = tuple(range(len(operands)))
    return Grid(Passes(schedule, len(order)), order, arguments, blocks_for(lines * team, gpu))


class Passes(Template[Schedule]):
    @property
    def family(self) -> str:
        return f"lines in teams of {self.schedule.team}"

    @property
    def shared_bytes(self) -> int:
        return THREADS // WARP * CHUNK * (self.schedule.team > WARP)

    def summary(self) -> str:
        return f"a { {1: 'thread', WARP: 'warp'}.get(self.schedule.team, 'block') } for each line"

    def body(self, f: Function, s: Schedule, addresses: list[Value]) -> None:
        inputs, vectors = len(s.before.layouts), Vectors(f.cpu, s.before.formula.dtype, 1)
        for index in tasks(f, s.lines, s.team):
            *sources, target = item(s.axes, addresses, index)
            before, after = s.before.bind(sources[:inputs]), s.after.bind(sources[inputs:])
            line = SharedLine(f, s.op, vectors, before, after, Matrix(target, *s.target), 1)
            line.team = s.team
            emit_line(line)


class SharedLine(Line):
    """Each thread comes back to the same elements in every pass, so only totals cross threads."""

    team: int
    sums_in_blocks = False

    def walk(self, start: Index = 0, length: Index | None = None) -> Iterator[tuple[Index, Index, Index]]:
        """Always the whole line."""
        return ((0, at, 1) for at in self.f.range(ptx.thread(self.f) % self.team, self.op.length, self.team))

    def joined(self, vectors: Vectors, total: Value, combine: Combine) -> Value:
        total = ptx.warp_total(total, combine) if self.team > 1 else total
        if self.team <= WARP:
            return total
        f, slots = self.f, ptx.shared_memory(self.f)
        vectors.store(slots + ptx.thread(f) // WARP * CHUNK, total, 1)
        ptx.barrier(f)
        total, *others = (vectors.load(slots + i * CHUNK, vectors.dtype, 1) for i in range(self.team // WARP))
        ptx.barrier(f)
        for other in others:
            total = combine(total, other)
        return total
