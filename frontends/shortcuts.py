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

from ..core.errors import Error
from ..core.packing import PackedWeights
from ..core.target import Target
from ..runtime import front, native, vectorcall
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
    return cast(Function, _Waiting(function))


def plain(function: Any) -> Any:
    """An operator's Python function, and anything else as it is."""
    return function.function if isinstance(function, Operator) else function


@vectorcall.redirectable
class Operator:
    __name__: str

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(cast(Any, self), function)
        self.function = function
        self.routes: dict[bytes, Route | None] = {}

    def __get__(self, instance: object, owner: object = None) -> "Operator":
        """With this, `help` takes it for a function."""
        return self

    def __reduce__(self) -> str:
        return self.__name__

    def __repr__(self) -> str:
        return f"<operator {self.__name__}>"

    def learn(self, /, *positional: Any, **named: Any) -> Any:
        """Makes the call, and keeps a route for those like it."""
        if len(self.routes) >= MOST_ROUTES:
            self.routes.clear()
        # Another thread may be changing a list, and the key and the route must agree.
        arguments = [x.copy() if type(x) is list else x for x in (*positional, *named.values())]
        key = front.key(len(positional), list(named), arguments)
        self.routes[key] = self._route(arguments, list(named))
        return self.function(*positional, **named)

    def _route(self, arguments: list[Any], names: list[str]) -> Route | None:
        numbers: dict[int, int] = {}
        others: list[Any] = []

        def taken(thing: Any) -> Any:
            if type(thing) is not np.ndarray:
                others.append(thing)
                return thing
            numbers[id(stand_in := np.empty(0))] = len(numbers)  # one array may be given twice
            return stand_in

        arguments = [type(x)(map(taken, x)) if type(x) in (tuple, list) else taken(x) for x in arguments]
        if not numbers or not all(isinstance(thing, _UNCHANGING) for thing in others):
            return None
        count = len(arguments) - len(names)
        options = dict(zip(names, arguments[count:], strict=True))
        try:
            call = self.function(
                *arguments[:count], **options | {"target": Routing(options.get("target", "llvm"))}
            )
        except (Error, TypeError):  # the call is wrong, or has an array for an option
            return None
        things = () if call is None else (*call.inputs, call.out)
        if numbers.keys() - map(id, things) or not all(x is None or type(x) is np.ndarray for x in things):
            return None
        passed = tuple([numbers.get(id(thing), thing) for thing in things])
        if not any(type(thing) is PackedWeights for thing in others):
            return Route(call.entry, passed, (*names, *others))
        # Weights keep their own entries, and their routes must neither keep nor outlive them.
        held = [
            weakref.ref(x, lambda _: self.routes.clear()) if type(x) is PackedWeights else x for x in others
        ]
        return Route(weakref.proxy(call.entry), passed, (*names, *held))


class _Waiting(Operator):
    """An operator until something has needed the runtime."""

    __slots__ = ()

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        if native.loaded:
            vectorcall.redirect(self, native.loaded.front)
            self.__class__ = Operator  # type: ignore[assignment]
        return self.function(*positional, **named)
