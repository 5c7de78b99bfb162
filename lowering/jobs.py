"""Turns each region, with the tensors of one call, into the jobs that compute it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..codegen.formulas import Formula, Step
from ..core.cpus import CPU
from ..core.dtypes import INT4, DType
from ..core.sizes import show
from ..graph import attention, blas, products
from ..graph.value import Value
from ..schedules.blocking import repays_packing, weight_format
from ..schedules.problem import (
    Attention,
    Gather,
    Group,
    Kind,
    Operand,
    Pointwise,
    Segmented,
    Segments,
)
from ..strategy.row import GROUP_OPS
from ..strategy.selection import Contest
from .fusion import Region
from .lines import LineJobs
from .problems import batch_axes, loops, matrices, pointwise_of, product_of
from .products import ProductJobs, scaling, weights
from .routines import RoutineJobs
from .tensors import UNIT, Dimension, Tensor, holding, in_arena

_LEAST_REREAD = 4096  # elements of a result
_MOST_STACKED = 4


@dataclass(frozen=True)
class Job:
    name: str
    op: str
    describe: Callable[[], str]  # its dtype and shapes
    fused: Sequence[str]
    tensors: tuple[Tensor, ...]
    result: Tensor | None
    contest: Contest
    # With no elements, or a sum of no terms, no kernel or library sees the problem.
    empty: bool = False
    members: tuple[Job, ...] = ()  # of a chain or a group


class JobList:
    """`choose(name, op, problem, region)` holds the contest for a problem."""

    def __init__(
        self,
        tensors: Mapping[Value, Tensor],
        choose: Callable[[str, str, Any, Region | None], Contest],
        cpu: CPU,
    ) -> None:
        self.jobs: list[Job] = []
        self.has_groups = False
        self._tensors, self.choose, self.cpu = tensors, choose, cpu

    def add(self, name: str, region: Region, result: Tensor) -> None:
        anchor = region.anchor
        if anchor is None:
            assert region.after
            sources = [self._tensors[value] for value in region.after.inputs]
            self.pointwise(name, region.after.formula, sources, result, region.root)
            return
        if anchor.op in blas.OPS:
            RoutineJobs(self, name, region, anchor, [self._tensors[x] for x in anchor.operands], result).add()
            return
        builders = {
            "batch_matmul": self._product,
            "grouped_matmul": self._member,
            "segment_matmul": self._member,
            "attention": self._attention,
            "gather": self._gather,
            "concat": self._concat,
        }
        if self.cpu.is_gpu:
            builders |= {"grouped_matmul": self._product, "segment_matmul": self._segmented}
        self.has_groups |= anchor.op in GROUP_OPS
        builders.get(anchor.op, self._lines)(name, region, anchor, result)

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
        contest, empty = self.choose(name, op, problem, region), empty or 0 in tensors[-1].shape
        self.jobs.append(
            Job(name, op, lambda: _signature(like), fused, tuple(tensors), result, contest, empty)
        )

    def place(
        self,
        name: str,
        node: Value,
        contest: Contest,
        tensors: Sequence[Tensor],
        result: Tensor,
        fused: Sequence[str],
        empty: bool = False,
    ) -> None:
        """A node's own job, whose contest has been held."""
        self.jobs.append(
            Job(name, node.op, lambda: _signature(node), fused, tuple(tensors), result, contest, empty)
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
        tensors = [*(source.stretched(result.dimensions) for source in sources), result]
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
        source = stack.having((*batch, *stack.dimensions[-2:]))
        turned = in_arena(stack.dtype, source.transposed().dimensions).transposed()
        copy = in_arena(stack.dtype, source.dimensions) if by_rows else turned
        return self.copy(f"{name}.staged", source, copy, like).stretched(stack.dimensions[:-2], 2)

    def _product(self, name: str, region: Region, node: Value, c: Tensor) -> None:
        batch, flags = c.dimensions[:-2], [node.attributes.get(f"transpose_{x}") for x in "ab"]
        a, b = (
            (self._tensors[value].transposed() if flag else self._tensors[value]).stretched(batch, 2)
            for value, flag in zip(node.operands, flags, strict=True)
        )
        ProductJobs(self, name, region, node, a, b).add(self._extras(region, c), c)

    def _extras(self, region: Region, c: Tensor) -> list[Tensor]:
        """What its epilogue reads beside the product."""
        inputs = region.after.inputs[1:] if region.after else ()
        return [self._tensors[value].stretched(c.dimensions) for value in inputs]

    def _member(self, name: str, region: Region, node: Value, c: Tensor) -> None:
        """A job that `grouping` turns into steps."""
        a, b, *offsets = (self._tensors[value] for value in node.operands)
        epilogue, inputs = region.after or (None, ())
        extras = self._extras(region, c)
        scalars = tuple(all(size == 1 for size in value.shape) for value in inputs[1:])
        kind = Kind(a.dtype, b.dtype, node.dtype, c.dtype, None, epilogue, scalars)
        contest, scaled = self.choose(name, node.op, Group((kind,), 1, 0), region), scaling(b, node.dtype)
        packs = scaled or repays_packing(b.shape[-1], b.shape[-2], node.dtype, self.cpu)
        if contest.winner.provider == "llvm" and weights(b, stacked=True) != "no" and packs:
            form = weight_format(self.cpu, a.dtype, INT4 if scaled else b.dtype, node.dtype, scaled)
            contest = self.choose(
                name, node.op, Group((kind._replace(b=form.dtype, packed=form),), 1, 0), region
            )
        fused, tensors = (
            epilogue.ops if epilogue else [],
            (a, b, c, *extras, *offsets),
        )
        empty = 0 in c.shape and not offsets
        self.place(name, node, contest, tensors, c, fused, empty)

    def _segmented(self, name: str, region: Region, node: Value, c: Tensor) -> None:
        a, b, offsets = (self._tensors[value] for value in node.operands)
        epilogue, extras = region.after and region.after.formula, self._extras(region, c)
        product = product_of([a, b.having(b.dimensions[1:]), c, *extras], epilogue)
        tensors, fused = (a, b, c, *extras, offsets), epilogue.ops if epilogue else []
        contest = self.choose(name, node.op, Segmented(product, b.shape[0], segments_of(tensors)), region)
        self.place(name, node, contest, tensors, c, fused)

    def _lines(self, name: str, region: Region, node: Value, result: Tensor) -> None:
        assert region.before
        assert region.after
        operands = region.before.inputs, region.after.inputs[1:]
        inputs, extras = ([self._tensors[value] for value in values] for values in operands)
        LineJobs(self, name, region, node).add(inputs, extras, result)

    def _attention(self, name: str, region: Region, node: Value, result: Tensor) -> None:
        q, k, v, *masks = (self._tensors[value] for value in node.operands)
        if not k.shape[-2]:
            self.copy(name, holding(np.zeros((), node.dtype)), result, node)
            return
        q, k, v = (
            x
            if _has_contiguous_rows(x)
            else self.copy(f"{name}.rows", x, in_arena(x.dtype, x.dimensions), like)
            for x, like in zip((q, k, v), node.operands, strict=False)
        )
        out = result if _has_contiguous_rows(result) else in_arena(result.dtype, result.dimensions)
        masks = [mask.stretched((*out.dimensions[:-1], k.dimensions[-2])) for mask in masks]
        groups = attention.group_size(q.shape, k.shape, v.shape)
        *tensors, last = (
            _grouped(x, out.shape[-3], groups) if groups > 1 else x for x in (q, k, v, *masks, out)
        )
        tensors = [*(x.stretched(last.dimensions[:-2], 2) for x in tensors), last]
        operands = tuple(
            Operand(
                x.dtype,
                x.strides[-2],
                x.strides[-1] if 2 < index < len(tensors) - 1 else x.dtype.itemsize,
                False,
            )
            for index, x in enumerate(tensors)
        )
        sizes = q.shape[-2], k.shape[-2], q.shape[-1], v.shape[-1]
        problem = Attention(*sizes, operands, batch_axes(tensors), **node.attributes)
        fused = ["mask"] * (len(masks) - (problem.scale is None)) + ["causal"] * node.attributes["causal"]
        self.append(name, node.op, problem, tensors, out, node, region, fused)
        if out is not result:
            self.copy(f"{name}.result", out, result, node)

    def _gather(self, name: str, region: Region, node: Value, result: Tensor) -> None:
        data, *indices = (self._tensors[value] for value in node.operands)
        axis, aligned, rank = node.attributes["axis"], node.attributes["aligned"], indices[0].rank
        indexed = tuple((d.size, d.stride) for d in data.dimensions[axis : axis + len(indices)])
        for index, bounds, value in zip(indices, indexed, node.operands[1:], strict=True):
            self.append(name, "bounds", Gather(*loops([index]), (bounds,)), [index], None, value)
        after = data.dimensions[axis + len(indices) :]
        data = data.having((*data.dimensions[:axis], *[UNIT] * (rank - axis * aligned), *after))
        indices = [index.having((*index.dimensions, *[UNIT] * len(after))) for index in indices]
        tensors = [*(x.stretched(result.dimensions) for x in (data, *indices)), result]
        self.append(name, node.op, Gather(*loops(tensors), indexed), tensors, result, node, region)

    def _concat(self, name: str, region: Region, node: Value, result: Tensor) -> None:
        starts, axis = [0] * node.ndim, node.attributes["axis"]
        pieces = [self._tensors[value] for value in node.operands]
        single = all(x.dimensions[axis].trivial for x in pieces) and 1 < len(pieces) <= _MOST_STACKED
        if single and result.strides[axis] == result.dtype.itemsize:  # copies would store element by element
            positions = np.arange(len(pieces)).reshape(-1, *[1] * (node.ndim - 1 - axis))
            masks = [holding(positions == index, [True] * positions.ndim) for index in range(1, len(pieces))]
            self.pointwise(name, _choice(node.dtype, len(pieces)), [*pieces, *masks], result, node)
            return
        for piece, value in zip(pieces, node.operands, strict=True):
            self.copy(name, piece, result.sliced(starts, [1] * node.ndim, piece.dimensions), value)
            starts[axis] += piece.shape[axis]


def _choice(dtype: DType, count: int) -> Formula:
    """Among so many inputs, by a mask for each but the first."""
    inputs = (*[dtype] * count, *[np.dtype(bool)] * (count - 1))
    earlier = (0, *range(len(inputs), len(inputs) + count - 2))
    return Formula(inputs, tuple(Step("where", (count + i, i + 1, x), dtype) for i, x in enumerate(earlier)))


def segments_of(tensors: Sequence[Tensor]) -> Segments:
    weights, offsets = tensors[1].dimensions[0], tensors[-1]
    return Segments(offsets.dtype, offsets.strides[0], weights.stride * (weights.size > 1))


def _is_reread(source: Tensor, result: Tensor) -> bool:
    """Whether it is broadcast, and would have to be gathered again each time."""
    pairs = zip(source.stretched(result.dimensions).strides, result.shape, strict=True)
    strides = [abs(stride) for stride, size in pairs if size > 1]
    often = math.prod(result.shape) >= max(_LEAST_REREAD, 8 * math.prod(source.shape))
    return often and strides[-1] > source.dtype.itemsize and _has_contiguous_rows(result)


def _has_contiguous_rows(x: Tensor) -> bool:
    return x.dimensions[-1].trivial or x.strides[-1] == x.dtype.itemsize


def _grouped(x: Tensor, heads: int, groups: int) -> Tensor:
    """With its head axis as [key heads, group]."""
    if x.rank < 3:
        return x
    *batch, head, rows, columns = x.dimensions
    split = (Dimension(heads // groups, head.stride * groups), head._replace(size=groups))
    return x.having((*batch, *(split if head.size == heads else (head, UNIT)), rows, columns))


def describe_types(a: DType, b: DType, sums: DType) -> str:
    return str(sums) if a == b == sums else f"{a} x {b} in {sums}"


def _signature(node: Value) -> str:
    if node.op in products.OPS:
        a, b, *_ = node.operands
        stored = products.weight_dtype(b)
        types = describe_types(a.dtype, INT4 if stored is None else stored, node.dtype)
        return f"{types} {products.describe_product(a, b, **node.attributes)}"
    if node.op == "attention" or node.op in blas.OPS:
        operands = node.operands[: node.attributes.get("inputs", 3)]
        return f"{node.dtype} {' '.join(show(operand.shape) for operand in operands)}"
    return f"{node.dtype} {show(node.shape)}"
