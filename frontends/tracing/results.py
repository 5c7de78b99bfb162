"""From what a traced function gave and changed to its graph's outputs, and from a module's results back."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...core import arrays
from ...core.dlpack import Remote
from ...core.dtypes import Array
from ...core.errors import ArgumentError
from ...core.target import Target
from ...graph import pointwise
from ...lowering.module import Module
from ...runtime.routes import Register
from .. import eager
from . import numbers, trees
from .attempts import Traced

_WANTED = "a traced function must return a tensor, or tuples, lists and dicts of them"


class Results:
    """Adds the outputs: the tensors that the function gave, and then the inputs that it changed."""

    def __init__(self, traced: Traced, out: Register | None) -> None:
        self._traced, self._graph, self._recorder = traced, traced.graph, traced.graph.recorder
        if out:
            self._recorder.require_type(out)
        self._out = out if out and out.value is not None else None
        self._updated = {read: x for read, x in traced.inputs.items() if x.value is not x.initial}
        leaves = trees.leaves(traced.result)
        if not self._updated and all(leaf is None for leaf in leaves):
            raise ArgumentError(f"{_WANTED}, or change one in place; got {traced.result!r}")
        self._others = [*map(self._other_source, leaves)]  # None for each tensor
        for leaf, source in zip(leaves, self._others, strict=True):
            if source is None:
                self._add_output(leaf)
        self._tensors = len(self._graph.outputs)
        for read, tracer in self._updated.items():
            self._graph.output(f"new {read.path}", tracer.value)

        needed = {
            *self._graph.live_nodes(),
            *(x.initial for read, x in traced.inputs.items() if read.is_argument),
        }
        self._graph.inputs = {name: value for name, value in self._graph.inputs.items() if value in needed}
        self._used = [read for read, tracer in traced.inputs.items() if tracer.initial in needed]

    def _other_source(self, leaf: Any) -> Register | None:
        """For a leaf of the result that the module need not compute."""
        if numbers.is_stand_in(leaf):
            register: Register = leaf.register
            return register
        if leaf is None or type(leaf) in (bool, int, float, complex, str):
            return self._recorder.constant(leaf)
        originals = (read.register for read, tracer in self._updated.items() if leaf is tracer)
        return None if self._out else next(originals, None)

    def _add_output(self, leaf: Any) -> None:
        if not hasattr(leaf, "__array__"):
            raise ArgumentError(f"{_WANTED}; got {leaf!r}")
        name = "result" if leaf is self._traced.result else f"result{len(self._graph.outputs)}"
        self._graph.output(name, self._graph.lift(leaf))

    def record(self, module: Module | None, constants: Sequence[Array]) -> Register:
        """Makes the rest of the call. There is no module if there is no output."""
        recorder, traced = self._recorder, self._traced
        if self._graph.has_writes:  # what they reach may depend on the strides
            for read in traced.inputs:
                recorder.require_equal(recorder.call(getattr, read.plain, "strides"))
        found = recorder.constant(()) if module is None else self._run(module, constants)
        if not self._out and any(x.is_argument and type(x.value) is not np.ndarray for x in traced.inputs):
            found = recorder.call(arrays.for_sharing, found)

        shape = trees.mapped(lambda _: None, traced.result)
        as_a_module_gives = (None,) * self._tensors if self._tensors > 1 else None
        if self._tensors and type(shape) is type(as_a_module_gives) and shape == as_a_module_gives:
            return found
        are_tensors = [source is None for source in self._others]
        return recorder.call(
            functools.partial(_assembled, shape, are_tensors), found, *filter(None, self._others)
        )

    def _run(self, module: Module, constants: Sequence[Array]) -> Register:
        graph, recorder = self._graph, self._recorder
        inputs = [*(graph.sources[value] for value in graph.inputs.values()), *map(recorder.hold, constants)]
        recorder.constant(module)  # the cache of modules does not keep it
        if not self._updated:
            return recorder.call(module.__call__, *inputs, **({"out": self._out} if self._out else {}))
        reads = list(dict.fromkeys([*self._updated, *self._used, *self._traced.constants]))
        update = Update(module, [read.path for read in reads], len(self._updated), self._tensors)
        return recorder.call(update, self._out, *(read.plain for read in reads), *inputs)


def _assembled(shape: Any, are_tensors: Sequence[bool], found: Any, *others: Any) -> Any:
    tensors, rest = iter(found if type(found) is tuple else (found,)), iter(others)
    return trees.filled(shape, [next(tensors if is_tensor else rest) for is_tensor in are_tensors])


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
                    raise ArgumentError(
                        f"the function changes {names[index]} in place, and {name} shares its memory. "
                        "Pass a copy of one of them"
                    )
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
        eager.entry(pointwise.cast, on, eager.ARRAY, target.dtype)(source, out=target)
    else:
        target[...] = source
