"""How generated code calls a CBLAS routine."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...codegen.builder import Function
from ...codegen.conversions import lane_type
from ...codegen.values import I32, I64, PTR, VOID, WORD, Index, Type, Value
from ...core.cpus import CPU
from ...core.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8, INT32, UINT8, DType
from ...schedules.common.problem import Operand
from .library import Binding

LETTERS = {"float32": "s", "float64": "d", "complex64": "c", "complex128": "z"}
ROW_MAJOR, NO_TRANSPOSE, TRANSPOSE, FIXED_OFFSET = 101, 111, 112, 173
# Despite its name, the integer one takes an unsigned A and a signed B when they are row-major.
NARROW = {
    (BFLOAT16, BFLOAT16, FLOAT32): "gemm_bf16bf16f32",
    (FLOAT16, FLOAT16, FLOAT32): "gemm_f16f16f32",
    (UINT8, INT8, INT32): "gemm_s8u8s32",
}


class GemmRoutine(NamedTuple):
    """With the dtypes that it takes. It has no name if no library has it."""

    name: str
    a: DType
    b: DType
    sums: DType

    @staticmethod
    def of(a: DType, b: DType, sums: DType) -> GemmRoutine:
        if name := NARROW.get((a, b, sums)):
            return GemmRoutine(name, a, b, sums)
        return (
            GemmRoutine(f"{LETTERS[sums.name]}gemm", sums, sums, sums)
            if sums.name in LETTERS
            else GemmRoutine("", a, b, sums)
        )


def rejects(routine: GemmRoutine, binding: Binding | None, narrow_types: bool) -> str | None:
    if not routine.name or (routine.name in NARROW.values() and not narrow_types):
        return f"it has no {routine.a}{f' x {routine.b}' * (routine.a != routine.b)} product"
    if binding and routine.name not in binding.symbols:
        return f"{binding.title} has no {routine.name}"
    if binding and not binding.is_exact(routine.name):
        return f"its {routine.name} is not exact on this CPU"
    return None


def leading(operand: Operand, rows: int, columns: int) -> int | None:
    """The leading dimension of a row-major matrix, if this is one."""
    if not operand.by_rows:
        return None
    step, rest = divmod(operand.row_stride, operand.dtype.itemsize)
    return columns if rows == 1 else step if not rest and step >= columns else None


def rejects_sizes(sizes: tuple[int, ...], binding: Binding | None) -> str | None:
    if binding and max(sizes) > largest(binding):
        return f"a size is past the {binding.integer_bits}-bit integers of {binding.title}"
    return None


def largest(binding: Binding) -> int:
    return (1 << binding.integer_bits - 1) - 256  # leaves room for a staged row's padding


def narrow_integers(binding: Binding, cpu: CPU) -> bool:
    """A plain name may take 32-bit or 64-bit integers. Passing 64 bits suits both, but for Apple's ABI."""
    return binding.integer_bits == 32 and cpu.architecture == "aarch64" and "apple" in cpu.triple


def pointer(f: Function, address: Index) -> Value:
    return f.value(address).cast("inttoptr", PTR)


def number(f: Function, dtype: DType, value: int) -> Value:
    lane = lane_type(dtype)
    return f.vector(lane, (value, 0)) if dtype.kind == "c" else f.value(value, lane)


def in_memory(value: Value) -> Value:
    slot = value.function.stack(2 * WORD)
    slot.store(value)
    return slot


def limited_threads(f: Function, control: Sequence[Index]) -> Iterator[None]:
    """`control` is empty, or holds functions that get and set the library's thread count, and our count."""
    if not control:
        yield
        return
    get_threads, set_threads, allowed = (
        pointer(f, control[0]),
        pointer(f, control[1]),
        f.value(control[2]).cast("trunc", I32),
    )
    limits, before = f.call(I32, get_threads) > allowed, f.variable(allowed)
    for _ in f.when(limits):
        before.set(f.call(I32, set_threads, allowed))
    yield
    for _ in f.when(limits):
        f.call(I32, set_threads, before.get())


def gemm(
    f: Function,
    function: Index,
    routine: GemmRoutine,
    narrow: bool,
    transpositions: Sequence[Index],
    sizes: Sequence[Index],
    matrices: Sequence[Sequence[Index]],
    count: Sequence[Index] = (),
) -> None:
    """C = A B. Each matrix is its address and its leading dimension, and for a strided batch its stride."""

    def whole(numbers: Sequence[Index], type: Type = I32 if narrow else I64) -> list[Value]:
        return [f.value(each).cast("trunc", type) for each in numbers]

    (a, b, c), flags = ([address, *whole(rest)] for address, *rest in matrices), [ROW_MAJOR, *transpositions]
    one, zero = (number(f, FLOAT32 if routine.sums == INT32 else routine.sums, value) for value in (1, 0))
    if routine.sums.kind == "c":
        one, zero = in_memory(one), in_memory(zero)
    if routine.sums == INT32:  # its offsets are all 0
        nothing = f.value(0, I32)
        flags, a, b, c = [*flags, FIXED_OFFSET], [*a, nothing], [*b, nothing], [*c, in_memory(nothing)]
    f.call(
        VOID, pointer(f, function), *whole(flags, I32), *whole(sizes), one, *a, *b, zero, *c, *whole(count)
    )
