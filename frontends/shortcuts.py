"""Lets an operator skip Python when it is called again with other arrays and the same options.

NumPy's own functions take under half a microsecond, which leaves no time even to read the arguments.
"""

import functools
import types
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from ..core.packing import PackedWeights
from ..core.target import Target
from ..runtime import native, vectorcall
from ..runtime.front import Route

Function = TypeVar("Function", bound=Callable[..., Any])

MOST_ROUTES = 256
_UNCHANGING = (
    type(None),
    types.EllipsisType,
    int,
    float,
    complex,
    str,
    type,
    np.dtype,
    Target,
    PackedWeights,
)


@dataclass(frozen=True)
class Routing:
    """Given as an operator's target, it has the operator give its `Call`, or None, instead of running."""

    target: Any


class Call(NamedTuple):
    entry: Callable[..., Any]
    inputs: Sequence[Any]
    out: Any


def operator(function: Function) -> Function:
    """The function must pass its arrays on without looking at them."""
    return cast(Function, Operator(function))


def plain(function: Any) -> Any:
    """An operator's Python function, and anything else as it is."""
    return function.function if isinstance(function, Operator) else function


@vectorcall.redirectable
class Operator:
    __name__: str

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function)
        self.function, self.learn = function, self._learn
        self.routes: dict[bytes, Route | None] = {}

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        """Serves until something has needed the runtime."""
        if native.loaded:
            vectorcall.redirect(self, native.loaded.front)
        return self.function(*positional, **named)

    def __get__(self, instance: object, owner: object = None) -> "Operator":
        """With this, `help` takes it for a function."""
        return self

    def __reduce__(self) -> str:
        return self.__name__

    def __repr__(self) -> str:
        return f"<operator {self.__name__}>"

    def _learn(self, /, *positional: Any, **named: Any) -> Route | None:
        if len(self.routes) >= MOST_ROUTES:
            self.routes.clear()
        numbers: dict[int, int] = {}
        others: list[Any] = []

        def taken(thing: Any) -> Any:
            if type(thing) is not np.ndarray:
                others.append(thing)
                return thing
            numbers[id(stand_in := np.empty(0))] = len(numbers)  # one array may be given twice
            return stand_in

        def opened(argument: Any) -> Any:
            return (
                type(argument)(map(taken, argument)) if type(argument) in (tuple, list) else taken(argument)
            )

        positional, options = tuple(map(opened, positional)), {key: opened(x) for key, x in named.items()}
        if not numbers or not all(isinstance(thing, _UNCHANGING) for thing in others):
            return None
        call = self.function(*positional, **options | {"target": Routing(options.get("target", "llvm"))})
        things = () if call is None else (*call.inputs, call.out)
        if numbers.keys() - map(id, things) or not all(x is None or type(x) is np.ndarray for x in things):
            return None
        passed = tuple([numbers.get(id(thing), thing) for thing in things])
        if not any(type(thing) is PackedWeights for thing in others):
            return Route(call.entry, passed, (*named, *others))
        # Weights keep their own entries, and their routes must neither keep nor outlive them.
        held = [
            weakref.ref(x, lambda _: self.routes.clear()) if type(x) is PackedWeights else x for x in others
        ]
        return Route(weakref.proxy(call.entry), passed, (*named, *held))
