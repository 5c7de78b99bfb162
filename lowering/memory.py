"""Gives each value between two steps a place in the arena, reusing places by lifetime."""

import bisect
from collections.abc import Sequence

from ..runtime.program import aligned
from .jobs import Job
from .tensors import Storage


def arena_offsets(jobs: Sequence[Job]) -> tuple[dict[Storage, int], int]:
    """Each storage's offset, and the arena's size."""
    uses = [[tensor.storage for tensor in job.tensors if tensor.storage.in_arena] for job in jobs]
    last_use = {storage: index for index, storages in enumerate(uses) for storage in storages}
    offsets: dict[Storage, int] = {}
    live: list[Storage] = []  # in the order of their offsets
    size = 0
    for index, storages in enumerate(uses):
        for storage in storages:
            if storage not in offsets:
                offsets[storage] = _first_gap(storage.size, live, offsets)
                bisect.insort(live, storage, key=lambda each: (offsets[each], each.size))
                size = max(size, aligned(offsets[storage] + storage.size))
        live = [storage for storage in live if last_use[storage] > index]
    return offsets, size


def _first_gap(size: int, live: Sequence[Storage], offsets: dict[Storage, int]) -> int:
    start = 0
    for storage in live:
        if start + size <= offsets[storage]:
            break
        start = aligned(offsets[storage] + storage.size)
    return start
