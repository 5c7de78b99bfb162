"""A compiled graph."""

import io
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..codegen import grid, machine
from ..codegen.grid import DeviceKernel
from ..codegen.kernel import Code
from ..core.errors import ArgumentError, UnavailableError, unknown
from ..core.sizes import show
from ..core.target import Target, TargetLike
from ..graph.ir import Graph
from ..graph.value import Value
from ..runtime import loader
from ..strategy.explanation import Explanation
from . import libraries, saving
from .backends import linker
from .dispatching import GraphDispatcher
from .inspection import explaining
from .planning import warm_up
from .planning.planner import Planner

if TYPE_CHECKING:
    from .inspection.profiling import Profile

DEFAULT_BUDGET = 50.0


def compile(
    graph: Graph,
    target: TargetLike = "llvm",
    *,
    force: Mapping[str, str] | None = None,
    tune: bool | Mapping[str, int] | Sequence[Mapping[str, int]] = False,
    budget: float = DEFAULT_BUDGET,
) -> Module:
    """Compiles a graph. `force` maps an op, or a node's name, to the implementation that must serve it.

    With `tune`, the other nodes' candidates are timed, for up to `budget` seconds, and the fastest win.
    It may be the values of the named sizes to time them at, or a list of those.
    """
    return Module(planned(graph, Target.parse(target), force, tune, budget))


def planned(
    graph: Graph, target: Target, force: Mapping[str, str] | None, tune: Any, budget: float
) -> Planner:
    planner = Planner(graph, target, force)
    if tune is not False:
        from . import tuning  # slow to import

        tuning.tune(planner, tune, budget)
    return planner


def load(path: str | os.PathLike[str], target: TargetLike | None = None) -> Module:
    """A module that was saved, compiled for its own target or for this one."""
    return Module(saving.load(path, target))


def _unpickle(data: bytes) -> Module:
    return Module(saving.read(data, "a pickled module", None))


class Module:
    """Call it as `module(*inputs, out=None)`, with inputs by position or by name.

    It gives an array for one output, and a tuple for several. Any number of threads may call it at once.
    """

    # The native entry sits in the slot, so that a call runs no Python at all.
    __slots__ = ("__call__", "__weakref__", "_dispatcher", "_kernels", "_planner")
    __call__: Callable[..., Any]

    def __init__(self, planner: Planner) -> None:
        target, dispatcher, kernels = planner.target, GraphDispatcher(planner), dict[Code, None]()
        missing, on_gpu = target.cpu.missing_here(), target.cpu.is_gpu
        if on_gpu:
            from .backends import device_linker  # slow to import
        if not on_gpu or (target.libs and device_linker.has_driver()):  # else the code can still be read
            libraries.open_all(target)
        for number, (_, plan) in enumerate(warm_up.likely_plans(planner, {})):
            if number == 0:
                libraries.warn_of_unused(target, plan)
            kernels |= dict.fromkeys(device_linker.kernels(plan, target) if on_gpu else linker.kernels(plan))
            if not missing and not on_gpu:
                dispatcher.linker.prepare(plan)
        self._planner, self._dispatcher, self._kernels = planner, dispatcher, list(kernels)
        with machine.locked():  # another module may share them
            for constant in planner.all_constants():
                constant.release_source()
        if missing:
            for kernel in kernels:
                loader.object_code(kernel, kernel.ir, target.cpu, target.opt_level)
            self.__call__ = _refuse(f"a module for `{target}` cannot run here: {missing}")
            return
        self.__call__ = dispatcher.entry()

    @property
    def target(self) -> Target:
        return self._planner.target

    @property
    def inputs(self) -> dict[str, tuple[tuple[int | str, ...], str]]:
        """The shape and dtype of each, by name."""
        return _described(self._planner.inputs)

    @property
    def outputs(self) -> dict[str, tuple[tuple[int | str, ...], str]]:
        return _described(self._planner.outputs)

    def explain(self, /, **sizes: int) -> Explanation:
        """Every candidate for every node, and why it won or lost, at these values of the named sizes."""
        return explaining.explain_sizes(self._planner, sizes)

    def profile(self, /, *inputs: Any, **named: Any) -> Profile:
        """The time of each step, once calls with these arrays are steady."""
        from .inspection import profiling

        if self.target.cpu.missing_here():
            self()
        return profiling.profile(self._dispatcher, inputs, named)

    def source(self, format: str = "llvm") -> str:
        """The generated code, as "llvm" or "asm". For a GPU the second is also "ptx", and is one module."""
        cpu, opt_level = self.target.cpu, self.target.opt_level
        if format not in (formats := ("llvm", "asm", *["ptx"] * cpu.is_gpu)):
            raise ArgumentError(unknown(f"source format for {self.target.kind}", format, formats))
        if cpu.is_gpu:
            texts = [grid.together([x for x in self._kernels if isinstance(x, DeviceKernel)], cpu)]
        else:
            texts = [kernel.ir(cpu) for kernel in self._kernels]
        return "\n".join(texts if format == "llvm" else (machine.assembly(x, cpu, opt_level) for x in texts))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes its graph, weights, target and choices as one file. A failure leaves any old one whole."""
        saving.save(self._planner, path)

    def __reduce__(self) -> tuple[Any, ...]:
        saving.write(self._planner, file := io.BytesIO())
        return _unpickle, (file.getvalue(),)

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{name!r}: {dtype} {show(shape)}" for name, (shape, dtype) in values.items())
            for values in (self.inputs, self.outputs)
        )
        return f"<Module ({inputs}) -> ({outputs}) for {self.target}>"


def _described(values: Mapping[str, Value]) -> dict[str, tuple[tuple[int | str, ...], str]]:
    """A named size is just its text."""
    return {
        name: (tuple(size if isinstance(size, int) else str(size) for size in value.shape), value.dtype.name)
        for name, value in values.items()
    }


def _refuse(message: str) -> Callable[..., None]:
    def call(*_: object, **__: object) -> None:
        raise UnavailableError(message)

    return call
