"""Times the nodes' winners together, as a whole graph, against simpler choices.

No single node shows that a model's weights do not stay in the caches, or that a library's threads spin after
its call and slow the steps that follow.
"""

import functools
import time
from collections.abc import Callable

from ...core import arrays
from ...core.errors import ArgumentError, OutOfRangeError
from ...core.sizes import resolve
from ...strategy.implementation import provider_of
from ...strategy.measurements import Record, Tuned
from ..dispatching import GraphDispatcher
from ..planning.planner import Bindings, Planner, Specialization
from . import node_tuning

WINNERS, USUAL = "the winners", "the usual generated kernels"  # the other choices are providers
_MARGIN, _CALLS = 1.02, 5


def preferring(tuned: Tuned, found: str | None) -> Tuned:
    """With no finding, the usual kernels are the safe choice."""
    choice = found or USUAL
    objection = (
        f"the whole graph is faster with {found}"
        if found
        else "there was no time to try it in the whole graph"
    )

    def changed(record: Record) -> Record:
        timed = [row for row, measurement in record.items() if measurement.seconds]  # ours first, by priority
        kept = timed[:1] if choice == USUAL else [row for row in timed if provider_of(row) == choice]
        if choice == WINNERS or not kept:
            return record
        others = {row: record[row]._replace(objection=objection) for row in timed if row not in kept}
        plain = {row: record[row]._replace(variation="") for row in kept if choice == USUAL}
        return {**record, **others, **plain}

    return tuned._replace(records={node: changed(record) for node, record in tuned.records.items()})


def best(planner: Planner, tuned: Tuned, deadline: float) -> str | None:
    """None if there is no time."""
    earlier = planner.tunings
    try:
        return _best(planner, tuned, deadline)
    except ArgumentError, OutOfRangeError:  # made-up indices or offsets do not suit this graph
        return WINNERS
    finally:
        planner.tunings = earlier
        for constant in planner.all_constants():
            constant.forget_forms()


def _best(planner: Planner, tuned: Tuned, deadline: float) -> str | None:
    providers = sorted({provider_of(row) for record in tuned.records.values() for row in record})
    choices: dict[tuple[object, ...], tuple[str, bool]] = {}
    for choice in (WINNERS, USUAL, *providers):
        planner.tunings = [preferring(tuned, choice)]
        jobs = planner.plan(Bindings(tuned.sizes, Specialization.SIZES)).nodes()
        rows = tuple(job.selection.winner for job in jobs)
        choices.setdefault(rows, (choice, all(row.generated for row in rows)))
    if len(choices) < 2 or len({job.name.removesuffix(".epilogue") for job in jobs}) < 2:
        return WINNERS
    slowest = sum(max(x.seconds or 0 for x in record.values()) for record in tuned.records.values())
    if time.monotonic() + slowest * _CALLS * len(choices) > deadline:
        return None
    inputs = [
        arrays.made_up(name, resolve(x.shape, tuned.sizes), x.dtype) for name, x in planner.inputs.items()
    ]

    def call(choice: str) -> Callable[[], object]:
        planner.tunings = [preferring(tuned, choice)]
        entry = GraphDispatcher(planner, steady=True).entry()
        out = entry(*inputs)
        entry(*inputs, out=out)  # its program is made now, for this choice
        return functools.partial(entry, *inputs, out=out)

    ours, seconds = [choice for choice, generated in choices.values() if generated], dict[str, float]()
    for turn in (ours, *([choice] for choice, generated in choices.values() if not generated)):
        if time.monotonic() > deadline:
            return None
        seconds.update(zip(turn, node_tuning.timed([*map(call, turn)], 0.4) if turn else (), strict=True))
    return min(seconds, key=lambda choice: seconds[choice] * (1 if choice == USUAL else _MARGIN))
