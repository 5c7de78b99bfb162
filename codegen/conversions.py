"""Converts vectors of real numbers between dtypes. In registers, short floats and int4 are raw bits."""

from ..core.dtypes import BFLOAT16, FLOAT8, FLOAT16, FLOAT32, INT4, INT8, SHORT_FLOATS, DType, limits, parts
from .maths import at_least, at_most, intrinsic
from .values import Type, Value, choose


def lane_type(dtype: DType) -> Type:
    """In memory. In registers a bool is one bit."""
    bits = dtype.itemsize * 8 // parts(dtype)
    return Type({32: "float", 64: "double"}[bits] if dtype.kind in "fc" and bits > 16 else f"i{bits}")


def convert(x: Value, source: DType, target: DType) -> Value:
    """As NumPy's `astype`, but floats saturate on their way to integers."""
    if source == target:
        return x
    if source in SHORT_FLOATS:
        return convert(_SHORT[source][0](x), FLOAT32, target)
    if source == INT4:
        return convert(x.shifted("shl", 4).shifted("ashr", 4), INT8, target)
    if target.kind == "b":
        return x.compare("ne", 0)
    if target in SHORT_FLOATS:
        single = _rounded_to_odd(x) if x.type.scalar == "double" else convert(x, source, FLOAT32)
        return _SHORT[target][1](single)
    type = lane_type(target).vector(x.type.lanes)
    if x.type.is_float and not type.is_float:
        x = _saturated(x, target)
    elif x.type.is_float:
        x = x.cast("fpext" if type.bits > x.type.bits else "fptrunc", type)
    elif type.is_float:
        x = x.cast("sitofp" if source.kind == "i" else "uitofp", type)
    else:
        x = x.cast("trunc" if type.bits < x.type.bits else "sext" if source.kind == "i" else "zext", type)
    return x & 15 if target == INT4 else x


def _as(x: Value, scalar: str, instruction: str = "bitcast") -> Value:
    return x.cast(instruction, Type(scalar, x.type.lanes))


def _saturated(x: Value, target: DType) -> Value:
    """NaN becomes 0. On x86, LLVM's own saturating casts go a lane at a time."""
    (low, high), type = limits(target), lane_type(target).vector(x.type.lanes)
    if high >= 2**31:
        name = f"llvm.fpto{'s' if low else 'u'}i.sat.{type.mangled}.{x.type.mangled}"
        return x.function.call(type, name, x)
    top = min(high, 2**31 - 128) if x.type.bits == 32 else high  # the greatest that the float holds
    whole = _as(at_most(at_least(choose(x.compare("eq", x), x, 0), low), top), "i32", "fptosi")
    return (whole if top == high else choose(x > top, x.function.value(high, whole.type), whole)).cast(
        "trunc", type
    )


def _from_bfloat16(x: Value) -> Value:
    return _as(_as(x, "i32", "zext").shifted("shl", 16), "float")


def _to_bfloat16(x: Value) -> Value:
    """To the nearest, ties to even. A NaN must not round into an infinity."""
    bits = _as(x, "i32")
    rounded = bits + (bits.shifted("lshr", 16) & 1) + 0x7FFF
    return _as(choose(x.compare("eq", x), rounded, 0x7FC00000).shifted("lshr", 16), "i16", "trunc")


def _converts_float16(x: Value) -> bool:
    """Without the instructions, LLVM would call a library that may not be there."""
    return bool(x.function.cpu.is_gpu or {"f16c", "neon"} & set(x.function.cpu.features))


def _from_float16(x: Value) -> Value:
    if _converts_float16(x):
        return _as(_as(x, "half"), "float", "fpext")
    bits = _as(x, "i32", "zext")
    size = bits & 0x7FFF
    rebiased = size.shifted("shl", 13) + (112 << 23)
    tiny = _as(_as(size, "float", "sitofp") * 2.0**-24, "i32")
    magnitude = choose(size < 0x400, tiny, choose(size < 0x7C00, rebiased, rebiased + (112 << 23)))
    return _as(magnitude | (bits ^ size).shifted("shl", 16), "float")


def _to_float16(x: Value) -> Value:
    if _converts_float16(x):
        return _as(_as(x, "half", "fptrunc"), "i16")
    size = at_most(intrinsic("fabs", x), 65536.0)
    bits = _as(size, "i32")
    normal = (bits + (bits.shifted("lshr", 13) & 1) + (0xFFF - (112 << 23))).shifted("lshr", 13)
    tiny = _as(size + 0.5, "i32") & 0x7FF  # the sum's last place is that of the subnormal numbers
    magnitude = choose(x.compare("eq", x), choose(size < 2.0**-14, tiny, normal), 0x7E00)
    return _as(magnitude | _as(x, "i32").shifted("lshr", 16) & 0x8000, "i16", "trunc")


def _from_float8(x: Value) -> Value:
    """It is e4m3, which has no infinity, and a NaN where the largest number would be."""
    bits = _as(x, "i32", "zext")
    size = bits & 0x7F
    tiny = _as(_as(size, "float", "sitofp") * 2.0**-9, "i32")
    magnitude = choose(size < 8, tiny, choose(size < 0x7F, size.shifted("shl", 20) + (120 << 23), 0x7FC00000))
    return _as(magnitude | (bits ^ size).shifted("shl", 24), "float")


def _to_float8(x: Value) -> Value:
    """What would round to above 448 is NaN, as in `ml_dtypes`."""
    size = intrinsic("fabs", x)
    bits = _as(size, "i32")
    normal = (bits + (bits.shifted("lshr", 20) & 1) + (0x7FFFF - (120 << 23))).shifted("lshr", 20)
    tiny = _as(size + 2.0**14, "i32") & 0xF
    magnitude = choose(size <= 464, choose(size < 2.0**-6, tiny, normal), 0x7F)
    return _as(magnitude | _as(x, "i32").shifted("lshr", 24) & 0x80, "i8", "trunc")


def _rounded_to_odd(x: Value) -> Value:
    """A double as a float that rounds to 16 bits as the double itself would."""
    single = _as(x, "float", "fptrunc")
    back = _as(single, "double", "fpext")
    towards_zero = _as(single, "i32") - _as(intrinsic("fabs", back) > intrinsic("fabs", x), "i32", "zext")
    return _as(towards_zero | _as(back.compare("ne", x), "i32", "zext"), "float")


_SHORT = {
    FLOAT16: (_from_float16, _to_float16),
    BFLOAT16: (_from_bfloat16, _to_bfloat16),
    FLOAT8: (_from_float8, _to_float8),
}
