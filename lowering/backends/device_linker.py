"""Turns a plan into a program for a GPU: loads each job's kernel, and sends its constants over."""

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from ...codegen.grid import DeviceKernel, Grid
from ...codegen.values import WORD
from ...core.dtypes import Array
from ...core.errors import UnavailableError
from ...core.gpus import GPU
from ...core.target import Target
from ...runtime.cuda import device as devices
from ...runtime.cuda import driver
from ...runtime.cuda.device import Device, Function, Memory
from ...runtime.cuda.entry import DeviceEntry, skew
from ...runtime.cuda.program import DeviceProgram, KernelLaunch, Step
from ...runtime.dispatcher import Signature
from ...runtime.program import ABSOLUTE, ARENA, FIRST_ARRAY, Place
from ...strategy import table
from ..planning.constants import Constant
from ..planning.planner import Bindings, Plan, Planner
from ..planning.tensors import Tensor
from . import self_checks
from .memory import arena_offsets


def kernels(plan: Plan, target: Target) -> Iterator[DeviceKernel]:
    assert isinstance(target.cpu, GPU)
    return (grid.kernel for _, grid in plan.grids(target.cpu))


def has_driver() -> bool:
    try:
        driver.api()
    except UnavailableError:
        return False
    return True


def find(target: Target, number: int) -> Device:
    """Names all that is missing at once."""
    needs: list[Callable[[], object]] = [lambda: devices.get(number)]
    missing = []
    for need in (*needs, *(table.library(name).open for name in target.libs)):
        try:
            need()
        except UnavailableError as error:
            missing.append(str(error))
    if missing:
        raise UnavailableError(f"code for `{target}` cannot run here: " + "\nAlso, ".join(missing))
    return devices.get(number)


def entry(
    signature: Signature,
    target: Target,
    bind_call: Callable[[Sequence[Array], Sequence[Array] | None], tuple[Planner, Bindings]],
    review: Callable[[Plan, DeviceProgram], DeviceProgram | None] = lambda *_: None,
    updates: bool = False,
    scalars: bool = False,
) -> DeviceEntry:
    """`situate` checks a call's arrays, and `review` is shown each new program, which it may replace."""
    linker = functools.cache(lambda device: DeviceLinker(target, device))

    def build(device: Device, inputs: Sequence[Array], outputs: Sequence[Array] | None) -> DeviceProgram:
        planner, bindings = bind_call(inputs, outputs)
        plan = planner.plan(replace(bindings, skews=[skew(array) for array in (*inputs, *(outputs or ()))]))
        linked: DeviceLinker = linker(device)
        self_checks.require(plan, device, linked.gpu, target, linked.program)
        program = linked.program(plan, len(inputs))
        return review(plan, program) or program

    return DeviceEntry(signature, functools.partial(find, target), build, updates, scalars)


class DeviceLinker:
    def __init__(self, target: Target, device: Device) -> None:
        assert isinstance(target.cpu, GPU)
        self._device, self.gpu, self._opt_level = device, device.model(target.cpu), target.opt_level
        self._constants = weakref.WeakKeyDictionary[Constant, Memory]()

    def program(self, plan: Plan, inputs: int) -> DeviceProgram:
        jobs, steps, failures, replays = [job for job in plan.jobs if not job.empty], [], {}, True
        offsets, arena_bytes = arena_offsets(jobs)

        def place(tensor: Tensor) -> Place:
            storage = tensor.storage
            if storage.array is not None:
                return Place(FIRST_ARRAY + storage.array, tensor.offset)
            if storage.constant is None:
                return Place(ARENA, offsets[storage] + tensor.offset)
            if storage.constant not in self._constants:
                self._constants[storage.constant] = self._device.constant(storage.constant.dense())
            return Place(ABSOLUTE, self._constants[storage.constant].address + tensor.offset)

        for job in jobs:
            launch = job.selection.on_device(self.gpu)
            places = [place(job.tensors[index]) for index in launch.order]
            if not isinstance(launch, Grid):
                steps.append(Step(launch.bind, tuple(places)))
                replays &= launch.replays
                continue
            if launch.failure:
                failures[arena_bytes] = functools.partial(launch.failure, job.name)
                places.append(Place(ARENA, arena_bytes))
                arena_bytes += WORD
            steps.append(
                Step(functools.partial(KernelLaunch, self._load(launch.kernel), launch), tuple(places))
            )
        outputs = [(array.shape, array.dtype) for array in plan.arrays[inputs:]]
        constants = {tensor.storage.constant for job in jobs for tensor in job.tensors}
        return DeviceProgram(steps, arena_bytes, outputs, failures, replays, constants)

    def _load(self, kernel: DeviceKernel) -> Function:
        return self._device.load(kernel, self.gpu, self._opt_level)
