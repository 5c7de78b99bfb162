"""The steps of a program, and where its time goes."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from ..explanation import Decision


class Step(NamedTuple):
    members: list[int]  # positions, which are consecutive
    seconds: float | None


class Profile:
    def __init__(self, nodes: list[Decision]) -> None:
        runs = [list(run) for _, run in itertools.groupby(range(len(nodes)), lambda at: nodes[at].step)]
        self.steps = [Step(members, nodes[members[0]].seconds) for members in runs]
        self.step_of = [step for step in self.steps for _ in step.members]
        times = [step.seconds for step in self.steps if step.seconds is not None]
        self.timed, self.total, self.longest = bool(times), sum(times), max(times, default=0)

    def share(self, seconds: float) -> float:
        return seconds / self.total if self.total else 0

    def seconds_of(self, at: int) -> float:
        """A step is timed whole, so its members take equal parts and any sum counts it once."""
        step = self.step_of[at]
        return (step.seconds or 0) / len(step.members)
