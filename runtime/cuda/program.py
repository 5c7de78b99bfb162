"""A program for a GPU: steps that are bound to the addresses of a call, and then queued or replayed."""

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ...codegen.grid import Grid, TensorMap
from ...codegen.values import WORD
from ...core.dlpack import LEGACY_STREAM
from ...core.dtypes import DType
from ...core.errors import DeviceError
from ..program import Place
from . import driver
from .device import Device, Function
from .driver import call

LEAST_REPLAYED = 3  # steps
# A short program may serve each layer of a model in turn, so it keeps more sets of addresses.
_LEAST_BINDINGS, _MOST_BOUND_STEPS = 16, 512

Enqueue = Callable[[int], None]  # takes a stream
Bind = Callable[[Device, Sequence[int]], Enqueue]  # takes the operands' addresses


@dataclass(frozen=True)
class LibraryCall:
    bind: Bind
    order: tuple[int, ...]
    replays: bool = True  # it can be captured in a CUDA graph


class KernelLaunch:
    """An `Enqueue` for a generated kernel."""

    def __init__(self, function: Function, grid: Grid, device: Device, addresses: Sequence[int]) -> None:
        self._function, self._table = function, grid.table and device.table([*addresses, *grid.table])
        self._words = np.array(
            [*([self._table.address] if self._table else addresses), *grid.arguments], np.int64
        )
        self._tensor_maps = [_encoded(each, addresses[each.operand]) for each in grid.tensor_maps]
        words = range(self._words.ctypes.data, self._words.ctypes.data + self._words.nbytes, WORD)
        self._pointers = np.array([*words, *(each.getPtr() for each in self._tensor_maps)], np.int64)
        self._shape = grid.blocks, 1, 1, grid.kernel.threads, 1, 1, grid.kernel.shared_bytes
        self._parameters = self._pointers.ctypes.data

    def __call__(self, stream: int) -> None:
        call("cuLaunchKernel", self._function.handle, *self._shape, stream, self._parameters, 0)

    def add_to(self, graph: Any, after: list[Any]) -> Any:
        node = driver.api().CUDA_KERNEL_NODE_PARAMS()
        node.func, node.kernelParams = self._function.handle, self._parameters
        node.gridDimX, node.gridDimY, node.gridDimZ = self._shape[:3]
        node.blockDimX, node.blockDimY, node.blockDimZ, node.sharedMemBytes = self._shape[3:]
        return call("cuGraphAddKernelNode", graph, after, len(after), node)


def _encoded(tensor_map: TensorMap, address: int) -> Any:
    """Elements are only copied, so their size is all that counts."""
    api, (_, itemsize, sizes, strides, box) = driver.api(), tensor_map
    return call(
        "cuTensorMapEncodeTiled",
        api.CUtensorMapDataType[f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * itemsize}"],
        len(sizes),
        address,
        [*map(api.cuuint64_t, sizes)],
        [*map(api.cuuint64_t, strides)],
        [*map(api.cuuint32_t, box)],
        [api.cuuint32_t(1)] * len(sizes),
        api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        api.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )


class Step(NamedTuple):
    bind: Bind
    places: tuple[Place, ...]


@dataclass
class DeviceProgram:
    """Its arena ends with a word of status for each of `failures`."""

    steps: list[Step]
    arena_bytes: int
    outputs: list[tuple[tuple[int, ...], DType]]
    failures: Mapping[int, Callable[[int], Exception]]  # by the offset of its status
    replays: bool
    keeps: object
    _bindings: dict[tuple[int, ...], _Binding] = field(default_factory=dict)

    def run(self, device: Device, arrays: Sequence[int]) -> None:
        """Given the address of each array's buffer."""
        arena = device.allocate(self.arena_bytes) if self.arena_bytes else None
        start = arena.address if arena else 0
        binding = self._binding(device, (0, start, *arrays))
        try:
            if self.failures:
                call("cuMemsetD8", start + min(self.failures), 0, WORD * len(self.failures))
            binding.enqueue(device, self.replays and len(self.steps) >= LEAST_REPLAYED)
        finally:
            device.wait()
        if self.failures:
            statuses = device.download(start + min(self.failures), np.empty(len(self.failures), np.int64))
            for failure, status in zip(self.failures.values(), statuses, strict=True):
                if status:
                    raise failure(int(status))

    def _binding(self, device: Device, buffers: tuple[int, ...]) -> _Binding:
        binding = self._bindings.pop(buffers, None) or _Binding(
            [
                step.bind(device, [buffers[buffer] + offset for buffer, offset in step.places])
                for step in self.steps
            ]
        )
        self._bindings[buffers] = binding
        if len(self._bindings) > max(_LEAST_BINDINGS, _MOST_BOUND_STEPS // max(len(self.steps), 1)):
            del self._bindings[next(iter(self._bindings))]
        return binding


@dataclass
class _Binding:
    steps: list[Enqueue]
    calls: int = 0
    graph: Any = None

    def enqueue(self, device: Device, replays: bool) -> None:
        self.calls += 1
        if (
            replays and self.calls == 2
        ):  # a library sets itself up in its first call, which cannot be captured
            self.graph = _executable(device, self.steps)
            if self.graph is not None:
                device.release_with(self, functools.partial(call, "cuGraphExecDestroy", self.graph))
        if self.graph is not None:
            call("cuGraphLaunch", self.graph, LEGACY_STREAM)
            return
        for step in self.steps:
            step(LEGACY_STREAM)


def _executable(device: Device, steps: Sequence[Enqueue]) -> Any:
    """None where the steps must go on being launched one by one."""
    kernels = [step for step in steps if isinstance(step, KernelLaunch)]
    # During a capture, any other thread that waited for the GPU would fail.
    if len(kernels) < len(steps) and threading.active_count() > 1:
        return None
    try:
        graph = call("cuGraphCreate", 0) if len(kernels) == len(steps) else _captured(device, steps)
    except DeviceError:  # if it was no fault of the capture's, the launches will raise it again
        return None
    try:
        last: list[Any] = []
        for kernel in kernels if len(kernels) == len(steps) else ():
            last = [kernel.add_to(graph, last)]
        return call("cuGraphInstantiate", graph, 0)
    finally:
        call("cuGraphDestroy", graph)


def _captured(device: Device, steps: Sequence[Enqueue]) -> Any:
    """The default stream cannot be captured, so one is kept for this alone."""
    api = driver.api()
    if "capturing" not in device.kept:
        device.kept["capturing"] = int(call("cuStreamCreate", int(api.CUstream_flags.CU_STREAM_NON_BLOCKING)))
    stream = device.kept["capturing"]
    call("cuStreamBeginCapture", stream, api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        for step in steps:
            step(stream)
    finally:
        graph = call("cuStreamEndCapture", stream)
    return graph
