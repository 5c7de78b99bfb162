"""What happens to a grouped product's sums: scaling, the user's epilogue and the store, as one formula."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import DTypeLike

from ..codegen.formulas import Formula
from ..core.cpus import CPU
from ..core.dtypes import FLOAT32, INT32, INT64, Array, DType, as_dtype
from ..core.errors import ArgumentError, DTypeError, OutOfMemoryError
from ..core.packing import Format, PackedWeights
from ..graph import groups, integers, pointwise, products
from ..graph.blas import Special
from ..graph.ir import Graph
from ..graph.value import Value
from ..lowering import lists
from ..lowering.fusion import Expression
from ..lowering.lists import Part, Source
from ..schedules.blocking import weight_format
from ..schedules.problem import Kind
from .jit import Jitted
from .problems import Problems

_NAME = "grouped_matmul"
_NUMBERS = (int, float, complex, np.number)


class Recipe(NamedTuple):
    """A factor is 0, 1, or None for any other number."""

    alpha: int | None
    beta: int | None
    epilogue: Callable[..., Any] | None

    @staticmethod
    def of(what: str, p: Problems) -> "Recipe":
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
            raise ArgumentError(f"{_NAME}: extras are for an epilogue, and a problem that has them has none")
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


def part_for(p: Problems, out_dtype: DTypeLike | None, cpu: CPU | None, hollow: bool) -> Part | None:
    """The problems are all of one kind, unless this or the walk refuses them. Allocates any results,
    unless they may be `hollow`.

    Only packed weights need the CPU.
    """
    recipe = Recipe.of(p.name, p)
    transposed, b = int(p.transpose_a) | int(p.transpose_b) << 1, p.b
    packed = (b[0].format, cpu) if cpu and type(b[0]) is PackedWeights else None
    extras: list[Source] = (
        [p.extras]
        if p.extras and type(p.extras[0]) is np.ndarray
        else list(zip(*p.extras or (), strict=True))
    )
    terms: list[Source] = list(zip(*p.centring or (), strict=True))
    if p.c is not None and out_dtype is not None and as_dtype(out_dtype, "out_dtype") != p.c[0].dtype:
        raise DTypeError(f"{_NAME}: out must be {np.dtype(out_dtype)}, got {p.c[0].dtype}")
    wanted = (
        p.c[0].dtype
        if p.c
        else out_dtype
        if out_dtype is None
        else as_dtype(out_dtype, f"{_NAME}: out_dtype")
    )
    whole = recipe[:2] == (1, 0) or groups.factor_dtype(INT32, np.real(p.alpha), np.real(p.beta)) == INT64
    complex_factors = recipe[:2] != (1, 0) and (np.iscomplexobj(p.alpha) or np.iscomplexobj(p.beta))
    trace = _tracer(recipe.epilogue)
    types = (
        p.a[0].dtype,
        b[0].dtype,
        packed,
        wanted,
        tuple([source[0].dtype for source in extras]),
        bool(terms),
    )
    traced = trace(recipe, *types, 1j if complex_factors else 1 if whole else 0.5, 0)
    if (
        traced.longest is not None
        and (k := max([x.shape[not p.transpose_a] for x in p.a if getattr(x, "ndim", 0) == 2], default=0))
        > traced.longest
    ):
        traced = trace(recipe, *types, 1 if whole else 0.5, k)
    kind, count, structure = traced.kind, len(p.a), p.structure
    if structure.solves:  # its C is its B
        alpha = np.broadcast_to(np.array(p.alpha, traced.factors), count)
        kind = (
            kind._replace(epilogue=None, scalars=(True,), structure=structure) if recipe.alpha != 0 else kind
        )
        constants = [np.broadcast_to(x, count) for x in traced.inputs]
        return Part(
            kind, (p.a, b, p.c, *(constants if recipe.alpha == 0 else [alpha])), transposed, reads_c=1
        )
    if structure.triangle:
        kind = kind._replace(epilogue=kind.epilogue or Formula((kind.sums,)), structure=structure)
    if packed:
        b = tuple([_stand_in(weights, kind.packed) for weights in b])
    if (c := p.c) is None and hollow:
        c = ()
    elif c is None:
        if (sizes := lists.sizes(p.a, b, transposed)) is None:
            return None
        try:
            c = tuple(
                map(
                    np.zeros if structure.triangle else np.empty,
                    sizes[:, :2].tolist(),
                    itertools.repeat(kind.c),
                )
            )
        except (MemoryError, ValueError) as error:
            raise OutOfMemoryError(f"{_NAME}: the results do not fit in memory: {error}") from None
    if not traced.inputs:
        return Part(kind, (p.a, b, c), transposed)
    factors = (np.broadcast_to(np.array(x, traced.factors), count) for x in (p.alpha, p.beta))
    arguments: list[Source] = [*factors, c, *terms, *extras]
    sources = [
        arguments[x] if isinstance(x, int) else np.broadcast_to(x, (count, *x.shape)) for x in traced.inputs
    ]
    reads_c = next((3 + index for index, source in enumerate(sources) if source is c), 0)
    return Part(kind, (p.a, b, c, *sources), transposed, reads_c)


def plain_kind(a: DType, b: DType, c: DType) -> Kind | None:
    """Of bare products, if it is the same for every k."""
    traced = _kept_trace(Recipe(1, 0, None), a, b, None, as_dtype(c, f"{_NAME}: out"), (), False, 1, 0)
    return traced.kind if traced.longest is None and not traced.inputs else None


def _stand_in(weights: PackedWeights, form: Format | None) -> Array:
    """An array with the weights' shape, and the address and strides that a roster lists for them."""
    if form is None:
        return np.asarray(weights)
    if (kept := weights.kept.get(form)) is None:
        strides = 0, form.column_bytes(weights.shape[0])
        kept = weights.kept[form] = as_strided(weights.strips(form).reshape(-1), weights.shape, strides)
    array: Array = kept
    return array


def _tracer(epilogue: Any) -> Callable[..., "Traced"]:
    """A plain function may read variables that have changed since, so each call traces it again."""
    if type(epilogue) is Jitted:  # its traces hold what it captures, and must go when it does
        if "_traces" not in vars(epilogue):
            vars(epilogue)["_traces"] = functools.lru_cache(maxsize=64, typed=True)(_trace)
        traces: Callable[..., Traced] = vars(epilogue)["_traces"]
        return traces
    ours = epilogue is None or getattr(epilogue, "__module__", "") == f"{__package__}.operators"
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
    a, b, scaling = as_dtype(a, f"{_NAME}: a"), as_dtype(b, f"{_NAME}: b"), packed and packed[0].scaling
    sums, dtype = groups.dtypes(_NAME, a, None if scaling else b, k, wanted, recipe.changes, centres)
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
        "result", result if result.operands else graph.add("cast", (result,), result.shape, result.dtype)
    )
    steps = [node for node in graph.live_nodes() if node.op not in ("input", "constant")]
    for node in steps:
        if node.op not in pointwise.OPS:
            raise ArgumentError(
                f"{_NAME}: an epilogue on arrays takes only pointwise operators, and this has {node.op}"
            )
    formula, inputs = Expression.of(steps, sums)
    return formula, inputs[1:]
