"""Chooses a row for a node, and says why each of the others lost."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from ..codegen.grid import Grid
from ..codegen.kernel import Launch
from ..core.errors import SelectionError
from ..core.gpus import GPU
from ..core.target import LIBRARIES, Target
from .explanation import Candidate
from .implementation import Implementation, OnDevice
from .measurements import Measurement, Record, varied

if TYPE_CHECKING:
    from ..runtime.cuda.program import LibraryCall


@functools.lru_cache(maxsize=64)
def ranked(table: tuple[Implementation, ...], target: Target) -> dict[str, list[Implementation]]:
    """Each op's rows, best first: by priority, then by the order of `-libs`, then by the table's."""
    libs, rows = target.libs, dict[str, list[Implementation]]()
    for row in sorted(table, key=lambda row: (-row.priority, (*libs, row.provider).index(row.provider))):
        rows.setdefault(row.op, []).append(row)
    return rows


class Selection:
    """The rows that compete for a problem, as `ranked` gives them, and the one that wins.

    Nodes with equal problems share one. `node` is the first of them, for errors.
    """

    def __init__(
        self,
        node: str,
        problem: Any,
        rows: Sequence[Implementation],
        target: Target,
        forced: Implementation | None,
        record: Record | None = None,
    ) -> None:
        self.node, self.problem, self.rows, self.target, self.forced = node, problem, rows, target, forced
        self.record: Record = {}
        # A willing row that was never timed shows that the record is of another layout.
        if record and not forced and all(row.name in record or self.rejection(row) for row in rows):
            self.record = record
        self.winner = self._first_willing()
        self._launches: dict[int, Launch] = {}
        self._grids: dict[GPU, Grid | LibraryCall] = {}

    def launch(self, threads: int) -> Launch | None:
        """The winner's, or None if that is written in Python."""
        if not callable(self.winner.runs):
            return None
        if threads not in self._launches:
            self._launches[threads] = self.winner.runs(self.problem, self.target, threads)
        return self._launches[threads]

    def on_device(self, gpu: GPU) -> Grid | LibraryCall:
        assert isinstance(self.winner.runs, OnDevice)
        if gpu not in self._grids:
            self._grids[gpu] = self.winner.runs.launch(self.problem, gpu)
        return self._grids[gpu]

    @property
    def has_faster(self) -> bool:
        """Whether a row that cannot serve as things are did better in tuning."""
        return bool(self.record) and min(self.rows, key=self._rank).name != self.winner.name

    def _rank(self, row: Implementation) -> tuple[bool, float]:
        seconds, _, objection = self.record.get(row.name, Measurement(None))
        return bool(objection or not seconds), seconds or math.inf

    def _seconds(self, row: Implementation) -> float | None:
        return self.record[row.name].seconds if row.name in self.record else None

    def _first_willing(self) -> Implementation:
        for row in (
            [self.forced] if self.forced else sorted(self.rows, key=self._rank) if self.record else self.rows
        ):
            reason = self.rejection(row)
            if reason is None:
                return varied(row, self.record[row.name].variation) if self.record else row
            if self.forced:
                raise SelectionError(f"{row.name} was forced for {self.node!r} and cannot serve it: {reason}")
        raise SelectionError(f"no implementation can serve {self.node!r} on {self.target}")

    def candidates(self, empty: bool) -> Iterator[Candidate]:
        """The winner, then those that it outranked, then those that refused."""
        winner = self.winner
        summary = "nothing to compute" if empty else winner.summary(self.problem, self.target)
        how = "forced; " if self.forced else "tuned; " if self.record else ""
        yield Candidate(winner.name, winner.priority, "chosen", how + summary, self._seconds(winner))
        reasons = {row: self.shown_rejection(row) for row in self.rows if row.name != winner.name}
        for row in sorted((row for row, reason in reasons.items() if reason is None), key=self._rank):
            yield Candidate(
                row.name, row.priority, "outranked", self._defeat(row, winner), self._seconds(row)
            )
        for row, reason in reasons.items():
            if reason is not None:
                yield Candidate(row.name, row.priority, "rejected", reason)

    def shown_rejection(self, row: Implementation) -> str | None:
        """None too for a row that lost in tuning, whatever was then made of the problem for the winner."""
        lost = self._seconds(row) and self._rank(row) >= self._rank(self.winner)
        return None if lost else self.rejection(row)

    def rejection(self, row: Implementation) -> str | None:
        if row.provider in LIBRARIES[self.target.kind] and row.provider not in self.target.libs:
            return f"{row.provider} is not in -libs"
        if row.name in self.record and self.record[row.name].seconds is None:
            return self.record[row.name].objection or "it failed in tuning"
        reason = row.rejects(self.problem, self.target)
        return str(reason) if reason else None

    def _defeat(self, row: Implementation, winner: Implementation) -> str:
        if self.forced:
            return f"{winner.name} was forced"
        if (own := self._seconds(row)) and (best := self._seconds(winner)):
            named = f", although {row.provider} is in -libs" * (row.provider in self.target.libs)
            return (
                f"measured {own / best:.2f}x as long" if own >= best else self.record[row.name].objection
            ) + named
        if row.priority < winner.priority:
            return "lower priority"
        if winner.provider in self.target.libs and row.provider in self.target.libs:
            return f"{winner.provider} comes first in -libs"
        return f"same priority, and {winner.name} ranks first"
