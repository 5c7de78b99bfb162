"""A row of the strategy table: one implementation of one op."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..codegen.grid import Grid
from ..codegen.kernel import Launch
from ..core.gpus import GPU
from ..core.target import Target

if TYPE_CHECKING:
    from ..runtime.cuda.program import LibraryCall

LIBRARY_PRIORITY, SPECIALISED, GENERAL = 30, 20, 10
GENERATORS = ("llvm", "nvptx")
GROUP_OPS = ("grouped_matmul", "segment_matmul")


def provider_of(implementation: str) -> str:
    return implementation.partition(".")[2].partition(".")[0]


@dataclass(frozen=True, eq=False)
class InPython:
    function: Callable[..., object]


@dataclass(frozen=True, eq=False)
class OnDevice:
    launch: Callable[[Any, GPU], Grid | LibraryCall]


@dataclass(frozen=True, eq=False)
class Implementation:
    """Its functions take the op's problem: one of those in `schedules.common.problem`."""

    name: str  # op.provider[.variant]
    priority: int
    rejects: Callable[[Any, Target], str | None]  # why it cannot serve, if it cannot
    summary: Callable[[Any, Target], str]  # what would run
    runs: Callable[[Any, Target, int], Launch] | InPython | OnDevice  # a launch is made for a thread count
    kind: str = "llvm"  # of target
    packs_weights: bool = False  # its second operand must be a whole constant
    vectorises_batch: bool = False  # each lane has an item of the batch
    sums_along_k: bool = False  # lanes share each sum, so its last bits differ from a tile's
    wants_k_contiguous: Callable[[Any], bool] = lambda _: False  # other operands are copied for it

    @property
    def op(self) -> str:
        return self.name.split(".")[0]

    @property
    def provider(self) -> str:
        return provider_of(self.name)

    @property
    def generated(self) -> bool:
        return self.provider in GENERATORS
