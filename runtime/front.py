"""The native functions behind operators and traced functions, which follow the routes of a `CallCache`.

A route checks all that it needs, so a call's key only narrows the search.
"""

from collections.abc import Callable

from ..codegen.builder import Function, Unit
from ..codegen.values import BOOL, I32, I64, PTR, WORD, Index, Value, choose, equal
from . import capi
from .capi import ArrayField
from .routes import Header, Kind, Route

BY_TEXT, BY_SHAPES = "front_by_text", "front_by_shapes"
_FOLLOW = "follow"
_EQUAL = 2  # Py_EQ


def define(unit: Unit) -> None:
    Following(unit.function(_FOLLOW, PTR, [PTR, PTR, I64, PTR], public=False)).emit()
    _front(unit.function(BY_TEXT, PTR, [PTR, PTR, I64, PTR]), _text_key)
    _front(unit.function(BY_SHAPES, PTR, [PTR, PTR, I64, PTR]), _shapes_key)


def _text_key(f: Function, arguments: Value, count: Value) -> Value:
    """The hash of a first argument that is a string, as `einsum`'s is."""
    key = f.variable(0)
    for _ in f.when(count > 0):
        for _ in f.when(capi.is_a(first := arguments.word(0, PTR), "str")):
            key.set(capi.call(f, "PyObject_Hash", first))
    return key.get()


def _shapes_key(f: Function, arguments: Value, count: Value) -> Value:
    key = f.variable(0)
    for index in f.range(count):
        for _ in f.when(capi.is_a(array := arguments.word(index, PTR), "ndarray")):
            for axis in f.range(capi.array_int(array, ArrayField.RANK)):
                key.set(key.get() * 31 + capi.array_pointer(array, ArrayField.SHAPE).word(axis))
    return key.get()


def _front(f: Function, key_of: Callable[[Function, Value, Value], Value]) -> None:
    owner, arguments, flagged_count, keywords = f.parameters
    count = flagged_count & 2**63 - 1

    def checked(result: Value, *references: Value) -> Value:
        for _ in f.when(equal(result, 0)):
            _finish(f, result, *references)
        return result

    key = checked(capi.call(f, "PyLong_FromLongLong", key_of(f, arguments, count)))
    table = checked(capi.call(f, "PyObject_GetAttr", owner, capi.known(f, "routes")), key)
    routes = capi.call(f, "PyDict_GetItem", table, key)  # the table never changes, so it keeps them
    for _ in f.when(routes.compare("ne", 0)):
        for index in f.range(capi.tuple_size(routes)):
            route = capi.tuple_item(routes, index)
            result = f.call(PTR, _FOLLOW, route, arguments, count, keywords)
            for _ in f.when(result.compare("ne", route)):
                _finish(f, result, table, key)
    capi.call(f, "Py_DecRef", table)
    missed = checked(capi.call(f, "PyObject_GetAttr", owner, capi.known(f, "missed")), key)
    (slot := f.stack(WORD)).store(key)
    learn = checked(capi.call(f, "PyObject_Vectorcall", missed, slot, 1, f.value(0, PTR)), missed, key)
    _finish(f, capi.call(f, "PyObject_Vectorcall", learn, arguments, count, keywords), learn, missed, key)


def _finish(f: Function, result: Index, *references: Value) -> None:
    for reference in references:
        capi.call(f, "Py_DecRef", reference)
    f.finish(result)


class Following:
    """Gives the route's result, null with an exception, or the route itself if a check fails."""

    def __init__(self, f: Function) -> None:
        self.f = f
        self.route, self.arguments, self.count, self.keywords = f.parameters
        self.words = capi.array_pointer(capi.field(self.route, Route, "words"), ArrayField.DATA)
        self.constants = capi.field(self.route, Route, "constants")

    def emit(self) -> None:
        f, words = self.f, self.words
        self.given = self._check_signature()
        registers = words.word(Header.REGISTERS)
        self.registers = f.emit(PTR, f"alloca ptr, {registers + words.word(Header.MOST_OPERANDS)}")
        self.passed = self.registers + registers * WORD
        for index in f.range(self.given):
            (self.registers + index * WORD).store(self.arguments.word(index, PTR))
        self.filled = f.variable(self.given)
        self.outcome = f.variable(self.route)

        position = f.variable(int(Header.INSTRUCTIONS))
        going = f.variable(f.value(1, BOOL))
        for _ in f.repeat(lambda: going.get() & (position.get() < words.word(Header.LENGTH))):
            instruction = words + position.get() * WORD
            first, second = (self._operand(instruction, index) for index in (0, 1))
            actions: dict[Kind, Callable[[], Index]] = {
                Kind.HAS_TYPE: lambda: equal(capi.type_of(first), second),
                Kind.CALL: lambda: self._call(first, second, instruction),
                Kind.IS_SAME: lambda: self._is_same(first, second, self._operand(instruction, 2)),
                Kind.HAS_LAYOUT: lambda: _has_dtype(first, second) & self._has_shape(first, second),
                Kind.HAS_DTYPE: lambda: _has_dtype(first, second),
            }
            tests = [equal(instruction.word(0), int(kind)) for kind in actions]
            for case in f.cases(*tests[:-1]):
                going.set([*actions.values()][case]())
            position.set(position.get() + instruction.word(1))

        for _ in f.when(going.get()):
            self.filled.set(self.filled.get() - 1)
            self.outcome.set(self.registers.word(self.filled.get(), PTR))
        for index in f.range(self.given, self.filled.get()):
            capi.call(f, "Py_DecRef", self.registers.word(index, PTR))
        f.finish(self.outcome.get())

    def _check_signature(self) -> Value:
        """Gives the number of arguments, by position and by name."""
        f = self.f
        wanted = capi.field(self.route, Route, "keywords")
        names = choose(equal(self.keywords, 0), capi.known(f, "()"), self.keywords)
        named = capi.tuple_size(names)
        counts_fit = self.count.compare("eq", self.words.word(Header.POSITIONAL))
        for _ in f.when(~(counts_fit & named.compare("eq", capi.tuple_size(wanted)))):
            f.finish(self.route)
        for index in f.range(named):
            name, other = capi.tuple_item(names, index), capi.tuple_item(wanted, index)
            for _ in f.when(name.compare("ne", other)):
                for _ in f.when(
                    capi.call(f, "PyObject_RichCompareBool", name, other, f.value(_EQUAL, I32)) < 1
                ):
                    f.finish(self.route)
        return self.count + named

    def _operand(self, instruction: Value, index: Index) -> Value:
        word = instruction.word(2 + index)
        constant = self.constants + capi.TUPLE_ITEMS + ~word * WORD
        return choose(word < 0, constant, self.registers + word * WORD).load(PTR)

    def _vectorcall(self, function: Value, count: Index, names: Value) -> Value:
        result = capi.call(self.f, "PyObject_Vectorcall", function, self.passed, count, names)
        self.outcome.set(choose(equal(result, 0), result, self.route))
        return result

    def _call(self, function: Value, names: Value, instruction: Value) -> Value:
        f = self.f
        count = instruction.word(1) - 4
        for index in f.range(count):
            (self.passed + index * WORD).store(self._operand(instruction, 2 + index))
        unnamed = names.compare("eq", capi.known(f, "None"))
        positional = count - capi.tuple_size(choose(unnamed, capi.known(f, "()"), names))
        result = self._vectorcall(function, positional, choose(~unnamed, names, 0))
        for _ in f.when(result.compare("ne", 0)):
            (self.registers + self.filled.get() * WORD).store(result)
            self.filled.set(self.filled.get() + 1)
        return result.compare("ne", 0)

    def _is_same(self, value: Value, other: Value, same: Value) -> Value:
        f = self.f
        found = f.variable(value.compare("eq", other))
        for _ in f.when(~found.get() & same.compare("ne", capi.known(f, "None"))):
            self.passed.store(value)
            (self.passed + WORD).store(other)
            answer = self._vectorcall(same, 2, f.value(0, PTR))
            found.set(answer.compare("eq", capi.known(f, "True")))
            capi.call(f, "Py_DecRef", answer)
        return found.get()

    def _has_shape(self, array: Value, like: Value) -> Value:
        f, rank = self.f, capi.array_int(like, ArrayField.RANK)
        fits = f.variable(rank.compare("eq", capi.array_int(array, ArrayField.RANK)))
        for axis in f.range(choose(fits.get(), rank, 0)):
            size, wanted = (capi.array_pointer(x, ArrayField.SHAPE).word(axis) for x in (array, like))
            fits.set(fits.get() & size.compare("eq", wanted))
        return fits.get()


def _has_dtype(array: Value, like: Value) -> Value:
    return capi.dtype_word(array).compare("eq", capi.dtype_word(like))
