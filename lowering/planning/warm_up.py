"""The plans that calls yet to come will need."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from ...core.errors import Error, SelectionError, ShapeError
from .planner import Bindings, Plan, Planner, Specialization
from .tiering import calls_until_hot

TYPICAL_SIZE = 128
_MOST_VARIED = 4  # named sizes


def likely_plans(planner: Planner, given: Mapping[str, int]) -> Iterator[tuple[Bindings, Plan]]:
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
        bindings = Bindings({**guess, **given}, Specialization.GRAPH)
        try:
            plan = planner.plan(bindings)
        except (SelectionError, ShapeError) as error:
            failures.append(error)
        else:
            served = True
            yield bindings, plan
    if not served and (
        not free or (len({str(error) for error in failures}) == 1 and isinstance(failures[0], SelectionError))
    ):
        raise failures[0]


def steady_plan(planner: Planner, bindings: Bindings) -> Plan:
    """The one that serves after many calls."""
    plan = planner.plan(bindings)
    return (
        planner.plan(replace(bindings, specialization=Specialization.SIZES))
        if calls_until_hot(plan)
        else plan
    )
