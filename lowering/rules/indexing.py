"""The jobs for a gather, which first checks its indices, and for concatenation."""

import numpy as np

from ...codegen.formulas import Formula, Step
from ...core.dtypes import DType
from ...graph.ops.indexing import CONCAT, GATHER
from ...schedules.common.problem import Gather
from ..planning.problems import loops
from ..planning.tensors import UNIT, constant_tensor
from .context import Context, lowers

_MOST_STACKED = 4


@lowers(GATHER)
def _gather(context: Context) -> None:
    jobs, name, node, result = context.jobs, context.name, context.node, context.result
    data, *indices = context.operands
    axis, aligned, rank = node.attributes["axis"], node.attributes["aligned"], indices[0].rank
    indexed = tuple((d.size, d.stride) for d in data.dimensions[axis : axis + len(indices)])
    for index, bounds, value in zip(indices, indexed, node.operands[1:], strict=True):
        jobs.append(name, "bounds", Gather(*loops([index]), (bounds,)), [index], None, value)
    after = data.dimensions[axis + len(indices) :]
    data = data.with_dimensions((*data.dimensions[:axis], *[UNIT] * (rank - axis * aligned), *after))
    indices = [index.with_dimensions((*index.dimensions, *[UNIT] * len(after))) for index in indices]
    tensors = [*(x.broadcast_to(result.dimensions) for x in (data, *indices)), result]
    jobs.append(name, node.op.name, Gather(*loops(tensors), indexed), tensors, result, node, context.region)


@lowers(CONCAT)
def _concat(context: Context) -> None:
    jobs, name, node, result = context.jobs, context.name, context.node, context.result
    starts, axis = [0] * node.ndim, node.attributes["axis"]
    pieces = context.operands
    single = all(x.dimensions[axis].trivial for x in pieces) and 1 < len(pieces) <= _MOST_STACKED
    if single and result.strides[axis] == result.dtype.itemsize:  # copies would store element by element
        positions = np.arange(len(pieces)).reshape(-1, *[1] * (node.ndim - 1 - axis))
        masks = [
            constant_tensor(positions == index, [True] * positions.ndim) for index in range(1, len(pieces))
        ]
        jobs.pointwise(name, _choice(node.dtype, len(pieces)), [*pieces, *masks], result, node)
        return
    for piece, value in zip(pieces, node.operands, strict=True):
        jobs.copy(name, piece, result.sliced(starts, [1] * node.ndim, piece.dimensions), value)
        starts[axis] += piece.shape[axis]


def _choice(dtype: DType, count: int) -> Formula:
    """Among so many inputs, by a mask for each but the first."""
    inputs = (*[dtype] * count, *[np.dtype(bool)] * (count - 1))
    earlier = (0, *range(len(inputs), len(inputs) + count - 2))
    return Formula(inputs, tuple(Step("where", (count + i, i + 1, x), dtype) for i, x in enumerate(earlier)))
