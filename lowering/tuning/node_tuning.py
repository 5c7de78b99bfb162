"""Checks and times the candidates for one trial."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence

import numpy as np
from threadpoolctl import threadpool_limits

from ...core import timing
from ...core.dtypes import Array
from ...core.errors import SelectionError
from ...graph import reference
from ...runtime.cuda import arrays as device_arrays
from ...runtime.program import threads_for
from ...strategy.implementation import Implementation
from ...strategy.measurements import VARIATIONS, Measurement, varied
from ..backends import device_linker, linker
from ..dispatching import GraphDispatcher
from ..planning.planner import Planner
from .trials import Trial

ALLOWANCE = 2.2  # seconds for one trial, beyond which nothing optional is done
_ROUNDS, _SAMPLE_SECONDS = 21, 0.001
_MARGIN = 0.97  # a variation must gain more than noise does
_LONGEST_ALONE = 50e-6  # seconds
_SLOWEST_FLOPS = 3e9  # in each second of a whole trial, the reference included
_WRONG = Measurement(None, objection="it gave a wrong result when it was tuned")


def timed(calls: Sequence[Callable[[], object]], seconds: float) -> list[float]:
    """They take turns, so that a change in the machine's speed falls on all alike."""
    timing.settle()
    end, firsts = time.monotonic() + seconds, [timing.sample(call, 1) for call in calls]
    if sum(firsts) > seconds / 4:
        return [min(first, timing.sample(call, 1)) for first, call in zip(firsts, calls, strict=True)]
    counts = [max(1, int(_SAMPLE_SECONDS / max(timing.sample(call, 1), 1e-7))) for call in calls]
    rounds: list[list[float]] = []
    while not rounds or (len(rounds) < _ROUNDS and time.monotonic() < end):
        rounds.append([*map(_warm_sample, calls, counts, strict=True)])
    return [statistics.median(samples) for samples in zip(*rounds, strict=True)]


def _warm_sample(call: Callable[[], object], count: int) -> float:
    """The one before has pushed its data out of the caches."""
    timing.sample(call, count)
    return timing.sample(call, count)


def measure(trial: Trial, deadline: float) -> tuple[dict[str, Measurement] | None, bool]:
    """The record, and whether the deadline left time for all of it.

    It is None if there was no time at all, and empty if the results cannot be told right from wrong.
    """
    start = time.monotonic()
    if start + trial.flops / _SLOWEST_FLOPS / (1000 if trial.target.cpu.is_gpu else 3) >= deadline:
        return None, False
    is_complete = True
    candidates, record = Candidates(trial), dict[str, Measurement]()
    calls = {row: candidates.checked(row) for row in trial.rows}
    ours = [row for row in trial.rows if row.generated]
    # The threads of one library would disturb the next, so each has its own turn.
    for rows in (ours, *([row] for row in trial.rows if not row.generated)):
        right = {row: call for row in rows if callable(call := calls[row])}
        times = timed([*right.values()], 0.3) if right else []
        record |= {row.name: call for row in rows if isinstance(call := calls[row], Measurement)}
        record |= {row.name: Measurement(seconds) for row, seconds in zip(right, times, strict=True)}
    if all(measurement.seconds is None for measurement in record.values()):
        return {}, True
    best = min(ours, key=lambda row: record[row.name].seconds or np.inf)
    if (seconds := record[best.name].seconds) and callable(own := calls[best]) and callable(best.runs):
        others: dict[str, Callable[[], object]] = {}
        for name in VARIATIONS:
            # A long job is faster on one thread only while something else has taken a core.
            if name == "one thread" and seconds >= _LONGEST_ALONE:
                continue
            end = time.monotonic() + seconds * 3 * (len(others) + 2)
            is_complete &= not deadline <= end < start + ALLOWANCE
            if end < min(start + ALLOWANCE, deadline) and callable(
                call := candidates.checked(varied(best, name))
            ):
                others[name] = call
        if others:
            usual, *times = timed([own, *others.values()], 0.3)
            share, name = min((each / usual, name) for each, name in zip(times, others, strict=True))
            record[best.name] = Measurement(seconds * share, name) if share < _MARGIN else record[best.name]
    return record, is_complete


class Candidates:
    def __init__(self, trial: Trial) -> None:
        self._trial, (self._inputs, self._outputs) = trial, trial.arrays()
        self._seen: list[object] = []
        self._bare = None if (checkable := trial.checkable()) is trial else Candidates(checkable)

    @property
    def _judge(self) -> Candidates:
        return self._bare or self

    @functools.cached_property
    def _expected(self) -> list[Array]:
        with threadpool_limits(1, "blas"):  # its threads would still be spinning when the timing starts
            return reference.run(self._trial.graph, *self._inputs)

    def checked(self, row: Implementation) -> Callable[[], object] | Measurement:
        """A call of the row, or why it is disqualified."""
        try:
            if self._repeats(self._planner(row), row):
                return Measurement(None, objection="it is the same as another")
            if not self._judge._is_right(row):
                return _WRONG
            if self._judge is not self:
                self._run(row)
            inputs, outputs = map(self._resident, (self._inputs, self._outputs))
        except SelectionError as error:
            return Measurement(None, objection=f"it could not be timed: {error}")
        return functools.partial(self._entry, *inputs, out=tuple(outputs) if outputs[1:] else outputs[0])

    def _planner(self, row: Implementation) -> Planner:
        planner = Planner(self._trial.graph, self._trial.target, {row.op: row.name})
        planner.forced[row.op] = row
        return planner

    def _run(self, row: Implementation) -> None:
        for output in self._outputs:
            output[...] = 111
        self._entry = GraphDispatcher(self._planner(row)).entry()
        self._entry(*self._inputs, out=self._outputs)

    def _is_right(self, row: Implementation) -> bool:
        self._run(row)
        return all(map(self._agrees, self._outputs, self._expected, strict=True))

    def _repeats(self, planner: Planner, row: Implementation) -> bool:
        """Many variations change nothing."""
        if not (row.generated and callable(row.runs)):
            return False
        plan = planner.plan(GraphDispatcher(planner).bind_call(self._inputs, self._outputs)[1])
        threads = linker.thread_count(planner.target)
        launches = (
            launch for job in plan.jobs if not job.empty and (launch := job.selection.launch(threads))
        )
        self._seen.append([row.name, *((x.kernel, x.arguments, threads_for(x, threads)) for x in launches)])
        return self._seen[-1] in self._seen[:-1]

    def _resident(self, given: list[Array]) -> list[Array]:
        if not self._trial.target.cpu.is_gpu:
            return given
        device = device_linker.find(self._trial.target, 0)
        return [device.run(device_arrays.copied, device, array) for array in given]

    def _agrees(self, result: Array, expected: Array) -> bool:
        dtype = expected.dtype
        if dtype.kind not in "fc":
            return np.array_equal(result, expected)
        share = float(np.finfo(expected.dtype).eps) * 1000
        with np.errstate(all="ignore"):
            if abs(result - expected).max() <= share * abs(expected).max() < np.inf:
                return True
            largest = abs(expected[np.isfinite(expected)]).max(initial=0)
            return bool(np.allclose(result, expected, 0, share * largest, equal_nan=True))
