"""Weights in the form that the kernels read fastest: strips of a few columns, each with all of its rows.

    strip = for each group of rows, its scales and then its zero points | rows | padding
    row   = for each column, `depth` neighbouring elements of the sum

A row of int4 has its first half of the columns, plus 8, in its bytes' low halves, and the rest in the high.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .dtypes import FLOAT32, INT4, INT8, UINT8, Array, DType

_PIECE_BYTES = 2**20  # of the source, rearranged at a time, which bounds the temporary arrays


class Scaling(NamedTuple):
    """Each weight is (q - zero point) * scale, with one of each for a column's every `rows` elements."""

    dtype: DType  # of the scales. Zero points are int8
    zeros: bool
    rows: int  # 0 for all of them

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize + self.zeros


class Format(NamedTuple):
    """Its sizes take k as a number or as a value in generated code."""

    dtype: DType
    width: int  # columns in a strip
    depth: int = 1
    scaling: Scaling | None = None

    @property
    def row_bytes(self) -> int:
        return self.width // 2 if self.dtype == INT4 else self.width * self.depth * self.dtype.itemsize

    def groups(self, k: Any) -> Any:
        return (k + (rows - 1)) // rows if self.scaling and (rows := self.scaling.rows) else 1

    def header_bytes(self, k: Any) -> Any:
        return self.groups(k) * (self.scaling.itemsize * self.width) if self.scaling else 0

    def column_bytes(self, k: Any) -> Any:
        """A strip's size over its width."""
        together = 2 if self.dtype == INT4 else self.depth
        rows = (k + (together - 1)) // together * (self.row_bytes * together // self.depth // self.width)
        return rows + self.groups(k) * self.scaling.itemsize if self.scaling else rows


class Parts(NamedTuple):
    """Matrices [..., k, n], and for scaled ones two tables [..., groups, n]."""

    values: Array
    scales: Array | None = None
    zeros: Array | None = None


def pack(parts: Parts, form: Format, allocate: Callable[[int], Array]) -> Array:
    """Gives bytes as [..., strips, size of a strip]. `allocate` must give zeros, which are the padding."""
    *stack, k, n = parts.values.shape
    shape = (*stack, -(-n // form.width), form.column_bytes(k) * form.width)
    strips = allocate(int(np.prod(shape))).reshape(shape)
    for index, columns, piece in _pieces(strips, form, k, n):
        rows, *tables = _regions(piece, form, k)
        values = _in_strips(parts.values[index][:, columns], form.width).astype(form.dtype, copy=False)
        if form.dtype == INT4:
            low, high = np.split(values.view(UINT8), 2, -1)
            rows[...] = (low & 15 ^ 8 | high << 4)[..., None]
        else:
            for offset in range(form.depth):
                some = values[:, offset :: form.depth]
                rows[:, : some.shape[1], :, offset] = some
        for table, source in zip(tables, parts[1:], strict=False):
            assert source is not None
            table[...] = _in_strips(source[index][:, columns], form.width)
    return strips


def unpack(strips: Array, form: Format, k: int, n: int) -> Parts:
    rows, *tables = _regions(strips, form, k)
    if form.dtype == INT4:
        rows = np.concatenate([rows & 15 ^ 8, rows >> 4], -2).view(INT4)
    rows = rows.swapaxes(-1, -2).reshape(*rows.shape[:-3], rows.shape[-3] * form.depth, form.width)[
        ..., :k, :
    ]
    return Parts(
        *(
            x.swapaxes(-2, -3).reshape(*x.shape[:-3], x.shape[-2], x.shape[-3] * form.width)[..., :n]
            for x in (rows, *tables)
        )
    )


def dequantised(parts: Parts, group_rows: int) -> Array:
    """The weights that scaled parts stand for, with the very bits that the kernels compute."""
    assert parts.scales is not None
    k = parts.values.shape[-2]
    groups = np.arange(k) // (group_rows or max(k, 1))
    weights = parts.values.astype(FLOAT32, order="C")
    if parts.zeros is not None:
        weights -= parts.zeros[..., groups, :]
    with np.errstate(all="ignore"):
        weights *= parts.scales[..., groups, :]
    return weights


def _pieces(strips: Array, form: Format, k: int, n: int) -> list[tuple[tuple[int, ...], slice, Array]]:
    step = max(1, _PIECE_BYTES // max(1, k * form.width))
    return [
        (index, slice(first * form.width, (first + step) * form.width), strips[index][first : first + step])
        for index in np.ndindex(strips.shape[:-2])
        for first in range(0, strips.shape[-2], step)
    ]


def _in_strips(matrix: Array, width: int) -> Array:
    """As [strips, rows, width], padded with zeros."""
    rows, columns = matrix.shape
    if columns % width:
        matrix = np.concatenate([matrix, np.zeros((rows, -columns % width), matrix.dtype)], 1)
    return matrix.reshape(rows, matrix.shape[1] // width, width).swapaxes(0, 1)


def _regions(strips: Array, form: Format, k: int) -> list[Array]:
    """Views of the rows as [..., strips, rows, width, depth], and of each table as [..., groups, width]."""
    outer, header, count = strips.shape[:-1], form.header_bytes(k), -(-k // form.depth)
    body = strips[..., header : header + count * form.row_bytes]
    if form.dtype == INT4:
        regions = [body.reshape(*outer, count, form.row_bytes, 1)]
    else:
        regions = [body.view(form.dtype).reshape(*outer, count, form.width, form.depth)]
    if scaling := form.scaling:
        tables = strips[..., :header].reshape(*outer, form.groups(k), scaling.itemsize * form.width)
        split = scaling.dtype.itemsize * form.width
        regions += [tables[..., :split].view(scaling.dtype), tables[..., split:].view(INT8)][
            : 1 + scaling.zeros
        ]
    return regions


class PackedWeights:
    """A matrix [k, n], or a stack of them, held in the kernels' own layout alone.

    It serves wherever a second operand does, on arrays and in graphs. `np.asarray` gives its values.
    """

    __array_ufunc__ = None  # so that `array @ weights` does not quietly unpack them

    def __init__(self, parts: Parts, form: Format, allocate: Callable[[int], Array]) -> None:
        self.shape: tuple[int, ...] = parts.values.shape
        self.dtype = form.dtype  # as stored
        self.format, self.scaling = form, form.scaling
        self._forms = {form: pack(parts, form, allocate)}
        self.kept: dict[Any, Any] = {}  # what others have made for these weights, and goes when they do

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def value_dtype(self) -> DType:
        return FLOAT32 if self.scaling else self.dtype

    @property
    def nbytes(self) -> int:
        return sum(strips.nbytes for strips in self._forms.values())

    def parts(self) -> Parts:
        """The stored values, and their scales and zero points if they have any."""
        return unpack(self._forms[self.format], self.format, *self.shape[-2:])

    def strips(self, form: Format) -> Array:
        """Another CPU, or another dtype for the first operand, may need another format."""
        if form not in self._forms:
            parts = self.parts() if form.scaling else Parts(np.asarray(self))
            self._forms.setdefault(form, pack(parts, form, lambda size: np.zeros(size, UINT8)))
        return self._forms[form]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        parts = self.parts()
        values = dequantised(parts, self.scaling.rows) if self.scaling else parts.values
        return np.array(values, dtype, order="C", copy=None if self.scaling else True)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"kept": {}, "_forms": {self.format: self._forms[self.format]}}

    def __repr__(self) -> str:
        rows = self.scaling and (self.scaling.rows or self.shape[-2])
        return f"<PackedWeights {self.dtype} {list(self.shape)}{f' in groups of {rows}' if rows else ''}>"


def split_int4(pairs: Array, shape: tuple[int, ...]) -> Array:
    """In files int4 is stored two to a byte, the even element in the low half."""
    halves: Array = np.stack([pairs & 15, pairs >> 4], -1).view(INT4)
    return halves.reshape(-1)[: math.prod(shape)].reshape(shape)
