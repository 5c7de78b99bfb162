"""A node of a graph, with NumPy's operators and methods."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn, cast

from numpy.typing import DTypeLike

from ..core.dtypes import DType
from ..core.errors import ArgumentError
from ..core.sizes import Shape, show
from ..core.symbols import Symbol
from .op import Op

if TYPE_CHECKING:
    from .ir import Graph

# The ops' own files fill these in, by NumPy's names. Values' operators and methods call them too.
UFUNCS: dict[str, Callable[..., Value]] = {}
FUNCTIONS: dict[str, Callable[..., Value]] = {}


def numpy_function[Builder: Callable[..., Value]](name: str) -> Callable[[Builder], Builder]:
    """Has the function stand in for NumPy's when that is given a value."""

    def register(builder: Builder) -> Builder:
        FUNCTIONS[name] = builder
        return builder

    return register


def _binary(op: str, reflected: bool = False) -> Callable[[Value, Any], Value]:
    def method(self: Value, other: Any) -> Value:
        if other is None or type(other) is str:
            return cast(Value, NotImplemented)
        return self._pointwise(op, *((other, self) if reflected else (self, other)))

    return method


def _reduction(kind: str) -> Callable[..., Value]:
    def method(self: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
        return FUNCTIONS[kind](self, axis, keepdims=keepdims)

    return method


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """A node of a graph, and the tensor that it gives. `==` adds a node, so compare values with `is`."""

    graph: Graph
    op: Op
    operands: tuple[Value, ...]
    attributes: Mapping[str, Any]
    shape: Shape
    dtype: DType

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def settings(self) -> dict[str, Any]:
        """What `Graph.add` takes to make such a node again."""
        return {**self.attributes, **{name: getattr(self, name) for name in self.op.declared}}

    def settings_at(self, sizes: Mapping[str, int]) -> dict[str, Any]:
        """With numbers in the place of named sizes."""
        return {name: _resolved(setting, sizes) for name, setting in self.settings.items()}

    @property
    def T(self) -> Value:
        """All axes reversed."""
        return FUNCTIONS["transpose"](self)

    @property
    def mT(self) -> Value:
        """The last two axes swapped."""
        return FUNCTIONS["matrix_transpose"](self)

    def transpose(self, *axes: Any) -> Value:
        return FUNCTIONS["transpose"](self, _gathered(axes) if axes else None)

    def swapaxes(self, first: int, second: int) -> Value:
        return FUNCTIONS["swapaxes"](self, first, second)

    def reshape(self, *shape: Any) -> Value:
        return FUNCTIONS["reshape"](self, _gathered(shape))

    def astype(self, dtype: DTypeLike) -> Value:
        return FUNCTIONS["astype"](self, dtype)

    def conj(self) -> Value:
        return UFUNCS["conjugate"](self)

    def __getitem__(self, key: Any) -> Value:
        return FUNCTIONS["__getitem__"](self, key)

    def __matmul__(self, other: Any) -> Value:
        return UFUNCS["matmul"](self, other)

    def __rmatmul__(self, other: Any) -> Value:
        return UFUNCS["matmul"](other, self)

    sum, mean, prod, max, min = map(_reduction, ("sum", "mean", "prod", "max", "min"))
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
    __eq__, __ne__ = _binary("equal"), _binary("not_equal")  # type: ignore[assignment]
    __hash__ = object.__hash__

    @staticmethod
    def _pointwise(op: str, *operands: Any) -> Value:
        return UFUNCS[op](*operands)

    def __neg__(self) -> Value:
        return UFUNCS["negative"](self)

    def __abs__(self) -> Value:
        return UFUNCS["absolute"](self)

    def __invert__(self) -> Value:
        return UFUNCS["invert"](self)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Value:
        """So `array @ value` and `np.exp(value)` add nodes too."""
        name = ufunc.__name__
        if method != "__call__" or options or name not in UFUNCS:
            raise ArgumentError(f"this use of np.{name} is not supported on graph values")
        return UFUNCS[name](*operands)

    def __array_function__(self, function: Any, _: object, arguments: Any, options: Any) -> Value:
        """So `np.sum(value)` and `np.where(...)` do as well."""
        name = function.__name__
        if name not in FUNCTIONS:
            raise ArgumentError(f"np.{name} is not supported on graph values")
        try:
            inspect.signature(FUNCTIONS[name]).bind(*arguments, **options)
        except TypeError as error:
            raise ArgumentError(f"this use of np.{name} is not supported on graph values: {error}") from None
        return FUNCTIONS[name](*arguments, **options)

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise ArgumentError(
            "a graph value holds no data. Use stratagemm's operators on it, and `where` for choices"
        )

    __bool__ = __iter__ = __float__ = __array__

    def __repr__(self) -> str:
        return f"<Value {self.op} {self.dtype} {show(self.shape)}>"


@dataclass(frozen=True)
class Parameter:
    """A Python number whose value comes at run time. Like any other, it takes the dtype of its neighbours."""

    like: complex  # the rules treat it as they would this one
    as_value: Callable[[DType], Value]


def named_sizes(node: Value) -> list[Symbol]:
    """Those in its shape and its attributes."""
    held = (node.shape, *node.attributes.values())
    return [size for x in held for size in (x if type(x) is tuple else (x,)) if type(size) is Symbol]


def _resolved(setting: Any, sizes: Mapping[str, int]) -> Any:
    if type(setting) is tuple:
        return tuple([_resolved(item, sizes) for item in setting])
    return setting.value(sizes) if type(setting) is Symbol else setting


def graph_of(*operands: Any) -> Graph:
    for operand in operands:
        if isinstance(operand, Value):
            return operand.graph
    raise ArgumentError("a graph value was given where NumPy's function takes no operand")


def source_of(value: Value) -> Value:
    """What it is a view of, or else itself."""
    while value.op.is_view:
        (value,) = value.operands
    return value


def _gathered(items: tuple[Any, ...]) -> Any:
    """NumPy's methods take `(2, 3)` and `2, 3` alike."""
    return items[0] if len(items) == 1 and isinstance(items[0], tuple | list) else items
