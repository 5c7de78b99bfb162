"""The record of what has been found, and the guards for things that lead to nothing else."""

import collections
import types
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ....core import arrays
from ....core.errors import ArgumentError
from ....core.packing import PackedWeights
from ....core.target import Target
from ....runtime.routes import MOST_REGISTERS, Recorder, Register
from .. import numbers
from . import holders
from .bytecode import Names
from .holders import MISSING, Holder
from .libraries import Generator, is_library

_BY_EQUALITY = (str, bytes, range, slice, np.dtype, np.bool_, Target)
_BY_IDENTITY = (type(None), bool, np.ufunc, types.EllipsisType)


@dataclass(eq=False)
class Read:
    """Something that the function can read."""

    path: str  # much as its code would spell it
    register: Register
    is_argument: bool = False  # or within an argument's tuples, lists and dicts
    can_be_replaced: bool = False  # by a stand-in, or by a copy with other children
    children: dict[Hashable, Read] = field(default_factory=dict)
    holder: Holder | None = None

    @property
    def value(self) -> Any:
        return self.register.value

    def is_tally(self, key: Any, new: Any) -> bool:
        """Whether a change within it is that of a counter, which has no guard."""
        was_whole = self.holder is None or type(self.holder.before.get(key)) is int
        return was_whole and type(new) is int and not self.children.keys() & {key, (key,)}


@dataclass(eq=False)
class ArrayRead(Read):
    plain: Register = field(kw_only=True)  # as an ndarray


class State:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.reads: list[Read] = []
        self.arrays: list[ArrayRead] = []
        self.numbers: list[Read] = []
        self.from_libraries: list[Read] = []  # their modules, classes and functions
        self.unopened = collections.deque[Read]()
        self.generators: list[Generator] = []
        self.watched: list[tuple[Holder, Read | None]] = []  # with no read, nothing in it is guarded
        self.variables = Names()  # that any code found so far uses
        self.attributes = Names()
        self.asks_for_types = False
        self.is_guarded = True  # else it may depend on something that no guard can follow
        self._by_identity: dict[int, Read] = {}
        self._paths = collections.Counter[str]()

    @property
    def is_too_large(self) -> bool:
        return self.recorder.registers > MOST_REGISTERS

    def add(self, path: str, register: Register, is_argument: bool = False) -> Read:
        recorder, value, kind = self.recorder, register.value, type(register.value)
        first = self._by_identity.get(id(value))
        if first is not None and not (is_argument and isinstance(first, ArrayRead)):
            recorder.require_is(register, first.register)
            return first
        self._paths[path] += 1
        read = Read(path + "'" * (self._paths[path] - 1), register, is_argument)
        if numbers.can_change(value):
            recorder.require_type(register)
            read.can_be_replaced = True
            self.numbers.append(read)
        elif kind in _BY_IDENTITY or value is MISSING:
            recorder.require_is(register)
        elif issubclass(kind, _BY_EQUALITY):
            recorder.require_type(register)
            recorder.require_equal(register)
        elif kind is PackedWeights:
            recorder.require_same_object(register)
        elif _is_array(kind, is_argument):
            read = self._array(read)
        else:
            self._open_later(read)
        self.reads.append(read)
        return read

    def add_child(self, parent: Read, key: Hashable, path: str, register: Register) -> None:
        is_item = parent.is_argument and isinstance(parent.value, tuple | list | dict)
        parent.children[key] = self.add(path, register, is_item)

    def add_fixed(self, path: str, register: Register) -> None:
        """Something that must not be replaced, nor anything that it leads to."""
        self.reads.append(Read(path, register, children={"": self.add(path, register)}))

    def watch(self, read: Read, holder: Holder) -> None:
        read.holder = holder
        self.watched.append((holder, read))

    def is_tally(self, names: Names, name: str, value: Any) -> bool:
        """Whether it is a counter or a log that is only added to, and so needs no guard."""
        if name in names.read or name in names.called:
            return False
        if type(value) is int:
            return True
        if not (
            isinstance(value, list | dict | set | collections.deque) and is_library(type(value).__module__)
        ):
            return False
        holder = holders.Items(value)
        if name in names.incremented and not all(type(item) is int for item in holder.before.values()):
            return False
        if not any(other.thing is value for other, _ in self.watched):
            self.watched.append((holder, None))
        return True

    def _open_later(self, read: Read) -> None:
        if isinstance(read.value, type | types.ModuleType):
            self.recorder.require_is(read.register)
            read.register = self.recorder.constant(read.value)
        self.recorder.require_type(read.register)
        if type(read.value) is not tuple:  # equal ones are one object or two by chance
            self._by_identity[id(read.value)] = read
        self.unopened.append(read)

    def _array(self, read: Read) -> Read:
        recorder, value, plain = self.recorder, read.value, read.register
        if isinstance(value, np.matrix) and read.is_argument:
            raise ArgumentError(f"{read.path} is an np.matrix, whose `*` is a product. Pass np.asarray of it")
        recorder.require_type(plain)
        can_be_replaced = (
            read.is_argument or type(value) in (np.ndarray, np.memmap) or arrays.is_foreign(value)
        )
        if hasattr(value, "detach") and not read.is_argument:  # the function may do the same
            can_be_replaced = not value.requires_grad
            plain = recorder.call(type(value).detach, plain)
        if type(value) is not np.ndarray:
            try:
                plain = recorder.call(arrays.view, plain, read.path, True)
            except ArgumentError:
                if read.is_argument:
                    raise
                self.is_guarded = False
                return read
            recorder.require_type(plain)
        recorder.require_layout(plain)
        self.is_guarded &= not plain.value.dtype.hasobject
        self.arrays.append(
            ArrayRead(read.path, read.register, read.is_argument, can_be_replaced, plain=plain)
        )
        if not read.is_argument:  # tied weights are one input
            self._by_identity[id(value)] = self.arrays[-1]
        return self.arrays[-1]


def _is_array(kind: type, is_argument: bool) -> bool:
    """An object of the user's own that converts to an array may have more to it."""
    converts = hasattr(kind, "__array__") or hasattr(kind, "__dlpack__")
    return converts and (is_argument or is_library(kind.__module__) or issubclass(kind, np.ndarray))
