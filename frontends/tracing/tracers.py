"""What a traced function has in the place of arrays, and of numbers that change."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from ...core.dtypes import Array, DType, widened
from ...core.errors import ArgumentError, DTypeError, ShapeError
from ...core.sizes import show
from ...graph import indexing, layout, pointwise
from ...graph.ir import Graph
from ...graph.value import VIEWS, Parameter, Value
from ...runtime.routes import Recorder, Register
from . import numbers, trees, views
from .numbers import Number
from .views import Memory, View

_VIEWING = ("transpose", "swapaxes", "reshape", "squeeze", "expand_dims", "broadcast_to")
_REWRITE = "Write `a = a + b` in place of `a += b`, or start from a traced array, such as `0 * x`"


class Trace(Graph):
    """A graph whose inputs come from the registers of a call."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder
        self.sources: dict[Value, Register] = {}
        self.has_writes = False

    def input_from(self, register: Register, name: str) -> Value:
        """The route must hold the register to its layout."""
        name = f"{name} {len(self.inputs)}" if name in self.inputs else name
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

    def beside(self, register: Register) -> "TracedNumber":
        return TracedNumber(self.graph, register)

    def as_value(self, dtype: DType | None = None) -> Value:
        if dtype not in self._inputs:
            array = self.recorder.call(np.array, self.register, dtype)
            self._inputs[dtype] = self.graph.input_from(array, "number")
        return self._inputs[dtype]

    def as_operand(self, exponent: bool = False) -> Any:
        if type(self.register.value) is np.ndarray:
            self.recorder.require_layout(self.register)
        if isinstance(self.register.value, np.generic | np.ndarray):
            return self.as_value()
        if numbers.is_parameter(self, exponent):
            return Parameter(self.register.value, self.as_value)
        return self.settle()

    def as_result(self, result: "TracedNumber") -> Any:
        """What the function is to have for the result of a recorded call."""
        value = result.register.value
        if type(value) is np.ndarray:
            return Tracer.of_array(result.as_operand(), value, immutable=False)
        return result if numbers.can_change(value) else result.settle()

    def combine(self, function: Callable[..., Any], *operands: Any) -> Any:
        if Tracer in map(type, operands):
            return NotImplemented
        if np.ndarray not in map(type, operands):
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
    return type(thing) is Tracer or type(thing) is TracedNumber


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


def store(target: Any, result: "Tracer", what: str) -> Any:
    """Gives the target, which then holds the result."""
    if type(target) is not Tracer:
        raise ArgumentError(f"{what} cannot put traced values into an array that is not traced. {_REWRITE}")
    if not np.can_cast(widened(result.dtype), widened(target.dtype), "same_kind"):
        raise DTypeError(f"{what} cannot put {result.dtype} into an array of {target.dtype}")
    if result.ndim > target.ndim:
        raise ShapeError(f"{what} cannot put {show(result.shape)} into an array of {show(target.shape)}")
    target.assign(result.value)
    return target


def _elementwise(op: str, *operands: Any) -> "Tracer":
    given = [unwrapped(x, exponent=op == "power" and index == 1) for index, x in enumerate(operands)]
    return Tracer.of(pointwise.apply(op, *(values_in(x) for x in given)), operands)


def _binary(op: str, reflected: bool = False) -> Callable[..., Any]:
    def method(self: "Tracer", other: Any) -> Any:
        if other is None or type(other) is str:
            return NotImplemented
        return _elementwise(op, *((other, self) if reflected else (self, other)))

    return method


def _in_place(function: Callable[[Any, Any], Any], symbol: str) -> Callable[..., Any]:
    def method(self: "Tracer", other: Any) -> Any:
        result = function(self, other)
        return result if self.immutable else store(self, result, f"`{symbol}`")

    return method


def _computing(name: str) -> Callable[..., Any]:
    return lambda *arguments, **options: computed(getattr(Value, name), *arguments, **options)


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
    def of(value: Value, operands: Sequence[Any] = ()) -> "Tracer":
        """A new array, which NumPy would lay out much as the operands are."""
        layouts = [
            x.place.layout if type(x) is Tracer else x for x in operands if type(x) in (Tracer, np.ndarray)
        ]
        in_order = all(map(views.is_in_c_order, layouts)) or value.ndim < 2
        return Tracer(Memory.holding(value, views.c_ordered(value) if in_order else None), not value.ndim)

    @staticmethod
    def of_array(value: Value, array: Array, immutable: bool) -> "Tracer":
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

    def assign(self, value: Value) -> None:
        """It is broadcast and converted."""
        assert isinstance(self.graph, Trace)
        self.graph.has_writes = True
        value = value if value.dtype == self.dtype else value.astype(self.dtype)
        spare = range(max(value.ndim - self.ndim, 0))
        self.place.write(layout.broadcast_to(layout.squeeze(value, spare), self.shape))

    def viewed(self, function: Callable[..., Value], *arguments: Any, **options: Any) -> "Tracer":
        arguments, options = values_in((arguments, options))
        return self._seen_through(lambda x: function(x, *arguments, **options))

    def _seen_through(self, reader: Callable[[Value], Value]) -> "Tracer":
        if self.immutable and not self.ndim:  # a scalar's views are new arrays
            return Tracer.of(reader(self.value))
        return Tracer(self.place.viewed(reader), self.immutable)

    def copy(self) -> "Tracer":
        return Tracer(Memory.holding(self.value, views.c_ordered(self)), self.immutable and not self.ndim)

    def conj(self) -> Any:
        return self if self.dtype.kind != "c" else _elementwise("conjugate", self)

    @property
    def size(self) -> int:
        return int(layout.element_count(self.shape))

    def __len__(self) -> int:
        if not self.ndim:
            raise ArgumentError("a tensor of rank 0 has no length")
        return int(self.shape[0])

    def __iter__(self) -> Iterator["Tracer"]:  # type: ignore[override]
        return (self[index] for index in range(len(self)))

    def __getitem__(self, key: Any) -> "Tracer":
        if type(key) in (Tracer, Value, np.ndarray, list):
            found: Tracer = computed(indexing.subscript, self, key)
            return found
        items = [x if _is_changing_index(x) else _settled(x) for x in (key if type(key) is tuple else (key,))]
        fixed = tuple(map(numbers.peek, items))
        part = self._seen_through(operator.itemgetter(fixed))
        if any(map(_is_changing_index, items)):
            part.place.read_by(functools.partial(_at_changing_indices, items))
            part.place.before_write = functools.partial(numbers.settled, items)
        return part if part.ndim or ... in fixed else Tracer.of(part.value)

    def __setitem__(self, key: Any, new: Any) -> None:
        if self.immutable:
            raise ArgumentError("this array cannot be assigned to")
        new = unwrapped(new)
        value = (
            pointwise.number(self.graph, new, self.dtype)
            if pointwise.is_number(new)
            else self.graph.lift(new)
        )
        if (
            type(key) in (Tracer, np.ndarray)
            and key.dtype == bool
            and key.shape == self.shape
            and not value.ndim
        ):
            self.assign(pointwise.apply("where", self.graph.lift(key), value.astype(self.dtype), self.value))
        elif type(key) in (Tracer, Value, np.ndarray, list):
            raise ArgumentError(
                "a traced array takes assignments to slices, or of one number under a mask. Use `where`"
            )
        else:
            self.viewed(indexing.subscript, key).assign(value)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        (out,) = options.pop("out", (None,))[:1]
        if method == "__call__" and not options and ufunc.__name__ in pointwise.SIGNATURES:
            result = _elementwise(ufunc.__name__, *operands)
        else:
            result = computed(Value.__array_ufunc__, self, ufunc, method, *operands, **options)
        return result if out is None else store(out, result, f"np.{ufunc.__name__}")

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
            if result.ndim and _source(result.value) is _source(self.value):
                result.place.memory.may_share(self.place.memory)
        return result

    def __repr__(self) -> str:
        return f"<traced {self.dtype} {show(self.shape)}>"

    def __array__(self, *_: object, **__: object) -> NoReturn:
        self.value.__array__()

    T, mT = property(_viewing(layout.transpose)), property(_viewing(layout.matrix_transpose))
    transpose, swapaxes, reshape = map(_viewing, (Value.transpose, Value.swapaxes, Value.reshape))
    sum, mean, prod, max, min = map(_computing, ("sum", "mean", "prod", "max", "min"))
    astype, __neg__, __abs__, __invert__ = map(_computing, ("astype", "__neg__", "__abs__", "__invert__"))
    __matmul__, __rmatmul__ = map(_computing, ("__matmul__", "__rmatmul__"))
    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", True)
    __floordiv__, __rfloordiv__ = _binary("floor_divide"), _binary("floor_divide", True)
    __mod__, __rmod__ = _binary("remainder"), _binary("remainder", True)
    __pow__, __rpow__ = _binary("power"), _binary("power", True)
    __and__ = __rand__ = _binary("bitwise_and")
    __or__ = __ror__ = _binary("bitwise_or")
    __xor__ = __rxor__ = _binary("bitwise_xor")
    __lt__, __le__, __gt__, __ge__ = map(_binary, ("less", "less_equal", "greater", "greater_equal"))
    __eq__, __ne__ = _binary("equal"), _binary("not_equal")
    __hash__ = object.__hash__
    __iadd__, __isub__ = _in_place(operator.add, "+="), _in_place(operator.sub, "-=")
    __imul__, __itruediv__ = _in_place(operator.mul, "*="), _in_place(operator.truediv, "/=")
    __ifloordiv__, __imod__ = _in_place(operator.floordiv, "//="), _in_place(operator.mod, "%=")
    __ipow__, __imatmul__ = _in_place(operator.pow, "**="), _in_place(operator.matmul, "@=")
    __iand__, __ior__ = _in_place(operator.and_, "&="), _in_place(operator.or_, "|=")
    __ixor__ = _in_place(operator.xor, "^=")


def _source(value: Value) -> Value:
    while value.op in VIEWS:
        (value,) = value.operands
    return value


def _is_changing_index(item: Any) -> bool:
    return type(item) is TracedNumber and isinstance(item, int | np.integer)


def _at_changing_indices(items: Sequence[Any], x: Value) -> Value:
    """Each such index is a gather, so that its value is not built in."""
    key, axis = [], 0
    for item in items:
        if _is_changing_index(item):
            x = indexing.take(x, item.as_value(np.dtype(np.int64))[None], axis)
        key.append(0 if _is_changing_index(item) else item)
        if item is ...:
            axis += x.ndim - sum(each is not None and each is not ... for each in items)
        elif item is not None:
            axis += 1
    return x[tuple(key)]
