"""A row of the strategy table: one implementation of one op."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..codegen.kernel import Launch
from ..core.target import Target

LIBRARY, SPECIALISED, GENERAL = 30, 20, 10
GROUP_OPS = ("grouped_matmul", "segment_matmul")


@dataclass(frozen=True, eq=False)
class InPython:
    function: Callable[..., object]


@dataclass(frozen=True, eq=False)
class Row:
    """Its functions take the op's problem: one of those in `schedules.problem`."""

    name: str  # op.provider[.variant]
    priority: int
    rejects: Callable[[Any, Target], str | None]  # why it cannot serve, if it cannot
    summary: Callable[[Any, Target], str]  # what would run
    runs: Callable[[Any, Target, int], Launch] | InPython  # a launch is made for a thread count
    kind: str = "llvm"  # of target

    @property
    def op(self) -> str:
        return self.name.split(".")[0]

    @property
    def provider(self) -> str:
        return self.name.split(".")[1]
