"""Sorts problems by their options, and runs them if their arrays fit as they are.

Only the native walk can look at every array in time. It holds each to the first of its list, so only those
are looked at here.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import DTypeLike

from ...codegen.formulas import Formula
from ...codegen.roster import EXTRAS, B, C
from ...core import arrays
from ...core.cpus import CPU
from ...core.dtypes import Array, DType, as_dtype
from ...core.errors import DTypeError, OutOfMemoryError
from ...core.packing import Format, PackedWeights
from ...lowering.backends import lists
from ...lowering.backends.lists import Part, Runner, Source
from ...runtime.lists import Reading
from ...schedules.common.problem import Kind
from ..eager import entries
from ..eager.dispatch import Asking, parsed
from . import post_ops
from .post_ops import Recipe, Traced
from .problems import OP, Problems

_FLIPS = {
    (a, b): Reading.A_TRANSPOSED * a | Reading.B_TRANSPOSED * b for a in (False, True) for b in (False, True)
}


def ran_plainly(a: tuple[Any, ...], b: tuple[Any, ...], c: tuple[Any, ...], target: Any) -> bool:
    """Bare products into given arrays. A few small ones cannot afford the reading of options."""
    if not (
        len(a) == len(b) == len(c) > 0
        and type(a[0]) is type(b[0]) is type(c[0]) is np.ndarray
        and type(target) is str
    ):
        return False
    found = _plain_runner(a[0].dtype, b[0].dtype, c[0].dtype, target)
    return found is not None and found[0].run([Part(found[1], (a, b, c))], fresh=False) is True


@functools.lru_cache(maxsize=64)
def _plain_runner(a: DType, b: DType, c: DType, target: str) -> tuple[Runner, Kind] | None:
    kind = post_ops.plain_kind(a, b, c) if a.isnative and b.isnative and c.isnative else None
    return kind and (entries.runner(OP, (kind,), target), kind)


def attempt(p: Problems, out_dtype: DTypeLike | None, target: Any, marks: Sequence[object] = ()) -> Any:
    """The results, or None if anything needs converting or is wrong. Then nothing has been written.

    Problems with different `marks` are kept apart.
    """
    if (columns := _differences(p)) is None:
        return None
    kinds: dict[object, list[int]] = {}
    for index, key in enumerate(zip(*columns, *[marks] * bool(marks), strict=True)):
        kinds.setdefault(key, []).append(index)
    sorted_problems = [p.taken(indices) for indices in kinds.values()] or [p] * bool(p.a)
    if not all(map(_starts_well, sorted_problems)) or (
        kinds and len({(x.a[0].dtype, x.b[0].dtype, x.c and x.c[0].dtype) for x in sorted_problems}) > 1
    ):
        return None
    asking, packs = isinstance(target, Asking), PackedWeights in [type(x.b[0]) for x in sorted_problems]
    cpu = parsed(target).cpu if asking or packs else None
    parts = [part for x in sorted_problems if (part := _part(x, out_dtype, cpu, asking))]
    if len(parts) < len(sorted_problems):
        return None
    if asking:
        return lists.explain(OP, parts, parsed(target))
    runner = entries.runner(OP, tuple([part.kind for part in parts]), target)
    if (done := runner.run(parts, fresh=p.c is None)) is None:
        return None
    if not done:  # as if `out` were separate
        runner.run([_with_copies(part) for part in parts], fresh=True)
    if p.c is not None or len(parts) == 1:
        return list(p.c or parts[0].sources[C])
    found = {
        index: x
        for indices, part in zip(kinds.values(), parts, strict=True)
        for index, x in zip(indices, part.sources[C], strict=True)
    }
    return [found[index] for index in range(len(p.a))]


def _differences(p: Problems) -> list[Iterable[object]] | None:
    """For each option that calls for different code, its value in each problem. None if one is not plain."""
    columns: list[Iterable[object]] = [p.structure] if type(p.structure) is tuple else []
    for flags in (p.transpose_a, p.transpose_b):
        if type(flags) is not bool:
            if type(flags) is not tuple or set(map(type, flags)) != {bool}:
                return None
            columns.append(flags)
    for factors in (p.alpha, p.beta):
        if type(factors) is tuple:
            if not set(map(type, factors)) <= {int, float, complex}:
                return None
            if 0 in factors:
                columns.append(map(bool, factors))
            if (
                getattr(p.a[0], "dtype", np.dtype(float)).kind not in "fc"
            ):  # a fraction would cost others their exactness
                columns.append([factor.real % 1 == 0 for factor in factors])
    if type(p.epilogue) is tuple:
        columns.append(map(id, p.epilogue))
    if p.b and (type(p.b[0]) is PackedWeights or columns):
        forms = [(x.format, x.ndim) if type(x) is PackedWeights else None for x in p.b]
        columns += [forms] * (len(set(forms)) > 1)
    return columns


def _starts_well(p: Problems) -> bool:
    firsts = [p.a[0], p.c[0]] if p.c else [p.a[0]]
    if type(p.b[0]) is not PackedWeights:
        firsts.append(p.b[0])
    elif p.transpose_b or p.b[0].ndim != 2:
        return False
    if p.extras:
        in_tuples = set(map(type, p.extras)) == {tuple} and len(set(map(len, p.extras))) == 1
        firsts += p.extras[0] if in_tuples else p.extras[:1]
    return all(type(first) is np.ndarray and first.dtype.isnative for first in firsts)


def _part(p: Problems, out_dtype: DTypeLike | None, cpu: CPU | None, asking: bool) -> Part | None:
    """Allocates any results. Only packed weights need the CPU."""
    extras: list[Source] = (
        [p.extras]
        if p.extras and type(p.extras[0]) is np.ndarray
        else list(zip(*p.extras or (), strict=True))
    )
    wanted = out_dtype if out_dtype is None else as_dtype(out_dtype, f"{p.name}: out_dtype")
    if p.c and wanted is not None and wanted != p.c[0].dtype:
        raise DTypeError(f"{p.name}: out must be {wanted}, got {p.c[0].dtype}")
    recipe, packed = (
        Recipe.of(p.name, p),
        (p.b[0].format, cpu) if cpu and type(p.b[0]) is PackedWeights else None,
    )
    traced = post_ops.trace(
        p, recipe, packed, p.c[0].dtype if p.c else wanted, tuple([x[0].dtype for x in extras])
    )
    kind, reading = traced.kind, p.reading | _FLIPS[p.transpose_a, p.transpose_b]
    if p.structure.solves:
        return _solving(p, traced, reading, recipe.alpha == 0)
    if p.structure.triangle:
        kind = kind._replace(epilogue=kind.epilogue or Formula((kind.sums,)), structure=p.structure)
    b = tuple([_stand_in(weights, kind.packed) for weights in p.b]) if packed else p.b
    c = p.c or (() if asking else _allocated(p, b, reading, kind.c))
    if c is None:
        return None
    arguments = (p.alpha, p.beta, c, *zip(*p.centring or (), strict=True), *extras)
    sources = [_source(traced, arguments, each, len(p.a)) for each in traced.inputs]
    reads_c = next((EXTRAS + index for index, source in enumerate(sources) if source is c), 0)
    return Part(kind, (p.a, b, c, *sources), reading, reads_c)


def _solving(p: Problems, traced: Traced, reading: int, zeroes: bool) -> Part:
    """Its C is its B. With an alpha of 0 it stays a product, which the epilogue replaces by zeros."""
    kind = (
        traced.kind if zeroes else traced.kind._replace(epilogue=None, scalars=(True,), structure=p.structure)
    )
    sources = (_source(traced, (p.alpha,), each, len(p.a)) for each in (traced.inputs if zeroes else (0,)))
    return Part(kind, (p.a, p.b, p.c, *sources), reading, reads_c=B)


def _source(traced: Traced, arguments: Sequence[Any], which: int | Array, count: int) -> Source:
    if isinstance(which, int) and which > 1:
        source: Source = arguments[which]
        return source
    array = np.array(arguments[which], traced.factors) if isinstance(which, int) else which
    if isinstance(which, int) and array.ndim:
        return array
    shared: Array = np.ndarray((count, *array.shape), array.dtype, array, 0, (0, *array.strides))
    return shared


def _allocated(p: Problems, b: tuple[Array, ...], reading: int, dtype: DType) -> tuple[Array, ...] | None:
    if (sizes := lists.sizes(p.a, b, reading)) is None:
        return None
    shapes = sizes[:, 1 if reading & Reading.C_VECTOR else 0 : 2].tolist()
    try:
        return tuple(map(np.zeros if p.structure.triangle else np.empty, shapes, itertools.repeat(dtype)))
    except (MemoryError, ValueError) as error:
        raise OutOfMemoryError(f"{p.name}: the results do not fit in memory: {error}") from None


def _stand_in(weights: PackedWeights, form: Format | None) -> Array:
    """An array with the weights' shape, and the address and strides that a roster lists for them."""
    if form is None:
        return np.asarray(weights)
    if (kept := weights.kept.get(form)) is None:
        strides = 0, form.column_bytes(weights.shape[0])
        kept = weights.kept[form] = as_strided(weights.strips(form).reshape(-1), weights.shape, strides)
    array: Array = kept
    return array


def _with_copies(part: Part) -> Part:
    kept = {C, part.reads_c or C, B if part.kind.packed else C}
    copies = (
        source
        if index in kept or type(source) is not tuple
        else tuple([arrays.copy(x, x.dtype) for x in source])
        for index, source in enumerate(part.sources)
    )
    return part._replace(sources=tuple(copies))
