"""The operators. Given graph values they add a node; given arrays they run at once."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from numpy.typing import DTypeLike

from ..core import arrays
from ..core.errors import ArgumentError
from ..core.target import Target, TargetLike
from ..graph import ops
from ..graph.ir import Graph, Value
from ..lowering.explaining import explain_sizes
from ..lowering.planner import Planner
from ..strategy.explanation import Explanation
from . import eager

_DEFAULT_TARGET = "llvm"


def matmul(
    a: Any,
    b: Any,
    *,
    out_dtype: DTypeLike | None = None,
    out: Any = None,
    target: TargetLike = _DEFAULT_TARGET,
) -> Any:
    """`a @ b` by NumPy's rules: any rank, broadcasting, vectors and type promotion."""
    if type(a) is Value or type(b) is Value:
        return _add_node(ops.matmul, a, b, out, target, out_dtype)
    return eager.entry(ops.matmul, target, out_dtype)(a, b, out=out)


def batch_matmul(
    a: Any,
    b: Any,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    out_dtype: DTypeLike | None = None,
    out: Any = None,
    target: TargetLike = _DEFAULT_TARGET,
) -> Any:
    """Multiplies two stacks of matrices, each of rank 3. Either batch may be 1."""
    if type(a) is Value or type(b) is Value:
        return _add_node(ops.batch_matmul, a, b, out, target, transpose_a, transpose_b, out_dtype)
    return eager.entry(ops.batch_matmul, target, transpose_a, transpose_b, out_dtype)(a, b, out=out)


def dense(
    x: Any,
    w: Any,
    *,
    out_dtype: DTypeLike | None = None,
    out: Any = None,
    target: TargetLike = _DEFAULT_TARGET,
) -> Any:
    """`x @ w.T`, with `w` as [units, depth]."""
    if type(x) is Value or type(w) is Value:
        return _add_node(ops.dense, x, w, out, target, out_dtype)
    return eager.entry(ops.dense, target, out_dtype)(x, w, out=out)


def transpose(x: Any, axes: Sequence[int] | None = None) -> Any:
    """A view with its axes in this order, or reversed."""
    if type(x) is Value:
        return ops.transpose(x, axes)
    array = arrays.view(x, "x")
    return array.transpose(ops.transpose(Graph().input("x", array.shape), axes).attributes["axes"])


_OPS: dict[Callable[..., Any], eager.Op] = {
    matmul: ops.matmul,
    batch_matmul: ops.batch_matmul,
    dense: ops.dense,
}


def explain(
    subject: Graph | Callable[..., Any],
    /,
    *operands: Any,
    target: TargetLike = _DEFAULT_TARGET,
    **options: Any,
) -> Explanation:
    """What would be chosen, and why. Compiles and loads nothing, so any target can be explained.

    Takes a graph, with `force=` and named sizes as options, or an operator and its arguments.
    """
    if isinstance(subject, Graph):
        if len(operands) > 1:
            raise ArgumentError("explain takes a graph and a target. Give named sizes as keywords")
        force: Mapping[str, str] | None = options.pop("force", None)
        return explain_sizes(
            Planner(subject, Target.parse(operands[0] if operands else target), force), options
        )
    if not callable(subject) or subject not in _OPS:
        names = ", ".join(f"sg.{operator.__name__}" for operator in _OPS)
        raise ArgumentError(f"explain takes a Graph, or one of {names} with its arguments; got {subject!r}")
    try:
        bound = inspect.signature(subject).bind(*operands, **options)
    except TypeError as error:
        raise ArgumentError(f"explain of {subject.__name__}: {error}") from None
    bound.apply_defaults()
    a, b, *settings, out, _ = bound.arguments.values()
    return eager.explain(_OPS[subject], target, tuple(settings), (a, b), out)


def _add_node(op: eager.Op, a: Any, b: Any, out: Any, target: TargetLike, *options: Any) -> Value:
    if out is not None or target != _DEFAULT_TARGET:
        raise ArgumentError(
            "out= and target= are for arrays. For a graph, give them to the module and to compile"
        )
    graph = (a if type(a) is Value else b).graph
    return op(graph.lift(a), graph.lift(b), *options)
