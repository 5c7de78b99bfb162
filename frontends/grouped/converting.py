"""For problems that cannot run as they are: converts each array, or says what is wrong with it."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ...core import arrays
from ...core.dtypes import FLOAT32, INT64, UINT8, Array, DType, as_dtype, promoted
from ...core.errors import ArgumentError, DTypeError, ShapeError
from ...core.packing import PackedWeights
from ...core.sizes import show
from ...core.target import Target
from ...graph.ir import Graph
from ...graph.ops import groups, integers, pointwise
from ...graph.ops.products import transpose_flag
from ...lowering.backends import overlaps
from ..eager.dispatch import Asking
from .post_ops import Recipe
from .problems import OP, Problems, extras_of
from .running import attempt


def run(given: Problems, out_dtype: DTypeLike | None, target: Any) -> Any:
    p = given._replace(
        a=_converted("a", given.a),
        b=_converted("b", given.b),
        transpose_a=_normalised(functools.partial(transpose_flag, OP), given.transpose_a),
        transpose_b=_normalised(functools.partial(transpose_flag, OP), given.transpose_b),
        alpha=_normalised(_plain_number, given.alpha),
        beta=_normalised(_plain_number, given.beta),
    )
    if p.extras:
        # As in NumPy, a Python number must not widen the post-ops.
        like = promoted(as_dtype(p.a[0].dtype, f"{OP}: a"), as_dtype(p.b[0].dtype, f"{OP}: b"))
        like = FLOAT32 if like.itemsize < 4 else like
        entries = (
            [_number(x, promoted(like, x)) if pointwise.is_number(x) else x for x in extras_of(entry)]
            for entry in p.extras
        )
        p = p._replace(extras=tuple([_converted("extras", entry, i) for i, entry in enumerate(entries)]))
    outputs = given.c and [arrays.writable_view(x, f"{p.name}: out[{i}]") for i, x in enumerate(given.c)]
    if outputs and not all(map(arrays.takes_results, outputs)):  # the roster will only see copies of some
        overlaps.refuse_shared(outputs)
    p = p._replace(
        c=outputs
        and tuple(
            [x if arrays.takes_results(x) else arrays.copy(x, x.dtype.newbyteorder("=")) for x in outputs]
        )
    )
    marks = [_checked(p, index) for index in range(len(p.a))]
    if p.a_zero_point is not None or p.b_zero_point is not None:
        p = _with_sums_for_zero_points(p, target)
    if (results := attempt(p, out_dtype, target, marks)) is None:  # all else was checked
        raise ShapeError(f"{OP}: an array that an epilogue uses does not broadcast to a problem's result")
    if isinstance(target, Asking) or not outputs:
        return results
    for output, result in zip(outputs, results, strict=True):
        if output is not result:
            output[...] = result
    return list(given.c)


def _normalised(change: Callable[[Any], Any], option: Any) -> Any:
    return tuple(map(change, option)) if type(option) is tuple else change(option)


def _plain_number(factor: Any) -> Any:
    return (
        factor.item() if isinstance(factor, np.generic) else int(factor) if type(factor) is bool else factor
    )


def _number(given: Any, dtype: DType) -> Array:
    array: Array = pointwise.number(Graph(), given, dtype).attributes["load"]()
    return array


def _converted(what: str, things: Any, problem: int | None = None) -> tuple[Any, ...]:
    return tuple(
        [
            thing
            if type(thing) is PackedWeights and what == "b"
            else arrays.plain(arrays.view(thing, f"{OP}: {what}[{index if problem is None else problem}]"))
            for index, thing in enumerate(things)
        ]
    )


def _checked(problems: Problems, index: int) -> object:
    """Gives what sets it apart from others, beside its options."""
    p = problems.at(index)
    what, extras = f"{p.name}: problem {index}", p.extras or ()
    flips, _ = (p.transpose_a, p.transpose_b), Recipe.of(what, p)
    a, b = (x.shape[:: -1 if flip else 1] for x, flip in zip((p.a, p.b), flips, strict=True))
    if len(a) != 2 or len(b) != 2 or a[1] != b[0]:
        groups.check(
            what,
            *(
                graph.input(name, shape)
                for graph in [Graph()]
                for name, shape in zip("ab", (a, b), strict=True)
            ),
        )
    shape, packed = (a[0], b[1]), p.b.format if type(p.b) is PackedWeights else None
    if packed and flips[1]:
        raise ArgumentError(f"{what}: packed weights cannot be transposed. Pack their transpose")
    if p.c is not None and p.c.shape != shape:
        raise ShapeError(f"{what}: the result is {show(shape)}, but its array in out is {show(p.c.shape)}")
    for extra in extras:
        if extra.ndim > 2 or any(
            size not in (1, wanted) for size, wanted in zip(extra.shape[::-1], shape[::-1], strict=False)
        ):
            raise ShapeError(f"{what}: an extra of {show(extra.shape)} does not broadcast to {show(shape)}")
    for name, operands in (("a", problems.a), ("b", problems.b), ("out", problems.c)):
        if operands and operands[index].dtype != operands[0].dtype:
            raise DTypeError(
                f"{what}: {name} is {operands[index].dtype}, but it is {operands[0].dtype} in problem 0"
            )
    # The walk tells apart even equal dtypes, such as long and long long.
    return packed, *[(x.dtype.num, x.dtype.byteorder) for x in (p.a, p.b, p.c, *extras) if x is not None]


def _with_sums_for_zero_points(p: Problems, target: Any) -> Problems:
    """Each problem's zero points become the extras that `integers.centred` takes."""
    integers.check_bytes(OP, p.a[0].dtype, p.b[0].dtype)
    each: list[Any] = [p.at(index) for index in range(len(p.a))]
    shapes = [(*x.a.shape[:: -1 if x.transpose_a else 1], x.b.shape[not x.transpose_b]) for x in each]
    ones = np.broadcast_to(np.ones((), UINT8), (1, max(k for _, k, _ in shapes)))
    zero = [np.zeros((), INT64)] * len(each)
    row_sums, column_sums = (
        zero
        if needed is None or isinstance(target, Asking)
        else run(Problems(a, b, None, *flips), INT64, replace(Target.parse(target), libs=()))
        for needed, a, b, flips in (
            (p.b_zero_point, p.a, tuple(ones[:, :k].T for _, k, _ in shapes), (p.transpose_a, False)),
            (p.a_zero_point, tuple(ones[:, :k] for _, k, _ in shapes), p.b, (False, p.transpose_b)),
        )
    )
    terms = [
        (
            _zero_point(f"{OP}: problem {index}: a_zero_point", x.a_zero_point, (m, 1)),
            _zero_point(f"{OP}: problem {index}: b_zero_point", x.b_zero_point, (1, n)),
            row_sums[index],
            column_sums[index],
            np.array(k, INT64),
        )
        for index, (x, (m, k, n)) in enumerate(zip(each, shapes, strict=True))
    ]
    return p._replace(centring=tuple(terms))


def _zero_point(what: str, given: Any, shape: tuple[int, int]) -> Array:
    array = arrays.view(0 if given is None else given, what)
    integers.check_zero_point(what, Graph().input("zero point", array.shape, array.dtype), shape)
    return array.astype(INT64)
