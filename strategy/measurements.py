"""What tuning found, and the schedules near a row's own that it tries."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..codegen.kernel import Launch
from ..core.target import Target
from ..runtime.program import CYCLES_PER_THREAD
from .implementation import Implementation


class Measurement(NamedTuple):
    seconds: float | None  # None if the row must not serve
    variation: str = ""
    objection: str = ""  # with one, it ranks after all that have none


Record = Mapping[str, Measurement]  # by row


class Tuned(NamedTuple):
    sizes: Mapping[str, int]
    records: Mapping[str, Record]  # by node


def nearest(tunings: Sequence[Tuned], sizes: Mapping[str, int]) -> Tuned | None:
    """Each serves the sizes that are within a factor of two of its own."""

    def distances(tuned: Tuned) -> list[float]:
        return [abs(math.log2(max(sizes[name], 0.1) / max(size, 0.1))) for name, size in tuned.sizes.items()]

    near = (tuned for tuned in tunings if max(distances(tuned), default=0) <= 1)
    return min(near, key=lambda tuned: sum(distances(tuned)), default=None)


class Variation(NamedTuple):
    """It misleads the rules about the machine. Whatever they then choose is still a legal schedule."""

    cache: float = 1
    other_tiles: bool = False
    tasks: int = 1
    cycles: float = 1


VARIATIONS = {
    "one thread": Variation(cycles=0),
    "more threads": Variation(cycles=8),
    "other tiles": Variation(other_tiles=True),
    "smaller blocks": Variation(cache=0.5),
    "larger blocks": Variation(cache=2),
    "finer tasks": Variation(tasks=3),
}


@functools.cache
def varied(row: Implementation, name: str) -> Implementation:
    if name not in VARIATIONS or not callable(launch := row.runs):
        return row
    variation = VARIATIONS[name]

    def misled(target: Target) -> Target:
        cpu = replace(target.cpu, l2_bytes=int(target.cpu.l2_bytes * variation.cache))
        if variation.other_tiles:
            cpu = replace(cpu, name="generic" if cpu.stalls_on_large_tiles else "znver3")
        return replace(target, cpu=cpu)

    def runs(problem: Any, target: Target, threads: int) -> Launch:
        found = launch(problem, misled(target), threads * variation.tasks if variation.cycles else 1)
        return replace(found, cycles=found.cycles * variation.cycles or min(found.cycles, CYCLES_PER_THREAD))

    return replace(
        row, runs=runs, summary=lambda problem, target: f"{row.summary(problem, misled(target))}, {name}"
    )
