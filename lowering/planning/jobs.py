"""The jobs of a plan: each is one launch of a kernel, or one call of a library."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ...codegen.formulas import Formula
from ...core.cpus import CPU
from ...core.dtypes import INT4, DType
from ...core.sizes import show
from ...graph.ops import products
from ...graph.value import Value
from ...schedules.common.problem import Pointwise, Segments
from ...strategy.selection import Selection
from ..passes.fusion import Region
from .problems import matrices, pointwise_of
from .tensors import Tensor, in_arena

_LEAST_REREAD = 4096  # elements of a result


@dataclass(frozen=True)
class Job:
    name: str
    op: str
    describe: Callable[[], str]  # its dtype and shapes
    fused: Sequence[str]
    tensors: tuple[Tensor, ...]
    result: Tensor | None
    selection: Selection
    # With no elements, or a sum of no terms, no kernel or library sees the problem.
    empty: bool = False
    members: tuple[Job, ...] = ()  # of a chain or a group


class JobList:
    """`choose(name, op, problem, region)` selects the implementation for a problem."""

    def __init__(
        self,
        choose: Callable[[str, str, Any, Region | None], Selection],
        cpu: CPU,
    ) -> None:
        self.jobs: list[Job] = []
        self.has_groups = False
        self.choose, self.cpu = choose, cpu

    def append(
        self,
        name: str,
        op: str,
        problem: Any,
        tensors: Sequence[Tensor],
        result: Tensor | None,
        like: Value,
        region: Region | None = None,
        fused: Sequence[str] = (),
        empty: bool = False,
    ) -> None:
        """The job is described by the dtype and shapes of `like`."""
        selection, empty = self.choose(name, op, problem, region), empty or 0 in tensors[-1].shape
        self.jobs.append(
            Job(name, op, lambda: _signature(like), fused, tuple(tensors), result, selection, empty)
        )

    def place(
        self,
        name: str,
        node: Value,
        selection: Selection,
        tensors: Sequence[Tensor],
        result: Tensor,
        fused: Sequence[str],
        empty: bool = False,
    ) -> None:
        """A node's own job, whose implementation has been selected."""
        self.jobs.append(
            Job(name, node.op.name, lambda: _signature(node), fused, tuple(tensors), result, selection, empty)
        )

    def pointwise(
        self,
        name: str,
        formula: Formula,
        sources: Sequence[Tensor],
        result: Tensor,
        like: Value,
        triangle: int = 0,
    ) -> None:
        sources = [
            self.copy(f"{name}.gathered", x, in_arena(x.dtype, x.dimensions), like)
            if _is_reread(x, result)
            else x
            for x in sources
        ]
        tensors = [*(source.broadcast_to(result.dimensions) for source in sources), result]
        op, fused = "pointwise" if formula.steps else "copy", formula.ops
        problem = (
            Pointwise(formula, *matrices(tensors), triangle=triangle)
            if triangle
            else pointwise_of(formula, tensors)
        )
        self.append(name, op, problem, tensors, result, like, fused=fused)

    def copy(self, name: str, source: Tensor, result: Tensor, like: Value) -> Tensor:
        self.pointwise(name, Formula((source.dtype,)), [source], result, like)
        return result

    def staged(self, name: str, stack: Tensor, by_rows: bool, like: Value) -> Tensor:
        """A copy for a library, by rows or by columns. A matrix that the batch shares is copied once."""
        batch = [side if side.stride else side._replace(size=1) for side in stack.dimensions[:-2]]
        source = stack.with_dimensions((*batch, *stack.dimensions[-2:]))
        turned = in_arena(stack.dtype, source.transposed().dimensions).transposed()
        copy = in_arena(stack.dtype, source.dimensions) if by_rows else turned
        return self.copy(f"{name}.staged", source, copy, like).broadcast_to(stack.dimensions[:-2], 2)


def segments_of(tensors: Sequence[Tensor]) -> Segments:
    weights, offsets = tensors[1].dimensions[0], tensors[-1]
    return Segments(offsets.dtype, offsets.strides[0], weights.stride * (weights.size > 1))


def _is_reread(source: Tensor, result: Tensor) -> bool:
    """Whether it is broadcast, and would have to be gathered again each time."""
    pairs = zip(source.broadcast_to(result.dimensions).strides, result.shape, strict=True)
    strides = [abs(stride) for stride, size in pairs if size > 1]
    often = math.prod(result.shape) >= max(_LEAST_REREAD, 8 * math.prod(source.shape))
    return often and strides[-1] > source.dtype.itemsize and result.has_contiguous_rows


def describe_types(a: DType, b: DType, sums: DType) -> str:
    return str(sums) if a == b == sums else f"{a} x {b} in {sums}"


def _signature(node: Value) -> str:
    if node.op.is_product:
        a, b, *_ = node.operands
        stored = products.weight_dtype(b)
        types = describe_types(a.dtype, INT4 if stored is None else stored, node.dtype)
        return f"{types} {products.describe_product(a, b, **node.attributes)}"
    if node.op.is_for_libraries:
        operands = node.operands[: node.attributes.get("inputs", 3)]
        return f"{node.dtype} {' '.join(show(operand.shape) for operand in operands)}"
    return f"{node.dtype} {show(node.shape)}"
