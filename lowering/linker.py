"""Turns a plan into a program: loads each job's kernel and places its operands."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from ..codegen.kernel import Kernel
from ..core.dtypes import DType
from ..core.errors import OutOfMemoryError
from ..core.sizes import show
from ..core.target import Target
from ..runtime import loader, program, threads, workspace
from ..runtime.callbacks import PythonKernel, Strided
from ..runtime.program import Header, Place, Program, Step
from ..strategy.row import InPython
from .heat import Heat
from .memory import arena_offsets
from .planner import Job, Known, Plan, Planner, Situation
from .tensors import Storage, Tensor

_MOST_KEPT = 512
_CHECKED_BYTES = 2**26  # an output this large goes through Python, to report a failure as ours


def thread_count(target: Target) -> int:
    return min(threads.count(), target.num_cores or threads.count())


def working_jobs(planner: Planner, plan: Plan) -> Iterator[Job]:
    """The plan's jobs with empty shapes settled, so that no kernel or library ever sees one."""
    for job in plan.jobs:
        *operands, result = job.tensors
        if 0 in result.shape:
            continue
        if 0 in operands[0].shape:  # a sum of no terms
            zero = Tensor(Storage(constant=np.zeros((), result.dtype)), result.dtype, (), (), (), ())
            job = planner.copy(job.contest.node, zero.broadcast(result.shape, 0), result)
        yield job


def kernels(planner: Planner, plan: Plan) -> Iterator[Kernel]:
    for job in working_jobs(planner, plan):
        if not isinstance(launch := job.contest.winner.runs, InPython):
            yield launch(job.contest.problem, planner.target, 1).kernel


class Linker:
    """`scalars` makes a result of rank 0 a NumPy scalar, as `np.matmul` does."""

    def __init__(self, target: Target, scalars: bool = False) -> None:
        self._target, self._scalars = target, scalars
        self._arena, self._heat = workspace.Workspace(), Heat()
        self._kept: dict[Kernel, loader.LoadedKernel] = {}

    def load(self, kernel: Kernel) -> loader.LoadedKernel:
        """The latest kernels stay loaded even while no program uses them."""
        loaded = self._kept.get(kernel) or loader.load(kernel, self._target.cpu, self._target.opt_level)
        if len(self._kept) >= _MOST_KEPT:
            self._kept.clear()
        self._kept[kernel] = loaded
        return loaded

    def link(self, planner: Planner, situation: Situation, hot: bool) -> tuple[Plan, Program]:
        plan = planner.plan(situation)
        calls = self._heat.calls_left(plan, exhausted=hot)
        if calls is None:
            plan = planner.plan(replace(situation, known=Known.SIZES))
        jobs, most_threads = list(working_jobs(planner, plan)), thread_count(self._target)
        offsets, arena_bytes = arena_offsets(jobs)
        space = self._arena if arena_bytes else workspace.shared
        steps = [self._step(job, offsets, most_threads, space) for job in jobs]
        reaches = [program.reach(array.shape, array.strides, array.dtype.itemsize) for array in plan.arrays]
        words = program.encode(steps, reaches, arena_bytes, most_threads, calls or 0)
        outputs = plan.arrays[len(planner.inputs) :]
        return plan, Program(
            words=words,
            allocate=_allocator(outputs),
            workspace=space,
            grow=functools.partial(space.grow, int(words[Header.WORKSPACE_BYTES])),
            gives_scalar=(self._scalars and not outputs[0].shape) or None,
            keeps=(
                [step.code for step in steps],
                [tensor.storage.constant for job in jobs for tensor in job.tensors],
            ),
        )

    def _step(
        self, job: Job, offsets: dict[Storage, int], most_threads: int, space: workspace.Workspace
    ) -> Step:
        row, places = job.contest.winner, tuple(_place(tensor.storage, offsets) for tensor in job.tensors)
        if not isinstance(row.runs, InPython):
            launch = row.runs(job.contest.problem, self._target, most_threads)
            return Step(self.load(launch.kernel), places, launch)
        layouts = [Strided(tensor.dtype, tensor.shape, tensor.strides) for tensor in job.tensors]
        return Step(PythonKernel(row.runs.function, layouts, space), places, None)


def _place(storage: Storage, offsets: dict[Storage, int]) -> Place:
    if storage.array is not None:
        return Place(program.FIRST_ARRAY + storage.array, 0)
    if storage.constant is not None:
        return Place(program.ABSOLUTE, storage.constant.ctypes.data)
    return Place(program.ARENA, offsets[storage])


def _allocator(outputs: list[Tensor]) -> Callable[[], object]:
    makers = [
        functools.partial(
            _large if math.prod(output.shape) * output.dtype.itemsize > _CHECKED_BYTES else np.empty,
            output.shape,
            output.dtype,
        )
        for output in outputs
    ]
    return makers[0] if len(makers) == 1 else lambda: tuple([make() for make in makers])


def _large(shape: tuple[int, ...], dtype: DType) -> object:
    try:
        return np.empty(shape, dtype)
    except MemoryError as error:
        raise OutOfMemoryError(f"the {dtype} {show(shape)} output does not fit in memory: {error}") from None
