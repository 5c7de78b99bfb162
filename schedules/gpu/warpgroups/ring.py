"""The ring of stages in shared memory, as one thread follows it round."""

from ....codegen import hopper, ptx
from ....codegen.builder import Function
from ....codegen.hopper import BARRIER_BYTES
from ....codegen.values import Index, Value, choose, equal
from .tiling import STAGING_BYTES, WARPS, Tiling


class Ring:
    """Each stage has a barrier that says when it is full, and one that says when it is empty."""

    def __init__(self, f: Function, tiling: Tiling) -> None:
        self._f, self._tiling = f, tiling
        self.first_stage = ptx.shared_memory(f)
        self.staging = self.first_stage + tiling.stages * tiling.stage_bytes
        self._stage, self._lap = f.variable(0), f.variable(0)  # only the lap's parity is kept

    def _barrier(self, kind: int, index: Index) -> Value:
        return self.staging + STAGING_BYTES + (kind * self._tiling.stages + index) * BARRIER_BYTES

    def full(self, stage: Index) -> Value:
        return self._barrier(0, stage)

    def empty(self, stage: Index) -> Value:
        return self._barrier(1, stage)

    def turn(self, team: Index) -> Value:
        """A barrier tells only two laps apart, so a team must not look at one until the other has done."""
        return self._barrier(2, team)

    def set_up(self) -> None:
        f, tiling = self._f, self._tiling
        for _ in f.when(equal(ptx.thread(f), 0)):
            for stage in range(tiling.stages):
                hopper.set_up_barrier(self.full(stage), 1)
                hopper.set_up_barrier(self.empty(stage), WARPS * tiling.team_size * tiling.cluster)
            for team in range(tiling.teams):
                hopper.set_up_barrier(self.turn(team), WARPS)
            hopper.publish_barriers(f)
        (hopper.cluster_barrier if tiling.cluster > 1 else ptx.barrier)(f)

    def next_empty(self) -> Value:
        hopper.await_phase(self.empty(self._stage.get()), self._lap.get() ^ 1)
        return self._advance()

    def next_full(self) -> Value:
        hopper.await_phase(self.full(self._stage.get()), self._lap.get())
        return self._advance()

    def _advance(self) -> Value:
        stage = self._stage.get()
        goes_on = stage < self._tiling.stages - 1
        self._stage.set(choose(goes_on, stage + 1, 0))
        self._lap.set(choose(goes_on, self._lap.get(), self._lap.get() ^ 1))
        return stage

    def skip(self, count: Index) -> None:
        position = self._stage.get() + count
        self._stage.set(position % self._tiling.stages)
        self._lap.set(self._lap.get() ^ position // self._tiling.stages & 1)

    def release(self, stage: Value) -> None:
        """For this warp. Each block of the cluster writes into the stage, so each is told."""
        lane, cluster = ptx.thread(self._f) % ptx.WARP, self._tiling.cluster
        for _ in self._f.when(lane < cluster):
            hopper.arrive(self.empty(stage), lane if cluster > 1 else None)
