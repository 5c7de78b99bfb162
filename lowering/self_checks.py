"""Before a family of kernels is first used on a device, it must match the reference on a small case.

What a kernel does there rests on LLVM, the driver's compiler and the hardware, in versions that were never
tried together.
"""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import numpy as np

from ..codegen.grid import Grid
from ..codegen.ptx import WARP
from ..core.dtypes import FLOAT32, HALVES, INT64, Array, DType
from ..core.errors import DeviceError
from ..core.gpus import GPU
from ..core.target import Target
from ..graph import blas, indexing, lines, pointwise, reference
from ..graph.ir import Graph
from ..graph.value import Value
from ..runtime.cuda import arrays
from ..runtime.cuda.device import Device
from ..runtime.cuda.program import DeviceProgram
from ..schedules.gpu import worklists
from ..schedules.gpu.lines import LONG, SHORT, Passes
from ..strategy.row import GROUP_OPS
from .jobs import Job
from .planner import Known, Plan, Planner, Situation

# m, n and k. Those of the tiled families end inside a tile, and go round the ring of stages.
_SIZES = {
    "small": (7, 5, 9),
    "rows": (3, 5, 104),
    "tiled": (70, 24, 40),
    "tensor": (136, 80, 400),
    "warpgroups": (136, 80, 600),
}


def require(
    plan: Plan, device: Device, gpu: GPU, target: Target, link: Callable[[Plan, int], DeviceProgram]
) -> None:
    for job in plan.jobs:
        if job.empty or not isinstance(grid := job.contest.on_device(gpu), Grid):
            continue
        build, *details = _case_for(job, grid)
        if (key := (gpu, target.opt_level, build, *details)) in device.kept:
            continue
        case = Case()
        case.graph.output("result", build(case, *details))
        if not case.passes(device, replace(target, libs=()), link):
            raise DeviceError(
                f"{job.contest.winner.name} failed its self-check on the {device.name}. "
                "Please report this. A library in -libs, or force=, may serve the node instead"
            )
        device.kept[key] = True


class Case:
    def __init__(self) -> None:
        self.graph, self.inputs, self.force = Graph(), list[Array](), dict[str, str]()

    def given(self, array: Array) -> Value:
        self.inputs.append(array)
        return self.graph.input(f"x{len(self.inputs)}", array.shape, array.dtype)

    def numbers(self, shape: tuple[int, ...], dtype: DType = FLOAT32, by_rows: bool = True) -> Value:
        """Small and whole, so that sums of products are exact."""
        draws = np.random.default_rng(len(self.inputs)).integers(0, 4, (2, *shape))
        array = (draws[0] + 1j * draws[1] if dtype.kind == "c" else draws[0]).astype(dtype)
        return self.given(array) if by_rows else self.given(array.mT.copy()).mT

    def passes(self, device: Device, target: Target, link: Callable[[Plan, int], DeviceProgram]) -> bool:
        (expected,) = reference.run(self.graph, *self.inputs)
        plan = Planner(self.graph, target, self.force).plan(Situation({}, Known.GRAPH))
        result = np.full_like(expected, -1, order="C")
        remote = [arrays.copied(device, array) for array in (*self.inputs, result)]
        link(plan, len(self.inputs)).run(device, [array.ctypes.data for array in remote])
        return bool(np.allclose(arrays.fetch(device, remote[-1], result), expected, rtol=1e-5, atol=1e-5))


def _case_for(job: Job, grid: Grid) -> tuple[Any, ...]:
    family, problem = grid.kernel.family, job.contest.problem
    if family in _SIZES:
        p = worklists.arranged(getattr(problem, "work", problem))
        op = job.op if job.op in GROUP_OPS else "batch_matmul"
        return _product, op, family, p.dtype, (p.a.dtype, p.a.by_rows), (p.b.dtype, p.b.by_rows)
    if isinstance(grid.kernel, Passes):
        return _lines, job.op, grid.kernel.schedule.team
    builders: dict[Hashable, Callable[[Case], Value]] = {
        "pointwise": _formula,
        "gather": _gather,
        "solve": _solve,
    }
    return (builders[family],)


def _product(
    case: Case, op: str, family: str, sums: DType, a: tuple[DType, bool], b: tuple[DType, bool]
) -> Value:
    m, n, k = _SIZES[family]
    case.force = {op: f"{op}.nvptx.{'tensor' if family == 'warpgroups' else family}"}

    def product(
        rows: int, batch: tuple[int, ...], stack: tuple[int, ...], *more: Value, **flags: bool
    ) -> Value:
        operands = case.numbers((*batch, rows, k), *a), case.numbers((*stack, k, n), *b)
        return case.graph.add(op, (*operands, *more), (*batch, rows, n), sums, **flags) + case.numbers(
            (n,), sums
        )

    if op == "segment_matmul":
        return product(m, (), (3,), case.given(np.array([0, 8, 8, m])))
    if op == "grouped_matmul":
        return indexing.concat([product(8, (), ()), product(m, (), ())], 0)
    if family == "tensor" and a[0] in HALVES:  # rows that no tensor map can describe keep it in this form
        n += 2
    batch = () if family == "tensor" else (2,)
    return product(m, batch, batch, transpose_a=False, transpose_b=False)


def _lines(case: Case, op: str, team: int) -> Value:
    x = case.numbers((3, {1: SHORT, WARP: 100}.get(team, LONG + 100)))
    if op in ("reduce", "cumsum"):
        return x.sum(1) if op == "reduce" else lines.cumsum(x, 1)
    return case.graph.add(
        op, (x,), x.shape, x.dtype, axis=1, **{"blanks": "nan"} if op == "softmax" else {"eps": 0.5}
    )


def _formula(case: Case) -> Value:
    return pointwise.apply("tanh", case.numbers((3, 7, 50), by_rows=False)) * case.numbers((50,))


def _gather(case: Case) -> Value:
    return indexing.take(case.numbers((4, 70)), case.numbers((9,), INT64) - 2, 0)


def _solve(case: Case) -> Value:
    a, factors = case.numbers((2, 5, 5), np.dtype(float)) + 1, case.given(np.array([2.0, 0]))
    return blas.trsm_batch(
        a, factors, case.numbers((2, 5, 3), a.dtype), blas.Special.of(2, 0), "left", "lower", "n", False
    )
