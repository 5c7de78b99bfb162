"""The Python side of the native entry: keeps its programs, and handles every call that it passes on."""

import functools
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..core import arrays
from ..core.dtypes import Array
from ..core.errors import ArgumentError
from . import native, workers
from .entry import MAX_ARRAYS, Hooks
from .program import Header, Program

MAX_PROGRAMS = 4096

_all: weakref.WeakValueDictionary[int, Dispatcher] = weakref.WeakValueDictionary()


def forget_programs() -> None:
    """Programs are made for one thread count, pool and strategy table. Call this when any changes."""
    for reference in _all.valuerefs():  # a snapshot, as other threads may be adding some
        if dispatcher := reference():
            dispatcher.programs.clear()


os.register_at_fork(after_in_child=forget_programs)


class Signature:
    """Reads the arguments of a function with these inputs and outputs."""

    def __init__(self, input_names: Sequence[str], output_count: int) -> None:
        self.input_names, self.output_count = input_names, output_count

    def viewed(
        self, positional: tuple[Any, ...], named: dict[str, Any], out: Any, anywhere: bool = False
    ) -> tuple[list[Array], list[Array] | None]:
        given, things = self.outputs(out), zip(self.inputs(positional, named), self.input_names, strict=True)
        inputs = [arrays.view(thing, f"input {name!r}", anywhere) for thing, name in things]
        outputs = None if given is None else [arrays.writable_view(thing, "out", anywhere) for thing in given]
        for index, output in enumerate(outputs or ()):
            if any(np.shares_memory(output, other) for other in (outputs or ())[:index]):
                raise ArgumentError("two of the arrays in out share memory")
        return inputs, outputs

    def returned(self, out: Any) -> Any:
        return tuple(out) if self.output_count > 1 else out[0] if isinstance(out, tuple | list) else out

    def inputs(self, positional: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
        names = self.input_names
        if len(positional) > len(names):
            raise ArgumentError(f"expected {len(names)} inputs ({', '.join(names)}), got {len(positional)}")
        rest = names[len(positional) :]
        for name in named:
            if name not in rest:
                problem = "was given twice" if name in names else f"is not one of {', '.join(names)}"
                raise ArgumentError(f"input {name!r} {problem}")
        if missing := [name for name in rest if name not in named]:
            raise ArgumentError(f"missing input {', '.join(map(repr, missing))}")
        return (*positional, *(named[name] for name in rest))

    def outputs(self, out: Any) -> Sequence[Any] | None:
        if out is None:
            return None
        outputs = out if isinstance(out, tuple | list) else (out,)
        if len(outputs) != self.output_count:
            wanted = "one array" if self.output_count == 1 else f"a tuple of {self.output_count} arrays"
            raise ArgumentError(f"out must be {wanted}, got {len(outputs)}")
        return outputs


class Dispatcher(Signature, ABC):
    """Makes a function's programs, one for each layout of arrays."""

    def __init__(self, input_names: Sequence[str], output_count: int) -> None:
        if len(input_names) + output_count > MAX_ARRAYS:
            raise ArgumentError(f"a call takes at most {MAX_ARRAYS} inputs and outputs")
        super().__init__(input_names, output_count)
        self.programs: dict[bytes, Program | None] = {}  # by the layout of their arrays
        _all[id(self)] = self

    @abstractmethod
    def check(self, inputs: Sequence[Array], outputs: Sequence[Array] | None) -> object:
        """Raises unless the arrays have shapes and dtypes that fit."""

    @abstractmethod
    def build(self, inputs: Sequence[Array], outputs: Sequence[Array] | None, hot: bool) -> Program:
        """Checks the arrays too. `hot` says that an earlier program for them has served its calls."""

    def results_apart(
        self, entry: Callable[..., Any], inputs: Sequence[Array], outputs: Sequence[Array]
    ) -> Sequence[Array]:
        """What the outputs are to hold, for when they cannot be written in place."""
        results = entry(*inputs)
        return list(results) if self.output_count > 1 else [results]

    def new_entry(self) -> Callable[..., Any]:
        """The entry keeps this object alive, and not the other way round, so both go as soon as it does."""
        promote = functools.partial(self.prepare, hot=True)
        hooks = Hooks(self.programs, self.programs.get, self.prepare, promote, self._convert)
        entry = native.runtime().new_entry(hooks)
        self._entry = weakref.ref(entry)
        return entry

    def prepare(self, *inputs: Array, out: Any = None, hot: bool = False) -> Program | None:
        inputs, outputs = self.inputs(inputs, {}), self.outputs(out)
        if len(self.programs) >= MAX_PROGRAMS:
            for oldest in list(self.programs)[: MAX_PROGRAMS // 4]:
                self.programs.pop(oldest, None)
        if isinstance(out, tuple) and self.output_count == 1:
            return None
        if not (all(map(arrays.is_plain, inputs)) and all(map(arrays.takes_results, outputs or ()))):
            return None
        program = self.build(inputs, outputs, hot)
        workers.start(int(program.words[Header.THREADS]) - 1)
        return program

    def _convert(self, /, *positional: Any, out: Any = None, **named: Any) -> Any:
        entry, (inputs, outputs) = self._entry(), self.viewed(positional, named, out)
        assert entry is not None, "only the entry calls this"
        if not all(map(arrays.is_plain, inputs)):
            self.check(inputs, outputs)  # before any copy is made
            inputs = [arrays.plain(array) for array in inputs]
        if outputs is None:
            shared = any(map(arrays.is_foreign, (*positional, *named.values())))
            return arrays.for_sharing(entry(*inputs)) if shared else entry(*inputs)
        apart = not any(
            np.may_share_memory(output, other)
            for index, output in enumerate(outputs)
            for other in (*inputs, *outputs[:index])
        )
        if apart and all(map(arrays.takes_results, outputs)):
            entry(*inputs, out=tuple(outputs) if self.output_count > 1 else outputs[0])
        else:
            self.check(inputs, outputs)
            for output, result in zip(outputs, self.results_apart(entry, inputs, outputs), strict=True):
                output[...] = result
        return self.returned(out)
