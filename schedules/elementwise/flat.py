"""A formula on a stack of tiny matrices or short rows, with several whole items in each vector."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from ...codegen.builder import Function
from ...codegen.kernel import Frame, Kernel, Launch
from ...codegen.values import Value
from ...codegen.vectors import Vectors, join, power_of_two, resize
from ...core.cpus import CPU
from ...core.dtypes import DType
from ..common.matrix import Matrix
from ..common.numbers import Layout
from ..common.problem import Pointwise, count
from ..common.worklist import Worklist, batch_arguments
from . import pointwise
from .pointwise import Fused

MOST_REGISTERS = 8  # in a vector
LEAST_VECTORS = 4  # in a run of items
MOST_GAP = 4  # elements that are loaded only to be dropped
MOST_LOADS = 16  # for one operand's vector


def launch(problem: Pointwise, cpu: CPU, threads: int) -> Launch:
    """Or the plain kernel, where that fills its vectors or the operands do not suit."""
    *sources, target = problem.operands
    (extent, steps), size = problem.axes[-1], problem.rows * problem.columns
    register = cpu.vector_bytes // problem.formula.itemsize
    pairs = zip(problem.operands, steps, strict=True)
    in_elements = all(
        not math.gcd(step, x.row_stride, x.column_stride) % x.dtype.itemsize for x, step in pairs
    )
    if not (problem.exact and in_elements and problem.columns % register) or problem.triangle:
        return pointwise.launch(problem, cpu, threads)
    items = register // math.gcd(register, size)
    if items * size > MOST_REGISTERS * register:
        items = MOST_REGISTERS // 2 * register // size
    kernel = Flat(
        problem.rows,
        problem.columns,
        items,
        Fused.of(problem.formula, sources, True),
        Layout.of(target, True),
        steps,
    )
    *places, results = (
        kernel.places(Layout.of(x, True), step) for x, step in zip(problem.operands, steps, strict=True)
    )
    suits = (
        0 < items * LEAST_VECTORS <= extent
        and results == [*range(items * size)]
        and all(len(_runs(each)) <= min(MOST_LOADS, items * max(size // 2, 1)) for each in places)
    )
    if not suits:
        return pointwise.launch(problem, cpu, threads)
    total = count(problem.axes)
    cost = 2 * pointwise.cycles(problem.formula, total * size, cpu)
    return Launch(kernel, tuple(range(len(steps))), batch_arguments(problem.axes), total, cost)


def _runs(places: Sequence[int]) -> list[range]:
    """Stretches of memory that cover these elements."""
    ordered = sorted(set(places))
    cuts = [0, *(i for i in range(1, len(ordered)) if ordered[i] - ordered[i - 1] > MOST_GAP), len(ordered)]
    return [range(ordered[start], ordered[stop - 1] + 1) for start, stop in itertools.pairwise(cuts)]


@dataclass(frozen=True)
class Flat(Kernel):
    rows: int
    columns: int
    items: int  # in a vector
    fused: Fused
    target: Layout
    steps: tuple[int, ...]  # of each operand, from one item to the next

    def summary(self) -> str:
        return f"one vectorised pass, {self.items} items of {self.rows}x{self.columns} at a time"

    def places(self, layout: Layout, step: int) -> list[int]:
        """Which element each lane holds."""
        indices = itertools.product(range(self.items), range(self.rows), range(self.columns))
        return [
            int(item * step + row * layout.row_stride + column * layout.column_stride)
            // layout.dtype.itemsize
            for item, row, column in indices
        ]

    def emit(self, f: Function, frame: Frame) -> None:
        vectors = Vectors(f.cpu, self.target.dtype, self.items * self.rows * self.columns)
        for starts, length in Worklist(f, frame, frame.arguments, len(self.steps)).runs():
            whole = length - length % self.items
            for item in f.range(0, whole, self.items):
                *sources, result = (
                    start + item * step for start, step in zip(starts, self.steps, strict=True)
                )
                loaded = [
                    _load(address, layout.dtype, self.places(layout, step))
                    for address, layout, step in zip(sources, self.fused.layouts, self.steps, strict=False)
                ]
                vectors.store(result, self.fused.formula.evaluate(vectors, loaded), vectors.width)
            for item in f.range(whole, length):
                *sources, result = (
                    start + item * step for start, step in zip(starts, self.steps, strict=True)
                )
                pointwise.apply(
                    f, self.fused.bind(sources), Matrix(result, *self.target), self.rows, self.columns
                )


def _load(address: Value, dtype: DType, places: Sequence[int]) -> Value:
    runs = _runs(places)
    vectors = Vectors(address.function.cpu, dtype, power_of_two(max(map(len, runs))))
    pieces = [
        resize(
            vectors._replace(width=len(run)).load(address + run.start * dtype.itemsize, dtype, len(run)),
            vectors.type.lanes,
        )
        for run in runs
    ]
    lanes = {
        place: number * vectors.width + place - run.start for number, run in enumerate(runs) for place in run
    }
    pieces += pieces[-1:] * (power_of_two(len(pieces)) - len(pieces))
    return vectors.pick(join(pieces), [lanes[place] for place in places])
