"""Weights that are packed once, for many products."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..core import arrays, cpus
from ..core.dtypes import BFLOAT16, FLOAT32, FLOAT64, HALVES, INT4, INT8, Array, as_dtype, widened
from ..core.errors import ArgumentError, DTypeError, ShapeError
from ..core.packing import PackedWeights, Parts, Scaling
from ..core.sizes import show
from ..runtime import workspace
from ..schedules.matmul.blocking import packing_format

_BAND_ELEMENTS = 2**20  # quantised at a time, which bounds the temporary arrays


def pack(weights: Any) -> PackedWeights:
    """A copy of a matrix [k, n], or of a stack of them, in the layout that products read fastest."""
    values = _matrices(weights, "pack")
    return PackedWeights(Parts(values), packing_format(cpus.host(), values.dtype), workspace.zeros)


def pack_int4(q: Any, scale: Any, zero_point: Any = None, *, group_size: int | None = None) -> PackedWeights:
    """The weights `(q[p, j] - zero_point[g, j]) * scale[g, j]`, for `g = p // group_size`, two to a byte.

    `q` holds whole numbers from -8 to 7. The tables broadcast to [groups, n]. With no `group_size`, all of
    k is one group.
    """
    values, scales = _whole(_matrices(q, "pack_int4"), "q", -8, 7), _array(scale, "pack_int4: scale")
    *stack, k, n = values.shape
    rows = _group_rows(group_size, k)
    shape = (*stack, -(-k // rows) if rows else 1, n)
    if widened(scales.dtype).kind not in "fiu":
        raise DTypeError(f"pack_int4: scale must be of real numbers, got {scales.dtype}")
    scales = scales if scales.dtype in HALVES else scales.astype(FLOAT32)
    tables = {"scale": scales}
    if zero_point is not None:
        tables["zero_point"] = _whole(_array(zero_point, "pack_int4: zero_point"), "zero_point", -128, 127)
    for name, table in tables.items():
        try:
            tables[name] = np.broadcast_to(table, shape)
        except ValueError:
            raise ShapeError(
                f"pack_int4: {name} must broadcast to {show(shape)}, a row for each group, "
                f"got {show(table.shape)}"
            ) from None
    scaling = Scaling(scales.dtype, zero_point is not None, rows)
    form = packing_format(cpus.host(), INT4, scaling)
    return PackedWeights(Parts(values, *tables.values()), form, workspace.zeros)


def quantize_int4(
    weights: Any, group_size: int | None = 32, *, symmetric: bool = True, scale_dtype: DTypeLike = BFLOAT16
) -> PackedWeights:
    """Rounds a matrix [k, n], or a stack of them, to int4, with a scale for a column's every `group_size`.

    Unless it is `symmetric`, each group has a zero point too.
    """
    values, dtype = _matrices(weights, "quantize_int4"), as_dtype(scale_dtype, "quantize_int4: scale_dtype")
    if widened(values.dtype).kind != "f" or widened(dtype) != FLOAT32:
        raise DTypeError(
            f"quantize_int4 takes floats, with scales of float32, float16 or bfloat16; "
            f"got {values.dtype} and {dtype}"
        )
    *stack, k, n = values.shape
    rows = _group_rows(group_size, k) or max(k, 1)
    q, tables = (
        workspace.zeros(values.size).view(INT8).reshape(values.shape),
        (*stack, max(1, -(-k // rows)), n),
    )
    scales, zeros = np.zeros(tables, dtype), np.zeros(tables, INT8)
    step = max(1, _BAND_ELEMENTS // max(1, rows * n))
    for index in np.ndindex(*stack):
        for group in range(0, -(-k // rows), step):
            band, groups = (
                (*index, slice(group * rows, (group + step) * rows)),
                (*index, slice(group, group + step)),
            )
            q[band], scales[groups], zeros[groups] = _quantised(values[band], rows, dtype, symmetric)
    return pack_int4(q, scales, None if symmetric else zeros, group_size=group_size)


def _quantised(band: Array, rows: int, dtype: Any, symmetric: bool) -> tuple[Array, Array, Array]:
    band, starts = band.astype(FLOAT64), np.arange(0, len(band), rows)
    with np.errstate(all="ignore"):
        low = np.minimum(np.minimum.reduceat(band, starts), 0)
        high = np.maximum(np.maximum.reduceat(band, starts), 0)
        if symmetric:  # the longer side takes the eight steps below 0, with a negative scale if need be
            exact = np.where(high > -low, -np.maximum(high / 8, -low / 7), np.maximum(-low / 8, high / 7))
        else:
            exact = (high - low) / 15
        scales = exact.astype(dtype)
        # Rounded away from 0, so that no weight is clipped.
        scales.view(f"u{dtype.itemsize}")[abs(scales.astype(FLOAT64)) < abs(exact)] += 1
        if not (abs(scales.astype(FLOAT64)) * 8 <= np.finfo(FLOAT32).max).all():
            raise ArgumentError(
                f"quantize_int4: a weight is NaN, infinite, or too large for scales of {dtype}"
            )
        steps = np.where(scales == 0, 1, scales.astype(FLOAT64))
    zeros = np.zeros_like(steps) if symmetric else np.rint(-8 - low / steps)
    groups = np.arange(len(band)) // rows
    return np.clip(np.rint(band / steps[groups]) + zeros[groups], -8, 7), scales, zeros


def _array(thing: Any, what: str) -> Array:
    array = arrays.view(thing, what)
    return array.astype(as_dtype(array.dtype, what), copy=False)


def _matrices(thing: Any, what: str) -> Array:
    array = _array(thing, what)
    if array.ndim not in (2, 3):
        raise ShapeError(f"{what} takes a matrix [k, n] or a stack of them, got {show(array.shape)}")
    return array


def _whole(array: Array, name: str, low: int, high: int) -> Array:
    if widened(array.dtype).kind not in "iu":
        raise DTypeError(f"pack_int4: {name} must be of whole numbers, got {array.dtype}")
    if array.dtype != INT4 and array.size and not low <= int(array.min()) <= int(array.max()) <= high:
        raise ArgumentError(
            f"pack_int4: {name} must lie from {low} to {high}, got {array.min()} to {array.max()}"
        )
    return array


def _group_rows(group_size: Any, k: int) -> int:
    if group_size is None:
        return 0
    if isinstance(group_size, bool) or not isinstance(group_size, int | np.integer) or group_size < 1:
        raise ArgumentError(f"group_size must be a whole number from 1 up, or None, got {group_size!r}")
    return int(group_size) if group_size < k else 0
