"""What every template needs: its parameters, and a share of the work for each thread."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ...codegen import ptx
from ...codegen.builder import Function, map_leaves
from ...codegen.conversions import lane_type
from ...codegen.grid import DeviceKernel
from ...codegen.values import I64, PTR, Index, Value, ceil_div, equal
from ...codegen.vectors import Vectors
from ...core.dtypes import DType, parts
from ...core.gpus import GPU
from ..common.numbers import dynamic
from ..common.problem import Axis, Operand, merged

THREADS = 256
_BLOCKS_PER_MULTIPROCESSOR = 32  # a few times what can be resident, so that none waits long for the last


@dataclass(frozen=True)
class Template[Numbers: tuple[Any, ...]](DeviceKernel):
    schedule: Numbers  # with a hole for each argument
    operands: int

    @abstractmethod
    def body(self, f: Function, s: Numbers, addresses: list[Value]) -> None: ...

    def emit(self, f: Function) -> None:
        addresses = [f.parameter(PTR) for _ in range(self.operands)]
        self.body(f, map_leaves(self.schedule, type(...), lambda _: f.parameter(I64)), addresses)


def blocks_for(threads: int, gpu: GPU) -> int:
    return min(ceil_div(threads, THREADS), gpu.multiprocessors * _BLOCKS_PER_MULTIPROCESSOR)


def tasks(f: Function, total: Index, team: int = 1) -> Iterator[Index]:
    """This thread's. Neighbouring threads have neighbouring tasks, or in a team the same ones."""
    return f.range((ptx.block(f) * THREADS + ptx.thread(f)) // team, total, ptx.blocks(f) * (THREADS // team))


def dynamic_axes(axes: Sequence[Axis]) -> tuple[Axis, ...]:
    return tuple(Axis(dynamic(extent), tuple(map(dynamic, strides))) for extent, strides in axes)


def element_axes(problem: Any, merge: bool = True) -> tuple[Axis, ...]:
    """Of a stack of matrices, with its rows and columns as two more."""
    operands: Sequence[Operand] = problem.operands
    rows = Axis(problem.rows, tuple(operand.row_stride for operand in operands))
    axes = (*problem.axes, rows, Axis(problem.columns, tuple(operand.column_stride for operand in operands)))
    return merged(axes, len(operands)) if merge else axes


def coordinates(axes: Sequence[Axis], index: Index) -> list[Index]:
    found = []
    for axis in axes[:0:-1]:
        outer = index // axis.extent
        found.append(index - outer * axis.extent)
        index = outer
    return [index, *found[::-1]]


def located(axes: Sequence[Axis], addresses: Sequence[Value], position: Sequence[Index]) -> list[Value]:
    for axis, index in zip(axes, position, strict=True):
        addresses = [
            address + index * stride for address, stride in zip(addresses, axis.strides, strict=True)
        ]
    return list(addresses)


def item(axes: Sequence[Axis], addresses: Sequence[Value], index: Index) -> list[Value]:
    return located(axes, addresses, coordinates(axes, index))


def element(address: Value, stored: DType, wanted: DType | None = None) -> Value:
    return Vectors(address.function.cpu, stored if wanted is None else wanted, 1).load(address, stored, 1)


def aligned_elements(vectors: Vectors, address: Value, stored: DType) -> Value:
    """Neighbours, at an address that is a multiple of their size."""
    if vectors.width == 1:
        return element(address, stored, vectors.dtype)
    type = lane_type(stored).vector(vectors.width * parts(stored))
    return vectors.convert(address.load(type, vectors.width * stored.itemsize), stored)


def load_chunk(vectors: Vectors, address: Value, stored: DType) -> Value:
    """Neighbouring elements, in one access where their address allows."""
    f, type = address.function, lane_type(stored).vector(vectors.width * parts(stored))
    raw = f.variable(f.value(0, type))
    for alignment in _alignments(address, vectors.width * stored.itemsize):
        raw.set(address.load(type, alignment))
    return vectors.convert(raw.get(), stored)


def store_chunk(vectors: Vectors, address: Value, vector: Value) -> None:
    for alignment in _alignments(address, vectors.width * vectors.dtype.itemsize):
        address.store(vector, alignment)


def _alignments(address: Value, size: int) -> Iterator[int]:
    """A branch for an address that is aligned to this size, and one for any other."""
    size = min(size, ptx.CHUNK)
    is_aligned = equal(address.cast("ptrtoint", I64) % size, 0)
    return (size if aligned else 0 for aligned in address.function.branch(is_aligned))


def multiply_add(vectors: Vectors, x: Value, y: Value, total: Value) -> Value:
    for part in range(vectors.parts):
        total = vectors.multiply_add(vectors.part(x, part), vectors.turned(y, part), total)
    return total


def in_triangle(triangle: int, row: Index, column: Index) -> Index:
    return not triangle or (row >= column if triangle > 0 else row <= column)
