"""Calls a library's other BLAS routines from native code, on operands that it can address as they are."""

from dataclasses import dataclass
from typing import NamedTuple

from ...codegen.builder import Function
from ...codegen.conversions import lane_type
from ...codegen.kernel import Frame, Kernel, Launch
from ...codegen.values import I32, I64, VOID, Index, Value, select
from ...core.cpus import CPU
from ...core.dtypes import DType
from ...schedules.common.numbers import assemble, dynamic, separate
from ...schedules.common.problem import Operand, Routine
from ...schedules.common.worklist import Worklist, batch_arguments
from . import calling
from .calling import NO_TRANSPOSE, ROW_MAJOR, TRANSPOSE
from .library import Binding

COLUMN_MAJOR, UPPER, LOWER, NON_UNIT, UNIT, LEFT, RIGHT = 102, 121, 122, 131, 132, 141, 142
# Each op's routine and its parameters. A capital is a matrix and its leading dimension, and x and y are
# vectors with their increments. Operands are in the job's order, so the last is the output.
SIGNATURES = {
    "gemv_batch": ("gemv", "layout trans0 stored_rows stored_columns alpha A x beta y"),
    "syrk_batch": ("syrk", "layout uplo trans0 n k alpha A beta C"),
    "gemmt": ("gemmt", "layout uplo trans0 trans1 n k alpha A B beta C"),
    "trsm_batch": ("trsm", "layout side stored_uplo trans0 diag m n alpha A C"),
    "dgmm_batch": ("dgmm", "layout side m n A x C"),
    "axpy_batch": ("axpy", "m alpha x y"),
    "axpby": ("axpby", "m alpha x beta y"),
    "copy_batch": ("copy", "m x y"),
}
_LARGEST = 2**31 - 1  # strides past this are staged, which suits every library


def _operands(routine: Routine) -> list[str]:
    return [word for word in SIGNATURES[routine.op][1].split() if word in tuple("ABCxy")]


def _sides(routine: Routine, letter: str) -> tuple[int, int]:
    m, n, k = routine.sizes
    if letter == "x":
        return (1, n) if routine.right else (k if routine.op == "gemv_batch" else m, 1)
    a = {"trsm_batch": (m, m), "dgmm_batch": (m, n)}.get(routine.op, (m, k))
    return {"A": a, "B": (k, n), "C": (m, n), "y": (m, 1)}[letter]


def _step(routine: Routine, letter: str, operand: Operand, by_columns: bool) -> int | None:
    """The increment of a vector, or the leading dimension of a matrix that is stored this way."""
    rows, columns = _sides(routine, letter)
    if letter.islower():
        operand, rows, columns = (
            Operand(
                operand.dtype,
                operand.column_stride if routine.right else operand.row_stride,
                operand.dtype.itemsize,
                False,
            ),
            2,
            1,
        )
    elif by_columns:
        operand, rows, columns = operand.T, columns, rows
    step = calling.leading(operand, rows, columns)
    return step if step is not None and step <= _LARGEST else None


def _by_columns(routine: Routine, output: Operand) -> bool:
    return "C" in _operands(routine) and _step(routine, "C", output, False) is None


def can_address(routine: Routine, index: int, operand: Operand, output: Operand | None) -> bool:
    """Whether a library can take an operand as it lies. `output` is None if this is it."""
    letter = _operands(routine)[index]
    alike = routine.op == "dgmm_batch"  # it has no transpose flag, so A must lie as C does
    ways = [_by_columns(routine, output)] if output and alike else [False, True]
    return any(_step(routine, letter, operand, way) is not None for way in ways)


class Parameter(NamedTuple):
    kind: str  # flag, size, factor, address or stride
    number: Index  # its value, or which factor or operand it is
    span: Index = 0  # the least stride that the routine accepts


class Call(NamedTuple):
    function: Index
    parameters: tuple[Parameter, ...]
    dtype: DType
    batched: bool
    whole_runs: Index
    narrow: bool
    thread_control: tuple[Index, ...]


def launch(routine: Routine, cpu: CPU, binding: Binding, thread_control: tuple[int, ...]) -> Launch:
    name, size = name_in(routine, binding), routine.dtype.itemsize
    batched, whole_runs = "strided" in binding.symbols[name], True
    by_columns, (m, n, k) = _by_columns(routine, routine.operands[-1]), routine.sizes
    addressing, flipped = [], []
    for index, (letter, operand) in enumerate(zip(_operands(routine), routine.operands, strict=True)):
        flipped.append(_step(routine, letter, operand, by_columns) is None)
        stored_by_columns = by_columns != flipped[-1]
        step, sides = _step(routine, letter, operand, stored_by_columns) or 1, _sides(routine, letter)
        span, stride = (
            step * (max(sides) if letter.islower() else sides[stored_by_columns]),
            routine.axes[-1].strides[index],
        )
        # Batch routines silently refuse strides that go backwards or interleave.
        whole_runs = whole_runs and stride % size == 0 and stride >= span * size
        addressing.append(
            [
                Parameter("address", index),
                Parameter("size", dynamic(step)),
                *[Parameter("stride", index, dynamic(span))] * batched,
            ]
        )
    flags = {
        "layout": COLUMN_MAJOR if by_columns else ROW_MAJOR,
        "side": RIGHT if routine.right else LEFT,
        "uplo": LOWER if routine.triangle > 0 else UPPER,
        "stored_uplo": LOWER if (routine.triangle > 0) != flipped[0] else UPPER,
        "diag": UNIT if routine.unit else NON_UNIT,
        **{f"trans{index}": TRANSPOSE if flip else NO_TRANSPOSE for index, flip in enumerate(flipped)},
    }
    sizes = {
        "m": m,
        "n": n,
        "k": k,
        "stored_rows": k if flipped[0] else m,
        "stored_columns": m if flipped[0] else k,
    }
    words = {
        **{word: [Parameter("flag", dynamic(value))] for word, value in flags.items()},
        **{word: [Parameter("size", dynamic(value))] for word, value in sizes.items()},
        **{word: [Parameter("factor", index)] for index, word in enumerate(("alpha", "beta"))},
        **dict(zip(_operands(routine), addressing, strict=True)),
    }
    parameters = tuple(each for word in SIGNATURES[routine.op][1].split() for each in words[word])
    narrow, control = calling.narrow_integers(binding, cpu), tuple(map(dynamic, thread_control))
    call, passed = separate(
        Call(
            dynamic(binding.address(name)),
            parameters,
            routine.dtype,
            batched,
            dynamic(whole_runs and batched),
            narrow,
            control,
        )
    )
    order, items = tuple(range(len(routine.operands) + 1)), routine.batch
    return Launch(
        Calls(call),
        order,
        passed + batch_arguments(routine.axes),
        items,
        items * m * n * k,
        calls_library=True,
    )


@dataclass(frozen=True)
class Calls(Kernel):
    call: Call

    def summary(self) -> str:
        return "library call"

    def emit(self, f: Function, frame: Frame) -> None:
        call, arguments = assemble(self.call, frame.arguments)
        work = Worklist(f, frame, arguments, 1 + sum(each.kind == "address" for each in call.parameters))
        integer, size = I32 if call.narrow else I64, call.dtype.itemsize
        for _ in calling.limited_threads(f, call.thread_control):
            for starts, length in work.runs():
                count = select(call.whole_runs > 0, length, 1)
                for item in f.range(0, length, count):

                    def argument(kind: str, number: Index, span: Index) -> Value:
                        if kind == "factor":
                            address = starts[-1] + number * size
                            return address if call.dtype.kind == "c" else address.load(lane_type(call.dtype))
                        if kind == "address":
                            return starts[int(number)] + item * work.steps[int(number)]
                        if kind == "stride":
                            number = select(count > 1, work.steps[int(number)] // size, span)
                        return f.value(number).cast("trunc", I32 if kind == "flag" else integer)

                    parameters = (*call.parameters, *[Parameter("size", count)] * call.batched)
                    f.call(VOID, calling.pointer(f, call.function), *(argument(*each) for each in parameters))


def name_in(routine: Routine, binding: Binding | None) -> str:
    """MKL 2026.2's batched ssyrk checks A's sizes the wrong way round, and then silently computes nothing."""
    name = calling.LETTERS[routine.dtype.name] + SIGNATURES[routine.op][0]
    single = binding and f"{name}_single" in binding.symbols and routine.sizes[0] != routine.sizes[2]
    return f"{name}_single" if single else name


def rejects(routine: Routine, binding: Binding | None) -> str | None:
    if binding and (name := name_in(routine, binding)) not in binding.symbols:
        return f"{binding.title} has no {name}"
    return calling.rejects_sizes(routine.sizes, binding)
