"""Times the candidates for each node of a graph, within a budget, and remembers the results."""

import contextlib
import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ...core.errors import ArgumentError, ShapeError, UnavailableError, unknown
from ...core.sizes import as_size
from ...core.target import Target
from ...graph.ir import display
from ...runtime import cache
from ...strategy import table
from ...strategy.measurements import Measurement, Record, Tuned
from ..backends import device_linker, linker
from ..planning.planner import Bindings, Planner, Specialization
from . import graph_tuning, node_tuning, trials

Sizes = Mapping[str, int]


def tune(planner: Planner, wanted: bool | Sizes | Sequence[Sizes], budget: float) -> None:
    """Fills in the planner's tunings."""
    if isinstance(budget, bool) or not isinstance(budget, int | float) or not budget >= 0:
        raise ArgumentError(f"the budget must be a number of seconds, got {budget!r}")
    if missing := planner.target.cpu.missing_here():
        raise UnavailableError(f"code for `{planner.target}` cannot be timed here: {missing}")
    deadline, work = time.monotonic() + budget, []
    for sizes in _size_sets(planner, wanted):
        try:
            work.append((sizes, trials.of(planner, planner.plan(Bindings(sizes, Specialization.SIZES)))))
        except ShapeError:
            if wanted is not True:
                raise
    machine, unfinished, unchecked = _machine(planner.target), 0, 0
    # A user's function may change from run to run under the same name.
    lasting = not planner.has_own_rows

    def remembered(description: str, find: Callable[[], tuple[Any, bool]]) -> Any:
        """Each complete result is on disk at once, so an interruption loses only the one in hand."""
        nonlocal unfinished
        key = cache.key(f"tuning|{machine}|{description}")
        if lasting and (text := cache.read(key)) is not None:
            return json.loads(text)
        found, is_complete = find()
        unfinished += not is_complete
        if is_complete and lasting:
            cache.write(key, json.dumps(found).encode())
        return found

    with _progress(sum(len(found) for _, found in work)) as report:
        for sizes, found in work:
            records: dict[str, Record] = {}
            for trial in found:
                report(trial.names[0])
                record = remembered(trial.description, lambda: node_tuning.measure(trial, deadline))
                unchecked += record == {}
                measured = {row: Measurement(*each) for row, each in (record or {}).items()}
                records |= dict.fromkeys(trial.names if measured else (), measured)
            tuned = Tuned(sizes, records)
            key = f"{sizes}|{[(trial.description, trial.names) for trial in found]}|{records}"
            choice = remembered(
                key, lambda: (best := graph_tuning.best(planner, tuned, deadline), best is not None)
            )
            planner.tunings.append(graph_tuning.preferring(tuned, choice))
    notes = {
        "did not fit in the budget. Tuning again goes on from here": unfinished,
        "kept their priorities, as no result could be checked against the reference": unchecked,
    }
    planner.notes += [f"{count} problems {text}." for text, count in notes.items() if count]


def _size_sets(planner: Planner, wanted: Any) -> list[dict[str, int]]:
    names = planner.size_names
    if wanted is True:
        if len(names) < 2:
            return [dict.fromkeys(names, size) for size in (128, 32, 8, 2, 512)[: 5 if names else 1]]
        return [dict.fromkeys(names, batch) | {names[-1]: size} for batch in (1, 8) for size in (128, 32, 8)]
    sets = [wanted] if isinstance(wanted, Mapping) else wanted
    if not isinstance(sets, list | tuple) or not all(isinstance(sizes, Mapping) for sizes in sets):
        raise ArgumentError(
            f"tune must be True, False, a dict of named sizes or a list of them, got {wanted!r}"
        )
    for sizes in sets:
        for name in sizes.keys() - set(names):
            raise ArgumentError(f"tune: {unknown('size', name, names)}")
        if missing := [name for name in names if name not in sizes]:
            raise ArgumentError(f"tune: give a value for {', '.join(missing)} too")
    return [{name: as_size(sizes[name], f"tune: {name}") for name in names} for sizes in sets]


def _machine(target: Target) -> str:
    gpu = device_linker.find(target, 0).name if target.cpu.is_gpu else None
    libraries = [table.library(name).open().title for name in target.libs]
    return repr((target.cpu, gpu, target.opt_level, linker.thread_count(target), libraries))


@contextlib.contextmanager
def _progress(total: int) -> Iterator[Callable[[str], None]]:
    """It is redrawn only between problems, so that it cannot disturb their timing."""
    from rich.console import Console  # slow to import
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    console, label = Console(stderr=True), TextColumn("{task.description}", markup=False)
    shown = console.is_terminal or console.is_jupyter
    columns = "Tuning", BarColumn(), MofNCompleteColumn(), label
    with Progress(
        *columns, console=console, auto_refresh=False, transient=True, disable=not shown
    ) as progress:
        bar = progress.add_task("", total=total)
        yield lambda name: progress.update(bar, advance=1, description=display(name)[:40], refresh=True)
