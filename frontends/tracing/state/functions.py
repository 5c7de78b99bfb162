"""What a function leads to: the variables that its code names, its defaults and its imports."""

import collections
import contextvars
import functools
import operator
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

from ....runtime.routes import Register
from . import bytecode, holders, libraries
from .bytecode import Names, Uses
from .holders import MISSING
from .libraries import is_library
from .reads import Read, State

DEFAULTS = ("__defaults__", "__kwdefaults__")
CONVERSIONS = {"float": float, "int": int, "complex": complex}  # a copy of a function can record their calls
# The attributes that lead from each kind of wrapper to its function, and to what that is given.
WRAPPERS = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
}
# And the call that leads from each kind of reference to what it refers to.
REFERENCES: dict[type, Callable[[Any], Any]] = {
    weakref.ref: operator.call,
    contextvars.ContextVar: operator.methodcaller("get", None),
    types.MappingProxyType: dict,
    **dict.fromkeys(map(type, ({}.keys(), {}.values(), {}.items())), tuple),
}


class Functions:
    """A function's children are keyed by a global's name, a cell's position, or a tuple for anything else."""

    def __init__(self, state: State) -> None:
        self._state, self._recorder = state, state.recorder
        self._opened: list[tuple[Read, Uses]] = []
        self._globals: dict[tuple[int, str], Read] = {}

    def open_function(self, read: Read) -> None:
        state, recorder, function = self._state, self._recorder, read.value
        if is_library(function.__globals__.get("__name__")):
            self.open_library_name(read)
            self.open_decorated(read)
            if "registry" in vars(function):  # it is a `singledispatch`
                state.add_fixed(f"{read.path}.registry", self._attribute(read, "registry"))
            return
        recorder.require_is(self._attribute(read, "__code__"))
        recorder.require_is(self._fixed_attribute(read, "__globals__"))
        uses = bytecode.uses(function.__code__)
        state.variables.update(uses.variables)
        state.attributes.update(uses.attributes)
        state.asks_for_types |= uses.asks_for_types
        read.can_be_replaced = True
        self._opened.append((read, uses))
        if uses.set_globals:
            state.watch(read, holders.Items(function.__globals__))

        self._open_closure(read, uses.variables)
        for name in uses.variables:
            if name not in function.__code__.co_freevars:
                self._open_global(read, name, uses.variables)
        for name in DEFAULTS:
            if getattr(function, name):
                state.add_child(read, (name,), f"{read.path}.{name}", self._attribute(read, name))
        for name in {
            part for each in uses.imports for part in (each, each.partition(".")[0])
        } & sys.modules.keys():
            if not is_library(name):
                state.add_fixed(name, recorder.constant(sys.modules[name]))
        if vars(function).keys() - {"__wrapped__"}:
            state.add_fixed(f"vars({read.path})", recorder.call(vars, read.register))

    def finish(self) -> None:
        state, recorder = self._state, self._recorder
        users = collections.Counter(name for _, uses in self._opened for name in uses.variables)
        for read, uses in self._opened:
            # A copy would set a global in a table of its own, which other functions would not see.
            read.can_be_replaced = all(users[name] <= 1 for name in uses.set_globals)
            if "getattr" in state.variables or "hasattr" in state.variables:
                recorder.require_equal(recorder.call(len, recorder.call(vars, read.register)))

    def open_reference(self, read: Read, kind: type) -> None:
        self._state.add_child(read, "", read.path, self._recorder.call(REFERENCES[kind], read.register))

    def open_cell(self, read: Read) -> None:
        self._state.watch(read, cell := holders.Cell(read.value))
        read.can_be_replaced = True
        if cell.before:
            self._state.add_child(
                read, "", read.path.removeprefix("&"), self._attribute(read, "cell_contents")
            )

    def open_wrapper(self, read: Read, kind: type) -> None:
        read.can_be_replaced = kind in (types.MethodType, functools.partial)
        for name in WRAPPERS[kind]:
            self._state.add_child(read, name, f"{read.path}.{name}", self._attribute(read, name))

    def open_built_in(self, read: Read) -> None:
        if isinstance(read.value.__self__, types.ModuleType | None):
            self.open_library_name(read)
            return
        self._recorder.require_equal(self._attribute(read, "__name__"))
        self._state.add_child(read, "__self__", f"{read.path}.__self__", self._attribute(read, "__self__"))

    def open_library_name(self, read: Read) -> None:
        self._recorder.require_is(read.register)
        self._state.from_libraries.append(read)
        read.can_be_replaced = True

    def open_decorated(self, read: Read) -> None:
        """A library's decorator, such as `jit` or `functools.cache`, leads to what it was given."""
        inner: Any = vars(read.value).get("__wrapped__") if holders.has_dict(read.value) else None
        if inner is None or (
            isinstance(inner, types.FunctionType) and is_library(inner.__globals__.get("__name__"))
        ):
            return
        self._state.add_child(read, "__wrapped__", read.path, self._attribute(read, "__wrapped__"))
        read.can_be_replaced = type(read.value).__module__.startswith(libraries.OURS)

    def _open_closure(self, read: Read, names: Names) -> None:
        state, recorder, cells = self._state, self._recorder, read.value.__code__.co_freevars
        closure = self._fixed_attribute(read, "__closure__") if cells else read.register
        for index, name in enumerate(cells):
            cell = holders.Cell(closure.value[index])
            if name == "__class__":  # for `super`, which finds only what the instance's class leads to
                continue
            if state.is_tally(names, name, cell.before.get("", 0)):
                state.watched.append((cell, Read(name, read.register)))
            elif closure.is_constant:
                state.add_child(read, index, f"&{name}", recorder.constant(cell.thing))
            else:
                state.add_child(read, index, f"&{name}", recorder.call(operator.getitem, closure, index))

    def _open_global(self, read: Read, name: str, names: Names) -> None:
        state, table = self._state, read.value.__globals__
        if name in CONVERSIONS and name not in table and names.is_only_called(name):
            state.reads.append(built_in := Read(name, self._recorder.constant(CONVERSIONS[name])))
            self.open_library_name(built_in)
            read.children[name] = built_in
        if name not in table or state.is_tally(names, name, table[name]):
            return
        if (id(table), name) not in self._globals:
            self._globals[id(table), name] = state.add(name, self._recorder.call(table.get, name, MISSING))
        read.children[name] = self._globals[id(table), name]

    def _attribute(self, read: Read, name: str) -> Register:
        return self._recorder.call(getattr, read.register, name)

    def _fixed_attribute(self, read: Read, name: str) -> Register:
        """One that cannot be set."""
        if read.register.is_constant:
            return self._recorder.constant(getattr(read.value, name))
        return self._attribute(read, name)
