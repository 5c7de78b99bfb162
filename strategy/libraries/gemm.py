"""Calls a library's row-major GEMM from native code, for any batch and any strides."""

from dataclasses import dataclass
from typing import NamedTuple

from ...codegen.builder import Function
from ...codegen.kernel import Frame, Kernel, Launch
from ...codegen.values import I32, I64, PTR, VOID, WORD, Index, Type, Value, select
from ...codegen.vectors import Vectors, lane_type
from ...core.cpus import CPU
from ...core.dtypes import DType
from ...schedules.matrix import Matrix, pack, padded_row, write
from ...schedules.numbers import Layout, assemble, late, separate
from ...schedules.problem import Operand, Product
from ...schedules.sharing import cycles
from ...schedules.worklist import Worklist, batch_arguments
from .library import Binding

LETTERS = {"float32": "s", "float64": "d", "complex64": "c", "complex128": "z"}
ROW_MAJOR, NO_TRANSPOSE, TRANSPOSE = 101, 111, 112


def routine(dtype: DType) -> str:
    return f"{LETTERS[dtype.name]}gemm"


def rejects(product: Product, binding: Binding | None) -> str | None:
    if product.dtype.name not in LETTERS:
        return f"it has no {product.dtype} product"
    if binding and max(product.m, product.n, product.k) > _largest(binding):
        return f"a size is past the {binding.integer_bits}-bit integers of {binding.title}"
    return None


def _largest(binding: Binding) -> int:
    return (1 << binding.integer_bits - 1) - 256  # leaves room for a staged row's padding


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
    batched: bool  # the function is a strided batch
    whole_runs: Index  # and may be given many items at once
    narrow: bool
    thread_control: tuple[Index, ...]  # functions that get and set its thread count, and our count


def launch(
    product: Product, cpu: CPU, binding: Binding, batched: bool, thread_control: tuple[int, ...] = ()
) -> Launch:
    product = product.oriented()
    m, n, k, dtype = product.m, product.n, product.k, product.dtype
    arguments, scratch_bytes, whole_runs = [], 0, batched
    shapes = ((product.a, m, k), (product.b, k, n), (product.c, m, n))
    for position, (operand, rows, columns) in enumerate(shapes):
        is_result = position == 2
        leading, transposed = _leading(operand, rows, columns), False
        if leading is None and not is_result:
            leading, transposed = _leading(operand.T, columns, rows), True
        offset, staged = scratch_bytes, False
        if leading is None or leading > _largest(binding) or operand.dtype != dtype:
            leading, transposed, staged = padded_row(columns * dtype.itemsize) // dtype.itemsize, False, True
            scratch_bytes += rows * leading * dtype.itemsize
        # The batch routine silently refuses strides that go backwards or interleave matrices.
        step, spans = product.axes[-1].strides[position], leading * (columns if transposed else rows)
        regular = step % dtype.itemsize == 0 and (
            step >= spans * dtype.itemsize or (step == 0 and not is_result)
        )
        whole_runs = whole_runs and regular and not staged
        flag = late(TRANSPOSE if transposed else NO_TRANSPOSE)
        arguments.append(Argument(Layout.of(operand, False), staged, late(offset), flag, late(leading)))
    # A plain name may take 32-bit or 64-bit integers. Passing 64 bits suits both, but for Apple's ABI.
    narrow = binding.integer_bits == 32 and cpu.architecture == "aarch64" and "apple" in cpu.triple
    a, b, c = arguments
    sizes = late(binding.address(routine(dtype))), late(m), late(n), late(k)
    call, passed = separate(
        Call(*sizes, a, b, c, batched, late(whole_runs), narrow, tuple(map(late, thread_control)))
    )
    passed += batch_arguments(product.axes)
    cost = cycles(product, cpu)
    return Launch(Gemm(call), product.order, passed, product.batch, cost, scratch_bytes, calls_library=True)


def _leading(operand: Operand, rows: int, columns: int) -> int | None:
    """The leading dimension of a row-major matrix, if this is one."""
    if not operand.by_rows:
        return None
    leading, rest = divmod(operand.row_stride, operand.dtype.itemsize)
    return columns if rows == 1 else leading if not rest and leading >= columns else None


@dataclass(frozen=True)
class Gemm(Kernel):
    call: Call

    def summary(self) -> str:
        return "library call"

    def emit(self, f: Function, frame: Frame) -> None:
        call, arguments = assemble(self.call, frame.arguments)
        work, size = Worklist(f, frame, arguments, 3), call.c.layout.dtype.itemsize
        if call.thread_control:
            get_threads, set_threads, ours = (f.value(word) for word in call.thread_control)
            set_threads, allowed = set_threads.cast("inttoptr", PTR), ours.cast("trunc", I32)
            limits, before = f.call(I32, get_threads.cast("inttoptr", PTR)) > allowed, f.variable(allowed)
            for _ in f.when(limits):
                before.set(f.call(I32, set_threads, allowed))
        for starts, length in work.runs():
            count = select(call.whole_runs > 0, length, 1)
            for item in f.range(0, length, count):
                addresses = [start + item * step for start, step in zip(starts, work.steps, strict=True)]
                _multiply(f, call, frame.scratch, addresses, [step // size for step in work.steps], count)
        if call.thread_control:
            for _ in f.when(limits):
                f.call(I32, set_threads, before.get())


def _multiply(
    f: Function, call: Call, scratch: Value, addresses: list[Value], steps: list[Value], count: Index
) -> None:
    dtype = call.c.layout.dtype
    vectors, integer = Vectors.widest(f.cpu, dtype), I32 if call.narrow else I64
    shapes = ((call.a, call.m, call.k), (call.b, call.k, call.n), (call.c, call.m, call.n))

    def whole(number: Index, type: Type = integer) -> Value:
        return f.value(number).cast("trunc", type)

    def factor(number: int) -> Value:
        real = f.value(number, lane_type(dtype))
        if dtype.kind != "c":
            return real
        slot = f.stack(2 * WORD)
        slot.store(f.vector(real.type, (number, 0)))
        return slot

    def matrix(argument: Argument, rows: Index, columns: Index, address: Value, step: Value) -> list[Value]:
        """The library's arguments for one operand."""
        if not call.batched:
            return [address, whole(argument.leading)]
        # Even a batch of one needs a stride that the routine accepts.
        span = argument.leading * select(argument.transposition > NO_TRANSPOSE, columns, rows)
        return [address, whole(argument.leading), whole(select(count > 1, step, span))]

    matrices = []
    for (argument, rows, columns), address, step in zip(shapes, addresses, steps, strict=True):
        given = Matrix(address, *argument.layout)
        staged = Matrix.dense(scratch + argument.scratch_offset, dtype, argument.leading * dtype.itemsize)
        if argument.staged and argument is not call.c:
            f.call_shared(pack, vectors, given, staged, rows, columns)
        matrices.append(matrix(argument, rows, columns, staged.address if argument.staged else address, step))
    a, b, c = matrices
    flags = (whole(flag, I32) for flag in (ROW_MAJOR, call.a.transposition, call.b.transposition))
    sizes, items = map(whole, (call.m, call.n, call.k)), [whole(count)] if call.batched else []
    function = f.value(call.function).cast("inttoptr", PTR)
    f.call(VOID, function, *flags, *sizes, factor(1), *a, *b, factor(0), *c, *items)
    if call.c.staged:
        write(f, vectors, staged, given, call.m, call.n, 0)
