"""A kernel of nothing but multiply-adds, which shows how many the machine can do."""

from dataclasses import dataclass

from ...codegen.builder import Function
from ...codegen.kernel import Frame, Kernel, Launch
from ...codegen.vectors import Vectors
from ...core.cpus import CPU
from ...core.dtypes import FLOAT32

_STEPS, _TASKS_PER_THREAD = 20_000, 8


def launch(cpu: CPU, threads: int) -> tuple[Launch, int]:
    """With its count of float32 operations."""
    sums, tasks = cpu.vector_registers * 3 // 4, threads * _TASKS_PER_THREAD
    steps = tasks * _STEPS * sums
    return Launch(Peak(sums), (), (), tasks, steps, 2 * cpu.vector_bytes), steps * 2 * cpu.vector_bytes // 4


@dataclass(frozen=True)
class Peak(Kernel):
    sums: int

    def summary(self) -> str:
        return "multiply-adds alone"

    def emit(self, f: Function, frame: Frame) -> None:
        vectors = Vectors.widest(f.cpu, FLOAT32)
        factor = f.value(0.5, vectors.type)
        sums = [f.variable(f.value(start + 2, vectors.type)) for start in range(self.sums)]
        for _ in f.range((frame.last - frame.first) * _STEPS):
            for total in sums:
                total.set(vectors.multiply_add(total.get(), factor, factor))
        frame.scratch.store(sum((total.get() for total in sums[1:]), sums[0].get()))
