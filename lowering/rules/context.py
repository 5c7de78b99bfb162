"""The registry of lowering rules, and what a rule is given."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from ...core.errors import SelectionError
from ...graph.op import Op
from ...graph.value import Value
from ..passes.fusion import Region
from ..planning.jobs import JobList
from ..planning.tensors import Dimension, Storage, Tensor


class Placement(Protocol):
    """Where values lie in the plan that is being made."""

    sizes: Mapping[str, int]  # the named ones
    tensors: dict[Value, Tensor]
    users: Mapping[Value, Sequence[Value | None]]
    constants: Mapping[Value, Storage]

    def dense(self, value: Value) -> tuple[Dimension, ...]:
        """The value's axes in C order."""

    def result(self, value: Value) -> Tensor:
        """Where it is to be computed."""


class Context:
    """For one region. `node` is its anchor, if it has one."""

    __slots__ = ("jobs", "name", "node", "placement", "region")

    def __init__(self, jobs: JobList, placement: Placement, name: str, region: Region) -> None:
        self.jobs = jobs
        self.placement = placement
        self.name = name
        self.region = region
        self.node = region.root if region.anchor is None else region.anchor

    def tensors(self, values: Sequence[Value]) -> list[Tensor]:
        return [self.placement.tensors[value] for value in values]

    @property
    def operands(self) -> list[Tensor]:
        return self.tensors(self.node.operands)

    @property
    def result(self) -> Tensor:
        """Of the whole region."""
        return self.placement.result(self.region.root)

    @property
    def epilogue_inputs(self) -> list[Tensor]:
        """What the epilogue reads beside the node's own result."""
        return self.tensors(self.region.after.inputs[1:]) if self.region.after else []

    @property
    def broadcast_epilogue_inputs(self) -> list[Tensor]:
        """The same, in the shape of the result."""
        return [x.broadcast_to(self.result.dimensions) for x in self.epilogue_inputs]


# It adds jobs that write `context.result`, or else gives a tensor that holds the value already.
type Rule = Callable[[Context], Tensor | None]
RULES: dict[Op, Rule] = {}


def lowers(*ops: Op) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register


def lower(context: Context) -> None:
    region, op = context.region, context.node.op
    if op.is_pointwise:
        assert region.after
        sources = context.tensors(region.after.inputs)
        context.jobs.pointwise(context.name, region.after.formula, sources, context.result, region.root)
    elif op not in RULES:
        raise SelectionError(f"{context.name!r}: the op {op} has no lowering rule, and does not decompose")
    elif (tensor := RULES[op](context)) is not None:
        context.placement.tensors[region.root] = tensor
