"""Explains a graph's plan, and holds a target to its word that a library is never ignored."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace

from ..core.errors import ArgumentError, SelectionError, UnusedLibraryWarning, unknown
from ..core.sizes import as_size
from ..strategy import table
from ..strategy.explanation import Decision, Explanation
from .heat import calls_until_hot
from .planner import Known, Plan, Planner, Situation

TYPICAL_SIZE = 128


def likely_situations(planner: Planner, given: Mapping[str, int]) -> Iterator[Situation]:
    """Sizes for the names not given, typical ones first, that between them reach each kind of kernel.

    Those that a forced row refuses are left out, unless it refuses them all.
    """
    free = [name for name in planner.size_names if name not in given]
    ones = dict.fromkeys([(), *((name,) for name in free), tuple(free)])
    failures = []
    for small in ones:
        situation = Situation(
            {**{name: 1 if name in small else TYPICAL_SIZE for name in free}, **given}, Known.GRAPH
        )
        try:
            planner.plan(situation)
        except SelectionError as error:
            failures.append(error)
        else:
            yield situation
    if len(failures) == len(ones):
        raise failures[0]


def explain_sizes(planner: Planner, sizes: Mapping[str, int]) -> Explanation:
    for name in sizes:
        if name not in planner.size_names:
            raise ArgumentError(unknown("size", name, planner.size_names))
    situation = next(likely_situations(planner, {name: as_size(size, name) for name, size in sizes.items()}))
    plan, notes = planner.plan(situation), []
    if assumed := [f"{name}={size}" for name, size in situation.sizes.items() if name not in sizes]:
        notes.append(f"This assumes {', '.join(assumed)}. Pass other sizes to explain() by name.")
    if calls := calls_until_hot(plan):
        later = _chosen(planner.plan(replace(situation, known=Known.SIZES)))
        notes.append(f"From call {calls} with these sizes, {later} takes over, compiled for them.")
    return _explanation(planner, plan, notes)


def explain_arrays(planner: Planner, situation: Situation) -> Explanation:
    """For an operator on arrays: what serves their shape once it is in steady use."""
    plan = planner.plan(situation)
    if not (calls := calls_until_hot(plan)):
        return _explanation(planner, plan, [])
    notes = [f"Before call {calls} with this shape, {_chosen(plan)} serves it, compiled once for any size."]
    return _explanation(planner, planner.plan(replace(situation, known=Known.SIZES)), notes * (calls > 1))


def open_libraries(planner: Planner) -> None:
    for name in planner.target.libs:
        table.LIBRARIES[name].open()


def warn_of_unused_libraries(planner: Planner, plan: Plan, stacklevel: int) -> None:
    """A library that loses only to an earlier one, or to the user's own choice, has had its turn."""
    idle = []
    for library in planner.target.libs:
        reasons = [
            job.contest.rejection(row)
            for job in plan.jobs
            for row in job.contest.rows
            if row.provider == library
        ]
        if all(reasons):
            idle.append(f"{library} serves no node: {reasons[0] if reasons else 'the graph has no product'}")
    if idle:
        message = f"{'; '.join(idle)}. Generated kernels run instead; explain() has the details"
        warnings.warn(message, UnusedLibraryWarning, stacklevel=stacklevel + 1)


def _chosen(plan: Plan) -> str:
    return ", ".join(dict.fromkeys(job.contest.winner.name for job in plan.jobs))


def _explanation(planner: Planner, plan: Plan, notes: list[str]) -> Explanation:
    decisions = [
        Decision(
            job.contest.node, job.op, job.signature, job.contest.winner.name, list(job.contest.candidates())
        )
        for job in plan.jobs
    ]
    return Explanation(str(planner.target), decisions, notes)
