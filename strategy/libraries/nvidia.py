"""What cuBLAS and cuDNN share: how they are found, and how they are called."""

import ctypes
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ...core.errors import DeviceError, OutOfMemoryError, UnavailableError
from ...core.gpus import REMEDY
from ...runtime.cuda.device import Device
from .library import Binding, Library

_TYPES = {"p": ctypes.c_void_p, "i": ctypes.c_int, "l": ctypes.c_int64}  # p is a pointer and l is 64 bits


class Api:
    """`signatures` gives a letter for each parameter of each function. All of them return a status."""

    def __init__(self, title: str, signatures: Mapping[str, str], describe: str, optional: str = "") -> None:
        """The function named by `describe` gives the text for a status."""
        self._title, self._prefix = title, title.lower()
        self._signatures, self._describe, self._optional = signatures, describe, optional
        self.library = Library(
            self._prefix, REMEDY.replace("[cuda]", f"[{self._prefix}]"), self._places, self._bind
        )
        self._function = functools.cache(self._look_up)

    def _places(self) -> Iterator[str | Exception]:
        try:
            from cuda.pathfinder import load_nvidia_dynamic_lib

            yield str(load_nvidia_dynamic_lib(self._prefix).abs_path)
        except (ImportError, RuntimeError, OSError) as error:
            yield error
        yield f"lib{self._prefix}.so"

    def _bind(self, path: str, handle: ctypes.CDLL) -> Binding:
        symbols = {name: self._prefix + name for name in (*self._signatures, self._describe)}
        found = {name: symbol for name, symbol in symbols.items() if hasattr(handle, symbol)}
        if missing := symbols.keys() - found.keys() - {self._optional}:
            raise UnavailableError(f"{path} lacks {symbols[min(missing)]}")
        version = [ctypes.c_int(), ctypes.c_int()]
        for part, number in enumerate(version):
            if handle[found["GetProperty"]](part, ctypes.byref(number)):
                raise UnavailableError(f"{path} does not give its version")
        return Binding(path, f"{self._title} {version[0].value}.{version[1].value}", found, 64, handle)

    def summary(self, name: str) -> str:
        binding = self.library.if_open()
        return self._prefix + name + (f", {binding.title}" if binding else "")

    def _look_up(self, name: str) -> Callable[..., Any]:
        result = ctypes.c_char_p if name == self._describe else ctypes.c_int
        parameters = (_TYPES[letter] for letter in self._signatures.get(name, "i"))
        return ctypes.CFUNCTYPE(result, *parameters)(self.library.open().address(name))

    def call(self, name: str, *arguments: Any) -> None:
        if status := self._function(name)(*arguments):
            text = self._function(self._describe)(status).decode()
            kind = OutOfMemoryError if "ALLOC" in text else DeviceError
            raise kind(f"{self._prefix}{name} failed with {text}")

    def created(self, name: str) -> int | None:
        made = ctypes.c_void_p()
        self.call(name, ctypes.byref(made))
        return made.value

    def handle(self, device: Device, create: Callable[[], int | None]) -> int | None:
        if self not in device.kept:
            device.kept[self] = create()
        handle: int | None = device.kept[self]
        return handle
