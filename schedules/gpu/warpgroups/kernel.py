"""The producer's loop over tiles, and the consumers'."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ....codegen import hopper, ptx
from ....codegen.builder import Function, Variable
from ....codegen.conversions import lane_type
from ....codegen.hopper import ROW_BYTES, SIDE, SQUARE_BYTES, STEP, WARPGROUP
from ....codegen.ptx import WARP
from ....codegen.values import Index, Value, ceil_div, equal
from ....core.dtypes import FLOAT32, DType
from ...common.problem import Axis
from ...elementwise.pointwise import Fused
from ..threads import Template, coordinates, located
from ..worklists import banded
from .ring import Ring
from .storing import Result, Strips
from .tiling import BARRIERS_BYTES, CONSUMERS, STAGING_BYTES, STRIP_BYTES, STRIP_ROWS, WARPS, Tiling

_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 40, 232  # all that a multiprocessor has, between them


class Schedule(NamedTuple):
    m: Index
    n: Index
    k: Index
    total: Index  # of the clusters' tiles
    axes: tuple[Axis, ...]
    batched: tuple[tuple[int, ...], ...]  # the axes that are in the tensor maps of A, B and C
    dtype: DType
    transposed: tuple[bool, bool]  # whether A and B lie as [k, place]
    epilogue: Fused
    tiling: Tiling


class Tile(NamedTuple):
    position: list[Index]  # in the batch
    top: Index
    left: Index

    @staticmethod
    def of(f: Function, s: Schedule, index: Index) -> Tile:
        """This block's part of a cluster's."""
        rows, columns, _, cluster = s.tiling
        down, across = ceil_div(s.m, rows * cluster), ceil_div(s.n, columns)
        item = index // (down * across)
        row, column = banded(index - item * down * across, down, across)
        top = (row * cluster + ptx.block(f) % cluster) * rows
        return Tile(coordinates(s.axes, item), top, column * columns)

    def item(self, axes: Sequence[int]) -> list[Index]:
        return [self.position[axis] for axis in axes]


class Specialised(Template[Schedule]):
    family, threads = "warpgroups", (1 + CONSUMERS) * WARPGROUP

    @property
    def shared_bytes(self) -> int:
        tiling = self.schedule.tiling
        return tiling.stages * tiling.stage_bytes + STAGING_BYTES + BARRIERS_BYTES

    @property
    def cluster(self) -> int:
        return self.schedule.tiling.cluster

    def summary(self) -> str:
        tiling = self.schedule.tiling
        pairs = ", in pairs" * (tiling.cluster > 1)
        return f"persistent {tiling.rows}x{tiling.columns} tiles with wgmma{pairs}, {tiling.stages} stages"

    def body(self, f: Function, s: Schedule, addresses: list[Value]) -> None:
        a, b, c = (hopper.tensor_map_parameter(f) for _ in range(3))
        ring = Ring(f, s.tiling)
        ring.set_up()
        warp = ptx.from_lane(ptx.thread(f) // WARP, 0)  # so that ptxas knows it is the same in all lanes
        for consumes in f.branch(warp < CONSUMERS * WARPS):
            hopper.keep_registers(f, _CONSUMER_REGISTERS if consumes else _PRODUCER_REGISTERS, more=consumes)
            if consumes:
                _consume(f, s, ring, warp, c, addresses)
            else:
                for _ in f.when(equal(ptx.thread(f), CONSUMERS * WARPGROUP)):
                    _produce(f, s, ring, a, b)
            if s.tiling.cluster > 1:  # the others may still write to this block's barriers
                ptx.warp_barrier(f)
                hopper.cluster_barrier(f)
            f.finish()


def _indices(f: Function, s: Schedule, team: Index, teams: int) -> Iterator[Index]:
    clusters = ptx.blocks(f) // s.tiling.cluster
    return f.range(ptx.block(f) // s.tiling.cluster + team * clusters, s.total, teams * clusters)


def _produce(f: Function, s: Schedule, ring: Ring, a: Value, b: Value) -> None:
    rows, columns, _, cluster = s.tiling
    share = columns // cluster
    first = ptx.block(f) % cluster * share  # of the columns that this block loads
    for index in _indices(f, s, 0, 1):
        tile = Tile.of(f, s, index)
        for start in f.range(0, s.k, SIDE):
            stage = ring.next_empty()
            slab, full = ring.first_stage + stage * s.tiling.stage_bytes, ring.full(stage)
            hopper.arrive_expecting(full, s.tiling.stage_bytes)
            for offset, corner in _boxes(tile.top, rows, start, s.transposed[0]):
                hopper.load_box(slab + offset, a, (*corner, *tile.item(s.batched[0])), full, 1)
            part = slab + (rows + first) * ROW_BYTES
            for offset, corner in _boxes(tile.left + first, share, start, s.transposed[1]):
                hopper.load_box(part + offset, b, (*corner, *tile.item(s.batched[1])), full, cluster)


def _boxes(
    first: Index, places: int, start: Index, transposed: bool
) -> list[tuple[int, tuple[Index, Index]]]:
    """Each one's offset in shared memory, and its corner."""
    if not transposed:
        return [(0, (start, first))]
    return [(place * ROW_BYTES, (first + place, start)) for place in range(0, places, SIDE)]


def _consume(f: Function, s: Schedule, ring: Ring, warp: Value, c: Value, addresses: list[Value]) -> None:
    tiling, consumer, zero = s.tiling, warp // WARPS, f.value(0, lane_type(FLOAT32))
    rows, takes_turns = tiling.rows // tiling.team_size, tiling.teams > 1
    team, first_row = (consumer, 0) if takes_turns else (0, consumer * rows)
    a = hopper.descriptor(ring.first_stage + first_row * ROW_BYTES, s.transposed[0])
    b = hopper.descriptor(ring.first_stage + tiling.rows * ROW_BYTES, s.transposed[1])
    sums = [[f.variable(zero) for _ in range(tiling.columns // 2)] for _ in range(rows // SIDE)]
    strips, steps = Strips(f, ring.staging + warp * 2 * STRIP_BYTES), ceil_div(s.k, SIDE)
    turn, previous = f.variable(1 - team), f.variable(0)
    ring.skip(team * steps)
    for index in _indices(f, s, team, tiling.teams):
        if takes_turns:
            hopper.await_phase(ring.turn(team), turn.get())
            turn.set(turn.get() ^ 1)
        for step in f.range(steps):
            stage = ring.next_full()
            offset = stage * tiling.stage_bytes
            _multiply(f, s, hopper.moved(a, offset), hopper.moved(b, offset), sums, step)
            hopper.await_earlier_products(f)
            for _ in f.when(step > 0):
                ring.release(previous.get())
            previous.set(stage)
        if takes_turns:
            for _ in f.when(equal(ptx.thread(f) % WARP, 0)):
                hopper.arrive(ring.turn(1 - team))
            ring.skip(steps)
        tile = Tile.of(f, s, index)  # while the last products run
        hopper.await_sums([total for line in sums for total in line])
        ring.release(previous.get())
        epilogue = s.epilogue.bind(located(s.axes, addresses, tile.position)[3:])
        result = Result(c, tile.item(s.batched[2]), s.m, s.n, epilogue)
        strips.store(result, tile.top + first_row + warp % WARPS * STRIP_ROWS, tile.left, sums)
    strips.finish()


def _multiply(f: Function, s: Schedule, a: Value, b: Value, sums: list[list[Variable]], step: Index) -> None:
    """One stage. The first step starts the sums afresh."""
    hopper.open_products(f)
    for depth in range(0, SIDE, STEP):
        within_a, within_b = (depth * (ROW_BYTES if flag else s.dtype.itemsize) for flag in s.transposed)
        for square, line in enumerate(sums):
            operands = hopper.moved(a, square * SQUARE_BYTES + within_a), hopper.moved(b, within_b)
            hopper.multiply(s.dtype, *operands, s.transposed, line, adds=1 if depth else step)
    hopper.close_products(f)
