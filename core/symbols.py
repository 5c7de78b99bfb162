"""Sizes that are known only at call time, and arithmetic on them."""

import math
import operator
import sys
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from .errors import ShapeError

MAX_TEXT, MAX_DEPTH = 2000, 100
_PACKAGE = __name__.partition(".")[0] + "."


class UndecidableError(ShapeError):
    """A question about a named size whose answer depends on its value."""


class Factor(NamedTuple):
    """A name, or a function of sizes that polynomials cannot express."""

    text: str
    nonnegative: bool = True
    function: str | None = None  # one of FUNCTIONS
    arguments: tuple[Size, ...] = ()
    depth: int = 0  # of functions within functions


type Terms = dict[tuple[Factor, ...], int]


class Symbol(str):
    """A polynomial in named sizes. It is its own canonical text, so `batch` equals "batch"."""

    terms: Terms

    @staticmethod
    def named(name: str) -> Size:
        return _from_terms({(Factor(name),): 1})

    def names(self) -> set[str]:
        factors = [factor for factors in self.terms for factor in factors]
        inner = (size.names() for factor in factors for size in factor.arguments if isinstance(size, Symbol))
        return {factor.text for factor in factors if factor.function is None}.union(*inner)

    def value(self, sizes: Mapping[str, int]) -> int:
        def of(factor: Factor) -> int:
            if factor.function is None:
                return sizes[factor.text]
            return _ON_NUMBERS[factor.function](*(evaluate(argument, sizes) for argument in factor.arguments))

        if self in sizes:
            return sizes[self]
        return sum(scale * math.prod(map(of, factors)) for factors, scale in self.terms.items())

    def _combines_with(self, other: Any) -> bool:
        if isinstance(other, Real) and not isinstance(other, Integral):
            self.__truediv__(other)
        return isinstance(other, Symbol | Integral)

    def __truediv__(self, other: Any) -> Any:
        if not isinstance(other, Symbol | Real):
            return NotImplemented
        raise UndecidableError(
            f"the size {self} takes only whole-number arithmetic. `graph.lift(size)` is a tensor"
        )

    __rtruediv__ = __pow__ = __rpow__ = __truediv__

    def __add__(self, other: Any) -> Any:
        if not self._combines_with(other):
            return NotImplemented
        terms = dict(self.terms)
        for factors, scale in _terms(other).items():
            terms[factors] = terms.get(factors, 0) + scale
        return _from_terms(terms)

    def __mul__(self, other: Any) -> Any:
        if not self._combines_with(other):
            return NotImplemented
        terms: Terms = {}
        for left, left_scale in self.terms.items():
            for right, right_scale in _terms(other).items():
                factors = tuple(sorted(left + right, key=lambda factor: factor.text))
                terms[factors] = terms.get(factors, 0) + left_scale * right_scale
        return _from_terms(terms)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __floordiv__(self, other: Any) -> Any:
        if not self._combines_with(other):
            return NotImplemented
        return quotient(self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        if not self._combines_with(other):
            return NotImplemented
        return quotient(other, self)

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self

    def __int__(self) -> int:
        raise UndecidableError(f"the size {self} is known only at call time")

    # Our own rules compare formulas. A user's code means the values, which may not be known yet.
    def __eq__(self, other: Any) -> Any:
        is_same = str.__eq__(self, other)
        if is_same is True or _is_ours(sys._getframe(1)) or not _is_a_size_or_number(other):
            return is_same
        return not self._is_surely_not(other)

    def __ne__(self, other: Any) -> Any:
        differs = str.__ne__(self, other)
        if differs is False or _is_ours(sys._getframe(1)) or not _is_a_size_or_number(other):
            return differs
        return self._is_surely_not(other)

    def __bool__(self) -> bool:
        return _is_ours(sys._getframe(1)) or self._is_surely_not(0)

    __hash__ = str.__hash__
    __array_priority__ = 1  # so that NumPy's integers leave comparisons to this

    def _is_surely_not(self, other: Any) -> bool:
        """Or else it raises."""
        if not isinstance(other, Symbol) and not float(other).is_integer():
            return True
        difference = self - (other if isinstance(other, Symbol) else int(other))
        if surely_at_least(difference, 1) or surely_at_least(-1, difference):
            return True
        raise UndecidableError(f"whether {self} equals {other} is known only at call time")

    # Text has an order too, which would silently give nonsense here.
    def __ge__(self, other: Any) -> Any:
        if not self._combines_with(other):
            return NotImplemented
        if surely_at_least(self, other):
            return True
        if surely_at_least(other, self + 1):
            return False
        raise UndecidableError(f"whether {self} is at least {other} is known only at call time")

    def __le__(self, other: Any) -> Any:
        return (-self).__ge__(-other) if self._combines_with(other) else NotImplemented

    def __gt__(self, other: Any) -> Any:
        return not self <= other if self._combines_with(other) else NotImplemented

    def __lt__(self, other: Any) -> Any:
        return not self >= other if self._combines_with(other) else NotImplemented


type Size = int | Symbol


def _is_a_size_or_number(thing: Any) -> bool:
    is_numpys = isinstance(thing, np.ndarray) and not thing.ndim and thing.dtype.kind in "iuf"
    return is_numpys or isinstance(thing, Symbol | Real)


def _is_ours(frame: FrameType) -> bool:
    return bool(frame.f_globals.get("__name__", "").startswith(_PACKAGE))


def evaluate(size: Size, sizes: Mapping[str, int]) -> int:
    return size.value(sizes) if isinstance(size, Symbol) else size


def surely_at_least(left: Size, right: Size) -> bool:
    return all(
        scale >= 0 and all(factor.nonnegative for factor in factors)
        for factors, scale in _terms(left - right).items()
    )


def least(left: Size, right: Size) -> Size:
    if surely_at_least(left, right) or surely_at_least(right, left):
        return right if surely_at_least(left, right) else left
    if isinstance(right, int) and (clipped := _as_clipped(left)):
        function, inner, bound = clipped
        if function == "min":
            return least(inner, min(bound, right))
        return greatest(least(inner, right), min(bound, right))
    nonnegative = surely_at_least(left, 0) and surely_at_least(right, 0)
    return _opaque(f"min({left},{right})", nonnegative, "min", left, right)


def greatest(left: Size, right: Size) -> Size:
    if surely_at_least(left, right) or surely_at_least(right, left):
        return left if surely_at_least(left, right) else right
    if isinstance(right, int) and (clipped := _as_clipped(left)) and clipped[0] == "max":
        return greatest(clipped[1], max(clipped[2], right))
    nonnegative = surely_at_least(left, 0) or surely_at_least(right, 0)
    return _opaque(f"max({left},{right})", nonnegative, "max", left, right)


def _as_clipped(size: Size) -> tuple[str, Size, int] | None:
    """It as the "min" or "max" of a size and a number, if it is. Nested slices then keep a short formula."""
    terms = dict(_terms(size))
    shift = terms.pop((), 0)
    if [(len(factors), scale) for factors, scale in terms.items()] != [(1, 1)]:
        return None
    ((factor,),) = terms
    if factor.function not in ("min", "max") or not isinstance(bound := factor.arguments[1], int):
        return None
    return factor.function, operator.add(factor.arguments[0], shift), bound + shift


def quotient(dividend: Size, divisor: Size) -> Size:
    """Rounded down. Common factors cancel, and dividing by a size of 0 gives 0."""
    if isinstance(dividend, int) and isinstance(divisor, int):
        return _divide(dividend, divisor)
    if dividend == divisor:
        return 1
    if (exact := _cancel(_terms(dividend), _terms(divisor))) is not None:
        return _from_terms(exact)
    nonnegative = surely_at_least(dividend, 0) and surely_at_least(divisor, 0)
    return _opaque(f"({dividend})//({divisor})", nonnegative, "//", dividend, divisor)


def _cancel(dividend: Terms, divisor: Terms) -> Terms | None:
    if len(divisor) != 1:
        # The one case that reshapes need: a multiple of the divisor by a single term.
        first = dict([max(divisor.items(), key=_rank)]) if divisor else None
        for term in dividend.items() if first else ():
            guess = _cancel(dict([term]), first or {})
            if guess and operator.mul(_from_terms(guess), _from_terms(divisor)) == _from_terms(dividend):
                return guess
        return None
    ((common, common_scale),) = divisor.items()
    result = {}
    for factors, scale in dividend.items():
        rest = list(factors)
        for factor in common:
            if factor not in rest:
                return None
            rest.remove(factor)
        if scale % common_scale:
            return None
        result[tuple(rest)] = scale // common_scale
    return result


def _divide(dividend: int, divisor: int) -> int:
    return dividend // divisor if divisor else 0


FUNCTIONS = {"min": least, "max": greatest, "//": quotient}
_ON_NUMBERS: dict[str, Callable[[int, int], int]] = {"min": min, "max": max, "//": _divide}


def _opaque(text: str, nonnegative: bool, function: str, *arguments: Size) -> Size:
    inner = (factor.depth for size in arguments for factors in _terms(size) for factor in factors)
    if (depth := 1 + max(inner, default=0)) > MAX_DEPTH:
        raise ShapeError(f"a size's formula is nested deeper than the limit of {MAX_DEPTH}")
    return _from_terms({(Factor(text, nonnegative, function, arguments, depth),): 1})


def _terms(size: Any) -> Terms:
    return size.terms if isinstance(size, Symbol) else {(): operator.index(size)} if size else {}


def _rank(term: tuple[tuple[Factor, ...], int]) -> tuple[int, list[str]]:
    return -len(term[0]), [factor.text for factor in term[0]]


def _from_terms(terms: Terms) -> Size:
    terms = dict(sorted(((factors, scale) for factors, scale in terms.items() if scale), key=_rank))
    if not any(terms):
        return terms.get((), 0)
    texts = (
        "*".join([str(scale)] * (scale != 1 or not factors) + [factor.text for factor in factors])
        for factors, scale in terms.items()
    )
    symbol = Symbol("+".join(texts).replace("+-", "-"))
    if len(symbol) > MAX_TEXT:
        raise ShapeError(f"a size's formula is longer than the limit of {MAX_TEXT} characters")
    symbol.terms = terms
    return symbol
