"""Reductions and running sums."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from ...codegen import maths
from ...codegen.builder import Variable
from ...codegen.formulas import FORMULAS
from ...codegen.values import Index, Value, choose
from ...codegen.vectors import Vectors
from ...core.dtypes import DType
from ..common.matrix import store_row
from .line import BLOCK, Line, Term, in_double

_HEADROOM = 2.0**32
_SINGLES_IN_A_DOUBLE = 6  # factors of float32, whose product float64 always holds
COMBINERS = {"sum": "add", "mean": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}


class Band(NamedTuple):
    """`BLOCK` rows from `start` on, and where the totals of those before are kept."""

    start: Index
    carry: Value


def total_dtype(kind: str, dtype: DType) -> DType:
    """The totals of single precision are kept in double."""
    rounds = dtype.kind in "fc" and kind in ("sum", "mean", "prod", "cumsum")
    return in_double(dtype) if rounds else dtype


def accumulate(line: Line, band: Band | None) -> None:
    f, kind, dtype = line.f, line.op.kind, line.vectors.dtype
    wide = line.totals(total_dtype(kind, dtype))
    total = f.variable(f.value(_identity(kind, dtype), wide.type))
    for _ in f.when(band.start > 0) if band else ():
        assert band
        total.set(band.carry.load(wide.type))
    part = line.part(band.start, BLOCK) if band else line
    if kind == "cumsum":
        _run_on(part, wide, total)
    elif kind == "prod" and dtype.kind == "f" and band:  # in order, as NumPy does
        for place in part.walk():
            total.set(total.get() * _read_as(part, wide)(*place))
    else:
        total.set(FORMULAS[COMBINERS[kind]](wide, total.get(), _combined(part, wide)))
    for more in f.branch(band.start + BLOCK < line.op.length if band else False):
        if band and more:
            band.carry.store(total.get())
        elif kind != "cumsum":
            whole, result = (
                line.mean(total.get()) if kind == "mean" else total.get(),
                wide._replace(dtype=line.target.dtype),
            )
            store_row(result, line.target, result.convert(whole, wide.dtype), line.lines)


def _read_as(line: Line, vectors: Vectors) -> Term:
    return lambda *place: vectors.convert(line.read(*place), line.vectors.dtype)


def _combined(line: Line, wide: Vectors) -> Value:
    kind, vectors = line.op.kind, line.vectors
    if vectors.dtype.kind in "fc" and kind in ("sum", "mean"):
        return _sum(line, wide)
    if vectors.dtype.kind == "f" and kind == "prod":
        return _product(line, wide)
    total = line.fold(
        vectors, _identity(kind, wide.dtype), partial(FORMULAS[COMBINERS[kind]], vectors), line.read
    )
    return line.as_totals(vectors, total, wide)


def _sum(line: Line, wide: Vectors) -> Value:
    """A lane's sum may overflow where the whole does not. Then the terms are summed again, scaled down."""
    totals, total = line.sum(line.read)
    result = line.f.variable(wide.convert(total, totals.dtype))
    overflowed = (total - total).compare("ne", 0)
    for _ in line.f.when(line.op.along and overflowed.any()):
        _, scaled = line.sum(lambda *place: line.read(*place) * (1 / _HEADROOM))
        result.set(choose(overflowed, wide.convert(scaled, totals.dtype) * _HEADROOM, result.get()))
    return result.get()


def _product(line: Line, wide: Vectors) -> Value:
    """Exponents are added apart, since a lane's product may leave the range where the whole does not."""
    f, vectors = line.f, line.vectors._replace(dtype=wide.dtype)
    fractions, exponents = (f.variable(f.value(start, vectors.type)) for start in (1, 0))

    def normalise() -> None:
        fraction, exponent = maths.frexp(fractions.get())
        fractions.set(fraction)
        exponents.set(exponents.get() + exponent)

    has_room = line.sums_in_blocks and line.vectors.dtype != wide.dtype
    for block in line.blocks(_SINGLES_IN_A_DOUBLE) if has_room else [()]:
        for place in line.walk(*block):
            line.update(vectors, fractions, fractions.get() * _read_as(line, vectors)(*place), place[2])
            if not has_room:
                normalise()
        if has_room:
            normalise()
    fraction = line.as_totals(vectors, line.joined(vectors, fractions.get(), Value.__mul__), wide)
    exponent = line.as_totals(vectors, line.joined(vectors, exponents.get(), Value.__add__), wide)
    return maths.ldexp(fraction, exponent)


def _run_on(line: Line, wide: Vectors, total: Variable) -> None:
    def running(*place: Index) -> Value:
        total.set(total.get() + _read_as(line, wide)(*place))
        return line.vectors.convert(total.get(), wide.dtype)

    line.finish(running)


def _identity(kind: str, dtype: DType) -> float:
    if kind not in ("max", "min"):
        return int(kind == "prod")
    ends = (
        (-math.inf, math.inf)
        if dtype.kind == "f"
        else (0, 1)
        if dtype.kind == "b"
        else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    )
    return ends[kind == "min"]
