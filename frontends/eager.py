"""Runs an op on arrays at once, through a graph of that one op."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ..core import arrays
from ..core.dtypes import Array
from ..core.packing import PackedWeights
from ..core.target import Target, TargetLike
from ..graph.ir import Graph
from ..graph.value import Value
from ..lowering import explaining, libraries
from ..lowering.dispatching import bind_sizes
from ..lowering.linker import Linker, check_cpu
from ..lowering.lists import Runner
from ..lowering.planner import Known, Planner, Situation
from ..runtime.dispatcher import Dispatcher
from ..runtime.program import Program
from ..schedules.problem import Kind
from ..strategy.explanation import Explanation
from .keys import unkeyed

Op = Callable[..., Value]


class _Slot:
    """Stands for an array among an op's arguments."""


ARRAY = _Slot()
OLD = _Slot()  # what `out` holds before the call


def entry(op: Op, target: TargetLike, *arguments: Any) -> Callable[..., Any]:
    """The native function for `op(*arguments)`. It takes an array for each `ARRAY`."""
    try:
        return _entry(op, target, *arguments)
    except TypeError:  # a dict for a target cannot be a key
        target = Target.parse(target)
    try:
        return _entry(op, target, *arguments)
    except TypeError:  # nor can an array among the options
        return _new_entry(op, target, *arguments)


def entry_with(weights: PackedWeights, op: Op, target: TargetLike, *arguments: Any) -> Callable[..., Any]:
    """For arguments that include packed weights. They keep the function, so that it does not keep them."""
    key = op, target if isinstance(target, str) else Target.parse(target), *arguments
    if key not in weights.kept:
        weights.kept.setdefault(key, _new_entry(op, target, *arguments))  # a route may rely on the first
    function: Callable[..., Any] = weights.kept[key]
    return function


def _new_entry(op: Op, target: TargetLike, *arguments: Any) -> Callable[..., Any]:
    parsed = Target.parse(target)
    dispatcher = OpDispatcher(op, parsed, [unkeyed(item) for item in arguments])
    if not parsed.cpu.is_gpu:
        return dispatcher.new_entry()
    from ..lowering import device_linker  # slow to import

    return device_linker.entry(
        dispatcher,
        parsed,
        lambda inputs, outputs: (dispatcher.check(inputs, outputs), _situation(inputs, outputs)),
        lambda plan, _: libraries.warn_of_unused(parsed, plan, whole_graph=False),
        updates=any(argument is OLD for argument in arguments),
        scalars=True,
    )


_entry = functools.lru_cache(maxsize=1024, typed=True)(_new_entry)


def runner(op: str, kinds: tuple[Kind, ...], target: TargetLike) -> Runner:
    """For lists of arrays."""
    return _runner(op, kinds, target if isinstance(target, str) else Target.parse(target))


@functools.lru_cache(maxsize=256)
def _runner(op: str, kinds: tuple[Kind, ...], target: TargetLike) -> Runner:
    return Runner(op, kinds, _linker(Target.parse(target)))


def explain(
    op: Op, target: TargetLike, arguments: Sequence[Any], operands: Sequence[Any], out: Any
) -> Explanation:
    inputs = [arrays.plain(arrays.view(operand, "an operand", anywhere=True)) for operand in operands]
    outputs = None if out is None else [arrays.writable_view(out, "out", anywhere=True)]
    planner = _planner(op, Target.parse(target), arguments, inputs, outputs)
    return explaining.explain_arrays(planner, _situation(inputs, outputs))


class OpDispatcher(Dispatcher):
    """A new shape runs on kernels for any size, so that one seen once pays for no compile."""

    def __init__(self, op: Op, target: Target, arguments: Sequence[Any]) -> None:
        check_cpu(target)
        super().__init__(_names(sum(argument is ARRAY for argument in arguments)), 1)
        self._op, self._target, self._arguments = op, target, arguments
        self._linker = _linker(target)

    def check(self, inputs: Sequence[Array], outputs: Sequence[Array] | None) -> Planner:
        return _planner(self._op, self._target, self._arguments, inputs, outputs)

    def results_apart(
        self, entry: Callable[..., Any], inputs: Sequence[Array], outputs: Sequence[Array]
    ) -> Sequence[Array]:
        if not any(argument is OLD for argument in self._arguments):
            return super().results_apart(entry, inputs, outputs)
        (output,) = outputs
        arrays.refuse_self_overlap(output, "the output")
        return [entry(*inputs, out=arrays.copy(output, output.dtype.newbyteorder("=")))]

    def build(self, inputs: Sequence[Array], outputs: Sequence[Array] | None, hot: bool) -> Program:
        planner = self.check(inputs, outputs)
        libraries.open_all(self._target)
        plan, program = self._linker.link(planner, _situation(inputs, outputs), hot)
        libraries.warn_of_unused(self._target, plan, whole_graph=False)
        return program


@functools.lru_cache(maxsize=16)
def _linker(target: Target) -> Linker:
    """All ops share one, and with it their loaded kernels and their arena."""
    return Linker(target, scalars=True)


def _names(count: int) -> list[str]:
    return ["abcd"[index] if count <= 4 else f"x{index}" for index in range(count)]


def _planner(
    op: Op, target: Target, arguments: Sequence[Any], inputs: Sequence[Array], outputs: Sequence[Array] | None
) -> Planner:
    graph = Graph()
    operands = (
        graph.input(name, x.shape, x.dtype) for name, x in zip(_names(len(inputs)), inputs, strict=True)
    )
    old = (
        graph.input("old", outputs[0].shape, outputs[0].dtype)
        if outputs and any(x is OLD for x in arguments)
        else None
    )

    def given(item: Any) -> Any:
        return (
            next(operands)
            if item is ARRAY
            else old
            if item is OLD
            else graph.constant(item)
            if type(item) is PackedWeights
            else item
        )

    graph.output("result", op(*map(given, arguments)))
    planner = Planner(graph, target, updates=None if old is None else "old")
    bind_sizes(planner, inputs, outputs)
    return planner


def _situation(inputs: Sequence[Array], outputs: Sequence[Array] | None) -> Situation:
    return Situation({}, Known.NOTHING, [array.strides for array in (*inputs, *(outputs or ()))])
