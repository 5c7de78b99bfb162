"""Runs an op on arrays at once, through a graph of that one op."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from ..core import arrays
from ..core.dtypes import Array
from ..core.errors import UnavailableError
from ..core.target import Target, TargetLike
from ..graph.ir import Graph, Value
from ..lowering import explaining
from ..lowering.linker import Linker
from ..lowering.module import bind_sizes
from ..lowering.planner import Known, Planner, Situation
from ..runtime.dispatcher import Dispatcher
from ..runtime.program import Program
from ..strategy.explanation import Explanation

Op = Callable[..., Value]
_OPERANDS = ("a", "b")


def entry(op: Op, target: TargetLike, *options: Any) -> Callable[..., Any]:
    """The native function for `op(a, b, *options)`."""
    try:
        return _entry(op, target, *options)
    except TypeError:  # a dict for a target, or an option that the op will refuse, cannot be a key
        target = Target.parse(target)
        return (_entry if all(isinstance(option, Hashable) for option in options) else _new_entry)(
            op, target, *options
        )


def _new_entry(op: Op, target: TargetLike, *options: Any) -> Callable[..., Any]:
    return OpDispatcher(op, Target.parse(target), options).new_entry()


_entry = functools.lru_cache(maxsize=256)(_new_entry)


def explain(
    op: Op, target: TargetLike, options: tuple[Any, ...], operands: Sequence[Any], out: Any
) -> Explanation:
    inputs = [
        arrays.plain(arrays.view(operand, f"input {name!r}"))
        for name, operand in zip(_OPERANDS, operands, strict=True)
    ]
    outputs = None if out is None else [arrays.writable_view(out, "out")]
    return explaining.explain_arrays(
        _planner(op, Target.parse(target), options, inputs, outputs), _situation(inputs, outputs)
    )


class OpDispatcher(Dispatcher):
    """A new shape runs on kernels for any size, so that one seen once pays for no compile."""

    def __init__(self, op: Op, target: Target, options: tuple[Any, ...]) -> None:
        if missing := target.cpu.missing_here():
            raise UnavailableError(f"code for `{target}` cannot run here: {missing}")
        super().__init__(_OPERANDS, 1)
        self._op, self._target, self._options, self._linker = (
            op,
            target,
            options,
            Linker(target, scalars=True),
        )

    def check(self, inputs: Sequence[Array], outputs: Sequence[Array] | None) -> Planner:
        return _planner(self._op, self._target, self._options, inputs, outputs)

    def build(self, inputs: Sequence[Array], outputs: Sequence[Array] | None, hot: bool) -> Program:
        planner = self.check(inputs, outputs)
        explaining.open_libraries(planner)
        plan, program = self._linker.link(planner, _situation(inputs, outputs), hot)
        explaining.warn_of_unused_libraries(planner, plan, stacklevel=4)
        return program


def _planner(
    op: Op, target: Target, options: tuple[Any, ...], inputs: Sequence[Array], outputs: Sequence[Array] | None
) -> Planner:
    graph = Graph()
    operands = [
        graph.input(name, array.shape, array.dtype) for name, array in zip(_OPERANDS, inputs, strict=True)
    ]
    graph.output("result", op(*operands, *options))
    planner = Planner(graph, target)
    bind_sizes(planner, inputs, outputs)
    return planner


def _situation(inputs: Sequence[Array], outputs: Sequence[Array] | None) -> Situation:
    return Situation({}, Known.NOTHING, [array.strides for array in (*inputs, *(outputs or ()))])
