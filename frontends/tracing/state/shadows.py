"""Copies of a function and its objects, with stand-ins in the place of some arrays and numbers.

The originals are left alone, as other threads may be using them. Only what leads to a stand-in is copied.
"""

import copy
import functools
import math
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ....runtime.routes import Recorder, Register
from .. import numbers, trees
from . import holders
from .bytecode import Names
from .functions import CONVERSIONS, DEFAULTS
from .holders import Holder
from .reads import ArrayRead, Read, State

# Calls of these on numbers that change are recorded, as arithmetic is.
_RECORDED = {*filter(callable, vars(math).values()), np.array, np.asarray, np.full} - {math.frexp, math.modf}
_SCALAR_TYPES = (np.float16, np.float32, np.float64, np.int32, np.int64, np.complex64, np.complex128)


def replaceable(state: State) -> set[Read]:
    """Those that cannot be reached through anything that has no copy, such as a class."""
    fixed = _closure(
        (read for read in state.reads if not read.can_be_replaced), lambda x: x.children.values()
    )
    return set(state.reads) - fixed


def _closure(starts: Iterable[Read], onwards: Callable[[Read], Iterable[Read]]) -> set[Read]:
    found, pending = set(), list(starts)
    while pending:
        if (read := pending.pop()) not in found:
            found.add(read)
            pending += onwards(read)
    return found


class Store(NamedTuple):
    """An item or an attribute that the function has set in a copy."""

    put: Callable[[Any, Any, Any], None]
    thing: Register  # the original
    key: Any
    value: Any  # with a `Read` in the place of anything that it was given
    is_tally: bool


class Shadows:
    def __init__(
        self, state: State, recorder: Recorder, stand_ins: Mapping[Read, Any], keepers: Iterable[Read]
    ) -> None:
        """The `keepers` are copied even if they lead to no stand-in."""
        self._state, self._recorder, self._copies = state, recorder, dict(stand_ins)
        if any(map(numbers.is_stand_in, stand_ins.values())):
            for read in replaceable(state).intersection(state.from_libraries):
                if read.value is math or read.value is np:
                    self._copies[read] = _recording_module(read.value, state.attributes)
                elif read.value in _RECORDED or CONVERSIONS.get(read.path) is read.value:
                    self._copies[read] = _recording(read.value)
        parents: dict[Read, list[Read]] = {}
        for read in state.reads:
            for child in read.children.values():
                parents.setdefault(child, []).append(read)
        self._needed = _closure((*self._copies, *keepers), lambda read: parents.get(read, ()))
        self._holders: list[tuple[Read, Register, Holder]] = []  # each original, and its copy's holder

    def of(self, read: Read) -> Any:
        if read not in self._needed:
            return read.value
        if read not in self._copies:
            self._copies.setdefault(read, self._copy(read))
        return self._copies[read]

    def stores(self) -> list[Store]:
        """All that must be repeated on the originals."""
        given = {
            id(self._copies.get(read, read.value)): read for read in self._state.reads if _has_identity(read)
        }
        return [
            Store(
                holder.put,
                thing,
                key,
                trees.mapped(lambda leaf: given.get(id(leaf), leaf), value, given),
                read.is_tally(key, value),
            )
            for read, thing, holder in self._holders
            for key, value in holder.changes()
        ]

    def _copy(self, read: Read) -> Any:
        value = read.value

        def part(name: Any) -> Any:
            return self.of(read.children[name])

        if isinstance(value, types.FunctionType):
            return self._function(read)
        if isinstance(value, types.MethodType):
            return types.MethodType(part("__func__"), part("__self__"))
        if isinstance(value, functools.partial):
            return functools.partial(part("func"), *part("args"), **part("keywords"))
        if isinstance(value, tuple):
            return tuple.__new__(type(value), [part((index,)) for index in range(len(value))])
        if "__wrapped__" in read.children:  # a traced function within another is just its body
            return part("__wrapped__")

        # It may lead back to itself, so it is known before it is filled.
        assert read.holder
        shell = self._copies[read] = _blank(value)
        holder = type(read.holder)(shell)
        for key, item in read.holder.before.items():
            child = (key,) if isinstance(holder, holders.Items) else key
            holder.put(shell, key, part(child) if child in read.children else item)
        self._holders.append((read, read.register, type(holder)(shell)))
        return shell

    def _function(self, read: Read) -> Any:
        function = read.value
        parts = {key: child for key, child in read.children.items() if child in self._needed}
        table = _Globals(function.__globals__)
        cells = [
            self.of(parts[i]) if i in parts else cell for i, cell in enumerate(function.__closure__ or ())
        ]
        shadow = types.FunctionType(function.__code__, table, function.__name__, closure=tuple(cells))
        shadow = self._copies.setdefault(read, shadow)
        shadow.__dict__ = function.__dict__
        shadow.__globals__.update(
            {key: self.of(child) for key, child in parts.items() if isinstance(key, str)}
        )
        for name in DEFAULTS:
            setattr(shadow, name, self.of(parts[name,]) if (name,) in parts else getattr(function, name))
        if read.holder:  # it sets globals
            real = self._recorder.constant(function.__globals__)
            self._holders.append((read, real, holders.Items(shadow.__globals__)))
        return shadow


def _has_identity(read: Read) -> bool:
    return isinstance(read, ArrayRead) or read.holder is not None


class _Globals(dict[str, Any]):
    """Any name that it lacks is read from the real ones."""

    def __init__(self, real: dict[str, Any]) -> None:
        super().__init__({name: value for name, value in real.items() if name.startswith("__")})
        self._real = real

    def __missing__(self, name: str) -> Any:
        return self._real[name]


def _blank(value: Any) -> Any:
    if isinstance(value, list | dict):
        return copy.copy(value)
    if isinstance(value, types.CellType):
        return types.CellType()
    if isinstance(value, types.ModuleType):
        return types.ModuleType(value.__name__)
    base: Any = types.SimpleNamespace if isinstance(value, types.SimpleNamespace) else object
    return base.__new__(type(value))


def _recording(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any, **options: Any) -> Any:
        given = trees.leaves(arguments)
        if not any(map(numbers.is_stand_in, given)) or any(isinstance(leaf, np.ndarray) for leaf in given):
            return function(*arguments, **options)
        options = numbers.settled(options)
        if len(given) == len(arguments) and all(map(numbers.can_change, map(numbers.peek, arguments))):
            result = numbers.apply(functools.partial(function, **options), *arguments)
        else:
            shape = trees.mapped(lambda _: None, arguments)
            result = numbers.apply(lambda *leaves: function(*trees.filled(shape, leaves), **options), *given)
        return result.as_result() if numbers.is_stand_in(result) else result

    return call


def _recording_module(module: types.ModuleType, names: Names) -> types.ModuleType:
    """A function that the code does anything else with, such as `np.float32` as a dtype, stays itself."""
    shadow = types.ModuleType(module.__name__)
    for name in filter(names.is_only_called, names):
        if callable(function := vars(module).get(name)) and (
            function in _RECORDED or function in _SCALAR_TYPES
        ):
            setattr(shadow, name, _recording(function))
    vars(shadow)["__getattr__"] = functools.partial(getattr, module)
    return shadow
