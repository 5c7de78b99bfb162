"""The group form of the BLAS routines. With generated kernels, each is a case of the grouped product."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..core import arrays
from ..core.dtypes import Array, as_dtype
from ..core.errors import ArgumentError, Error, ShapeError
from ..core.sizes import show
from ..core.target import Target
from ..graph import blas
from ..graph.value import Value
from ..schedules.groups.body import MOST_SOLVED
from ..schedules.problem import Structure
from ..strategy.explanation import Explanation
from .dispatch import Asking
from .grouped import multiply
from .jit import Jitted
from .problems import Problems

_OPERANDS = ("a", "x", "b", "y", "c")  # of those that a routine has, the last is its output
_LISTS = (list, tuple)


def number(factor: Any) -> complex:
    """A float, unless it has an imaginary part."""
    if type(factor) is float or (type(factor) is int and abs(factor) < 2**53):
        return float(factor)
    try:
        if np.ndim(factor) == 0 and np.asarray(factor).dtype.kind in "biufcV":
            return value if (value := complex(factor)).imag else value.real
    except (TypeError, ValueError, OverflowError):
        pass
    raise ArgumentError(
        f"alpha and beta must each be a number, or in the group form a list of them; got {factor!r:.80}"
    )


def run(routine: Callable[..., Any], given: dict[str, Any]) -> Any:
    """`given` holds all of the routine's arguments."""
    name, arguments = routine.__name__, dict(given)
    target, keys = arguments.pop("target"), [key for key in _OPERANDS if key in arguments]
    count, output = len(arguments[keys[0]]), keys[-1]
    for key, value in arguments.items():
        if key in ("alpha", "beta") and getattr(value, "ndim", 0) == 1:
            value = np.asarray(value).tolist()
        if isinstance(value, _LISTS):
            arguments[key] = tuple(value)
            if len(value) != count:
                raise ArgumentError(f"{name}: there are {count} problems, but {key} has {len(value)} entries")
        elif key in keys and not (key == output and value is None and routine.__defaults__):
            raise ArgumentError(
                f"{name}: {keys[0]} is a list, so {key} must be one too, got {type(value).__name__}"
            )
    things = [arguments[key] for key in keys if arguments[key] is not None]
    if not count and not isinstance(target, Asking):
        return []
    if any(Value in set(map(type, each)) for each in things):
        return _one_by_one(routine, arguments, count, target)
    for key in keys:
        if arguments[key] is not None and set(map(type, arguments[key])) != {np.ndarray}:
            read = arrays.writable_view if key == output else arrays.view
            arguments[key] = tuple(
                [read(x, f"{name}: {key}[{index}]") for index, x in enumerate(arguments[key])]
            )
    parsed = (
        Target.parse(target.target if isinstance(target, Asking) else target) if target != "llvm" else None
    )
    results = None
    if count and name in _GROUPED and (name == "gemm_batch" or not (parsed and parsed.libs)):
        results = _together(name, arguments, keys, target)
    if results is None:
        results = _by_way_of_copies(routine, arguments, output, count, target)
    return results if given[output] is None or isinstance(target, Asking) else given[output]


def _one_by_one(routine: Callable[..., Any], arguments: dict[str, Any], count: int, target: Any) -> list[Any]:
    results = []
    for index in range(count):
        try:
            results.append(
                routine(
                    **{key: x[index] if type(x) is tuple else x for key, x in arguments.items()},
                    target=target,
                )
            )
        except Error as error:
            raise type(error)(f"problem {index}: {error}") from None
    return results


def _by_way_of_copies(
    routine: Callable[..., Any], arguments: dict[str, Any], output: str, count: int, target: Any
) -> Any:
    """A call for each problem. Nothing is written until all have succeeded."""
    name, outputs = routine.__name__, arguments[output]
    for key in _OPERANDS:
        rank = 1 if key in "xy" else 2
        for index, x in enumerate(arguments.get(key) or ()):
            if x.ndim != rank:
                raise ShapeError(
                    f"{name}: {key}[{index}] must be a {('vector', 'matrix')[rank - 1]}, got {show(x.shape)}"
                )
    if isinstance(target, Asking):
        explanations = _one_by_one(routine, arguments, count, target)
        nodes = [node for each in explanations for node in each.nodes]
        return Explanation(str(Target.parse(target.target)), nodes, ["Each problem is a call of its own."])
    copies = outputs and tuple([arrays.copy(x, as_dtype(x.dtype, f"{name}: {output}")) for x in outputs])
    results = _one_by_one(routine, arguments | {output: copies}, count, target)
    if outputs:
        triangles = (
            _each(lambda uplo: Structure(blas.triangle(name, uplo)), arguments["uplo"])
            if output == "c" and "uplo" in arguments
            else Structure()
        )
        problems = _pointwise(name, _SECOND, [*map(_as_matrix, outputs)], [*map(_as_matrix, results)])
        multiply(problems._replace(structure=triangles), None, replace(Target.parse(target), libs=()))
    return results


def _together(name: str, arguments: dict[str, Any], keys: Sequence[str], target: Any) -> Any:
    """None if a shape does not fit, or the dtypes differ. The calls for single problems deal with those."""
    operands = {key: arguments[key] for key in keys if arguments[key] is not None}
    dtypes = [{x.dtype for x in each} for each in operands.values()]
    ranks_fit = all({x.ndim for x in each} == {1 if key in "xy" else 2} for key, each in operands.items())
    if not ranks_fit or max(map(len, dtypes)) > 1:
        return None
    types = [as_dtype(dtype, name) for (dtype,) in dtypes]
    given = keys[-1] in operands
    dtype = blas.common_dtype(name, types[: len(keys) - 1], types[-1] if given else None)
    if name != "gemm_batch" and set(types) != {dtype}:
        return None
    factors = {key: _each(number, arguments[key]) for key in ("alpha", "beta") if key in arguments}
    if (problems := _GROUPED[name](name, **arguments | factors)) is None:
        return None
    results = multiply(problems._replace(name=name), None, target)
    return (
        [x[:, 0] for x in results]
        if name == "gemv_batch" and not given and type(results) is list
        else results
    )


def _each(function: Callable[..., Any], *options: Any) -> Any:
    """Of options that are each one value, or a tuple with one for each problem."""
    if not (counts := [len(option) for option in options if type(option) is tuple]):
        return function(*options)
    return tuple(map(function, *(x if type(x) is tuple else (x,) * counts[0] for x in options)))


def _operand(name: str, flag: str, matrices: tuple[Array, ...], trans: Any) -> tuple[tuple[Array, ...], Any]:
    """The matrices, conjugated where that is asked for, and whether each is transposed."""
    how = _each(functools.partial(blas.choice, name, flag), trans)
    if matrices[0].dtype.kind == "c" and "c" in how:
        matrices = _each(lambda x, way: x.conj() if way == "c" else x, matrices, how)
    return matrices, _each("n".__ne__, how)


def _gemm(name: str, a: Any, b: Any, c: Any, alpha: Any, beta: Any, trans_a: Any, trans_b: Any) -> Problems:
    (a, flip_a), (b, flip_b) = _operand(name, "trans_a", a, trans_a), _operand(name, "trans_b", b, trans_b)
    return Problems(a, b, c, flip_a, flip_b, alpha, beta)


def _gemv(name: str, a: Any, x: Any, y: Any, alpha: Any, beta: Any, trans: Any) -> Problems:
    a, flip = _operand(name, "trans", a, trans)
    return Problems(
        a, tuple([v[:, None] for v in x]), y and tuple([v[:, None] for v in y]), flip, False, alpha, beta
    )


def _triangular(name: str, p: Problems, uplo: Any) -> Problems | None:
    rows, columns = (
        _each(lambda x, flip: x.shape[flip], p.a, p.transpose_a),
        _each(lambda x, flip: x.shape[not flip], p.b, p.transpose_b),
    )
    if rows != columns:
        return None
    return p._replace(structure=_each(lambda side: Structure(blas.triangle(name, side)), uplo))


def _syrk(name: str, a: Any, c: Any, alpha: Any, beta: Any, uplo: Any, trans: Any) -> Problems:
    flip = _each(lambda way: blas.choice(name, "trans", way) != "n", trans)
    structure = _each(lambda side: Structure(blas.triangle(name, side)), uplo)
    return Problems(a, a, c, flip, _each(lambda flipped: not flipped, flip), alpha, beta, structure=structure)


def _gemmt(name: str, uplo: Any, **others: Any) -> Problems | None:
    return _triangular(name, _gemm(name, **others), uplo)


def _trsm(
    name: str, a: Any, b: Any, alpha: Any, side: Any, uplo: Any, trans: Any, unit_diagonal: Any
) -> Problems | None:
    (a, flip), right = (
        _operand(name, "trans", a, trans),
        _each(lambda way: blas.choice(name, "side", way) == "right", side),
    )
    flip, b = (
        _each(bool.__ne__, flip, right),
        _each(lambda x, turned: x.T if turned else x, b, right) if right else b,
    )

    def structure(held: Any, flipped: bool, unit: Any) -> Structure:
        return Structure(blas.triangle(name, held) * (-1 if flipped else 1), True, blas.unit(name, unit))

    if [x.shape for x in a] != [(len(x),) * 2 for x in b] or max(map(len, b)) > MOST_SOLVED:
        return None
    return Problems(a, b, b, flip, False, alpha, structure=_each(structure, uplo, flip, unit_diagonal))


def _as_matrix(x: Array) -> Array:
    return x if x.ndim == 2 else x[None]


def _pointwise(name: str, formula: Jitted, outputs: Sequence[Array], *extras: Sequence[Any]) -> Problems:
    """A product with nothing to sum, whose epilogue does all the work."""
    hollow = _hollow(outputs[0].dtype)
    a, b = tuple([hollow((len(x), 0)) for x in outputs]), tuple([hollow((0, x.shape[1])) for x in outputs])
    return Problems(
        a, b, tuple(outputs), epilogue=formula, extras=tuple(zip(*extras, strict=True)), name=name
    )


@functools.cache
def _hollow(dtype: Any) -> Callable[[tuple[int, int]], Array]:
    return functools.lru_cache(maxsize=1024)(lambda shape: np.empty(shape, dtype))


_SECOND = Jitted(lambda _, x: x, "llvm")
_PRODUCT = Jitted(lambda _, x, y: x * y, "llvm")


def _dgmm(name: str, a: Any, x: Any, c: Any, side: Any) -> Problems | None:
    right = _each(lambda way: blas.choice(name, "side", way) == "right", side)
    shapes = [matrix.shape for matrix in a]
    if (c and shapes != [matrix.shape for matrix in c]) or _each(
        tuple.__getitem__, tuple(shapes), right
    ) != tuple(map(len, x)):
        return None
    outputs = c or [np.empty(shape, a[0].dtype) for shape in shapes]
    return _pointwise(
        name, _PRODUCT, outputs, a, _each(lambda v, turned: v if turned else v[:, None], x, right)
    )


def _update(name: str, x: Any, y: Any, alpha: Any = 1, beta: Any = None) -> Problems | None:
    """alpha x is the product of [[1]] and x as a row."""
    if list(map(len, x)) != list(map(len, y)):
        return None
    rows, outputs = tuple([v[None] for v in x]), tuple([v[None] for v in y])
    if name == "copy_batch":
        return _pointwise(name, _SECOND, outputs, rows)
    return Problems(
        (np.ones((1, 1), x[0].dtype),) * len(x), rows, outputs, alpha=alpha, beta=1 if beta is None else beta
    )


_GROUPED: dict[str, Callable[..., Problems | None]] = {
    "gemm_batch": _gemm,
    "gemv_batch": _gemv,
    "syrk_batch": _syrk,
    "gemmt": _gemmt,
    "trsm_batch": _trsm,
    "dgmm_batch": _dgmm,
    **dict.fromkeys(("axpy_batch", "axpby", "copy_batch"), _update),
}
