"""Pointwise ops, under NumPy's names and with its broadcasting and promotion.

An op on 16-bit floats is the float32 one between *implied* casts. Where one op's result goes straight into
another, the two implied casts cancel, so a fused chain rounds once.
"""

import contextlib
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ..core.dtypes import FLOAT32, FLOAT64, SHORT_FLOATS, DType, as_dtype, limits, promoted, widened
from ..core.errors import ArgumentError, DTypeError
from ..core.sizes import show
from ..core.symbols import Symbol
from . import layout
from .value import Parameter, Value


class Signature(NamedTuple):
    arity: int
    kinds: str  # that it computes in. Without "i", integers become floats first
    gives_bool: bool = False


def _each(names: str, signature: Signature) -> dict[str, Signature]:
    return dict.fromkeys(names.split(), signature)


SIGNATURES = {
    **_each("add multiply", Signature(2, "biufc")),
    **_each("subtract", Signature(2, "iufc")),
    **_each("divide", Signature(2, "fc")),
    **_each("floor_divide truncate_divide remainder fmod power", Signature(2, "iuf")),
    **_each("maximum minimum", Signature(2, "biuf")),
    **_each("negative conjugate", Signature(1, "iufc")),
    **_each("absolute sign relu floor ceil rint", Signature(1, "iuf")),
    **_each("sqrt exp expm1 log log1p tanh erf sigmoid silu gelu gelu_tanh", Signature(1, "f")),
    **_each("sin cos tan arcsin arccos arctan sinh cosh arcsinh arccosh arctanh", Signature(1, "f")),
    **_each("equal not_equal less less_equal greater greater_equal", Signature(2, "biuf", True)),
    **_each("isnan isinf", Signature(1, "f", True)),
    **_each("bitwise_and bitwise_or bitwise_xor", Signature(2, "biu")),
    **_each("invert", Signature(1, "biu")),
    **_each("where", Signature(3, "biufc")),
}
OPS = frozenset({*SIGNATURES, "cast"})
SIMPLE_EXPONENTS = frozenset({0.5, 1, 2, 3, 4})  # a root, or a few multiplications
# Like comparisons, these jump, so they must see their operands as they would be stored.
_JUMPING = frozenset(
    ["floor_divide", "truncate_divide", "remainder", "fmod", "sign", "floor", "ceil", "rint"]
)


def apply(op: str, *operands: Any) -> Value:
    """At least one operand is a value. Python's numbers take the others' dtype, as in NumPy."""
    signature, graph = (
        SIGNATURES[op],
        next(operand.graph for operand in operands if isinstance(operand, Value)),
    )
    if len(operands) != signature.arity:
        raise ArgumentError(f"{op} takes {signature.arity} operands, got {len(operands)}")
    condition = [cast(graph.lift(operands[0]), bool)] if op == "where" else []
    given = [operand if is_number(operand) else graph.lift(operand) for operand in operands[len(condition) :]]
    if signature.gives_bool and len(given) == 2 and (exact := _integer_comparison(op, *given)) is not None:
        return exact
    stored = promoted(
        *(0 if _is_size(item) else item.dtype if isinstance(item, Value) else like(item) for item in given)
    )
    if widened(stored).kind in "biu" and "i" not in signature.kinds:
        stored = FLOAT64 if op == "divide" else promoted(stored, FLOAT32)
    dtype, jumps = widened(stored), signature.gives_bool or op in _JUMPING
    if dtype.kind not in signature.kinds:
        raise DTypeError(f"{op} does not take {dtype}")
    values = [
        *condition,
        *(
            cast(item if jumps else widen(item), dtype)
            if isinstance(item, Value)
            else cast(number(graph, item, stored if jumps else dtype), dtype)
            for item in given
        ),
    ]
    shapes = [value.shape for value in values]
    shape = layout.broadcast_shape(graph, shapes, f"{op} of {' and '.join(map(show, shapes))}")
    if op == "power" and shape == values[0].shape and (simpler := _simple_power(*values)) is not None:
        return narrow(simpler, stored)
    if signature.gives_bool:
        return graph.add(op, tuple(values), shape, np.dtype(bool))
    return narrow(graph.add(op, tuple(values), shape, dtype), stored)


def widen(x: Value) -> Value:
    """In the type that its arithmetic is done in."""
    return x.operands[0] if x.attributes.get("implied") else cast(x, widened(x.dtype))


def narrow(x: Value, dtype: DType) -> Value:
    """The result of arithmetic on operands of this dtype."""
    if dtype not in SHORT_FLOATS or x.dtype != FLOAT32:
        return x
    return x.graph.add("cast", (x,), x.shape, dtype, implied=True)


def saturate(x: Value, dtype: DType) -> Value:
    """To an integer type: rounds once, with ties to even, and clips to its range."""
    if widened(x.dtype).kind == "f":
        return cast(apply("rint", cast(x, widened(x.dtype))), dtype)
    return cast(clip(x, *limits(dtype)), dtype)


def _integer_comparison(op: str, x: Any, y: Any) -> Value | None:
    """NumPy compares integers exactly, even where no integer type holds both sides."""
    if _beyond(x, y) or _beyond(y, x):
        return apply(
            op, *((math.inf if like(side) > 0 else -math.inf) if is_number(side) else side for side in (x, y))
        )
    if (
        is_number(x)
        or is_number(y)
        or {x.dtype.kind, y.dtype.kind} != {"i", "u"}
        or promoted(x.dtype, y.dtype).kind != "f"
    ):
        return None
    negative = (x if x.dtype.kind == "i" else y) < 0
    return apply(
        "where", negative, *(apply(op, cast(x, dtype), cast(y, dtype)) for dtype in (float, np.uint64))
    )


def _beyond(given: Any, x: Any) -> int:
    """1 or -1 if `given` is a Python int above or below all that the integer tensor x can hold, else 0."""
    given = like(given)
    if type(given) is not int or not isinstance(x, Value) or x.dtype.kind not in "iu":
        return 0
    return (given > np.iinfo(x.dtype).max) - (given < np.iinfo(x.dtype).min)


def cast(x: Value, dtype: DTypeLike) -> Value:
    wanted = as_dtype(dtype, "astype")
    if x.dtype.kind == "c" and wanted.kind != "c":
        raise DTypeError(f"a cast from {x.dtype} to {wanted} would lose the imaginary part")
    if x.attributes.get("implied") and wanted == x.dtype:  # the user asks for this rounding
        (x,) = x.operands
    return x if wanted == x.dtype else x.graph.add("cast", (x,), x.shape, wanted)


def clip(x: Value, low: Any = None, high: Any = None) -> Value:
    x = x if low is None or _beyond(low, x) < 0 else apply("maximum", x, low)
    return x if high is None or _beyond(high, x) > 0 else apply("minimum", x, high)


def gelu(x: Value, approximate: str = "none") -> Value:
    if approximate not in ("none", "tanh"):
        raise ArgumentError(f"gelu: approximate is 'none' or 'tanh', got {approximate!r}")
    return apply("gelu" if approximate == "none" else "gelu_tanh", x)


def is_number(operand: Any) -> bool:
    return type(operand) in (bool, int, float, complex, Parameter)


def like(operand: Any) -> Any:
    """For a parameter, a number that stands for it. Anything else as it is."""
    return operand.like if type(operand) is Parameter else operand


def number(graph: Any, given: Any, dtype: DType) -> Value:
    with contextlib.suppress(OverflowError), np.errstate(over="ignore"):
        array = np.array(like(given), dtype)
        value: Value = given.as_value(dtype) if type(given) is Parameter else graph.constant(array)
        return value
    raise DTypeError(f"{like(given)} is outside the range of {dtype}")


def scalar(x: Value) -> Any:
    """The number that a constant of one element holds, through any views of it; else None."""
    while x.op in ("view", "reshape", "broadcast"):
        x = x.operands[0]
    return (
        x.attributes["load"]().item() if x.op == "constant" and all(size == 1 for size in x.shape) else None
    )


def is_all(x: Value, number: object) -> bool:
    """Whether it is a constant, broadcast or not, whose every element is this number."""
    while x.op == "broadcast":
        x = x.operands[0]
    return x.op == "constant" and bool((x.attributes["load"]() == number).all())


def _is_size(operand: Any) -> bool:
    """A named size stands for a Python int."""
    return (
        isinstance(operand, Value)
        and operand.op == "sizes"
        and isinstance(operand.attributes["values"][0], Symbol)
        and not operand.ndim
    )


def _simple_power(x: Value, exponent: Value) -> Value | None:
    known = scalar(exponent)
    if known not in SIMPLE_EXPONENTS:
        return None
    if known == 0.5:
        return apply("sqrt", x)
    result = x
    for _ in range(int(known) - 1):
        result = result * x
    return result
