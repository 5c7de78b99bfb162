"""Runs lists of arrays through a roster. Nothing here depends on sizes, so new ones cost no planning."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...codegen.roster import B, C, Field, row_words
from ...codegen.values import WORD
from ...core.dtypes import INT64, Array
from ...core.target import Target
from ...runtime import lists
from ...runtime.dispatcher import Dispatcher
from ...runtime.program import Program
from ...schedules.common.problem import Group, Kind
from ...schedules.grouped import body
from ...schedules.matmul.sharing import arithmetic_cycles
from ...strategy import table
from ...strategy.explanation import Explanation
from ...strategy.selection import Selection, ranked
from .. import libraries
from ..inspection import explaining
from ..planning.jobs import Job, describe_types
from ..planning.planner import Plan
from ..planning.tensors import Storage, Tensor
from . import overlaps
from .linker import Linker, check_cpu

Source = tuple[Array, ...] | Array  # an array for each problem, or one whose first axis is the problems
_MOST_CLEARED = 4
_BLANK = np.zeros(len(lists.Settings._fields), INT64)


class Part(NamedTuple):
    """Problems of one kind."""

    kind: Kind
    sources: tuple[Source, ...]  # A, B, C and the extras
    reading: int = 0  # the bits of `Reading`
    reads_c: int = 0  # which source is C again, if not 0


def sizes(a: tuple[Array, ...], b: Source, reading: int) -> Array | None:
    """m, n and k of each product, or None if the arrays are not as the runtime needs them."""
    roster, settings = np.empty((len(a), row_words(2)), INT64), _BLANK.copy()
    settings[-1] = reading
    refused = lists.native().walk((a, b), roster, settings, 0) == lists.REFUSED
    return None if refused else roster[:, : Field.K + 1]


def _plan(op: str, group: Group, target: Target) -> Plan:
    selection = Selection("result", group, ranked(table.rows(target.kind), target)[op], target, None)
    roster = Tensor.dense(Storage(array=0), INT64, (group.count, group.words), (False, False))
    fused = [step.op for kind in group.kinds if kind.epilogue for step in kind.epilogue.steps]
    description = f"{describe_types(*group.kinds[0][:3])}, {group.count} problems"
    return Plan([roster], [Job("result", op, lambda: description, fused, (roster,), None, selection)])


def explain(op: str, parts: Sequence[Part], target: Target) -> Explanation:
    count, kinds = sum(len(part.sources[0]) for part in parts), tuple(part.kind for part in parts)
    return explaining.explanation(
        target, _plan(op, Group(kinds, count, 0), target) if parts else Plan([], []), []
    )


class RosterDispatcher(Dispatcher):
    def __init__(self, op: str, kinds: tuple[Kind, ...], cycles: float, linker: Linker) -> None:
        super().__init__(["roster"], 0)
        self._op, self._kinds, self._cycles, self._linker = op, kinds, cycles, linker

    def check(self, inputs: Sequence[Array], outputs: Sequence[Array] | None) -> None:
        """The walk has checked everything."""

    def build(self, inputs: Sequence[Array], outputs: Sequence[Array] | None, hot: bool) -> Program:
        plan = _plan(self._op, Group(self._kinds, len(inputs[0]), self._cycles), self._linker.target)
        return self._linker.program(plan, inputs=1)


class Runner:
    """For one op, target and sequence of kinds."""

    def __init__(self, op: str, kinds: tuple[Kind, ...], linker: Linker) -> None:
        target = linker.target
        check_cpu(target)
        libraries.open_all(target)
        self._group = Group(kinds, 1, 0)
        plan = _plan(op, self._group, target)
        libraries.warn_of_unused(target, plan, whole_graph=False)
        generated = plan.jobs[0].selection.winner.generated
        pairs = ((main if generated else None, epilogue) for main, epilogue in map(body.code_for, kinds))
        self._code = [[each and linker.load(each) for each in pair] for pair in pairs]
        code = self._code

        @functools.cache
        def settings(number: int, reading: int) -> Array:
            main, epilogue = (each.address if each else 0 for each in code[number])
            return np.array(lists.Settings(main, epilogue, kinds[number].c.itemsize, reading), INT64)

        self._settings = settings
        self._spares: dict[int, bytearray] = {}  # fresh pages would cost as much as the walk
        # Loops use the same arrays again and again, and comparing rosters is far quicker than sorting one.
        self._cleared: list[tuple[object, Array]] = []
        self._cycles, self._walk = arithmetic_cycles(1, kinds[0].sums, target.cpu), lists.native().walk
        # The thread count follows from the cost, so each doubling of that has programs of its own.
        self._entry: Callable[[int], Callable[[Array], Any]] = functools.cache(
            lambda bits: RosterDispatcher(op, kinds, 2**bits * 0.7, linker).new_entry()
        )

    def run(self, parts: Sequence[Part], fresh: bool) -> bool | None:
        """Gives None if the arrays are refused, and False if a result is also read. Then nothing was written.

        `fresh` results cannot meet anything.
        """
        counts = [len(part.sources[0]) for part in parts]
        shape, spare = (sum(counts), self._group.words), self._spares.pop(sum(counts), None)
        memory = spare or bytearray(shape[0] * shape[1] * WORD)
        roster: Array = np.ndarray(shape, INT64, memory)
        first = work = 0
        for number, part in enumerate(parts):
            rows = roster[first : (first := first + counts[number])]
            work = self._walk(part.sources, rows, self._settings(number, part.reading), work)
            if work == lists.REFUSED:
                return None
        for known, cleared in () if fresh else self._cleared:
            if known == (memory, counts):
                roster, fresh = cleared, True  # the workers have this one in their caches
                self._spares = {shape[0]: memory}
                break
        if not fresh:
            if _reads_results(parts, roster):
                return False
            self._cleared = [((memory, counts), roster), *self._cleared[: _MOST_CLEARED - 1]]
        self._entry(min(int(work * self._cycles).bit_length(), 24))(roster)
        return True


def _reads_results(parts: Sequence[Part], roster: Array) -> bool:
    bounds, first = np.zeros((2, max(len(part.sources) for part in parts), len(roster)), INT64), 0
    for part in parts:
        last = first + len(part.sources[0])
        lists.native().bounds(roster, first, last, _itemsizes(part.kind, part.reads_c), bounds)
        first = last
    if not overlaps.may_meet(bounds, C):
        return False
    results, read = list[Array](), list[Array]()
    for part in parts:
        for index, (source, size) in enumerate(
            zip(part.sources, _itemsizes(part.kind, part.reads_c), strict=False)
        ):
            if size and type(source) is tuple:
                (results if index == C else read).extend(source)
    return overlaps.reads_results(results, read)


@functools.lru_cache(maxsize=256)
def _itemsizes(kind: Kind, reads_c: int) -> Array:
    """0 for an operand that cannot be in the way."""
    dtypes = (kind.a, kind.b, kind.c, *(kind.epilogue.inputs[1:] if kind.epilogue else ()))
    sizes = np.array([dtype.itemsize for dtype in dtypes], INT64)
    sizes[[B] * bool(kind.packed) + [reads_c] * bool(reads_c)] = 0
    return sizes
