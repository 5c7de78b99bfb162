"""A node of a graph, with NumPy's operators and methods."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn, cast

from numpy.typing import DTypeLike

from ..core.dtypes import DType
from ..core.errors import ArgumentError
from ..core.sizes import Shape, show
from ..core.symbols import Size

if TYPE_CHECKING:
    from .ir import Graph

# Ops that only change how memory is addressed.
VIEWS = ("view", "reshape", "slice", "broadcast", "diagonal", "ordered")
SIZE_ATTRIBUTES = ("start", "starts", "values")  # those that may hold named sizes


def _binary(op: str, reflected: bool = False) -> Callable[[Value, Any], Value]:
    def method(self: Value, other: Any) -> Value:
        if other is None or type(other) is str:
            return cast(Value, NotImplemented)
        return pointwise.apply(op, *((other, self) if reflected else (self, other)))

    return method


def _reduction(kind: str) -> Callable[..., Value]:
    def method(self: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
        return lines.reduce(self, kind, axis, keepdims)

    return method


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """A node of a graph, and the tensor that it gives. `==` adds a node, so compare values with `is`."""

    graph: Graph
    op: str
    operands: tuple[Value, ...]
    attributes: Mapping[str, Any]
    shape: Shape
    dtype: DType

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def T(self) -> Value:
        """All axes reversed."""
        return layout.transpose(self)

    @property
    def mT(self) -> Value:
        """The last two axes swapped."""
        return layout.matrix_transpose(self)

    def transpose(self, *axes: Any) -> Value:
        return layout.transpose(self, _gathered(axes) if axes else None)

    def swapaxes(self, first: int, second: int) -> Value:
        return layout.swap_axes(self, first, second)

    def reshape(self, *shape: Any) -> Value:
        return layout.reshape(self, _gathered(shape))

    def astype(self, dtype: DTypeLike) -> Value:
        return pointwise.cast(self, dtype)

    def conj(self) -> Value:
        return pointwise.apply("conjugate", self)

    def __getitem__(self, key: Any) -> Value:
        return indexing.subscript(self, key)

    def __matmul__(self, other: Any) -> Value:
        return products.matmul(self, self.graph.lift(other))

    def __rmatmul__(self, other: Any) -> Value:
        return products.matmul(self.graph.lift(other), self)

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

    def __neg__(self) -> Value:
        return pointwise.apply("negative", self)

    def __abs__(self) -> Value:
        return pointwise.apply("absolute", self)

    def __invert__(self) -> Value:
        return pointwise.apply("invert", self)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Value:
        """So `array @ value` and `np.exp(value)` add nodes too."""
        name = ufunc.__name__
        if method != "__call__" or options or (name != "matmul" and name not in pointwise.SIGNATURES):
            raise ArgumentError(f"this use of np.{name} is not supported on graph values")
        if name == "matmul":
            return products.matmul(*(self.graph.lift(operand) for operand in operands))
        return pointwise.apply(name, *operands)

    def __array_function__(self, function: Any, _: object, arguments: Any, options: Any) -> Value:
        """So `np.sum(value)` and `np.where(...)` do as well."""
        return numpy_functions.apply(self.graph, function.__name__, arguments, options)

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


def sizes_of(node: Value) -> list[Size]:
    """Those of its shape and its attributes."""
    held = (node.attributes.get(name, ()) for name in SIZE_ATTRIBUTES)
    return [*node.shape, *(size for x in held for size in (x if isinstance(x, tuple | list) else (x,)))]


def _gathered(items: tuple[Any, ...]) -> Any:
    """NumPy's methods take `(2, 3)` and `2, 3` alike."""
    return items[0] if len(items) == 1 and isinstance(items[0], tuple | list) else items


from . import indexing, layout, lines, numpy_functions, pointwise, products  # noqa: E402  (they build on Value)
