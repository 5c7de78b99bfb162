"""`grouped_matmul`: adds nodes for graph values, and runs arrays."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ...core import arrays as arrays
from ...core.dtypes import FLOAT32 as FLOAT32
from ...core.dtypes import INT64 as INT64
from ...core.dtypes import UINT8 as UINT8
from ...core.dtypes import Array as Array
from ...core.dtypes import DType as DType
from ...core.dtypes import as_dtype as as_dtype
from ...core.dtypes import promoted as promoted
from ...core.errors import ArgumentError as ArgumentError
from ...core.errors import DTypeError as DTypeError
from ...core.errors import ShapeError as ShapeError
from ...core.packing import PackedWeights as PackedWeights
from ...core.sizes import show as show
from ...core.target import Target as Target
from ...core.target import TargetLike
from ...graph import groups, integers, layout, pointwise, products
from ...graph.ir import Graph
from ...graph.value import Value
from ...lowering import lists as lists
from ...lowering.lists import Part as Part
from ...lowering.lists import Runner as Runner
from ...schedules.problem import Kind as Kind
from .. import eager as eager
from ..dispatch import DEFAULT_TARGET, Asking, refuse_running_options
from . import converting, running
from .post_ops import Recipe
from .problems import OP, Problems, extras_of, flag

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
        and running.ran_plainly(tuple(a), tuple(b), tuple(out), target)
    ):
        return out
    results = _multiply(Problems.of(OP, a, b, out, *options), out_dtype, target)
    return out if type(out) is list and type(results) is list else results


def _multiply(p: Problems, out_dtype: DTypeLike | None, target: Any) -> Any:
    if not p.a and not isinstance(target, Asking):
        return []
    as_given = p.a_zero_point is None and p.b_zero_point is None and not (p.a and isinstance(target, Asking))
    if as_given and (results := running.attempt(p, out_dtype, target)) is not None:
        return results
    things = (*p.a, *p.b, *(p.c or ()), *(x for entry in p.extras or () for x in extras_of(entry)))
    if graph := next((thing.graph for thing in things if type(thing) is Value), None):
        refuse_running_options(p.c, target)
        return [_node(graph, f"{OP}: problem {i}", p.at(i), out_dtype) for i in range(len(p.a))]
    return converting.run(p, out_dtype, target)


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
