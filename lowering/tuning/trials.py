"""Cuts a region out as a graph of its own, with its layouts in a plan, and makes up data for it."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from ...core import arrays
from ...core.dtypes import Array, widened
from ...core.sizes import resolve
from ...graph.ir import Graph
from ...graph.ops.groups import GROUPED_MATMUL
from ...graph.ops.routines import SYRK
from ...graph.ops.sources import CONSTANT
from ...graph.value import Value, source_of
from ...runtime.program import reach
from ...strategy.implementation import Implementation
from ..inspection.costs import flops
from ..passes.fusion import Region
from ..planning.planner import Plan, Planner
from ..planning.tensors import Tensor, in_arena

_SMOOTH = {"add", "subtract", "multiply", "maximum", "minimum", "relu", "gelu", "gelu_tanh", "silu"}
_MOST_DRAWN = 2**20 + 7  # numbers, which then repeat


class Trial:
    """Of one region, or of all that run as a group. `names` are the nodes that it stands for."""

    def __init__(
        self,
        planner: Planner,
        plan: Plan,
        regions: Sequence[Region],
        rows: Sequence[Implementation],
        bare: bool = False,
    ) -> None:
        """If `bare`, each region ends at its anchor."""
        self.target, self.rows, self.names = planner.target, rows, [*map(planner.name_of, regions)]
        self._planner, self._plan, self.graph = planner, plan, Graph()
        self._inputs: dict[Value, Tensor] = {}
        self._regions, self._outputs = () if bare else regions, list[Tensor]()
        for number, region in enumerate(regions):
            last, result = region.anchor if bare else region.root, plan.tensors[region.root]
            assert last is not None
            self._outputs.append(in_arena(last.dtype, result.dimensions) if bare else result)
            copies: dict[Value, Value] = {}
            for node in region.members[: [*map(id, region.members)].index(id(last)) + 1]:
                if node.op is SYRK:  # a library takes the second operand to be this
                    first = copies[node.operands[0]] = self._operand(node.operands[0])
                    copies[node.operands[1]] = first.mT
                copies |= {x: self._operand(x) for x in node.operands if x not in copies}
                copies[node] = self._copy(node, copies)
            self.graph.output(f"y{number}", copies[last])
        strides = [tensor.strides for tensor in (*self._inputs.values(), *self._outputs)]
        self.description = f"{self.graph}|{strides}|{[row.name for row in rows]}"
        self.flops = sum(flops(job) for job in plan.nodes() if job.name in self.names)

    def checkable(self) -> Trial:
        """Itself, unless an epilogue could turn a difference in the last bit into a large one."""
        ops = {op for region in self._regions if region.after for op in region.after.formula.ops}
        if ops <= _SMOOTH:
            return self
        return Trial(self._planner, self._plan, self._regions, self.rows, bare=True)

    def _copy(self, node: Value, copies: Mapping[Value, Value]) -> Value:
        settings = node.settings_at(self._plan.sizes)
        if constant := node.op is CONSTANT and self._planner.constants[node].constant:
            settings["load"] = constant.passing
        return self.graph.add(node.op, *(copies[x] for x in node.operands), **settings)

    def _operand(self, value: Value) -> Value:
        """Constants stay constants, since weights are packed."""
        if source_of(value).op is not CONSTANT:
            copy = self.graph.input(
                f"x{len(self._inputs)}", resolve(value.shape, self._plan.sizes), value.dtype
            )
            self._inputs[copy] = self._plan.tensors[value]
            return copy
        return self._copy(value, {x: self._operand(x) for x in value.operands})

    def arrays(self) -> tuple[list[Array], list[Array]]:
        """Inputs on which the op is well conditioned, and outputs."""
        inputs = {value: _filled(tensor, seed) for seed, (value, tensor) in enumerate(self._inputs.items())}
        for node in self.graph.nodes:
            if node.op.condition:
                node.op.condition(node, [inputs.get(x) for x in node.operands])
        return [*inputs.values()], [_filled(tensor, 0) for tensor in self._outputs]


def _filled(tensor: Tensor, seed: int) -> Array:
    low, high = reach(tensor.shape, tensor.strides, tensor.dtype.itemsize)
    count, kind = (high - low) // tensor.dtype.itemsize, widened(tensor.dtype).kind
    real, imaginary = np.random.default_rng(seed).uniform(-1, 1, (2, min(count, _MOST_DRAWN)))
    drawn = {"f": real, "c": real + 1j * imaginary, "b": real > -0.8}.get(kind, (real + 1) * 4)
    memory = arrays.empty("a trial's operand", (count,), tensor.dtype)
    for start in range(0, count, _MOST_DRAWN):
        memory[start : start + _MOST_DRAWN] = drawn[: count - start]
    return np.ndarray(tensor.shape, tensor.dtype, memory, -low, tensor.strides)


def of(planner: Planner, plan: Plan) -> list[Trial]:
    """For each distinct problem that has a choice, the costliest first."""
    together: dict[object, tuple[list[Region], list[Implementation]]] = {}
    for region, selection in plan.selections.items():
        assert region.anchor is not None
        tensors = [plan.tensors[x] for x in (region.root, *region.anchor.operands) if x in plan.tensors]
        rows = [row for row in selection.rows if selection.rejection(row) is None]
        has_choice = len(selection.rows) > 1 and not selection.forced
        if has_choice and all(math.prod(tensor.shape) for tensor in tensors):
            key = tuple(rows) if region.anchor.op is GROUPED_MATMUL else region
            together.setdefault(key, ([], rows))[0].append(region)
    distinct: dict[str, Trial] = {}
    for regions, rows in together.values():
        trial = Trial(planner, plan, regions, rows)
        if (first := distinct.setdefault(trial.description, trial)) is not trial:
            first.names += trial.names
    return sorted(distinct.values(), key=lambda trial: -trial.flops * len(trial.names))
