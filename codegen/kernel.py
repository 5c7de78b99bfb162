"""What a kernel is, and how the runtime calls one."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from ..core.cpus import CPU
from .builder import Function, Unit
from .values import I64, PTR, WORD, Value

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

    def operand(self, index: int) -> Value:
        place = self.places + index * 2 * WORD
        return self.buffers.word(place.word(0), PTR) + place.word(1)


class Kernel(ABC):
    """A frozen dataclass that fully describes some code, so that its repr is a cache key."""

    @abstractmethod
    def summary(self) -> str:
        """A few words for an explanation."""

    @abstractmethod
    def emit(self, f: Function, frame: Frame) -> None: ...

    def emit_item(self, f: Function, addresses: list[Value], scratch: Value) -> None:
        """One whole item, for a kernel that has no late numbers and is part of a chain."""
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
    may_fail: bool = False  # then it runs on one thread, and gives a status other than 0 if it does
    prepacked: int = 0  # if not 0, the kernel's second operand is a constant packed in strips so wide
