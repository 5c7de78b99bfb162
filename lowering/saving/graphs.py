"""A graph as JSON, and back."""

import functools
import math
from collections.abc import Callable
from typing import Any

from ...core import cpus
from ...core.dtypes import INT4, Array, DType, as_dtype
from ...core.errors import ShapeError
from ...core.packing import PackedWeights, Parts, Scaling
from ...core.sizes import Shape, as_shape, resolve
from ...core.symbols import FUNCTIONS, Factor, Size, Symbol
from ...graph.ir import Graph, check_node_count
from ...graph.op import SIZE, Op, Sizes, expect, named
from ...graph.ops.sources import CONSTANT, INPUT
from ...graph.value import Value, named_sizes
from ...runtime import workspace
from ...schedules.matmul.blocking import packing_format
from ..planning.planner import Planner
from .container import Arrays


def encode(planner: Planner, arrays: Arrays) -> dict[str, Any]:
    numbers = {
        node: number for number, node in enumerate(dict.fromkeys([*planner.inputs.values(), *planner.users]))
    }
    nodes = []
    for node in numbers:
        entry = {
            "op": node.op.name,
            "name": planner.names[node],
            "dtype": node.dtype.name,
            "shape": _plain(node.shape),
        }
        if node.op is CONSTANT:
            entry |= _constant(planner, node, arrays)
        elif node.op is not INPUT:
            attributes = {key: _plain(value) for key, value in node.attributes.items()}
            entry |= {"operands": [numbers[x] for x in node.operands], "attributes": attributes}
        nodes.append(entry)
    return {
        "nodes": nodes,
        "outputs": [[name, numbers[value]] for name, value in planner.outputs.items()],
        "conditions": [[*_plain(condition), what] for condition, what in planner.conditions.items()],
    }


def _constant(planner: Planner, node: Value, arrays: Arrays) -> dict[str, Any]:
    constant = planner.constants[node].constant
    assert constant
    shape, weights = resolve(node.shape, {}), constant.weights
    if weights is None:
        return {"array": arrays.add(constant.passing, shape, node.dtype)}
    packed = [
        arrays.add(functools.partial(_part, weights, index), part.shape, part.dtype)
        for index, part in enumerate(weights.parts())
        if part is not None
    ]
    return {"packed": packed, "group_rows": weights.scaling.rows if weights.scaling else 0}


def _part(weights: PackedWeights, index: int) -> Any:
    return weights.parts()[index]


def _plain(thing: Any) -> Any:
    """JSON has no infinity, and no formulas."""
    if isinstance(thing, tuple):
        return [*map(_plain, thing)]
    if isinstance(thing, Symbol) and not thing.isidentifier():
        return {"sum": [[scale, *map(_factor, factors)] for factors, scale in thing.terms.items()]}
    thing = thing.item() if hasattr(thing, "item") else thing
    return {"float": str(thing)} if isinstance(thing, float) and not math.isfinite(thing) else thing


def _factor(factor: Factor) -> Any:
    return [factor.function, *_plain(factor.arguments)] if factor.function else factor.text


def _size(entry: Any) -> Size:
    if isinstance(entry, dict):
        terms = (math.prod(map(_size, term)) for term in entry["sum"])
        return functools.reduce(lambda total, term: total + term, terms, 0)
    if isinstance(entry, list):
        function, left, right = entry
        return FUNCTIONS[function](_size(left), _size(right))
    return entry if type(entry) is int else as_shape([entry], "a size")[0]


def _attribute(valid: Any, entry: Any) -> Any:
    """`valid` is what its op says that it may be."""
    if valid is Sizes:
        return tuple(map(_size, entry))
    if valid is SIZE:
        return _size(entry)
    if isinstance(entry, dict):
        return float(entry["float"])
    return tuple(entry) if isinstance(entry, list) else entry


def decode(header: dict[str, Any], array: Callable[[dict[str, Any]], Array]) -> Graph:
    """Nothing in the file is taken on trust: kernels would follow a false shape out of their arrays."""
    graph = Graph()
    graph.trusting = True
    check_node_count(len(header["nodes"]))
    for entry in header["nodes"]:
        op, name = named(entry["op"]), str(entry["name"])
        shape, dtype = as_shape([*map(_size, entry["shape"])], name), as_dtype(entry["dtype"], name)
        if op is INPUT:
            graph.input(name, shape, dtype)
            continue
        if op is not CONSTANT:
            node = _checked_node(graph, op, entry, shape, dtype)
        elif "array" in entry:
            data = array(entry["array"])
            node = graph.deferred(data.copy, data.shape, data.dtype)  # a view would keep the whole file
        else:
            node = graph.constant(_weights(Parts(*map(array, entry["packed"])), entry["group_rows"]))
        graph.labels[node] = name
    for name, number in header["outputs"]:
        graph.output(name, _earlier(graph, number))
    own, graph.conditions = graph.conditions, {}
    for left, relation, right, what in header["conditions"]:  # first, as theirs are the better messages
        graph.require(_size(left), {"==": "==", ">=": ">="}[relation], _size(right), str(what))
    graph.conditions |= {
        condition: what for condition, what in own.items() if condition not in graph.conditions
    }
    _check_names(graph)
    return graph


def _checked_node(graph: Graph, op: Op, entry: dict[str, Any], shape: Shape, dtype: DType) -> Value:
    """What cannot be settled until the named sizes are known becomes one of the graph's conditions."""
    what = f"{str(entry['name'])!r} ({op}) breaks its op's rules"
    attributes = {key: _attribute(op.attributes.get(key), x) for key, x in entry["attributes"].items()}
    expect(op.accepts(attributes), what, "its attributes are not valid")
    declared = {key: x for key, x in (("shape", shape), ("dtype", dtype)) if key in op.declared}
    operands = (_earlier(graph, number) for number in entry["operands"])
    node = graph.add(op, *operands, what=what, **attributes, **declared)
    expect((node.dtype, node.ndim) == (dtype, len(shape)), what, "it has another type")
    for size, saved in zip(node.shape, shape, strict=True):
        graph.require(saved, ">=", 0, what)
        graph.require(size, "==", saved, what)
    return node


def _check_names(graph: Graph) -> None:
    """Every named size must be one of the inputs'."""
    sizes = {side for condition in graph.conditions for side in (condition.left, condition.right)}
    sizes.update(size for node in graph.nodes for size in named_sizes(node))
    for size in sizes:
        if isinstance(size, Symbol) and not size.names() <= graph.size_names.keys():
            raise ShapeError(f"the size {size} is not made of the inputs' sizes")


def _earlier(graph: Graph, number: int) -> Value:
    if not 0 <= number < len(graph.nodes):
        raise ValueError(f"there is no node {number} yet")
    return graph.nodes[number]


def _weights(parts: Parts, rows: int) -> PackedWeights:
    values, scales, zeros = parts
    *stack, k, n = values.shape
    scaling = None if scales is None else Scaling(scales.dtype, zeros is not None, rows)
    form = packing_format(cpus.host(), values.dtype, scaling)
    tables = [(table.shape, table.dtype.name) for table in (scales, zeros) if table is not None]
    fits = all(
        shape == (*stack, form.groups(k), n) and dtype in valid
        for (shape, dtype), valid in zip(
            tables, (("float32", "float16", "bfloat16"), ("int8",)), strict=False
        )
    )
    if len(stack) > 1 or type(rows) is not int or rows < 0 or not fits or (scaling and values.dtype != INT4):
        raise ValueError("the parts of some packed weights do not go together")
    return PackedWeights(parts, form, workspace.zeros)
