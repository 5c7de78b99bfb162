"""The ops for the BLAS routines that a library can serve whole.

A node's operands are its inputs, then [alpha, beta], then the output's old value if that is needed. The
attributes `alpha` and `beta` are 0 or 1 if the factor is known to be, and otherwise None.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ...core.dtypes import Array
from ...core.sizes import Shape
from ..op import FLAG, Op, TensorType, expect
from ..value import Value
from . import layout

if TYPE_CHECKING:
    from ..samples import Sample

FLOATS = tuple(map(np.dtype, ("float32", "float64", "complex64", "complex128")))
LOWER, UPPER = 1, -1
_FACTOR = (0, 1, None)
_ATTRIBUTES = {"inputs": (1, 2), "alpha": _FACTOR, "beta": _FACTOR, "triangle": (0, LOWER, UPPER)}


# A routine's own rule takes its inputs and its attributes, and gives the rows and columns of its result.
def _product_sides(what: str, a: Value, b: Value, **_: Any) -> Shape:
    a.graph.same(a.shape[-1], b.shape[-2], what, "the summed sizes must be equal")
    return a.shape[-2], b.shape[-1]


def _solve_sides(what: str, a: Value, b: Value, **_: Any) -> Shape:
    a.graph.same(a.shape[-2], a.shape[-1], what, "a must be square")
    a.graph.same(a.shape[-1], b.shape[-2], what, "a must fit b's rows, or on the right its columns")
    return b.shape[-2:]


def _scaling_sides(what: str, a: Value, x: Value, *, right: bool) -> Shape:
    along, across = (-1, -2) if right else (-2, -1)
    a.graph.same(x.shape[along], a.shape[along], what, f"x must fit a's {'columns' if right else 'rows'}")
    expect(x.shape[across] == 1, what, "x must be a vector")
    return a.shape[-2:]


def _solved(a: Array, b: Array, *, held: int, unit: bool) -> Array:
    x = np.array(b)
    for row in range(a.shape[-1])[::held]:
        known = slice(row) if held == LOWER else slice(row + 1, None)
        x[..., row, :] -= (a[..., row, known, None] * x[..., known, :]).sum(-2)
        x[..., row, :] /= 1 if unit else a[..., row, row, None]
    return x


def _dominate_diagonal(node: Value, arrays: Sequence[Array | None]) -> None:
    if (a := arrays[0]) is not None:
        a /= max(a.shape[-1], 1)
        np.einsum("...ii->...i", a)[...] = 1


class Routine(NamedTuple):
    """What sets one apart from the others."""

    inputs: int
    sides: Callable[..., Shape]
    compute: Callable[..., Any]  # in NumPy, before alpha and beta
    sample_inputs: Callable[[Sample], Sequence[Value]]
    sample_factors: tuple[int, int] = (2, 3)
    attributes: Mapping[str, tuple[Any, ...]] = {}  # its own, with their values
    is_triangular: bool = False  # it writes one triangle of its result
    gives_column: bool = False
    takes_beta: bool = True
    condition: Callable[..., None] | None = None


def _infer(
    routine: Routine, what: str, *operands: Value, shape: Shape, inputs: int, triangle: int, **settings: Any
) -> TensorType:
    graph, dtype = operands[0].graph, operands[0].dtype
    factors, *olds = operands[inputs:]
    _, beta = settings.pop("alpha"), settings.pop("beta")
    expect(dtype in FLOATS and all(x.dtype == dtype for x in operands), what, "it takes floats of one dtype")
    has_operands = inputs == routine.inputs and factors.shape == (2,) and len(olds) <= 1
    expect(has_operands and bool(triangle) == routine.is_triangular, what, "it does not take these operands")
    expect(beta == 0 or (olds and routine.takes_beta), what, "beta has nothing to multiply")
    rows, columns = routine.sides(what, *operands[:inputs], **settings)
    if routine.is_triangular:
        graph.same(rows, columns, what, "the result must be square")
    expect(columns == 1 or not routine.gives_column, what, "the result must be a vector")
    for x in operands[:inputs]:
        layout.check_broadcasts(x, (*shape[:-2], *x.shape[-2:]), what)
    for given in ((*shape[:-2], rows, columns), *(old.shape for old in olds)):
        for size, wanted in zip(given, shape, strict=True):
            graph.require(size, "==", wanted, what)
    return shape, dtype


def _updated(
    routine: Routine, node: Value, *arrays: Array, shape: Any, inputs: int, triangle: int, **settings: Any
) -> Any:
    (alpha, beta), *old = arrays[inputs:]
    del settings["alpha"], settings["beta"]
    y = routine.compute(*arrays[:inputs], **settings)
    y = (alpha * y if alpha else np.zeros_like(y)) + (beta * old[0] if beta else 0)
    if triangle:
        lower = np.tri(*shape[-2:], dtype=np.int8) > 0
        y = np.where(lower if triangle == LOWER else lower.T, y, old[0] if old else 0)
    return np.broadcast_to(y, shape)


def _sample(name: str, routine: Routine, s: Sample) -> Value:
    inputs, (alpha, beta) = routine.sample_inputs(s), routine.sample_factors
    own = {key: values[0] for key, values in routine.attributes.items()}
    shape = (2, *routine.sides(name, *inputs, **own))
    olds = [s.numbers(shape, "float64")] if beta else []  # type: ignore[arg-type]
    return s.graph.add(
        OPS[name],
        *inputs,
        s.given(np.array([alpha, beta], float)),
        *olds,
        shape=shape,
        inputs=len(inputs),
        alpha=alpha if alpha in _FACTOR else None,
        beta=beta if beta in _FACTOR else None,
        triangle=LOWER if routine.is_triangular else 0,
        **own,
    )


def _matrices(*sides: tuple[int, int]) -> Callable[[Sample], list[Value]]:
    """None has a zero, so a triangle of one can be solved."""
    return lambda s: [s.numbers((2, *each), "float64") + 1 for each in sides]


def _with_its_transpose(s: Sample) -> list[Value]:
    a = s.numbers((2, 5, 3), "float64")
    return [a, a.mT]


def _vector_update(factors: tuple[int, int]) -> Routine:
    return Routine(
        1,
        lambda _, x: x.shape[-2:],
        lambda x: x,
        _matrices((9, 1)),
        factors,
        gives_column=True,
        takes_beta=factors[1] != 0,
    )


_ROUTINES = {
    "gemv_batch": Routine(2, _product_sides, np.matmul, _matrices((5, 3), (3, 1)), gives_column=True),
    "syrk_batch": Routine(2, _product_sides, np.matmul, _with_its_transpose, is_triangular=True),
    "gemmt": Routine(2, _product_sides, np.matmul, _matrices((5, 3), (3, 5)), is_triangular=True),
    "trsm_batch": Routine(
        2,
        _solve_sides,
        _solved,
        _matrices((5, 5), (5, 3)),
        sample_factors=(2, 0),
        attributes={"held": (LOWER, UPPER), "unit": FLAG},
        takes_beta=False,
        condition=_dominate_diagonal,
    ),
    "dgmm_batch": Routine(
        2,
        _scaling_sides,
        lambda a, x, right: a * x,
        _matrices((5, 3), (5, 1)),
        sample_factors=(1, 0),
        attributes={"right": FLAG},
        takes_beta=False,
    ),
    "axpy_batch": _vector_update((2, 1)),
    "axpby": _vector_update((2, 3)),
    "copy_batch": _vector_update((1, 0)),
}
OPS = {
    name: Op(
        name,
        infer=functools.partial(_infer, routine),
        reference=functools.partial(_updated, routine),
        samples=[functools.partial(_sample, name, routine)],
        attributes={**_ATTRIBUTES, **routine.attributes},
        declared=("shape",),
        condition=routine.condition,
        is_for_libraries=True,
    )
    for name, routine in _ROUTINES.items()
}
SYRK, TRSM, DGMM, AXPBY = (OPS[name] for name in ("syrk_batch", "trsm_batch", "dgmm_batch", "axpby"))
PRODUCTS = (OPS["gemv_batch"], SYRK, OPS["gemmt"])
