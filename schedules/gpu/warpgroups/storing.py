"""Applies the epilogue to a warp's sums in its registers, and sends them to C through shared memory."""

from collections.abc import Sequence
from typing import NamedTuple

from ....codegen import hopper, ptx
from ....codegen.builder import Function, Variable
from ....codegen.hopper import ROW_BYTES, SIDE
from ....codegen.ptx import CHUNK, WARP
from ....codegen.values import Index, Value, equal, minimum
from ....codegen.vectors import Vectors, join, splat
from ...elementwise.pointwise import Expression
from .tiling import STRIP_BYTES

_MOST_UNROLLED_CYCLES = 3  # a longer formula is emitted for one strip only, so that it stays in the cache


class Result(NamedTuple):
    """One matrix of C."""

    tensor_map: Value
    item: Sequence[Index]  # its coordinates in the batch
    m: Index
    n: Index
    epilogue: Expression


class Strips:
    def __init__(self, f: Function, buffers: Value) -> None:
        """`buffers` has room for two strips."""
        self._f, self._buffers, self._turn = f, buffers, f.variable(0)
        self._lane = ptx.thread(f) % WARP

    def store(self, c: Result, top: Index, left: Index, sums: Sequence[Sequence[Variable]]) -> None:
        """There is a list of sums for each 64 rows."""
        f, formula = self._f, c.epilogue.formula
        width = ROW_BYTES // formula.dtype.itemsize
        each, across = width // 2, 2 * len(sums[0]) // width
        strips = [line[start : start + each] for line in sums for start in range(0, len(line), each)]
        held = [f.variable(f.value(0, total.type)) for total in strips[0]]
        for index in (range if formula.cycles <= _MOST_UNROLLED_CYCLES else f.range)(len(strips)):
            # Registers cannot be indexed at run time.
            for case in f.cases(*(equal(index, number) for number in range(len(strips) - 1))):
                for copy, total in zip(held, strips[case], strict=True):
                    copy.set(total.get())
            row, column = top + index // across * SIDE, left + index % across * width
            for _ in f.when((row < c.m) & (column < c.n)):
                self._store_strip(c, row, column, [copy.get() for copy in held])

    def _store_strip(self, c: Result, top: Index, left: Index, sums: Sequence[Value]) -> None:
        f, lane, dtype = self._f, self._lane, c.epilogue.formula.dtype
        buffer, pairs, results = self._buffers + self._turn.get(), Vectors(f.cpu, dtype, 2), []
        self._turn.set(self._turn.get() ^ STRIP_BYTES)
        for index in range(0, len(sums), 2):
            row, column = lane // 4 + index // 2 % 2 * 8, lane % 4 * 2 + index // 4 * 8
            epilogue = c.epilogue.at(minimum(top + row, c.m - 1), minimum(left + column, c.n - 2))
            pair = epilogue.compute(pairs, 2, join([splat(total, 1) for total in sums[index : index + 2]]))
            results.append((buffer + row * ROW_BYTES + (column * dtype.itemsize ^ lane // 4 * CHUNK), pair))
        for _ in f.when(equal(lane, 0)):
            hopper.await_stores(f, but=1)
        ptx.warp_barrier(f)
        for address, pair in results:
            address.store(pair, 2 * dtype.itemsize)
        hopper.publish_writes(f)
        ptx.warp_barrier(f)
        for _ in f.when(equal(lane, 0)):
            hopper.store_box(buffer, c.tensor_map, (left, top, *c.item))

    def finish(self) -> None:
        """Shared memory ends with the block."""
        for _ in self._f.when(equal(self._lane, 0)):
            hopper.await_stores(self._f, but=0)
