"""`grouped_matmul`: adds nodes for graph values, and runs arrays."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import DTypeLike

from ...core.target import TargetLike
from ..eager.dispatch import DEFAULT_TARGET, Asking, gpu_target, graph_of, refuse_running_options
from ..tracing import numbers
from ..tracing.attempts import is_tracing
from ..tracing.tracers import Trace, Tracer
from . import converting, running, tracing
from .problems import OP, Problems, extras_of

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
        and all(map(operator.is_, options, _DEFAULTS, strict=False))
        and out_dtype is None
        and not gpu_target(target)
        and running.ran_plainly(tuple(a), tuple(b), tuple(out), target)
    ):
        return out
    if is_tracing.get():
        options = numbers.settled(options)
    results = _multiply(Problems.of(OP, a, b, out, *options), out_dtype, target)
    return out if type(out) is list and type(results) is list else results


def _multiply(p: Problems, out_dtype: DTypeLike | None, target: Any) -> Any:
    if not p.a and not isinstance(target, Asking):
        return []
    gpu = gpu_target(target) if p.a else None
    as_given = p.a_zero_point is None and p.b_zero_point is None and not (p.a and isinstance(target, Asking))
    if as_given and not gpu and (results := running.attempt(p, out_dtype, target)) is not None:
        return results
    things = (*p.a, *p.b, *(p.c or ()), *(x for entry in p.extras or () for x in extras_of(entry)))
    if graph := graph_of(things):
        refuse_running_options(p.c, target)
        values = tracing.nodes(graph, p, out_dtype)
        return [*map(Tracer.of, values)] if isinstance(graph, Trace) else values
    if gpu:
        return tracing.on_gpu(p, out_dtype, gpu, isinstance(target, Asking))
    return converting.run(p, out_dtype, target)
