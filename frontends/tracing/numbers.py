"""Stand-ins for Python numbers that change from call to call.

Arithmetic on one is recorded, so each call repeats it. A comparison is recorded as a guard on its answer.
Any other use settles the number: the route then serves only that value.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ...graph.ops import pointwise
from ...runtime.routes import Recorder, Register
from . import trees

_INTEGER_RANGES = [
    *(range(2**bits) for bits in (3, 7, 8, 15, 16, 31, 32, 63, 64)),
    *(range(-(2**bits), 0) for bits in (3, 7, 15, 31, 63)),
]


def can_change(thing: Any) -> bool:
    """Whether it is a number that can have a stand-in."""
    kind = type(thing)
    return kind in (int, float, complex) or (
        issubclass(kind, np.generic) and np.can_cast(kind, np.clongdouble) and kind is not np.bool_
    )


def require_same(recorder: Recorder, register: Register) -> None:
    """Tells apart what Python calls equal and a computation does not: 1 and 1.0, or 0.0 and -0.0."""
    recorder.require_type(register)
    value = register.value
    if isinstance(value, np.generic | np.ndarray):
        register = recorder.call(type(value).tobytes, register)
    elif type(value) is complex or (type(value) is float and not abs(value) > 0):
        register = recorder.call(repr, register)
    recorder.require_equal(register)


def representative(number: Any) -> Any:
    """One number for all those that every dtype takes, or refuses, alike. None for an int that none holds."""
    if type(number) is not int:
        return type(number)()
    for whole in _INTEGER_RANGES:
        if number in whole:
            return whole[-1] if number >= 0 else whole[0]
    return None


def peek(thing: Any) -> Any:
    """Its present value, without a guard. Only its type can be relied on."""
    return thing.register.value if is_stand_in(thing) else thing


def is_stand_in(thing: Any) -> bool:
    return issubclass(type(thing), Number)


def is_changing(thing: Any) -> bool:
    """Whether it is a stand-in that may have another value in another call."""
    return is_stand_in(thing) and not thing.is_settled


def settled(tree: Any) -> Any:
    """With each stand-in's value in its place."""
    return trees.mapped(lambda leaf: leaf.settle() if is_stand_in(leaf) else leaf, tree)


def apply(function: Callable[..., Any], *operands: Any) -> Any:
    """`function(*operands)`, recorded if any of them is changing."""
    first = next(filter(is_changing, operands), None)
    if first is None:
        return function(*(x.settle() if is_stand_in(x) else x for x in operands))
    register = first.recorder.call(function, *(_operand(x, first.recorder) for x in operands))
    first.recorder.require_type(register)
    return first.beside(register)


def _operand(thing: Any, recorder: Recorder) -> Any:
    if not is_stand_in(thing):
        return thing
    return thing.register if is_changing(thing) and thing.recorder is recorder else thing.settle()


def is_parameter(thing: Any, exponent: bool = False) -> bool:
    """Whether it is a Python number that a kernel can take at run time, as fast as one built in."""
    kind = type(peek(thing))
    if kind not in (int, float, complex):
        return False
    if exponent and settled(apply(pointwise.SIMPLE_EXPONENTS.__contains__, thing)):
        return False
    return kind is not int or settled(apply(representative, thing)) is not None


def _is_plain(thing: Any) -> bool:
    return can_change(peek(thing)) or type(peek(thing)) in (bool, np.bool_)


def _arithmetic(function: Callable[[Any, Any], Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: Number, other: Any) -> Any:
        return self.combine(function, *((other, self) if reflected else (self, other)))

    return method


def _comparison(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda self, other: settled(self.combine(function, self, other))


def _unary(function: Any) -> Callable[..., Any]:
    return lambda self: apply(function, self)


def _settling(function: Any) -> Callable[..., Any]:
    return lambda self, *others: function(self.settle(), *settled(others))


class Number:
    def __init__(self, recorder: Recorder, register: Register) -> None:
        self.recorder = recorder
        self.register = register
        self._is_settled = False

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` answers as for the number."""
        return type(self.register.value)

    def beside(self, register: Register) -> Number:
        """A stand-in for another register of the same call."""
        return Number(self.recorder, register)

    @property
    def is_settled(self) -> bool:
        """One that has outlived its call, as a key of a cache may, is just its value."""
        return self._is_settled or self.recorder.is_finished

    def settle(self) -> Any:
        if not self.is_settled:
            require_same(self.recorder, self.register)
            self._is_settled = True
        return self.register.value

    def combine(self, function: Callable[..., Any], *operands: Any) -> Any:
        return apply(function, *operands) if all(map(_is_plain, operands)) else function(*settled(operands))

    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, True)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv), _arithmetic(operator.truediv, True)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv), _arithmetic(operator.floordiv, True)
    __mod__, __rmod__ = _arithmetic(operator.mod), _arithmetic(operator.mod, True)
    __pow__, __rpow__ = _arithmetic(operator.pow), _arithmetic(operator.pow, True)
    __lshift__, __rlshift__ = _arithmetic(operator.lshift), _arithmetic(operator.lshift, True)
    __rshift__, __rrshift__ = _arithmetic(operator.rshift), _arithmetic(operator.rshift, True)
    __and__, __or__, __xor__ = map(_arithmetic, (operator.and_, operator.or_, operator.xor))
    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__
    __lt__, __le__, __gt__, __ge__ = map(_comparison, (operator.lt, operator.le, operator.gt, operator.ge))
    __eq__, __ne__ = map(_comparison, (operator.eq, operator.ne))
    __neg__, __pos__, __abs__, __invert__ = map(_unary, (operator.neg, operator.pos, abs, operator.invert))
    __int__, __float__, __complex__, __index__ = map(_settling, (int, float, complex, operator.index))
    __hash__, __format__, __repr__, __str__ = map(_settling, (hash, format, repr, str))

    def __round__(self, *digits: Any) -> Any:
        return apply(round, self, *digits)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, or a pickle, is of its value."""
        return operator.getitem, ((self.settle(),), 0)

    def __bool__(self) -> bool:
        return bool(settled(apply(bool, self)))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.settle(), name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.settle(), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        if method == "__call__" and not options and ufunc.nout == 1:
            return self.combine(ufunc, *operands)
        return getattr(ufunc, method)(*settled(operands), **settled(options))

    def __array_function__(self, function: Any, _: object, arguments: Any, options: Any) -> Any:
        return function(*settled(arguments), **settled(options))
