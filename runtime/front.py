"""The native function behind an operator, which takes a call that it has seen before straight to its entry.

Its key holds each argument's type, and a float's value or any other's address. Tuples and lists are opened,
one level deep. Arrays are only counted, since the entry looks at them.
"""

import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..codegen.builder import Function, Unit
from ..codegen.values import I64, PTR, WORD, Index, Value, equal, select
from . import capi

FRONT = "front"
MOST_THINGS = 32  # arguments and their items
_KEY_WORDS = 1 + 3 * MOST_THINGS


class Route(NamedTuple):
    entry: Any
    passed: tuple[Any, ...]  # its inputs and then `out`. An int is the number of one of the call's arrays
    keeps: object  # all that the key has the address of


def key(count: int, names: Sequence[str], arguments: Sequence[Any]) -> bytes:
    """As the native code makes it. The first `count` arguments are positional."""
    words = [count]
    for position, argument in enumerate(arguments):
        opened = type(argument) in (tuple, list)
        words += [id(names[position - count])] if position >= count else []
        words += [id(type(argument)), len(argument)] if opened else []
        for thing in argument if opened else [argument]:
            word = struct.unpack("Q", struct.pack("d", thing))[0] if type(thing) is float else id(thing)
            words += [id(type(thing)), word][: 1 + (type(thing) is not np.ndarray)]
    return struct.pack(f"{len(words)}Q", *words)


def define(unit: Unit) -> None:
    """An operator has a dict of `routes`, and a Python `function`. `learn` takes the calls with new keys."""
    Front(unit.function(FRONT, PTR, [PTR, PTR, I64, PTR])).emit()


class Front:
    def __init__(self, f: Function) -> None:
        self.f = f
        self.owner, self.arguments, flagged_count, self.keywords = f.parameters
        self.count = flagged_count & 2**63 - 1
        self.words, self.length = f.stack(_KEY_WORDS * WORD), f.variable(0)
        self.arrays, self.array_count = f.stack(MOST_THINGS * WORD), f.variable(0)

    def emit(self) -> None:
        f, route = self.f, self._find_route()
        for case in f.cases(equal(route, 0), equal(route, capi.known(f, "None"))):
            if case < 2:
                self._pass_on(("learn", "function")[case])
        capi.call(f, "Py_IncRef", route)  # another thread may drop the dict's reference
        passed, stack = capi.field(route, Route, "passed"), f.stack(2 * MOST_THINGS * WORD)
        count = capi.tuple_size(passed)
        for index in f.range(count):
            item = f.variable(capi.tuple_item(passed, index))
            for _ in f.when(capi.is_a(item.get(), "int")):
                item.set(self.arrays.word(capi.call(f, "PyLong_AsLongLong", item.get()), PTR))
            (stack + index * WORD).store(item.get())
        entry = capi.field(route, Route, "entry")
        result = capi.call(f, "PyObject_Vectorcall", entry, stack, count - 1, capi.known(f, "(out,)"))
        capi.call(f, "Py_DecRef", route)
        self._leave(result)

    def _attribute(self, name: str) -> Value:
        found = capi.call(self.f, "PyObject_GetAttr", self.owner, capi.known(self.f, name))
        for _ in self.f.when(equal(found, 0)):
            self._leave(0)
        return found

    def _pass_on(self, name: str) -> None:
        function = self._attribute(name)
        result = capi.call(self.f, "PyObject_Vectorcall", function, self.arguments, self.count, self.keywords)
        capi.call(self.f, "Py_DecRef", function)
        self._leave(result)

    def _leave(self, result: Index) -> None:
        for index in self.f.range(self.array_count.get()):
            capi.call(self.f, "Py_DecRef", self.arrays.word(index, PTR))
        self.f.finish(result)

    def _put(self, word: Index) -> None:
        (self.words + self.length.get() * WORD).store(word)
        self.length.set(self.length.get() + 1)

    def _things(self) -> Iterator[Value]:
        f, named = self.f, self.f.variable(0)
        for _ in f.when(self.keywords.compare("ne", 0)):
            named.set(capi.tuple_size(self.keywords))
        self._put(self.count)
        seen = f.variable(0)
        for index in f.range(self.count + named.get()):
            argument = self.arguments.word(index, PTR)
            in_list, in_tuple = capi.is_a(argument, "list"), capi.is_a(argument, "tuple")
            items = f.variable(0)
            for _ in f.when(in_list | in_tuple):
                items.set(capi.tuple_size(argument))  # a list keeps its size in the same place
            seen.set(seen.get() + 1 + items.get())
            for _ in f.when(seen.get() > MOST_THINGS):
                self._pass_on("function")
            for _ in f.when(index >= self.count):
                self._put(capi.tuple_item(self.keywords, index - self.count))
            for _ in f.when(in_list | in_tuple):
                self._put(capi.type_of(argument))
                self._put(items.get())
            for position in f.range(select(in_list | in_tuple, items.get(), 1)):
                thing = f.variable(argument)
                for _ in f.when(in_tuple):
                    thing.set(capi.tuple_item(argument, position))
                for _ in f.when(in_list):
                    thing.set(capi.call(f, "PyList_GetItem", argument, position))
                yield thing.get()

    def _find_route(self) -> Value:
        f = self.f
        for thing in self._things():
            self._put(capi.type_of(thing))
            for case in f.cases(capi.is_a(thing, "ndarray"), capi.is_a(thing, "float")):
                if case == 0:
                    capi.call(f, "Py_IncRef", thing)  # another thread may take it out of its list
                    (self.arrays + self.array_count.get() * WORD).store(thing)
                    self.array_count.set(self.array_count.get() + 1)
                else:
                    self._put(capi.call(f, "PyFloat_AsDouble", thing) if case == 1 else thing)
        routes = self._attribute("routes")
        capi.call(f, "Py_DecRef", routes)  # the operator keeps it
        words = capi.call(f, "PyBytes_FromStringAndSize", self.words, self.length.get() * WORD)
        for _ in f.when(equal(words, 0)):
            self._leave(0)
        route = capi.call(f, "PyDict_GetItem", routes, words)
        capi.call(f, "Py_DecRef", words)
        return route
