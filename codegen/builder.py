"""Builds functions and control flow as LLVM's text.

Loops and branches are generators, so that a template reads as the code that it makes:

    for row in f.range(rows):
        for _ in f.when(row < limit):
            ...

A body whose condition is known while building is emitted bare or not at all.
"""

import itertools
import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..core.cpus import CPU, GENERIC
from .values import BOOL, I64, PTR, VOID, Index, Type, Value


class Unit:
    """One LLVM module: the functions and globals that are compiled together."""

    def __init__(self, cpu: CPU) -> None:
        self.cpu = cpu
        self._globals: dict[str, str] = {}
        self._functions: list[Function] = []
        self.subroutines: dict[Hashable, Function] = {}

    def function(self, name: str, result: Type, parameters: Sequence[Type], public: bool = True) -> Function:
        self._functions.append(Function(self, name, result, parameters, public))
        return self._functions[-1]

    def reserve(self, name: str, size: int) -> None:
        """Define a global of zeroed bytes."""
        self._globals[name] = f"@{name} = dso_local global [{size} x i8] zeroinitializer, align 128"

    def declare(self, text: str) -> None:
        """Something that is defined elsewhere."""
        self._globals[text] = text

    def __str__(self) -> str:
        cpu = self.cpu
        tuning = GENERIC[cpu.architecture] if cpu.name == "generic" else cpu.name
        # Without the widths, LLVM halves AVX-512 vectors on Intel's CPUs.
        attributes = (
            f'attributes #0 = {{ nounwind "tune-cpu"="{tuning}" '
            f'"min-legal-vector-width"="{cpu.vector_bytes * 8}" "prefer-vector-width"="512" }}'
        )
        parts = [
            f'target triple = "{cpu.triple}"',
            *self._globals.values(),
            *map(str, self._functions),
            "attributes #0 = { nounwind convergent }" if cpu.is_gpu else attributes,
        ]
        return "\n\n".join(parts) + "\n"


@dataclass(frozen=True)
class Variable:
    """A value that changes in a loop or a branch. It ends up in a register."""

    slot: Value
    type: Type

    def get(self) -> Value:
        return self.slot.load(self.type)

    def set(self, value: Index) -> None:
        self.slot.store(self.slot.function.value(value, self.type))


class Function:
    def __init__(self, unit: Unit, name: str, result: Type, parameters: Sequence[Type], public: bool) -> None:
        self.unit, self.cpu, self.name, self.result, self.public = unit, unit.cpu, name, result, public
        self.parameters = [Value(self, type, f"%p{index}") for index, type in enumerate(parameters)]
        self.convention = self.attributes = ""
        self._slots: list[str] = []
        self._lines: list[str] = []
        self._numbers = itertools.count()

    def __str__(self) -> str:
        linkage = "" if self.public else "internal "
        signature = f"{self.result} @{self.name}({', '.join(map(str, self.parameters))})"
        head = f"define {linkage}{self.convention}{signature} #0{self.attributes} {{"
        end = "  ret void" if self.result == VOID else "  unreachable"
        return "\n".join([head, *self._slots, *self._lines, end, "}"])

    def parameter(self, type: Type) -> Value:
        """Adds one."""
        self.parameters.append(Value(self, type, f"%p{len(self.parameters)}"))
        return self.parameters[-1]

    def emit(self, type: Type, instruction: str) -> Value:
        name = f"%v{next(self._numbers)}"
        self._lines.append(f"  {name} = {instruction}")
        return Value(self, type, name)

    def do(self, instruction: str) -> None:
        self._lines.append(f"  {instruction}")

    def value(self, number: Value | float, type: Type = I64) -> Value:
        """A value as it is, or a number as a constant of this type, in every lane."""
        if isinstance(number, Value):
            return number
        if number == 0:
            return Value(self, type, "zeroinitializer" if type.lanes or type.is_float or type == PTR else "0")
        if type.is_float:  # LLVM wants the bits of a double that the type holds exactly
            exact = struct.unpack("f", struct.pack("f", number))[0] if type.bits == 32 else number
            text = f"0x{struct.pack('>d', exact).hex()}"
        else:
            text = str(int(number))
        return Value(self, type, f"splat ({type.scalar} {text})" if type.lanes else text)

    def vector(self, type: Type, numbers: Sequence[int]) -> Value:
        lanes = ", ".join(str(self.value(number, Type(type.scalar))) for number in numbers)
        return Value(self, type.vector(len(numbers)), f"<{lanes}>")

    def address_of(self, name: str) -> Value:
        return Value(self, PTR, f"@{name}")

    def stack(self, size: int) -> Value:
        """Bytes that last until the function returns."""
        return self._slot(f"[{size} x i8], align 16")

    def variable(self, initial: Index) -> Variable:
        type = self.value(initial).type
        variable = Variable(self._slot(f"{type}, align 8"), type)
        variable.set(initial)
        return variable

    def _slot(self, description: str) -> Value:
        name = f"%s{next(self._numbers)}"
        self._slots.append(f"  {name} = alloca {description}")
        return Value(self, PTR, name)

    def call(self, result: Type, callee: Value | str, *arguments: Index) -> Value:
        """Call a function pointer, or an intrinsic or a function of this unit by name."""
        target = callee.name if isinstance(callee, Value) else f"@{callee}"
        text = f"call {result} {target}({', '.join(str(self.value(argument)) for argument in arguments)})"
        if result != VOID:
            return self.emit(result, text)
        self.do(text)
        return Value(self, VOID, "")

    def call_shared(self, body: Callable[..., None], *arguments: Hashable) -> None:
        """Run `body(function, *arguments)` in a subroutine shared by all calls with the same constants.

        Run-time values, in named tuples too, become its parameters. All else is built in.
        """
        passed: list[Value] = []

        def take(value: Value) -> Type:
            passed.append(value)
            return value.type

        key = (body, map_leaves(arguments, Value, take))
        if key not in self.unit.subroutines:
            name = f"{body.__name__.strip('_')}{len(self.unit.subroutines)}"
            callee = self.unit.function(name, VOID, [value.type for value in passed], public=False)
            self.unit.subroutines[key] = callee
            parameters = iter(callee.parameters)
            body(callee, *map_leaves(arguments, Value, lambda _: next(parameters)))
        self.call(VOID, self.unit.subroutines[key].name, *passed)

    def finish(self, result: Index | None = None) -> None:
        """Return from the function."""
        self.do("ret void" if result is None else f"ret {self.value(result, self.result)}")
        self._start(self._label())

    def _label(self) -> str:
        return f"b{next(self._numbers)}"

    def _start(self, label: str) -> None:
        self._lines.append(f"{label}:")

    def _jump(self, condition: Index, then: str, otherwise: str) -> None:
        self.do(f"br {self.value(condition, BOOL)}, label %{then}, label %{otherwise}")

    def branch(self, condition: Index) -> Iterator[bool]:
        """Yields True for the code that runs when the condition holds, and False for the other side."""
        if not isinstance(condition, Value):
            yield bool(condition)
            return
        then, otherwise, after = self._label(), self._label(), self._label()
        self._jump(condition, then, otherwise)
        for taken, label in ((True, then), (False, otherwise)):
            self._start(label)
            yield taken
            self.do(f"br label %{after}")
        self._start(after)

    def when(self, condition: Index) -> Iterator[None]:
        return (None for taken in self.branch(condition) if taken)

    def cases(self, *conditions: Index) -> Iterator[int]:
        """Yields the position of the first condition that holds, or their count when none does."""
        if not conditions:
            yield 0
            return
        for taken in self.branch(conditions[0]):
            yield from [0] if taken else (case + 1 for case in self.cases(*conditions[1:]))

    def repeat(self, condition: Callable[[], Index], first: Index | None = None) -> Iterator[None]:
        """A while loop. `first` stands in for the condition's first test."""
        body, after = self._label(), self._label()
        self._jump(condition() if first is None else first, body, after)
        self._start(body)
        yield
        self._jump(condition(), body, after)
        self._start(after)

    def range(self, start: Index, stop: Index | None = None, step: Index = 1) -> Iterator[Index]:
        """A counted loop, with a positive step."""
        if stop is None:
            start, stop = 0, start
        if (
            isinstance(start, int)
            and isinstance(stop, int)
            and isinstance(step, int)
            and stop - start <= step
        ):
            yield from range(start, stop, step)
            return
        index = self.variable(start)
        for _ in self.repeat(lambda: index.get() < stop, first=start < stop):
            current = index.get()
            yield current
            index.set(self.emit(I64, f"add nsw {current}, {self.value(step).name}"))


def map_leaves[Tree: tuple[Any, ...], Leaf](
    tree: Tree, kind: type[Leaf], change: Callable[[Leaf], object]
) -> Tree:
    """Nested tuples, named or not, with each item of one kind changed."""
    items = [
        change(item)
        if isinstance(item, kind)
        else map_leaves(item, kind, change)
        if isinstance(item, tuple)
        else item
        for item in tree
    ]
    return tuple.__new__(type(tree), items)
