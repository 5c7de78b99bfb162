"""Calls the driver. Nothing here is loaded until a GPU is needed."""

import functools
import importlib
import os
from typing import Any

from ...core.errors import DeviceError, OutOfMemoryError, UnavailableError
from ...core.gpus import REMEDY

_starters: set[int] = set()  # processes


@functools.cache
def api() -> Any:
    """NVIDIA's bindings, if there is a driver behind them."""
    try:
        bindings = importlib.import_module("cuda.bindings.driver")
    except ImportError as error:
        raise UnavailableError(f"the cuda-bindings package is missing or broken: {error}. {REMEDY}") from None
    try:
        bindings.cuDriverGetVersion()
    except RuntimeError as error:
        raise UnavailableError(
            f"no NVIDIA driver was found: libcuda.so.1 cannot be loaded ({error})"
        ) from None
    return bindings


def forked() -> bool:
    return bool(_starters) and os.getpid() not in _starters


def start() -> None:
    if forked():
        raise UnavailableError(
            "CUDA does not survive a fork, and this process's parent had used it. "
            "Start processes with the spawn or forkserver method"
        )
    if not _starters:
        (status,) = api().cuInit(0)
        if status:
            raise UnavailableError(f"no CUDA device can be used: the driver reports {status.name}")
        _starters.add(os.getpid())


def call(name: str, *arguments: Any) -> Any:
    """Gives the function's one result, if it has any."""
    found = getattr(api(), name)(*arguments)
    if status := found[0]:
        if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
            raise OutOfMemoryError(f"what {name} needs does not fit in the GPU's memory")
        raise DeviceError(f"{name} failed with {status.name}")
    return found[1] if len(found) > 1 else None
