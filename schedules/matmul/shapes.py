"""Chooses the shapes of register tiles."""

import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ...codegen.values import Index, ceil_div, equal, select
from ...codegen.vectors import Vectors
from ...core.cpus import CPU
from ..common.matrix import MAX_STRIP_VECTORS
from ..common.numbers import dynamic
from .tile import Run

LATENCY = 4  # cycles from one multiply-add to the next on the same sum
PORTS = 2  # vector multiply-adds, and vector loads, that start in each cycle
L2_CYCLES = 1.8  # for each vector that comes from L2
MAX_HEIGHT = 12
_DIVISIBLE = 27720  # by every height


class Tiling(NamedTuple):
    rows: tuple[Run, ...]
    columns: tuple[Run, ...]


def ladder(extent: Index, sizes: Iterable[int], fixed: bool) -> tuple[Run, ...]:
    """Takes as many tiles of each size as fit. For a dynamic extent, every size needs its code."""
    runs = []
    for size in sizes:
        tiles, extent = extent // size, extent % size
        if not fixed or tiles:
            runs.append(Run(size, dynamic(tiles, fixed)))
    return tuple(runs)


def general_width(cpu: CPU) -> int:
    """Vectors across the tile for large or unknown sizes."""
    return cpu.vector_registers // 8


def general(vectors: Vectors, m: Index, n: Index, m_fixed: bool, n_fixed: bool, flat: bool) -> Tiling:
    """Tiles for any size. Six rows at most leave registers for their addresses; `flat` ones have two."""
    across = max(general_width(vectors.cpu), 4 * flat)
    if n_fixed:
        across = min(across, ceil_div(int(n), vectors.width))
    mr, nr = min(2 if flat else 6, tallest(vectors, across)), across * vectors.width
    rows = ladder(m, sorted({min(height, mr) for height in (6, 4, 2, 1)}, reverse=True), m_fixed)
    if n_fixed:
        return Tiling(rows, ladder(n, (nr, int(n) % nr or nr), True))
    narrow = select((n % nr > 0) & (n % nr <= nr // 2), 1, 0)
    return Tiling(rows, (Run(nr, dynamic(ceil_div(n, nr) - narrow)), Run(nr // 2, dynamic(narrow))))


def even_rows(m: Index, most: int) -> tuple[Run, ...]:
    """`_balanced` for an m that is known only when the code runs. It takes code for every height."""
    tiles = ceil_div(m, most)
    size, larger = m // tiles, m % tiles
    return tuple(
        Run(height, select(equal(size, height), tiles - larger, select(equal(size + 1, height), larger, 0)))
        for height in range(most, 0, -1)
    )


def in_strips(vectors: Vectors, m: int, n: int, depth: int, m_fixed: bool, flat: bool) -> Tiling:
    """Tiles as wide as the strips of a prepacked B, which serve every m."""
    rows, columns = general(vectors, m, n, False, True, flat)
    size, heights = columns[0].size, [run.size for run in rows]
    if not flat:
        best = min(heights, key=lambda height: _tile_cycles(vectors, height, size, depth, L2_CYCLES) / height)
        heights = heights[heights.index(best) :]
    return Tiling(_balanced(m, ceil_div(m, heights[0])) if m_fixed else ladder(m, heights, False), columns)


@functools.lru_cache(maxsize=1024)
def fitted(vectors: Vectors, m: int, n: int, depth: int, b_cycles: float) -> Tiling:
    """The tiles that cover one exact shape in the fewest estimated cycles.

    `b_cycles` is how long each vector of B takes to arrive from beyond L1.
    """

    def cycles(tiling: Tiling) -> float:
        return sum(
            int(tiles) * int(strips) * _tile_cycles(vectors, height, size, depth, b_cycles)
            for height, tiles in tiling.rows
            for size, strips in tiling.columns
        )

    return min(_tilings(vectors, m, n), key=cycles)


def any_height(vectors: Vectors, m: int, n: int, depth: int, b_cycles: float, tall: bool) -> Tiling:
    """Tiles fitted to the columns alone. Where m is sure to be large, single rows do for what is left."""
    rows, columns = fitted(vectors, _DIVISIBLE, n, depth, b_cycles)
    mr = rows[0].size
    heights = (mr, 1) if tall else (mr, min(4, mr), min(2, mr), 1)
    return Tiling(ladder(m, dict.fromkeys(heights), False), columns)


def _tilings(vectors: Vectors, m: int, n: int) -> Iterator[Tiling]:
    for across in range(1, min(MAX_STRIP_VECTORS, ceil_div(n, vectors.width)) + 1):
        nr = across * vectors.width
        strips, rest = divmod(n, nr)
        choices = [(Run(nr, strips), Run(rest, rest > 0))]
        if strips and rest:  # a narrow last strip waits on its few sums, so it may join the one before
            choices.append((Run(nr, strips - 1), Run(nr + rest, 1)))
        for choice in choices:
            columns = tuple(Run(size, int(tiles)) for size, tiles in choice if tiles)
            widest = ceil_div(max(run.size for run in columns), vectors.width)
            highest = min(MAX_HEIGHT, tallest(vectors, widest)) if widest <= MAX_STRIP_VECTORS else 0
            counts = {
                count for height in range(1, highest + 1) for count in (ceil_div(m, height), m // height)
            }
            for tiles in sorted(count for count in counts if count and ceil_div(m, count) <= highest):
                yield Tiling(_balanced(m, tiles), columns)


def _balanced(extent: int, tiles: int) -> tuple[Run, ...]:
    """So many tiles, in two sizes that differ by one. The commoner size is first."""
    size, larger = divmod(extent, tiles)
    runs = (run for run in (Run(size + 1, larger), Run(size, tiles - larger)) if run.tiles)
    return tuple(sorted(runs, key=lambda run: -int(run.tiles)))


def tallest(vectors: Vectors, across: int) -> int:
    """The most rows that a tile of so many vectors can keep in registers, beside a row of B and one of A."""
    free = vectors.cpu.vector_registers - 1 - vectors.spare_registers
    return (free - across) // across - bool(vectors.dot and vectors.dot.flips)


def _tile_cycles(vectors: Vectors, height: int, size: int, depth: int, b_cycles: float) -> float:
    across, turns = ceil_div(size, vectors.width), vectors.turns(size)
    sums, loads, waiting = height * across, height + across, b_cycles * across / vectors.parts
    depth = depth // vectors.dot.depth if vectors.dot else depth
    step = max(height * turns / PORTS, 1.3 * loads / PORTS, LATENCY, waiting) + 0.02 * loads + 0.04 * waiting
    stall = 25 if vectors.cpu.stalls_on_large_tiles and sums >= 10 else 0
    return depth * vectors.parts * step + 3 + stall
