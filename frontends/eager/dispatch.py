"""What every operator does with its arguments: add a node, run at once, or explain."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...core import arrays
from ...core.errors import ArgumentError, DTypeError, ShapeError
from ...core.packing import PackedWeights
from ...core.sizes import show
from ...core.target import Target, TargetLike
from ...graph.ir import Graph
from ...graph.ops import pointwise
from ...graph.value import Parameter, Value
from ...lowering.inspection.explaining import explain_sizes
from ...lowering.planning.planner import Planner
from ...strategy.explanation import Explanation
from ..tracing import numbers, tracers
from . import entries
from .call_cache import Call, Routing, plain
from .keys import keyed

DEFAULT_TARGET = "llvm"


@dataclass(frozen=True)
class Asking:
    """Given as an operator's target, it has the operator explain itself instead of running."""

    target: TargetLike


@dataclass(frozen=True)
class Weak:
    """A Python number among the operands, which takes the dtype of the others."""

    number: Any


class Scalar(Weak):
    """One that is passed at run time, so that a new value needs no new plan."""


def weak(operands: Sequence[Any], exponent: int | None = None) -> list[Any]:
    """With their Python numbers marked, unless there is nothing else. `exponent` is the position of one."""
    are_numbers = [pointwise.is_number(numbers.peek(operand)) for operand in operands]
    if all(is_number or x is None for is_number, x in zip(are_numbers, operands, strict=True)):
        are_numbers[0] = False
    return [
        x if not is_number else Scalar(x) if numbers.is_parameter(x, index == exponent) else Weak(x)
        for index, (x, is_number) in enumerate(zip(operands, are_numbers, strict=True))
    ]


def parsed(target: Any) -> Target:
    return Target.parse(target.target if isinstance(target, Asking) else target)


def needed(operand: Any) -> Any:
    """For an operand that may not be left out."""
    if operand is None:
        raise ArgumentError("an operand is None")
    return operand


def gpu_target(target: Any) -> Target | None:
    """The target, if it is for a GPU."""
    return found if target is not DEFAULT_TARGET and (found := parsed(target)).cpu.is_gpu else None


def scalar(option: Any, least: float | None = None) -> Any:
    """Marks an option that its op can take at run time, if it is a real number from `least` up."""
    if isinstance(option, np.floating):
        option = numbers.apply(float, option)
    is_valid = type(numbers.peek(option)) in (int, float) and (least is None or option >= least)
    return Scalar(option) if is_valid and numbers.is_parameter(option) else option


def call(op: entries.Op, operands: Sequence[Any], options: Sequence[Any], out: Any, target: Any) -> Any:
    """`op(*operands, *options)`. An operand of None stays None, and one that is `Weak` stays a number."""
    needed(operands[0])
    graph = graph_of((*operands, *options, out))
    if graph is None:
        return _carry_out(op, operands, options, out, target)
    is_traced = isinstance(graph, tracers.Trace)
    refuse_running_options(None if is_traced else out, target)
    values = (_in_graph(x) if x is None or isinstance(x, Weak) else graph.lift(x) for x in operands)
    if not is_traced:
        return op(*values, *map(_in_graph, options))
    tracer = tracers.Tracer.of(op(*values, *(_traced_option(graph, option) for option in options)))
    return tracer if out is None else _store(out, tracer)


def update(op: entries.Op, operands: Sequence[Any], output: Any, options: Sequence[Any], target: Any) -> Any:
    """`op(*operands, output, *options)`, where an array for the output gets the result in place."""
    graph = graph_of((*operands, output))
    if output is None or graph is not None:
        in_place = isinstance(graph, tracers.Trace) and not getattr(output, "immutable", False)
        return call(op, (*operands, output), options, output if in_place else None, target)
    arrays.writable_view(output, "the output", anywhere=True)
    return _carry_out(op, operands, (entries.OLD, *options), output, target)


def graph_of(things: Sequence[Any]) -> Graph | None:
    for thing in things:
        found = thing.number if isinstance(thing, Weak) else thing
        if type(found) is Value or tracers.is_traced(found):
            graph: Graph = found.graph
            return graph
    return None


def _in_graph(thing: Any) -> Any:
    if type(thing) is Scalar:
        return tracers.unwrapped(thing.number)
    return numbers.settled(thing.number if type(thing) is Weak else thing)


def _traced_option(graph: Graph, option: Any) -> Any:
    """A scalar is an operand even while it is a constant, so that traces that differ in it share a module."""
    if type(option) is not Scalar or numbers.is_stand_in(option.number):
        return _in_graph(option)
    return Parameter(option.number, functools.partial(pointwise.number, graph, option.number))


def _store(out: Any, result: tracers.Tracer) -> Any:
    if type(out) is tracers.Tracer and (out.shape, out.dtype) != (result.shape, result.dtype):
        kind = ShapeError if out.dtype == result.dtype else DTypeError
        raise kind(f"out must be {result.dtype} {show(result.shape)}, got {out.dtype} {show(out.shape)}")
    return tracers.store(out, result, "an operator")


def _carry_out(op: entries.Op, operands: Sequence[Any], options: Sequence[Any], out: Any, target: Any) -> Any:
    weights = operands[1] if len(operands) > 1 and type(operands[1]) is PackedWeights else None
    arguments: list[Any] = []
    given = []
    for position, operand in enumerate(operands):
        is_array = not (operand is None or isinstance(operand, Weak) or (weights and position == 1))
        arguments.append(entries.ARRAY if is_array else operand)
        if is_array:
            is_number = numbers.is_stand_in(operand) or numbers.can_change(operand)
            given.append(numbers.apply(np.asarray, operand) if is_number else operand)
    arguments += options
    scalars = {} if weights else {index: x.number for index, x in enumerate(arguments) if type(x) is Scalar}
    arguments = [None if index in scalars else _in_graph(x) for index, x in enumerate(arguments)]
    if scalars:
        given = _with_scalars(op, arguments, given, scalars)

    if isinstance(target, Asking):
        return entries.explain(op, target.target, arguments, given, out)
    find = functools.partial(entries.entry_with, weights) if weights else entries.entry
    if isinstance(target, Routing):
        return Call(find(op, target.target, *map(keyed, arguments)), given, out, bool(scalars))
    return find(op, target, *map(keyed, arguments))(*given, out=out)


def _with_scalars(
    op: entries.Op, arguments: list[Any], given: list[Any], scalars: dict[int, Any]
) -> list[Any]:
    """The arrays, and then each number as an array of the dtype that it takes. Fills in their arguments."""
    operands = [arrays.view(numbers.peek(x), "an operand", anywhere=True) for x in given]
    values = {index: numbers.peek(number) for index, number in scalars.items()}
    slots = entries.number_slots(op, arguments, operands, values)
    for index, slot in slots.items():
        arguments[index] = slot
    return [*given, *(numbers.apply(np.array, scalars[index], slot.dtype) for index, slot in slots.items())]


def refuse_running_options(out: Any, target: Any) -> None:
    if out is not None or target != DEFAULT_TARGET:
        raise ArgumentError(
            "out= and target= are for arrays. For a graph, give them to the module and to compile"
        )


def explain(
    subject: Graph | Callable[..., Any],
    /,
    *operands: Any,
    target: TargetLike = DEFAULT_TARGET,
    **options: Any,
) -> Explanation:
    """What would be chosen, and why. Compiles and loads nothing, so any target can be explained.

    Takes a graph, with `force=` and named sizes as options, or an operator and its arguments.
    """
    if isinstance(subject, Graph):
        if len(operands) > 1:
            raise ArgumentError("explain takes a graph and a target. Give named sizes as keywords")
        force: Mapping[str, str] | None = options.pop("force", None)
        return explain_sizes(
            Planner(subject, Target.parse(operands[0] if operands else target), force), options
        )
    subject = plain(subject)
    ours = callable(subject) and getattr(subject, "__module__", "").startswith(__name__.partition(".")[0])
    if not ours or "target" not in inspect.signature(subject).parameters:
        raise ArgumentError(
            f"explain takes a Graph, or an operator such as sg.matmul and its arguments; got {subject!r}"
        )
    try:
        inspect.signature(subject).bind(*operands, **options)
    except TypeError as error:
        raise ArgumentError(f"explain of {subject.__name__}: {error}") from None
    explanation: Explanation = subject(*operands, **options, target=Asking(target))
    return explanation
