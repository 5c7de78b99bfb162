"""The strategy table: the built-in rows, and those that users add."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from ..core.dtypes import Array
from ..core.errors import ArgumentError, unknown
from ..core.target import LIBRARIES as LIBRARY_NAMES
from ..core.target import Target
from ..runtime.dispatcher import forget_programs
from ..schedules.problem import Product
from . import generated, nvptx
from .libraries import cblas, cublas, cudnn, mkl
from .libraries.library import Library
from .row import GENERATORS, InPython, Row

_LIBRARY_FILES = (mkl, cblas, cublas, cudnn)
LIBRARIES: dict[str, Library] = {file.LIBRARY.name: file.LIBRARY for file in _LIBRARY_FILES}
_OUR_PROVIDERS = {*GENERATORS, *(name for names in LIBRARY_NAMES.values() for name in names)}
_OPEN_OPS = ("batch_matmul",)

_rows: list[Row] = [row for file in (*_LIBRARY_FILES, generated, nvptx) for row in file.ROWS]


def rows() -> tuple[Row, ...]:
    """The table as it stands."""
    return tuple(_rows)


@dataclass(frozen=True)
class Registration:
    """Takes a registered row out again, by `remove()` or at the end of a `with` block."""

    row: Row

    def remove(self) -> None:
        if self.row in _rows:
            _rows.remove(self.row)
            forget_programs()

    def __enter__(self) -> "Registration":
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
    row = Row(name, priority, rejects or (lambda *_: None), lambda *_: summary, InPython(function))
    if row.op not in _OPEN_OPS:
        raise ArgumentError(unknown("op", row.op, _OPEN_OPS))
    if row.provider in _OUR_PROVIDERS:
        raise ArgumentError(f"{name}: the provider {row.provider!r} is built in. Choose a name of your own")
    if any(other.name == name for other in _rows):
        raise ArgumentError(f"{name} is already registered")
    _rows.append(row)
    forget_programs()
    return Registration(row)
