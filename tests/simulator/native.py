"""Makes a real shared library out of Python functions."""

import ctypes
import subprocess
import traceback

import numpy as np

from stratagemm.codegen import machine
from stratagemm.codegen.builder import Unit
from stratagemm.codegen.values import I64, PTR
from stratagemm.core import cpus

_TYPES = {"i": ctypes.c_int32, "l": ctypes.c_int64}
_kept = []


class Refusal(Exception):
    """Its argument is the status to return."""


def require(condition, status):
    if not condition:
        raise Refusal(status)


def callback(letters, function):
    """`letters` has an i or an l for each parameter of 32 or 64 bits."""

    def guarded(*arguments):
        try:
            return function(*arguments) or 0
        except Refusal as refusal:
            return refusal.args[0]
        except Exception:
            traceback.print_exc()
            return 999

    _kept.append(ctypes.CFUNCTYPE(ctypes.c_int64, *(_TYPES[letter] for letter in letters))(guarded))
    return ctypes.cast(_kept[-1], ctypes.c_void_p).value


def library(folder, name, functions):
    """`functions` maps each symbol to its letters and its Python function."""
    unit = Unit(cpus.host())
    for symbol, (letters, function) in functions.items():
        f = unit.function(symbol, I64, [I64] * len(letters))
        f.finish(f.call(I64, f.value(callback(letters, function)).cast("inttoptr", PTR), *f.parameters))
    (folder / f"{name}.o").write_bytes(machine.object_code(str(unit), cpus.host(), 1))
    subprocess.run(["ld", "-shared", "-soname", name, "-o", name, f"{name}.o"], cwd=folder, check=True)
    return str(folder / name)


def put(address, value, type=ctypes.c_int64):
    type.from_address(address).value = value


def read(address, dtype, count):
    return np.frombuffer((ctypes.c_char * (count * np.dtype(dtype).itemsize)).from_address(address), dtype)
