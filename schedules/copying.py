"""The kernel that writes a stack of matrices out in another layout."""

from dataclasses import dataclass
from typing import NamedTuple

from ..codegen.builder import Function
from ..codegen.kernel import Frame, Kernel, Launch
from ..codegen.values import Index
from ..codegen.vectors import Vectors
from .matrix import Matrix, write
from .numbers import Layout, assemble, late, separate
from .problem import Copy, count
from .worklist import Worklist, batch_arguments


class Schedule(NamedTuple):
    rows: Index
    columns: Index
    source: Layout
    target: Layout


def launch(copy: Copy) -> Launch:
    layouts = (Layout.of(operand, fixed=False) for operand in (copy.source, copy.target))
    schedule, arguments = separate(Schedule(late(copy.rows), late(copy.columns), *layouts))
    items = count(copy.axes)
    cycles = items * copy.rows * copy.columns
    return Launch(Copying(schedule), (0, 1), arguments + batch_arguments(copy.axes), items, cycles)


@dataclass(frozen=True)
class Copying(Kernel):
    schedule: Schedule

    def summary(self) -> str:
        return "strided copy"

    def emit(self, f: Function, frame: Frame) -> None:
        s, arguments = assemble(self.schedule, frame.arguments)
        vectors = Vectors.widest(f.cpu, s.target.dtype)
        for source, target in Worklist(f, frame, arguments, 2).items():
            write(f, vectors, Matrix(source, *s.source), Matrix(target, *s.target), s.rows, s.columns, 0)
