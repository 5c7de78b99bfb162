"""What a traced function has in the place of arrays, and of numbers that change."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, cast

import numpy as np

from ...core.dtypes import Array, DType, widened
from ...core.errors import ArgumentError, DTypeError, ShapeError
from ...core.sizes import show
from ...graph.ir import Graph
from ...graph.ops import indexing, layout, pointwise
from ...graph.value import Parameter, Value, source_of
from ...runtime.routes import Recorder, Register
from . import numbers, trees, views
from .numbers import Number
from .views import Memory, View

_VIEWING = ("transpose", "matrix_transpose", "swapaxes", "reshape", "squeeze", "expand_dims", "broadcast_to")
_REWRITE = "Write `a = a + b` in place of `a += b`, or start from a traced array, such as `0 * x`"


class Trace(Graph):
    """A graph whose inputs come from the registers of a call."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder
        self.sources: dict[Value, Register] = {}
        self.has_writes = False
        self.has_torch_inputs = False
        self.refusal: Exception | None = None  # the first, which the function may have caught

    def input_from(self, register: Register, name: str) -> Value:
        """The route must hold the register to its layout."""
        name = f"{name} {len(self.inputs)}" if name in (*self.inputs, "out") else name
        value = self.input(name, register.value.shape, register.value.dtype)
        self.sources[value] = register
        return value

    def lift(self, operand: Any) -> Value:
        return super().lift(unwrapped(operand))


class TracedNumber(Number):
    """With an array, it is an input of the graph."""

    def __init__(self, trace: Trace, register: Register) -> None:
        super().__init__(trace.recorder, register)
        self.graph = trace
        self._inputs: dict[DType | None, Value] = {}

    def beside(self, register: Register) -> TracedNumber:
        return TracedNumber(self.graph, register)

    def as_value(self, dtype: DType | None = None) -> Value:
        if dtype not in self._inputs:
            array = self.recorder.call(np.array, self.register, dtype)
            self._inputs[dtype] = self.graph.input_from(array, "number")
        return self._inputs[dtype]

    def as_operand(self, exponent: bool = False) -> Any:
        if self.is_settled:
            return self.register.value
        if type(self.register.value) is np.ndarray:
            self.recorder.require_layout(self.register)
        if isinstance(self.register.value, np.generic | np.ndarray):
            return self.as_value()
        if numbers.is_parameter(self, exponent):
            return Parameter(self.register.value, self.as_value)
        return self.settle()

    def as_result(self) -> Any:
        """What the function is to have, if this is the result of a recorded call."""
        value = self.register.value
        if type(value) is np.ndarray:
            return Tracer.of_array(self.as_operand(), value, immutable=False)
        return self if numbers.can_change(value) else self.settle()

    def combine(self, function: Callable[..., Any], *operands: Any) -> Any:
        if Tracer in map(type, operands):
            return NotImplemented
        if self.is_settled or np.ndarray not in map(type, operands):
            return super().combine(function, *operands)
        return function(
            *(Tracer.of(self.graph.lift(x), [x]) if type(x) is np.ndarray else x for x in operands)
        )

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        return (
            NotImplemented
            if Tracer in types
            else super().__array_function__(function, types, arguments, options)
        )


def is_traced(thing: Any) -> bool:
    return type(thing) is Tracer or (type(thing) is TracedNumber and not thing.is_settled)


def unwrapped(thing: Any, exponent: bool = False) -> Any:
    """As an operand of the graph's own ops."""
    if type(thing) is TracedNumber:
        return thing.as_operand(exponent)
    return thing.value if type(thing) is Tracer else thing


def values_in(tree: Any) -> Any:
    """With values for its tracers, and its numbers settled."""
    return trees.mapped(lambda leaf: leaf.value if type(leaf) is Tracer else _settled(leaf), tree)


def _settled(leaf: Any) -> Any:
    if type(leaf) is slice:
        return slice(*numbers.settled((leaf.start, leaf.stop, leaf.step)))
    return numbers.settled(leaf)


def computed(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """The new arrays that a function of graph values gives."""
    given = trees.leaves((arguments, options))
    return trees.mapped(
        lambda value: Tracer.of(value, given), function(*values_in(arguments), **values_in(options))
    )


def store(target: Any, result: Tracer, what: str) -> Any:
    """Gives the target, which then holds the result."""
    if type(target) is not Tracer:
        result.refuse(f"{what} cannot put traced values into an array that is not traced. {_REWRITE}")
    if not np.can_cast(widened(result.dtype), widened(target.dtype), "same_kind"):
        raise DTypeError(f"{what} cannot put {result.dtype} into an array of {target.dtype}")
    if result.ndim > target.ndim:
        raise ShapeError(f"{what} cannot put {show(result.shape)} into an array of {show(target.shape)}")
    target.assign(result.value)
    return target


def _elementwise(op: str, *operands: Any) -> Tracer:
    given = [unwrapped(x, exponent=op == "power" and index == 1) for index, x in enumerate(operands)]
    return Tracer.of(pointwise.apply(op, *(values_in(x) for x in given)), operands)


def _in_place(function: Callable[[Any, Any], Any], symbol: str) -> Callable[..., Any]:
    def method(self: Tracer, other: Any) -> Any:
        result = function(self, other)
        return result if self.immutable else store(self, result, f"`{symbol}`")

    return method


def _noting_refusal(method: Callable[..., Any]) -> Callable[..., Any]:
    """For a method that lacks some of what NumPy's has."""

    @functools.wraps(method)
    def noting(self: Tracer, *arguments: Any, **options: Any) -> Any:
        try:
            return method(self, *arguments, **options)
        except TypeError as error:
            self.trace.refusal = self.trace.refusal or error
            raise

    return noting


def _computing(name: str) -> Callable[..., Any]:
    return _noting_refusal(
        lambda *arguments, **options: computed(getattr(Value, name), *arguments, **options)
    )


def _extreme(name: str) -> Callable[..., Any]:
    def method(self: Tracer, axis: Any = None, **options: Any) -> Any:
        if self.trace.has_torch_inputs and axis is not None and not options:
            self.refuse(
                f".{name}(axis) gives the indices too in PyTorch, and not in NumPy. Write np.{name}(x, axis)"
            )
        return _computing(name)(self, axis, **options)

    return method


def _viewing(function: Callable[..., Value]) -> Callable[..., Any]:
    return lambda self, *arguments, **options: self.viewed(function, *arguments, **options)


class Tracer(Value):
    """An array of a traced function. Unlike a graph's values, it has NumPy's views and updates."""

    def __init__(self, view: View, immutable: bool) -> None:
        """One that is `immutable`, as NumPy's scalars are, is replaced by `+=`."""
        self.place, self.immutable = view, immutable
        value = view.read()
        vars(self).update(graph=value.graph, shape=value.shape, dtype=value.dtype)

    @staticmethod
    def of(value: Value, operands: Sequence[Any] = ()) -> Tracer:
        """A new array, which NumPy would lay out much as the operands are."""
        layouts = [
            x.place.layout if type(x) is Tracer else x for x in operands if type(x) in (Tracer, np.ndarray)
        ]
        in_order = all(map(views.is_in_c_order, layouts)) or value.ndim < 2
        return Tracer(Memory.holding(value, views.c_ordered(value) if in_order else None), not value.ndim)

    @staticmethod
    def of_array(value: Value, array: Array, immutable: bool) -> Tracer:
        return Tracer(Memory.holding(value, views.hollow(array.shape, array.strides)), immutable)

    @property
    def value(self) -> Value:
        return self.place.read()

    @property
    def initial(self) -> Value:
        """What its memory held before any write."""
        return self.place.memory.initial

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` answers as for an array too."""
        return np.ndarray

    @property
    def trace(self) -> Trace:
        return cast(Trace, self.graph)

    def refuse(self, reason: str, kind: type[Exception] = ArgumentError) -> NoReturn:
        self.trace.refusal = self.trace.refusal or kind(reason)
        raise kind(reason)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"an array has no attribute {name!r}")
        self.refuse(f"an array's .{name} cannot be traced", AttributeError)

    def assign(self, value: Value) -> None:
        """It is broadcast and converted."""
        if self.immutable:
            raise ArgumentError("this array cannot be assigned to")
        self.trace.has_writes = True
        value = value if value.dtype == self.dtype else value.astype(self.dtype)
        spare = range(max(value.ndim - self.ndim, 0))
        self.place.write(layout.broadcast_to(layout.squeeze(value, spare), self.shape))

    def viewed(self, function: Callable[..., Value], *arguments: Any, **options: Any) -> Tracer:
        arguments, options = values_in((arguments, options))
        return self._seen_through(lambda x: function(x, *arguments, **options))

    def _seen_through(self, reader: Callable[[Value], Value]) -> Tracer:
        if self.immutable and not self.ndim:  # a scalar's views are new arrays
            return Tracer.of(reader(self.value))
        return Tracer(self.place.viewed(reader), self.immutable)

    def copy(self) -> Tracer:
        return Tracer(Memory.holding(self.value, views.c_ordered(self)), self.immutable and not self.ndim)

    def __copy__(self, *_: object) -> Tracer:
        return Tracer.of(self.value, [self]) if self.ndim else self.copy()

    __deepcopy__ = __pos__ = __copy__

    def astype(self, dtype: Any, *, copy: bool = True) -> Tracer:
        return self if not copy and self.dtype == dtype else Tracer.of(self.value.astype(dtype), [self])

    def transpose(self, *axes: Any) -> Tracer:
        if self.trace.has_torch_inputs and len(axes) == 2 and axes != (1, 0):
            self.refuse(".transpose(i, j) swaps two axes in PyTorch, and not in NumPy. Write .swapaxes(i, j)")
        return self.viewed(Value.transpose, *axes)

    def conj(self) -> Any:
        return self if self.dtype.kind != "c" else _elementwise("conjugate", self)

    @property
    def size(self) -> int:
        return int(layout.element_count(self.shape))

    def __len__(self) -> int:
        if not self.ndim:
            raise ArgumentError("a tensor of rank 0 has no length")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Tracer]:  # type: ignore[override]
        return (self[index] for index in range(len(self)))

    @_noting_refusal
    def __getitem__(self, key: Any) -> Any:
        if type(key) in _INDEX_ARRAYS:
            return computed(indexing.subscript, self, key)
        part = self._part(key)
        has_ellipsis = any(item is ... for item in (key if type(key) is tuple else (key,)))
        return part if part.ndim or has_ellipsis else Tracer.of(part.value)

    @_noting_refusal
    def __setitem__(self, key: Any, new: Any) -> None:
        new = unwrapped(new)
        is_number = pointwise.is_number(new)
        value = pointwise.number(self.graph, new, self.dtype) if is_number else self.graph.lift(new)
        if type(key) not in _INDEX_ARRAYS:
            self._part(key).assign(value)
            return
        mask = self.graph.lift(key)
        if value.ndim or mask.dtype.kind != "b" or mask.shape != self.shape:
            raise ArgumentError(
                "a traced array takes assignments to slices, or of one number under a mask. Use `where`"
            )
        self.assign(pointwise.apply("where", mask, value.astype(self.dtype), self.value))

    def _part(self, key: Any) -> Tracer:
        """The view for a basic index. An index that changes is not built in."""
        items = list(key) if type(key) is tuple else [key]
        spare = self.ndim - sum(item is not None and item is not ... for item in items)
        view, axis = self.place, 0
        for position, item in enumerate(items):
            size = int(self.shape[axis]) if 0 <= axis < self.ndim and spare >= 0 else 0
            if type(item) is TracedNumber and isinstance(item, int | np.integer) and -size <= item < size:
                index = unwrapped(numbers.apply(np.int64, item % size))
                view, items[position] = view.at_index(axis, self.graph.lift(index)), 0
            axis += spare if item is ... else item is not None
        return Tracer(view, self.immutable).viewed(indexing.subscript, tuple(items))

    @_noting_refusal
    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        (out,) = options.pop("out", (None,))[:1]
        if method == "__call__" and not options and ufunc.__name__ in pointwise.SIGNATURES:
            result = _elementwise(ufunc.__name__, *operands)
        else:
            result = computed(Value.__array_ufunc__, self, ufunc, method, *operands, **options)
        return result if out is None else store(out, result, f"np.{ufunc.__name__}")

    @_noting_refusal
    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        name = function.__name__

        def apply(*arguments: Any, **options: Any) -> Value:
            return Value.__array_function__(self.value, function, types, arguments, options)

        if name == "copy" and len(arguments) == 1:
            return Tracer.of(self.value, [self])
        if name in _VIEWING and arguments and arguments[0] is self:
            return self.viewed(apply, *arguments[1:], **options)
        if name in ("where", "clip"):
            return Tracer.of(computed(apply, *map(unwrapped, arguments), **options).value, arguments)
        result = computed(apply, *arguments, **options)
        if name == "einsum":  # NumPy lays its result out as it sees fit, and may give a view of one operand
            result.place.layout = result.place.layout if result.ndim < 2 else None
            if result.ndim and source_of(result.value) is source_of(self.value):
                result.place.memory.may_share(self.place.memory)
        return result

    def __repr__(self) -> str:
        return f"<traced {self.dtype} {show(self.shape)}>"

    def __array__(self, *_: object, **__: object) -> NoReturn:
        self.refuse("a graph value holds no data. Use stratagemm's operators on it, and `where` for choices")

    __bool__ = __float__ = __int__ = __index__ = __complex__ = __array__

    T, mT = property(_viewing(layout.transpose)), property(_viewing(layout.matrix_transpose))
    swapaxes, reshape = map(_viewing, (Value.swapaxes, Value.reshape))
    sum, mean, prod = map(_computing, ("sum", "mean", "prod"))
    max, min = map(_extreme, ("max", "min"))
    __neg__, __abs__, __invert__ = map(_computing, ("__neg__", "__abs__", "__invert__"))
    __matmul__, __rmatmul__ = map(_computing, ("__matmul__", "__rmatmul__"))
    _pointwise = staticmethod(_elementwise)
    __iadd__, __isub__ = _in_place(operator.add, "+="), _in_place(operator.sub, "-=")
    __imul__, __itruediv__ = _in_place(operator.mul, "*="), _in_place(operator.truediv, "/=")
    __ifloordiv__, __imod__ = _in_place(operator.floordiv, "//="), _in_place(operator.mod, "%=")
    __ipow__, __imatmul__ = _in_place(operator.pow, "**="), _in_place(operator.matmul, "@=")
    __iand__, __ior__ = _in_place(operator.and_, "&="), _in_place(operator.or_, "|=")
    __ixor__ = _in_place(operator.xor, "^=")


_INDEX_ARRAYS = (Tracer, Value, np.ndarray, list)
