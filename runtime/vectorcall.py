"""Objects whose calls go straight to native code. A class statement cannot make them."""

import ctypes
from ctypes import c_char_p, c_int, c_ssize_t, c_uint, c_void_p
from typing import cast

from ..codegen.values import WORD
from .native import keep_for_ever, python_api

# From CPython's stable ABI.
_BASE_TYPE, _HAVE_VECTORCALL = 1 << 10, 1 << 11
_CALL_SLOT, _MEMBERS_SLOT, _SSIZE_MEMBER, _READ_ONLY = 50, 72, 19, 1


class _Member(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("type", c_int),
        ("offset", c_ssize_t),
        ("flags", c_int),
        ("doc", c_char_p),
    )


class _Slot(ctypes.Structure):
    _fields_ = (("slot", c_int), ("value", c_void_p))


class _Specification(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("size", c_int),
        ("item_size", c_int),
        ("flags", c_uint),
        ("slots", ctypes.POINTER(_Slot)),
    )


def redirectable[Class: type](base: Class) -> Class:
    """The class with one more word in each object, which `redirect` must fill before any call."""
    members = (_Member * 2)(_Member(b"__vectorcalloffset__", _SSIZE_MEMBER, base.__basicsize__, _READ_ONLY))
    values = {_MEMBERS_SLOT: members, _CALL_SLOT: ctypes.pythonapi.PyVectorcall_Call}
    slots = (_Slot * 3)(*(_Slot(slot, ctypes.cast(value, c_void_p)) for slot, value in values.items()))
    name, flags = f"{base.__module__}.{base.__name__}".encode(), _BASE_TYPE | _HAVE_VECTORCALL
    specification = _Specification(name, base.__basicsize__ + WORD, 0, flags, slots)
    keep_for_ever(specification)
    make = python_api("PyType_FromSpecWithBases", ctypes.py_object, c_void_p, ctypes.py_object)
    return cast(Class, make(ctypes.addressof(specification), (base,)))


def redirect(thing: object, address: int) -> None:
    """To a function of the object, its arguments, their count with a flag in the top bit, and any names."""
    c_void_p.from_address(id(thing) + type(thing).__basicsize__ - WORD).value = address
