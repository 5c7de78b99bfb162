"""Finding and opening an outside library."""

import ctypes
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from ...codegen import machine
from ...core.errors import UnavailableError
from . import mkl_layers


@dataclass(frozen=True)
class Binding:
    """An open library."""

    path: str
    title: str  # with its version
    symbols: Mapping[str, str]  # what it calls each routine that we use
    integer_bits: int
    handle: ctypes.CDLL
    is_exact: Callable[[str], bool] = lambda _: True  # whether a routine can be trusted on this CPU

    def address(self, routine: str) -> int:
        return ctypes.cast(self.handle[self.symbols[routine]], ctypes.c_void_p).value or 0


@dataclass
class Library:
    name: str
    remedy: str  # how to install it
    places: Callable[[], Iterable[str | Exception]]  # where it may be, best first, or why a search failed
    bind: Callable[[str, ctypes.CDLL], Binding]  # raises UnavailableError if routines are missing
    _open: dict[str, Binding] = field(default_factory=dict)

    @property
    def variable(self) -> str:
        return f"STRATAGEMM_{self.name.upper()}_PATH"

    def if_open(self) -> Binding | None:
        return self._open.get(os.environ.get(self.variable, ""))

    def open(self) -> Binding:
        """The library that the user's variable names, or else the first that can be found."""
        chosen = os.environ.get(self.variable, "")
        if chosen not in self._open:
            with machine.locked():
                self._open[chosen] = self._open.get(chosen) or self._search(chosen)
        return self._open[chosen]

    @machine.exclusive  # a child forked in the middle of this would inherit the loader's locks
    def _search(self, chosen: str) -> Binding:
        failures = []
        for path in [os.path.expanduser(chosen)] if chosen else self.places():
            if isinstance(path, Exception):
                failures.append(str(path))
                continue
            try:
                # Symbols are taken from this handle alone: another BLAS may export the same names.
                return self.bind(path, _loaded(path))
            except (OSError, UnavailableError) as error:
                failures.append(str(error))
        if chosen:
            raise UnavailableError(
                f"{self.name} was not found at {self.variable}: {failures[0]}. {self.remedy}"
            )
        tried = "".join(f"\n  {failure}" for failure in failures)
        raise UnavailableError(
            f"{self.name} was not found. {self.remedy}, or set {self.variable} to its file. Tried:{tried}"
        )


def _loaded(path: str) -> ctypes.CDLL:
    if (
        os.path.basename(path).startswith(mkl_layers.DISPATCHER) and sys.platform == "linux"
    ):  # it may be the CBLAS too
        return mkl_layers.load(path)
    return ctypes.CDLL(path, ctypes.RTLD_LOCAL)
