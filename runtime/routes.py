"""Routes: the checks and calls that lead from arguments to a result, recorded for native code to repeat.

    header | instructions
    instruction = its kind | its length | operands

An operand from 0 up is a register: the call's arguments come first, and then each `CALL`'s result. A negative
one is a constant. A route gives its last result, unless a check fails.
"""

import enum
import functools
import operator
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..core.dtypes import Array

MOST_ROUTES = 256
MOST_REGISTERS = 16384  # they are on the stack
MOST_HELD_BYTES = 64 * 2**20  # by all but the newest route


class Header(enum.IntEnum):
    POSITIONAL, REGISTERS, MOST_OPERANDS, LENGTH, INSTRUCTIONS = range(5)


class Kind(enum.IntEnum):
    """What an instruction does with its operands."""

    CALL = 0  # function, keywords' names or None, arguments
    HAS_TYPE = 1  # value, type
    IS_SAME = 2  # value, other, and None or a function that says whether two objects count as the same
    HAS_DTYPE = 3  # array, other array
    HAS_LAYOUT = 4  # the same, for the shape too


class Route(NamedTuple):
    """The native front reads these by position."""

    words: Array
    constants: tuple[Any, ...]
    keywords: tuple[str, ...]
    lifetimes: tuple[weakref.ref[Any], ...]  # of the objects that it cannot be followed without
    held: tuple[Any, ...]  # buffers that go when it does


class Register(NamedTuple):
    operand: int
    value: Any  # in the call that is being recorded

    @property
    def is_constant(self) -> bool:
        return self.operand < 0


class Recorder:
    """Makes one call step by step. Wherever it takes a register, anything else is a constant."""

    def __init__(self, positional: Sequence[Any], named: Mapping[str, Any]) -> None:
        self.arguments = [Register(*each) for each in enumerate((*positional, *named.values()))]
        self.positional = len(positional)
        self.keywords = tuple(named)
        self.registers = len(self.arguments)
        self.is_finished = False  # the function has ended, so stand-ins that it kept are just their values
        self._instructions: list[list[int]] = []
        self._constants: list[Any] = []
        self._watched: list[Any] = []
        self._held: list[Any] = []

    def copy(self) -> Recorder:
        other = Recorder((), {})
        vars(other).update({name: list(x) if type(x) is list else x for name, x in vars(self).items()})
        return other

    def constant(self, value: Any) -> Register:
        self._constants.append(value)
        return Register(-len(self._constants), value)

    def hold(self, buffer: Any) -> Register:
        """A constant that counts towards the limit on memory."""
        self._held.append(buffer)
        return self.constant(buffer)

    def call(self, function: Any, /, *operands: Any, **named: Any) -> Register:
        values = {name: _value(operand) for name, operand in named.items()}
        result = _value(function)(*map(_value, operands), **values)
        return Register(self.defer(function, *operands, **named).operand, result)

    def defer(self, function: Any, /, *operands: Any, **named: Any) -> Register:
        """Records a call, and does not make it now."""
        self._add(Kind.CALL, function, tuple(named) or None, *operands, *named.values())
        self.registers += 1
        return Register(self.registers - 1, None)

    def require_type(self, register: Register) -> None:
        self._require(Kind.HAS_TYPE, register, type(register.value))

    def require_is(self, register: Register, other: Register | None = None) -> None:
        self._require(Kind.IS_SAME, register, other or register.value, None)

    def require_equal(self, register: Register, same: Callable[[Any, Any], Any] = operator.eq) -> None:
        """`same` is asked only about another object than this one."""
        self.require_matching(register, register.value, same)

    def require_matching(self, register: Register, expected: Any, same: Callable[[Any, Any], Any]) -> None:
        self._require(Kind.IS_SAME, register, expected, same)

    def require_dtype(self, register: Register) -> None:
        """Of a register that is known to hold an array."""
        self._require(Kind.HAS_DTYPE, register, np.empty(0, register.value.dtype))

    def require_layout(self, register: Register) -> None:
        """The dtype and the shape."""
        array = register.value
        hollow = np.ndarray(array.shape, array.dtype, bytes(array.itemsize), strides=(0,) * array.ndim)
        self._require(Kind.HAS_LAYOUT, register, hollow)

    def require_same_object(self, register: Register) -> None:
        """As `require_is`, but the route goes when the object does, instead of keeping it."""
        self.require_is(register, self.weakly(register.value))

    def weakly(self, thing: Any) -> Register:
        self._watched.append(thing)
        return self.call(weakref.ref(thing))

    def route(self, on_loss: Callable[[Any], None]) -> Route:
        """`on_loss` is called when an object that it needs is gone."""
        body = [word for instruction in self._instructions for word in instruction]
        header = {
            Header.POSITIONAL: self.positional,
            Header.REGISTERS: self.registers,
            Header.MOST_OPERANDS: max(map(len, self._instructions)),
            Header.LENGTH: Header.INSTRUCTIONS + len(body),
        }
        words = np.array([*header.values(), *body], np.int64)
        lifetimes = tuple(weakref.ref(thing, on_loss) for thing in self._watched)
        return Route(words, tuple(self._constants), self.keywords, lifetimes, tuple(self._held))

    def _require(self, kind: Kind, register: Register, *others: Any) -> None:
        if any(type(x) is Register and not x.is_constant for x in (register, *others)):
            self._add(kind, register, *others)

    def _add(self, kind: Kind, *operands: Any) -> None:
        registers = (x if type(x) is Register else self.constant(x) for x in operands)
        self._instructions.append([kind, 2 + len(operands), *(x.operand for x in registers)])


def _value(operand: Any) -> Any:
    return operand.value if type(operand) is Register else operand


class CallCache:
    """What the native front reads. It tries the routes under a call's key in order, and then calls `missed`.

    Native code and the collector may come at any time, so `routes` is replaced, and never changed.
    """

    newest_first = False

    def __init__(self) -> None:
        self.routes: dict[int, tuple[Route, ...]] = {}
        self._by_age: list[tuple[int, Route]] = []

    def missed(self, key: int) -> Callable[..., Any]:
        return functools.partial(self.learn, key)

    def learn(self, key: int, /, *positional: Any, **named: Any) -> Any:
        """Makes the call, and keeps a route for those like it."""
        raise NotImplementedError

    def keep(self, key: int, recorder: Recorder) -> None:
        if recorder.registers <= MOST_REGISTERS:
            self._publish([*self._by_age, (key, recorder.route(self._forget_lost))][-MOST_ROUTES:])

    def _forget_lost(self, _: object) -> None:
        self._publish(self._by_age)

    def _publish(self, entries: list[tuple[int, Route]]) -> None:
        kept: list[tuple[int, Route]] = []
        seen: set[int] = set()
        room = MOST_HELD_BYTES
        for key, route in reversed(entries):
            size = (
                sum(sys.getsizeof(buffer) for buffer in route.held if id(buffer) not in seen) if kept else 0
            )
            if size <= room and all(reference() is not None for reference in route.lifetimes):
                kept.append((key, route))
                seen.update(map(id, route.held))
                room -= size
        routes: dict[int, list[Route]] = {}
        for key, route in kept if self.newest_first else reversed(kept):
            routes.setdefault(key, []).append(route)
        self._by_age = kept[::-1]
        self.routes = {key: tuple(found) for key, found in routes.items()}
