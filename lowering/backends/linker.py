"""Turns a plan into a program: loads each job's kernel and places its operands."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from ...codegen import machine
from ...codegen.kernel import Code
from ...core import arrays
from ...core.errors import UnavailableError
from ...core.packing import Format
from ...core.sizes import show
from ...core.target import Target
from ...runtime import callbacks, loader, program, threads, workspace
from ...runtime.callbacks import PythonKernel, Strided
from ...runtime.program import Extent, Header, Place, Program, Step
from ...schedules.common.problem import Pointwise
from ...strategy.implementation import InPython
from ..planning.constants import Slabs
from ..planning.jobs import Job
from ..planning.planner import Bindings, Plan, Planner, Specialization
from ..planning.tensors import Storage, Tensor
from ..planning.tiering import Tiering
from .memory import arena_offsets

_MOST_KEPT = 512
_LARGE_BYTES = 2**19  # such an output can afford Python, which aligns it and reports a failure as ours


def thread_count(target: Target) -> int:
    return min(threads.count(), target.num_cores or threads.count())


def check_cpu(target: Target) -> None:
    if missing := target.cpu.missing_here():
        raise UnavailableError(f"code for `{target}` cannot run here: {missing}")


def kernels(plan: Plan) -> Iterator[Code]:
    for job in plan.jobs:
        if not job.empty and (launch := job.selection.launch(1)):
            yield from (launch.kernel, *launch.subroutines)


class Linker:
    """`scalars` makes a result of rank 0 a NumPy scalar, as `np.matmul` does."""

    def __init__(self, target: Target, scalars: bool = False) -> None:
        self.target, self._scalars = target, scalars
        self._tiering = Tiering()
        self._slabs = Slabs()
        self._kept: dict[Code, loader.LoadedKernel] = {}

    def load(self, kernel: Code) -> loader.LoadedKernel:
        """The latest kernels stay loaded even while no program uses them."""
        loaded = self._kept.get(kernel) or loader.load(kernel, self.target.cpu, self.target.opt_level)
        if len(self._kept) >= _MOST_KEPT:
            self._kept.clear()
        self._kept[kernel] = loaded
        return loaded

    def link(self, planner: Planner, bindings: Bindings, hot: bool) -> tuple[Plan, Program]:
        plan = planner.plan(bindings)
        calls = self._tiering.calls_left(plan, exhausted=hot)
        if calls is None:
            plan = planner.plan(replace(bindings, specialization=Specialization.SIZES))
        return plan, self.program(plan, len(planner.inputs), calls or 0)

    def program(self, plan: Plan, inputs: int, calls: int = 0) -> Program:
        return self._assembled(plan, inputs, calls, workspace.shared, *self._steps(plan, workspace.shared))

    def programs_by_step(self, plan: Plan, inputs: int) -> list[Program]:
        """The whole program, and then one for each of its steps. They keep a workspace of their own."""
        space = workspace.Workspace()
        jobs, steps, arena_bytes = self._steps(plan, space)
        parts = [(jobs, steps), *(([job], [step]) for job, step in zip(jobs, steps, strict=True))]
        return [self._assembled(plan, inputs, 0, space, *part, arena_bytes) for part in parts]

    def _steps(self, plan: Plan, space: workspace.Workspace) -> tuple[list[Job], list[Step], int]:
        jobs, most_threads = [job for job in plan.jobs if not job.empty], thread_count(self.target)
        offsets, arena_bytes = arena_offsets(jobs)
        return jobs, [self._step(job, offsets, most_threads, space) for job in jobs], arena_bytes

    def _assembled(
        self,
        plan: Plan,
        inputs: int,
        calls: int,
        space: workspace.Workspace,
        jobs: list[Job],
        steps: list[Step],
        arena_bytes: int,
    ) -> Program:
        most_threads = thread_count(self.target)
        most_kept = workspace.most_kept(most_threads) if space is workspace.shared else math.inf
        outputs = plan.arrays[inputs:]
        replaceable = _replaceable(plan.arrays, outputs, jobs)
        extents = [
            Extent(*program.reach(x.shape, x.strides, x.dtype.itemsize), x.storage in replaceable)
            for x in plan.arrays
        ]
        words = program.encode(steps, extents, arena_bytes, most_threads, calls)
        failures = {
            number: functools.partial(step.launch.failure, job.name)
            for number, (job, step) in enumerate(zip(jobs, steps, strict=True))
            if step.launch and step.launch.failure
        }
        return Program(
            words=words,
            allocate=_allocator(outputs),
            workspace=space,
            grow=functools.partial(space.grow, int(words[Header.WORKSPACE_BYTES]), most_kept),
            gives_scalar=(self._scalars and len(outputs) == 1 and not outputs[0].shape) or None,
            fail=functools.partial(_fail, failures),
            keeps=(
                {id(code): code for step in steps for code in (step.code, *step.subroutines)},
                {tensor.storage.constant for job in jobs for tensor in job.tensors},
            ),
        )

    def prepare(self, plan: Plan) -> None:
        """Loads the kernels and constants that a plan needs, without making its program."""
        for job in plan.jobs:
            if not job.empty:
                self._step(job, defaultdict(int), 1, workspace.shared)

    def _step(
        self, job: Job, offsets: Mapping[Storage, int], most_threads: int, space: workspace.Workspace
    ) -> Step:
        launch = job.selection.launch(most_threads)
        if launch:
            forms = dict(launch.prepacked)
            places = tuple(
                [self._place(job.tensors[index], forms.get(index), offsets) for index in launch.order]
            )
            return Step(self.load(launch.kernel), places, launch, tuple(map(self.load, launch.subroutines)))
        runs, layouts = job.selection.winner.runs, [Strided(x.dtype, x.shape, x.strides) for x in job.tensors]
        assert isinstance(runs, InPython)
        places = tuple(self._place(tensor, None, offsets) for tensor in job.tensors)
        return Step(PythonKernel(runs.function, layouts, space), places, None)

    def _place(self, tensor: Tensor, form: Format | None, offsets: Mapping[Storage, int]) -> Place:
        storage = tensor.storage
        if storage.array is not None:
            return Place(program.FIRST_ARRAY + storage.array, tensor.offset)
        if storage.constant is None:
            return Place(program.ARENA, offsets[storage] + tensor.offset)
        constant, key = storage.constant, form and (*tensor.distinct_matrices(), form)
        if (array := constant.kept(key)) is None:
            with machine.locked():  # two threads must not each make a copy
                array = constant.packed(*key, self._slabs) if key else constant.dense()
        return Place(program.ABSOLUTE, array.ctypes.data + (0 if key else tensor.offset))


def _replaceable(given: list[Tensor], outputs: list[Tensor], jobs: list[Job]) -> set[Storage]:
    """If only a last formula writes: the arrays whose elements it reads just where it writes, if at all."""
    if len(outputs) != 1 or not jobs or not isinstance(jobs[-1].selection.problem, Pointwise):
        return set()
    (output,), (*sources, result) = outputs, jobs[-1].tensors
    if any(x.storage is output.storage for job in jobs[:-1] for x in job.tensors):
        return set()

    def is_in_step(x: Tensor) -> bool:
        return x.dtype.itemsize == result.dtype.itemsize and x._replace(storage=output.storage).coincides(
            result
        )

    return {x.storage for x in given} - {x.storage for x in sources if not is_in_step(x)}


def _fail(failures: Mapping[int, Callable[[int], Exception]], step: int, status: int) -> None:
    if step not in failures:
        callbacks.raise_failure()
    raise failures[step](status)


def _allocator(outputs: list[Tensor]) -> Callable[[], object]:
    makers = [
        functools.partial(arrays.empty, f"the {x.dtype} {show(x.shape)} output", x.shape, x.dtype)
        if x.bytes >= _LARGE_BYTES
        else functools.partial(np.empty, x.shape, x.dtype)
        for x in outputs
    ]
    return makers[0] if len(makers) == 1 else lambda: tuple([make() for make in makers])
