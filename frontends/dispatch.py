"""What every operator does with its arguments: add a node, run at once, or explain."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..core import arrays
from ..core.errors import ArgumentError
from ..core.packing import PackedWeights
from ..core.target import Target, TargetLike
from ..graph import pointwise
from ..graph.ir import Graph
from ..graph.value import Value
from ..lowering.explaining import explain_sizes
from ..lowering.planner import Planner
from ..strategy.explanation import Explanation
from . import eager
from .keys import keyed
from .shortcuts import Call, Routing, plain

DEFAULT_TARGET = "llvm"


@dataclass(frozen=True)
class Asking:
    """Given as an operator's target, it has the operator explain itself instead of running."""

    target: TargetLike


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


def call(
    op: eager.Op, operands: Sequence[Any], options: Sequence[Any], out: Any, target: Any, weak: bool = False
) -> Any:
    """`op(*operands, *options)`. An operand of None stays None, and with `weak` so does a Python number."""
    passed = [operand is None or (weak and pointwise.is_number(operand)) for operand in operands]
    passed[0] &= operands[0] is not None and not all(passed)  # something must be a tensor
    graph = next((operand.graph for operand in operands if type(operand) is Value), None)
    if graph is not None:
        refuse_running_options(out, target)
        return op(
            *(x if as_it_is else graph.lift(x) for x, as_it_is in zip(operands, passed, strict=True)),
            *options,
        )
    weights = operands[1] if len(operands) > 1 and type(operands[1]) is PackedWeights else None
    if weights:
        passed[1] = True
    arguments = [
        *(x if as_it_is else eager.ARRAY for x, as_it_is in zip(operands, passed, strict=True)),
        *options,
    ]
    given = [x for x, as_it_is in zip(operands, passed, strict=True) if not as_it_is]
    return _carry_out(op, arguments, given, out, target, weights)


def update(op: eager.Op, operands: Sequence[Any], output: Any, options: Sequence[Any], target: Any) -> Any:
    """`op(*operands, output, *options)`, where an array for the output gets the result in place."""
    if output is None or any(type(thing) is Value for thing in (*operands, output)):
        return call(op, (*operands, output), options, None, target)
    arrays.writable_view(output, "the output", anywhere=True)
    arguments = [*(None if operand is None else eager.ARRAY for operand in operands), eager.OLD, *options]
    given = [operand for operand in operands if operand is not None]
    return _carry_out(op, arguments, given, output, target)


def _carry_out(
    op: eager.Op,
    arguments: Sequence[Any],
    given: Sequence[Any],
    out: Any,
    target: Any,
    weights: PackedWeights | None = None,
) -> Any:
    if isinstance(target, Asking):
        return eager.explain(op, target.target, arguments, given, out)
    find = functools.partial(eager.entry_with, weights) if weights else eager.entry
    if isinstance(target, Routing):
        return Call(find(op, target.target, *map(keyed, arguments)), given, out)
    return find(op, target, *map(keyed, arguments))(*given, out=out)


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
