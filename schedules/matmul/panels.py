"""Where a tile's operands come from: in place, packed into scratch, or packed beforehand."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ...codegen.builder import Function
from ...codegen.dot import Dot
from ...codegen.maths import fma
from ...codegen.values import I32, Index, Type, Value, maximum, minimum
from ...codegen.vectors import Vectors, join, shuffle
from ...core.dtypes import HALVES, INT4, INT8, INT16, INT32, DType
from ...core.packing import Format
from ..common.matrix import Matrix, pack, spans

# Given the address of a row of B, the vectors that a tile multiplies by.
Reader = Callable[[Value], list[Value]]


def plain_reader(vectors: Vectors, b: Matrix, loads: Sequence[tuple[Index, Index]]) -> Reader:
    """`loads` holds the first column and the element count of each vector."""
    if dot := vectors.dot:
        return lambda row: [dot.load(row + column * b.column_stride, vectors.width) for column, _ in loads]
    return lambda row: [
        vectors.load(row + column * b.column_stride, b.dtype, count) for column, count in loads
    ]


def strip_at(address: Value, form: Format) -> Matrix:
    """Its rows are the packed ones, of `depth` steps of the sum each."""
    return Matrix(address, form.dtype, form.row_bytes, form.depth * form.dtype.itemsize)


class Segment(NamedTuple):
    """Steps of the sum that share their scales."""

    offset: Index
    steps: Index
    rows: Matrix
    read: Reader


class Strips(NamedTuple):
    """Weights that were packed beforehand, as `core.packing` lays them out."""

    address: Value
    form: Format
    k: Index

    @property
    def strip_bytes(self) -> Index:
        size: Index = self.form.column_bytes(self.k) * self.form.width
        return size

    def rows(self, start: Index, column: Index) -> Matrix:
        """Of the strip that starts at this column."""
        first = self.address + column * self.form.column_bytes(self.k) + self.form.header_bytes(self.k)
        return strip_at(first, self.form).at(start // self.form.depth, 0)

    def segments(
        self, f: Function, vectors: Vectors, start: Index, depth: Index, column: Index, size: int
    ) -> Iterator[Segment]:
        """For a tile of `size` columns, which may span several strips."""
        form, rows = self.form, self.rows(start, column)
        places = [divmod(first, form.width) for first in range(0, size, vectors.width)]
        places_in_bytes = [(strip * self.strip_bytes, inner) for strip, inner in places]
        header = self.address + column * form.column_bytes(self.k)

        def segment(group: Index, offset: Index, steps: Index) -> Segment:
            readers = [
                self._reader(vectors, header + shift, group, shift, inner) for shift, inner in places_in_bytes
            ]
            return Segment(offset, steps, rows.at(offset, 0), lambda row: [read(row) for read in readers])

        if not (form.scaling and (height := form.scaling.rows)):
            yield segment(0, 0, depth)
            return
        # Where no group is cut, each is a loop of a known length.
        even = isinstance(self.k, int) and isinstance(depth, int) and self.k % height == depth % height == 0
        for group in f.range(start // height, (start + depth + height - 1) // height):
            first = maximum(group * height - start, 0)
            yield segment(
                group, first, height if even else minimum((group + 1) * height - start, depth) - first
            )

    def _reader(
        self, vectors: Vectors, header: Value, group: Index, shift: Index, column: int
    ) -> Callable[[Value], Value]:
        form, whole = self.form, vectors._replace(dtype=INT32)
        if form.dtype != INT4:
            read = plain_reader(vectors, strip_at(header, form), [(column, vectors.width)])
            return lambda row: read(row + shift)[0]
        high, byte = divmod(column, form.row_bytes)
        # A mask alone takes out either half of a byte: the high as 16 q, and the low as q + 8.
        step, excess = (
            header.function.value(1, vectors.type),
            header.function.value(0 if high else 8, vectors.type),
        )
        zeros, exact = False, vectors.cpu.fuses_multiply_add
        if scaling := form.scaling:
            table, zeros = header + group * (scaling.itemsize * form.width), scaling.zeros
            step = vectors.load(table + column * scaling.dtype.itemsize, scaling.dtype, vectors.width)
            if zeros:
                zero = vectors.load(
                    table + (form.width * scaling.dtype.itemsize + column), INT8, vectors.width
                )
                excess, exact = zero * 16 if high else zero + 8, exact and scaling.dtype in HALVES
        step = step * (1 / 16 if high else 1)
        offset = -excess * step

        def weights(row: Value) -> Value:
            pairs = whole.load(row + shift + byte, INT8, whole.width)
            q = vectors.convert(pairs & (-16 if high else 15), INT32)
            if high and not zeros:
                return q * step
            return fma(q, step, offset) if exact else (q - excess) * step

        return weights

    def expand(
        self,
        f: Function,
        vectors: Vectors,
        start: Index,
        depth: Index,
        column: Index,
        size: int,
        target: Matrix,
    ) -> None:
        """Writes one strip as plain numbers, for when many rows will use it."""
        for offset, steps, rows, read in self.segments(f, vectors, start, depth, column, size):
            for first, count in spans(f, steps, 4):
                for row in range(count) if isinstance(count, int) else f.range(count):
                    for index, vector in enumerate(read(rows.element(first + row, 0))):
                        target.element(offset + first + row, index * vectors.width).store(vector)


def pack_rows(f: Function, dot: Dot, source: Matrix, target: Matrix, rows: Index, depth: Index) -> None:
    """A for a dot instruction: each row is padded with zeros to a whole number of lanes."""
    vectors = Vectors.widest(f.cpu, dot.a)
    pack(f, vectors, source._replace(dtype=dot.a) if dot.flips else source, target, rows, depth)
    for row in f.range(rows):
        target.element(row, depth).store(f.value(0, I32))
        for column in f.range(0, depth if dot.flips else 0, vectors.width):
            address = target.element(row, column)
            address.store(address.load(vectors.type) ^ -128)


def interleave(f: Function, dot: Dot, source: Matrix, target: Matrix, rows: Index, columns: Index) -> None:
    """B for a dot instruction: `target` is as `strip_at` gives it, with room for whole vectors."""
    depth, size, lanes = dot.depth, dot.b.itemsize, f.cpu.vector_bytes // 4
    whole, done = rows // depth, f.variable(0)
    for case in f.cases(source.by_rows, source.T.by_rows):
        if case == 0:
            vectors = Vectors(f.cpu, dot.b, lanes)
            order = [step * lanes + lane for lane in range(lanes) for step in range(depth)]
            for row in f.range(whole):
                for column, count in spans(f, columns, lanes, unroll=4):
                    starts = (source.known_by_rows().element(row * depth + i, column) for i in range(depth))
                    loaded = join([vectors.load(start, dot.b, count) for start in starts])
                    target.element(row, column).store(shuffle(loaded, order))
        elif case == 1:  # the neighbours lie together already, and move as one number
            word: DType = INT32 if depth * size == 4 else INT16
            words = Matrix(source.address, word, word.itemsize, source.column_stride)
            pack(f, Vectors(f.cpu, word, lanes), words, target._replace(dtype=word), whole, columns)
        if case < 2:
            done.set(whole)
    element = Type(f"i{8 * size}")
    for row in f.range(done.get(), (rows + depth - 1) // depth):
        for column in f.range(columns):
            target.element(row, column).store(f.value(0, element.vector(depth)))
            for step in f.range(minimum(depth, rows - row * depth)):
                value = source.element(row * depth + step, column).load(element)
                (target.element(row, column) + step * size).store(value)
