"""Calls a library's row-major GEMM from native code, for any batch and any strides."""

from dataclasses import dataclass
from typing import NamedTuple

from ...codegen.builder import Function
from ...codegen.kernel import Frame, Kernel, Launch
from ...codegen.values import Index, Value, select
from ...codegen.vectors import Vectors
from ...core.cpus import CPU
from ...core.dtypes import INT8, INT32, UINT8
from ...schedules.common.matrix import Matrix, pack, padded_row, write
from ...schedules.common.numbers import Layout, assemble, dynamic, separate
from ...schedules.common.problem import Product
from ...schedules.common.worklist import Worklist, batch_arguments
from ...schedules.matmul.sharing import cycles
from . import calling
from .calling import NO_TRANSPOSE, TRANSPOSE, GemmRoutine
from .library import Binding


def _signs_in_order(product: Product) -> Product:
    """The routine for bytes takes the unsigned operand first."""
    return (
        product.transposed()
        if (product.a.dtype, product.b.dtype, product.dtype) == (INT8, UINT8, INT32)
        else product
    )


def routine(product: Product) -> GemmRoutine:
    product = _signs_in_order(product)
    return GemmRoutine.of(product.a.dtype, product.b.dtype, product.dtype)


def rejects(product: Product, binding: Binding | None, narrow_types: bool) -> str | None:
    sizes = product.m, product.n, product.k
    return calling.rejects_sizes(sizes, binding) or calling.rejects(routine(product), binding, narrow_types)


class Argument(NamedTuple):
    """How the library sees one operand."""

    layout: Layout
    staged: bool  # it goes through the scratch, a matrix at a time, as the library cannot address it
    scratch_offset: Index
    transposition: Index
    leading: Index


class Call(NamedTuple):
    function: Index
    m: Index
    n: Index
    k: Index
    a: Argument
    b: Argument
    c: Argument
    routine: GemmRoutine
    batched: bool  # the function is a strided batch
    whole_runs: Index  # and may be given many items at once
    narrow: bool
    thread_control: tuple[Index, ...]  # functions that get and set its thread count, and our count


def launch(product: Product, cpu: CPU, binding: Binding, thread_control: tuple[int, ...]) -> Launch:
    used = routine(product)
    batched = "strided" in binding.symbols[used.name]
    product = product.oriented() if used.a == used.b else _signs_in_order(product)
    m, n, k = product.m, product.n, product.k
    arguments, scratch_bytes, whole_runs = [], 0, batched
    shapes = ((product.a, m, k), (product.b, k, n), (product.c, m, n))
    for position, (operand, rows, columns) in enumerate(shapes):
        is_result, dtype = position == 2, (used.a, used.b, used.sums)[position]
        leading, transposed = calling.leading(operand, rows, columns), False
        if leading is None and not is_result:
            leading, transposed = calling.leading(operand.T, columns, rows), True
        offset, staged = scratch_bytes, False
        if leading is None or leading > calling.largest(binding) or operand.dtype != dtype:
            leading, transposed, staged = padded_row(columns * dtype.itemsize) // dtype.itemsize, False, True
            scratch_bytes += rows * leading * dtype.itemsize
        # The batch routine silently refuses strides that go backwards or interleave matrices.
        step, spans = product.axes[-1].strides[position], leading * (columns if transposed else rows)
        regular = step % dtype.itemsize == 0 and (
            step >= spans * dtype.itemsize or (step == 0 and not is_result)
        )
        whole_runs = whole_runs and regular and not staged
        flag = dynamic(TRANSPOSE if transposed else NO_TRANSPOSE)
        arguments.append(Argument(Layout.of(operand, False), staged, dynamic(offset), flag, dynamic(leading)))
    narrow = calling.narrow_integers(binding, cpu)
    a, b, c = arguments
    sizes = dynamic(binding.address(used.name)), dynamic(m), dynamic(n), dynamic(k)
    call, passed = separate(
        Call(*sizes, a, b, c, used, batched, dynamic(whole_runs), narrow, tuple(map(dynamic, thread_control)))
    )
    passed += batch_arguments(product.axes)
    cost = cycles(product, cpu)
    return Launch(Gemm(call), product.order, passed, product.batch, cost, scratch_bytes, calls_library=True)


@dataclass(frozen=True)
class Gemm(Kernel):
    call: Call

    def summary(self) -> str:
        return "library call"

    def emit(self, f: Function, frame: Frame) -> None:
        call, arguments = assemble(self.call, frame.arguments)
        work, sizes = (
            Worklist(f, frame, arguments, 3),
            [x.layout.dtype.itemsize for x in (call.a, call.b, call.c)],
        )
        for _ in calling.limited_threads(f, call.thread_control):
            for starts, length in work.runs():
                count = select(call.whole_runs > 0, length, 1)
                for item in f.range(0, length, count):
                    addresses = [start + item * step for start, step in zip(starts, work.steps, strict=True)]
                    steps = [step // size for step, size in zip(work.steps, sizes, strict=True)]
                    _multiply(f, call, frame.scratch, addresses, steps, count)


def _multiply(
    f: Function, call: Call, scratch: Value, addresses: list[Value], steps: list[Value], count: Index
) -> None:
    vectors, matrices = Vectors.widest(f.cpu, call.routine.sums), []
    shapes = ((call.a, call.m, call.k), (call.b, call.k, call.n), (call.c, call.m, call.n))
    dtypes = call.routine.a, call.routine.b, call.routine.sums
    for (argument, rows, columns), address, step, dtype in zip(shapes, addresses, steps, dtypes, strict=True):
        given = Matrix(address, *argument.layout)
        staged = Matrix.dense(scratch + argument.scratch_offset, dtype, argument.leading * dtype.itemsize)
        if argument.staged and argument is not call.c:
            f.call_shared(pack, vectors._replace(dtype=dtype), given, staged, rows, columns)
        matrices.append([staged.address if argument.staged else address, argument.leading])
        if call.batched:  # even a batch of one needs a stride that the routine accepts
            span = argument.leading * select(argument.transposition > NO_TRANSPOSE, columns, rows)
            matrices[-1].append(select(count > 1, step, span))
    flags, sizes = (call.a.transposition, call.b.transposition), (call.m, call.n, call.k)
    calling.gemm(f, call.function, call.routine, call.narrow, flags, sizes, matrices, [count] * call.batched)
    if call.c.staged:
        write(f, vectors, staged, given, call.m, call.n, 0)
