"""Pointwise ops, under NumPy's names and with its broadcasting and promotion.

An op on 16-bit floats is the float32 one between *implied* casts. Where one op's result goes straight into
another, the two implied casts cancel, so a fused chain rounds once.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ...core.dtypes import FLOAT32, FLOAT64, SHORT_FLOATS, Array, DType, as_dtype, limits, promoted, widened
from ...core.errors import ArgumentError, DTypeError
from ...core.sizes import show
from ...core.symbols import Symbol
from ..op import FLAG, Op, TensorType, expect
from ..value import UFUNCS, Parameter, Value, graph_of, numpy_function
from . import layout
from .sources import CONSTANT, SIZES

if TYPE_CHECKING:
    from ..samples import Sample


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
_BOOL = np.dtype(bool)
SIMPLE_EXPONENTS = frozenset({0.5, 1, 2, 3, 4})  # a root, or a few multiplications
# Like comparisons, these jump, so they must see their operands as they would be stored.
_JUMPING = frozenset(
    ["floor_divide", "truncate_divide", "remainder", "fmod", "sign", "floor", "ceil", "rint"]
)

_erf, _erfc = (np.vectorize(function, otypes=[float]) for function in (math.erf, math.erfc))


def _sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


def _gated(x: Array, gate: Array) -> Any:
    return np.where(gate == 0, 0, x * gate)  # the limit at -inf is 0


def _truncate_divide(x: Array, y: Array) -> Any:
    return np.trunc(x / y) if x.dtype.kind == "f" else (x - np.fmod(x, y)) // y


def _power(x: Array, y: Array) -> Any:
    """NumPy refuses negative powers of integers. They are rounded towards zero."""
    if x.dtype.kind != "i":
        return np.power(x, y)
    return np.where(y < 0, (abs(x) == 1) * x ** (y & 1), x ** np.maximum(y, 0))


_NOT_NUMPYS: dict[str, Callable[..., Any]] = {
    "truncate_divide": _truncate_divide,
    "power": _power,
    "rint": np.round,
    "relu": lambda x: np.maximum(x, 0),
    "erf": _erf,
    "sigmoid": _sigmoid,
    "silu": lambda x: _gated(x, _sigmoid(x)),
    "gelu": lambda x: _gated(x, _erfc(-x / math.sqrt(2)) / 2),
    "gelu_tanh": lambda x: _gated(x, _sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
}
REFERENCES = {name: _NOT_NUMPYS.get(name) or getattr(np, name) for name in SIGNATURES}


def _define(name: str, signature: Signature) -> Op:
    arity, kinds, gives_bool = signature

    def infer(what: str, *operands: Value) -> TensorType:
        dtype = operands[-1].dtype
        wanted = [_BOOL, dtype, dtype] if name == "where" else [dtype] * arity
        is_computed = dtype.kind in kinds and dtype == widened(dtype)
        expect(is_computed and [x.dtype for x in operands] == wanted, what, "it does not take these dtypes")
        shape = layout.broadcast_shape(operands[0].graph, [x.shape for x in operands], what)
        return shape, _BOOL if gives_bool else dtype

    def sample(s: Sample, by_rows: bool) -> Value:
        dtype = "float32" if "f" in kinds else "int32"
        others = (s.numbers((48,), dtype) for _ in range(arity - 1))
        first = s.numbers((3, 7, 48), dtype, by_rows)
        return s.graph.add(OPS[name], cast(first, bool) if name == "where" else first, *others)

    return Op(
        name,
        infer=infer,
        reference=lambda _, *operands: REFERENCES[name](*operands),
        samples=[functools.partial(sample, by_rows=by_rows) for by_rows in (True, False)],
        is_pointwise=True,
    )


OPS = {name: _define(name, signature) for name, signature in SIGNATURES.items()}


def _infer_cast(what: str, x: Value, *, dtype: DType, implied: bool = False) -> TensorType:
    if x.dtype.kind == "c" and dtype.kind != "c":
        raise DTypeError(f"a cast from {x.dtype} to {dtype} would lose the imaginary part")
    return x.shape, dtype


def _converted(node: Value, x: Array, *, dtype: DType, implied: bool = False) -> Any:
    """Floats saturate on their way to integers, and NaN becomes 0."""
    if x.dtype.kind != "f" or widened(dtype).kind not in "iu":
        return x
    low, high = limits(dtype)
    inside = np.where((x > low) & (x < high), x, 0).astype(widened(dtype))
    return np.where(x >= high, high, np.where(x <= low, low, inside))


CAST = Op(
    "cast",
    infer=_infer_cast,
    reference=_converted,
    samples=[lambda s: (s.numbers((40,)) * 99.5).astype("int8"), lambda s: s.numbers((40,), "float16") / 3],
    optional_attributes={"implied": FLAG},
    declared=("dtype",),
    is_pointwise=True,
)


def apply(op: str, *operands: Any) -> Value:
    """At least one operand is a value. Python's numbers take the others' dtype, as in NumPy."""
    signature, graph = SIGNATURES[op], graph_of(*operands)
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
    what = f"{op} of {' and '.join([show(value.shape) for value in values])}"
    if op == "power" and (simpler := _simple_power(what, *values)) is not None:
        return narrow(simpler, stored)
    return narrow(graph.add(OPS[op], *values, what=what), stored)


UFUNCS.update({name: functools.partial(apply, name) for name in SIGNATURES})


def widen(x: Value) -> Value:
    """In the type that its arithmetic is done in."""
    return x.operands[0] if x.attributes.get("implied") else cast(x, widened(x.dtype))


def narrow(x: Value, dtype: DType) -> Value:
    """The result of arithmetic on operands of this dtype."""
    if dtype not in SHORT_FLOATS or x.dtype != FLOAT32:
        return x
    return x.graph.add(CAST, x, dtype=dtype, implied=True)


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


@numpy_function("astype")
def cast(x: Value, dtype: DTypeLike) -> Value:
    wanted = as_dtype(dtype, "astype")
    if x.attributes.get("implied") and wanted == x.dtype:  # the user asks for this rounding
        (x,) = x.operands
    return x if wanted == x.dtype else x.graph.add(CAST, x, dtype=wanted)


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
    while x.op in (layout.VIEW, layout.RESHAPE, layout.BROADCAST):
        x = x.operands[0]
    return x.attributes["load"]().item() if x.op is CONSTANT and all(size == 1 for size in x.shape) else None


def is_all(x: Value, number: object) -> bool:
    """Whether it is a constant, broadcast or not, whose every element is this number."""
    while x.op is layout.BROADCAST:
        x = x.operands[0]
    return x.op is CONSTANT and bool((x.attributes["load"]() == number).all())


def _is_size(operand: Any) -> bool:
    """A named size stands for a Python int."""
    return (
        isinstance(operand, Value)
        and operand.op is SIZES
        and isinstance(operand.attributes["values"][0], Symbol)
        and not operand.ndim
    )


def _simple_power(what: str, x: Value, exponent: Value) -> Value | None:
    known = scalar(exponent)
    if (
        known not in SIMPLE_EXPONENTS
        or layout.broadcast_shape(x.graph, (x.shape, exponent.shape), what) != x.shape
    ):
        return None
    if known == 0.5:
        return apply("sqrt", x)
    result = x
    for _ in range(int(known) - 1):
        result = result * x
    return result
