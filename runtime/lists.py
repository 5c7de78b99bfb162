"""Writes a roster from tuples of arrays, natively: Python would take longer than the products."""

import ctypes
import enum
import functools
from collections.abc import Callable
from typing import NamedTuple

from ..codegen import machine
from ..codegen.builder import Function, Unit
from ..codegen.roster import EXTRAS, A, B, C, Field, Roster
from ..codegen.values import I64, PTR, VOID, WORD, Index, Value, equal, maximum, minimum, select
from ..core import cpus
from . import capi, loader
from .capi import ArrayField

REFUSED = -1


class Native(NamedTuple):
    """`walk(sources, roster, settings, work before)` fills an array's rows, and gives the work after them.

    A source is a tuple with an array for each row, or for an extra one array whose first axis is the rows.
    Extras of rank below 2 gain leading axes. It gives REFUSED unless each source's arrays are aligned and of
    one dtype, their shapes fit, and each C can be written in place.

    `bounds(roster, first row, last row, itemsizes, found)` writes where each operand starts and ends, as
    [start or end, operand, row]. It passes over those that are empty, or have an itemsize of 0.
    """

    walk: Callable[..., int]
    bounds: Callable[..., None]


@functools.cache
def native() -> Native:
    cpu, thing, word = cpus.host(), ctypes.py_object, ctypes.c_int64
    code = machine.LoadedCode(loader.object_code(("lists", capi.LAYOUT), _ir, cpu, opt_level=1), cpu)
    capi.fill(code.address(capi.TABLE), capi.FUNCTIONS, capi.OBJECTS.values())
    walk = ctypes.PYFUNCTYPE(word, thing, thing, thing, word)(code.address("walk"))
    bounds = ctypes.PYFUNCTYPE(None, thing, word, word, thing, thing)(code.address("bounds"))
    # Threads that race here each load the code, and the cache keeps only one's.
    vars(walk)["code"] = vars(bounds)["code"] = code
    return Native(walk, bounds)


class Reading(enum.IntEnum):
    """Bits that say how to take A, B and C. A vector is taken as a row."""

    A_TRANSPOSED, B_TRANSPOSED, A_VECTOR, B_VECTOR, C_VECTOR, NO_SUM, SQUARE_C = (
        1 << bit for bit in range(7)
    )


class Settings(NamedTuple):
    body: int
    epilogue: int
    c_itemsize: int
    reading: int


def _ir(cpu: cpus.CPU) -> str:
    unit = Unit(cpu)
    capi.declare(unit)
    _walk(unit.function("walk", I64, [PTR, PTR, PTR, I64]))
    _bounds(unit.function("bounds", VOID, [PTR, I64, I64, PTR, PTR]))
    return str(unit)


class _Array(NamedTuple):
    address: Value
    rows: Index
    columns: Index
    row_stride: Index  # 0 for an extra's axis of length 1
    column_stride: Index
    flags: Value


def _walk(f: Function) -> None:
    sources, table, words, work_before = f.parameters
    roster, work = _roster(table), f.variable(work_before)
    body, epilogue, itemsize, reading = map(capi.array_pointer(words, ArrayField.DATA).word, range(4))
    operands = capi.tuple_size(sources)
    listed = [capi.tuple_item(sources, minimum(position, operands - 1)) for position in (A, B, C)]
    dtypes = [capi.dtype_word(_item(f, source, 0)) for source in listed]
    for index in f.range(roster.length):
        entry = roster.entry(index)

        def matrix(position: int) -> _Array:
            array = _read(
                f,
                _item(f, listed[position], index),
                dtypes[position],
                None,
                (reading & Reading.A_VECTOR << position) > 0,
            )
            address, rows, columns, down, across, _ = array
            flip = position != C and (reading & Reading.A_TRANSPOSED << position) > 0
            entry.put_operand(position, (address, down, across))
            for _ in f.when(flip):
                entry.put_operand(position, (address, across, down))
            return array._replace(rows=select(flip, columns, rows), columns=select(flip, rows, columns))

        a, b = matrix(A), matrix(B)
        sums = equal(reading & Reading.NO_SUM, 0)
        for _ in f.when(sums):
            _require(f, equal(a.columns, b.rows))
        for _ in f.when((reading & Reading.SQUARE_C) > 0):
            _require(f, equal(a.rows, b.columns))
        for _ in f.when(operands > C):
            c = matrix(C)
            _require(f, equal(c.rows, a.rows), equal(c.columns, b.columns), (c.flags & capi.WRITEABLE) > 0)
            for _ in f.when(equal(c.flags & capi.CONTIGUOUS, 0)):
                _require(f, _takes_results(c, itemsize))
        for position in f.range(EXTRAS, operands):
            source = capi.tuple_item(sources, position)
            for in_tuple in f.branch(capi.is_a(source, "tuple")):
                first = _item(f, source, 0) if in_tuple else source
                array = _item(f, source, index) if in_tuple else source
                extra = _read(f, array, capi.dtype_word(first), int(not in_tuple))
                offset = 0 if in_tuple else index * capi.array_pointer(source, ArrayField.STRIDES).word(0)
                entry.put_operand(position, (extra.address + offset, extra.row_stride, extra.column_stride))
                for size, wanted in ((extra.rows, a.rows), (extra.columns, b.columns)):
                    _require(f, equal(size, wanted) | equal(size, 1))
        entry.put(Field.BODY, body)
        entry.put(Field.EPILOGUE, epilogue)
        work.set(entry.put_sizes(a.rows, b.columns, select(sums, a.columns, 0), work.get()))
    f.finish(work.get())


def _require(f: Function, *conditions: Index) -> None:
    for condition in conditions:
        for holds in f.branch(condition):
            if not holds:
                f.finish(REFUSED)


def _item(f: Function, source: Value, index: Index) -> Value:
    item = capi.tuple_item(source, index)
    _require(f, capi.is_a(item, "ndarray"))
    return item


def _read(f: Function, array: Value, dtype: Value, skipped: int | None, vector: Index = False) -> _Array:
    """A matrix or a vector, or else an extra whose first so many axes are not its own."""
    rank, flags = (capi.array_int(array, field) for field in (ArrayField.RANK, ArrayField.FLAGS))
    fits = equal(rank, select(vector, 1, 2)) if skipped is None else rank <= 2 + skipped
    _require(f, equal(capi.dtype_word(array), dtype), fits, (flags & capi.ALIGNED) > 0)
    sizes, strides = [f.variable(1), f.variable(1)], [f.variable(0), f.variable(0)]
    axes: tuple[Index, Index] = 0 if skipped is None else rank - 2, rank - 1
    for axis, size, stride in zip(axes, sizes, strides, strict=True):
        for _ in f.when(True if skipped is None else axis >= skipped):
            size.set(capi.array_pointer(array, ArrayField.SHAPE).word(axis))
            step = capi.array_pointer(array, ArrayField.STRIDES).word(axis)
            stride.set(step if skipped is None else select(equal(size.get(), 1), 0, step))
    address, rows = capi.array_pointer(array, ArrayField.DATA), select(vector, 1, sizes[0].get())
    return _Array(address, rows, sizes[1].get(), strides[0].get(), strides[1].get(), flags)


def _bounds(f: Function) -> None:
    table, first, last, itemsizes, found = f.parameters
    roster, operands = _roster(table), capi.array_pointer(itemsizes, ArrayField.SHAPE).word(0)
    starts, plane = (
        capi.array_pointer(found, ArrayField.DATA),
        capi.array_pointer(found, ArrayField.STRIDES).word(0),
    )
    for index in f.range(first, last):
        entry = roster.entry(index)
        m, n, k = entry.sizes
        for position in f.range(operands):
            address, *strides = entry.operand(position)
            sides = select(equal(position, B), k, m), select(equal(position, A), k, n)
            size = capi.array_pointer(itemsizes, ArrayField.DATA).word(position)
            down, across = (stride * (side - 1) for stride, side in zip(strides, sides, strict=True))
            for _ in f.when((size > 0) & (sides[0] > 0) & (sides[1] > 0)):
                place = starts + (position * roster.length + index) * WORD
                place.store(address + minimum(down, 0) + minimum(across, 0))
                (place + plane).store(address + maximum(down, 0) + maximum(across, 0) + size)


def _roster(table: Value) -> Roster:
    data, shape = (capi.array_pointer(table, field) for field in (ArrayField.DATA, ArrayField.SHAPE))
    return Roster(data, shape.word(0), shape.word(1))


def _takes_results(c: _Array, itemsize: Value) -> Index:
    """As `arrays.takes_results`."""
    down, across = (maximum(stride, 0 - stride) for stride in (c.row_stride, c.column_stride))

    def nested(inner: Index, inner_size: Index, outer: Index, outer_size: Index) -> Index:
        clear = (outer_size <= 1) | (outer >= inner * (inner_size - 1) + itemsize)
        return clear & ((inner_size <= 1) | (inner >= itemsize))

    apart = nested(across, c.columns, down, c.rows) | nested(down, c.rows, across, c.columns)
    return apart | equal(c.rows * c.columns, 0)
