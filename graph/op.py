"""What defines an op, and the registry of them all."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any

from ..core.dtypes import DType
from ..core.errors import ArgumentError, ShapeError, unknown
from ..core.sizes import Shape
from ..core.symbols import Symbol

if TYPE_CHECKING:
    from .samples import Sample
    from .value import Value

type TensorType = tuple[Shape, DType]

# What an attribute may be: an instance of a type, or one of a tuple of values.
FLAG = (False, True)
NUMBER = int | float
SIZE = int | Symbol


class Sizes(tuple[int | Symbol, ...]):
    """Marks an attribute that is a tuple of sizes."""


REGISTRY: dict[str, Op] = {}


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    """Making one registers it.

    A node's *settings* are its attributes, and its shape or dtype if the op has those `declared`.
    """

    name: str
    _: KW_ONLY
    # `infer(what, *operands, **settings)` checks a node and gives its type. `what` starts any error.
    infer: Callable[..., TensorType]
    # `reference(node, *arrays, **settings)` is what it means, in NumPy. Floats come in double precision.
    reference: Callable[..., Any]
    # Each builds a small graph that uses the op. Tests and a GPU's self-checks run them.
    samples: Sequence[Callable[[Sample], Value]] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)
    optional_attributes: Mapping[str, Any] = field(default_factory=dict)
    declared: tuple[str, ...] = ()  # "shape" or "dtype", if the operands do not settle it
    # `decompose(name, *operands, **settings)` says it in other ops, for a target with no implementation.
    decompose: Callable[..., Value] | None = None
    # `condition(node, arrays)` changes made-up operands so that they are valid. A constant's array is None.
    condition: Callable[..., None] | None = None

    is_view: bool = False  # it only changes how memory is addressed
    is_pointwise: bool = False
    is_product: bool = False  # of its first operand and its second, which may be packed weights
    is_for_libraries: bool = False  # so it is never folded away when a library or a forced row could serve it
    takes_prologue: bool = False  # pointwise ops before it are fused into its kernel
    takes_epilogue: bool = False  # and those after it

    def __post_init__(self) -> None:
        if REGISTRY.setdefault(self.name, self) is not self:
            raise ArgumentError(f"there is already an op named {self.name!r}")

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return named, (self.name,)

    def accepts(self, attributes: Mapping[str, Any]) -> bool:
        """For attributes that our own code did not make."""
        valid = {**self.attributes, **self.optional_attributes}
        has_keys = self.attributes.keys() <= attributes.keys() <= valid.keys()
        return has_keys and all(_is_valid(value, valid[key]) for key, value in attributes.items())


def named(name: str) -> Op:
    if name not in REGISTRY:
        raise ArgumentError(unknown("op", name, REGISTRY))
    return REGISTRY[name]


def _is_valid(value: Any, valid: Any) -> bool:
    if isinstance(valid, tuple):
        return value in valid and type(value) is not float
    return isinstance(value, tuple if valid is Sizes else valid)


def expect(condition: object, what: str, rule: str, kind: type[Exception] = ShapeError) -> None:
    """For type rules."""
    if not condition:
        raise kind(f"{what}: {rule}")
