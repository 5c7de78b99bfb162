"""`jit`, and the cache of each function's traces."""

import contextlib
import functools
import inspect
import operator
from annotationlib import Format
from collections.abc import Callable
from typing import Any, cast, overload

from ...core.errors import ArgumentError
from ...core.target import Target, TargetLike
from ...graph.ir import Graph
from ...graph.value import Value
from ...lowering.inspection.explaining import explain_sizes
from ...lowering.module import compile
from ...lowering.planning.planner import Planner
from ...runtime import native
from ...runtime.routes import CallCache, Recorder
from ...strategy.explanation import Explanation
from . import trees
from .attempts import Attempts, Choice, Traced, is_tracing
from .modules import Modules
from .results import Results
from .state.history import History
from .state.search import search


class Jitted:
    """A function that is traced and compiled once for each set of shapes, dtypes and other arguments."""

    # As for a module, the native code sits in the slot.
    __slots__ = ("__call__", "__dict__", "__weakref__")
    __call__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any], target: TargetLike, tune: bool = False) -> None:
        if not callable(function):
            raise ArgumentError(f"jit takes a function, got {function!r}")
        functools.update_wrapper(self, function, updated=())
        self._traces = Traces(function, Target.parse(target), tune)
        self._memos = Memos(function)
        self.__call__ = self._first_call

    def __get__(self, instance: Any, owner: object = None) -> Any:
        return self if instance is None else Method(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return Jitted, (self._traces.function, self._traces.target, self._traces.tune)

    def trace(self, /, *positional: Any, **named: Any) -> Graph:
        """The graph for these arguments. Its inputs are their arrays, and all else is a constant."""
        traces = self._traces
        attempts = Attempts(traces.function, Recorder(positional, named), History(), traces.out_keyword)
        traced = attempts.with_constants()
        Results(traced, None)
        return traced.graph

    def explain(self, /, *positional: Any, **named: Any) -> Explanation:
        traces = self._traces
        graph = traces.traced(Recorder(positional, named))[0].graph
        if traces.tune:
            return compile(graph, traces.target, tune=True).explain()
        return explain_sizes(Planner(graph, traces.target), {})

    def memo(self) -> dict[Any, Any]:
        """A dict for what others work out from the function. It lasts while the function's state does."""
        found: dict[Any, Any] = self._memos.front()
        return found

    def _first_call(self, /, *positional: Any, **named: Any) -> Any:
        """The native code is not loaded before it is needed."""
        if not _is_within_a_graph(positional, named):
            self.__call__ = native.runtime().new_front(self._traces)
            return self(*positional, **named)
        return self._traces.learn(0, *positional, **named)


class Method(functools.partial[Any]):
    """A traced method of one instance."""

    def trace(self, /, *positional: Any, **named: Any) -> Graph:
        return cast(Jitted, self.func).trace(*self.args, *positional, **named)

    def explain(self, /, *positional: Any, **named: Any) -> Explanation:
        return cast(Jitted, self.func).explain(*self.args, *positional, **named)


class Traces(CallCache):
    newest_first = True  # state seldom goes back to what it was

    def __init__(self, function: Callable[..., Any], target: Target, tune: bool) -> None:
        super().__init__()
        self.function, self.target, self.tune = function, target, tune
        self._history = History()
        self._refused: set[Choice] = set()
        self._modules = Modules(target, tune)

    @functools.cached_property
    def out_keyword(self) -> str | None:
        """None if the function has an `out` of its own."""
        with contextlib.suppress(TypeError, ValueError):  # it has no signature
            # Its annotations may name what only a type checker imports.
            if "out" in inspect.signature(self.function, annotation_format=Format.FORWARDREF).parameters:
                return None
        return "out"

    def traced(self, recorder: Recorder) -> tuple[Traced, Results]:
        attempts = Attempts(self.function, recorder, self._history, self.out_keyword)
        traced = attempts.with_inputs(self._refused, self.target.cpu.is_gpu)
        named = dict(zip(recorder.keywords, recorder.arguments[recorder.positional :], strict=True))
        return traced, Results(traced, named.get(self.out_keyword or ""))

    def learn(self, key: int, /, *positional: Any, **named: Any) -> Any:
        if _is_within_a_graph(positional, named):
            if self.out_keyword and named.pop("out", None) is not None:
                raise ArgumentError("out= is for arrays, and this call is within a trace")
            return self.function(*positional, **named)
        traced, results = self.traced(Recorder(positional, named))
        module, constants = self._modules.compiled(traced.graph) if traced.graph.outputs else (None, [])
        if module and not results.is_reusable:
            self._modules.keep(module)
        result = results.record(module, constants).value
        if results.is_reusable:
            self.keep(key, traced.graph.recorder)
        return result


class Memos(CallCache):
    newest_first = True

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self._function = function

    @functools.cached_property
    def front(self) -> Callable[[], Any]:
        return native.runtime().new_front(self)

    def learn(self, key: int, /, *_: Any, **__: Any) -> Any:
        recorder = Recorder((), {})
        state = search(recorder, self._function, {}).state
        History().guard_values(recorder, state, ())
        memo = recorder.call(operator.getitem, ({},), 0).value
        if state.is_guarded and not state.generators:
            self.keep(key, recorder)
        return memo


def _is_within_a_graph(positional: tuple[Any, ...], named: dict[str, Any]) -> bool:
    return is_tracing.get() or any(isinstance(leaf, Value) for leaf in trees.leaves((positional, named)))


@overload
def jit(function: Callable[..., Any], target: TargetLike = "llvm", *, tune: bool = False) -> Jitted: ...
@overload
def jit(*, target: TargetLike = "llvm", tune: bool = False) -> Callable[[Callable[..., Any]], Jitted]: ...
def jit(
    function: Callable[..., Any] | None = None, target: TargetLike = "llvm", *, tune: bool = False
) -> Any:
    """Compiles a function of arrays as one graph. Use it as `jit(f)`, `@jit` or `@jit(target=...)`."""
    decorator = functools.partial(Jitted, target=target, tune=tune)
    return decorator if function is None else decorator(function)
