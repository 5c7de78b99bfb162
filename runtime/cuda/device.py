"""One GPU: its context, its memory and the code that is loaded on it.

All work goes to the default stream, and is waited for before a call returns. So other libraries may reuse or
read any array at once, from any stream.
"""

import contextlib
import dataclasses
import functools
import hashlib
import threading
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from ...codegen.grid import DeviceKernel
from ...codegen.kernel import SYMBOL
from ...core import arrays, gpus
from ...core.dlpack import LEGACY_STREAM
from ...core.dtypes import Array
from ...core.errors import OutOfMemoryError, UnavailableError
from .. import loader
from . import driver
from .driver import call

_SPARE_BYTES = 2**30  # at most, are kept after they are freed
_LEAST_BYTES = 512
_devices: dict[int, Device] = {}


def get(number: int) -> Device:
    driver.start()
    if number not in _devices:
        _devices.setdefault(number, Device(number))
    return _devices[number]


class Memory:
    """Goes back to its device when it is dropped."""

    def __init__(self, address: int) -> None:
        self.address = address
        self.lent: list[bool] = []  # not empty once another library may have work queued on it


class Function:
    def __init__(self, handle: Any) -> None:
        self.handle = handle


class Device:
    """All but its attributes is for use within `run`."""

    def __init__(self, number: int) -> None:
        handle, attributes = call("cuDeviceGet", number), driver.api().CUdevice_attribute

        def attribute(name: str) -> int:
            return int(
                call("cuDeviceGetAttribute", getattr(attributes, f"CU_DEVICE_ATTRIBUTE_{name}"), handle)
            )

        self.number, self.name = number, call("cuDeviceGetName", 256, handle).partition(b"\0")[0].decode()
        self.capability = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
        self.multiprocessors, self.bytes = attribute("MULTIPROCESSOR_COUNT"), call("cuDeviceTotalMem", handle)
        self.kept: dict[Hashable, Any] = {}  # libraries' handles, and the checks that have passed
        self._context = call("cuDevicePrimaryCtxRetain", handle)  # the one that PyTorch and CuPy use
        self._lock, self._dropped = threading.Lock(), deque[Callable[[], object]]()
        self._spare: list[tuple[int, int]] = []  # sizes and addresses, oldest first
        self._lent: set[int] = set()  # those of them that another library may still be reading
        self._constants = weakref.WeakValueDictionary[bytes, Memory]()
        self._functions = weakref.WeakValueDictionary[Hashable, Function]()

    def model(self, wanted: gpus.GPU) -> gpus.GPU:
        """What to compile for."""
        if self.capability < (least := wanted.capability or gpus.OLDEST):
            raise UnavailableError(f"the code needs sm_{least}, and the {self.name} is sm_{self.capability}")
        gpu = gpus.model(
            wanted.capability or self.capability, wanted.has_warpgroups and self.capability == 90
        )
        return dataclasses.replace(gpu, multiprocessors=self.multiprocessors)

    def run[Result](self, work: Callable[..., Result], *arguments: Any) -> Result:
        """With its context current, and one thread at a time."""
        driver.start()
        with self._lock:
            return self._in_context(work, *arguments)

    def _in_context[Result](self, work: Callable[..., Result], *arguments: Any) -> Result:
        call("cuCtxPushCurrent", self._context)
        try:
            self._tidy()
            result = work(*arguments)
            self._tidy()
            return result
        finally:
            call("cuCtxPopCurrent")

    def _tidy(self) -> None:
        while self._dropped:
            self._dropped.popleft()()

    def release_with(self, owner: object, release: Callable[[], object]) -> None:
        weakref.finalize(owner, self._drop, release).atexit = False

    def _drop(self, release: Callable[[], object]) -> None:
        """The collector calls this wherever it happens to run, which may be in the middle of other work."""
        self._dropped.append(release)
        if not driver.forked() and self._lock.acquire(blocking=False):
            try:
                self._in_context(self._tidy)
            finally:
                self._lock.release()

    def allocate(self, size: int) -> Memory:
        """Like calls get the same addresses, which lets them replay one graph."""
        self._tidy()
        step = max(_LEAST_BYTES, 1 << max(size.bit_length() - 4, 0))
        size = max(size + -size % step, step)
        if spare := min((each for each in self._spare if each[0] == size), default=None):
            self._spare.remove(spare)
            self._wait_for_borrowers(spare[1])
        memory = Memory(spare[1] if spare else self._fresh(size))
        self.release_with(memory, functools.partial(self._take_back, size, memory.address, memory.lent))
        return memory

    def _fresh(self, size: int) -> int:
        with contextlib.suppress(OutOfMemoryError):
            return int(call("cuMemAlloc", size))
        self._free_spare(0)
        return int(call("cuMemAlloc", size))

    def _take_back(self, size: int, address: int, lent: list[bool]) -> None:
        self._lent.update([address] * len(lent))
        self._spare.append((size, address))
        self._free_spare(min(_SPARE_BYTES, self.bytes // 16))

    def _free_spare(self, most_bytes: int) -> None:
        while len(self._spare) > 256 or sum(size for size, _ in self._spare) > most_bytes:
            _, address = self._spare.pop(0)
            self._wait_for_borrowers(address)  # freeing only may wait for queued work
            call("cuMemFree", address)

    def _wait_for_borrowers(self, address: int) -> None:
        if address in self._lent:
            call("cuCtxSynchronize")
            self._lent.clear()

    def upload(self, array: Array) -> Memory:
        """A contiguous array."""
        memory = self.allocate(array.nbytes)
        if array.nbytes:
            call("cuMemcpyHtoD", memory.address, array.ctypes.data, array.nbytes)
        return memory

    def constant(self, array: Array) -> Memory:
        """Equal ones share a copy, as those of the programs for each shape of one function must."""
        digest = hashlib.sha256(arrays.as_bytes(array)).digest()
        if (memory := self._constants.get(digest)) is None:
            memory = self._constants[digest] = self.upload(array)
        return memory

    def table(self, words: Any) -> Memory:
        return self.upload(np.array(words, np.int64))

    def download(self, address: int, array: Array) -> Array:
        """Into a contiguous array, once all earlier work is done."""
        if array.nbytes:
            call("cuMemcpyDtoH", array.ctypes.data, address, array.nbytes)
        return array

    def wait(self) -> None:
        call("cuStreamSynchronize", LEGACY_STREAM)

    def load(self, kernel: DeviceKernel, gpu: gpus.GPU, opt_level: int) -> Function:
        """Shared by all who hold it, and unloaded after the last."""
        if (function := self._functions.get((kernel, gpu, opt_level))) is None:
            module = call("cuModuleLoadData", loader.object_code(kernel, kernel.ir, gpu, opt_level) + b"\0")
            function = Function(call("cuModuleGetFunction", module, SYMBOL.encode()))
            self.release_with(function, functools.partial(call, "cuModuleUnload", module))
            limit = driver.api().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call("cuFuncSetAttribute", function.handle, limit, kernel.shared_bytes)
            self._functions[kernel, gpu, opt_level] = function
        return function
