"""Explains a graph's plan."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import replace

from ...core.errors import ArgumentError, unknown
from ...core.sizes import as_size
from ...core.target import Target
from ...graph.ops import routines
from ...strategy.explanation import Decision, Explanation
from ...strategy.implementation import provider_of
from ...strategy.measurements import nearest
from ..planning.planner import Bindings, Plan, Planner, Specialization
from ..planning.tensors import Storage
from ..planning.tiering import calls_until_hot
from ..planning.warm_up import likely_plans


def explain_sizes(planner: Planner, sizes: Mapping[str, int]) -> Explanation:
    for name in sizes:
        if name not in planner.size_names:
            raise ArgumentError(unknown("size", name, planner.size_names))
    likely = next(likely_plans(planner, {name: as_size(size, name) for name, size in sizes.items()}), None)
    if likely is None:
        raise ArgumentError(
            f"no usual sizes suit this graph. Pass explain() {', '.join(planner.size_names)} by name"
        )
    (bindings, plan), notes = likely, list(planner.notes)
    if planner.tunings and not nearest(planner.tunings, bindings.sizes):
        notes.append("No sizes near these were tuned, so priorities decide.")
    if assumed := [f"{name}={size}" for name, size in bindings.sizes.items() if name not in sizes]:
        notes.append(f"This assumes {', '.join(assumed)}. Pass other sizes to explain() by name.")
    if calls := calls_until_hot(plan):
        later = _chosen(planner.plan(replace(bindings, specialization=Specialization.SIZES)))
        notes.append(f"From call {calls} with these sizes, {later} takes over, compiled for them.")
    return explanation(planner.target, plan, notes)


def explain_arrays(planner: Planner, bindings: Bindings) -> Explanation:
    """For an operator on arrays: what serves their shape once it is in steady use."""
    plan = planner.plan(bindings)
    if not (calls := calls_until_hot(plan)):
        return explanation(planner.target, plan, [])
    notes = [f"Before call {calls} with this shape, {_chosen(plan)} serves it, compiled once for any size."]
    return explanation(
        planner.target,
        planner.plan(replace(bindings, specialization=Specialization.SIZES)),
        notes * (calls > 1),
    )


def _chosen(plan: Plan) -> str:
    return ", ".join(dict.fromkeys(job.selection.winner.name for job in plan.nodes()))


def explanation(target: Target, plan: Plan, notes: list[str]) -> Explanation:
    candidates = functools.cache(lambda selection, empty: list(selection.candidates(empty)))
    decisions, writers = list[Decision](), dict[Storage, list[int]]()

    def names(storages: Iterable[Storage]) -> list[str]:
        return [plan.names[x.array] for x in storages if x.array is not None and plan.names]

    for step, whole in enumerate(plan.jobs):
        # Each of these is a part of the step after it.
        for job in () if whole.op in ("bounds", "roster") else whole.members or (whole,):
            written = [job.result.storage] if job.result else []
            storages = [x.storage for x in job.tensors]
            in_place = [x for x in written if storages.count(x) > 1 or job.op in routines.OPS]
            read = [x for x in dict.fromkeys(storages) if x not in written] + in_place
            decisions.append(
                Decision(
                    job.name,
                    job.op,
                    job.describe(),
                    job.selection.winner.name,
                    candidates(job.selection, job.empty),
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
            if provider_of(node.chosen) != library
            and any(x.seconds and provider_of(x.name) == library for x in node.candidates)
        ]
        passes += [f"{library} is in -libs, but lost in tuning at {len(lost)} of the nodes."] * bool(lost)
    return Explanation(str(target), decisions, passes + notes)
