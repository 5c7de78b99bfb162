"""Follows everything from a function and its arguments, until nothing new is found."""

import array
import types
from collections.abc import Mapping
from typing import Any, NamedTuple

from ....runtime.routes import Recorder, Register
from . import libraries
from .functions import REFERENCES, WRAPPERS, Functions
from .libraries import is_library
from .objects import Objects
from .reads import Read, State


class Found(NamedTuple):
    state: State
    function: Read
    arguments: list[Read]


def search(recorder: Recorder, function: Any, arguments: Mapping[str, Register]) -> Found:
    state = State(recorder)
    given = [state.add(name, register, is_argument=True) for name, register in arguments.items()]
    root = state.add(getattr(function, "__name__", "function"), recorder.constant(function))
    functions, objects = Functions(state), Objects(state)
    while state.unopened and not state.is_too_large:
        _open(state, functions, objects, state.unopened.popleft())
        if not state.unopened:
            objects.follow_attributes()
    functions.finish()
    objects.keep_instances_apart()
    state.is_guarded &= not state.is_too_large
    state.generators += filter(None, map(libraries.as_generator, libraries.global_generators()))
    return Found(state, root, given)


def _open(state: State, functions: Functions, objects: Objects, read: Read) -> None:
    value, kind = read.value, type(read.value)
    if kind is types.FunctionType:
        functions.open_function(read)
    elif kind is types.CellType:
        functions.open_cell(read)
    elif kind is types.BuiltinFunctionType:
        functions.open_built_in(read)
    elif wrapper := next((base for base in kind.__mro__ if base in WRAPPERS), None):
        functions.open_wrapper(read, wrapper)
    elif kind in REFERENCES:
        functions.open_reference(read, kind)
    elif isinstance(value, types.ModuleType):
        (functions.open_library_name if is_library(value.__name__) else objects.open_module)(read)
    elif isinstance(value, type):
        (functions.open_library_name if is_library(value.__module__) else objects.open_class)(read)
    elif generator := libraries.as_generator(value):
        state.generators.append(generator)
    elif kind in (bytearray, array.array, memoryview):
        state.recorder.require_equal(state.recorder.call(bytes, read.register))
    else:
        objects.open_instance(read)
        if is_library(kind.__module__):
            functions.open_decorated(read)
