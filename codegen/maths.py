"""Elementary functions on vectors of float32 or float64.

Each is a range reduction and a polynomial, whose coefficients are worked out here from the function
itself. Error bounds are in units of the type's epsilon; `tests/schedules/test_maths.py` holds them.
"""

import functools
import math
import struct
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

from .values import PTR, WORD, Type, Value, choose

LN2 = math.log(2)
# Code refers to no outside symbol, which could abort the loader. It fills in a table of these instead.
LIBM_TABLE, LIBDEVICE_PREFIX = "libm", "__nv_"
_LIBM_NAMES = (
    "sin cos tan asin acos atan sinh cosh asinh acosh atanh expm1 log1p pow fmod floor ceil rint trunc"
)
LIBM = [name + suffix for name in _LIBM_NAMES.split() for suffix in ("", "f")]


class FloatFormat(NamedTuple):
    mantissa: int  # bits
    bias: int
    ln2: tuple[float, float]  # in two parts, the first short enough to multiply exactly
    exp_terms: int
    log_terms: int
    erfc_terms: int
    erfc_limit: float  # from here on, erfc is below a quarter of epsilon
    pi: tuple[float, float, float]  # each what is left of it, rounded
    sine_terms: int
    sine_limit: float  # up to here, those three leave a remainder that is right to the last bit or so


def _parts_of_pi(code: str) -> tuple[float, float, float]:
    rest, parts = Fraction("3.14159265358979323846264338327950288419716939937510582097494459"), []
    for _ in range(3):
        parts.append(struct.unpack(code, struct.pack(code, rest))[0])
        rest -= Fraction(parts[-1])
    return parts[0], parts[1], parts[2]


_FORMATS = {
    "float": FloatFormat(23, 127, (355 / 512, LN2 - 355 / 512), 5, 4, 9, 4.0, _parts_of_pi("f"), 5, 1e4),
    "double": FloatFormat(
        52, 1023, (2977044471 / 2**32, 1.9082149292705877e-10), 12, 10, 32, 6.0, _parts_of_pi("d"), 9, 1e9
    ),
}


def _format(x: Value) -> FloatFormat:
    return _FORMATS[x.type.scalar]


def _bits(x: Value) -> Value:
    return x.cast("bitcast", Type(f"i{x.type.bits}", x.type.lanes))


def intrinsic(name: str, *arguments: Value) -> Value:
    type = arguments[0].type
    return arguments[0].function.call(type, f"llvm.{name}.{type.mangled}", *arguments)


def fma(x: Value, y: Value | float, z: Value | float) -> Value:
    """x y + z. It rounds once wherever the CPU can, never at LLVM's whim."""
    f = x.function
    if x.type.is_float and f.cpu.fuses_multiply_add:
        return intrinsic("fma", x, f.value(y, x.type), f.value(z, x.type))
    return x * y + z


def at_least(x: Value, bound: Value | float) -> Value:
    """A NaN in x stays, and one in the bound is ignored: a single instruction on x86."""
    return choose(x < bound, x.function.value(bound, x.type), x)


def at_most(x: Value, bound: Value | float) -> Value:
    return choose(x > bound, x.function.value(bound, x.type), x)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Lowest power first."""
    total = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in coefficients[-3::-1]:
        total = fma(total, x, coefficient)
    return total


@functools.cache
def _fit(function: Callable[[float], float], centre: float, radius: float, terms: int) -> list[float]:
    """Coefficients in `x - centre` of the polynomial through the function's Chebyshev points."""
    # In exact fractions: rounding here would cost the last two digits of a double.
    points = [centre + radius * math.cos(math.pi * (i + 0.5) / terms) for i in range(terms)]
    offsets, differences = (
        [Fraction(x) - Fraction(centre) for x in points],
        [Fraction(function(x)) for x in points],
    )
    for level in range(1, terms):  # Newton's divided differences
        for i in range(terms - 1, level - 1, -1):
            rise = (differences[i] - differences[i - 1]) / (offsets[i] - offsets[i - level])
            differences[i] = Fraction(round(rise * 2**400), 2**400)  # keeps the fractions short
    coefficients: list[Fraction] = []
    for difference, offset in zip(differences[::-1], offsets[::-1], strict=True):
        coefficients = [
            a - offset * b
            for a, b in zip([difference, *coefficients], [*coefficients, Fraction()], strict=True)
        ]
    return [float(coefficient) for coefficient in coefficients]


def _exp_tail(r: float) -> float:
    return sum(r**power / math.factorial(power + 2) for power in range(20))


def _exp_parts(x: Value) -> tuple[Value, Value]:
    """For x = n ln 2 + r: n as an integer with other bits above it, and expm1(r)."""
    form = _format(x)
    magic = 1.5 * 2.0**form.mantissa  # adding it rounds to an integer, left in the low bits
    shifted = fma(x, 1 / LN2, magic)
    n = shifted - magic
    r = fma(n, -form.ln2[1], fma(n, -form.ln2[0], x))
    return _bits(shifted), fma(polynomial(r, _fit(_exp_tail, 0, LN2 / 2, form.exp_terms)), r * r, r)


def _power_of_two(n: Value, like: Value) -> Value:
    form = _format(like)
    return (n + form.bias).shifted("shl", form.mantissa).cast("bitcast", like.type)


def _exp2_slope(f: float) -> float:
    return math.expm1(f * LN2) / f if abs(f) > 1e-9 else LN2


def _exp2_parts(x: Value, factor: float = 1) -> tuple[Value, Value]:
    """Two numbers whose product is 2**(x factor), for results that need not be right to the last bit.

    The exponent must be within the normal range, or one step below, where the result is 0.
    """
    form = _format(x)
    magic = 1.5 * 2.0**form.mantissa + form.bias
    shifted = x + magic if factor == 1 else fma(x, factor, magic)
    fraction = x - (shifted - magic) if factor == 1 else fma(x, factor, magic - shifted)
    scale = _bits(shifted).shifted("shl", form.mantissa).cast("bitcast", x.type)
    return polynomial(fraction, [1, *_fit(_exp2_slope, 0, 0.5, form.exp_terms)]), scale


def exp_nonpositive(x: Value) -> Value:
    """For softmax, where x <= 0: within (3 + |x| / 2) epsilon, relative, and 0 below the normal numbers."""
    near_one, scale = _exp2_parts(at_least(x, -_format(x).bias * LN2), 1 / LN2)
    return near_one * scale


def exp(x: Value) -> Value:
    """Within 2 epsilon, relative. Two half steps reach the subnormal and the largest results."""
    form = _format(x)
    n, rest = _exp_parts(at_most(at_least(x, -(form.bias + form.mantissa + 2) * LN2), (form.bias + 2) * LN2))
    n = n.shifted("shl", x.type.bits - 16).shifted("ashr", x.type.bits - 16)
    half = n.shifted("ashr", 1)
    return (rest + 1) * _power_of_two(half, x) * _power_of_two(n - half, x)


def tanh(x: Value) -> Value:
    """Within 3 epsilon, relative. It is e / (e + 2) for e = expm1(2 |x|), which cancels nothing."""
    form, size = _format(x), at_most(intrinsic("fabs", x), 20)
    magic = 1.5 * 2.0**form.mantissa + form.bias
    shifted = fma(size, 2 / LN2, magic)
    r = fma(shifted - magic, -LN2 / 2, size)  # its error grows with |x|, but counts for ever less
    tail = [c * 2 ** (power + 1) for power, c in enumerate(_fit(_exp_tail, 0, LN2 / 2, form.exp_terms))]
    scale = _bits(shifted).shifted("shl", form.mantissa).cast("bitcast", x.type)
    half = fma(fma(polynomial(r, tail), r * r, r), scale, fma(scale, 0.5, -0.5))
    return (_bits(half / (half + 1)) | _bits(x) ^ _bits(intrinsic("fabs", x))).cast("bitcast", x.type)


def gated(x: Value, gate: Value) -> Value:
    """x times sigmoid(gate), and 0 where that sigmoid is below the normal numbers."""
    limit = (_format(x).bias - 1) * LN2
    n, rest = _exp_parts(at_most(at_least(-gate, -limit), limit))
    scale = _power_of_two(n, x)
    return choose(gate < -limit, x.function.value(0, x.type), x / (fma(rest, scale, scale) + 1))


def _log_parts(x: Value) -> tuple[Value, Value]:
    """For a normal x = 2**n m: n, and m between sqrt(1/2) and sqrt(2)."""
    mantissa, bits = _format(x).mantissa, _bits(x)
    n = (bits - _bits(x.function.value(math.sqrt(0.5), x.type))).shifted("ashr", mantissa)
    m = (bits - n.shifted("shl", mantissa)).cast("bitcast", x.type)
    return n.cast("trunc", Type("i32", x.type.lanes)).cast("sitofp", x.type), m


def frexp(x: Value) -> tuple[Value, Value]:
    """A fraction from 1/2 up to 1, and its exponent as a float. Zeros, infinities and NaN are kept."""
    form, size = _format(x), intrinsic("fabs", x)
    subnormal = size < 2.0 ** (1 - form.bias)
    bits = _bits(choose(subnormal, x * 2.0**form.mantissa, x))
    n = (bits.shifted("lshr", form.mantissa) & 2 * form.bias + 1) - (form.bias - 1)
    fraction = (bits - n.shifted("shl", form.mantissa)).cast("bitcast", x.type)
    exponent = n.cast("trunc", Type("i32", x.type.lanes)).cast("sitofp", x.type)
    is_usual = (size > 0) & (size < math.inf)
    return choose(is_usual, fraction, x), choose(subnormal, exponent - form.mantissa, exponent)


def ldexp(x: Value, exponent: Value) -> Value:
    """x 2**exponent, for a whole float. Two half steps reach the subnormal and the largest results."""
    limit = 2 * (_format(x).bias - 1)
    n = at_most(at_least(exponent, -limit), limit).cast("fptosi", Type("i32", x.type.lanes))
    n = n.cast("sext", _bits(x).type)
    half = n.shifted("ashr", 1)
    return x * _power_of_two(half, x) * _power_of_two(n - half, x)


def log(x: Value) -> Value:
    """Within 2 epsilon, relative. With x = 2**n m, log m = 2 atanh((m - 1) / (m + 1))."""
    f, form = x.function, _format(x)
    subnormal = x < 2.0 ** (1 - form.bias)
    n, m = _log_parts(choose(subnormal, x * 2.0**form.mantissa, x))
    n, s = choose(subnormal, n - form.mantissa, n), (m - 1) / (m + 1)
    tail = polynomial(s * s, [2 / (2 * power + 3) for power in range(form.log_terms)]) * (s * s)
    result = fma(n, form.ln2[0], fma(n, form.ln2[1], fma(s, tail - (m - 1), m - 1)))
    special = choose(
        x.compare("eq", 0), f.value(-math.inf, x.type), choose(x < 0, f.value(math.nan, x.type), x)
    )
    return choose((x > 0) & (x < math.inf), result, special)


def _log_erfc_slope(a: float) -> float:
    return (math.log1p(-math.erf(a)) if a < 0.5 else math.log(math.erfc(a))) / a


def _log_erfc(a: Value, stretch: float = 1, unit: float = 1) -> Value:
    """log(erfc(a * stretch)) / (a * unit), for a from 0 to the limit."""
    form = _format(a)
    centre = form.erfc_limit / 2
    slope = _fit(_log_erfc_slope, centre, centre, form.erfc_terms)
    return polynomial(
        a - centre / stretch, [c * stretch ** (power + 1) / unit for power, c in enumerate(slope)]
    )


def erf(x: Value) -> Value:
    """Within 16 epsilon, relative. It is -expm1(log erfc |x|)."""
    a = at_most(intrinsic("fabs", x), _format(x).erfc_limit)
    n, rest = _exp_parts(_log_erfc(a) * a)
    scale = _power_of_two(n, x)
    return intrinsic("copysign", fma(rest, scale, scale - 1), x)


def gelu(x: Value) -> Value:
    """Within 8 epsilon of |x|. It is max(x, 0) - |x| erfc(|x| / sqrt 2) / 2."""
    limit, a = _format(x).erfc_limit * math.sqrt(2), intrinsic("fabs", x)
    a = choose(a < limit, a, 0)
    near_one, scale = _exp2_parts(fma(_log_erfc(a, math.sqrt(0.5), LN2), a, -1))
    return fma(near_one * scale, -a, at_least(x, 0))


def gelu_tanh(x: Value) -> Value:
    """Within 4 epsilon of |x|. (1 + tanh u) / 2 is 1 / (1 + exp(-2 u))."""
    form, slope = _format(x), -2 * math.sqrt(2 / math.pi) / LN2
    x = at_least(x, -((form.bias / 2 / (-slope * 0.044715)) ** (1 / 3)))  # the result is 0 long before
    near_one, scale = _exp2_parts(at_least(fma(x * x, slope * 0.044715, slope) * x, -form.bias))
    return x / fma(near_one, scale, 1)


def _sine_tail(square: float) -> float:
    return sum((-square) ** power / -math.factorial(2 * power + 3) for power in range(15))


def sine(x: Value, cosine: bool = False) -> Value:
    """Within 2 epsilon, relative. With x = n pi + r, it is sin r or -sin r. A cosine's n ends in a half."""
    f, form, name = x.function, _format(x), "cos" if cosine else "sin"
    if f.cpu.is_gpu or not f.cpu.fuses_multiply_add:
        return from_libm(name, x)
    magic, size = 1.5 * 2.0**form.mantissa, intrinsic("fabs", x)
    shifted = fma(size, 1 / math.pi, 0.5) + magic if cosine else fma(size, 1 / math.pi, magic)
    n, r = (shifted - magic) - 0.5 * cosine, size
    for part in form.pi:
        r = fma(n, -part, r)
    tail = polynomial(r * r - 1.25, _fit(_sine_tail, 1.25, 1.25, form.sine_terms))
    sign = _bits(shifted).shifted("shl", x.type.bits - 1) ^ (0 if cosine else _bits(x) ^ _bits(size))
    usual, large = (_bits(fma(tail, r * r * r, r)) ^ sign).cast("bitcast", x.type), size > form.sine_limit
    return _mended(usual, large, lambda: from_libm(name, x))


def _mended(usual: Value, wrong: Value, right: Callable[[], Value]) -> Value:
    """`right` is computed only if some lane needs it."""
    result = usual.function.variable(usual)
    for _ in usual.function.when(wrong.any()):
        result.set(choose(wrong, right(), usual))
    return result.get()


def _exact_sum(larger: Value, smaller: Value) -> tuple[Value, Value]:
    """The rounded sum, and what rounding lost."""
    total = larger + smaller
    return total, (larger - total) + smaller


def _exact_product(x: Value, y: Value | float) -> tuple[Value, Value]:
    product = x * y
    return product, fma(x, y, -product)


def _atanh_tail(square: float) -> float:
    return sum(2 * square**power / (2 * power + 5) for power in range(15))


def _long_log(x: Value) -> tuple[Value, Value]:
    """Of a normal number, as a sum of two floats. It is n ln 2 + 2 s + 2 s**3 / 3 + ..., as for `log`."""
    form, (n, m) = _format(x), _log_parts(x)
    inverse = x.function.value(1, x.type) / (m + 1)
    s = (u := m - 1) * inverse
    s_lost = fma(-s, u, fma(s, -2, u)) * inverse
    square, square_lost = _exact_product(s, s)
    cube, cube_lost = _exact_product(square, s)
    two_thirds = Fraction(round(Fraction(2, 3) * 2**form.mantissa), 2**form.mantissa)
    third, third_lost = _exact_product(cube, float(two_thirds))
    tail = polynomial(square, _fit(_atanh_tail, 0, 0.0295, form.log_terms))
    rest = fma(cube, fma(tail, square, float(Fraction(2, 3) - two_thirds)), third_lost)
    rest = fma(fma(square_lost, s, cube_lost), 2 / 3, fma(s_lost, fma(square, fma(square, 2, 2), 2), rest))
    part, part_lost = _exact_sum(s + s, third)
    total, total_lost = _exact_sum(n * form.ln2[0], part)
    return _exact_sum(total, fma(n, form.ln2[1], rest + part_lost + total_lost))


def _long_exp(x: Value, lost: Value) -> Value:
    """exp(x + lost), if that is a normal number. Only its last step rounds by much."""
    form = _format(x)
    magic = 1.5 * 2.0**form.mantissa
    shifted = fma(x, 1 / LN2, magic)
    n = shifted - magic
    r, r_lost = _exact_sum(fma(n, -form.ln2[0], x), fma(n, -form.ln2[1], lost))
    tail = polynomial(r, _fit(_exp_tail, 0, LN2 / 2, form.exp_terms + (x.type.bits == 32)))
    start, start_lost = _exact_sum(x.function.value(1, x.type), r)
    return (start + fma(tail, r * r, fma(r_lost, start, start_lost))) * _power_of_two(_bits(shifted), x)


def power(x: Value, y: Value) -> Value:
    """Within 1 epsilon, relative, and exact if the type holds the result. It is exp(y log x)."""
    f, form, size = x.function, _format(x), intrinsic("fabs", x)
    if not f.cpu.fuses_multiply_add:
        return from_libm("pow", x, y)
    logarithm, lost = _long_log(size)
    exponent, exponent_lost = _exact_product(y, logarithm)
    usual, least = _long_exp(exponent, fma(y, lost, exponent_lost)), 2.0 ** (1 - form.bias)
    in_range = (intrinsic("fabs", exponent) < (form.bias - 2) * LN2) & (size < math.inf)

    def of_any_sign() -> Value:
        blank = x.compare("eq", 0) & (y >= 0)
        result = choose(blank, choose(y.compare("eq", 0), f.value(1, x.type), 0), usual)
        whole = rounded("rint", y).compare("eq", y)
        odd = whole & rounded("rint", y * 0.5).compare("ne", y * 0.5)
        result = choose(odd, intrinsic("copysign", result, x), result)
        result = choose((x < 0) & ~whole, f.value(math.nan, x.type), result)
        return _mended(result, ~(blank | in_range & (size >= least)), lambda: _library_power(x, y))

    return _mended(usual, ~(in_range & (x >= least)), of_any_sign)


def _library_power(x: Value, y: Value) -> Value:
    """libdevice's float32 power can be more than an epsilon out."""
    wide = Type("double", x.type.lanes) if x.function.cpu.is_gpu else x.type
    return from_libm("pow", x.cast("fpext", wide), y.cast("fpext", wide)).cast("fptrunc", x.type)


def rounded(how: str, x: Value) -> Value:
    """`how` is floor, ceil, rint or trunc."""
    cpu = x.function.cpu
    return intrinsic(how, x) if cpu.is_gpu or {"sse4.1", "neon"} & set(cpu.features) else from_libm(how, x)


def from_libm(name: str, *arguments: Value) -> Value:
    """The C library's function, or on a GPU that of NVIDIA's libdevice, a lane at a time."""
    f, type = arguments[0].function, arguments[0].type
    lane, name = Type(type.scalar), name + "f" * (type.bits == 32)
    if f.cpu.is_gpu:
        f.unit.declare(f"declare {lane} @{LIBDEVICE_PREFIX}{name}({', '.join([str(lane)] * len(arguments))})")
        result = arguments[0]
        for index in range(type.lanes):
            numbers = (f.emit(lane, f"extractelement {x}, i32 {index}") for x in arguments)
            number = f.call(lane, LIBDEVICE_PREFIX + name, *numbers)
            result = f.emit(type, f"insertelement {result}, {number}, i32 {index}")
        return result
    f.unit.reserve(LIBM_TABLE, len(LIBM) * WORD)
    function, size = f.address_of(LIBM_TABLE).word(LIBM.index(name), PTR), type.bits // 8
    buffers = [f.stack(type.lanes * size) for _ in arguments]
    for buffer, argument in zip(buffers, arguments, strict=True):
        buffer.store(argument)
    for offset in f.range(0, type.lanes * size, size):
        (buffers[0] + offset).store(
            f.call(lane, function, *((buffer + offset).load(lane) for buffer in buffers))
        )
    return buffers[0].load(type)
