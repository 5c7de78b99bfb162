"""What was chosen for each node, and why."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from ..graph.ir import display


@dataclass(frozen=True)
class Candidate:
    name: str
    priority: int
    status: Literal["chosen", "outranked", "rejected"]
    reason: str


@dataclass(frozen=True)
class Decision:
    name: str
    op: str
    signature: str
    chosen: str
    candidates: list[Candidate]


@dataclass(frozen=True, repr=False)
class Explanation:
    """Every candidate for every node. Print it, or take `to_dict()`."""

    target: str
    nodes: list[Decision]
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        width = max((len(candidate.name) for node in self.nodes for candidate in node.candidates), default=0)
        lines = []
        for node in self.nodes:
            lines.append(f"{display(node.name)}  {node.op}  {node.signature}")
            lines += [
                f"  {'*' if row.status == 'chosen' else ' '} {row.name:{width}}  {row.priority:2}  "
                f"{row.status:9}  {row.reason}"
                for row in node.candidates
            ]
        return "\n".join([*lines, *map(display, self.notes)])

    __repr__ = __str__
