"""Lets an operator skip Python when it is called again with other arrays, or with other numbers.

NumPy's own functions take under half a microsecond, which leaves no time even to read the arguments.
"""

import functools
import operator as operators
import types
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np

from ...core.errors import Error
from ...core.packing import PackedWeights
from ...core.target import Target
from ...runtime import native, vectorcall
from ...runtime.routes import MOST_ROUTES, CallCache, Recorder, Register
from ..tracing import numbers

_MOST_ITEMS = 32  # of a tuple or a list that is looked into
_UNCHANGING = (type(None), types.EllipsisType, bool, np.bool_, str, type, np.dtype, Target)


@dataclass(frozen=True)
class Routing:
    """Given as an operator's target, it has the operator give its `Call`, or None, instead of running."""

    target: Any


class Call(NamedTuple):
    entry: Callable[..., Any]
    inputs: Sequence[Any]
    out: Any
    by_dtypes: bool  # it serves only arrays of these dtypes


def operator[Function: Callable[..., Any]](function: Function) -> Function:
    """The function must pass its arrays on without looking at them. Its numbers may be stand-ins."""
    return cast(Function, _Waiting(function))


def plain(function: Any) -> Any:
    """An operator's Python function, and anything else as it is."""
    return function.function if isinstance(function, Operator) else function


@vectorcall.redirectable
class Operator(CallCache):
    __name__: str

    def __init__(self, function: Callable[..., Any]) -> None:
        CallCache.__init__(self)
        functools.update_wrapper(cast(Any, self), function)
        self.function = function
        self._signatures: set[Hashable] = set()

    def __get__(self, instance: object, owner: object = None) -> Operator:
        """With this, `help` takes it for a function."""
        return self

    def __reduce__(self) -> str:
        return self.__name__

    def __repr__(self) -> str:
        return f"<operator {self.__name__}>"

    def learn(self, key: int, /, *positional: Any, **named: Any) -> Any:
        recorder = Recorder(positional, named)
        arguments = [_opened(recorder, register) for register in recorder.arguments]
        leaves = [leaf for each in arguments for leaf in (each if type(each) is not Register else [each])]
        values = [leaf.value for leaf in leaves]
        try:
            if not (np.ndarray in map(type, values) and all(map(_can_be_routed, values))):
                _pass_on(recorder, self.function)
            else:
                self._route(recorder, arguments, self._has_seen(key, named, values))
            self.keep(key, recorder)
        except Error, TypeError:  # the call is wrong, and will say so
            pass
        return self.function(*positional, **named)

    def _has_seen(self, key: int, named: dict[str, Any], values: list[Any]) -> bool:
        """A call like this one, but perhaps for its numbers. Those of the first are built into its route."""
        signature = key, *named, *map(type, values)
        seen = signature in self._signatures
        if len(self._signatures) >= MOST_ROUTES:
            self._signatures.clear()
        self._signatures.add(signature)
        return seen

    def _route(self, recorder: Recorder, arguments: list[Any], numbers_change: bool) -> None:
        arrays: dict[int, Register] = {}
        weights: list[PackedWeights] = []

        def stand_in(register: Register) -> Any:
            value = register.value
            if type(value) is np.ndarray:
                arrays[id(view := value.view())] = register  # one array may be given twice
                return view
            if type(value) is PackedWeights:
                recorder.require_same_object(register)
                weights.append(value)
            elif not numbers.can_change(value):
                recorder.require_equal(register)
            elif numbers_change:
                return numbers.Number(recorder, register)
            else:
                numbers.require_same(recorder, register)
            return value

        given = [stand_in(x) if type(x) is Register else type(x)(map(stand_in, x)) for x in arguments]
        options = dict(zip(recorder.keywords, given[recorder.positional :], strict=True))
        options["target"] = Routing(options.get("target", "llvm"))
        call = self.function(*given[: recorder.positional], **options)

        passed = () if call is None else (*call.inputs, call.out)
        is_direct = all(x is None or type(x) is np.ndarray or numbers.is_changing(x) for x in passed)
        if not is_direct or arrays.keys() - map(id, passed):  # an array is an option, or within an operand
            _pass_on(recorder, self.function)
            return
        for register in arrays.values() if call.by_dtypes else ():
            recorder.require_dtype(register)
        *inputs, out = (x.register if numbers.is_stand_in(x) else arrays.get(id(x), x) for x in passed)
        # Weights keep their own entries, and their routes must not keep them.
        entry = recorder.weakly(call.entry) if weights else call.entry
        recorder.defer(entry, *inputs, **{} if out is None else {"out": out})


def _opened(recorder: Recorder, register: Register) -> Any:
    """Holds an argument and its items to their types. Gives its register, or a tuple or list of theirs."""
    recorder.require_type(register)
    if type(register.value) not in (tuple, list):
        return register
    items = recorder.call(tuple, register)  # another thread may be changing a list
    length = recorder.call(len, items)
    if length.value > _MOST_ITEMS:
        recorder.require_is(recorder.call(operators.gt, length, _MOST_ITEMS))
        return register
    recorder.require_equal(length)
    registers = [recorder.call(operators.getitem, items, index) for index in range(length.value)]
    for each in registers:
        recorder.require_type(each)
    return type(register.value)(registers)


def _can_be_routed(value: Any) -> bool:
    kind = type(value)
    return kind in (np.ndarray, PackedWeights) or issubclass(kind, _UNCHANGING) or numbers.can_change(value)


def _pass_on(recorder: Recorder, function: Callable[..., Any]) -> None:
    named = zip(recorder.keywords, recorder.arguments[recorder.positional :], strict=True)
    recorder.defer(function, *recorder.arguments[: recorder.positional], **dict(named))


class _Waiting(Operator):
    """An operator until something has needed the runtime."""

    __slots__ = ()

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        if native.loaded:
            vectorcall.redirect(self, native.loaded.operator_front)
            self.__class__ = Operator  # type: ignore[assignment]
        return self.function(*positional, **named)
