"""Turns a plan into a program: loads each job's kernel and places its operands."""

import functools
import math
from collections.abc import Callable, Iterator

import numpy as np

from ..codegen.kernel import Kernel, Launch
from ..core.dtypes import DType
from ..core.errors import OutOfMemoryError
from ..core.sizes import show
from ..core.target import Target
from ..runtime import loader, program, threads, workspace
from ..runtime.callbacks import PythonKernel, Strided
from ..runtime.program import Header, Place, Program, Step
from ..schedules.sharing import cycles
from ..schedules.problem import Product
from .memory import arena_offsets
from .planner import Job, Plan, Planner
from .tensors import Storage, Tensor

# Kernels for an exact shape take about 40 ms to compile, and are worth it only for small items.
# A call that would gain gets them once it has run for about half as long.
_HOT_CYCLES = 60_000_000
_SMALL_ITEM_CYCLES = 100_000
_CALL_CYCLES, _ANY_SIZE_ITEM_CYCLES = 2000, 150
_LEAST_CALLS = 8
_CHECKED_BYTES = 2**26  # an output this large goes through Python, to report a failure as ours


def thread_count(target: Target) -> int:
    return target.num_cores or threads.count()


def working_jobs(planner: Planner, plan: Plan) -> Iterator[Job]:
    """The plan's jobs with empty shapes settled, so that no kernel or library ever sees one."""
    for job in plan.jobs:
        job.contest.winner()  # a forced row must accept the node even so
        *operands, result = job.tensors
        if 0 in result.shape:
            continue
        if 0 in operands[0].shape:  # a sum of no terms
            zero = Tensor(Storage(constant=np.zeros((), result.dtype)), result.dtype, (), (), ())
            job = planner.copy(job.contest.node, zero.broadcast(result.shape, 0), result)
        yield job


def kernels(planner: Planner, plan: Plan) -> Iterator[Kernel]:
    for job in working_jobs(planner, plan):
        if launch := job.contest.winner().launch:
            yield launch(job.contest.problem, planner.target, 1).kernel


def calls_until_hot(plan: Plan) -> int:
    """After how many calls exact kernels would pay; 0 if they never would."""
    gaining, total = 0.0, float(_CALL_CYCLES)
    for job in plan.jobs:
        product = job.contest.problem
        if isinstance(product, Product):
            cost = cycles(product, job.contest.target.cpu)
            with_overhead = cost + product.batch * _ANY_SIZE_ITEM_CYCLES
            total += with_overhead
            generated = job.contest.winner().provider == "llvm"
            if generated and not product.exact and _gains(product, cost):
                gaining += with_overhead + _CALL_CYCLES
    return max(_LEAST_CALLS, int(_HOT_CYCLES / total)) if gaining > total / 2 else 0


def _gains(product: Product, cost: float) -> bool:
    narrow = min(product.n, product.k) < 64
    return product.multiply_adds > 0 and (cost < _SMALL_ITEM_CYCLES * product.batch or narrow)


class Linker:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._arena = workspace.Workspace()
        self._kept: dict[Kernel, loader.LoadedKernel] = {}

    def keep(self, kernel: Kernel) -> loader.LoadedKernel:
        """Loads a kernel for as long as this linker lives."""
        if kernel not in self._kept:
            self._kept[kernel] = loader.load(kernel, self._target.cpu, self._target.opt_level)
        return self._kept[kernel]

    def link(self, planner: Planner, plan: Plan, keep: bool, scalars: bool = False) -> Program:
        """Unless `keep` is set, new kernels go with the program. `scalars` unwraps a result of rank 0."""
        target, most_threads = self._target, thread_count(self._target)
        jobs = list(working_jobs(planner, plan))
        offsets, arena_bytes = arena_offsets(jobs)
        space = self._arena if arena_bytes else workspace.shared
        steps, codes = [], []
        for job in jobs:
            row, code = job.contest.winner(), None
            places = tuple(_place(tensor.storage, offsets) for tensor in job.tensors)
            if row.launch:
                launch = row.launch(job.contest.problem, target, most_threads)
                code = self.keep(launch.kernel) if keep else loader.load(launch.kernel, target.cpu, target.opt_level)
                steps.append(Step(code.address, places, launch))
            else:
                layouts = [Strided(tensor.dtype, tensor.shape, tensor.strides) for tensor in job.tensors]
                code = PythonKernel(row.function, layouts, space)
                steps.append(Step(code.address, places, None))
            codes.append(code)
        reaches = [program.reach(array.shape, array.strides, array.dtype.itemsize) for array in plan.arrays]
        words = program.encode(steps, reaches, arena_bytes, most_threads, calls_until_hot(plan))
        outputs = plan.arrays[len(planner.inputs) :]
        constants = [tensor.storage.constant for job in jobs for tensor in job.tensors]
        return Program(
            words=words,
            allocate=_allocator(outputs),
            workspace=space,
            grow=functools.partial(space.grow, int(words[Header.WORKSPACE_BYTES])),
            gives_scalar=(scalars and not outputs[0].shape) or None,
            keeps=(codes, constants),
        )


def _place(storage: Storage, offsets: dict[Storage, int]) -> Place:
    if storage.array is not None:
        return Place(program.FIRST_ARRAY + storage.array, 0)
    if storage.constant is not None:
        return Place(program.ABSOLUTE, storage.constant.ctypes.data)
    return Place(program.ARENA, offsets[storage])


def _allocator(outputs: list[Tensor]) -> Callable[[], object]:
    makers = [
        functools.partial(_large if math.prod(output.shape) * output.dtype.itemsize > _CHECKED_BYTES else np.empty, output.shape, output.dtype)
        for output in outputs
    ]
    return makers[0] if len(makers) == 1 else lambda: tuple([make() for make in makers])


def _large(shape: tuple[int, ...], dtype: DType) -> object:
    try:
        return np.empty(shape, dtype)
    except MemoryError as error:
        raise OutOfMemoryError(f"the {dtype} {show(shape)} output does not fit in memory: {error}") from None
