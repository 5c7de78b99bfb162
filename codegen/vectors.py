"""Vectors of elements: loading, storing, converting, shuffling and multiplying them.

Widths and counts are in elements. A complex element fills two neighbouring lanes, real part first.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..core.cpus import CPU
from ..core.dtypes import DType, parts
from .builder import Function
from .conversions import convert, lane_type
from .dot import Dot
from .maths import fma
from .values import BOOL, I32, VOID, Index, Type, Value, ceil_div

GRANULE_BYTES = 16  # shuffles are cheap within pieces of this size, on every instruction set


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def shuffle(first: Value, lanes: Sequence[int], second: Value | None = None) -> Value:
    """Picks lanes from two equally long vectors laid end to end. The second defaults to zeros."""
    f = first.function
    if list(lanes) == list(range(first.type.lanes)):
        return first
    mask = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
    other = f.value(0, first.type) if second is None else second
    return f.emit(first.type.vector(len(lanes)), f"shufflevector {first}, {other}, {mask}")


def resize(vector: Value, lanes: int) -> Value:
    """Drops the last lanes or adds zeros."""
    return shuffle(vector, [min(lane, vector.type.lanes) for lane in range(lanes)])


def join(vectors: Sequence[Value]) -> Value:
    """Lays a power-of-two count of equally long vectors end to end."""
    if len(vectors) == 1:
        return vectors[0]
    low, high = join(vectors[: len(vectors) // 2]), join(vectors[len(vectors) // 2 :])
    return shuffle(low, range(2 * low.type.lanes), high)


def splat(scalar: Value, lanes: int) -> Value:
    type = scalar.type.vector(lanes)
    first = scalar.function.emit(type, f"insertelement {type} poison, {scalar}, i32 0")
    return shuffle(first, [0] * lanes)


class Vectors(NamedTuple):
    """Operations on vectors that hold `width` elements of one dtype."""

    cpu: CPU
    dtype: DType
    width: int
    dot: Dot | None = None  # with one, each lane of a factor holds several steps of a sum

    @staticmethod
    def widest(cpu: CPU, dtype: DType) -> Vectors:
        return Vectors(cpu, dtype, cpu.vector_bytes // dtype.itemsize)

    def narrowed(self, count: int) -> Vectors:
        """The narrowest vectors that hold `count` elements, or these if they are too narrow already."""
        return self._replace(width=min(self.width, power_of_two(count)))

    def covering(self, count: int) -> list[Vectors]:
        """Those that hold a row of `count` elements in the fewest turns of a multiply-add unit."""
        (whole, rest), turn = divmod(count, self.width), self.cpu.datapath_bytes // self.dtype.itemsize
        last = self.narrowed(turn) if whole and rest <= turn and not self.dot else self
        return [self] * whole + [last] * bool(rest)

    def turns(self, count: int) -> int:
        return sum(ceil_div(x.width * x.dtype.itemsize, x.cpu.datapath_bytes) for x in self.covering(count))

    @property
    def parts(self) -> int:
        return parts(self.dtype)

    @property
    def type(self) -> Type:
        return (BOOL if self.dtype.kind == "b" else lane_type(self.dtype)).vector(self.width * self.parts)

    @property
    def granule(self) -> int:
        return min(self.width, GRANULE_BYTES // self.dtype.itemsize)

    @property
    def spare_registers(self) -> int:
        """How many registers a multiply-add needs beyond its operands."""
        if self.dot:
            return self.dot.spare_registers
        if self.dtype.kind == "i":
            return 1 if self.dtype.itemsize == 4 else 3  # 64-bit products are made of 32-bit ones
        # Without fusing there is the product, and SSE overwrites one of its factors.
        unfused = 0 if self.cpu.fuses_multiply_add else 1 if "avx" in self.cpu.features else 2
        return unfused + self.parts - 1

    def multiply_add(self, left: Value, right: Value, total: Value) -> Value:
        return self.dot.multiply_add(left, right, total) if self.dot else fma(left, right, total)

    def pick(self, first: Value, elements: Sequence[int], second: Value | None = None) -> Value:
        """`shuffle` by elements."""
        size = self.parts
        return shuffle(first, [element * size + part for element in elements for part in range(size)], second)

    def load(self, address: Value, stored: DType, count: Index) -> Value:
        """The first `count` elements at an address, then zeros. Nothing past them is read."""
        f = address.function
        type = lane_type(stored).vector(self.width * parts(stored))
        lanes = count * parts(stored)
        if isinstance(lanes, int) and (
            lanes in (type.lanes, power_of_two(lanes)) or not self._masks_loads(type)
        ):
            raw = resize(address.load(type.vector(lanes)), type.lanes)
        elif not (self._masks_loads(type) or self.cpu.is_gpu or "avx512bw" in self.cpu.features):
            raw = _load_by_halves(address, type, lanes)
        else:
            mask = _first_lanes(f, type, lanes)
            raw = f.call(type, f"llvm.masked.load.{type.mangled}.p0", address, mask, f.value(0, type))
        return self.convert(raw.compare("ne", 0) if stored.kind == "b" else raw, stored)

    def store(self, address: Value, vector: Value, count: Index) -> None:
        """Stores the first `count` elements and writes nothing past them."""
        vector = self._as_stored(vector)
        f, type, lanes = address.function, vector.type, count * self.parts
        plain = isinstance(lanes, int) and lanes in (type.lanes, power_of_two(lanes))
        if not plain and "avx512vl" in self.cpu.features and type.bits >= 32:
            mask = _first_lanes(f, type, lanes)
            f.call(VOID, f"llvm.masked.store.{type.mangled}.p0", vector, address, mask)
        elif isinstance(lanes, int):  # AVX's masked store is very slow on AMD's CPUs
            address.store(resize(vector, lanes))
        else:
            self._store_by_halves(address, vector, count)

    def stream(self, address: Value, vector: Value) -> None:
        """Stores a whole, aligned vector without fetching its cache lines."""
        vector = self._as_stored(vector)
        size = min(self.width * self.dtype.itemsize, self.cpu.vector_bytes)
        address.function.do(f"store {vector}, {address}, align {size}, !nontemporal !{{i32 1}}")

    def _as_stored(self, vector: Value) -> Value:
        return (
            vector.cast("zext", lane_type(self.dtype).vector(self.width))
            if self.dtype.kind == "b"
            else vector
        )

    def _store_by_halves(self, address: Value, vector: Value, count: Index) -> None:
        f = address.function
        for whole in f.branch(count >= self.width):
            if whole:
                address.store(vector)
                continue
            cursor, rest, width = f.variable(address), f.variable(vector), self.width
            while width := width // 2:
                for _ in f.when(count & width > 0):
                    cursor.get().store(self.pick(rest.get(), range(width)))
                    cursor.set(cursor.get() + width * self.dtype.itemsize)
                    rest.set(self.pick(rest.get(), [(i + width) % self.width for i in range(self.width)]))

    def _masks_loads(self, type: Type) -> bool:
        return "avx" in self.cpu.features and type.bits >= 32

    def convert(self, raw: Value, stored: DType) -> Value:
        """As NumPy's `astype`, but floats saturate on their way to integers."""
        converted = convert(raw, stored, self.dtype)
        if parts(stored) == self.parts:
            return converted
        return shuffle(converted, [lane for real in range(self.width) for lane in (real, self.width)])

    def spread(self, vector: Value) -> Value:
        """One lane for each element, in all of that element's lanes."""
        return shuffle(vector, [lane // self.parts for lane in range(self.type.lanes)])

    def first(self, f: Function, count: Index) -> Value:
        """A mask of the first `count` elements. The count may be negative, or past the width."""
        return _first_lanes(f, self.type, count * self.parts)

    def fold(self, vector: Value, combine: Callable[[Value, Value], Value], period: int = 1) -> Value:
        """In each element, the tree of all those that are a multiple of `period` from it.

        Any elements past the last whole period are left out.
        """
        count = self.width // period
        while count > 1:
            half, count = count // 2 * period, ceil_div(count, 2)
            low, high = (self.pick(vector, range(start, start + half)) for start in (0, count * period))
            pairs, lanes = resize(combine(low, high), vector.type.lanes), vector.type.lanes // self.parts
            vector = self.pick(pairs, [i + lanes * (i >= half) for i in range(count * period)], vector)
        return self.pick(vector, [element % period for element in range(self.width)])

    def broadcast(self, address: Value, part: int, stored: DType) -> Value:
        """One part of the element at an address, in every lane."""
        if stored != self.dtype:
            element = self._replace(width=1).load(address, stored, 1)
            return shuffle(element, [part] * self.type.lanes)
        lane = lane_type(self.dtype)
        return splat((address + part * lane.bits // 8).load(lane), self.type.lanes)

    # x * y is the sum over the parts of `part(x, p) * turned(y, p)`: re(x) y + im(x) (i y).
    # A real product is the case of one part, so one loop serves both.
    def part(self, vector: Value, part: int) -> Value:
        """Each element's real or imaginary part, in all of that element's lanes."""
        return shuffle(vector, [lane - lane % self.parts + part for lane in range(vector.type.lanes)])

    def turned(self, vector: Value, part: int) -> Value:
        """The vector times i to the power of `part`."""
        if not part:
            return vector
        return self.negated(shuffle(vector, [lane ^ 1 for lane in range(vector.type.lanes)]), 0)

    def negated(self, vector: Value, part: int) -> Value:
        """With the sign of one part of each element changed."""
        integers = Type(f"i{vector.type.bits}", vector.type.lanes)
        signs = [-(1 << integers.bits - 1) * (lane % 2 == part) for lane in range(integers.lanes)]
        return (vector.cast("bitcast", integers) ^ vector.function.vector(integers, signs)).cast(
            "bitcast", vector.type
        )

    def transpose_granules(self, rows: Sequence[Value]) -> list[Value]:
        """Given `granule` vectors, transposes each square of `granule` by `granule` elements."""
        size, rows = self.granule, list(rows)
        for _ in range(size.bit_length() - 1):
            rows = [
                self.pick(rows[row], self._interleaving(half * size // 2), rows[row + size // 2])
                for row in range(size // 2)
                for half in (0, 1)
            ]
        return rows

    def _interleaving(self, offset: int) -> list[int]:
        return [
            start + offset + element + source
            for start in range(0, self.width, self.granule)
            for element in range(self.granule // 2)
            for source in (0, self.width)
        ]

    def sums(self, vectors: Sequence[Value]) -> Value:
        """The sum of each of up to `width` vectors, as the first elements of one vector.

        Each is summed as a tree of neighbouring pairs, whatever the others are.
        """
        level, span = list(vectors), 1
        places = [[index] * self.width for index in range(len(level))]  # whose partial sum each element is
        while span < self.width:
            # Adding neighbours halves two vectors into one. Only the last steps cross granules.
            reach = self.granule if span < self.granule else self.width
            block = 1 if span < self.granule else self.granule
            left = [
                source + start + pair + element
                for start in range(0, self.width, reach)
                for source in (0, self.width)
                for pair in range(0, reach, 2 * block)
                for element in range(block)
            ]
            right = [element + block for element in left]
            pairs = [(i, min(i + 1, len(level) - 1)) for i in range(0, len(level), 2)]
            level = [
                self.pick(level[i], left, level[j]) + self.pick(level[i], right, level[j]) for i, j in pairs
            ]
            places = [[(places[i] + places[j])[element] for element in left] for i, j in pairs]
            span *= 2
        order = [places[0].index(min(index, len(vectors) - 1)) for index in range(self.width)]
        return self.pick(level[0], order)


def _load_by_halves(address: Value, type: Type, count: Index) -> Value:
    """Where the CPU has no masks, LLVM would branch for each lane. This goes back from the last piece."""
    f, lanes = address.function, type.lanes
    loaded = f.variable(f.value(0, type))
    for case in f.cases(count >= lanes, count > 0):
        if case == 0:
            loaded.set(address.load(type))
        for size in (1 << bit for bit in range((lanes - 1).bit_length()) if case == 1):
            for _ in f.when(count & size > 0):
                piece = (address + (count & -2 * size) * (type.bits // 8)).load(type.vector(size))
                order = [*range(size), *range(lanes, 2 * lanes - size)]
                loaded.set(shuffle(resize(piece, lanes), order, loaded.get()))
    return loaded.get()


def _first_lanes(f: Function, type: Type, count: Index) -> Value:
    if isinstance(count, int):
        return f.vector(BOOL, [lane < count for lane in range(type.lanes)])
    return f.vector(I32, range(type.lanes)) < splat(count.cast("trunc", I32), type.lanes)
