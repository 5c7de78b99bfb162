"""The function that runs a planner's graph: it checks each call's arrays, and makes a program for them."""

from collections.abc import Callable, Sequence
from typing import Any

from ..core.dtypes import Array
from ..core.errors import DTypeError, ShapeError
from ..core.sizes import show
from ..graph.value import Value
from ..runtime.dispatcher import Dispatcher
from ..runtime.program import Program
from .backends import linker
from .planning.planner import Bindings, Planner, Specialization


class GraphDispatcher(Dispatcher):
    """If it is `steady`, it compiles exact kernels at once, without waiting to see that they are worth it."""

    def __init__(self, planner: Planner, steady: bool = False) -> None:
        super().__init__(list(planner.inputs), len(planner.outputs))
        self.planner, self.linker, self._steady = planner, linker.Linker(planner.target), steady

    def entry(self) -> Callable[..., Any]:
        if not self.planner.target.cpu.is_gpu:
            return self.new_entry()
        from .backends import device_linker  # slow to import

        return device_linker.entry(self, self.planner.target, self.bind_call)

    def check(self, inputs: Sequence[Array], outputs: Sequence[Array] | None) -> dict[str, int]:
        return bind_sizes(self.planner, inputs, outputs)

    def bind_call(self, inputs: Sequence[Array], outputs: Sequence[Array] | None) -> tuple[Planner, Bindings]:
        # A forced row may need exact strides, and must not wait for them.
        known = Specialization.STRIDES if self.planner.forced else Specialization.GRAPH
        strides = [array.strides for array in (*inputs, *(outputs or ()))]
        return self.planner, Bindings(self.check(inputs, outputs), known, strides)

    def build(self, inputs: Sequence[Array], outputs: Sequence[Array] | None, hot: bool) -> Program:
        return self.linker.link(*self.bind_call(inputs, outputs), hot or self._steady)[1]


def bind_sizes(planner: Planner, inputs: Sequence[Array], outputs: Sequence[Array] | None) -> dict[str, int]:
    """The value of each named size, from arrays that must fit the graph."""
    sizes: dict[str, int] = {}
    for (name, value), array in zip(planner.inputs.items(), inputs, strict=True):
        _match(f"input {name!r}", value, array, sizes)
    for (name, value), array in zip(planner.outputs.items(), outputs or (), strict=False):
        _match("out" if len(planner.outputs) == 1 else f"out for {name!r}", value, array, sizes, known=True)
    return sizes


def _match(what: str, value: Value, array: Array, sizes: dict[str, int], known: bool = False) -> None:
    if array.dtype not in (value.dtype, value.dtype.newbyteorder()):
        raise DTypeError(f"{what} must be {value.dtype}, got {array.dtype}")
    expected = [
        size if isinstance(size, int) else size.value(sizes) if known else sizes.setdefault(str(size), actual)
        for size, actual in zip(value.shape, array.shape, strict=False)
    ]
    if array.ndim != value.ndim or tuple(expected) != array.shape:
        clashes = [
            f", where {size} = {wanted}"
            for size, wanted, actual in zip(value.shape, expected, array.shape, strict=False)
            if isinstance(size, str) and wanted != actual
        ]
        raise ShapeError(
            f"{what} must have shape {show(value.shape)}{''.join(clashes)}, got {show(array.shape)}"
        )
