"""Several steps on a stack of small matrices as one pass: each item goes through them all in turn."""

from dataclasses import dataclass
from typing import NamedTuple

from ...codegen.builder import Function
from ...codegen.kernel import Frame, Kernel, Launch
from ...codegen.values import minimum
from ...core.cpus import CPU
from ..common.problem import Axis, count
from ..common.worklist import Worklist, batch_arguments

TOGETHER = 4  # items go through each stage in fours, so that the next stage does not wait on the last


class Stage(NamedTuple):
    kernel: Kernel
    # For each of its operands: which of the chain's it lies in, or None for the scratch, and at what offset.
    places: tuple[tuple[int | None, int], ...]


@dataclass(frozen=True)
class Stages:
    """The problem. The stages' own scratch follows the values between them."""

    stages: tuple[Stage, ...]
    axes: tuple[Axis, ...]
    values_bytes: int
    scratch_bytes: int
    item_cycles: float


def launch(problem: Stages, cpu: CPU, threads: int) -> Launch:
    operands, items = len(problem.axes[0].strides), count(problem.axes)
    kernel = Chain(problem.stages, operands, problem.values_bytes)
    scratch = TOGETHER * problem.values_bytes + problem.scratch_bytes
    return Launch(
        kernel,
        tuple(range(operands)),
        batch_arguments(problem.axes),
        items,
        items * problem.item_cycles,
        scratch,
    )


@dataclass(frozen=True)
class Chain(Kernel):
    stages: tuple[Stage, ...]
    operands: int
    values_bytes: int

    def summary(self) -> str:
        return f"{len(self.stages)} steps in one pass"

    def emit(self, f: Function, frame: Frame) -> None:
        work = Worklist(f, frame, frame.arguments, self.operands)
        for starts, length in work.runs():
            for first in f.range(0, length, TOGETHER):
                for kernel, places in self.stages:
                    for item in f.range(minimum(TOGETHER, length - first)):
                        values = frame.scratch + item * self.values_bytes
                        addresses = [
                            start + (first + item) * step
                            for start, step in zip(starts, work.steps, strict=True)
                        ]
                        operands = [
                            (values if index is None else addresses[index]) + offset
                            for index, offset in places
                        ]
                        kernel.emit_item(f, operands, frame.scratch + TOGETHER * self.values_bytes)
