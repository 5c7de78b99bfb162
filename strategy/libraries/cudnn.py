"""cuDNN's softmax. It is given C-ordered tensors, and no formulas."""

import functools
from collections.abc import Sequence

import numpy as np

from ...core.dtypes import FLOAT32, FLOAT64
from ...runtime.cuda.device import Device
from ...runtime.cuda.program import Enqueue, LibraryCall
from ...schedules.common.problem import Lines, count
from ..implementation import LIBRARY_PRIORITY, Implementation, OnDevice
from .nvidia import Api

_SIGNATURES = {
    "GetProperty": "ip",
    "Create": "p",
    "SetStream": "pp",
    "CreateTensorDescriptor": "p",
    "SetTensor4dDescriptor": "piiiiii",
    "DestroyTensorDescriptor": "p",
    "SoftmaxForward": "piipppppp",
}
API = Api("cuDNN", _SIGNATURES, "GetErrorString")
LIBRARY = API.library
_TYPES = {FLOAT32: 0, FLOAT64: 1}
_NCHW, _ACCURATE, _ALONG_CHANNELS = 0, 1, 1


def _rejects(problem: Lines) -> str | None:
    if problem.setting != "nan":
        return "this softmax gives zeros for a line that is all masked"
    if count(problem.axes) * problem.lines * problem.length >= 2**31:
        return "it takes fewer than 2**31 elements"
    return None


def _bind(problem: Lines, device: Device, addresses: Sequence[int]) -> Enqueue:
    dtype, inner = problem.operands[-1].dtype, 1 if problem.along else problem.lines
    handle, tensor = API.handle(device, lambda: API.created("Create")), API.created("CreateTensorDescriptor")
    factors, (source, target) = np.array([1, 0], dtype), addresses

    def enqueue(stream: int) -> None:
        one, zero = factors.ctypes.data, factors[1:].ctypes.data
        API.call("SetStream", handle, stream)
        API.call(
            "SoftmaxForward", handle, _ACCURATE, _ALONG_CHANNELS, one, tensor, source, zero, tensor, target
        )

    device.release_with(enqueue, functools.partial(API.call, "DestroyTensorDescriptor", tensor))
    outer = count(problem.axes) * problem.lines // inner
    API.call("SetTensor4dDescriptor", tensor, _NCHW, _TYPES[dtype], outer, problem.length, inner, 1)
    return enqueue


ROWS = (
    Implementation(
        "softmax.cudnn",
        LIBRARY_PRIORITY,
        lambda problem, _: _rejects(problem),
        lambda *_: API.summary("SoftmaxForward"),
        OnDevice(lambda problem, _: LibraryCall(functools.partial(_bind, problem), (0, 1))),
        "cuda",
    ),
)
