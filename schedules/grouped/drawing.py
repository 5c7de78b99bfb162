"""Shares a roster among threads. Products lie end to end on a line of cost, and a task is a stretch of it.

A thread's first task is half of its share and each next one is half as long. So pieces are large while there
is plenty to do, and short when a thread that has finished comes to help.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ...codegen import maths
from ...codegen.builder import Function
from ...codegen.kernel import Frame, Kernel, Launch
from ...codegen.roster import Entry, Field, Roster
from ...codegen.values import I64, VOID, Index, Type, Value, ceil_div, choose, equal, maximum, minimum, select
from ...core.cpus import CPU
from ..common.problem import Group
from ..matmul.shapes import general_width
from .body import scratch_bytes

TASKS = 5  # for each thread
LEAST_CUT_WORK = 200_000
BAND_ROWS = 12  # a multiple of every tile's height


def launch(group: Group, cpu: CPU, threads: int) -> Launch:
    scratch = scratch_bytes(cpu)
    return Launch(
        Drawing(not any(kind.structure.solves for kind in group.kinds)),
        (0,),
        (group.count, group.words, threads),
        threads * TASKS,
        group.cycles,
        scratch,
    )


@dataclass(frozen=True)
class Drawing(Kernel):
    cuts_rows: bool

    def summary(self) -> str:
        return "one list of tiles for all sizes, drawn by cost"

    def emit(self, f: Function, frame: Frame) -> None:
        count, words, threads = (frame.arguments.word(index) for index in range(3))
        roster = Roster(frame.operand(0), count, words)
        share = roster.entry(count - 1)(Field.END) // threads + 1
        low, high = (
            (task // TASKS + 1) * share - share.apply("lshr", task % TASKS)
            for task in (frame.first, frame.last)
        )
        index = f.variable(_first_ending_after(f, roster, low))
        start = f.variable(select(index.get() > 0, roster.entry(maximum(index.get() - 1, 0))(Field.END), 0))
        for _ in f.repeat(lambda: (index.get() < count) & (start.get() < high)):
            entry = roster.entry(index.get())
            following = roster.entry(minimum(index.get() + 1, count - 1))
            (m, n, _), end = entry.sizes, entry(Field.END)

            def run(*piece: Index) -> None:
                f.call(VOID, entry.code(Field.BODY), entry.address, following.address, *piece, frame.scratch)

            for case in f.cases(equal(m, 0) | equal(n, 0), (start.get() >= low) & (end <= high)):
                if case == 1:
                    run(0, 0, m, n)
                elif case == 2:
                    work = end - start.get()
                    cut = Cut.of(f, entry, work, share, self.cuts_rows)
                    first, last = (cut.unit(x - start.get(), work) for x in (low, high))
                    cut.each_piece(f, first, last, run)
            start.set(end)
            index.set(index.get() + 1)


def _first_ending_after(f: Function, roster: Roster, position: Value) -> Value:
    low, high = f.variable(0), f.variable(roster.length)
    for _ in f.repeat(lambda: low.get() < high.get()):
        middle = (low.get() + high.get()) // 2
        after = roster.entry(middle)(Field.END) > position
        low.set(choose(after, low.get(), middle + 1))
        high.set(choose(after, middle, high.get()))
    return low.get()


def _real(number: Index, f: Function) -> Value:
    return f.value(number).cast("sitofp", Type("double"))


class Cut(NamedTuple):
    """A product as bands of rows, each of several strips. Those units are numbered along the bands."""

    m: Value
    n: Value
    bands: Index
    strips: Index
    width: Index

    @staticmethod
    def of(f: Function, entry: Entry, work: Value, share: Value, cuts_rows: bool) -> Cut:
        m, n, _ = entry.sizes
        width = select(work < LEAST_CUT_WORK, n, max(32, general_width(f.cpu) * f.cpu.vector_bytes // 4))
        strips, shares = ceil_div(n, width), _real(work, f) / _real(share, f)
        # Each piece packs its own rows of A and columns of B, so a typical one should be about square.
        square = maths.intrinsic("sqrt", shares * 2.0 * _real(m, f) / _real(n, f))
        fine = shares * 2.0 ** (TASKS - 1) / _real(strips, f) + 0.5
        bands = minimum(maths.at_least(square, fine).cast("fptosi", I64), m // BAND_ROWS)
        return Cut(m, n, select(not cuts_rows or work < LEAST_CUT_WORK, 1, maximum(bands, 1)), strips, width)

    def unit(self, offset: Value, work: Value) -> Index:
        """The one that starts nearest to this much of the product's work."""
        f = offset.function
        fraction = _real(minimum(maximum(offset, 0), work), f) / _real(work, f)
        return (fraction * _real(self.bands * self.strips, f) + 0.5).cast("fptosi", I64)

    def each_piece(self, f: Function, first: Index, last: Index, run: Callable[..., None]) -> None:
        unit = f.variable(first)
        for _ in f.repeat(lambda: unit.get() < last):
            band, strip, left = unit.get() // self.strips, unit.get() % self.strips, last - unit.get()
            bands = select(equal(strip, 0), maximum(left // self.strips, 1), 1)
            strips = minimum(left, self.strips - strip)
            top, column = self._top(band), strip * self.width
            run(top, column, self._top(band + bands) - top, minimum(strips * self.width, self.n - column))
            unit.set(unit.get() + bands * strips)

    def _top(self, band: Index) -> Index:
        return select(band < self.bands, self.m // BAND_ROWS * band // self.bands * BAND_ROWS, self.m)
