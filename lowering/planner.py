"""Turns a graph and the arrays of one call into jobs, each with the rows that compete for it."""

import enum
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..core.errors import ArgumentError, SelectionError, ShapeError, unknown
from ..core.sizes import MAX_ELEMENTS, resolve, show
from ..core.target import Target
from ..graph import products, reference
from ..graph.ir import Graph
from ..graph.value import VIEWS, Value
from ..strategy import selection, table
from ..strategy.measurements import Record, Tuned, nearest
from ..strategy.row import InPython, Row
from ..strategy.selection import Contest
from . import fusion
from .chains import chained
from .constants import Constant, Pool
from .fusion import Region
from .grouping import grouped, grouped_on_gpu
from .jobs import Job, JobList
from .merging import merge_products
from .simplify import simplify
from .tensors import Dimension, Storage, Tensor, holding, in_arena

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
    skews: Sequence[int] = ()  # the bytes by which each of those starts past its buffer


@dataclass(frozen=True)
class Plan:
    arrays: list[Tensor]  # the inputs, and then the outputs
    jobs: list[Job]
    names: Sequence[str] = ()  # of the arrays
    sizes: Mapping[str, int] = field(default_factory=dict)
    tensors: Mapping[Value, Tensor] = field(default_factory=dict)
    contests: Mapping[Region, Contest] = field(default_factory=dict)  # the first that each region held

    def nodes(self) -> list[Job]:
        """The jobs, with the members of each chain or group in its place."""
        return [member for job in self.jobs for member in job.members or (job,)]


class Planner:
    """Holds the graph, simplified and fused, and the table as it was when this was made."""

    def __init__(
        self, graph: Graph, target: Target, force: Mapping[str, str] | None = None, updates: str | None = None
    ) -> None:
        """The input named by `updates` is not passed: it is the old value of the only output.

        Only the node that gives that output may read it, and then only element by element.
        """
        if not isinstance(graph, Graph):
            raise ArgumentError(f"expected a Graph, got {type(graph).__name__}")
        if not graph.outputs:
            raise ArgumentError("the graph has no output. Add one with graph.output(name, value)")
        if not isinstance(force, Mapping | None):
            raise ArgumentError(f"force maps an op or a node's name to an implementation, got {force!r}")
        self.target, self.rows, force = target, selection.ranked(table.rows(target.kind), target), force or {}
        forced_ops = {str(name).partition(".")[0] for name in force.values()}
        self.has_own_rows = any(isinstance(row.runs, InPython) for row in self.rows["batch_matmul"])
        # Unless our own kernels have every product to themselves, none may vanish into another node.
        self.shares_products = bool(
            target.libs or self.has_own_rows or forced_ops & products.OPS or target.cpu.is_gpu
        )
        spell_out = "attention" not in self.rows or (bool(target.libs) and "attention" not in forced_ops)
        simplified = simplify(graph, self.shares_products, spell_out)
        graph = simplified if self.shares_products else merge_products(simplified)

        self.inputs, self.outputs, self.size_names = graph.inputs, graph.outputs, list(graph.size_names)
        self.conditions, self.names, self.users = graph.conditions, graph.names(), graph.users()
        self.updated = None if updates is None else self.inputs.pop(updates)
        self.regions = fusion.regions(self.users)
        weights = _only_multiplied(self.users)
        self.constants = {
            node: Storage(
                constant=Constant(
                    node.attributes["load"], node in weights, True, node.attributes.get("packed")
                )
            )
            for node in self.users
            if node.op == "constant"
        }
        simplified.forget_constants()
        graph.forget_constants()
        self.force, self.forced = dict(force), self._read_force(force)
        self.tunings: list[Tuned] = []
        self.notes: list[str] = []  # for every explanation

    def plan(self, situation: Situation) -> Plan:
        for condition, what in self.conditions.items():
            if failure := condition.failure(situation.sizes):
                raise ShapeError(f"{what}: {failure}")
        return Planning(self, situation).plan()

    def all_constants(self) -> list[Constant]:
        return [storage.constant for storage in self.constants.values() if storage.constant]

    def share_constants(self, pool: Pool) -> None:
        """With the other planners that use the pool, so that equal weights are held and packed once."""
        for node, storage in self.constants.items():
            assert storage.constant
            self.constants[node] = Storage(constant=storage.constant.shared_through(pool))

    def name_of(self, region: Region) -> str:
        named = region.anchor is None or any(user is None for user in self.users[region.root])
        return self.names[region.root if named or region.anchor is None else region.anchor]

    def _read_force(self, force: Mapping[str, str]) -> dict[Hashable, Row]:
        """Keyed by op or by region. Any node of a region names it."""
        anchored = (
            [(region, region.anchor.op) for region in self.regions if region.anchor is not None]
            if force
            else []
        )
        regions = {
            self.names[node]: (region, op)
            for region, op in anchored
            if op in self.rows
            for node in region.members
        }
        subjects: dict[str, tuple[Hashable, str]] = {op: (op, op) for op in self.rows}
        subjects |= {alias: (op, op) for alias, op in _OP_ALIASES.items()} | regions
        forced = {}
        for key, name in force.items():
            if key not in subjects:
                raise SelectionError(f"force: {unknown('op or node', key, subjects)}")
            subject, op = subjects[key]
            rows = {row.name: row for row in self.rows[op]}
            if not isinstance(name, str) or name not in rows:
                raise SelectionError(f"force: {unknown('implementation', name, rows)}")
            forced[subject] = rows[name]
        return forced


class Planning:
    """The making of one plan."""

    def __init__(self, planner: Planner, situation: Situation) -> None:
        self._planner, self._situation = planner, situation
        self._tensors: dict[Value, Tensor] = {}
        self._contests: dict[Hashable, Contest] = {}
        self._by_region: dict[Region, Contest] = {}
        self._tuned = nearest(planner.tunings, situation.sizes)
        self._layouts: dict[Hashable, tuple[Dimension, ...]] = {}
        self._jobs = JobList(self._tensors, self._choose, planner.target.cpu)

    def plan(self) -> Plan:
        planner, tensors = self._planner, self._tensors
        values = (*planner.inputs.values(), *planner.outputs.values())
        arrays = [self._array(index, value) for index, value in enumerate(values)]
        tensors.update(zip(planner.inputs.values(), arrays, strict=False))
        outputs = zip(planner.outputs.items(), arrays[len(planner.inputs) :], strict=True)
        copies = [(name, value, array) for (name, value), array in outputs if not self._place(value, array)]
        if planner.updated is not None:
            tensors[planner.updated] = arrays[-1]
        for node in planner.users:
            if node.op == "ordered":
                self._place(node.operands[0], in_arena(node.dtype, self._dense(node)))
        for region in planner.regions:
            node = region.root
            if node.op in VIEWS:
                tensors[node] = self._view(node, tensors[node.operands[0]])
            elif node.op == "constant":
                tensors[node] = Tensor(planner.constants[node], node.dtype, self._dense(node))
            elif node.op in ("sizes", "range"):
                data = reference.compute(node, [], self._situation.sizes)
                tensors[node] = holding(data, [dimension.size_fixed for dimension in self._dense(node)])
            elif node.op != "input":
                if node not in tensors:
                    tensors[node] = self._allocate(node)
                self._jobs.add(planner.name_of(region), region, tensors[node])
        for name, value, array in copies:
            self._jobs.copy(name, tensors[value], array, value)
        jobs = self._jobs.jobs
        on_gpu = planner.target.cpu.is_gpu
        if self._jobs.has_groups:
            regroup = grouped_on_gpu if on_gpu else grouped
            jobs = list(
                regroup(jobs, lambda job, op, problem, row: self._contest(job.name, op, problem, row))
            )
        if len(jobs) > 1 and not planner.forced and not on_gpu:
            jobs = list(chained(jobs, lambda job, op, problem: self._choose(job.name, op, problem, None)))
        names = (*planner.inputs, *planner.outputs)
        return Plan(arrays, jobs, names, self._situation.sizes, tensors, self._by_region)

    def _choose(self, name: str, op: str, problem: Any, region: Region | None) -> Contest:
        forced = self._planner.forced
        record = self._tuned.records.get(name) if self._tuned and region else None
        contest = self._contest(name, op, problem, forced.get(region) or forced.get(op), record)
        if region:
            self._by_region.setdefault(region, contest)
        return contest

    def _contest(
        self, name: str, op: str, problem: Any, forced: Row | None, record: Record | None = None
    ) -> Contest:
        planner, key = self._planner, (op, problem, forced, record and tuple(record.items()))
        if (contest := self._contests.get(key)) is None:
            contest = Contest(name, problem, planner.rows[op], planner.target, forced, record)
            self._contests[key] = contest
        return contest

    def _dense(self, value: Value) -> tuple[Dimension, ...]:
        """The value's axes in C order."""
        key = value.shape, value.dtype
        if key not in self._layouts:
            shape, known = resolve(value.shape, self._situation.sizes), self._situation.known
            if math.prod(size or 1 for size in shape) > MAX_ELEMENTS:
                raise ShapeError(
                    f"{self._planner.names[value]!r}: {show(shape)} is above the limit of 2**58 elements"
                )
            fixed = [
                known >= (Known.GRAPH if isinstance(size, int) else Known.SIZES) or size == 1
                for size in value.shape
            ]
            dimensions = Tensor.dense(Storage(), value.dtype, shape, fixed).dimensions
            self._layouts[key] = tuple(d if known else d._replace(stride_fixed=False) for d in dimensions)
        return self._layouts[key]

    def _array(self, index: int, value: Value) -> Tensor:
        dimensions, given = self._dense(value), self._situation.strides[index : index + 1]
        if given and all(dimension.size for dimension in dimensions):  # NumPy gives empty arrays odd strides
            fixed = self._situation.known >= Known.STRIDES
            dimensions = tuple(
                dense
                if dense.size == 1 or stride == dense.stride
                else dense._replace(stride=stride, stride_fixed=fixed)
                for dense, stride in zip(dimensions, given[0], strict=True)
            )
        return Tensor(
            Storage(array=index), value.dtype, dimensions, sum(self._situation.skews[index : index + 1])
        )

    def _place(self, value: Value, array: Tensor | None) -> bool:
        """Has a result computed straight into its output, through any views that can be undone."""
        while array and value.op in ("view", "reshape"):
            axes, (value,) = value.attributes.get("axes"), value.operands
            array = array.reshaped(self._dense(value)) if axes is None else array.unview(axes, value.ndim)
        if not array or not value.operands or value.op in VIEWS or value in self._tensors:
            return False
        self._tensors[value] = array
        return True

    def _allocate(self, node: Value) -> Tensor:
        """A value that is only transposed and then reshaped is stored transposed, which saves a copy."""
        user, *others = self._planner.users[node]
        if user is not None and not others and user.op == "view":
            axes = user.attributes["axes"]
            reshaped = all(later is not None and later.op == "reshape" for later in self._planner.users[user])
            if reshaped and axes and axes[-1] == node.ndim - 1:
                return in_arena(node.dtype, self._dense(user)).unview(axes, node.ndim)
        return in_arena(node.dtype, self._dense(node))

    def _view(self, node: Value, source: Tensor) -> Tensor:
        if node.op == "view":
            return source.view(node.attributes["axes"])
        if node.op == "diagonal":
            return source.diagonal(node.attributes["first"], node.attributes["second"])
        if node.op == "ordered":
            return source
        like = self._dense(node)
        if node.op == "broadcast":
            return source.stretched(like)
        if node.op == "slice":
            starts, steps = (
                resolve(node.attributes["starts"], self._situation.sizes),
                node.attributes["steps"],
            )
            for size, start, step, (length, *_) in zip(source.shape, starts, steps, like, strict=True):
                if length and not (0 <= start < size and 0 <= start + step * (length - 1) < size):
                    # Only a forged saved module gets here.
                    raise ShapeError(f"{self._planner.names[node]!r} (slice) breaks its op's rules")
            return source.sliced(starts, steps, like)
        source = _in_memory_order(source, node, self._planner.users[node])
        if reshaped := source.reshaped(like):
            return reshaped
        dense = in_arena(node.dtype, source.dimensions)
        return self._jobs.copy(self._planner.names[node], source, dense, node).having(like)


def _in_memory_order(source: Tensor, reshape: Value, users: Sequence[Value | None]) -> Tensor:
    """Axes that are joined only to be reduced may be taken in any order, and this one needs no copy."""
    user, *others = users
    if others or user is None or user.op != "reduce":
        return source
    first, shape = user.attributes["axis"], reshape.operands[0].shape
    last = len(shape) - (reshape.ndim - 1 - first)
    if last <= first or (shape[:first], shape[last:]) != (reshape.shape[:first], reshape.shape[first + 1 :]):
        return source
    joined = sorted(source.dimensions[first:last], key=lambda dimension: -abs(dimension.stride))
    return source.having((*source.dimensions[:first], *joined, *source.dimensions[last:]))


def _only_multiplied(users: Mapping[Value, Sequence[Value | None]]) -> set[Value]:
    """The nodes that, through any transposes, are nothing but products' second operands."""
    found: set[Value] = set()
    for node in reversed(list(users)):
        if all(
            user is not None
            and (
                user in found
                if user.op == "view"
                else user.op in products.OPS and user.operands[0] is not node
            )
            for user in users[node]
        ):
            found.add(node)
    return found
