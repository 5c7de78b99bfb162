"""Before a family of kernels is first used on a device, it must match the reference on a small case.

What a kernel does there rests on LLVM, the driver's compiler and the hardware, in versions that were never
tried together.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ...core.dtypes import HALVES, DType
from ...core.errors import DeviceError
from ...core.gpus import GPU
from ...core.target import Target
from ...graph import reference
from ...graph.op import REGISTRY, Op
from ...graph.ops import indexing, pointwise
from ...graph.ops.groups import GROUPED_MATMUL, SEGMENT_MATMUL
from ...graph.ops.products import BATCH_MATMUL
from ...graph.samples import Sample
from ...graph.value import Value
from ...runtime.cuda import arrays
from ...runtime.cuda.device import Device
from ...runtime.cuda.program import DeviceProgram
from ...schedules.gpu import worklists
from ...strategy.implementation import GROUP_OPS
from ..planning.jobs import Job
from ..planning.planner import Bindings, Plan, Planner, Specialization

# m, n and k. Those of the tiled families end inside a tile, and go round the ring of stages.
_SIZES = {
    "small": (7, 5, 9),
    "rows": (3, 5, 104),
    "tiled": (70, 24, 40),
    "tensor": (136, 80, 400),
    "warpgroups": (136, 80, 600),
}
# These kernels serve many ops, so one op's samples stand for all.
_STAND_INS = {
    "pointwise": pointwise.OPS["tanh"],
    "wide pointwise": pointwise.OPS["tanh"],
    "gather": indexing.GATHER,
}


def require(
    plan: Plan, device: Device, gpu: GPU, target: Target, link: Callable[[Plan, int], DeviceProgram]
) -> None:
    for job, grid in plan.grids(gpu):
        build, *details = _case_for(job, grid.kernel.family)
        if (key := (gpu, target.opt_level, build, *details)) in device.kept:
            continue
        sample, its_plan = build(*details, gpu=gpu, target=replace(target, libs=()))
        if not _passes(sample, link(its_plan, len(sample.inputs)), device):
            raise DeviceError(
                f"{job.selection.winner.name} failed its self-check on the {device.name}. "
                "Please report this. A library in -libs, or force=, may serve the node instead"
            )
        device.kept[key] = True


def _passes(sample: Sample, program: DeviceProgram, device: Device) -> bool:
    (expected,) = reference.run(sample.graph, *sample.inputs)
    result = np.full_like(expected, -1, order="C")
    remote = [arrays.copied(device, array) for array in (*sample.inputs, result)]
    program.run(device, [array.ctypes.data for array in remote])
    return bool(np.allclose(arrays.fetch(device, remote[-1], result), expected, rtol=1e-5, atol=1e-5))


def _planned(sample: Sample, target: Target, force: dict[str, str] | None = None) -> tuple[Sample, Plan]:
    return sample, Planner(sample.graph, target, force).plan(Bindings({}, Specialization.GRAPH))


def _case_for(job: Job, family: str) -> tuple[Any, ...]:
    """A function that gives a sample with its plan, and its arguments."""
    if family not in _SIZES:
        return _sample_of, _STAND_INS.get(family) or REGISTRY[job.op], family
    p = worklists.arranged(getattr(job.selection.problem, "work", job.selection.problem))
    op = REGISTRY[job.op] if job.op in GROUP_OPS else BATCH_MATMUL
    return _product, op, family, p.dtype, (p.a.dtype, p.a.by_rows), (p.b.dtype, p.b.by_rows)


def _sample_of(op: Op, family: str, *, gpu: GPU, target: Target) -> tuple[Sample, Plan]:
    """The first of the op's own that runs a kernel of this family."""
    planned = (_planned(Sample(build), target) for build in op.samples)
    return next(x for x in planned if any(grid.kernel.family == family for _, grid in x[1].grids(gpu)))


def _product(
    op: Op,
    family: str,
    sums: DType,
    a: tuple[DType, bool],
    b: tuple[DType, bool],
    *,
    gpu: GPU,
    target: Target,
) -> tuple[Sample, Plan]:
    """It has the dtypes and layouts of the job's own operands, and an epilogue."""
    m, n, k = _SIZES[family]
    if family == "tensor" and a[0] in HALVES and op is BATCH_MATMUL:
        n += 2  # rows that no tensor map can describe keep it in this form

    def product(
        s: Sample, left: tuple[int, ...], right: tuple[int, ...], *more: Value, **flags: Any
    ) -> Value:
        node = s.graph.add(op, s.numbers(left, *a), s.numbers(right, *b), *more, dtype=sums, **flags)
        return node + s.numbers((n,), sums)

    def build(s: Sample) -> Value:
        if op is SEGMENT_MATMUL:
            return product(s, (m, k), (3, k, n), s.given(np.array([0, 8, 8, m])))
        if op is GROUPED_MATMUL:
            return indexing.concat([product(s, (rows, k), (k, n)) for rows in (8, m)], 0)
        batch = () if family == "tensor" else (2,)
        return product(s, (*batch, m, k), (*batch, k, n), transpose_a=False, transpose_b=False)

    variant = "tensor" if family == "warpgroups" else family
    return _planned(Sample(build), target, {op.name: f"{op}.nvptx.{variant}"})
