"""The register tile, where the multiply-adds happen, and how an extent is cut into tiles."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from ..codegen.builder import Function, Variable
from ..codegen.values import Index, Value, maximum, minimum
from ..codegen.vectors import Vectors

Tile: TypeAlias = list[list[Value]]


class Run(NamedTuple):
    """Neighbouring tiles of one size. Each size is one copy of the tile's code."""

    size: int
    tiles: Index


def tile_count(runs: Sequence[Run]) -> Index:
    return sum(run.tiles for run in runs)


def each_tile(f: Function, runs: Sequence[Run], first: Index, last: Index) -> Iterator[tuple[Index, Index, int]]:
    """The number, position and size of each tile from `first` up to `last`."""
    before: Index = 0
    position: Index = 0
    for size, tiles in runs:
        for tile in f.range(maximum(first, before), minimum(last, before + tiles)):
            yield tile, position + (tile - before) * size, size
        before, position = before + tiles, position + tiles * size


def share(runs: Sequence[Run], block: Index, blocks: Index) -> tuple[Index, Index]:
    """The first tile of one of several nearly equal blocks, and the first of the next."""
    tiles = tile_count(runs)
    return tiles * block // blocks, tiles * (block + 1) // blocks


def even_depth(k: Index, kc: Index, start: Index) -> Index:
    """The length of the block of the sum that begins at `start`, as an int wherever that is possible."""
    return kc if isinstance(k, int) and isinstance(kc, int) and k % kc == 0 else minimum(kc, k - start)


def pieces(extent: int, step: int) -> list[tuple[int, int]]:
    """The start and length of each piece of a known extent."""
    return [(start, min(step, extent - start)) for start in range(0, extent, step)]


def multiply_step(vectors: Vectors, tile: Tile, left: Callable[[int, int], Value], right: Sequence[Value]) -> Tile:
    """Adds the outer product of a column and a row. `left(row, part)` gives the column, a part at a time.

    Each element of the tile thus sums its products one by one, in order, whatever the tile's shape.
    """
    for part in range(vectors.parts):
        turned = [vectors.turned(vector, part) for vector in right]
        updated = []
        for row, totals in enumerate(tile):
            factor = left(row, part)
            updated.append([vectors.multiply_add(factor, *pair) for pair in zip(turned, totals, strict=True)])
        tile = updated
    return tile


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


def unrolled(f: Function, extent: Index, unroll: int) -> Iterator[list[Index]]:
    """Loops over an extent, yielding the positions that each pass handles."""
    whole = extent - extent % unroll if unroll > 1 else extent
    for start in f.range(0, whole, unroll):
        yield [start + step for step in range(unroll)]
    if unroll > 1:
        for position in f.range(whole, extent):
            yield [position]
