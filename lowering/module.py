"""A compiled graph."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..codegen import grid, machine
from ..codegen.grid import DeviceKernel
from ..codegen.kernel import Code
from ..core.dtypes import Array
from ..core.errors import ArgumentError, DTypeError, ShapeError, UnavailableError, unknown
from ..core.sizes import show
from ..core.target import Target, TargetLike
from ..graph.ir import Graph
from ..graph.value import Value
from ..runtime import loader
from ..runtime.dispatcher import Dispatcher
from ..runtime.program import Program
from ..strategy.explanation import Explanation
from . import device_linker, explaining, linker
from .planner import Known, Planner, Situation

_LEAST_RELEASED_BYTES = 65536  # smaller weights may be read in place by a chain


def compile(graph: Graph, target: TargetLike = "llvm", *, force: Mapping[str, str] | None = None) -> "Module":
    """Compiles a graph. `force` maps an op, or a node's name, to the implementation that must serve it."""
    return Module(Planner(graph, Target.parse(target), force))


class Module:
    """Call it as `module(*inputs, out=None)`, with inputs by position or by name.

    It gives an array for one output, and a tuple for several. Any number of threads may call it at once.
    """

    # The native entry sits in the slot, so that a call runs no Python at all.
    __slots__ = ("__call__", "__weakref__", "_kernels", "_planner")
    __call__: Callable[..., Any]

    def __init__(self, planner: Planner) -> None:
        target = planner.target
        self._planner, missing, on_gpu = planner, target.cpu.missing_here(), target.cpu.is_gpu
        if not on_gpu or (target.libs and device_linker.has_driver()):  # else the code can still be read
            explaining.open_libraries(target)
        dispatcher, kernels = GraphDispatcher(planner), dict[Code, None]()
        for number, (_, plan) in enumerate(explaining.likely_plans(planner, {})):
            if number == 0:
                explaining.warn_of_unused_libraries(target, plan, stacklevel=3)
            kernels |= dict.fromkeys(device_linker.kernels(plan) if on_gpu else linker.kernels(plan))
            if not missing and not on_gpu:
                dispatcher.linker.prepare(plan)
        self._kernels = list(kernels)
        if on_gpu:
            self.__call__ = device_linker.entry(dispatcher, target, dispatcher.situate)
            return
        if missing:
            for kernel in kernels:
                loader.object_code(kernel, kernel.ir, target.cpu, target.opt_level)
            self.__call__ = _refuse(f"a module for `{target}` cannot run here: {missing}")
            return
        if not planner.shares_products:  # then weights that were packed for one size are for all
            for storage in planner.constants.values():
                assert storage.constant
                storage.constant.release_source(_LEAST_RELEASED_BYTES)
        self.__call__ = dispatcher.new_entry()

    @property
    def target(self) -> Target:
        return self._planner.target

    def explain(self, /, **sizes: int) -> Explanation:
        """Every candidate for every node, and why it won or lost, at these values of the named sizes."""
        return explaining.explain_sizes(self._planner, sizes)

    def source(self, format: str = "llvm") -> str:
        """The generated code, as "llvm" or "asm". For a GPU the second is also "ptx", and is one module."""
        cpu, opt_level = self.target.cpu, self.target.opt_level
        if format not in (formats := ("llvm", "asm", *["ptx"] * cpu.is_gpu)):
            raise ArgumentError(unknown(f"source format for {self.target.kind}", format, formats))
        if cpu.is_gpu:
            ir = grid.together([kernel for kernel in self._kernels if isinstance(kernel, DeviceKernel)], cpu)
            return ir if format == "llvm" else machine.assembly(ir, cpu, opt_level)
        texts = (kernel.ir(cpu) for kernel in self._kernels)
        return "\n".join(
            texts if format == "llvm" else (machine.assembly(ir, cpu, opt_level) for ir in texts)
        )

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{name!r}: {value.dtype} {show(value.shape)}" for name, value in values.items())
            for values in (self._planner.inputs, self._planner.outputs)
        )
        return f"<Module ({inputs}) -> ({outputs}) for {self.target}>"


class GraphDispatcher(Dispatcher):
    def __init__(self, planner: Planner) -> None:
        super().__init__(list(planner.inputs), len(planner.outputs))
        self._planner, self.linker = planner, linker.Linker(planner.target)

    def check(self, inputs: Sequence[Array], outputs: Sequence[Array] | None) -> dict[str, int]:
        return bind_sizes(self._planner, inputs, outputs)

    def situate(self, inputs: Sequence[Array], outputs: Sequence[Array] | None) -> tuple[Planner, Situation]:
        # A forced row may need exact strides, and must not wait for them.
        known = Known.STRIDES if self._planner.forced else Known.GRAPH
        strides = [array.strides for array in (*inputs, *(outputs or ()))]
        return self._planner, Situation(self.check(inputs, outputs), known, strides)

    def build(self, inputs: Sequence[Array], outputs: Sequence[Array] | None, hot: bool) -> Program:
        return self.linker.link(*self.situate(inputs, outputs), hot)[1]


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


def _refuse(message: str) -> Callable[..., None]:
    def call(*_: object, **__: object) -> None:
        raise UnavailableError(message)

    return call
