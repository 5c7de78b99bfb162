"""What generated code knows of CPython, NumPy and the C library: functions and struct layouts."""

import ctypes
import enum
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..codegen.builder import Function, Unit
from ..codegen.values import I32, I64, PTR, VOID, WORD, Index, Value

# All are in CPython's stable ABI, but for sched_yield, which is POSIX.
FUNCTIONS = {
    "PyBytes_AsString": PTR,
    "PyBytes_FromStringAndSize": PTR,
    "PyDict_GetItem": PTR,
    "PyDict_SetItem": I32,
    "PyEval_RestoreThread": VOID,
    "PyEval_SaveThread": PTR,
    "PyLong_FromLongLong": PTR,
    "PyObject_CallNoArgs": PTR,
    "PyObject_GetAttr": PTR,
    "PyObject_GetItem": PTR,
    "PyObject_Hash": I64,
    "PyObject_RichCompareBool": I32,
    "PyObject_Vectorcall": PTR,
    "PyThread_acquire_lock": I32,
    "PyThread_release_lock": VOID,
    "Py_DecRef": VOID,
    "Py_IncRef": VOID,
    "sched_yield": I32,
}
OBJECTS = {
    **{kind.__name__: kind for kind in (np.ndarray, tuple, str)},
    **{name: sys.intern(name) for name in ("out", "buffer", "routes", "missed")},
    "None": None,
    "()": (),
    "True": True,
}
_NAMES = [*FUNCTIONS, *OBJECTS]
TABLE = "addresses"  # filled in after loading, so that cached code holds no address

HEAD = object.__basicsize__  # the header of every object, which ends with its type
TUPLE_ITEMS = tuple.__basicsize__
ALIGNED, WRITEABLE, CONTIGUOUS = 0x100, 0x400, 0x3  # the last is in either order
LAYOUT = (HEAD, TUPLE_ITEMS)  # part of the cache key


class ArrayField(enum.IntEnum):
    """Words of `PyArrayObject` after the header. They are the same in every NumPy 1 and 2."""

    DATA, RANK, SHAPE, STRIDES, BASE, DTYPE, FLAGS = range(7)


def declare(unit: Unit) -> None:
    unit.reserve(TABLE, len(_NAMES) * WORD)


def fill(table: int, functions: Iterable[str], objects: Iterable[object] = ()) -> None:
    """Writes the addresses of functions that this process has loaded, and then of objects."""
    process = ctypes.CDLL(None)
    addresses: list[Any] = [
        *(ctypes.cast(process[name], ctypes.c_void_p).value for name in functions),
        *map(id, objects),
    ]
    (ctypes.c_void_p * len(addresses)).from_address(table)[:] = addresses


def known(f: Function, name: str) -> Value:
    return f.address_of(TABLE).word(_NAMES.index(name), PTR)


def call(f: Function, name: str, *arguments: Index) -> Value:
    return f.call(FUNCTIONS[name], known(f, name), *arguments)


def type_of(thing: Value) -> Value:
    return (thing + (HEAD - WORD)).load(PTR)


def is_a(thing: Value, type_name: str) -> Value:
    return type_of(thing).compare("eq", known(thing.function, type_name))


def tuple_size(items: Value) -> Value:
    return (items + HEAD).load()


def tuple_item(items: Value, index: Index) -> Value:
    return (items + TUPLE_ITEMS).word(index, PTR)


def field(named_tuple: Value, kind: Any, name: str) -> Value:
    return tuple_item(named_tuple, kind._fields.index(name))


def array_pointer(array: Value, field: ArrayField) -> Value:
    return (array + HEAD).word(field, PTR)


def array_int(array: Value, field: ArrayField) -> Value:
    return (array + HEAD).word(field, I32).cast("sext", I64)


def dtype_word(array: Value) -> Value:
    """The kind, letter, byte order and number of an array's dtype, which share one word."""
    return (array_pointer(array, ArrayField.DTYPE) + HEAD).word(1)
