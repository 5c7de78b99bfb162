"""The job for a member of a group, or for segments. `grouping.py` later joins such jobs into steps."""

from ...core.dtypes import INT4
from ...graph.ops.groups import GROUPED_MATMUL, SEGMENT_MATMUL
from ...schedules.common.problem import Group, Kind, Segmented
from ...schedules.matmul.blocking import repays_packing, weight_format
from ..planning.jobs import segments_of
from ..planning.problems import product_of
from .context import Context, lowers
from .products import lower_product, scaling, weights


@lowers(GROUPED_MATMUL)
def _member(context: Context) -> None:
    context.jobs.has_groups = True
    (lower_product if context.jobs.cpu.is_gpu else _on_cpu)(context)


@lowers(SEGMENT_MATMUL)
def _segments(context: Context) -> None:
    context.jobs.has_groups = True
    (_segments_on_gpu if context.jobs.cpu.is_gpu else _on_cpu)(context)


def _on_cpu(context: Context) -> None:
    jobs, node, region = context.jobs, context.node, context.region
    (a, b, *offsets), c = context.operands, context.result
    epilogue, inputs = region.after or (None, ())
    scalars = tuple(all(size == 1 for size in value.shape) for value in inputs[1:])
    kind = Kind(a.dtype, b.dtype, node.dtype, c.dtype, None, epilogue, scalars)
    selection = jobs.choose(context.name, node.op.name, Group((kind,), 1, 0), region)

    scaled = scaling(b, node.dtype)
    packs = scaled or repays_packing(b.shape[-1], b.shape[-2], node.dtype, jobs.cpu)
    if selection.winner.generated and weights(b, stacked=True) != "no" and packs:
        form = weight_format(jobs.cpu, a.dtype, INT4 if scaled else b.dtype, node.dtype, scaled)
        packed = kind._replace(b=form.dtype, packed=form)
        selection = jobs.choose(context.name, node.op.name, Group((packed,), 1, 0), region)

    extras = context.broadcast_epilogue_inputs
    fused = epilogue.ops if epilogue else []
    jobs.place(
        context.name, node, selection, (a, b, c, *extras, *offsets), c, fused, 0 in c.shape and not offsets
    )


def _segments_on_gpu(context: Context) -> None:
    region, node = context.region, context.node
    (a, b, offsets), c = context.operands, context.result
    epilogue = region.after and region.after.formula
    extras = context.broadcast_epilogue_inputs
    tensors = a, b, c, *extras, offsets
    product = product_of([a, b.with_dimensions(b.dimensions[1:]), c, *extras], epilogue)
    problem = Segmented(product, b.shape[0], segments_of(tensors))
    selection = context.jobs.choose(context.name, node.op.name, problem, region)
    context.jobs.place(context.name, node, selection, tensors, c, epilogue.ops if epilogue else [])
