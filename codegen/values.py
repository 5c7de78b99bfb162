"""LLVM types and values. Values take Python's operators and mix with Python ints."""

from typing import TYPE_CHECKING, NamedTuple, NoReturn, overload

if TYPE_CHECKING:
    from .builder import Function


class Type(NamedTuple):
    scalar: str
    lanes: int = 0  # 0 for a scalar

    def __str__(self) -> str:
        return f"<{self.lanes} x {self.scalar}>" if self.lanes else self.scalar

    @property
    def is_float(self) -> bool:
        return self.scalar in ("float", "double")

    @property
    def bits(self) -> int:
        return {"float": 32, "double": 64, "ptr": 64}.get(self.scalar) or int(self.scalar[1:])

    @property
    def mangled(self) -> str:
        """As it is spelled in the name of an intrinsic."""
        return (f"v{self.lanes}" if self.lanes else "") + ("f" if self.is_float else "i") + str(self.bits)

    def vector(self, lanes: int) -> Type:
        return Type(self.scalar, lanes)


VOID, BOOL, I32, I64, PTR = map(Type, ("void", "i1", "i32", "i64", "ptr"))
WORD = 8  # bytes in an I64 or a PTR


class Value:
    """The result of an instruction, or a constant. A pointer plus a number moves by that many bytes."""

    __slots__ = ("function", "name", "type")

    def __init__(self, function: Function, type: Type, name: str) -> None:
        self.function, self.type, self.name = function, type, name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __int__(self) -> NoReturn:
        raise TypeError("a run-time value is not known while code is built")

    __bool__ = __int__

    def apply(self, instruction: str, other: Value | float, result: Type | None = None) -> Value:
        operand = self.function.value(other, self.type)
        return self.function.emit(result or self.type, f"{instruction} {self}, {operand.name}")

    def __add__(self, other: Value | float) -> Value:
        if other == 0 and not self.type.is_float:
            return self
        if self.type == PTR:
            return self.function.emit(PTR, f"getelementptr i8, {self}, {self.function.value(other)}")
        return self.apply("fadd" if self.type.is_float else "add", other)

    def __sub__(self, other: Value | float) -> Value:
        return self if other == 0 else self.apply("fsub" if self.type.is_float else "sub", other)

    def __rsub__(self, other: float) -> Value:
        return self.function.value(other, self.type) - self

    def __mul__(self, other: Value | float) -> Value:
        if other == 1:
            return self
        return self.apply("fmul" if self.type.is_float else "mul", other)

    def __neg__(self) -> Value:
        return self.function.emit(self.type, f"fneg {self}") if self.type.is_float else 0 - self

    def __truediv__(self, other: Value | float) -> Value:
        return self.apply("fdiv", other)

    # Only counts and positions are divided, so neither side is negative.
    def __floordiv__(self, other: Index) -> Value:
        return self if other == 1 else self.apply("udiv", other)

    def __rfloordiv__(self, other: int) -> Value:
        return self.function.value(other) // self

    def __mod__(self, other: Index) -> Value:
        return self.apply("urem", other)

    def __rmod__(self, other: int) -> Value:
        return self.function.value(other) % self

    def __and__(self, other: Index) -> Value:
        return self.apply("and", other)

    def __or__(self, other: Index) -> Value:
        return self.apply("or", other)

    def __xor__(self, other: Index) -> Value:
        return self.apply("xor", other)

    def __invert__(self) -> Value:
        return self ^ -1

    __radd__, __rmul__, __rand__, __ror__ = __add__, __mul__, __and__, __or__

    def compare(self, predicate: str, other: Value | float) -> Value:
        """`predicate` is spelled as for integers. Of floats, only "ne" holds for a NaN."""
        instruction = f"icmp {predicate}"
        if self.type.is_float:
            instruction = "fcmp une" if predicate == "ne" else f"fcmp o{predicate[-2:]}"
        return self.apply(instruction, other, BOOL.vector(self.type.lanes))

    def shifted(self, instruction: str, bits: int) -> Value:
        return self.apply(instruction, bits)

    def __lt__(self, other: Value | float) -> Value:
        return self.compare("slt", other)

    def __le__(self, other: Value | float) -> Value:
        return self.compare("sle", other)

    def __gt__(self, other: Value | float) -> Value:
        return self.compare("sgt", other)

    def __ge__(self, other: Value | float) -> Value:
        return self.compare("sge", other)

    def cast(self, instruction: str, to: Type) -> Value:
        return self if to == self.type else self.function.emit(to, f"{instruction} {self} to {to}")

    def any(self) -> Value:
        """Whether some lane of a mask is set."""
        return self.cast("bitcast", Type(f"i{self.type.lanes}")).compare("ne", 0)

    def load(self, type: Type = I64, align: int = 0) -> Value:
        return self.function.emit(type, f"load {type}, {self}, align {align or self._alignment(type)}")

    def store(self, value: Index, align: int = 0) -> None:
        value = self.function.value(value)
        self.function.do(f"store {value}, {self}, align {align or self._alignment(value.type)}")

    def _alignment(self, type: Type) -> int:
        """A GPU would go a byte at a time, and its arrays are always aligned to their numbers."""
        return max(type.bits // 8, 1) if self.function.cpu.is_gpu else 1

    def word(self, index: Index, type: Type = I64) -> Value:
        """An entry of the table of 64-bit words that this points to."""
        return (self + index * WORD).load(type)

    def opaque(self) -> Value:
        """The same value, hidden from LLVM, so that it keeps a loop's addressing as it is written."""
        return self.function.emit(
            self.type, f'call {self.type} asm "", "=r,0"({self}) memory(none) willreturn'
        )

    def pinned(self) -> Value:
        """The same x86 vector, computed just here. LLVM would regroup integer sums until they spill."""
        return self.function.emit(self.type, f'call {self.type} asm sideeffect "", "=v,0"({self})')

    def prefetch(self) -> None:
        """Start fetching this address. It need not be valid."""
        self.function.do(f"call void @llvm.prefetch.p0({self}, i32 0, i32 3, i32 1)")


# A number known while code is built or only when it runs. One template serves both: arithmetic on
# ints is plain Python, so it leaves no trace in the code.
type Index = int | Value


def ceil_div[Size: (int, Index)](dividend: Size, divisor: Size) -> Size:
    return (dividend + (divisor - 1)) // divisor


def equal(left: Index, right: Index) -> Index:
    if isinstance(left, Value):
        return left.compare("eq", right)
    return right.compare("eq", left) if isinstance(right, Value) else left == right


@overload
def select(condition: int, then: int, otherwise: int) -> int: ...
@overload
def select(condition: Index, then: Index, otherwise: Index) -> Index: ...
def select(condition: Index, then: Index, otherwise: Index) -> Index:
    if not isinstance(condition, Value):
        return then if condition else otherwise
    return choose(condition, condition.function.value(then), otherwise)


def choose(condition: Index, then: Value, otherwise: Value | float) -> Value:
    """`select` where the result is always a run-time value."""
    other = then.function.value(otherwise, then.type)
    if not isinstance(condition, Value):
        return then if condition else other
    return then.function.emit(then.type, f"select {condition}, {then}, {other}")


@overload
def minimum(left: int, right: int) -> int: ...
@overload
def minimum(left: Index, right: Index) -> Index: ...
def minimum(left: Index, right: Index) -> Index:
    return select(left < right, left, right)


@overload
def maximum(left: int, right: int) -> int: ...
@overload
def maximum(left: Index, right: Index) -> Index: ...
def maximum(left: Index, right: Index) -> Index:
    return select(left > right, left, right)
