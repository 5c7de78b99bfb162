"""What a kernel is, and how the runtime calls one."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from ..core.cpus import CPU
from ..core.packing import Format
from .builder import Function, Unit
from .values import I64, PTR, VOID, WORD, Index, Type, Value

SYMBOL = "kernel"
CACHE_LINE = 64


class Frame(NamedTuple):
    """A kernel's parameters. It does the tasks from `first` up to `last`, in any order."""

    places: Value  # for each operand, two words: its buffer's number and its offset in bytes
    arguments: Value  # the launch's words
    buffers: Value  # the address of each buffer
    first: Value
    last: Value
    scratch: Value  # this thread's own, aligned to a cache line

    def operand(self, index: Index) -> Value:
        place = self.places + index * 2 * WORD
        return self.buffers.word(place.word(0), PTR) + place.word(1)


class Code(ABC):
    """A frozen dataclass that fully describes a function, so that its repr is a cache key."""

    @abstractmethod
    def ir(self, cpu: CPU) -> str: ...


class Subroutine(Code):
    """One that kernels call through its address."""

    PARAMETERS: ClassVar[tuple[Type, ...]]

    @abstractmethod
    def emit(self, f: Function) -> None: ...

    def ir(self, cpu: CPU) -> str:
        unit = Unit(cpu)
        self.emit(unit.function(SYMBOL, VOID, self.PARAMETERS))
        return str(unit)


class Kernel(Code):
    """One that the runtime calls, as a step."""

    @abstractmethod
    def summary(self) -> str:
        """A few words for an explanation."""

    @abstractmethod
    def emit(self, f: Function, frame: Frame) -> None: ...

    def emit_item(self, f: Function, addresses: list[Value], scratch: Value) -> None:
        """One whole item, for a kernel that has no dynamic numbers and is part of a chain."""
        raise TypeError(f"{type(self).__name__} cannot be part of a chain")

    def ir(self, cpu: CPU) -> str:
        unit = Unit(cpu)
        f = unit.function(SYMBOL, I64, [PTR, PTR, PTR, I64, I64, PTR])
        self.emit(f, Frame(*f.parameters))
        f.finish(0)
        return str(unit)


@dataclass(frozen=True)
class Launch:
    """A kernel with the numbers for one problem."""

    kernel: Kernel
    order: tuple[int, ...]  # which of the node's operands and result the kernel takes, in its own order
    arguments: tuple[int, ...]
    tasks: int
    cycles: float  # an estimate for one core, which decides how many threads are worth waking
    scratch_bytes: int = 0
    calls_library: bool = False  # then it runs on the calling thread, and the library has the cores
    # Gives the error for a node's name and a status other than 0. A kernel that has one runs on one thread.
    failure: Callable[[str, int], Exception] | None = None
    prepacked: tuple[tuple[int, Format], ...] = ()  # the tensors that are constants, packed beforehand
    subroutines: tuple[Subroutine, ...] = ()  # their addresses follow the arguments
