"""A strided matrix in generated code, and the ways to read, pack and write one."""

from collections.abc import Iterator
from typing import NamedTuple

from ...codegen.builder import Function
from ...codegen.kernel import CACHE_LINE
from ...codegen.values import BOOL, Index, Value, ceil_div, choose, equal, minimum, select
from ...codegen.vectors import GRANULE_BYTES, Vectors, join, resize
from ...core.dtypes import DType

MAX_STRIP_VECTORS = 8


class Matrix(NamedTuple):
    address: Value
    dtype: DType
    row_stride: Index
    column_stride: Index

    @staticmethod
    def dense(address: Value, dtype: DType, row_stride: Index) -> Matrix:
        return Matrix(address, dtype, row_stride, dtype.itemsize)

    def element(self, row: Index, column: Index) -> Value:
        return self.address + row * self.row_stride + column * self.column_stride

    def at(self, row: Index, column: Index) -> Matrix:
        """The part that starts at this element."""
        return self._replace(address=self.element(row, column))

    @property
    def T(self) -> Matrix:
        return self._replace(row_stride=self.column_stride, column_stride=self.row_stride)

    @property
    def by_rows(self) -> Index:
        return equal(self.column_stride, self.dtype.itemsize)

    def broadcast(self, vectors: Vectors, row: int, part: int) -> Value:
        """One part of an element of the first column, in every lane."""
        return vectors.broadcast(self.element(row, 0), part, self.dtype)

    def prefetch(self, count: int) -> None:
        """The start of the first row, whose stride must be known."""
        for offset in range(0, count * int(self.column_stride), CACHE_LINE):
            (self.address + offset).prefetch()

    def known_by_rows(self) -> Matrix:
        """For code that only runs when `by_rows` holds."""
        return self._replace(column_stride=self.dtype.itemsize)


def either(condition: Index, packed: Matrix, original: Matrix) -> Matrix:
    """If the choice is made at run time, the original is only chosen when its rows are contiguous."""
    if not isinstance(condition, Value):
        return packed if condition else original
    address = choose(condition, packed.address, original.address)
    return Matrix.dense(address, packed.dtype, select(condition, packed.row_stride, original.row_stride))


def padded_row[Size: (int, Index)](size: Size) -> Size:
    """The stride of packed rows of `size` bytes: an odd count of cache lines, to spread over all sets."""
    return (ceil_div(size, CACHE_LINE) | 1) * CACHE_LINE


def spans(f: Function, extent: Index, step: int, unroll: int = 1) -> Iterator[tuple[Index, Index]]:
    """Cuts an extent into a loop of whole steps and a rest. Yields each start and length."""
    rest = extent % step if step > 1 else 0
    whole = extent - rest
    for start in (
        range(0, whole, step)
        if isinstance(whole, int) and whole <= unroll * step
        else f.range(0, whole, step)
    ):
        yield start, step
    for _ in f.when(rest > 0):
        yield extent - rest, rest


def load_row(vectors: Vectors, source: Matrix, count: Index) -> Value:
    """The start of the first row, whatever its stride."""
    if source.by_rows is True:
        return vectors.load(source.address, source.dtype, count)
    single = vectors.narrowed(1)
    if isinstance(source.column_stride, Value) and vectors.width > 1:
        f = source.address.function
        loaded = f.variable(f.value(0, vectors.type))
        for case in f.cases(source.by_rows, equal(source.column_stride, 0)):
            known = source._replace(column_stride=0 if case else source.dtype.itemsize)
            loaded.set(load_row(vectors, known, count) if case < 2 else _gathered(vectors, source, count))
        return loaded.get()
    if source.column_stride == 0:
        return vectors.pick(single.load(source.address, source.dtype, 1), [0] * vectors.width)
    if source.column_stride == 2 * source.dtype.itemsize and vectors.width > 1:
        stored = Vectors(vectors.cpu, source.dtype, 2 * vectors.width)
        both = stored.load(source.address, source.dtype, 2 * count - 1)
        return vectors.convert(stored.pick(both, range(0, stored.width, 2)), source.dtype)
    return _gathered(vectors, source, count)


def _gathered(vectors: Vectors, source: Matrix, count: Index) -> Value:
    """The elements are converted together."""
    stored = vectors._replace(dtype=source.dtype)
    width = vectors.narrowed(count).width if isinstance(count, int) else vectors.width
    places = (source.element(0, minimum(i, count - 1)) for i in range(width))
    elements = [stored.narrowed(1).load(place, source.dtype, 1) for place in places]
    return vectors.convert(resize(join(elements), stored.type.lanes), source.dtype)


def store_row(vectors: Vectors, target: Matrix, vector: Value, count: Index) -> None:
    if target.by_rows is True:
        vectors.store(target.address, vector, count)
        return
    for column in range(vectors.width):
        for _ in vector.function.when(column < count):
            vectors.narrowed(1).store(target.element(0, column), vectors.pick(vector, [column]), 1)


def load_transposing(vectors: Vectors, source: Matrix, rows: int, columns: Index) -> list[Value]:
    """Up to a granule of rows, from a matrix whose columns are contiguous. Spare lanes repeat a column."""
    granule = vectors.granule
    pieces = [
        vectors.narrowed(granule).load(source.element(0, minimum(column, columns - 1)), source.dtype, rows)
        for column in range(vectors.width)
    ]
    return vectors.transpose_granules([join(pieces[first::granule]) for first in range(granule)])[:rows]


def pack(f: Function, vectors: Vectors, source: Matrix, target: Matrix, rows: Index, columns: Index) -> None:
    """Converts any matrix into contiguous rows. Each of those has room for a whole number of vectors."""
    for case in f.cases(source.by_rows, source.T.by_rows):
        if case == 0 or (case == 2 and (source.dtype != vectors.dtype or source.dtype.itemsize < 8)):
            for row in f.range(rows):
                for column, count in spans(f, columns, vectors.width, 1 if case else MAX_STRIP_VECTORS):
                    start = (source if case else source.known_by_rows()).at(row, column)
                    target.element(row, column).store(
                        (_gathered if case else load_row)(vectors, start, count)
                    )
            continue
        # What cannot be transposed in registers goes one element at a time.
        done = 0 if case == 2 else rows if isinstance(rows, int) else rows - rows % vectors.granule
        if case == 1:
            _pack_transposing(f, vectors, source.T.known_by_rows().T, target, done, columns)
        if done is not rows:
            write(f, vectors.narrowed(1), source.at(done, 0), target.at(done, 0), rows - done, columns, 0)


def _pack_transposing(
    f: Function,
    vectors: Vectors,
    source: Matrix,
    target: Matrix,
    rows: Index,
    columns: Index,
    exact: bool = False,
) -> None:
    width, granule = vectors.width, vectors.granule
    # A strip is done in one pass, so that each of its cache lines is written once.
    strip = columns if isinstance(columns, int) and columns <= MAX_STRIP_VECTORS * width else width
    rest = rows % granule if isinstance(rows, int) else 0
    for start in f.range(0, columns, strip):
        for first, last, depth in ((0, rows - rest, granule), (rows - rest, rows, rest))[: 1 + bool(rest)]:
            for row in f.range(first, last, granule):
                for column in (start + offset for offset in range(0, strip, width)):
                    count = minimum(columns - column, width)
                    for i, vector in enumerate(
                        load_transposing(vectors, source.at(row, column), depth, count)
                    ):
                        vectors.store(target.element(row + i, column), vector, count if exact else width)


def transpose(f: Function, source: Matrix, target: Matrix, rows: Index, columns: Index) -> None:
    """Copies contiguous columns into contiguous rows of the same dtype."""
    size = source.dtype.itemsize
    vectors = Vectors(
        f.cpu, source.dtype, (min(f.cpu.vector_bytes, 32) if size > 2 else GRANULE_BYTES) // size
    )
    tall, wide = rows - rows % vectors.granule, columns - columns % vectors.width
    for column in f.range(0, wide, vectors.width):
        for row in f.range(0, tall, vectors.granule):
            square = load_transposing(vectors, source.at(row, column), vectors.granule, vectors.width)
            for offset, vector in enumerate(square):
                target.element(row + offset, column).store(vector)
    for top, left, height, width in ((tall, 0, rows - tall, columns), (0, wide, tall, columns - wide)):
        write(f, vectors.narrowed(1), source.at(top, left), target.at(top, left), height, width, 0)


def unpack(
    f: Function, vectors: Vectors, source: Matrix, target: Matrix, rows: Index, columns: Index
) -> None:
    """Copies contiguous rows into any matrix, and touches nothing outside it."""
    done = f.variable(0)
    for _ in f.when(
        ~f.value(target.by_rows, BOOL) & target.T.by_rows
        if isinstance(target.column_stride, Value)
        else not target.by_rows and target.T.by_rows
    ):
        whole = columns if isinstance(columns, int) else columns - columns % vectors.granule
        across = vectors.narrowed(max(rows, vectors.granule)) if isinstance(rows, int) else vectors
        _pack_transposing(f, across, source.T, target.T.known_by_rows(), whole, rows, exact=True)
        done.set(whole)
    rest = 0 if target.by_rows is True else done.get()
    for _ in f.when(rest < columns):
        write(f, vectors, source.at(0, rest), target.at(0, rest), rows, columns - rest, 0)


def write(
    f: Function, vectors: Vectors, source: Matrix, target: Matrix, rows: Index, columns: Index, add: Index
) -> None:
    """Converts any matrix into any other, or adds it. Touches nothing outside either."""
    for contiguous in f.branch(source.by_rows & target.by_rows if vectors.width > 1 else False):
        chunk = vectors if contiguous else vectors.narrowed(1)
        reading, writing = (
            (source.known_by_rows(), target.known_by_rows()) if contiguous else (source, target)
        )
        for row in f.range(rows):
            for column, count in spans(f, columns, chunk.width):
                address = writing.element(row, column)
                vector = f.variable(chunk.load(reading.element(row, column), source.dtype, count))
                for _ in f.when(add > 0):
                    vector.set(chunk.load(address, target.dtype, count) + vector.get())
                chunk.store(address, vector.get(), count)
