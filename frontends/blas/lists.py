"""The group form of the BLAS routines. With generated kernels, each is a case of the grouped product."""

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...core import arrays, dlpack
from ...core.dtypes import Array, DType, as_dtype
from ...core.errors import ArgumentError, Error, ShapeError
from ...core.sizes import show
from ...graph.ops import blas
from ...lowering.backends import overlaps
from ...runtime.lists import Reading
from ...schedules.common.problem import MOST_SOLVED, Structure
from ...strategy.explanation import Explanation
from ..eager.call_cache import Routing, plain
from ..eager.dispatch import DEFAULT_TARGET, Asking, gpu_target, graph_of, parsed
from ..grouped.problems import Problems
from ..grouped.running import attempt
from ..tracing import numbers
from ..tracing.attempts import is_tracing
from ..tracing.jit import Jitted

_OPERANDS = ("a", "x", "b", "y", "c")  # of those that a routine has, the last is its output
_SECOND, _PRODUCT = Jitted(lambda _, x: x, DEFAULT_TARGET), Jitted(lambda _, x, y: x * y, DEFAULT_TARGET)
_ALL_VECTORS = Reading.A_VECTOR | Reading.B_VECTOR | Reading.C_VECTOR


def number(factor: Any) -> complex:
    """A float, unless it has an imaginary part."""
    if type(factor) in (float, np.float32, np.float64) or (type(factor) is int and abs(factor) < 2**53):
        return float(factor)
    with contextlib.suppress(TypeError, ValueError, OverflowError, RuntimeError):
        if np.ndim(factor) == 0 and np.asarray(factor).dtype.kind in "biufcV":
            return value if (value := complex(factor)).imag else value.real
    raise ArgumentError(
        f"alpha and beta must each be a number, or in the group form a list; got {factor!r:.80}"
    )


def run(routine: Callable[..., Any], given: dict[str, Any]) -> Any:
    """`given` holds all of the routine's arguments."""
    if isinstance(given["target"], Routing):
        return None
    routine, name, arguments = (
        plain(routine),
        routine.__name__,
        dict(numbers.settled(given) if is_tracing.get() else given),
    )
    target, keys = arguments.pop("target"), [key for key in _OPERANDS if key in arguments]
    count, output, asking = len(arguments[keys[0]]), keys[-1], isinstance(target, Asking)
    for key, value in arguments.items():
        if key in ("alpha", "beta") and getattr(value, "ndim", 0) == 1:
            value = arrays.view(value, f"{name}: {key}").tolist()
        if isinstance(value, list | tuple):
            arguments[key] = tuple(value)
            if len(value) != count:
                raise ArgumentError(f"{name}: there are {count} problems, but {key} has {len(value)} entries")
        elif key in keys and not (key == output and value is None and routine.__defaults__):
            raise ArgumentError(
                f"{name}: {keys[0]} is a list, so {key} must be one too, got {type(value).__name__}"
            )
    if not count:
        parsed(target)
    results = None if asking else _together(name, arguments, keys, target)
    things = [] if results else [x for key in keys for x in arguments[key] or ()]
    if graph := graph_of(things):
        arguments[keys[0]] = tuple(map(graph.lift, arguments[keys[0]]))  # so that no problem runs at once
        return _one_by_one(routine, arguments, count, target)
    if not asking and gpu_target(target) and any(dlpack.gpu_of(x) is not None for x in things):
        _one_by_one(routine, arguments, count, Asking(target))  # so that a bad one is found before any write
        results = _one_by_one(routine, arguments, count, target)
    if results is None:
        arguments |= {
            key: _viewed(name, key, arguments[key], key == output) for key in keys if arguments[key]
        }
        if asking:
            nodes = [node for each in _one_by_one(routine, arguments, count, target) for node in each.nodes]
            apart = Explanation(str(parsed(target)), nodes, ["Each problem is a call of its own."])
            return _together(name, arguments, keys, target) or apart
        results = _together(name, arguments, keys, target) or _by_way_of_copies(
            routine, arguments, output, count, target
        )
    return results if given[output] is None else given[output]


def _viewed(name: str, key: str, things: Sequence[Any], written: bool) -> tuple[Array, ...]:
    read, rank = arrays.writable_view if written else arrays.view, 1 if key in "xy" else 2
    viewed = tuple([read(thing, f"{name}: {key}[{index}]") for index, thing in enumerate(things)])
    for index, array in enumerate(viewed):
        if array.ndim != rank:
            raise ShapeError(
                f"{name}: {key}[{index}] must be a {('vector', 'matrix')[rank - 1]}, got {show(array.shape)}"
            )
    return viewed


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
) -> list[Array]:
    """A call for each problem. Nothing is written until all have succeeded."""
    name, outputs = routine.__name__, arguments[output]
    copies = outputs and tuple([arrays.copy(x, as_dtype(x.dtype, f"{name}: {output}")) for x in outputs])
    results = _one_by_one(routine, arguments | {output: copies}, count, target)
    if not outputs:
        return results
    overlaps.refuse_shared(outputs)
    for index, (array, result) in enumerate(zip(outputs, results, strict=True)):
        kept: Any = True
        if output == "c" and (uplo := arguments.get("uplo")):
            lower = np.tri(len(array), dtype=bool)
            kept = lower if blas.triangle(name, uplo[index] if type(uplo) is tuple else uplo) > 0 else lower.T
        np.copyto(array, result, where=kept)
    return results


def _together(name: str, arguments: dict[str, Any], keys: Sequence[str], target: Any) -> Any:
    """None unless the arrays fit as they are, and are for generated code or a library's grouped product."""
    firsts = [arguments[key][0] for key in keys if arguments[key]]
    if name not in _GROUPED or set(map(type, firsts)) != {np.ndarray} or gpu_target(target):
        return None
    if target != DEFAULT_TARGET and name != "gemm_batch" and parsed(target).libs:
        return None
    if not _suits(name, len(keys) - 1, *[first.dtype for first in firsts]):
        return None
    factors = {key: _each(number, arguments[key]) for key in ("alpha", "beta") if key in arguments}
    try:
        problems = _GROUPED[name](name, **arguments | factors)
    except (
        AttributeError,
        IndexError,
        TypeError,
    ):  # something that is not an array of the right rank, or a bad flag
        return None
    return problems and attempt(problems._replace(name=name), None, target)


@functools.lru_cache(maxsize=256)
def _suits(name: str, inputs: int, *dtypes: DType) -> bool:
    dtypes = tuple(as_dtype(dtype, name) for dtype in dtypes)
    common = blas.common_dtype(name, list(dtypes[:inputs]), dtypes[inputs] if len(dtypes) > inputs else None)
    return name == "gemm_batch" or set(dtypes) == {common}


def _each(function: Callable[..., Any], *options: Any) -> Any:
    """Of options that are each one value, or a tuple with one for each problem."""
    if tuple not in map(type, options):
        return function(*options)
    count = next(len(option) for option in options if type(option) is tuple)
    return tuple(map(function, *(x if type(x) is tuple else (x,) * count for x in options), strict=True))


@functools.cache
def _is_not(name: str, flag: str, usual: str) -> Callable[[Any], bool]:
    return functools.lru_cache(maxsize=16)(lambda given: blas.choice(name, flag, given) != usual)


@functools.lru_cache(maxsize=64, typed=True)
def _structure(name: str, uplo: Any, flipped: bool = False, unit: Any = False) -> Structure:
    return Structure(
        blas.triangle(name, uplo) * (-1 if flipped else 1), name == "trsm_batch", blas.unit(name, unit)
    )


def _operand(name: str, flag: str, matrices: tuple[Array, ...], trans: Any) -> tuple[tuple[Array, ...], Any]:
    """The matrices, conjugated where that is asked for, and whether each is transposed."""
    if matrices[0].dtype.kind == "c" and (plain := _each(_is_not(name, flag, "c"), trans)) is not True:
        matrices = _each(lambda x, same: x if same else x.conj(), matrices, plain)
    return matrices, _each(_is_not(name, flag, "n"), trans)


def _gemm(name: str, a: Any, b: Any, c: Any, alpha: Any, beta: Any, trans_a: Any, trans_b: Any) -> Problems:
    (a, flip_a), (b, flip_b) = _operand(name, "trans_a", a, trans_a), _operand(name, "trans_b", b, trans_b)
    return Problems(a, b, c, flip_a, flip_b, alpha, beta)


def _gemv(name: str, a: Any, x: Any, y: Any, alpha: Any, beta: Any, trans: Any) -> Problems:
    """As rows, y is x times the transpose."""
    a, flip = _operand(name, "trans", a, trans)
    return Problems(
        x, a, y, False, _each(operator.not_, flip), alpha, beta, reading=Reading.A_VECTOR | Reading.C_VECTOR
    )


def _gemmt(name: str, uplo: Any, **others: Any) -> Problems:
    return _gemm(name, **others)._replace(structure=_each(_structure, name, uplo), reading=Reading.SQUARE_C)


def _syrk(name: str, a: Any, c: Any, alpha: Any, beta: Any, uplo: Any, trans: Any) -> Problems:
    flip = _each(_is_not(name, "trans", "n"), trans)
    return Problems(
        a, a, c, flip, _each(operator.not_, flip), alpha, beta, structure=_each(_structure, name, uplo)
    )


def _trsm(
    name: str, a: Any, b: Any, alpha: Any, side: Any, uplo: Any, trans: Any, unit_diagonal: Any
) -> Problems | None:
    (a, flip), right = _operand(name, "trans", a, trans), _each(_is_not(name, "side", "left"), side)
    flip, b = (
        _each(operator.ne, flip, right),
        _each(lambda x, turned: x.T if turned else x, b, right) if right else b,
    )
    structure = _each(_structure, name, uplo, flip, unit_diagonal)
    return (
        Problems(a, b, b, flip, False, alpha, structure=structure)
        if max(map(len, a)) <= MOST_SOLVED
        else None
    )


def _dgmm(name: str, a: Any, x: Any, c: Any, side: Any) -> Problems | None:
    """With nothing to sum, the epilogue does all the work."""
    right = _each(_is_not(name, "side", "left"), side)
    if _each(lambda matrix, turned: (matrix.shape[turned],), a, right) != tuple(
        [vector.shape for vector in x]
    ):
        return None
    factors = (
        x if right is True else _each(lambda vector, turned: vector if turned else vector[:, None], x, right)
    )
    return Problems(
        a, a, c, epilogue=_PRODUCT, extras=tuple(zip(a, factors, strict=True)), reading=Reading.NO_SUM
    )


def _axpby(name: str, x: Any, y: Any, alpha: Any, beta: Any = 1.0) -> Problems | None:
    """x is the product of [1] and x as a row, unless it is complex, where 1 times inf has a NaN part."""
    if x[0].dtype.kind == "c":
        return None
    return Problems((_one(x[0].dtype),) * len(x), x, y, alpha=alpha, beta=beta, reading=_ALL_VECTORS)


@functools.cache
def _one(dtype: DType) -> Array:
    return np.ones(1, dtype)


def _copy(name: str, x: Any, y: Any) -> Problems:
    return Problems(x, x, y, epilogue=_SECOND, extras=x, reading=_ALL_VECTORS | Reading.NO_SUM)


_GROUPED: dict[str, Callable[..., Problems | None]] = {
    "gemm_batch": _gemm,
    "gemv_batch": _gemv,
    "syrk_batch": _syrk,
    "gemmt": _gemmt,
    "trsm_batch": _trsm,
    "dgmm_batch": _dgmm,
    "axpy_batch": _axpby,
    "axpby": _axpby,
    "copy_batch": _copy,
}
