"""Adds a group's nodes to a graph. On a GPU, arrays also go this way."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ...core import arrays
from ...core.dtypes import Array, as_dtype
from ...core.errors import DTypeError
from ...core.packing import PackedWeights
from ...core.target import Target
from ...graph.ir import Graph
from ...graph.ops import groups, integers, layout, pointwise, products
from ...graph.ops.products import transpose_flag
from ...graph.value import Value
from ..eager.dispatch import explain
from ..tracing.modules import Modules
from .post_ops import Recipe
from .problems import OP, Problems, extras_of

_MODULES: dict[Any, Any] = {}


def nodes(graph: Graph, p: Problems, out_dtype: DTypeLike | None) -> list[Value]:
    return [_node(graph, f"{OP}: problem {index}", p.at(index), out_dtype) for index in range(len(p.a))]


def _node(graph: Graph, what: str, p: Problems, out_dtype: DTypeLike | None) -> Value:
    recipe = Recipe.of(what, p)
    a, b = (
        layout.matrix_transpose(graph.lift(x)) if transpose_flag(what, flip) else graph.lift(x)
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
    alpha, beta = (
        graph.constant(np.array(x, groups.factor_dtype(y.dtype, p.alpha, p.beta))) for x in (p.alpha, p.beta)
    )
    extras = [x if pointwise.is_number(x) else graph.lift(x) for x in extras_of(p.extras)]
    bytewise = products.exact_depth(a.dtype, b.dtype) > 0
    return recipe.apply(y, bytewise, (alpha, beta, p.c), extras, dtype, out_dtype is not None)


def on_gpu(p: Problems, out_dtype: DTypeLike | None, target: Target, asking: bool) -> Any:
    """Each call is traced, as an epilogue may capture values that change. Equal traces share a module."""
    graph, given = Graph(), list[Array]()
    out = p.c and [arrays.writable_view(x, f"{OP}: out[{i}]", anywhere=True) for i, x in enumerate(p.c)]
    if out and out_dtype is not None and as_dtype(out_dtype, f"{OP}: out_dtype") != out[0].dtype:
        raise DTypeError(f"{OP}: out must be {np.dtype(out_dtype)}, got {out[0].dtype}")

    def taken(thing: Any, is_operand: bool = False) -> Any:
        if isinstance(thing, list | tuple) and not is_operand:
            return tuple(map(taken, thing))
        if type(thing) is PackedWeights or not (is_operand or hasattr(thing, "__dlpack__")):
            return thing
        given.append(arrays.view(thing, f"{OP}: an operand", anywhere=True))
        return graph.input(f"x{len(given)}", given[-1].shape, given[-1].dtype)

    values = p._replace(
        a=tuple([taken(x, True) for x in p.a]),
        b=tuple([taken(x, True) for x in p.b]),
        c=taken(out) if np.any(p.beta) else None,
        **{name: taken(getattr(p, name)) for name in ("a_zero_point", "b_zero_point", "extras")},
    )
    for index, node in enumerate(nodes(graph, values, as_dtype(out[0].dtype, OP) if out else out_dtype)):
        graph.output(f"problem {index}", node)
    if asking:
        return explain(graph, target)
    weights = next((x for x in p.b if type(x) is PackedWeights), None)
    kept = weights.kept if weights else _MODULES
    if (OP, target) not in kept:
        kept[OP, target] = Modules(target)
    module, constants = kept[OP, target].compiled(graph)
    kept[OP, target].keep(module)
    results = module(*given, *constants, out=out)
    return list(p.c or (results if len(p.a) > 1 else [results]))
