"""Traces a function of arrays into a graph."""

import functools
import operator
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, overload

import numpy as np

from ..core import arrays
from ..core.dlpack import Remote
from ..core.dtypes import Array
from ..core.errors import ArgumentError
from ..core.packing import PackedWeights
from ..core.target import Target, TargetLike
from ..graph.ir import Graph
from ..graph.value import Value
from ..lowering.explaining import explain_sizes
from ..lowering.module import Module, compile
from ..lowering.planner import Planner
from ..runtime.dispatcher import Programs
from ..runtime.program import Program
from ..strategy.explanation import Explanation
from .keys import key_of

MOST_MODULES = 256
_ARRAYS = (np.ndarray, Remote)
_STATIC = (
    bool,
    int,
    float,
    complex,
    str,
    type(None),
    tuple,
    type,
    np.dtype,
    np.integer,
    np.bool_,
    PackedWeights,
)
# Each with what turns its result into the function's kind of result.
Modules = dict[Hashable, tuple[Module, Callable[[Any], Any]]]


class Jitted:
    """A function that is traced and compiled once for each set of shapes, dtypes and other arguments."""

    # As for a module, the native entry sits in the slot.
    __slots__ = ("__call__", "__dict__", "__weakref__")
    __call__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any], target: TargetLike, tune: bool = False) -> None:
        if not callable(function):
            raise ArgumentError(f"jit takes a function, got {function!r}")
        functools.update_wrapper(self, function, updated=())
        self._traces = traces = Traces(function, Target.parse(target), tune, {})
        self._instances: dict[int, Modules] = {}
        self._as_epilogue: Callable[..., Any] | None = None  # where grouped products keep their traces
        self.__call__ = (
            traces.call
            if traces.target.cpu.is_gpu
            else functools.partial(_first_call, weakref.ref(self), traces)
        )

    def __get__(self, instance: Any, owner: object = None) -> Any:
        """As a method, each instance has traces of its own, since they hold its attributes as constants."""
        if instance is None:
            return self
        if id(instance) not in self._instances:
            try:
                weakref.finalize(instance, self._instances.pop, id(instance), None)
            except TypeError:
                raise ArgumentError("a traced method's class needs a __weakref__ slot") from None
        traces = self._traces
        bound = Jitted(functools.partial(traces.function, instance), traces.target, traces.tune)
        bound._traces.modules = self._instances.setdefault(id(instance), {})
        bound.__call__ = bound._traces.call  # it lasts for one call, which would not repay a native entry
        return bound

    def trace(self, /, *positional: Any, **named: Any) -> Graph:
        """The graph for these arguments."""
        return self._traces.trace([*map(_prepared, (*positional, *named.values()))], list(named))[0]

    def explain(self, /, *positional: Any, **named: Any) -> Explanation:
        graph, target = self.trace(*positional, **named), self._traces.target
        return (
            compile(graph, target, tune=True).explain()
            if self._traces.tune
            else explain_sizes(Planner(graph, target), {})
        )


@dataclass
class Traces:
    function: Callable[..., Any]
    target: Target
    tune: bool
    modules: Modules

    def call(self, /, *positional: Any, out: Any = None, **named: Any) -> Any:
        given = (*positional, *named.values())
        if any(type(argument) is Value for argument in given):  # within another trace
            if out is not None:
                raise ArgumentError("out= is for arrays, and this call is within a trace")
            return self.function(*positional, **named)
        arguments = [_prepared(argument) for argument in given]
        module, restore = self.compiled(arguments, list(named))
        results = module(*[x for x in arguments if type(x) in _ARRAYS], out=out)
        converted = out is None and not all(map(operator.is_, given, arguments))
        return restore(arrays.for_sharing(results) if converted else results)

    def compiled(self, arguments: list[Any], keywords: list[str]) -> tuple[Module, Callable[[Any], Any]]:
        key: Any = (*keywords, *[(x.shape, x.dtype) if type(x) in _ARRAYS else key_of(x) for x in arguments])
        try:
            known = self.modules.get(key)
        except TypeError:
            raise ArgumentError("a tuple given to a traced function must not hold arrays or lists") from None
        if known is None:
            graph, restore = self.trace(arguments, keywords)
            if len(self.modules) >= MOST_MODULES:
                self.modules.clear()
            known = self.modules[key] = compile(graph, self.target, tune=self.tune), restore
        return known

    def trace(self, arguments: list[Any], keywords: list[str]) -> tuple[Graph, Callable[[Any], Any]]:
        """The graph, and what turns a module's result into the function's kind of result."""
        graph, count = Graph(), len(arguments) - len(keywords)
        names = [*(f"arg{index}" for index in range(count)), *keywords]
        values = [
            graph.input(name, x.shape, x.dtype) if type(x) in _ARRAYS else x
            for name, x in zip(names, arguments, strict=True)
        ]
        result = self.function(*values[:count], **dict(zip(keywords, values[count:], strict=True)))
        if not isinstance(result, tuple | list | dict):
            graph.output("result", _returned(graph, result))
            return graph, _as_it_is
        for index, item in enumerate(result.values() if isinstance(result, dict) else result):
            graph.output(f"result{index}", _returned(graph, item))
        keys, kind, single = (
            list(result) if isinstance(result, dict) else None,
            type(result),
            len(result) == 1,
        )

        def restore(found: Any) -> Any:
            items = (found,) if single else found
            return dict(zip(keys, items, strict=True)) if keys else getattr(kind, "_make", kind)(items)

        return graph, restore


def _first_call(owner: "weakref.ref[Jitted]", traces: Traces, /, *positional: Any, **named: Any) -> Any:
    """The entry is not made before it is needed, since it loads the runtime."""
    if (jitted := owner()) is None or any(type(x) is Value for x in positional):
        return traces.call(*positional, **named)
    jitted.__call__ = _native_entry(traces)
    return jitted(*positional, **named)


def _native_entry(traces: Traces) -> Callable[..., Any]:
    """Plain arrays by position go straight to their module's program, if it gives one result."""
    programs = Programs()

    def prepare(*inputs: Array, out: Any = None, hot: bool = False) -> Program | None:
        if len(programs.kept) >= MOST_MODULES:  # each may hold a copy of the function's constants
            programs.kept.clear()
        module, restore = traces.compiled(list(inputs), [])
        runs = restore is _as_it_is and not module.target.cpu.missing_here()
        return module._dispatcher.prepare(*inputs, out=out, hot=hot) if runs else None

    return programs.new_entry(prepare, traces.call)


def _as_it_is(result: Any) -> Any:
    return result


def _prepared(argument: Any) -> Any:
    is_static = isinstance(argument, _STATIC) and not isinstance(argument, np.inexact)
    return (
        argument
        if type(argument) is np.ndarray or is_static or callable(argument)
        else arrays.view(argument, "an argument", anywhere=True)
    )


def _returned(graph: Graph, item: Any) -> Value:
    if item is None or isinstance(item, tuple | list | dict):
        raise ArgumentError(
            f"a traced function must return a tensor, or a flat tuple, list or dict of them; got {item!r}"
        )
    return graph.lift(item)


@overload
def jit(function: Callable[..., Any], target: TargetLike = "llvm", *, tune: bool = False) -> Jitted: ...
@overload
def jit(*, target: TargetLike = "llvm", tune: bool = False) -> Callable[[Callable[..., Any]], Jitted]: ...
def jit(
    function: Callable[..., Any] | None = None, target: TargetLike = "llvm", *, tune: bool = False
) -> Any:
    """Compiles a function of arrays as one graph. Use it as `jit(f)`, `@jit` or `@jit(target=...)`."""
    decorator = functools.partial(Jitted, target=target, tune=tune)
    return decorator if function is None else decorator(function)
