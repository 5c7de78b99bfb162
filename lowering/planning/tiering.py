"""Decides when sizes that were not known in advance have earned kernels of their own."""

import math
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from ...schedules.common.problem import Lines, Pointwise, Product, Routine, Solve, count
from ...schedules.matmul.blocking import is_tall, padding_cycles
from ...schedules.matmul.sharing import cycles
from .jobs import Job
from .planner import Plan
from .problems import MOST_EXACT, has_short_rows

# All in estimated cycles. Exact kernels are compiled once going without them has cost a good part
# of what compiling does, so the wait is never long beside the time already spent.
COMPILE = 40_000_000
_CALL = 2000  # so that the smallest products get there too
_ITEM = 150  # what an any-size kernel spends on each item before it multiplies
_ROW = 10  # and on each short row
_SMALL_ITEM = 100_000  # below this, or with a short side, exact tiles are faster by about...
_SHARE = 0.15
_LEAST_SHARE = 0.05  # of a call, that is worth a compile
_MOST_REMEMBERED = 4096


def _work(job: Job) -> Any:
    problem = job.selection.problem
    return problem.work if isinstance(problem, Routine) else problem


def saving(plan: Plan) -> float:
    """What exact kernels would save in each call, or 0 if that is a small part of it."""
    saved = sum(_saving(job) for job in plan.jobs if not job.empty and job.selection.winner.kind == "llvm")
    if not saved:
        return 0
    total = sum(map(_cycles, plan.jobs))
    return saved + _CALL if saved > total * _LEAST_SHARE else 0


def _cycles(job: Job) -> float:
    if isinstance(work := _work(job), Product):
        return cycles(work, job.selection.target.cpu)
    return launch.cycles if not job.empty and (launch := job.selection.launch(1)) else 0


def _saving(job: Job) -> float:
    work, winner = _work(job), job.selection.winner
    if isinstance(work, Pointwise):
        gains = not (work.exact or work.triangle) and has_short_rows(work.rows, work.columns, work.axes)
        return gains * count(work.axes) * (work.rows + 2) * (_ROW + work.formula.cycles)
    if isinstance(work, Lines):
        gains = not work.length_fixed and work.length <= MOST_EXACT
        return gains * count(work.axes) * (work.lines if work.along else 2) * _ROW
    if isinstance(work, Solve):
        return (not work.exact and max(work.n, work.columns) <= MOST_EXACT) * count(work.axes) * _ITEM
    if not isinstance(work, Product):
        return 0
    # With only m unknown, tiles are as good as exact ones unless the matrices are tiny.
    settled = work.exact or winner.packs_weights or (work.layout_fixed and work.arranged().m > 32)
    if settled or not (winner.generated or job.selection.has_faster):
        return 0
    cpu = job.selection.target.cpu
    cost, short_side, padding = cycles(work, cpu), min(work.n, work.k), padding_cycles(work.arranged(), cpu)
    gains = cost < _SMALL_ITEM * work.batch or short_side < 64
    ragged_rows = work.batch * work.m * (short_side < 16)
    return float(work.batch * _ITEM + gains * _SHARE * cost + _ROW * ragged_rows + padding)


def calls_until_hot(plan: Plan, lost: float = 0) -> int:
    """How many calls, the first included, it takes to lose `COMPILE`; 0 for never."""
    each = saving(plan)
    return max(1, math.ceil((COMPILE - lost) / each)) if each else 0


def _shape_of(job: Job) -> Hashable:
    """What its exact kernel would depend on."""
    if isinstance(work := _work(job), Pointwise | Solve):
        return job.op, *job.fused, min(work.columns, MOST_EXACT + 1)
    if isinstance(work, Lines):
        return job.op, *job.fused, min(work.length, MOST_EXACT + 1)
    if not isinstance(work, Product):
        return None
    work = work.arranged()
    return replace(work, m=0 if is_tall(work) else work.m, axes=())


class Tiering:
    """Adds up the losses of calls that would share exact kernels, as all batch sizes do."""

    def __init__(self) -> None:
        self._lost: dict[Hashable, float] = {}

    def calls_left(self, plan: Plan, exhausted: bool) -> int | None:
        """Counts one call. None says to compile now, and 0 never to."""
        if not (each := saving(plan)):
            return 0
        if len(self._lost) >= _MOST_REMEMBERED:
            self._lost.clear()
        key = tuple(map(_shape_of, plan.jobs))
        lost = self._lost[key] = COMPILE if exhausted else self._lost.get(key, 0) + each
        return calls_until_hot(plan, lost) if lost < COMPILE else None
