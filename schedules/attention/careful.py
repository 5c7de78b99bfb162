"""Attention's sums for one query, in double precision and as a running mean, which cannot overflow.

The fast forms multiply a hidden key's values by 0, which keeps a NaN, and they divide only at the end.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...codegen import maths
from ...codegen.builder import Function
from ...codegen.values import Index, Value, ceil_div, choose, minimum
from ...codegen.vectors import Vectors
from ...core.cpus import CPU
from ...core.dtypes import FLOAT64
from ..common.matrix import Matrix, load_row
from ..reduction.normalising import finite_or_zero, scaled, softmax_scale


class Operands(NamedTuple):
    q: Matrix
    k: Matrix
    v: Matrix
    masks: tuple[Matrix, ...]
    scale: Matrix | float
    out: Matrix


class Settings(NamedTuple):
    keys: Index
    depth: int
    value_depth: int
    causal: bool
    hidden: float
    blanks: str


def masked(scores: Value, masks: Sequence[Matrix], loaded: Sequence[Value], hidden: float) -> Value:
    """`loaded` holds a vector of each mask, converted to the scores' type."""
    for matrix, mask in zip(masks, loaded, strict=True):
        scores = choose(mask > 0, scores, hidden) if matrix.dtype.kind == "b" else scores + mask
    return scores


def row_bytes(cpu: CPU, depth: int) -> int:
    """Of a `WideSums`."""
    return (2 + ceil_div(depth * FLOAT64.itemsize, cpu.vector_bytes)) * cpu.vector_bytes


class WideSums:
    """In memory: the largest score so far, the sum of the weights, and the weighted mean of the values."""

    def __init__(self, f: Function, address: Value, depth: int) -> None:
        self._f, self._depth, self.vectors = f, depth, Vectors.widest(f.cpu, FLOAT64)
        self._top, self._total = address, address + f.cpu.vector_bytes
        self._mean = Matrix.dense(address + 2 * f.cpu.vector_bytes, FLOAT64, 0)

    def load(self, element: Matrix) -> Value:
        return element.broadcast(self.vectors, 0, 0)

    def clear(self) -> None:
        zero = self._f.value(0, self.vectors.type)
        self._top.store(self._f.value(-math.inf, zero.type))
        self._total.store(zero)
        for column, _ in _columns(self._f, self.vectors, self._depth):
            self._mean.element(0, column).store(zero)

    def add(self, top: Value, total: Value, values: Matrix) -> None:
        """Some keys' own largest score and sum of weights, and the weighted sum of their values."""
        vectors, earlier = self.vectors, self._top.load(self.vectors.type)
        raised = maths.at_least(earlier, top)
        fading, weight = (maths.exp_nonpositive(x - finite_or_zero(raised)) for x in (earlier, top))
        kept = self._total.load(vectors.type) * fading
        whole = kept + total * weight
        self._top.store(raised)
        self._total.store(whole)
        scale = softmax_scale(whole, "empty")
        kept, added = kept * scale, weight * scale
        for column, count in _columns(self._f, vectors, self._depth):
            place = self._mean.element(0, column)
            place.store(
                place.load(vectors.type) * kept + load_row(vectors, values.at(0, column), count) * added
            )

    def finish(self, out: Matrix, blanks: str) -> None:
        total = self._total.load(self.vectors.type)
        one = softmax_scale(
            total / maths.at_least(total, 1e-300), blanks
        )  # but for a row that is blank or NaN
        results = self.vectors._replace(dtype=out.dtype)
        for column, count in _columns(self._f, self.vectors, self._depth):
            mean = scaled(self._mean.element(0, column).load(total.type), one, blanks)
            results.store(out.element(0, column), results.convert(mean, FLOAT64), count)


def mend(f: Function, x: Operands, s: Settings, first: Value, end: Value, scratch: Value) -> None:
    """Replaces the results that are not finite. Masks hide values only in the op, with "empty" `blanks`."""
    vectors, sums = Vectors.widest(f.cpu, x.out.dtype), WideSums(f, scratch, s.value_depth)
    for query in f.range(first, end):
        out, check = x.out.at(query, 0), f.variable(f.value(0, vectors.type))
        for column, count in _columns(f, vectors, s.value_depth):
            check.set(maths.fma(load_row(vectors, out.at(0, column), count), 0, check.get()))
        for _ in f.when(check.get().compare("ne", 0).any()):
            sums.clear()
            for key in f.range(minimum(s.keys, query + 1) if s.causal else s.keys):
                score = sums.vectors.convert(
                    vectors.pick(_score(f, vectors, x, s, query, key), [0] * sums.vectors.width),
                    vectors.dtype,
                )
                for _ in f.when(score.compare("ne", -math.inf).any() if s.blanks == "empty" else True):
                    sums.add(score, f.value(1, score.type), x.v.at(key, 0))
            sums.finish(out, s.blanks)


def _score(f: Function, vectors: Vectors, x: Operands, s: Settings, query: Index, key: Index) -> Value:
    scale = x.scale.broadcast(vectors, 0, 0) if isinstance(x.scale, Matrix) else x.scale
    dot = f.variable(f.value(0, vectors.type))
    for column, count in _columns(f, vectors, s.depth):
        q, k = load_row(vectors, x.q.at(query, column), count), load_row(vectors, x.k.at(key, column), count)
        dot.set(maths.fma(q * scale, k, dot.get()))
    loaded = [mask.at(query, key).broadcast(vectors, 0, 0) for mask in x.masks]
    return masked(vectors.fold(dot.get(), Value.__add__), x.masks, loaded, s.hidden)


def _columns(f: Function, vectors: Vectors, depth: int) -> Iterator[tuple[Index, Index]]:
    """One loop, as little code matters more here than speed."""
    for column in f.range(0, depth, vectors.width):
        yield column, minimum(depth - column, vectors.width) if depth % vectors.width else vectors.width
