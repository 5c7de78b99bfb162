"""Traces a function of arrays into a graph."""

import functools
import operator
import weakref
from collections.abc import Callable, Hashable
from typing import Any, overload

import numpy as np

from ..core import arrays
from ..core.dlpack import Remote
from ..core.errors import ArgumentError
from ..core.packing import PackedWeights
from ..core.target import Target, TargetLike
from ..graph.ir import Graph
from ..graph.value import Value
from ..lowering.explaining import explain_sizes
from ..lowering.module import Module, compile
from ..lowering.planner import Planner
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

    def __init__(self, function: Callable[..., Any], target: TargetLike, tune: bool = False) -> None:
        if not callable(function):
            raise ArgumentError(f"jit takes a function, got {function!r}")
        functools.update_wrapper(self, function, updated=())
        self._function, self._target, self._tune = function, Target.parse(target), tune
        self._modules: Modules = {}
        self._instances: dict[int, Modules] = {}

    def __call__(self, /, *positional: Any, out: Any = None, **named: Any) -> Any:
        given = (*positional, *named.values())
        if any(type(argument) is Value for argument in given):  # within another trace
            if out is not None:
                raise ArgumentError("out= is for arrays, and this call is within a trace")
            return self._function(*positional, **named)
        arguments = [_prepared(argument) for argument in given]
        key: Any = (
            *named,
            *[(x.shape, x.dtype) if type(x) in _ARRAYS else key_of(x) for x in arguments],
        )
        try:
            known = self._modules.get(key)
        except TypeError:
            raise ArgumentError("a tuple given to a traced function must not hold arrays or lists") from None
        if known is None:
            graph, restore = self._trace(arguments, list(named))
            if len(self._modules) >= MOST_MODULES:
                self._modules.clear()
            known = self._modules[key] = compile(graph, self._target, tune=self._tune), restore
        results = known[0](*[x for x in arguments if type(x) in _ARRAYS], out=out)
        converted = out is None and not all(map(operator.is_, given, arguments))
        return known[1](arrays.for_sharing(results) if converted else results)

    def __get__(self, instance: Any, owner: object = None) -> Any:
        """As a method, each instance has traces of its own, since they hold its attributes as constants."""
        if instance is None:
            return self
        if id(instance) not in self._instances:
            try:
                weakref.finalize(instance, self._instances.pop, id(instance), None)
            except TypeError:
                raise ArgumentError("a traced method's class needs a __weakref__ slot") from None
        bound = Jitted(functools.partial(self._function, instance), self._target, self._tune)
        bound._modules = self._instances.setdefault(id(instance), {})
        return bound

    def trace(self, /, *positional: Any, **named: Any) -> Graph:
        """The graph for these arguments."""
        return self._trace([_prepared(argument) for argument in (*positional, *named.values())], list(named))[
            0
        ]

    def explain(self, /, *positional: Any, **named: Any) -> Explanation:
        graph = self.trace(*positional, **named)
        if self._tune:
            return compile(graph, self._target, tune=True).explain()
        return explain_sizes(Planner(graph, self._target), {})

    def _trace(self, arguments: list[Any], keywords: list[str]) -> tuple[Graph, Callable[[Any], Any]]:
        """The graph, and what turns a module's result into the function's kind of result."""
        graph, count = Graph(), len(arguments) - len(keywords)
        names = [*(f"arg{index}" for index in range(count)), *keywords]
        values = [
            graph.input(name, x.shape, x.dtype) if type(x) in _ARRAYS else x
            for name, x in zip(names, arguments, strict=True)
        ]
        result = self._function(*values[:count], **dict(zip(keywords, values[count:], strict=True)))
        if not isinstance(result, tuple | list | dict):
            graph.output("result", _returned(graph, result))
            return graph, lambda array: array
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
