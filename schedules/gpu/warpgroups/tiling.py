"""How a product is cut into tiles, and a block's shared memory into stages."""

from typing import NamedTuple

from ....codegen.hopper import BARRIER_BYTES, ROW_BYTES, SIDE, WARPGROUP
from ....codegen.ptx import WARP
from ....codegen.values import ceil_div
from ...common.problem import Product

CONSUMERS = 2  # warpgroups that multiply
WARPS = WARPGROUP // WARP
STRIP_ROWS = SIDE // WARPS  # a warp stores its sums in strips of so many rows of 128 bytes
STRIP_BYTES = STRIP_ROWS * ROW_BYTES
STAGING_BYTES = CONSUMERS * WARPS * 2 * STRIP_BYTES  # each warp fills one strip while another is copied out
_MOST_STAGES = 8
BARRIERS_BYTES = (2 * _MOST_STAGES + CONSUMERS) * BARRIER_BYTES
_SHARED_BYTES = 227 * 1024


class Tiling(NamedTuple):
    rows: int
    columns: int
    # With 1 the consumers share each tile. With 2 they take turns: one stores while one multiplies.
    teams: int
    cluster: int  # blocks whose tiles lie above each other, and that each load a part of B for all

    @property
    def team_size(self) -> int:
        return CONSUMERS // self.teams

    @property
    def stage_bytes(self) -> int:
        return (self.rows + self.columns) * ROW_BYTES

    @property
    def stages(self) -> int:
        return min((_SHARED_BYTES - STAGING_BYTES - BARRIERS_BYTES) // self.stage_bytes, _MOST_STAGES)

    def count(self, p: Product) -> int:
        """Of the clusters' tiles."""
        return p.batch * ceil_div(p.m, self.rows * self.cluster) * ceil_div(p.n, self.columns)


# A larger tile reads less for each sum. The order rests on that alone, and has not been timed.
TILINGS = (Tiling(128, 256, 1, 2), Tiling(128, 128, 2, 1), Tiling(64, 128, 2, 1), Tiling(64, 64, 2, 1))


def choose(p: Product, multiprocessors: int) -> Tiling:
    """The largest that gives every multiprocessor a tile."""
    return next((each for each in TILINGS if each.count(p) * each.cluster >= multiprocessors), TILINGS[-1])
