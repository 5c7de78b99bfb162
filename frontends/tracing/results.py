"""From what a traced function gave and changed to its graph's outputs, and from a module's results back."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...core import arrays
from ...core.dlpack import Remote
from ...core.dtypes import Array
from ...core.errors import ArgumentError
from ...core.target import Target
from ...graph.ops import pointwise
from ...lowering.module import Module
from ...runtime.routes import Register
from ..eager import entries
from . import numbers, trees
from .attempts import Traced
from .effects import sharing_memory
from .state.holders import MISSING
from .state.reads import Read
from .tracers import Tracer

_WANTED = "a traced function must return a tensor, or tuples, lists and dicts of them"
_ATOMS = (type(None), bool, int, float, complex, str)


class Output(NamedTuple):
    position: int
    is_scalar: bool = False

    def among(self, tensors: Sequence[Any]) -> Any:
        return tensors[self.position][()] if self.is_scalar else tensors[self.position]


Source = Output | Register  # of a leaf of the result, or of a stored value


class Results:
    """Adds the outputs: the tensors that the function gave or stored, and then the inputs that it changed."""

    def __init__(self, traced: Traced, out: Register | None) -> None:
        self._traced, self._graph, self._recorder = traced, traced.graph, traced.graph.recorder
        self.is_reusable = traced.is_reusable
        if out:
            self._recorder.require_type(out)
        self._out = out if out and out.value is not None else None
        self._updated = {read: x for read, x in traced.inputs.items() if x.value is not x.initial}
        self._stores = [store for store in traced.stores if not store.is_tally]
        returned = trees.leaves(traced.result)
        if not (self._updated or self._stores) and all(leaf is None for leaf in returned):
            raise ArgumentError(f"{_WANTED}, or change one in place; got {traced.result!r}")

        self._outputs: dict[int, int] = {}  # each tensor's position, by its id
        self._sources = [*map(self._returned, returned)]
        count = len(self._graph.outputs)
        self._sources += map(self._stored, trees.leaves([store.value for store in self._stores]))
        self._tensors = len(self._graph.outputs)
        self._recorder.is_finished = True
        if self._out and self._tensors > count:
            raise ArgumentError("out= is for a function that stores no array but those that it returns")
        for read, tracer in self._updated.items():
            self._graph.output(f"new {read.path}", tracer.value)

        arguments = (tracer.initial for read, tracer in traced.inputs.items() if read.is_argument)
        needed = {*self._graph.live_nodes(), *arguments}
        self._graph.inputs = {name: value for name, value in self._graph.inputs.items() if value in needed}
        self._used = [read for read, tracer in traced.inputs.items() if tracer.initial in needed]

    def _returned(self, leaf: Any) -> Source:
        if numbers.is_stand_in(leaf) or type(leaf) in _ATOMS:
            return self._register(leaf)
        for read, tracer in self._updated.items():
            if leaf is tracer and not self._out:
                return read.register
        if not hasattr(leaf, "__array__"):
            raise ArgumentError(f"{_WANTED}; got {leaf!r}")
        return Output(self._add_output(leaf))

    def _stored(self, leaf: Any) -> Source:
        if type(leaf) is Tracer:
            position = self._outputs[id(leaf)] if id(leaf) in self._outputs else self._add_output(leaf)
            return Output(position, is_scalar=leaf.immutable and not leaf.ndim)
        if isinstance(leaf, Read):
            return leaf.register
        # Each call would make any other object anew.
        self.is_reusable &= numbers.can_change(numbers.peek(leaf)) or type(leaf) in _ATOMS or leaf is MISSING
        return self._register(leaf)

    def _register(self, leaf: Any) -> Register:
        register: Register = (
            leaf.register if numbers.is_changing(leaf) else self._recorder.constant(numbers.peek(leaf))
        )
        return register

    def _add_output(self, leaf: Any) -> int:
        position = self._outputs[id(leaf)] = len(self._graph.outputs)
        self._graph.output(
            "result" if leaf is self._traced.result else f"result{position}", self._graph.lift(leaf)
        )
        return position

    def record(self, module: Module | None, constants: Sequence[Array]) -> Register:
        """Makes the rest of the call. There is no module if there is no output."""
        recorder, traced = self._recorder, self._traced
        if self._graph.has_writes:  # what they reach may depend on the strides
            for read in traced.inputs:
                recorder.require_equal(recorder.call(getattr, read.plain, "strides"))
        found = recorder.constant(()) if module is None else self._run(module, constants)
        if not self._out and any(x.is_argument and type(x.value) is not np.ndarray for x in traced.inputs):
            found = recorder.call(arrays.for_sharing, found)
        for store in traced.stores:
            if store.is_tally:
                store.put(store.thing.value, store.key, store.value)

        shape = trees.mapped(lambda _: None, traced.result)
        as_a_module_gives = (None,) * self._tensors if self._tensors > 1 else None
        is_as_found = self._tensors and type(shape) is type(as_a_module_gives) and shape == as_a_module_gives
        if is_as_found and not self._stores:
            return found
        outputs = [source if isinstance(source, Output) else None for source in self._sources]
        shapes = [shape, *(trees.mapped(lambda _: None, store.value) for store in self._stores)]
        others = (source for source in self._sources if isinstance(source, Register))
        values = recorder.call(functools.partial(_assembled, shapes, outputs), found, *others)
        for position, store in enumerate(self._stores, 1):
            recorder.call(
                store.put, store.thing, store.key, recorder.call(operator.getitem, values, position)
            )
        return recorder.call(operator.getitem, values, 0)

    def _run(self, module: Module, constants: Sequence[Array]) -> Register:
        graph, recorder = self._graph, self._recorder
        inputs = [*(graph.sources[value] for value in graph.inputs.values()), *map(recorder.hold, constants)]
        recorder.constant(module)  # the cache of modules does not keep it
        if not self._updated:
            return recorder.call(module.__call__, *inputs, **({"out": self._out} if self._out else {}))
        reads = list(dict.fromkeys([*self._updated, *self._used, *self._traced.constants]))
        update = Update(module, [read.path for read in reads], len(self._updated), self._tensors)
        return recorder.call(update, self._out, *(read.plain for read in reads), *inputs)


def _assembled(shapes: list[Any], outputs: Sequence[Output | None], found: Any, *others: Any) -> Any:
    """The result, and then each value to be stored."""
    tensors, rest = found if type(found) is tuple else (found,), iter(others)
    return trees.filled(
        shapes, [next(rest) if output is None else output.among(tensors) for output in outputs]
    )


class Update:
    """Calls a module whose last outputs are the new values of some arrays."""

    def __init__(self, module: Module, names: list[str], updated: int, results: int) -> None:
        """The names are those of all the arrays that the function could read, the updated ones first."""
        self._module, self._names, self._updated, self._results = module, names, updated, results

    def __call__(self, out: Any, *given: Array) -> Any:
        names, module = self._names, self._module
        reached, inputs = given[: len(names)], given[len(names) :]
        targets = reached[: self._updated]
        for index, target in enumerate(targets):
            if not target.flags.writeable:
                raise ArgumentError(f"the function changes {names[index]} in place, and it is read-only")
            for name, other in zip(names[index + 1 :], reached[index + 1 :], strict=True):
                if np.may_share_memory(target, other) and np.shares_memory(target, other):
                    raise sharing_memory(names[index], name)
        if out is not None or not self._results:
            outputs = (*(() if out is None else out if isinstance(out, tuple | list) else (out,)), *targets)
            module(*inputs, out=outputs if len(outputs) > 1 else outputs[0])
            found = outputs
        else:
            found = module(*inputs)
            for target, value in zip(targets, found[self._results :], strict=True):
                _copy(value, target, module.target)
        return found[0] if self._results == 1 else found[: self._results]


def _copy(source: Any, target: Array, on: Target) -> None:
    if isinstance(target, Remote):
        entries.entry(pointwise.cast, on, entries.ARRAY, target.dtype)(source, out=target)
    else:
        target[...] = source
