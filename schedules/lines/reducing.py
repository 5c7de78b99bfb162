"""Reductions and running sums."""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from ...codegen.builder import Variable
from ...codegen.formulas import FORMULAS
from ...codegen.values import Index, Value
from ...codegen.vectors import Vectors, power_of_two
from ...core.dtypes import DType
from ..matrix import store_row
from .line import BLOCK, Line, Term

COMBINERS = {"sum": "add", "mean": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}


class Band(NamedTuple):
    """`BLOCK` rows from `start` on, and where the totals of those before are kept."""

    start: Index
    carry: Value


def total_dtype(kind: str, dtype: DType) -> DType:
    """The totals of single precision are kept in double."""
    rounds = dtype.kind in "fc" and kind in ("sum", "mean", "prod", "cumsum")
    return np.promote_types(dtype, np.float64) if rounds else dtype


def accumulate(line: Line, band: Band | None) -> None:
    f, kind, dtype = line.f, line.op.kind, line.vectors.dtype
    wide = Vectors(
        f.cpu, total_dtype(kind, dtype), power_of_two(line.op.period) if line.op.along else line.vectors.width
    )
    total = f.variable(f.value(_identity(kind, dtype), wide.type))
    for _ in f.when(band.start > 0) if band else ():
        assert band
        total.set(band.carry.load(wide.type))
    for part in [line.part(band.start, BLOCK)] if band else _parts(line):
        if kind == "cumsum":
            _run_on(part, wide, total)
        else:
            total.set(FORMULAS[COMBINERS[kind]](wide, total.get(), _combined(part, wide)))
    for more in f.branch(band.start + BLOCK < line.op.length if band else False):
        if band and more:
            band.carry.store(total.get())
        elif kind != "cumsum":
            whole, result = (
                line.mean(total.get()) if kind == "mean" else total.get(),
                wide._replace(dtype=dtype),
            )
            store_row(result, line.target, result.convert(whole, wide.dtype), line.lines)


def _parts(line: Line) -> Iterator[Line]:
    step = BLOCK * line.step
    if line.vectors.dtype.kind in "fc" and line.op.kind in ("sum", "mean") and line.sums_in_blocks:
        return (line.part(start, step) for start in line.f.range(0, line.op.length, step))
    return iter([line])


def _read_as(line: Line, vectors: Vectors) -> Term:
    return lambda *place: vectors.convert(line.read(*place), line.vectors.dtype)


def _combined(line: Line, wide: Vectors) -> Value:
    kind = line.op.kind
    vectors = (
        line.vectors if line.sums_in_blocks and kind != "prod" else line.vectors._replace(dtype=wide.dtype)
    )
    combine = partial(FORMULAS[COMBINERS[kind]], vectors)
    total = line.fold(vectors, _identity(kind, wide.dtype), combine, _read_as(line, vectors))
    return wide.convert(vectors.pick(total, range(wide.width)), vectors.dtype)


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
