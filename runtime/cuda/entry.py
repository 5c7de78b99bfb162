"""A call on a GPU: finds the device, brings the arrays to it, and runs the program for their layout."""

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...codegen.ptx import CHUNK
from ...core import arrays
from ...core.dlpack import Remote
from ...core.dtypes import Array
from ...core.errors import ArgumentError
from ..dispatcher import MAX_PROGRAMS, Signature
from . import arrays as device_arrays
from . import identities
from .arrays import DeviceArray
from .device import Device
from .program import DeviceProgram

Build = Callable[[Device, Sequence[Array], Sequence[Array] | None], DeviceProgram]


def skew(array: Array) -> int:
    """How far past its buffer's start an array is taken to be. Buffers are aligned for the widest loads."""
    return int(array.ctypes.data % CHUNK)


class PreparedCall(NamedTuple):
    device: Device
    program: DeviceProgram
    buffers: list[int]  # of the inputs, and of any outputs that were given

    def results(self, are_new: bool) -> list[DeviceArray]:
        results = [DeviceArray(self.device, *output) for output in self.program.outputs] if are_new else []
        self.program.run(self.device, self.buffers + [result.address for result in results])
        return results


class DeviceEntry:
    """Results stay on the GPU if any input was there.

    `find` gives the device with a number. With `updates`, the output's old value is read. With `scalars`, a
    result of rank 0 on the CPU is a NumPy scalar.
    """

    def __init__(
        self, signature: Signature, find: Callable[[int], Device], build: Build, updates: bool, scalars: bool
    ) -> None:
        self._signature, self._find, self._build = signature, find, build
        self._updates, self._scalars = updates, scalars
        self._programs: dict[Hashable, DeviceProgram] = {}
        self._known: dict[Hashable, PreparedCall] = {}  # calls that have passed the checks, and need no copy

    def __call__(self, /, *positional: Any, out: Any = None, **named: Any) -> Any:
        outputs = () if out is None else self._signature.outputs(out) or ()
        key = identities.of((*(self._signature.inputs(positional, named) if named else positional), *outputs))
        if (known := self._known.get((key, len(outputs)))) is None:
            results = self._first_call(positional, named, out, key)
        else:
            results = known.device.run(known.results, out is None)
        if out is not None:
            return self._signature.returned(out)
        return tuple(results) if len(results) > 1 else results[0]

    def _first_call(self, positional: Any, named: Any, out: Any, key: Hashable) -> list[Any]:
        inputs, outputs = self._signature.viewed(positional, named, out, anywhere=True)
        gpus = {array.gpu for array in (*inputs, *(outputs or ())) if isinstance(array, Remote)}
        if len(gpus) > 1:
            raise ArgumentError(f"the arrays are on different GPUs: {sorted(gpus)}")
        for array in (*inputs, *(outputs or ())):
            if isinstance(array, Remote) and array.size and array.ctypes.data % array.itemsize:
                raise ArgumentError(f"an array on a GPU must be aligned to its elements, and {array} is not")
        inputs = [arrays.plain(array) for array in inputs]
        for output in outputs or ():
            if not isinstance(output, Remote):
                arrays.refuse_self_overlap(output, "out")
            elif not arrays.takes_results(output):
                raise ArgumentError("on a GPU, each axis of out must step over the finer ones")
        device = self._find(min(gpus, default=0))
        results: list[Any] = device.run(self._run, device, inputs, outputs, key)
        if gpus:
            return results
        results = [result.numpy() for result in results]
        return [results[0][()]] if self._scalars and len(results) == 1 and not results[0].ndim else results

    def _run(
        self, device: Device, inputs: list[Array], outputs: list[Array] | None, key: Hashable
    ) -> list[Any]:
        written = [output for output in outputs or () if isinstance(output, Remote)]
        sources = [
            x
            if isinstance(x, Remote) and not any(np.may_share_memory(x, output) for output in written)
            else device_arrays.copied(device, x)
            for x in inputs
        ]
        targets = outputs and [self._stand_in(device, output) for output in outputs]
        used = *sources, *(targets or ())
        layouts = device, *[(x.dtype, x.shape, x.strides, skew(x)) for x in used]
        if (program := self._programs.get(layouts)) is None:
            _make_room(self._programs)
            program = self._programs[layouts] = self._build(device, sources, targets)
        prepared = PreparedCall(device, program, [x.ctypes.data - skew(x) for x in used])
        if key and all(map(operator.is_, used, (*inputs, *(outputs or ())), strict=True)):
            _make_room(self._known)
            self._known[key, len(outputs or ())] = prepared
        results = prepared.results(outputs is None)
        for output, target in zip(outputs or (), targets or (), strict=True):
            if output is not target:
                device_arrays.fetch(device, target, output)
        return results

    def _stand_in(self, device: Device, output: Array) -> Remote:
        if isinstance(output, Remote):
            return output
        dtype = output.dtype if output.dtype.isnative else output.dtype.newbyteorder()
        if self._updates:
            return device_arrays.copied(device, np.asarray(output, dtype, order="C"))
        return device_arrays.empty(device, output.shape, dtype)


def _make_room(cache: dict[Hashable, Any]) -> None:
    if len(cache) >= MAX_PROGRAMS:
        cache.clear()
