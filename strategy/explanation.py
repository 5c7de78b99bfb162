"""What was chosen for each node, and why."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from ..core.timing import duration
from ..graph.ir import display
from .counting import counted

MOST_IN_FULL = 4


@dataclass(frozen=True)
class Candidate:
    name: str
    priority: int
    status: Literal["chosen", "outranked", "rejected"]
    reason: str
    seconds: float | None = None  # as tuning measured it, with its epilogue


@dataclass(frozen=True)
class Decision:
    name: str
    op: str
    signature: str
    chosen: str
    candidates: list[Candidate]
    fused: list[str]  # the other ops that run in the same kernel
    step: int  # of the program. The members of a chain or a group share one
    reads: list[int]  # the positions of the earlier nodes whose results it reads
    inputs: list[str]  # the graph's, that it reads
    outputs: list[str]  # the graph's, that it writes
    seconds: float | None = None  # of its whole step, in a profile


@dataclass(frozen=True, repr=False)
class Explanation:
    """Every candidate for every node. Print it, or take `to_dict()`."""

    target: str
    nodes: list[Decision]
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def text(self, full: bool = False) -> str:
        """Nodes that are alike are listed once. In a large graph only `full` lists the losers."""
        groups: dict[object, list[Decision]] = {}
        for node in self.nodes:
            groups.setdefault((node.op, node.signature, *node.fused, *node.candidates), []).append(node)
        brief = not full and len(groups) > MOST_IN_FULL
        shown = [(group, group[0].candidates[: 1 if brief else None]) for group in groups.values()]
        width = max((len(row.name) for _, rows in shown for row in rows), default=0)
        lines = []
        for (node, *others), rows in shown:
            name = display(node.name) + (f" and {len(others)} more" if others else "")
            head = f"{name}  {node.op}  {node.signature}" + (
                f"  fused: {', '.join(counted(node.fused))}" if node.fused else ""
            )
            lines.append(head)
            if brief and len(node.candidates) == 1:  # there was no choice to explain
                continue
            for row in rows:
                mark = "*" if row.status == "chosen" else " "
                time = f"{duration(row.seconds) if row.seconds else '':>9}  " * bool(rows[0].seconds)
                verdict = f"{row.priority:2}  {row.status:9}  {time}{display(row.reason)}"
                lines.append(f"  {mark} {row.name:{width}}  {verdict}")
        hint = ["text(full=True), or --full on the command line, lists every candidate."] * brief
        return "\n".join([*lines, *map(display, self.notes), *hint])

    def html(self) -> str:
        """One self-contained page, with the graph drawn."""
        from . import report

        return report.page(self)

    def _repr_html_(self) -> str:
        from . import report

        return report.embedded(self)

    def __str__(self) -> str:
        return self.text()

    __repr__ = __str__
