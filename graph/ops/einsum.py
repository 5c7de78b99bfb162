"""Einstein sums, as products of views.

A label that only one operand has need not join the rows or the columns: it can be an axis of the batch that
the other operand shares. So only summed labels ever have to be copied next to each other.
"""

import itertools
import math
import re
import string
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...core.dtypes import FLOAT32, SHORT_FLOATS, DType, promoted
from ...core.errors import ArgumentError, ShapeError
from ...core.sizes import MAX_ELEMENTS, MAX_RANK, show
from ...core.symbols import Size
from ..value import Value
from . import layout, pointwise, products

MAX_OPERANDS = 64
_TYPICAL_SIZE = 128  # for choosing an order where a size is named
_MOST_SEARCHED = 5  # operands, for which every order is tried
_WIDE = 8  # a side of a product that fills a vector
_LONG = 2**16  # a sum to one number that is worth making in parts, which threads can share
_DEEP = 32  # a sum that repays a copy


class Term(NamedTuple):
    labels: str
    value: Value

    def size(self, label: str) -> Size:
        return self.value.shape[self.labels.index(label)]

    def guess(self, labels: str) -> int:
        return math.prod(
            size if isinstance(size := self.size(label), int) else _TYPICAL_SIZE for label in labels
        )

    def arranged(self, groups: Sequence[str]) -> Value:
        """With an axis for each group of labels. One that it lacks has length 1."""
        own = ["".join(label for label in group if label in self.labels) for group in groups]
        ordered = self.value.transpose([self.labels.index(label) for label in "".join(own)])
        joined = ordered.reshape([layout.element_count([*map(self.size, group)]) for group in own if group])
        return layout.expand_dims(joined, [axis for axis, group in enumerate(own) if not group])

    def summed_to(self, kept: str) -> Term:
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        if not axes:
            return self
        if len(axes) == len(self.labels) > 1 and self.guess(self.labels) >= _LONG:
            return self.summed_to(self.labels[0]).summed_to("")
        terms = _unrounded(self.value)
        return Term(_among(self.labels, kept), pointwise.cast(terms.sum(axes), terms.dtype))


def _unrounded(x: Value) -> Value:
    """Short floats are rounded once, at the very end."""
    return pointwise.widen(x) if x.dtype in SHORT_FLOATS else x


def einsum(subscripts: str, *operands: Value) -> Value:
    what = f"einsum {subscripts!r:.80} of {', '.join(show(operand.shape) for operand in operands[:8])}"
    inputs, output = _parse(what, subscripts, [operand.ndim for operand in operands])
    dtype = promoted(*{operand.dtype for operand in operands})
    terms = [
        _diagonals(what, Term(labels, x if x.dtype == dtype else x.astype(dtype)))
        for labels, x in zip(inputs, operands, strict=True)
    ]
    sizes: dict[str, Size] = {}
    for term in terms:
        for label, size in zip(term.labels, term.value.shape, strict=True):
            name = repr(label) if label.isascii() else "..."
            (sizes[label],) = layout.broadcast_shape(
                term.value.graph, [(sizes.get(label, 1),), (size,)], what, f"the sizes of {name}"
            )
    # An axis of length 1 broadcasts, so the term does not depend on its label.
    terms = [
        Term(
            _among(labels, [x for x, size in zip(labels, value.shape, strict=True) if size != 1]),
            layout.squeeze(value),
        )
        for labels, value in terms
    ]
    for positions in _order(terms, output):
        first, *others = (terms.pop(position) for position in sorted(positions, reverse=True))
        while others:
            second = others.pop()
            later = "".join(term.labels for term in (*terms, *others))
            first = _contract(second, first, later + output, None if terms or others else output, dtype)
        terms.append(first)
    return pointwise.narrow(terms[0].summed_to(output).arranged(output), dtype)


def _among(labels: str, kept: Sequence[str]) -> str:
    return "".join(label for label in labels if label in kept)


def _parse(what: str, subscripts: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """The labels of each operand and of the result. An ellipsis gets labels that no user can write."""
    if not isinstance(subscripts, str):
        raise ArgumentError(f"{what}: the subscripts must be a string")
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    texts = left.split(",")
    for text in (*texts, right):
        if not re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", text[:200]) or len(text) > 200:
            raise ArgumentError(f"{what}: {text!r:.80} must be letters, with at most one '...'")
    if len(texts) != len(ranks) or len(ranks) > MAX_OPERANDS:
        limit = f", and the limit is {MAX_OPERANDS}" * (len(ranks) > MAX_OPERANDS)
        raise ArgumentError(
            f"{what}: the subscripts are for {len(texts)} operands, but there are {len(ranks)}{limit}"
        )
    spare, inputs, most = "".join(chr(0x100 + axis) for axis in range(MAX_RANK)), [], 0
    for text, rank in zip(texts, ranks, strict=True):
        unnamed = rank - len(text.replace("...", ""))
        if unnamed < 0 or (unnamed and "..." not in text):
            raise ShapeError(f"{what}: {text!r} does not fit an operand of rank {rank}")
        inputs.append(text.replace("...", spare[MAX_RANK - unnamed :]))
        most = max(most, unnamed)
    dots = spare[MAX_RANK - most :]
    if not arrow:
        return inputs, dots + "".join(sorted(x for x in left if x.isalpha() and left.count(x) == 1))
    if dots and "..." not in right:
        raise ArgumentError(f"{what}: the output needs a '...' for the axes that the operands' stand for")
    for label in right.replace("...", ""):
        if label not in left or right.count(label) > 1:
            raise ArgumentError(
                f"{what}: the output's {label!r} {'is repeated' if label in left else 'is in no operand'}"
            )
    return inputs, right.replace("...", dots)


def _diagonals(what: str, term: Term) -> Term:
    labels, x = term
    for second in reversed(range(len(labels))):
        if (first := labels.index(labels[second])) < second:
            x = x.graph.add(
                layout.DIAGONAL, x, what=f"{what}, at {labels[first]!r}", first=first, second=second
            )
            labels = labels[:second] + labels[second + 1 :]
    return Term(labels, x)


def _order(terms: Sequence[Term], output: str) -> list[tuple[int, ...]]:
    """NumPy's: the positions of the terms to take out in each step. Their result goes last."""
    labels = dict.fromkeys("".join(term.labels for term in terms))
    if len(terms) < 3 or len(labels) > len(string.ascii_letters):
        return [tuple(range(len(terms)))]
    letters = str.maketrans("".join(labels), string.ascii_letters[: len(labels)])
    subscripts = f"{','.join(term.labels for term in terms)}->{_among(output, list(labels))}".translate(
        letters
    )
    sizes = {label: term.size(label) for term in terms for label in term.labels}
    for typical in (_TYPICAL_SIZE, 2, 1):  # NumPy must be able to describe an array of each shape
        guesses = {label: max(size, 1) if isinstance(size, int) else typical for label, size in sizes.items()}
        shapes = [[guesses[label] for label in term.labels] for term in terms]
        if max(map(math.prod, shapes)) <= MAX_ELEMENTS:
            break
    hollow = (np.broadcast_to(np.int8(0), shape) for shape in shapes)
    method = "optimal" if len(terms) <= _MOST_SEARCHED else "greedy"
    return np.einsum_path(subscripts, *hollow, optimize=(method, 2**62))[0][1:]


def _contract(a: Term, b: Term, kept: str, wanted: str | None, dtype: DType) -> Term:
    """The result is laid out in the order `wanted`, or else much as the larger operand is."""
    a, b = a.summed_to(kept + b.labels), b.summed_to(kept + a.labels)
    larger, smaller = sorted((a, b), key=lambda term: -term.guess(term.labels))
    inner = "".join(label for label in larger.labels if label not in kept)
    if len(inner) > 1 and set(inner) == {*a.labels, *b.labels} and larger.guess(inner) >= _LONG:
        return _contract(a, b, inner[0], None, dtype).summed_to("")
    order = (
        _natural_order(larger.labels, smaller.labels, inner)
        if wanted is None
        else _among(wanted, a.labels + b.labels)
    )
    if not inner:
        return Term(order, _unrounded(a.arranged(order)) * _unrounded(b.arranged(order)))
    if set(a.labels) == set(b.labels) and larger.labels[-1] in kept and larger.guess(inner) >= _DEEP:
        # Long dot products across rows are a reduction, which reads its operands in order.
        terms = _unrounded(a.arranged(larger.labels)) * _unrounded(b.arranged(larger.labels))
        return Term(order, Term(larger.labels, terms).summed_to(order).arranged(order))
    rows, columns = _side(a, b, order, inner), _side(b, a, order, inner)
    if rows and order.endswith(rows):  # vectors lie along the columns
        a, b, rows, columns = b, a, columns, rows
    batch = [label for label in order if label not in rows + columns]
    short = (FLOAT32 if wanted is None else dtype) if dtype in SHORT_FLOATS else None
    product = products.matmul(a.arranged([*batch, rows, inner]), b.arranged([*batch, inner, columns]), short)
    shape = (*product.shape[:-2], *map(a.size, rows), *map(b.size, columns))
    result = Term("".join(batch) + rows + columns, product.reshape(shape)).arranged(order)
    return Term(order, result if wanted is not None else result.graph.add(layout.ORDERED, result))


def _natural_order(larger: str, smaller: str, inner: str) -> str:
    """The smaller's own labels take the place of the summed ones. A batch that was last stays last."""
    own = "".join(label for label in smaller if label not in larger)
    place = larger.index(inner[-1]) if inner else len(larger) - bool(larger and smaller.endswith(larger[-1]))
    return "".join(label for label in larger[:place] + own + larger[place:] if label not in inner)


def _side(term: Term, other: Term, order: str, inner: str) -> str:
    """The labels for its side of the product: the best run that is together in it and in the result."""
    own = "".join(label for label in term.labels if label not in other.labels)
    spans = itertools.combinations(range(len(own) + 1), 2)
    source = term.labels if inner in term.labels else own  # a copy can put anything together
    runs = [run for start, end in spans if (run := own[start:end]) in source and run in order]

    finest = _among(order, own)[-1:]

    def merit(run: str) -> tuple[bool, int]:
        """Short sums are bound by memory, so they must go through the result in order."""
        fills_vectors = order.endswith(run) and (term.labels.endswith(run) or term.guess(run) >= _WIDE)
        return run.endswith(finest) and (fills_vectors or term.guess(inner) < _DEEP), term.guess(run)

    best = max(runs, key=merit, default="")
    return own if term.guess(best) < 2 * _WIDE and term.guess(inner) >= _DEEP else best
