"""Softmax and the norms."""

import math

from ...codegen import maths
from ...codegen.values import Value, choose
from .line import Line, Term


def softmax(line: Line) -> None:
    blanks, (first, again) = str(line.op.setting), line.kept(line.read)
    shift = finite_or_zero(line.fold(line.vectors, -math.inf, maths.at_least, first))
    weigh, weight = line.kept(lambda *place: maths.exp_nonpositive(again(*place) - shift))
    scale = softmax_scale(line.fold(line.vectors, 0, Value.__add__, weigh), blanks)
    line.finish(lambda *place: scaled(weight(*place), scale, blanks))


def norm(line: Line) -> None:
    def mean(term: Term) -> Value:
        return line.mean(line.fold(line.vectors, 0, Value.__add__, term))

    def square(vector: Value) -> Value:
        return vector * vector

    first, again = line.kept(line.read)
    centre, read = (mean(first), again) if line.op.kind == "layer_norm" else (0, first)
    variance = mean(lambda *place: square(read(*place) - centre))
    eps = (
        line.after.inputs[0].broadcast(line.vectors, 0, 0)
        if line.op.setting is None
        else float(line.op.setting)
    )
    scale = line.f.value(1, variance.type) / maths.intrinsic("sqrt", variance + eps)
    line.finish(lambda *place: (again(*place) - centre) * scale)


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
