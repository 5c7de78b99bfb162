"""Groups nodes into regions that each run as one kernel.

A region has one result, so none can come to depend on itself. It is a group of pointwise nodes, or an
anchor with such a group after it (products, softmax, norms) or before it (ops along an axis).
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...codegen.formulas import Formula, Step
from ...graph.value import Value

MOST_STEPS, MOST_INPUTS = 48, 16


class Expression(NamedTuple):
    formula: Formula
    inputs: tuple[Value, ...]

    @staticmethod
    def of(nodes: Sequence[Value], *first: Value) -> Expression:
        """Its inputs start with `first`. With no nodes it is just the first input."""
        members = set(nodes)
        operands = (operand for node in nodes for operand in node.operands if operand not in members)
        inputs = tuple(dict.fromkeys([*first, *operands]))
        number = {value: index for index, value in enumerate((*inputs, *nodes))}
        steps = tuple(
            Step(node.op.name, tuple(number[x] for x in node.operands), node.dtype) for node in nodes
        )
        return Expression(Formula(tuple(value.dtype for value in inputs), steps), inputs)


@dataclass(frozen=True, eq=False)
class Region:
    anchor: Value | None
    before: Expression | None
    after: Expression | None  # its first input is the anchor, if there is one
    members: list[Value]  # in order

    @property
    def root(self) -> Value:
        return self.members[-1]


@dataclass(eq=False)
class _Group:
    nodes: list[Value] = field(default_factory=list)  # the root first
    inputs: set[Value] = field(default_factory=set)


def regions(users: Mapping[Value, Sequence[Value | None]]) -> list[Region]:
    """Every node is in one. `users` lists the nodes in order, and the regions are in that of their roots."""
    groups = _pointwise_groups(users)
    position = {node: index for index, node in enumerate(users)}
    epilogues: dict[Value, _Group] = {}
    for group in dict.fromkeys(groups.values()):
        root = group.nodes[0]
        anchors = [
            value
            for value in group.inputs
            if value.op.takes_epilogue
            and value.shape == root.shape
            and all(user is not None and groups.get(user) is group for user in users[value])
        ]
        if anchors:
            epilogues[max(anchors, key=position.__getitem__)] = group
    taken = set(epilogues.values())

    found = []
    for node in users:
        if node in groups:
            continue
        before: list[Value] = []
        if node.op.takes_prologue:
            source = groups.get(node.operands[0])
            if source and source not in taken and len(users[node.operands[0]]) == 1:
                before = source.nodes[::-1]
                taken.add(source)
        after = epilogues[node].nodes[::-1] if node in epilogues else []
        first, last = None, Expression.of(after, node) if after else None
        if node.op.takes_prologue:  # a norm finds its epsilon, if that is an operand, among the later inputs
            first = Expression.of(before) if before else Expression.of([], node.operands[0])
            last = Expression.of(after, node, *node.operands[1:])
        found.append(Region(node, first, last, [*before, node, *after]))
    for group in dict.fromkeys(groups.values()):
        if group not in taken:
            found.append(Region(None, None, Expression.of(group.nodes[::-1]), group.nodes[::-1]))
    return sorted(found, key=lambda region: position[region.root])


def _pointwise_groups(users: Mapping[Value, Sequence[Value | None]]) -> dict[Value, _Group]:
    """A node joins the group that all its users are in, unless it is smaller and so would be recomputed."""
    groups: dict[Value, _Group] = {}
    for node in reversed(list(users)):
        if not node.op.is_pointwise:
            continue
        group, *others = {None if user is None else groups.get(user) for user in users[node]}
        full = group and (
            len(group.nodes) >= MOST_STEPS or len(group.inputs | set(node.operands)) > MOST_INPUTS
        )
        if group is None or others or full or group.nodes[0].shape != node.shape:
            group = _Group()
        group.nodes.append(node)
        group.inputs.discard(node)
        group.inputs.update(node.operands)
        groups[node] = group
    return groups
