"""The strategy table: the built-in rows, and those that users add."""

import functools
import importlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType

from ..codegen import machine
from ..core.dtypes import Array
from ..core.errors import ArgumentError, unknown
from ..core.target import LIBRARIES as BY_KIND
from ..core.target import Target
from ..runtime.dispatcher import forget_programs
from ..schedules.common.problem import Product
from . import generated
from .implementation import GENERATORS, Implementation, InPython
from .libraries.library import Library

LIBRARIES = tuple(name for names in BY_KIND.values() for name in names)
_OPEN_OPS = ("batch_matmul",)

_registered: list[Implementation] = []


@functools.cache
def _file(name: str) -> ModuleType:
    """Rows are imported when they are first wanted, so that a CPU's user never waits for a GPU's."""
    with machine.locked():  # a child forked in the middle of an import would inherit its lock
        return importlib.import_module(f".libraries.{name}" if name in LIBRARIES else f".{name}", __package__)


def library(name: str) -> Library:
    found: Library = _file(name).LIBRARY
    return found


def rows(kind: str) -> tuple[Implementation, ...]:
    """The table as it stands, for one kind of target."""
    files = (*map(_file, BY_KIND[kind]), generated if kind == "llvm" else _file("nvptx"))
    built_in = (row for file in files for row in file.ROWS)
    return (*built_in, *(row for row in _registered if row.kind == kind))


@dataclass(frozen=True)
class Registration:
    """Takes a registered row out again, by `remove()` or at the end of a `with` block."""

    row: Implementation

    def remove(self) -> None:
        if self.row in _registered:
            _registered.remove(self.row)
            forget_programs()

    def __enter__(self) -> Registration:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def register(
    name: str,
    function: Callable[[Array, Array, Array], object],
    *,
    priority: int = 25,
    rejects: Callable[[Product, Target], str | None] | None = None,
) -> Registration:
    """Adds an implementation of your own, named `batch_matmul.provider[.variant]`, to the table.

    `function(a, b, out)` must fill `out` with `a @ b`. The three arrays are transposed and broadcast
    already, and are valid only during the call. `rejects(problem, target)` gives a reason not to
    serve a node, or None. The default priority is above generated kernels and below libraries.
    """
    if not isinstance(name, str) or not re.fullmatch(r"\w+\.\w+(\.\w+)?", name):
        raise ArgumentError(f"an implementation is named op.provider or op.provider.variant, got {name!r}")
    if not callable(function) or not (rejects is None or callable(rejects)):
        raise ArgumentError(f"{name}: function and rejects must be callable")
    if not isinstance(priority, int):
        raise ArgumentError(f"{name}: the priority must be a whole number, got {priority!r}")
    summary = f"Python function {getattr(function, '__name__', type(function).__name__)}"
    row = Implementation(name, priority, rejects or (lambda *_: None), lambda *_: summary, InPython(function))
    if row.op not in _OPEN_OPS:
        raise ArgumentError(unknown("op", row.op, _OPEN_OPS))
    if row.provider in (*GENERATORS, *LIBRARIES):
        raise ArgumentError(f"{name}: the provider {row.provider!r} is built in. Choose a name of your own")
    if any(other.name == name for other in _registered):
        raise ArgumentError(f"{name} is already registered")
    _registered.append(row)
    forget_programs()
    return Registration(row)
