"""The driver's C API, for one GPU with two multiprocessors."""

import collections
import ctypes
import itertools
import threading

import numpy as np

from stratagemm.runtime import loader

from . import machine, native
from .native import put, read, require

INVALID_VALUE, OUT_OF_MEMORY, INVALID_DEVICE, NO_CONTEXT, INVALID_HANDLE, WHILE_CAPTURING = (
    1,
    2,
    101,
    201,
    400,
    900,
)
BYTES, LEGACY_STREAM = 2**30, 1


class GPU:
    def __init__(self):
        self.capability, self.start_status = 89, 0
        self.calls, self.allocations, self.sources = collections.Counter(), {}, {}
        self.rewrite = lambda ir: ir  # lets a test break kernels
        self._numbers, self._handles = itertools.cycle(range(machine.SHARED + 1, 2**15)), itertools.count(16)
        self._objects, self._capturing, self._thread, self._fault = {}, {}, threading.local(), 0

    def install(self, folder):
        """From here on, this process has a driver."""
        object_code = loader.object_code

        def remembering(description, ir, cpu, opt_level):
            code = object_code(description, ir, cpu, opt_level)
            if cpu.is_gpu:
                self.sources[code] = ir(cpu)
            return code

        def find(name, address, *_):
            name = ctypes.string_at(name).decode()
            put(address, native.callback(_LETTERS[name], self._entry(name)) if name in _LETTERS else 0)

        loader.object_code = remembering
        ctypes.CDLL(native.library(folder, "libcuda.so.1", {"cuGetProcAddress_v2": ("llill", find)}))

    def _entry(self, name):
        def entry(*arguments):
            self.calls[name] += 1
            needs_context = not name.startswith(("cuInit", "cuDriver", "cuDevice", "cuCtxPush"))
            require(not needs_context or getattr(self._thread, "depth", 0), NO_CONTEXT)
            require(not self._capturing or name in ("cuLaunchKernel", "cuStreamEndCapture"), WHILE_CAPTURING)
            return getattr(self, name)(*arguments)

        return entry

    def _new(self, address, thing):
        self._objects[handle := next(self._handles)] = thing
        put(address, handle)

    def _destroy(self, handle):
        require(self._objects.pop(handle, None) is not None, INVALID_HANDLE)

    def allocate(self, size):
        """Poisoned."""
        require(size > 0, INVALID_VALUE)
        require(size + sum(x.size for x in self.allocations.values()) <= BYTES, OUT_OF_MEMORY)
        number, memory = (
            next(n for n in self._numbers if n not in self.allocations),
            np.full(size + 256, 0xFF, "u1"),
        )
        memory = self.allocations[number] = memory[-memory.ctypes.data % 256 :][:size]
        machine.spans[number] = memory.ctypes.data, memory.ctypes.data + size
        return number << machine.SHIFT | memory.ctypes.data

    def memory(self, address, dtype, count):
        number, start = divmod(address, 1 << machine.SHIFT)
        low, high = machine.spans[number]
        require(low <= start <= high - count * np.dtype(dtype).itemsize, machine.OUT_OF_BOUNDS)
        return read(start, dtype, count)

    def enqueue(self, stream, work):
        if stream in self._capturing:
            self._capturing[stream].append(work)
        else:
            require(stream == LEGACY_STREAM, INVALID_HANDLE)
            self._fault = work() or self._fault

    def cuInit(self, flags):
        return self.start_status

    def cuDriverGetVersion(self, address):
        put(address, 13000, ctypes.c_int)

    def cuDeviceGet(self, address, number):
        require(number == 0, INVALID_DEVICE)
        put(address, 0, ctypes.c_int)

    def cuDeviceGetAttribute(self, address, attribute, device):
        put(address, {16: 2, 75: self.capability // 10, 76: self.capability % 10}[attribute], ctypes.c_int)

    def cuDeviceGetName(self, address, size, device):
        ctypes.memmove(address, b"Simulated GPU\0", 14)

    def cuDeviceTotalMem(self, address, device):
        put(address, BYTES)

    def cuDevicePrimaryCtxRetain(self, address, device):
        self._new(address, "context")

    def cuCtxPushCurrent(self, context):
        self._thread.depth = getattr(self._thread, "depth", 0) + 1

    def cuCtxPopCurrent(self, address):
        self._thread.depth -= 1

    def cuCtxSynchronize(self, *_):
        fault, self._fault = self._fault, 0
        return fault

    cuStreamSynchronize = cuCtxSynchronize

    def cuMemAlloc(self, address, size):
        put(address, self.allocate(size))

    def cuMemFree(self, address):
        require(self.allocations.pop(address >> machine.SHIFT, None) is not None, INVALID_VALUE)
        machine.spans[address >> machine.SHIFT] = 0

    def cuMemcpyHtoD(self, target, source, size):
        self.memory(target, "u1", size)[:] = read(source, "u1", size)

    def cuMemcpyDtoH(self, target, source, size):
        read(target, "u1", size)[:] = self.memory(source, "u1", size)

    def cuMemcpyDtoD(self, target, source, size):
        self.memory(target, "u1", size)[:] = self.memory(source, "u1", size)

    def cuMemsetD8(self, target, byte, size):
        self.memory(target, "u1", size)[:] = byte & 255

    def cuModuleLoadData(self, address, image):
        self._new(address, machine.Kernel(self.rewrite(self.sources.pop(ctypes.string_at(image)))))

    def cuModuleGetFunction(self, address, module, name):
        require(ctypes.string_at(name) == b"kernel", 500)
        put(address, module)

    def cuFuncSetAttribute(self, function, attribute, value):
        require(attribute == 8 and value <= 99 * 1024, INVALID_VALUE)  # the most that sm_86 gives a block
        self._objects[function].most_shared = value

    def cuLaunchKernel(self, function, blocks, *rest):
        *shape, stream, parameters, extra = rest
        self.enqueue(stream, self._work(function, blocks, *shape, parameters, extra))

    def cuGraphCreate(self, address, flags):
        self._new(address, [])

    def cuGraphAddKernelNode(self, address, graph, after, count, node):
        nodes = self._objects[graph]
        require([*read(after, "i8", count)] == [len(nodes)] if nodes else not count, INVALID_VALUE)
        function, _, _, _, _, parameters, extra = read(node, "i8", 7).tolist()
        nodes.append(self._work(function, *read(node + 8, "i4", 7).tolist(), parameters, extra))
        put(address, len(nodes))

    def _work(self, function, blocks, *rest):
        *ones, threads, block_y, block_z, shared, parameters, extra = rest
        kernel = self._objects[function]
        fits = (
            0 < threads <= kernel.most_threads and shared <= kernel.most_shared and kernel.parameters <= 512
        )
        require(blocks > 0 and {*ones, block_y, block_z} == {1} and fits and not extra, INVALID_VALUE)
        words = np.array([read(int(x), "i8", 1)[0] for x in read(parameters, "i8", kernel.parameters)])
        return lambda: self._objects[function].run(blocks, threads, shared, words)

    def cuStreamCreate(self, address, flags):
        self._new(address, "stream")

    def cuStreamBeginCapture(self, stream, mode):
        require(self._objects.get(stream) == "stream", INVALID_HANDLE)
        self._capturing[stream] = []

    def cuStreamEndCapture(self, stream, address):
        self._new(address, self._capturing.pop(stream))

    def cuGraphInstantiateWithFlags(self, address, graph, flags):
        self._new(address, self._objects[graph])

    def cuGraphLaunch(self, graph, stream):
        for work in self._objects[graph]:
            self.enqueue(stream, work)

    cuModuleUnload = cuGraphDestroy = cuGraphExecDestroy = _destroy


_LETTERS = {
    "cuInit": "i",
    "cuCtxSynchronize": "",
    "cuDeviceGetAttribute": "lii",
    "cuDeviceGetName": "lii",
    "cuFuncSetAttribute": "lii",
    "cuMemsetD8": "lil",
    "cuGraphCreate": "li",
    "cuGraphAddKernelNode": "lllll",
    "cuLaunchKernel": "liiiiiiilll",
    **dict.fromkeys(
        ("cuDriverGetVersion", "cuCtxPushCurrent", "cuCtxPopCurrent", "cuStreamSynchronize"), "l"
    ),
    **dict.fromkeys(("cuMemFree", "cuModuleUnload", "cuGraphDestroy", "cuGraphExecDestroy"), "l"),
    **dict.fromkeys(("cuDeviceGet", "cuDeviceTotalMem", "cuDevicePrimaryCtxRetain"), "li"),
    **dict.fromkeys(("cuStreamCreate", "cuStreamBeginCapture"), "li"),
    **dict.fromkeys(("cuMemAlloc", "cuModuleLoadData", "cuStreamEndCapture", "cuGraphLaunch"), "ll"),
    **dict.fromkeys(("cuMemcpyHtoD", "cuMemcpyDtoH", "cuMemcpyDtoD", "cuModuleGetFunction"), "lll"),
    "cuGraphInstantiateWithFlags": "lll",
}
