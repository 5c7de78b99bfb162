"""Runs an op on arrays at once, through a graph of that one op."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...core import arrays
from ...core.dtypes import Array, DType, widened
from ...core.packing import PackedWeights
from ...core.target import Target, TargetLike
from ...graph.ir import Graph
from ...graph.value import Parameter, Value
from ...lowering import libraries
from ...lowering.backends.linker import Linker, check_cpu
from ...lowering.backends.lists import Runner
from ...lowering.dispatching import bind_sizes
from ...lowering.inspection import explaining
from ...lowering.planning.planner import Bindings, Planner, Specialization
from ...runtime.dispatcher import Dispatcher
from ...runtime.program import Program
from ...schedules.common.problem import Kind
from ...strategy.explanation import Explanation
from ..tracing import numbers
from .keys import unkeyed

Op = Callable[..., Value]
_MOST_ENTRIES = 1024


class _Slot:
    """Stands for an array among an op's arguments."""


ARRAY = _Slot()
OLD = _Slot()  # what `out` holds before the call


@dataclass(frozen=True)
class NumberSlot:
    """Stands for a Python number, which is passed after the arrays as one of this dtype."""

    like: Any
    dtype: DType
    kind: type  # 0 and 0.0 are equal


_number_slots: dict[Hashable, dict[int, NumberSlot]] = {}


def number_slots(
    op: Op, arguments: Sequence[Any], operands: Sequence[Array], given: Mapping[int, Any]
) -> dict[int, NumberSlot]:
    """For the numbers that are `given` for some positions. The op's own rules say which dtype each takes."""
    likes = {index: numbers.representative(number) for index, number in given.items()}
    key = op, repr(arguments), repr(likes), *(operand.dtype for operand in operands)
    if (slots := _number_slots.get(key)) is not None:
        return slots
    graph, dtypes = Graph(), dict[int, DType]()

    def as_value(index: int, dtype: DType) -> Value:
        dtypes[index] = dtype
        return graph.input(f"number{index}", (), dtype)

    parameters = {
        index: Parameter(number, functools.partial(as_value, index)) for index, number in given.items()
    }
    _apply(graph, op, [parameters.get(index, item) for index, item in enumerate(arguments)], operands, None)
    slots = {}
    for index, like in likes.items():
        dtype = dtypes[index] if index in dtypes else np.asarray(like).dtype
        # Floats take any int, so then all ints share their programs.
        slots[index] = NumberSlot(like if widened(dtype).kind in "biu" else type(like)(), dtype, type(like))
    if len(_number_slots) >= _MOST_ENTRIES:
        _number_slots.clear()
    _number_slots[key] = slots
    return slots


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
    from ...lowering.backends import device_linker  # slow to import

    return device_linker.entry(
        dispatcher,
        parsed,
        lambda inputs, outputs: (dispatcher.check(inputs, outputs), _bindings(inputs, outputs)),
        lambda plan, _: libraries.warn_of_unused(parsed, plan, whole_graph=False),
        updates=any(argument is OLD for argument in arguments),
        scalars=True,
    )


_entry = functools.lru_cache(maxsize=_MOST_ENTRIES, typed=True)(_new_entry)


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
    return explaining.explain_arrays(planner, _bindings(inputs, outputs))


class OpDispatcher(Dispatcher):
    """A new shape runs on kernels for any size, so that one seen once pays for no compile."""

    def __init__(self, op: Op, target: Target, arguments: Sequence[Any]) -> None:
        check_cpu(target)
        super().__init__(_names(sum(x is ARRAY or type(x) is NumberSlot for x in arguments)), 1)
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
        plan, program = self._linker.link(planner, _bindings(inputs, outputs), hot)
        libraries.warn_of_unused(self._target, plan, whole_graph=False)
        return program


@functools.lru_cache(maxsize=16)
def _linker(target: Target) -> Linker:
    """All ops share one, and with it their loaded kernels."""
    return Linker(target, scalars=True)


def _names(count: int) -> list[str]:
    return ["abcd"[index] if count <= 4 else f"x{index}" for index in range(count)]


def _planner(
    op: Op, target: Target, arguments: Sequence[Any], inputs: Sequence[Array], outputs: Sequence[Array] | None
) -> Planner:
    graph = Graph()
    updates = any(item is OLD for item in arguments)
    graph.output("result", _apply(graph, op, arguments, inputs, outputs[0] if outputs and updates else None))
    planner = Planner(graph, target, updates="old" if "old" in graph.inputs else None)
    bind_sizes(planner, inputs, outputs)
    return planner


def _apply(
    graph: Graph, op: Op, arguments: Sequence[Any], inputs: Sequence[Array], old: Array | None
) -> Value:
    values = [
        graph.input(name, x.shape, x.dtype) for name, x in zip(_names(len(inputs)), inputs, strict=True)
    ]
    count = sum(item is ARRAY for item in arguments)
    operands, scalars = iter(values[:count]), iter(values[count:])

    def given(item: Any) -> Any:
        if item is ARRAY:
            return next(operands)
        if item is OLD:
            return None if old is None else graph.input("old", old.shape, old.dtype)
        if type(item) is NumberSlot:
            return Parameter(item.like, next(scalars).astype)
        return graph.constant(item) if type(item) is PackedWeights else item

    return op(*map(given, arguments))


def _bindings(inputs: Sequence[Array], outputs: Sequence[Array] | None) -> Bindings:
    return Bindings({}, Specialization.NOTHING, [array.strides for array in (*inputs, *(outputs or ()))])
