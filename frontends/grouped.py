"""`grouped_matmul`: either adds nodes, or sorts the problems into kinds and runs them."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..core import arrays
from ..core.dtypes import FLOAT32, INT64, UINT8, Array, DType, as_dtype, promoted
from ..core.errors import ArgumentError, DTypeError, ShapeError
from ..core.packing import PackedWeights
from ..core.sizes import show
from ..core.target import Target, TargetLike
from ..graph import groups, integers, layout, pointwise, products
from ..graph.ir import Graph
from ..graph.value import Value
from ..lowering import lists
from ..lowering.lists import Part, Runner
from ..schedules.problem import Kind
from . import eager, post_ops
from .dispatch import DEFAULT_TARGET, Asking, refuse_running_options
from .post_ops import Recipe
from .problems import Problems, extras_of, flag

_NAME = "grouped_matmul"
_DEFAULTS = Problems((), (), ())[3:]


def grouped_matmul(
    a: Sequence[Any],
    b: Sequence[Any],
    *,
    transpose_a: bool | Sequence[bool] = False,
    transpose_b: bool | Sequence[bool] = False,
    alpha: Any = 1,
    beta: Any = 0,
    a_zero_point: Any = None,
    b_zero_point: Any = None,
    epilogue: Callable[..., Any] | Sequence[Callable[..., Any] | None] | None = None,
    extras: Sequence[Any] | None = None,
    out_dtype: DTypeLike | None = None,
    out: Sequence[Any] | None = None,
    target: TargetLike = DEFAULT_TARGET,
) -> Any:
    """`epilogue(alpha * a[i] @ b[i] + beta * out[i], *extras[i])` for matrices of any sizes, as a list.

    Each option is one value for all the problems, or a list with one for each. An epilogue is a function made
    of pointwise operators. `extras[i]` is an array, or a tuple of them, that broadcasts to result `i`.
    """
    options = transpose_a, transpose_b, alpha, beta, a_zero_point, b_zero_point, epilogue, extras
    if (
        type(a) is type(b) is type(out) is list
        and all(map(operator.is_, options, _DEFAULTS))
        and out_dtype is None
        and _ran_plainly(tuple(a), tuple(b), tuple(out), target)
    ):
        return out
    results = multiply(Problems.of(_NAME, a, b, out, *options), out_dtype, target)
    return out if type(out) is list and type(results) is list else results


def _ran_plainly(a: tuple[Any, ...], b: tuple[Any, ...], c: tuple[Any, ...], target: Any) -> bool:
    """Bare products into given arrays. A few small ones cannot afford the reading of options."""
    if not (
        len(a) == len(b) == len(c) > 0
        and type(a[0]) is type(b[0]) is type(c[0]) is np.ndarray
        and type(target) is str
    ):
        return False
    found = _plain_runner(a[0].dtype, b[0].dtype, c[0].dtype, target)
    return found is not None and found[0].run([Part(found[1], (a, b, c))], fresh=False) is True


@functools.lru_cache(maxsize=64)
def _plain_runner(a: DType, b: DType, c: DType, target: str) -> tuple[Runner, Kind] | None:
    kind = post_ops.plain_kind(a, b, c) if a.isnative and b.isnative and c.isnative else None
    return kind and (eager.runner(_NAME, (kind,), target), kind)


def multiply(p: Problems, out_dtype: DTypeLike | None, target: Any) -> Any:
    if not p.a:
        return _run([], out_dtype, target) if isinstance(target, Asking) else []
    # Most calls are of one kind and fit as they are, which only the native walk can tell in time.
    if _may_be_uniform(p) and not isinstance(target, Asking) and (results := _run([p], out_dtype, target)):
        return results[0]
    things = (*p.a, *p.b, *(p.c or ()), *(x for entry in p.extras or () for x in extras_of(entry)))
    if graph := next((thing.graph for thing in things if type(thing) is Value), None):
        refuse_running_options(p.c, target)
        return [_node(graph, f"{_NAME}: problem {i}", p.at(i), out_dtype) for i in range(len(p.a))]
    return _run_any(p, out_dtype, target)


def _node(graph: Graph, what: str, p: Problems, out_dtype: DTypeLike | None) -> Value:
    recipe = Recipe.of(what, p)
    a, b = (
        layout.matrix_transpose(graph.lift(x)) if flag(what, flip) else graph.lift(x)
        for x, flip in ((p.a, p.transpose_a), (p.b, p.transpose_b))
    )
    groups.check(what, a, b)
    centres = p.a_zero_point is not None or p.b_zero_point is not None
    sums, dtype = groups.dtypes(
        what, a.dtype, products.weight_dtype(b), a.shape[1], out_dtype, recipe.changes, centres
    )
    y = groups.member(what, a, b, sums)
    if centres:
        y = integers.centre(what, y, a, b, p.a_zero_point, p.b_zero_point)
    alpha = graph.constant(np.array(p.alpha, groups.factor_dtype(y.dtype, p.alpha)))
    extras = [x if pointwise.is_number(x) else graph.lift(x) for x in extras_of(p.extras)]
    bytewise = products.exact_depth(a.dtype, b.dtype) > 0
    return recipe.apply(y, bytewise, (alpha, alpha, None), extras, dtype, out_dtype is not None)


def _may_be_uniform(p: Problems) -> bool:
    """The walk holds each array to the first of its list, so only those are looked at."""
    if not (type(p.transpose_a) is type(p.transpose_b) is bool) or tuple in (
        type(p.epilogue),
        type(p.structure),
    ):
        return False
    if p.a_zero_point is not None or p.b_zero_point is not None:
        return False
    for factors in (p.alpha, p.beta):  # fractions would take exactness from other problems' integer sums
        kinds = set(map(type, factors)) if type(factors) is tuple else set()
        if kinds and (
            not kinds <= {int, float, complex} or 0 in factors or (float in kinds and _is_whole(p.a[0]))
        ):
            return False
    firsts = [p.a[0], p.c[0]] if p.c else [p.a[0]]
    if type(p.b[0]) is not PackedWeights:
        firsts.append(p.b[0])
    elif (
        p.transpose_b
        or set(map(type, p.b)) != {PackedWeights}
        or {(x.format, x.ndim) for x in p.b} != {(p.b[0].format, 2)}
    ):
        return False
    if p.extras:
        in_tuples = set(map(type, p.extras)) == {tuple} and len(set(map(len, p.extras))) == 1
        firsts += p.extras[0] if in_tuples else p.extras[:1]
    return all(type(first) is np.ndarray and first.dtype.isnative for first in firsts)


def _is_whole(x: Any) -> bool:
    return getattr(x, "dtype", FLOAT32).kind not in "fc"


def _run(sorted_problems: Sequence[Problems], out_dtype: DTypeLike | None, target: Any) -> Any:
    """The results for each of several uniform sets of problems, or None if their arrays need converting."""
    parts: list[Part] = []
    packs = any(type(p.b[0]) is PackedWeights for p in sorted_problems)
    cpu = Target.parse(target.target if isinstance(target, Asking) else target).cpu if packs else None
    for p in sorted_problems:
        if (part := post_ops.part_for(p, out_dtype, cpu, isinstance(target, Asking))) is None:
            return None
        parts.append(part)
    if isinstance(target, Asking):
        return lists.explain(_NAME, parts, Target.parse(target.target))
    runner = eager.runner(_NAME, tuple([part.kind for part in parts]), target)
    done = runner.run(parts, fresh=sorted_problems[0].c is None)
    if done is False:  # as if `out` were separate
        runner.run([_with_copies(part) for part in parts], fresh=True)
    return None if done is None else [list(part.sources[2]) for part in parts]


def _with_copies(part: Part) -> Part:
    kept = {2, part.reads_c or 2, 1 if part.kind.packed else 2}
    return part._replace(
        sources=tuple(
            source if index in kept else tuple([arrays.copy(x, x.dtype) for x in source])
            for index, source in enumerate(part.sources)
        )
    )


def _run_any(given: Problems, out_dtype: DTypeLike | None, target: Any) -> Any:
    """Converts and checks each array, and sorts the problems by the code that they need."""
    p = given._replace(a=_converted("a", given.a), b=_converted("b", given.b))
    if p.extras:
        # As in NumPy, a Python number must not widen the post-ops.
        like = promoted(as_dtype(p.a[0].dtype, f"{_NAME}: a"), as_dtype(p.b[0].dtype, f"{_NAME}: b"))
        like = FLOAT32 if like.itemsize < 4 else like
        entries = (
            [_number(x, promoted(like, x)) if pointwise.is_number(x) else x for x in extras_of(entry)]
            for entry in p.extras
        )
        p = p._replace(extras=tuple([_converted("extras", entry, i) for i, entry in enumerate(entries)]))
    outputs = given.c and [arrays.writable_view(x, f"{p.name}: out[{i}]") for i, x in enumerate(given.c)]
    for index, output in enumerate(outputs or ()):
        if not arrays.takes_results(output):  # the roster will only see a copy of it
            arrays.refuse_self_overlap(output, f"{p.name}: out[{index}]")
            if sum(np.shares_memory(output, other) for other in outputs) > 1:
                raise ArgumentError("two of the arrays in out share memory")
    p = p._replace(
        c=outputs
        and tuple(
            [x if arrays.takes_results(x) else arrays.copy(x, x.dtype.newbyteorder("=")) for x in outputs]
        )
    )
    kinds: dict[object, list[int]] = {}
    for index in range(len(p.a)):
        kinds.setdefault(_checked_kind(p, index), []).append(index)
    if p.a_zero_point is not None or p.b_zero_point is not None:
        p = _with_sums_for_zero_points(p, target)
    found = _run([p.taken(indices) for indices in kinds.values()], out_dtype, target)
    if found is None:  # all else was checked
        raise ShapeError(f"{_NAME}: an array that an epilogue uses does not broadcast to a problem's result")
    if isinstance(target, Asking):
        return found
    results: list[Any] = [None] * len(p.a)
    for indices, matrices in zip(kinds.values(), found, strict=True):
        for index, matrix in zip(indices, matrices, strict=True):
            results[index] = matrix
    for output, result in zip(outputs or (), results, strict=False):
        if output is not result:
            output[...] = result
    return results if given.c is None else list(given.c)


def _number(given: Any, dtype: DType) -> Array:
    array: Array = pointwise.number(Graph(), given, dtype).attributes["load"]()
    return array


def _converted(what: str, things: Any, problem: int | None = None) -> tuple[Any, ...]:
    return tuple(
        [
            thing
            if type(thing) is PackedWeights and what == "b"
            else arrays.plain(arrays.view(thing, f"{_NAME}: {what}[{index if problem is None else problem}]"))
            for index, thing in enumerate(things)
        ]
    )


def _checked_kind(problems: Problems, index: int) -> object:
    p = problems.at(index)
    what, extras = f"{p.name}: problem {index}", p.extras or ()
    flips = flag(what, p.transpose_a), flag(what, p.transpose_b)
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
    spellings = [(x.dtype.num, x.dtype.byteorder) for x in (p.a, p.b, p.c, *extras) if x is not None]
    alpha, beta, epilogue = Recipe.of(what, p)
    whole = _is_whole(p.a) and p.alpha.real % 1 == p.beta.real % 1 == 0
    return flips, packed, p.structure, alpha, beta, whole, id(epilogue), *spellings


def _with_sums_for_zero_points(p: Problems, target: Any) -> Problems:
    """Each problem's zero points become the extras that `integers.centred` takes."""
    integers.check_bytes(_NAME, p.a[0].dtype, p.b[0].dtype)
    each: list[Any] = [p.at(index) for index in range(len(p.a))]
    shapes = [(*x.a.shape[:: -1 if x.transpose_a else 1], x.b.shape[not x.transpose_b]) for x in each]
    ones = np.broadcast_to(np.ones((), UINT8), (1, max(k for _, k, _ in shapes)))
    zero = [np.zeros((), INT64)] * len(each)
    row_sums, column_sums = (
        zero
        if needed is None or isinstance(target, Asking)
        else multiply(Problems(a, b, None, *flips), INT64, replace(Target.parse(target), libs=()))
        for needed, a, b, flips in (
            (p.b_zero_point, p.a, tuple(ones[:, :k].T for _, k, _ in shapes), (p.transpose_a, False)),
            (p.a_zero_point, tuple(ones[:, :k] for _, k, _ in shapes), p.b, (False, p.transpose_b)),
        )
    )
    terms = [
        (
            _zero_point(f"{_NAME}: problem {index}: a_zero_point", x.a_zero_point, (m, 1)),
            _zero_point(f"{_NAME}: problem {index}: b_zero_point", x.b_zero_point, (1, n)),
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
