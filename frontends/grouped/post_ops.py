"""What happens to a grouped product's sums: scaling, the user's epilogue and the store, as one formula."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...codegen.formulas import Formula
from ...core.cpus import CPU
from ...core.dtypes import FLOAT32, INT32, INT64, Array, DType, as_dtype
from ...core.errors import ArgumentError
from ...core.packing import Format
from ...graph.ir import Graph
from ...graph.ops import groups, integers, pointwise, products
from ...graph.ops.blas import Special
from ...graph.ops.sources import CONSTANT, INPUT
from ...graph.value import Value
from ...lowering.passes.fusion import Expression
from ...schedules.common.problem import Kind
from ...schedules.matmul.blocking import weight_format
from ..eager.call_cache import plain
from ..tracing.jit import Jitted
from .problems import OP, Problems

_NUMBERS = (int, float, complex, np.number)


class Recipe(NamedTuple):
    """A factor is 0, 1, or None for any other number."""

    alpha: int | None
    beta: int | None
    epilogue: Callable[..., Any] | None

    @staticmethod
    def of(what: str, p: Problems) -> Recipe:
        """For problems that have one epilogue, and where either all or none of each factor are 0."""
        if not (p.epilogue is None or callable(p.epilogue)):
            raise ArgumentError(f"{what}: an epilogue must be a function, got {p.epilogue!r}")
        recipe = Recipe(_special(what, p.alpha), _special(what, p.beta), p.epilogue)
        if recipe.beta != 0 and p.c is None:
            raise ArgumentError(f"{what}: beta multiplies the arrays in out, and there are none")
        return recipe

    @property
    def changes(self) -> bool:
        return self != (1, 0, None)

    def apply(
        self,
        y: Value,
        bytewise: bool,
        scaling: tuple[Value, Value, Value | None],
        extras: Sequence[Value],
        dtype: DType,
        asked: bool,
    ) -> Value:
        """`scaling` is alpha, beta and C. Unless `asked`, an epilogue sets the dtype."""
        if extras and self.epilogue is None:
            raise ArgumentError(f"{OP}: extras are for an epilogue, and a problem that has them has none")
        y = Special(self.alpha, self.beta).apply(y, *scaling)
        if self.epilogue is not None:
            y = groups.post_ops(y, bytewise, self.epilogue, extras)
            if not asked:
                return pointwise.narrow(y, dtype)
        return products.stored(y if y.dtype == dtype else pointwise.widen(y), dtype, asked or self.changes)


def _special(what: str, factor: Any) -> int | None:
    numbers = factor if type(factor) is tuple else (factor,)
    for kind in set(map(type, numbers)):
        if not issubclass(kind, _NUMBERS):
            raise ArgumentError(f"{what}: alpha and beta must be numbers, got {kind.__name__}")
    return 0 if numbers[0] == 0 else 1 if numbers.count(1) == len(numbers) else None


class Traced(NamedTuple):
    kind: Kind
    inputs: tuple[int | Array, ...]  # each extra: the number of an argument, or a constant
    factors: DType
    longest: int | None  # the k up to which its sums are exact, where a longer one needs other code


def trace(
    p: Problems,
    recipe: Recipe,
    packed: tuple[Format, CPU] | None,
    wanted: DType | None,
    extras: tuple[DType, ...],
) -> Traced:
    """For problems of one kind."""
    factors = (
        []
        if recipe[:2] == (1, 0)
        else [x for each in (p.alpha, p.beta) for x in (each if type(each) is tuple else (each,))]
    )
    # One number stands for them all, as far as their dtype goes.
    complex_factors = any(issubclass(kind, complex | np.complexfloating) for kind in set(map(type, factors)))
    whole = p.a[0].dtype.kind in "fc" or complex_factors or groups.factor_dtype(INT32, factors) == INT64
    arguments = (
        recipe,
        p.a[0].dtype,
        p.b[0].dtype,
        packed,
        wanted,
        extras,
        bool(p.centring),
        1j if complex_factors else 1 if whole else 0.5,
    )
    traced = _tracer(recipe.epilogue)(*arguments, 0)
    if traced.longest is None:
        return traced
    k = max([x.shape[not p.transpose_a] for x in p.a if getattr(x, "ndim", 0) == 2], default=0)
    return traced if k <= traced.longest else _tracer(recipe.epilogue)(*arguments, k)


def plain_kind(a: DType, b: DType, c: DType) -> Kind | None:
    """Of bare products, if it is the same for every k."""
    traced = _kept_trace(Recipe(1, 0, None), a, b, None, as_dtype(c, f"{OP}: out"), (), False, 1, 0)
    return traced.kind if traced.longest is None and not traced.inputs else None


def _tracer(epilogue: Any) -> Callable[..., Traced]:
    """A plain function may read variables that have changed since, so each call traces it again."""
    if type(epilogue) is Jitted:  # its traces hold what it captures, and must go when it does
        memo = epilogue.memo()
        if OP not in memo:
            memo[OP] = functools.lru_cache(maxsize=64, typed=True)(_trace)
        tracer: Callable[..., Traced] = memo[OP]
        return tracer
    ours = epilogue is None or plain(epilogue) is not epilogue
    return _kept_trace if ours else _trace


def _trace(
    recipe: Recipe,
    a: DType,
    b: DType,
    packed: tuple[Format, CPU] | None,
    wanted: DType | None,
    extras: tuple[DType, ...],
    centres: bool,
    factor: complex,
    k: int,
) -> Traced:
    a, b, scaling = as_dtype(a, f"{OP}: a"), as_dtype(b, f"{OP}: b"), packed and packed[0].scaling
    sums, dtype = groups.dtypes(OP, a, None if scaling else b, k, wanted, recipe.changes, centres)
    factors, graph = groups.factor_dtype(sums, factor), Graph()
    graph.trusting = True  # that a constant's sizes are the problems'
    y, shape = graph.input("sums", ("m", "n"), sums), ("m", "n")
    given = [
        ("", factors),
        ("", factors),
        (shape, dtype),
        *[(shape, INT64)] * (5 * centres),
        *((shape, x) for x in extras),
    ]
    arguments = [graph.input(str(index), tuple(sizes), x) for index, (sizes, x) in enumerate(given)]
    terms, others = arguments[3 : 3 + 5 * centres], arguments[3 + 5 * centres :]
    bytewise = products.exact_depth(a, b) > 0
    centred = integers.centred(y, *terms) if centres else y
    result = recipe.apply(
        centred, bytewise, (arguments[0], arguments[1], arguments[2]), others, dtype, wanted is not None
    )
    formula, inputs = _formula(graph, y, result)
    if scaling and sums != FLOAT32:
        b, packed = FLOAT32, None
    form = packed and weight_format(packed[1], a, b, sums, scaling)
    kind = Kind(
        a,
        form.dtype if form else b,
        sums,
        result.dtype,
        form,
        formula,
        tuple(not value.ndim for value in inputs),
    )
    numbers = {value: index for index, value in enumerate(arguments)}
    sources = tuple(numbers[value] if value in numbers else value.attributes["load"]() for value in inputs)
    bounded = sums == INT32 and (recipe.changes or dtype != INT32)
    longest = groups.CENTRED_DEPTH if centres else products.exact_depth(a, b)
    return Traced(kind, sources, factors, longest if bounded else None)


_kept_trace = functools.lru_cache(maxsize=256, typed=True)(_trace)


def _formula(graph: Graph, sums: Value, result: Value) -> tuple[Formula | None, tuple[Value, ...]]:
    if result is sums:
        return None, ()
    graph.output(
        "result", result if result.operands else graph.add(pointwise.CAST, result, dtype=result.dtype)
    )
    steps = [node for node in graph.live_nodes() if node.op not in (INPUT, CONSTANT)]
    for node in steps:
        if not node.op.is_pointwise:
            raise ArgumentError(
                f"{OP}: an epilogue on arrays takes only pointwise operators, and this has {node.op}"
            )
    formula, inputs = Expression.of(steps, sums)
    return formula, inputs[1:]
