"""Gathers, and the check of their indices that runs first."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from ..codegen.builder import Function
from ..codegen.formulas import Formula
from ..codegen.kernel import Frame, Kernel, Launch
from ..codegen.values import I64, Index, Value, choose, maximum, minimum
from ..codegen.vectors import Vectors
from ..core.cpus import CPU
from ..core.dtypes import INT64, DType
from ..core.errors import OutOfRangeError
from . import pointwise
from .matrix import Matrix
from .numbers import Layout, assemble, late, separate
from .pointwise import Cut, Expression
from .problem import Gather, count
from .worklist import Worklist, batch_arguments

_FEW_COLUMNS = 4  # each such count has its own kernel, as a loop over them would cost more than the copy


class Schedule(NamedTuple):
    cut: Cut
    layouts: tuple[Layout, ...]  # of the data, each tensor of indices and the result; or of indices alone
    indexed: tuple[tuple[Index, Index], ...]  # the size and stride of each indexed axis


def launch(problem: Gather, cpu: CPU, threads: int) -> Launch:
    cut = Cut.of(problem.rows, problem.columns, min(problem.columns, pointwise.TASK_ELEMENTS))
    items, checks = count(problem.axes), len(problem.operands) == 1
    if problem.columns <= _FEW_COLUMNS and items * problem.rows >= pointwise.TASK_ELEMENTS:
        cut = cut._replace(
            columns=problem.columns, width=problem.columns, blocks=cut.blocks._replace(columns=1)
        )
    layouts = tuple(Layout.by_kind(operand, False) for operand in problem.operands)
    indexed = tuple((late(size), late(stride)) for size, stride in problem.indexed)
    schedule, arguments = separate(Schedule(cut, layouts, indexed))
    cycles = (
        items
        * problem.rows
        * (30 + problem.columns / (1 if layouts[-1 if checks else 1].column_stride else 2))
    )
    kernel, arguments = (Bounds if checks else Gathering)(schedule), arguments + batch_arguments(problem.axes)
    failure = partial(out_of_range, problem) if checks else None
    return Launch(kernel, tuple(range(len(layouts))), arguments, items * cut.tasks, cycles, failure=failure)


def out_of_range(problem: Gather, node: str, status: int) -> Exception:
    return OutOfRangeError.of(node, _failed_index(problem, status), problem.indexed[0][0])


def _failed_index(problem: Gather, status: int) -> int:
    """The index that made `Bounds` give this status."""
    if not problem.indexed[0][0]:  # only then can 0 be at fault, which as a status would mean success
        return 0 if status == 1 else status
    return status % 2**64 if problem.operands[0].dtype.kind == "u" else status


@dataclass(frozen=True)
class Bounds(Kernel):
    schedule: Schedule

    def summary(self) -> str:
        return "checks each index"

    def emit(self, f: Function, frame: Frame) -> None:
        s, arguments = assemble(self.schedule, frame.arguments)
        ((size, _),), (layout,) = s.indexed, s.layouts
        for (address,), down, across in Worklist(f, frame, arguments, 1).tasks(s.cut.blocks):
            top, left, rows, columns = s.cut.block(down, across)
            for row in f.range(top, top + rows):
                for column in f.range(left, left + columns):
                    for status in faults(Matrix(address, *layout).element(row, column), layout.dtype, size):
                        f.finish(status)


@dataclass(frozen=True)
class Gathering(Kernel):
    schedule: Schedule

    def summary(self) -> str:
        return "copies rows" if self._by_rows else "copies elements"

    @property
    def _by_rows(self) -> bool:
        return all(layout.column_stride == 0 for layout in self.schedule.layouts[1:-1])

    def emit(self, f: Function, frame: Frame) -> None:
        s, arguments = assemble(self.schedule, frame.arguments)
        for addresses, down, across in Worklist(f, frame, arguments, len(s.layouts)).tasks(s.cut.blocks):
            top, left, rows, columns = s.cut.block(down, across)
            matrices = [
                Matrix(address, *layout) for address, layout in zip(addresses, s.layouts, strict=True)
            ]
            for row in f.range(top, top + rows):
                for column in [left] if self._by_rows else f.range(left, left + columns):
                    data, *indices, target = (matrix.at(row, column) for matrix in matrices)
                    for matrix, (size, stride) in zip(indices, s.indexed, strict=True):
                        index = clipped(read_index(matrix.address, matrix.dtype), size)
                        data = data._replace(address=data.address + index * stride)
                    copy = Expression(Formula((data.dtype,)), (data,))
                    pointwise.apply(f, copy, target, 1, columns if self._by_rows else 1)


def read_index(address: Value, dtype: DType) -> Value:
    return Vectors(address.function.cpu, INT64, 1).load(address, dtype, 1).cast("bitcast", I64)


def faults(address: Value, dtype: DType, size: Index) -> Iterator[Value]:
    """The status, in code that runs if the index is out of range."""
    f, index = address.function, read_index(address, dtype)
    for _ in f.when((index >= size) | (index < (0 if dtype.kind == "u" else 0 - size))):
        yield choose(index.compare("eq", 0), f.value(1), index)


def clipped(index: Value, size: Index) -> Index:
    """Although it was checked, another thread may have changed it since."""
    return maximum(minimum(choose(index < 0, index + size, index), size - 1), 0)
