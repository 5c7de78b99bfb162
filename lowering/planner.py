"""Turns a graph and the arrays of one call into jobs, each with the rows that compete for it."""

import enum
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..core.errors import ArgumentError, SelectionError, unknown
from ..core.sizes import as_shape, dense_strides, resolve, show
from ..core.target import Target
from ..graph import ops
from ..graph.ir import Graph, Value
from ..schedules.problem import Copy, Fixed, Product
from ..strategy import selection, table
from ..strategy.row import Row
from .tensors import Storage, Tensor, batch_axes

_OP_ALIASES = {"matmul": "batch_matmul", "dense": "batch_matmul"}


class Known(enum.IntEnum):
    """What generated code may be built round. Each level includes the ones before it."""

    NOTHING = 0
    GRAPH = 1  # its static sizes, in C-ordered arrays
    STRIDES = 2  # of this call's arrays
    SIZES = 3  # that this call gives to names


@dataclass(frozen=True)
class Situation:
    """All that a plan depends on beside the graph."""

    sizes: Mapping[str, int]
    known: Known
    strides: Sequence[tuple[int, ...]] = ()  # of the inputs and then the outputs; the rest are C-ordered


@dataclass(frozen=True)
class Job:
    op: str
    signature: str
    tensors: tuple[Tensor, ...]  # the operands, and then the result
    contest: selection.Contest


@dataclass(frozen=True)
class Plan:
    arrays: list[Tensor]  # the inputs, and then the outputs
    jobs: list[Job]


class Planner:
    """Holds the graph and the table as they were when it was made."""

    def __init__(self, graph: Graph, target: Target, force: Mapping[str, str] | None = None) -> None:
        if not isinstance(graph, Graph):
            raise ArgumentError(f"expected a Graph, got {type(graph).__name__}")
        if not graph.outputs:
            raise ArgumentError("the graph has no output. Add one with graph.output(name, value)")
        self.target, self.inputs, self.outputs = target, dict(graph.inputs), dict(graph.outputs)
        self.size_names = list(
            {size: 0 for node in graph.inputs.values() for size in node.shape if isinstance(size, str)}
        )
        self._names, self._nodes = graph.names(), _live_nodes(graph)
        rows = table.rows()
        self._rows = {op: selection.ranked(rows, op, target) for op in {row.op for row in rows}}
        if not any(self._rows.values()):
            raise SelectionError(
                f"this release has no implementations for {target.kind}. Use the llvm target"
            )
        self.forced = self._read_force({} if force is None else force)

    def plan(self, situation: Situation) -> Plan:
        arrays = [
            _tensor(Storage(array=index), value, situation, situation.strides[index : index + 1])
            for index, value in enumerate((*self.inputs.values(), *self.outputs.values()))
        ]
        tensors = dict(zip(self.inputs.values(), arrays, strict=False))

        # A result is computed straight into its output, even through a view. Any other output is a copy.
        copies = []
        for (name, value), array in zip(self.outputs.items(), arrays[len(self.inputs) :], strict=True):
            source = value.operands[0] if value.op == "view" else value
            if source.operands and source not in tensors:
                tensors[source] = (
                    array if source is value else array.unview(value.attributes["axes"], source.ndim)
                )
            else:
                copies.append((name, value, array))

        jobs = []
        for node in self._nodes:
            if node.op == "view":
                tensors[node] = tensors[node.operands[0]].view(node.attributes["axes"])
            elif node not in tensors:
                size = math.prod(resolve(node.shape, situation.sizes)) * node.dtype.itemsize
                tensors[node] = _tensor(
                    Storage(constant=node.attributes.get("data"), size=size), node, situation
                )
            if node.op == "batch_matmul":
                jobs.append(self._product(node, *(tensors[value] for value in (*node.operands, node))))
        jobs += [self.copy(name, tensors[value], array) for name, value, array in copies]
        return Plan(arrays, jobs)

    def copy(self, name: str, source: Tensor, target: Tensor) -> Job:
        signature = f"{target.dtype} {show(target.shape)}"
        source, target = (tensor.with_rank(max(2, len(target.shape))) for tensor in (source, target))
        rows, columns = target.shape[-2:]
        problem = Copy(rows, columns, source.matrix(), target.matrix(), batch_axes((source, target)))
        contest = selection.Contest(name, problem, self._rows["copy"], self.target, None)
        return Job("copy", signature, (source, target), contest)

    def _product(self, node: Value, a: Tensor, b: Tensor, c: Tensor) -> Job:
        flags, name = (node.attributes["transpose_a"], node.attributes["transpose_b"]), self._names[node]
        a, b = (
            (tensor.transposed() if flag else tensor).broadcast(c.shape[:-2], 2)
            for tensor, flag in zip((a, b), flags, strict=True)
        )
        (m, k), n = a.shape[-2:], c.shape[-1]
        fixed = Fixed(all(c.fixed_sizes[:-2]), c.fixed_sizes[-2], c.fixed_sizes[-1], a.fixed_sizes[-1])
        problem = Product(m, n, k, a.matrix(), b.matrix(), c.matrix(), batch_axes((a, b, c)), fixed)
        forced = self.forced.get(name) or self.forced.get(node.op)
        contest = selection.Contest(name, problem, self._rows[node.op], self.target, forced)
        signature = f"{node.dtype} {ops.describe_product(node.operands[0], node.operands[1], *flags)}"
        return Job(node.op, signature, (a, b, c), contest)

    def _read_force(self, force: Mapping[str, str]) -> dict[str, Row]:
        if not isinstance(force, Mapping):
            raise ArgumentError(f"force maps an op or a node's name to an implementation, got {force!r}")
        nodes = {self._names[node]: node.op for node in self._nodes if node.op in self._rows}
        ops_of = {"batch_matmul": "batch_matmul", **_OP_ALIASES, **nodes}
        forced = {}
        for key, name in force.items():
            if key not in ops_of:
                raise SelectionError(f"force: {unknown('op or node', key, ops_of)}")
            rows = {row.name: row for row in self._rows[ops_of[key]]}
            if not isinstance(name, str) or name not in rows:
                raise SelectionError(f"force: {unknown('implementation', name, rows)}")
            forced[key if key in nodes else ops_of[key]] = rows[name]
        return forced


def _live_nodes(graph: Graph) -> list[Value]:
    live = set(graph.outputs.values())
    for node in reversed(graph.nodes):
        if node in live:
            live.update(node.operands)
    return [node for node in graph.nodes if node in live]


def _tensor(
    storage: Storage, value: Value, situation: Situation, given: Sequence[tuple[int, ...]] = ()
) -> Tensor:
    shape, known = resolve(value.shape, situation.sizes), situation.known
    as_shape(shape, "a result")
    dense = dense_strides(shape, value.dtype.itemsize)
    strides = given[0] if given and 0 not in shape else dense  # NumPy gives empty arrays odd ones
    sizes_need = [Known.GRAPH if isinstance(size, int) else Known.SIZES for size in value.shape]
    # A C-ordered axis's stride depends on every later size.
    strides_need = [
        Known.STRIDES if size > 1 and stride != dense[axis] else max([Known.GRAPH, *sizes_need[axis + 1 :]])
        for axis, (size, stride) in enumerate(zip(shape, strides, strict=True))
    ]
    fixed_sizes, fixed_strides = (
        tuple(known >= need for need in needs) for needs in (sizes_need, strides_need)
    )
    return Tensor(storage, value.dtype, shape, strides, fixed_sizes, fixed_strides)
