"""Runs a roster through a library: in one call of its group routine, or else in a call for each product.

Sizes are known only now, so whatever the library cannot address is staged in memory from `malloc`.
"""

import ctypes
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ...codegen.builder import Function, Variable
from ...codegen.kernel import Frame, Kernel, Launch
from ...codegen.roster import Entry, Field, Roster
from ...codegen.values import I32, PTR, VOID, Index, Value, choose, equal, maximum, select
from ...codegen.vectors import Vectors
from ...core.cpus import CPU
from ...core.dtypes import DType
from ...core.errors import OutOfMemoryError, SelectionError
from ...schedules.common.matrix import Matrix, pack, padded_row, write
from ...schedules.common.numbers import assemble, dynamic, separate
from ...schedules.common.problem import Group
from ...schedules.grouped import epilogue
from ...schedules.grouped.body import Piece, fill_with_zeros, piece_of
from . import calling
from .calling import NO_TRANSPOSE, ROW_MAJOR, TRANSPOSE, GemmRoutine
from .library import Binding

_NO_MEMORY, _TOO_LARGE = 1, 2
# The group routine's arrays, each with an entry for every product, in the order of its parameters.
_ARRAYS = ("transa", "transb", "m", "n", "k", "alpha", "a", "lda", "b", "ldb", "beta", "c", "ldc", "sizes")
_ENTRY_BYTES = 16  # the widest


def rejects(group: Group, binding: Binding | None, narrow_types: bool) -> str | None:
    if any(kind.packed for kind in group.kinds):
        return "the weights are packed for generated kernels"
    return calling.rejects(routine(group), binding, narrow_types)


def routine(group: Group) -> GemmRoutine:
    kind = group.kinds[0]
    return GemmRoutine.of(kind.a, kind.b, kind.sums)


class Call(NamedTuple):
    function: Index
    malloc: Index
    free: Index
    length: Index
    words: Index
    a: DType
    b: DType
    routine: GemmRoutine
    grouped: bool
    largest: int
    narrow: bool
    thread_control: tuple[Index, ...]


def launch(group: Group, cpu: CPU, binding: Binding, thread_control: tuple[int, ...]) -> Launch:
    used, kind, process = routine(group), group.kinds[0], ctypes.CDLL(None)
    grouped = f"{used.name}_group" in binding.symbols
    malloc, free = (
        dynamic(ctypes.cast(process[name], ctypes.c_void_p).value or 0) for name in ("malloc", "free")
    )
    call, passed = separate(
        Call(
            dynamic(binding.address(used.name + "_group" * grouped)),
            malloc,
            free,
            dynamic(group.count),
            dynamic(group.words),
            kind.a,
            kind.b,
            used,
            grouped,
            calling.largest(binding),
            calling.narrow_integers(binding, cpu),
            tuple(map(dynamic, thread_control)),
        )
    )
    return Launch(Grouped(call), (0,), passed, 1, group.cycles, calls_library=True, failure=_failure)


def _failure(node: str, status: int) -> Exception:
    if status == _NO_MEMORY:
        return OutOfMemoryError(f"{node!r}: the copies that the library needs do not fit in memory")
    return SelectionError(f"{node!r}: a size is past the library's 32-bit integers")


class Argument(NamedTuple):
    """How the library sees one operand."""

    given: Matrix
    rows: Index
    columns: Index
    staged: Index
    copy: Matrix
    transposition: Index
    leading: Index

    @property
    def address(self) -> Value:
        return choose(self.staged, self.copy.address, self.given.address)


@dataclass(frozen=True)
class Grouped(Kernel):
    call: Call

    def summary(self) -> str:
        return "library call"

    def emit(self, f: Function, frame: Frame) -> None:
        call, _ = assemble(self.call, frame.arguments)
        roster = Roster(frame.operand(0), f.value(call.length), f.value(call.words))
        array_bytes = roster.length * _ENTRY_BYTES
        end = f.variable(len(_ARRAYS) * array_bytes)
        for _, p, _ in _problems(f, call, roster, f.value(0, PTR), end):
            for _ in f.when(maximum(maximum(p.m, p.n), p.k) > call.largest):
                f.finish(_TOO_LARGE)
        memory = f.call(PTR, calling.pointer(f, call.malloc), end.get())
        for _ in f.when(equal(memory, 0)):
            f.finish(_NO_MEMORY)
        arrays, listed = (
            {name: memory + index * array_bytes for index, name in enumerate(_ARRAYS)},
            f.variable(0),
        )
        end.set(len(_ARRAYS) * array_bytes)
        for _ in calling.limited_threads(f, call.thread_control):
            for _, p, (a, b, c) in _problems(f, call, roster, memory, end):
                for empty in f.branch(equal(p.k, 0)):
                    if empty:
                        sums = Matrix.dense(c.address, c.copy.dtype, c.leading * c.copy.dtype.itemsize)
                        fill_with_zeros(f, sums, p.m, p.n)
                    else:
                        _submit(f, call, p, (a, b, c), arrays, listed)
            for _ in f.when(listed.get() > 0 if call.grouped else False):
                *others, sizes = arrays.values()
                f.call(
                    VOID,
                    calling.pointer(f, call.function),
                    f.value(ROW_MAJOR, I32),
                    *others,
                    listed.get(),
                    sizes,
                )
        end.set(len(_ARRAYS) * array_bytes)
        for entry, p, (_, _, c) in _problems(f, call, roster, memory, end):
            for case in f.cases(entry(Field.EPILOGUE).compare("ne", 0), c.staged):
                if case == 0:
                    epilogue.call(f, entry, c.copy, 0, 0, p.m, p.n)
                elif case == 1:
                    write(f, Vectors.widest(f.cpu, c.copy.dtype), c.copy, c.given, p.m, p.n, 0)
        f.call(VOID, calling.pointer(f, call.free), memory)


def _problems(
    f: Function, call: Call, roster: Roster, memory: Value, end: Variable
) -> Iterator[tuple[Entry, Piece, list[Argument]]]:
    """Those with results. Each copy takes its place at `end`, an offset into the memory."""
    for index in f.range(roster.length):
        entry = roster.entry(index)
        p, gathers = (
            piece_of(entry, call.a, call.b, call.routine.sums),
            entry(Field.EPILOGUE).compare("ne", 0),
        )
        if call.a == call.b and call.routine.a == call.routine.b:
            p = p.transposed_if(~gathers & p.c.T.by_rows & ~f.value(p.c.by_rows))
        for _ in f.when((p.m > 0) & (p.n > 0)):
            arguments = []
            for x, rows, columns, dtype in zip(
                (p.a, p.b, p.c), (p.m, p.k, p.m), (p.k, p.n, p.n), call.routine[1:], strict=True
            ):
                (plain, leading), (turned, other) = (
                    _leading(call, x, rows, columns),
                    _leading(call, x.T, columns, rows),
                )
                staged = x.dtype != dtype or (gathers | ~plain if x is p.c else ~(plain | turned))
                copy = Matrix.dense(memory + end.get(), dtype, padded_row(columns * dtype.itemsize))
                end.set(end.get() + select(staged, rows * copy.row_stride, 0))
                leading = select(staged, copy.row_stride // dtype.itemsize, select(plain, leading, other))
                flag = select(staged | plain, NO_TRANSPOSE, TRANSPOSE)
                arguments.append(Argument(x, rows, columns, staged, copy, flag, leading))
            yield entry, p, arguments


def _leading(call: Call, x: Matrix, rows: Index, columns: Index) -> tuple[Value, Index]:
    """Whether it is a row-major matrix, and its leading dimension if so."""
    stride = x.address.function.value(select(rows > 1, x.row_stride, columns * x.dtype.itemsize))
    leading = stride // x.dtype.itemsize
    whole = equal(stride % x.dtype.itemsize, 0) & (leading >= columns) & (leading <= call.largest)
    return (stride > 0) & x.by_rows & whole, leading


def _submit(
    f: Function,
    call: Call,
    p: Piece,
    arguments: tuple[Argument, ...],
    arrays: dict[str, Value],
    listed: Variable,
) -> None:
    a, b, c = arguments
    for x in (a, b):
        for _ in f.when(x.staged):
            f.call_shared(
                pack,
                Vectors.widest(f.cpu, call.routine.sums)._replace(dtype=x.copy.dtype),
                x.given,
                x.copy,
                x.rows,
                x.columns,
            )
    if not call.grouped:
        matrices = [(x.address, x.leading) for x in arguments]
        flags, sizes = (a.transposition, b.transposition), (p.m, p.n, p.k)
        calling.gemm(f, call.function, call.routine, call.narrow, flags, sizes, matrices)
        return
    flip_a, flip_b = (f.value(x.transposition).cast("trunc", I32) for x in (a, b))
    one, zero = (calling.number(f, call.routine.sums, value) for value in (1, 0))
    row = (
        flip_a,
        flip_b,
        p.m,
        p.n,
        p.k,
        one,
        a.address,
        a.leading,
        b.address,
        b.leading,
        zero,
        c.address,
        c.leading,
        1,
    )
    for array, word in zip(arrays.values(), map(f.value, row), strict=True):
        (array + listed.get() * (word.type.bits // 8 * max(word.type.lanes, 1))).store(word)
    listed.set(listed.get() + 1)
