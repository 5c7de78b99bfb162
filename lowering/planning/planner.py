"""Turns a graph and the arrays of one call into jobs, each with the rows that compete for it."""

import enum
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...codegen.grid import Grid
from ...core.errors import ArgumentError, SelectionError, ShapeError, unknown
from ...core.gpus import GPU
from ...core.sizes import MAX_ELEMENTS, resolve, show
from ...core.target import Target
from ...graph.ir import Graph
from ...graph.op import REGISTRY, Op
from ...graph.ops.layout import ORDERED, RESHAPE, VIEW
from ...graph.ops.sources import CONSTANT
from ...graph.value import Value
from ...strategy import table
from ...strategy.implementation import Implementation, InPython
from ...strategy.measurements import Record, Tuned, nearest
from ...strategy.selection import Selection, ranked
from .. import rules
from ..passes import fusion
from ..passes.fusion import Region
from ..passes.merging import merge_products
from ..passes.simplify import simplify
from .chains import chained
from .constants import Constant, Pool
from .grouping import grouped, grouped_on_gpu
from .jobs import Job, JobList
from .tensors import Dimension, Storage, Tensor, in_arena

_OP_ALIASES = {"matmul": "batch_matmul", "dense": "batch_matmul"}


class Specialization(enum.IntEnum):
    """What generated code may be built round. Each level includes the ones before it."""

    NOTHING = 0
    GRAPH = 1  # its static sizes, in C-ordered arrays
    STRIDES = 2  # of this call's arrays
    SIZES = 3  # that this call gives to names


@dataclass(frozen=True)
class Bindings:
    """All that a plan depends on beside the graph."""

    sizes: Mapping[str, int]
    specialization: Specialization
    strides: Sequence[tuple[int, ...]] = ()  # of the inputs and then the outputs; the rest are C-ordered
    skews: Sequence[int] = ()  # the bytes by which each of those starts past its buffer


@dataclass(frozen=True)
class Plan:
    arrays: list[Tensor]  # the inputs, and then the outputs
    jobs: list[Job]
    names: Sequence[str] = ()  # of the arrays
    sizes: Mapping[str, int] = field(default_factory=dict)
    tensors: Mapping[Value, Tensor] = field(default_factory=dict)
    selections: Mapping[Region, Selection] = field(default_factory=dict)  # each region's first

    def nodes(self) -> list[Job]:
        """The jobs, with the members of each chain or group in its place."""
        return [member for job in self.jobs for member in job.members or (job,)]

    def grids(self, gpu: GPU) -> Iterator[tuple[Job, Grid]]:
        """The jobs that run a generated kernel on that GPU, each with its launch."""
        for job in self.jobs:
            if not job.empty and isinstance(grid := job.selection.on_device(gpu), Grid):
                yield job, grid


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
        self.target, self.rows, force = target, ranked(table.rows(target.kind), target), force or {}
        forced_ops = {str(name).partition(".")[0] for name in force.values()}
        self.has_own_rows = any(isinstance(row.runs, InPython) for row in self.rows["batch_matmul"])
        # Unless our own kernels have every product to themselves, none may vanish into another node.
        forces_a_product = any(op.is_product and op.name in forced_ops for op in REGISTRY.values())
        self.shares_products = bool(target.libs or self.has_own_rows or forces_a_product or target.cpu.is_gpu)

        def decomposes(op: Op) -> bool:
            """It must if it has no row. Otherwise it may, so that a library can serve its parts."""
            for_a_library = bool(target.libs) and op.is_for_libraries and op.name not in forced_ops
            return op.name not in self.rows or for_a_library

        simplified = simplify(graph, self.shares_products, decomposes)
        graph = simplified if self.shares_products else merge_products(simplified)

        self.inputs, self.outputs, self.size_names = graph.inputs, graph.outputs, list(graph.size_names)
        self.conditions, self.names, self.users = graph.conditions, graph.names(), graph.users()
        self.updated = None if updates is None else self.inputs.pop(updates)
        self.regions = fusion.regions(self.users)
        self.region_names = [*map(self.name_of, self.regions)]
        weights = _only_multiplied(self.users)
        self.constants = {
            node: Storage(
                constant=Constant(
                    node.attributes["load"], node in weights, True, node.attributes.get("packed")
                )
            )
            for node in self.users
            if node.op is CONSTANT
        }
        simplified.forget_constants()
        graph.forget_constants()
        self.force, self.forced = dict(force), self._read_force(force)
        self.tunings: list[Tuned] = []
        self.notes: list[str] = []  # for every explanation

    def plan(self, bindings: Bindings) -> Plan:
        for condition, what in self.conditions.items():
            if failure := condition.failure(bindings.sizes):
                raise ShapeError(f"{what}: {failure}")
        return Planning(self, bindings).plan()

    def all_constants(self) -> list[Constant]:
        return [storage.constant for storage in self.constants.values() if storage.constant]

    def share_constants(self, pool: Pool) -> None:
        """With the other planners that use the pool, so that equal weights are held and packed once."""
        for node, storage in self.constants.items():
            assert storage.constant
            self.constants[node] = Storage(constant=storage.constant.shared_through(pool))

    def name_of(self, region: Region) -> str:
        """An output's name goes to the region that gives it."""
        gives_output = any(user is None for user in self.users[region.root])
        return self.names[region.root if gives_output or region.anchor is None else region.anchor]

    def _read_force(self, force: Mapping[str, str]) -> dict[Hashable, Implementation]:
        """Keyed by op or by region. Any node of a region names it."""
        anchored = (
            [(region, region.anchor.op.name) for region in self.regions if region.anchor is not None]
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
    """The making of one plan. To lowering rules it is their `Placement`."""

    def __init__(self, planner: Planner, bindings: Bindings) -> None:
        self._planner, self._bindings = planner, bindings
        self.sizes = bindings.sizes
        self.tensors: dict[Value, Tensor] = {}
        self.users: Mapping[Value, Sequence[Value | None]] = planner.users
        self.constants: Mapping[Value, Storage] = planner.constants
        self._selections: dict[Hashable, Selection] = {}
        self._by_region: dict[Region, Selection] = {}
        self._tuned = nearest(planner.tunings, bindings.sizes)
        self._layouts: dict[Hashable, tuple[Dimension, ...]] = {}
        self._jobs = JobList(self._choose, planner.target.cpu)

    def plan(self) -> Plan:
        planner, tensors = self._planner, self.tensors
        values = (*planner.inputs.values(), *planner.outputs.values())
        arrays = [self._array(index, value) for index, value in enumerate(values)]
        tensors.update(zip(planner.inputs.values(), arrays, strict=False))
        outputs = zip(planner.outputs.items(), arrays[len(planner.inputs) :], strict=True)
        copies = [(name, value, array) for (name, value), array in outputs if not self._place(value, array)]
        if planner.updated is not None:
            tensors[planner.updated] = arrays[-1]
        for node in planner.users:
            if node.op is ORDERED:
                self._place(node.operands[0], in_arena(node.dtype, self.dense(node)))
        for name, region in zip(planner.region_names, planner.regions, strict=True):
            rules.lower(rules.Context(self._jobs, self, name, region))
        for name, value, array in copies:
            self._jobs.copy(name, tensors[value], array, value)
        jobs = self._jobs.jobs
        on_gpu = planner.target.cpu.is_gpu
        if self._jobs.has_groups:
            regroup = grouped_on_gpu if on_gpu else grouped
            jobs = list(regroup(jobs, lambda job, op, problem, row: self._select(job.name, op, problem, row)))
        if len(jobs) > 1 and not planner.forced and not on_gpu:
            jobs = list(chained(jobs, lambda job, op, problem: self._choose(job.name, op, problem, None)))
        names = (*planner.inputs, *planner.outputs)
        return Plan(arrays, jobs, names, self.sizes, tensors, self._by_region)

    def _choose(self, name: str, op: str, problem: Any, region: Region | None) -> Selection:
        forced = self._planner.forced
        record = self._tuned.records.get(name) if self._tuned and region else None
        selection = self._select(name, op, problem, forced.get(region) or forced.get(op), record)
        if region:
            self._by_region.setdefault(region, selection)
        return selection

    def _select(
        self, name: str, op: str, problem: Any, forced: Implementation | None, record: Record | None = None
    ) -> Selection:
        planner, key = self._planner, (op, problem, forced, record and tuple(record.items()))
        if (selection := self._selections.get(key)) is None:
            selection = Selection(name, problem, planner.rows[op], planner.target, forced, record)
            self._selections[key] = selection
        return selection

    def dense(self, value: Value) -> tuple[Dimension, ...]:
        key = value.shape, value.dtype
        if key not in self._layouts:
            shape, known = resolve(value.shape, self.sizes), self._bindings.specialization
            if math.prod(size or 1 for size in shape) > MAX_ELEMENTS:
                raise ShapeError(
                    f"{self._planner.names[value]!r}: {show(shape)} is above the limit of 2**58 elements"
                )
            fixed = [
                known >= (Specialization.GRAPH if isinstance(size, int) else Specialization.SIZES)
                or size == 1
                for size in value.shape
            ]
            dimensions = Tensor.dense(Storage(), value.dtype, shape, fixed).dimensions
            self._layouts[key] = tuple(d if known else d._replace(stride_fixed=False) for d in dimensions)
        return self._layouts[key]

    def _array(self, index: int, value: Value) -> Tensor:
        dimensions, given = self.dense(value), self._bindings.strides[index : index + 1]
        if given and all(dimension.size for dimension in dimensions):  # NumPy gives empty arrays odd strides
            fixed = self._bindings.specialization >= Specialization.STRIDES
            dimensions = tuple(
                dense
                if dense.size == 1 or stride == dense.stride
                else dense._replace(stride=stride, stride_fixed=fixed)
                for dense, stride in zip(dimensions, given[0], strict=True)
            )
        return Tensor(
            Storage(array=index), value.dtype, dimensions, sum(self._bindings.skews[index : index + 1])
        )

    def _place(self, value: Value, array: Tensor | None) -> bool:
        """Has a result computed straight into its output, through any views that can be undone."""
        while array and value.op in (VIEW, RESHAPE):
            axes, (value,) = value.attributes.get("axes"), value.operands
            array = array.reshaped(self.dense(value)) if axes is None else array.unview(axes, value.ndim)
        if not array or not value.operands or value.op.is_view or value in self.tensors:
            return False
        self.tensors[value] = array
        return True

    def result(self, value: Value) -> Tensor:
        if value not in self.tensors:
            self.tensors[value] = self._allocate(value)
        return self.tensors[value]

    def _allocate(self, node: Value) -> Tensor:
        """A value that is only transposed and then reshaped is stored transposed, which saves a copy."""
        user, *others = self._planner.users[node]
        if user is not None and not others and user.op is VIEW:
            axes = user.attributes["axes"]
            reshaped = all(later is not None and later.op is RESHAPE for later in self._planner.users[user])
            if reshaped and axes and axes[-1] == node.ndim - 1:
                return in_arena(node.dtype, self.dense(user)).unview(axes, node.ndim)
        return in_arena(node.dtype, self.dense(node))


def _only_multiplied(users: Mapping[Value, Sequence[Value | None]]) -> set[Value]:
    """The nodes that, through any transposes, are nothing but products' second operands."""
    found: set[Value] = set()
    for node in reversed(list(users)):
        if all(
            user is not None
            and (user in found if user.op is VIEW else user.op.is_product and user.operands[0] is not node)
            for user in users[node]
        ):
            found.add(node)
    return found
