"""The register tile, where the multiply-adds happen, and how an extent is cut into tiles."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from ...codegen.builder import Function, Variable
from ...codegen.kernel import CACHE_LINE
from ...codegen.maths import fma
from ...codegen.values import Index, Value, maximum, minimum
from ...codegen.vectors import Vectors, resize
from ..common.matrix import Matrix
from .panels import Reader, plain_reader

type Tile = list[list[Value]]
type Span = tuple[Index, Index]  # the first tile of some, and the one after the last


class Run(NamedTuple):
    """Neighbouring tiles of one size. Each size is one copy of the tile's code."""

    size: int
    tiles: Index


def tile_count(runs: Sequence[Run]) -> Index:
    return sum(run.tiles for run in runs)


def each_tile(
    f: Function, runs: Sequence[Run], first: Index, last: Index
) -> Iterator[tuple[Index, Index, int]]:
    """The number, position and size of each tile from `first` up to `last`."""
    before: Index = 0
    start: Index = 0
    for size, tiles in runs:
        for tile in f.range(maximum(first, before), minimum(last, before + tiles)):
            yield tile, start + (tile - before) * size, size
        before, start = before + tiles, start + tiles * size


def position(runs: Sequence[Run], tile: Index) -> Index:
    """Where a tile starts."""
    start: Index = 0
    for size, tiles in runs:
        start, tile = start + minimum(tile, tiles) * size, maximum(tile - tiles, 0)
    return start


def share(runs: Sequence[Run], block: Index, blocks: Index) -> Span:
    """One of several nearly equal blocks."""
    tiles = tile_count(runs)
    return tiles * block // blocks, tiles * (block + 1) // blocks


def even_depth(k: Index, kc: Index, start: Index) -> Index:
    """The length of the block of the sum that begins at `start`, as an int wherever that is possible."""
    return kc if isinstance(k, int) and isinstance(kc, int) and k % kc == 0 else minimum(kc, k - start)


def pieces(extent: int, step: int) -> list[tuple[int, int]]:
    """The start and length of each piece of a known extent."""
    return [(start, min(step, extent - start)) for start in range(0, extent, step)]


def multiply_step(
    vectors: Vectors, tile: Tile, left: Callable[[int, int], Value], right: Sequence[Value]
) -> Tile:
    """Adds the outer product of a column and a row. `left(row, part)` gives the column, a part at a time.

    Each element of the tile thus sums its products one by one, in order, whatever the tile's shape.
    """
    for part in range(vectors.parts):
        turned = [vectors.turned(vector, part) for vector in right]
        updated = []
        for row, totals in enumerate(tile):
            factor, pairs = left(row, part), zip(turned, totals, strict=True)
            if totals[0].type == totals[-1].type:
                updated.append([vectors.multiply_add(factor, *pair) for pair in pairs])
            else:
                updated.append(_of_mixed_widths(factor, pairs))
        tile = updated
    return tile


def _of_mixed_widths(factor: Value, pairs: Iterable[tuple[Value, Value]]) -> list[Value]:
    """Left free, LLVM broadcasts the factor again, or moves sums into its register until they spill."""
    factor = factor.pinned()
    sums = [
        fma(resize(factor, total.type.lanes), resize(right, total.type.lanes), total).pinned()
        for right, total in pairs
    ]
    factor.pinned()
    return sums


def zeros(f: Function, vectors: Vectors, rows: int, columns: int) -> Tile:
    return [[f.value(0, vectors.type)] * columns for _ in range(rows)]


class Accumulators:
    """A tile that is carried through loops and branches."""

    def __init__(self, f: Function, tile: Tile) -> None:
        self._variables: list[list[Variable]] = [[f.variable(vector) for vector in row] for row in tile]

    def get(self) -> Tile:
        return [[variable.get() for variable in row] for row in self._variables]

    def set(self, tile: Tile) -> None:
        for variables, row in zip(self._variables, tile, strict=True):
            for variable, vector in zip(variables, row, strict=True):
                variable.set(vector)

    def change(self, function: Callable[[int, int, Value], Value]) -> None:
        """Replaces each vector by `function(row, position, vector)`."""
        self.set(
            [[function(i, j, vector) for j, vector in enumerate(row)] for i, row in enumerate(self.get())]
        )

    def store(self, vectors: Vectors, target: Matrix, columns: Sequence[tuple[int, int]]) -> None:
        """`columns` holds the start and element count of each vector in a row."""
        for row, totals in enumerate(self.get()):
            for (column, count), total in zip(columns, totals, strict=True):
                vectors.store(target.element(row, column), total, count)


class Stream(NamedTuple):
    """Memory that the inner loop prefetches as it goes."""

    start: Value
    step_bytes: Index  # for each step of the sum
    row_bytes: int = 0  # wanted at each step, or 0 for one stretch of up to `most_bytes` a step
    most_bytes: int = CACHE_LINE // 2
    by_passes: bool = False  # it takes one step, of one line, in each pass of the unrolled loop

    def lines(self, steps: int) -> Iterable[Index]:
        if not self.row_bytes:
            return range(0, 1 if self.by_passes else steps * self.most_bytes, CACHE_LINE)
        return [
            step * self.step_bytes + line
            for step in range(steps)
            for line in range(0, self.row_bytes, CACHE_LINE)
        ]


def multiply_panels(
    f: Function,
    vectors: Vectors,
    a: Matrix,
    b: Matrix,
    height: int,
    loads: Sequence[tuple[int, int]],
    depth: Index,
    unroll: int,
) -> Accumulators:
    """`height` rows of A times the vectors of B that start at and span `loads`."""
    totals = Accumulators(f, zeros(f, vectors, height, len(loads)))
    accumulate(
        f, vectors, totals, a, row_starts(a, range(height)), b, plain_reader(vectors, b, loads), depth, unroll
    )
    return totals


def row_starts(a: Matrix, rows: Iterable[Index]) -> list[Value]:
    """Left to itself, LLVM recomputes these addresses in every pass of the inner loop."""
    starts = [a.element(row, 0) for row in rows]
    return [start.opaque() for start in starts] if isinstance(a.row_stride, Value) else starts


def accumulate(
    f: Function,
    vectors: Vectors,
    totals: Accumulators,
    a: Matrix,
    rows: Sequence[Value],
    b: Matrix,
    read: Reader,
    depth: Index,
    unroll: int,
    streams: Sequence[Stream] = (),
) -> None:
    """The inner loop. `rows` are where A's rows start. A further row of `totals` is a dot's flipped 0."""
    assert isinstance(a.column_stride, int)
    step_bytes = a.column_stride
    offset, cursor = f.variable(0), f.variable(b.address)  # one offset serves all the rows
    fetched = [f.variable(stream.start) for stream in streams]

    def advance(steps: int) -> None:
        for stream, position in zip(streams, fetched, strict=True):
            for line in stream.lines(steps):
                (position.get() + line).prefetch()
            position.set((position.get() + (1 if stream.by_passes else steps) * stream.step_bytes).opaque())
        tile, here = totals.get(), cursor.get()
        starts = [address + offset.get() for address in rows]

        def left(row: int, part: int) -> Value:
            if row == len(rows):
                return f.value(-0x7F7F7F80, vectors.type)
            return vectors.broadcast(starts[row] + step * step_bytes, part, a.dtype)

        for step in range(steps):  # noqa: B007
            tile = multiply_step(vectors, tile, left, read(here))
            here = here + b.row_stride
        totals.set(tile)
        offset.set((offset.get() + steps * step_bytes).opaque())
        cursor.set(here.opaque())

    whole = depth - depth % unroll if unroll > 1 else depth
    for steps, start, stop in ((unroll, 0, whole), (1, whole, depth))[: 1 + (unroll > 1)]:
        if isinstance(start, int) and isinstance(stop, int) and stop - start <= max(steps, 2):
            advance(stop - start)
            continue
        end = stop * step_bytes
        for _ in f.repeat(lambda: offset.get().compare("ne", end), first=start < stop):
            advance(steps)
