"""How much arithmetic a job stands for."""

import math

from ...core.dtypes import parts
from ...graph.op import REGISTRY
from ...graph.ops.routines import PRODUCTS, TRSM
from ...schedules.common.problem import Attention
from ..planning.jobs import Job


def flops(job: Job) -> int:
    """Of products, attention and solves, and 0 for all else. A multiply-add is two."""
    problem = job.selection.problem
    if job.members:
        return sum(map(flops, job.members))
    if job.empty or job.result is None:
        return 0
    elements, each = math.prod(job.result.shape), 2 * parts(job.result.dtype) ** 2
    op = REGISTRY.get(job.op)
    if op and op.is_product:
        return each * elements * job.tensors[0].shape[-1]
    if isinstance(problem, Attention):
        seen = min(problem.queries, problem.keys)
        pairs = problem.queries * problem.keys - problem.causal * (
            seen * problem.keys - seen * (seen + 1) // 2
        )
        return int(each * math.prod(job.result.shape[:-2]) * pairs * (problem.depth + problem.value_depth))
    if op in (*PRODUCTS, TRSM):
        rows, _, depth = problem.sizes
        return int(each * elements * (rows if op is TRSM else depth) // (2 if problem.triangle else 1))
    return 0
