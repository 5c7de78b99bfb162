"""The jobs for an op along an axis: one kernel, a library between formulas, or a reduction in parts."""

import math
from collections.abc import Sequence
from dataclasses import replace

from ...codegen.formulas import Formula
from ...graph.ops import reductions
from ...schedules.common.problem import Axis, Lines, count
from ...schedules.reduction.reducing import total_dtype
from ..planning.problems import Loops, innermost
from ..planning.tensors import UNIT, Dimension, Tensor, in_arena
from .context import Context, lowers

_PART_ELEMENTS = 2**15  # that are worth a task
_ENOUGH_LINES = 64  # for any threads
_ENOUGH_ACROSS, _LEAST_ROWS, _MOST_PARTS = 4096, 64, 256
_ENOUGH_ITEMS = 16  # each of which is a task already


@lowers(*reductions.OPS)
def _along_an_axis(context: Context) -> None:
    assert context.region.before
    inputs = context.tensors(context.region.before.inputs)
    LineJobs(context).add(inputs, context.epilogue_inputs, context.result)


class LineJobs:
    def __init__(self, context: Context) -> None:
        self.jobs, self.name, self.region = context.jobs, context.name, context.region
        self.node = node = context.node
        self.axis, self.plain = node.attributes["axis"], Formula((node.dtype,))
        settings = node.attributes
        self.kind, self.setting = (
            settings.get("kind", node.op.name),
            settings.get("blanks", settings.get("eps", "")),
        )

    def add(self, inputs: list[Tensor], extras: list[Tensor], result: Tensor) -> None:
        region, node, axis = self.region, self.node, self.axis
        assert region.before
        assert region.after
        before, after, like = region.before.formula, region.after.formula, list(result.dimensions)
        # A reduction's result has lost the length, which one of the inputs still has.
        lengths = [x.dimensions[axis - node.ndim] for x in inputs if x.rank >= node.ndim - axis]
        like[axis] = next((length for length in lengths if not length.trivial), UNIT)
        inputs, extras = ([x.broadcast_to(like) for x in tensors] for tensors in (inputs, extras))
        problem = self._problem(self.kind, before, after, [*inputs, *extras], result, axis)
        fused = [member.op.name for member in region.members if member is not node]
        may_overflow = self.kind == "prod" and node.dtype.kind == "f"  # in a part, and not in the whole
        if not self.jobs.choose(self.name, node.op.name, problem, region).winner.generated:
            self._by_library(before, after, inputs, extras, result)
        elif node.op is reductions.REDUCE and not may_overflow and (size := _part_size(problem)):
            self._in_parts(problem, inputs, result, size, fused)
        else:
            self.jobs.append(
                self.name, node.op.name, problem, [*inputs, *extras, result], result, node, region, fused
            )

    def _problem(
        self, kind: str, before: Formula, after: Formula, sources: Sequence[Tensor], result: Tensor, axis: int
    ) -> Lines:
        like, inputs = sources[0].dimensions, len(before.inputs)
        tensors = [*sources, result.broadcast_to(like)]
        reduces = self.node.op is reductions.REDUCE
        guide = max(range(inputs), key=lambda i: sum(map(bool, tensors[i].strides))) if reduces else -1
        line = Axis(like[axis].size, tuple(tensor.strides[axis] for tensor in tensors))
        others, outer = innermost(tensors, without=axis, guide=guide)
        alone = all(dimension.size == 1 for position, dimension in enumerate(like) if position != axis)
        along = alone or (abs(line.strides[guide]) <= abs(others.strides[guide]) and not like[axis].trivial)
        stack = Loops.of(tensors, *((others, line) if along else (line, others)), outer)
        sizes = line.extent, like[axis].size_fixed, others.extent
        return Lines(kind, self.setting, before, after, along, *sizes, stack.operands, stack.axes)

    def _in_parts(
        self, whole: Lines, inputs: list[Tensor], result: Tensor, size: int, fused: list[str]
    ) -> None:
        node, axis, (parts, rest) = self.node, self.axis, divmod(whole.length, size)
        like, kind = list(result.dimensions), "sum" if self.kind == "mean" else self.kind
        like[axis] = Dimension(parts + bool(rest), 0, size_fixed=False)
        order = sorted(range(len(like)), key=lambda i: -abs(inputs[0].strides[i]))  # as the input lies
        dtype = total_dtype(kind, node.dtype)
        partial = in_arena(dtype, [like[i] for i in order]).unview(order, len(like))
        for first, number, length in ((0, parts, size), (parts, 1, rest))[: 1 + bool(rest)]:
            sources = [x.cut(axis, first * size, number, length) for x in inputs]
            target = partial.cut(axis, first, number, 1)
            target = target.with_dimensions(
                (*target.dimensions[: axis + 1], UNIT, *target.dimensions[axis + 2 :])
            )
            problem = self._problem(kind, whole.before, self.plain, sources, target, axis + 1)
            self.jobs.append(
                f"{self.name}.parts", node.op.name, problem, [*sources, target], target, node, fused=fused
            )
        problem = replace(
            self._problem(self.kind, Formula((dtype,)), Formula((dtype,)), [partial], result, axis),
            terms=whole.length,
        )
        self.jobs.append(self.name, node.op.name, problem, [partial, result], result, node, self.region)

    def _by_library(
        self, before: Formula, after: Formula, inputs: list[Tensor], extras: list[Tensor], result: Tensor
    ) -> None:
        """It takes C-ordered tensors and no formulas."""
        name, node, source, target = self.name, self.node, inputs[0], result
        if before != self.plain or source.strides != in_arena(node.dtype, result.dimensions).strides:
            source = in_arena(node.dtype, result.dimensions)
            self.jobs.pointwise(f"{name}.prologue", before, inputs, source, node)
        if after != self.plain or result.strides != source.strides:
            target = in_arena(node.dtype, result.dimensions)
        problem = self._problem(self.kind, self.plain, self.plain, [source], target, self.axis)
        self.jobs.append(name, node.op.name, problem, [source, target], target, node, self.region)
        if target is not result:
            self.jobs.pointwise(f"{name}.epilogue", after, [target, *extras], result, self.region.root)


def _part_size(problem: Lines) -> int:
    """0 for one part. It depends on the shape alone, as the order of a sum must."""
    lines, length = problem.lines * count(problem.axes), problem.length
    if problem.along:
        size = max(_PART_ELEMENTS, 2 ** math.ceil(math.log2(max(length, 1) / _MOST_PARTS))) * (
            lines < _ENOUGH_LINES
        )
    else:
        size = max(_LEAST_ROWS, _PART_ELEMENTS // max(lines, 1), length // _MOST_PARTS) * (
            lines < _ENOUGH_ACROSS and count(problem.axes) < _ENOUGH_ITEMS
        )
    return size if lines and length >= 2 * size else 0
