"""The native function behind an operator, which takes a call that it has seen before straight to its entry.

Its key holds each argument's type, and a float's value or any other's address. Tuples and lists are opened,
one level deep. Arrays are only counted, since the entry looks at them.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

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


def define(unit: Unit) -> None:
    """An operator has a dict of `routes`, a Python `function`, and `learn`, which gives a route or None."""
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
        for _ in f.when(equal(route, capi.known(f, "None"))):
            capi.call(f, "Py_DecRef", route)
            self._leave(self._call("function"))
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
        """The owner keeps it alive."""
        found = capi.call(self.f, "PyObject_GetAttr", self.owner, capi.known(self.f, name))
        for _ in self.f.when(equal(found, 0)):
            self._leave(0)
        capi.call(self.f, "Py_DecRef", found)
        return found

    def _call(self, name: str) -> Value:
        function = self._attribute(name)
        return capi.call(self.f, "PyObject_Vectorcall", function, self.arguments, self.count, self.keywords)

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
                self._leave(self._call("function"))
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
        """A reference of our own, as another thread may drop the dict's."""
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
        key = capi.call(f, "PyBytes_FromStringAndSize", self.words, self.length.get() * WORD)
        route = f.variable(f.value(0, PTR))
        for _ in f.when(key.compare("ne", 0)):
            route.set(capi.call(f, "PyDict_GetItem", routes, key))
            capi.call(f, "Py_IncRef", route.get())
            for _ in f.when(equal(route.get(), 0)):
                route.set(self._call("learn"))
                for _ in f.when(route.get().compare("ne", 0)):
                    for _ in f.when(capi.call(f, "PyDict_SetItem", routes, key, route.get()) < 0):
                        capi.call(f, "Py_DecRef", route.get())
                        route.set(0)
            capi.call(f, "Py_DecRef", key)
        for _ in f.when(equal(route.get(), 0)):
            self._leave(0)
        return route.get()
