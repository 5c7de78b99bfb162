"""Decides when sizes that were not known in advance have earned kernels of their own."""

import math
from collections.abc import Hashable
from dataclasses import replace

from ..schedules.blocking import is_tall
from ..schedules.problem import Product
from ..schedules.sharing import cycles
from .jobs import Job
from .planner import Plan

# All in estimated cycles. Exact kernels are compiled once going without them has cost a good part
# of what compiling does, so the wait is never long beside the time already spent.
COMPILE = 40_000_000
_CALL = 2000  # so that the smallest products get there too
_ITEM = 150  # what an any-size kernel spends on each item before it multiplies
_SMALL_ITEM = 100_000  # below this, or with a short side, exact tiles are faster by about...
_SHARE = 0.15
_MOST_REMEMBERED = 4096


def saving(plan: Plan) -> float:
    """What exact kernels would save in each call, or 0 if that is a small part of it."""
    saved = sum(
        _saving(job) for job in plan.jobs if isinstance(job.contest.problem, Product) and not job.empty
    )
    if not saved:
        return 0
    total = sum(map(_cycles, plan.jobs))
    return saved + _CALL if saved > total * _SHARE * 0.9 else 0


def _cycles(job: Job) -> float:
    if isinstance(job.contest.problem, Product):
        return cycles(job.contest.problem, job.contest.target.cpu)
    return launch.cycles if not job.empty and (launch := job.contest.launch(1)) else 0


def _saving(job: Job) -> float:
    product, winner = job.contest.problem, job.contest.winner
    # With only m unknown, tiles are as good as exact ones unless the matrices are tiny.
    settled = (
        product.exact
        or winner.name.endswith(".packed")
        or (product.layout_fixed and product.arranged().m > 32)
    )
    if settled or winner.provider != "llvm":
        return 0
    cost, short_side = cycles(product, job.contest.target.cpu), min(product.n, product.k)
    gains = cost < _SMALL_ITEM * product.batch or short_side < 64
    ragged_rows = product.batch * product.m * (short_side < 16)
    return float(product.batch * _ITEM + gains * _SHARE * cost + 10 * ragged_rows)


def calls_until_hot(plan: Plan, lost: float = 0) -> int:
    """How many calls, the first included, it takes to lose `COMPILE`; 0 for never."""
    each = saving(plan)
    return max(1, math.ceil((COMPILE - lost) / each)) if each else 0


class Heat:
    """Adds up the losses of calls that would share exact kernels, as all batch sizes do."""

    def __init__(self) -> None:
        self._lost: dict[Hashable, float] = {}

    def calls_left(self, plan: Plan, exhausted: bool) -> int | None:
        """Counts one call. None says to compile now, and 0 never to."""
        if not (each := saving(plan)):
            return 0
        if len(self._lost) >= _MOST_REMEMBERED:
            self._lost.clear()
        products = (
            job.contest.problem.arranged() for job in plan.jobs if isinstance(job.contest.problem, Product)
        )
        key = tuple(replace(product, m=0 if is_tall(product) else product.m, axes=()) for product in products)
        lost = self._lost[key] = COMPILE if exhausted else self._lost.get(key, 0) + each
        return calls_until_hot(plan, lost) if lost < COMPILE else None
