"""Softmax and the norms."""

import math

import numpy as np

from ...codegen import maths
from ...codegen.values import Index, Value, choose
from ...codegen.vectors import Vectors
from .line import Line, Term

_MOST_DEVIATIONS = 4  # from 0, of a mean that needs no more care


def softmax(line: Line) -> None:
    blanks, (first, again) = str(line.op.setting), line.kept(line.read)
    shift = finite_or_zero(line.fold(line.vectors, -math.inf, maths.at_least, first))
    weigh, weight = line.kept(lambda *place: maths.exp_nonpositive(again(*place) - shift))
    scale = line.spread(softmax_scale(line.rounded_sum(weigh), blanks))
    line.finish(lambda *place: scaled(weight(*place), scale, blanks))


def norm(line: Line) -> None:
    """Its statistics are worked out on totals, with an element for each line."""
    f, totals, setting = line.f, line.totals(line.vectors.dtype), line.op.setting
    eps = (
        line.after.inputs[0].broadcast(totals, 0, 0)
        if setting is None
        else f.value(float(setting), totals.type)
    )
    first, again = line.kept(line.read)
    centres = line.op.kind == "layer_norm"
    centre = f.value(0, totals.type)
    if centres:  # each term is divided, so that their sum cannot overflow
        share = line.spread(line.mean(f.value(1, totals.type)))
        centre = line.rounded_sum(lambda *place: first(*place) * share)
    spread_centre = line.spread(centre)

    def deviation(*place: Index) -> Value:
        return again(*place) - spread_centre if centres else again(*place)

    variance = line.rounded_sum(
        lambda *place: _square((deviation if centres else first)(*place)), divides=True
    )
    total = variance + eps
    is_usual = (total < math.inf) & (total >= _tiny(totals))
    if centres:  # else the rounding of the mean would show
        is_usual &= _square(centre) <= variance * _MOST_DEVIATIONS**2
    scale, offset = f.variable(_inverse_root(total)), f.variable(f.value(0, totals.type))
    for _ in f.when(line.in_any_line(~is_usual)):
        for variable, careful in zip((scale, offset), _with_care(line, deviation, total, eps), strict=True):
            variable.set(choose(is_usual, variable.get(), careful))
    factor, term = line.spread(scale.get()), line.spread(offset.get())
    line.finish(
        lambda *place: maths.fma(deviation(*place), factor, term) if centres else deviation(*place) * factor
    )


def _with_care(line: Line, deviation: Term, total: Value, eps: Value) -> tuple[Value, Value]:
    """What to multiply each deviation by, and then add.

    A power of two keeps the squares in range. The deviations' own mean is what rounding took from the line's.
    """
    f, totals = line.f, line.totals(line.vectors.dtype)
    power = 2.0 ** (np.finfo(totals.dtype).maxexp * 5 // 8)
    factor = choose(total < _tiny(totals), f.value(power, total.type), 1)
    factor = choose(total < math.inf, factor, 1 / power)
    spread_factor = line.spread(factor)
    rest = f.value(0, totals.type)
    if line.op.kind == "layer_norm":
        rest = line.rounded_sum(lambda *place: deviation(*place) * spread_factor, divides=True)
    spread_rest = line.spread(rest)
    variance = line.rounded_sum(
        lambda *place: _square(deviation(*place) * spread_factor - spread_rest), divides=True
    )
    inverse = _inverse_root(variance + eps * factor * factor)
    # A constant line gives exact zeros, unless eps is 0 too.
    is_constant = variance.compare("eq", 0)
    inverse = choose(is_constant, _inverse_root(eps) * 0, inverse)
    return inverse * factor, -rest * inverse


def _tiny(totals: Vectors) -> float:
    """Squares whose mean is below this may have lost digits."""
    limits = np.finfo(totals.dtype)
    return float(limits.tiny / limits.eps)


def _square(vector: Value) -> Value:
    return vector * vector


def _inverse_root(vector: Value) -> Value:
    return vector.function.value(1, vector.type) / maths.intrinsic("sqrt", vector)


def finite_or_zero(top: Value) -> Value:
    """What to subtract before exp: a line that is all -inf must give zeros there, not NaN."""
    return choose(top > -math.inf, top, 0)


def softmax_scale(total: Value, blanks: str) -> Value:
    """One over the sum of the weights, or 0 for a line that is to be blank."""
    scale = total.function.value(1, total.type) / total
    return (
        scale
        if blanks == "nan"
        else choose(total > 0 if blanks == "any" else total.compare("ne", 0), scale, 0)
    )


def scaled(vector: Value, scale: Value, blanks: str) -> Value:
    return vector * scale if blanks == "nan" else choose(scale.compare("ne", 0), vector * scale, 0)
