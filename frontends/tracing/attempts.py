"""Traces one call, with inputs in the place of as much of the function's state as it allows.

An array among the arguments is always an input, and so is a large one that is captured. A number or a small
array is a guarded constant until it is seen to change. A function may use those in ways that cannot be
traced, such as `np.linalg.inv(weights)`, so after a failure it is traced again with more held constant.
"""

import contextvars
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from ...core import arrays
from ...core.dlpack import Remote
from ...core.dtypes import STORED
from ...runtime.routes import Recorder
from . import trees
from .effects import Effects, holds_a_tracer, kept_in
from .state import shadows
from .state.history import LARGE_BYTES, History
from .state.reads import ArrayRead, Read
from .state.search import search
from .state.shadows import Store
from .tracers import Trace, TracedNumber, Tracer

_MOST_CHANGING_NUMBERS = 256
_REFUSALS = (TypeError, ValueError, AttributeError, LookupError, RuntimeError, AssertionError)

is_tracing = contextvars.ContextVar("is_tracing", default=False)
Choice = frozenset[str]  # the paths of the things that are replaced by stand-ins


class Traced(NamedTuple):
    graph: Trace  # without outputs as yet
    result: Any  # what the function gave
    stores: list[Store]
    inputs: dict[ArrayRead, Tracer]
    constants: list[ArrayRead]  # the other arrays that it could read
    is_reusable: bool


class Attempts:
    def __init__(self, function: Any, recorder: Recorder, history: History, ours: str | None) -> None:
        """The keyword `ours` is not the function's."""
        names = [*(f"arg{index}" for index in range(recorder.positional)), *recorder.keywords]
        arguments = {name: x for name, x in zip(names, recorder.arguments, strict=True) if name != ours}
        self._keywords = [name for name in recorder.keywords if name != ours]
        self._found = search(recorder, function, arguments)
        self._state, self._history = self._found.state, history
        self._replaceable = shadows.replaceable(self._state)
        self._arrays = [read for read in self._state.arrays if read in self._replaceable]
        self._keepers: set[Read] = set()  # objects that hold no stand-in, and are copied to be given one
        self._arguments: list[Read] = [read for read in self._arrays if read.is_argument]

    def with_constants(self) -> Traced:
        """With no inputs but the arrays among the arguments."""
        outcome = self._attempt(self._arguments)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def with_inputs(self, refused: set[Choice], on_gpu: bool) -> Traced:
        """`refused` holds the choices that failed where another did not, and is added to."""
        choices = {frozenset(read.path for read in each): each for each in self._choices(on_gpu)}
        plainest = frozenset(read.path for read in self._arguments)
        failures: dict[Choice, Exception] = {}
        for choice, replaced in choices.items():
            if choice not in refused or choice == plainest:
                outcome = self._attempt(replaced)
                if isinstance(outcome, Traced):
                    refused.update(failures)
                    return outcome
                failures[choice] = outcome
        raise failures[plainest]

    def _choices(self, on_gpu: bool) -> Iterator[list[Read]]:
        """Of what to replace by stand-ins, best first."""
        has_changed = self._history.has_changed
        captured = [x for x in self._arrays if not x.is_argument and x.plain.value.dtype in STORED]
        large = [read for read in captured if _is_always_an_input(read.plain.value, on_gpu)]
        usual = [read for read in captured if read in large or has_changed(read)]
        changed = [read for read in self._state.numbers if read in self._replaceable and has_changed(read)]
        if not self._state.asks_for_types:
            for some_numbers in (changed[:_MOST_CHANGING_NUMBERS], []):
                for some_arrays in (usual, captured, large, []):
                    yield [*self._arguments, *some_arrays, *some_numbers]
        yield self._arguments

    def _attempt(self, replaced: Sequence[Read]) -> Traced | Exception:
        """Gives the error if the function can safely be run again."""
        state = self._state
        graph = Trace(state.recorder.copy())
        graph.has_torch_inputs = any(type(read.value).__module__.startswith("torch") for read in replaced)
        contents = self._history.guard_values(graph.recorder, state, set(replaced))
        effects = Effects(state, contents)
        try:
            stand_ins = {read: _stand_in(graph, read) for read in replaced}
            inputs = {read: tracer for read, tracer in stand_ins.items() if isinstance(read, ArrayRead)}
            copies = shadows.Shadows(state, graph.recorder, stand_ins, self._keepers)
            result = self._run(copies, effects)
            effects.take_back_writes_to(inputs)
            if graph.refusal:  # the function has caught it, and so gone another way than it would
                raise graph.refusal
            stores = copies.stores()
            _check_stores(stores, inputs.values())
        except _REFUSALS as error:
            graph.recorder.is_finished = True
            if effects.changed_state():
                raise
            effects.rewind_generators()
            graph.forget_constants()
            if uncopied := (effects.keepers & self._replaceable) - self._keepers:
                self._keepers |= uncopied
                return self._attempt(replaced)
            return error
        is_reusable = state.is_guarded and not effects.changed_state() and not effects.drew_random_numbers()
        return Traced(graph, result, stores, inputs, list(contents), is_reusable)

    def _run(self, copies: shadows.Shadows, effects: Effects) -> Any:
        given = [copies.of(read) for read in self._found.arguments]
        count = len(given) - len(self._keywords)
        named = dict(zip(self._keywords, given[count:], strict=True))
        token = is_tracing.set(True)
        try:
            return copies.of(self._found.function)(*given[:count], **named)
        finally:
            is_tracing.reset(token)
            effects.take_back_stand_ins()


def _check_stores(stores: Sequence[Store], inputs: Collection[Tracer]) -> None:
    """A result can be stored, but not within a new object, nor as a view that should follow its input."""
    given = [tracer.place.memory for tracer in inputs]
    for store in stores:
        for leaf in trees.leaves(store.value):
            if leaf.place.memory in given if type(leaf) is Tracer else holds_a_tracer(leaf):
                raise kept_in(repr(store.key))


def _is_always_an_input(array: Any, on_gpu: bool) -> bool:
    """A GPU keeps its constants, and would be sent an input in every call."""
    return isinstance(array, Remote) or (array.nbytes > LARGE_BYTES and not on_gpu)


def _stand_in(graph: Trace, read: Read) -> Any:
    if not isinstance(read, ArrayRead):
        return TracedNumber(graph, read.register)
    array = read.plain.value
    immutable = arrays.is_foreign(read.value) and not array.flags.writeable  # as JAX's are
    return Tracer.of_array(graph.input_from(read.plain, read.path), array, immutable)
