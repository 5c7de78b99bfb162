"""One formula for each pointwise op, on vectors of any width."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..core.dtypes import DType
from . import maths
from .values import Value, choose
from .vectors import Vectors


class Step(NamedTuple):
    op: str
    operands: tuple[int, ...]  # the formula's inputs are numbered first, and then its steps
    dtype: DType


class Formula(NamedTuple):
    """Pointwise steps from some inputs to one result: the last step's, or with no steps the first input."""

    inputs: tuple[DType, ...]
    steps: tuple[Step, ...] = ()

    @property
    def cycles(self) -> float:
        """A rough cost for each vector."""
        return sum(_CYCLES.get(step.op, 0.5) for step in self.steps) + len(self.inputs) / 2

    @property
    def ops(self) -> list[str]:
        return [step.op for step in self.steps]

    @property
    def dtype(self) -> DType:
        return self.steps[-1].dtype if self.steps else self.inputs[0]

    @property
    def itemsize(self) -> int:
        """Of the widest type that it uses."""
        return max(dtype.itemsize for dtype in (*self.inputs, *(step.dtype for step in self.steps)))

    def then(self, other: Formula) -> Formula:
        """This one's result is the other's first input. The other's remaining inputs follow this one's."""
        inputs, steps = (*self.inputs, *other.inputs[1:]), list[Step]()
        own = [*range(len(self.inputs)), *range(len(inputs), len(inputs) + len(self.steps))]
        others = [own[-1], *range(len(self.inputs), len(inputs))]
        others += range(len(inputs) + len(self.steps), len(inputs) + len(self.steps) + len(other.steps))
        for formula, numbers in ((self, own), (other, others)):
            steps += (
                step._replace(operands=tuple(numbers[x] for x in step.operands)) for step in formula.steps
            )
        return Formula(inputs, tuple(steps))

    def evaluate(self, vectors: Vectors, inputs: Sequence[Value]) -> Value:
        """`vectors` gives the width."""
        values, dtypes = list(inputs), list(self.inputs)
        for op, operands, dtype in self.steps:
            arguments, source = [values[operand] for operand in operands], dtypes[operands[-1]]
            if op == "cast":
                values.append(vectors._replace(dtype=dtype).convert(arguments[0], source))
            else:
                values.append(FORMULAS[op](vectors._replace(dtype=source), *arguments))
            dtypes.append(dtype)
        return values[-1] if self.steps else values[0]


def _ordered(relation: str) -> Callable[..., Value]:
    return lambda v, x, y: x.compare(("u" if v.dtype.kind in "bu" else "s") + relation, y)


_less, _greater = _ordered("lt"), _ordered("gt")


def _extreme(beats: Callable[..., Value]) -> Callable[..., Value]:
    """NaN wins from either side."""
    return lambda v, x, y: choose(y.compare("ne", y), y, choose(beats(v, y, x), y, x))


def _multiply(v: Vectors, x: Value, y: Value) -> Value:
    if v.parts == 1:
        return x * y
    return maths.fma(v.part(x, 1), v.turned(y, 1), v.part(x, 0) * y)


def _divide(v: Vectors, x: Value, y: Value) -> Value:
    if v.parts == 1:
        return x / y
    # Scaling by the larger part keeps the squares in range. That part becomes 1 or -1, even if infinite.
    size, unit = maths.intrinsic("fabs", y), maths.intrinsic("copysign", y.function.value(1, y.type), y)
    is_flat = v.part(size, 0) >= v.part(size, 1)
    scale = choose(is_flat, v.part(size, 0), v.part(size, 1))
    real = choose(is_flat, v.part(unit, 0), v.part(y / scale, 0))
    imaginary = choose(is_flat, v.part(y / scale, 1), v.part(unit, 1))
    quotient = (real * x - imaginary * v.turned(x, 1)) / (real * real + imaginary * imaginary) / scale
    return choose(scale.compare("eq", 0), x / scale, quotient)


def _integer_division(v: Vectors, x: Value, y: Value) -> tuple[Value, Value]:
    """The quotient, rounded towards zero, and the rest. The two cases that trap give what NumPy gives."""
    signed, zero = v.dtype.kind == "i", y.compare("eq", 0)
    flips = y.compare("eq", -1) & signed
    quotient = x.apply("sdiv" if signed else "udiv", choose(~(zero | flips), y, 1))
    quotient = choose(~zero, choose(flips, -x, quotient), 0)
    return quotient, choose(~zero, x - quotient * y, 0)


def _fmod(v: Vectors, x: Value, y: Value) -> Value:
    return maths.from_libm("fmod", x, y) if x.type.is_float else _integer_division(v, x, y)[1]


def _rounds_down(v: Vectors, rest: Value, y: Value) -> Value:
    """Whether flooring differs from truncating."""
    return rest.compare("ne", 0) & (_less(v, rest, 0) ^ _less(v, y, 0))


def _remainder(v: Vectors, x: Value, y: Value) -> Value:
    rest = _fmod(v, x, y)
    rest = choose(_rounds_down(v, rest, y), rest + y, rest)
    return maths.intrinsic("copysign", rest, y) if x.type.is_float else rest


def _floor_divide(v: Vectors, x: Value, y: Value) -> Value:
    if x.type.is_float:
        rest = _fmod(v, x, y)
        quotient = choose(y.compare("eq", 0), x / y, maths.rounded("rint", (x - rest) / y))
        floor = choose(_rounds_down(v, rest, y), quotient - 1, quotient)
        return maths.intrinsic("copysign", floor, x / y)  # which only a zero can lack
    quotient, rest = _integer_division(v, x, y)
    return choose(_rounds_down(v, rest, y), quotient - 1, quotient)


def _power(v: Vectors, x: Value, y: Value) -> Value:
    if x.type.is_float:
        return maths.power(x, y)
    f = x.function
    result, square, bits = f.variable(f.value(1, x.type)), f.variable(x), f.variable(y)
    for _ in f.range(x.type.bits):
        result.set(choose((bits.get() & 1).compare("ne", 0), result.get() * square.get(), result.get()))
        square.set(square.get() * square.get())
        bits.set(bits.get().shifted("lshr", 1))
    return choose(~_less(v, y, 0) | x.compare("eq", 1) | x.compare("eq", -1), result.get(), 0)


def _where(v: Vectors, condition: Value, x: Value, y: Value) -> Value:
    return choose(v.spread(condition), x, y)


def _sign(v: Vectors, x: Value) -> Value:
    one = x.function.value(1, x.type)
    return choose(_greater(v, x, 0), one, choose(_less(v, x, 0), -one, x + 0))  # -0.0 becomes 0.0


def _rounding(name: str) -> Callable[..., Value]:
    return lambda _, x: maths.rounded(name, x) if x.type.is_float else x


def _plain(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda _, *operands: function(*operands)


_FROM_LIBM = {
    **{name: name for name in ("tan", "sinh", "cosh", "expm1", "log1p")},
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
}
_POLYNOMIAL = ("exp", "log", "tanh", "erf", "gelu", "gelu_tanh")

# Each takes the vectors of its last operand's dtype, and then its operands.
FORMULAS: dict[str, Callable[..., Value]] = {
    "add": lambda v, x, y: x | y if v.dtype.kind == "b" else x + y,
    "subtract": lambda _, x, y: x - y,
    "multiply": _multiply,
    "divide": _divide,
    "truncate_divide": lambda v, x, y: (
        maths.rounded("trunc", x / y) if x.type.is_float else _integer_division(v, x, y)[0]
    ),
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "fmod": _fmod,
    "power": _power,
    "maximum": _extreme(_greater),
    "minimum": _extreme(_less),
    "negative": lambda _, x: -x,
    "conjugate": lambda v, x: x if v.parts == 1 else v.negated(x, 1),
    "absolute": lambda v, x: maths.intrinsic("fabs", x) if x.type.is_float else choose(_less(v, x, 0), -x, x),
    "sign": _sign,
    "relu": lambda v, x: choose(_less(v, x, 0), x.function.value(0, x.type), x),
    **{name: _rounding(name) for name in ("floor", "ceil", "rint")},
    "sqrt": lambda _, x: maths.intrinsic("sqrt", x),
    **{name: _plain(getattr(maths, name)) for name in _POLYNOMIAL},
    "sin": lambda _, x: maths.sine(x),
    "cos": lambda _, x: maths.sine(x, cosine=True),
    "sigmoid": lambda _, x: maths.gated(x.function.value(1, x.type), x),
    "silu": lambda _, x: maths.gated(x, x),
    **{name: _plain(functools.partial(maths.from_libm, symbol)) for name, symbol in _FROM_LIBM.items()},
    "equal": lambda _, x, y: x.compare("eq", y),
    "not_equal": lambda _, x, y: x.compare("ne", y),
    "less": _less,
    "less_equal": _ordered("le"),
    "greater": _greater,
    "greater_equal": _ordered("ge"),
    "isnan": lambda _, x: x.compare("ne", x),
    "isinf": lambda _, x: maths.intrinsic("fabs", x).compare("eq", math.inf),
    "bitwise_and": lambda _, x, y: x & y,
    "bitwise_or": lambda _, x, y: x | y,
    "bitwise_xor": lambda _, x, y: x ^ y,
    "invert": lambda _, x: ~x,
    "where": _where,
}
_CYCLES = {
    **dict.fromkeys(("divide", "sqrt"), 4),
    **dict.fromkeys((*_POLYNOMIAL, "sigmoid", "silu", "sin", "cos"), 10),
    "power": 40,
    **dict.fromkeys((*_FROM_LIBM, "fmod", "remainder", "floor_divide", "truncate_divide"), 200),
}
