"""Gives each value between two steps a place in the arena, reusing places by lifetime."""

import bisect
from collections.abc import Sequence

from ...runtime.program import aligned
from ..planning.jobs import Job
from ..planning.tensors import Storage

_MOST_TRIED = 64  # gaps for each value, which keeps the time linear however the arena is broken up


class Arena:
    def __init__(self) -> None:
        self.size = 0
        self._gaps: list[tuple[int, int]] = []  # the start and end of each, in order and never touching

    def take(self, size: int) -> int:
        gaps = self._gaps
        fitting = [
            (end - start, index)
            for index, (start, end) in enumerate(gaps[:_MOST_TRIED])
            if end - start >= size
        ]
        if not fitting:
            start = gaps.pop()[0] if gaps and gaps[-1][1] == self.size else self.size
            self.size = max(self.size, start + size)
            self.give_back(start + size, self.size - start - size)
            return start
        start, end = gaps.pop(min(fitting)[1])
        self.give_back(start + size, end - start - size)
        return start

    def give_back(self, start: int, size: int) -> None:
        gaps, end = self._gaps, start + size
        if size:
            index = bisect.bisect(gaps, (start, end))
            if index < len(gaps) and gaps[index][0] == end:
                end = gaps.pop(index)[1]
            if index and gaps[index - 1][1] == start:
                index -= 1
                start = gaps.pop(index)[0]
            gaps.insert(index, (start, end))


def arena_offsets(jobs: Sequence[Job]) -> tuple[dict[Storage, int], int]:
    """Each storage's offset, and the arena's size."""
    uses = [
        dict.fromkeys(tensor.storage for tensor in job.tensors if tensor.storage.in_arena) for job in jobs
    ]
    last_use = {storage: index for index, storages in enumerate(uses) for storage in storages}
    arena, offsets = Arena(), dict[Storage, int]()
    for index, storages in enumerate(uses):
        for storage in storages:
            if storage not in offsets:
                offsets[storage] = arena.take(aligned(storage.size))
        for storage in storages:
            if last_use[storage] == index:
                arena.give_back(offsets[storage], aligned(storage.size))
    return offsets, arena.size
