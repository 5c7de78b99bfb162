"""Explains a graph's plan, and holds a target to its word that a library is never ignored."""

import functools
import itertools
import sys
import traceback
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from ..core.errors import ArgumentError, Error, SelectionError, ShapeError, UnusedLibraryWarning, unknown
from ..core.sizes import as_size
from ..core.target import Target
from ..graph import blas
from ..strategy import table
from ..strategy.explanation import Decision, Explanation
from ..strategy.measurements import nearest
from .heat import calls_until_hot
from .planner import Known, Plan, Planner, Situation
from .tensors import Storage

TYPICAL_SIZE = 128
_MOST_VARIED = 4  # named sizes


def likely_plans(planner: Planner, given: Mapping[str, int]) -> Iterator[tuple[Situation, Plan]]:
    """Plans for sizes that between them reach each kind of kernel, tuned and typical sizes first.

    Sizes that the graph or a forced row refuses are passed over. A refusal that no size changes is raised.
    """
    free = [name for name in planner.size_names if name not in given]
    typical, ones = (
        dict.fromkeys(free, TYPICAL_SIZE if len(free) <= _MOST_VARIED else 2),
        dict.fromkeys(free, 1),
    )
    varied = free[:_MOST_VARIED]
    guesses = [
        *({name: tuned.sizes[name] for name in free} for tuned in planner.tunings),
        typical,
        *(typical | {name: 1} for name in varied),
        ones,
        *(ones | {name: few} for name in varied for few in (2, 8)),
    ]
    failures, served = list[Error](), False
    for guess in {tuple(guess.values()): guess for guess in guesses}.values():
        situation = Situation({**guess, **given}, Known.GRAPH)
        try:
            plan = planner.plan(situation)
        except (SelectionError, ShapeError) as error:
            failures.append(error)
        else:
            served = True
            yield situation, plan
    if not served and (
        not free or (len({str(error) for error in failures}) == 1 and isinstance(failures[0], SelectionError))
    ):
        raise failures[0]


def explain_sizes(planner: Planner, sizes: Mapping[str, int]) -> Explanation:
    for name in sizes:
        if name not in planner.size_names:
            raise ArgumentError(unknown("size", name, planner.size_names))
    likely = next(likely_plans(planner, {name: as_size(size, name) for name, size in sizes.items()}), None)
    if likely is None:
        raise ArgumentError(
            f"no usual sizes suit this graph. Pass explain() {', '.join(planner.size_names)} by name"
        )
    (situation, plan), notes = likely, list(planner.notes)
    if planner.tunings and not nearest(planner.tunings, situation.sizes):
        notes.append("No sizes near these were tuned, so priorities decide.")
    if assumed := [f"{name}={size}" for name, size in situation.sizes.items() if name not in sizes]:
        notes.append(f"This assumes {', '.join(assumed)}. Pass other sizes to explain() by name.")
    if calls := calls_until_hot(plan):
        later = _chosen(planner.plan(replace(situation, known=Known.SIZES)))
        notes.append(f"From call {calls} with these sizes, {later} takes over, compiled for them.")
    return explanation(planner.target, plan, notes)


def explain_arrays(planner: Planner, situation: Situation) -> Explanation:
    """For an operator on arrays: what serves their shape once it is in steady use."""
    plan = planner.plan(situation)
    if not (calls := calls_until_hot(plan)):
        return explanation(planner.target, plan, [])
    notes = [f"Before call {calls} with this shape, {_chosen(plan)} serves it, compiled once for any size."]
    return explanation(
        planner.target, planner.plan(replace(situation, known=Known.SIZES)), notes * (calls > 1)
    )


def steady_plan(planner: Planner, situation: Situation) -> Plan:
    """The one that serves after many calls."""
    plan = planner.plan(situation)
    return planner.plan(replace(situation, known=Known.SIZES)) if calls_until_hot(plan) else plan


def open_libraries(target: Target) -> None:
    for name in target.libs:
        table.LIBRARIES[name].open()


def warn_of_unused_libraries(target: Target, plan: Plan, whole_graph: bool = True) -> None:
    """A library that loses only to an earlier one, or to the user's own choice, has had its turn."""
    idle = []
    for library in target.libs:
        reasons = [
            job.contest.refusal(row)
            for job in plan.nodes()
            for row in job.contest.rows
            if row.provider == library
        ]
        if all(reasons) and (reasons or whole_graph):
            absent = f"the graph has no {'softmax' if library == 'cudnn' else 'product'}"
            idle.append(f"{library} serves no node: {reasons[0] if reasons else absent}")
    if idle:
        message = f"{'; '.join(idle)}. Generated kernels run instead; explain() has the details"
        callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
        ours = itertools.takewhile(lambda name: name.split(".")[0] == __name__.split(".")[0], callers)
        warnings.warn(message, UnusedLibraryWarning, stacklevel=len(list(ours)) + 1)


def _chosen(plan: Plan) -> str:
    return ", ".join(dict.fromkeys(job.contest.winner.name for job in plan.nodes()))


def explanation(target: Target, plan: Plan, notes: list[str]) -> Explanation:
    candidates = functools.cache(lambda contest, empty: list(contest.candidates(empty)))
    decisions, writers = list[Decision](), dict[Storage, list[int]]()

    def names(storages: Iterable[Storage]) -> list[str]:
        return [plan.names[x.array] for x in storages if x.array is not None and plan.names]

    for step, whole in enumerate(plan.jobs):
        # Each of these is a part of the step after it.
        for job in () if whole.op in ("bounds", "roster") else whole.members or (whole,):
            written = [job.result.storage] if job.result else []
            storages = [x.storage for x in job.tensors]
            in_place = [x for x in written if storages.count(x) > 1 or job.op in blas.OPS]
            read = [x for x in dict.fromkeys(storages) if x not in written] + in_place
            decisions.append(
                Decision(
                    job.name,
                    job.op,
                    job.describe(),
                    job.contest.winner.name,
                    candidates(job.contest, job.empty),
                    list(job.fused),
                    step,
                    reads=sorted({at for x in read for at in writers.get(x, ())}),
                    inputs=names(x for x in read if x not in writers and x not in written),
                    outputs=names(written),
                )
            )
            for at in (at for storage in in_place for at in writers.pop(storage, ())):
                decisions[at].outputs.clear()  # it is this node that finishes them
            for storage in written:
                writers.setdefault(storage, []).append(len(decisions) - 1)
    chains = [[member.name for member in job.members] for job in plan.jobs if job.op == "chain"]
    passes = [f"{', '.join(names)} run as one pass over the batch." for names in chains[:3]]
    passes += [f"So do {len(chains) - 3} more chains."] * (len(chains) > 3)
    groups = [len(job.members) for job in plan.jobs if job.op == "grouped_matmul" and len(job.members) > 1]
    passes += [f"{count} grouped products run as one step." for count in groups[:3]]
    for library in target.libs:
        lost = [
            node
            for node in decisions
            if node.chosen.split(".")[1] != library
            and any(x.seconds and x.name.split(".")[1] == library for x in node.candidates)
        ]
        passes += [f"{library} is in -libs, but lost in tuning at {len(lost)} of the nodes."] * bool(lost)
    return Explanation(str(target), decisions, passes + notes)
