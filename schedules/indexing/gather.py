"""Gathers, and the check of their indices that runs first."""

import functools
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ...codegen.builder import Function
from ...codegen.formulas import Formula
from ...codegen.kernel import Frame, Kernel, Launch
from ...codegen.values import I64, WORD, Index, Value, choose, equal
from ...codegen.vectors import Vectors, splat
from ...core.cpus import CPU
from ...core.dtypes import INT64, DType
from ...core.errors import OutOfRangeError
from ..common.matrix import Matrix, load_row, spans
from ..common.numbers import Layout, assemble, dynamic, separate
from ..common.problem import Gather, count
from ..common.worklist import Worklist, batch_arguments
from ..elementwise import pointwise
from ..elementwise.pointwise import Cut, Expression

_FEW_COLUMNS = 4  # each such count has its own kernel, as a loop over them would cost more than the copy
_MANY_ROWS, _UNROLL = 256, 8


class Schedule(NamedTuple):
    cut: Cut
    layouts: tuple[Layout, ...]  # of the data, each tensor of indices and the result; or of indices alone
    indexed: tuple[tuple[Index, Index], ...]  # the size and stride of each indexed axis


def launch(problem: Gather, cpu: CPU, threads: int) -> Launch:
    cut = Cut.of(problem.rows, problem.columns, min(problem.columns, pointwise.TASK_ELEMENTS))
    items, checks = count(problem.axes), len(problem.operands) == 1
    if problem.columns <= _FEW_COLUMNS and items * problem.rows >= _MANY_ROWS:
        cut = cut._replace(
            columns=problem.columns, width=problem.columns, blocks=cut.blocks._replace(columns=1)
        )
    layouts = tuple(Layout.by_kind(operand, False) for operand in problem.operands)
    indexed = tuple((dynamic(size), dynamic(stride)) for size, stride in problem.indexed)
    schedule, arguments = separate(Schedule(cut, layouts, indexed))
    cycles = (
        items
        * problem.rows
        * (4 + problem.columns / (1 if layouts[-1 if checks else 1].column_stride else 2))
    )
    kernel, arguments = (Bounds if checks else Gathering)(schedule), arguments + batch_arguments(problem.axes)
    failure = functools.partial(out_of_range, problem) if checks else None
    order, scratch = tuple(range(len(layouts))), (not checks) * pointwise.TASK_ELEMENTS * WORD
    return Launch(kernel, order, arguments, items * cut.tasks, cycles, scratch, failure=failure)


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
        ((size, _),), (layout,), vectors = s.indexed, s.layouts, Vectors.widest(f.cpu, INT64)
        for (address,), down, across in Worklist(f, frame, arguments, 1).tasks(s.cut.blocks):
            top, left, rows, columns = s.cut.block(down, across)
            for row in f.range(top, top + rows):
                indices = Matrix(address, *layout).at(row, left)
                for start, filled in spans(f, columns, vectors.width):
                    some = load_row(vectors, indices.at(0, start), filled)
                    for _ in f.when(
                        _is_outside(some, layout.dtype, splat(f.value(size), vectors.width)).any()
                    ):
                        for column in f.range(start, start + filled):
                            for status in faults(indices.element(0, column), layout.dtype, size):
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
            data, *indices, target = (
                Matrix(address, *layout).at(top, left)
                for address, layout in zip(addresses, s.layouts, strict=True)
            )

            def copy(row: Index, column: Index, offset: Index, length: Index) -> None:
                source = data.at(row, column)
                source = source._replace(address=source.address + frame.scratch.word(offset))
                pointwise.apply(
                    f, Expression(Formula((data.dtype,)), (source,)), target.at(row, column), 1, length
                )

            if self._by_rows:
                _write_offsets(f, s, [x.T for x in indices], rows, frame.scratch)
                for row in f.range(rows):
                    copy(row, 0, row, columns)
                continue
            differ = functools.reduce(operator.or_, (x.row_stride for x in indices))
            for row in f.range(rows):
                for _ in f.when(equal(row, 0) | f.value(differ).compare("ne", 0)):
                    _write_offsets(f, s, [x.at(row, 0) for x in indices], columns, frame.scratch)
                for start, filled in spans(f, columns, _UNROLL):
                    for column in range(filled) if isinstance(filled, int) else f.range(filled):
                        copy(row, start + column, start + column, 1)


def _write_offsets(f: Function, s: Schedule, indices: list[Matrix], length: Index, offsets: Value) -> None:
    """Where in the data the first row of the indices leads."""
    vectors = Vectors.widest(f.cpu, INT64)
    for start, filled in spans(f, length, vectors.width):
        total = f.value(0, vectors.type)
        for matrix, numbers in zip(indices, s.indexed, strict=True):
            size, stride = (splat(f.value(number), vectors.width) for number in numbers)
            total += clipped(load_row(vectors, matrix.at(0, start), filled), size) * stride
        (offsets + start * WORD).store(total)


def read_index(address: Value, dtype: DType) -> Value:
    return Vectors(address.function.cpu, INT64, 1).load(address, dtype, 1).cast("bitcast", I64)


def faults(address: Value, dtype: DType, size: Index) -> Iterator[Value]:
    """The status, in code that runs if the index is out of range."""
    f, index = address.function, read_index(address, dtype)
    for _ in f.when(_is_outside(index, dtype, f.value(size))):
        yield choose(index.compare("eq", 0), f.value(1), index)


def _is_outside(index: Value, dtype: DType, size: Value) -> Value:
    return (index >= size) | (index < (0 if dtype.kind == "u" else -size))


def clipped(index: Value, size: Index) -> Value:
    """Although it was checked, another thread may have changed it since."""
    index = choose(index < 0, index + size, index)
    return choose(index.compare("ult", size), index, 0)
