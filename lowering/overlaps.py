"""Whether the results that a roster lists share memory with each other or with what it reads."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ..codegen.roster import OPERAND_WORDS, A, B, C, Field
from ..core.dtypes import Array
from ..core.errors import ArgumentError


class _Views(NamedTuple):
    """Arrays with an entry for each matrix."""

    address: Array
    sizes: Array  # rows, columns and bytes in an element
    strides: Array
    start: Array
    end: Array


def reads_results(roster: Array, itemsizes: Sequence[tuple[int, list[int]]]) -> bool:
    """Raises if two results meet. `itemsizes` has, for each run of rows, its length and its operands' sizes.

    An operand with a size of 0 is not looked at.
    """
    count, operands = len(roster), (roster.shape[1] - Field.OPERANDS) // OPERAND_WORDS
    padded = [(*sizes, *[0] * (operands - len(sizes))) for _, sizes in itemsizes]
    sizes = np.empty((count, operands, 3), np.int64)
    sizes[..., :2] = roster[:, None, Field.M : Field.N + 1]
    sizes[:, A, 1] = sizes[:, B, 0] = roster[:, Field.K]
    sizes[..., 2] = np.repeat(padded, [rows for rows, _ in itemsizes], 0)
    words = roster[:, Field.OPERANDS :].reshape(count, operands, OPERAND_WORDS)
    down, across = (words[..., 1 + axis] * (sizes[..., axis] - 1) for axis in (0, 1))
    start = words[..., 0] + np.minimum(down, 0) + np.minimum(across, 0)
    end = start + abs(down) + abs(across) + sizes[..., 2]
    used = (sizes[..., 0] > 0) & (sizes[..., 1] > 0) & (sizes[..., 2] > 0)
    # Each result meets itself, and so adds 1 to the count of meetings.
    starts, ends = (np.sort(bounds[used[:, C], C]) for bounds in (start, end))
    meetings = (
        np.searchsorted(starts, np.sort(end[used])).sum()
        - np.searchsorted(ends, np.sort(start[used]), "right").sum()
    )
    if meetings > len(starts):
        suspects = np.searchsorted(starts, end) > np.searchsorted(ends, start, "right") + (
            np.arange(operands) == C
        )
        views = _Views(words[..., 0], sizes, words[..., 1:], start, end)
        read = used & suspects & (np.arange(operands) != C)
        return _painted(views, np.flatnonzero(used[:, C]), zip(*np.nonzero(read), strict=True))
    return False


def _painted(views: _Views, results: Array, read: Iterable[tuple[int, int]]) -> bool:
    """The exact test, for matrices that interleave: marks every byte of each result on a map of its own."""
    places = sorted([*((row, C) for row in results), *read], key=lambda place: views.start[place])
    found, cluster, end = False, list[tuple[int, int]](), 0
    for place in [*places, None]:
        if place is None or views.start[place] >= end:
            found |= len(cluster) > 1 and _paint(views, cluster, end)
            cluster = []
        if place is not None:
            cluster.append(place)
            end = max(end, views.end[place])
    return found


def _paint(views: _Views, cluster: list[tuple[int, int]], end: int) -> bool:
    origin = views.start[cluster[0]]
    marks = np.zeros(end - origin, bool)  # only the pages that are marked take memory
    for place in sorted(cluster, key=lambda place: place[1] != C):
        strides = (*views.strides[place], 1)
        shape = [size if stride else 1 for size, stride in zip(views.sizes[place], strides, strict=True)]
        view = as_strided(marks[views.address[place] - origin :], shape, strides)
        if view.any():
            if place[1] == C:
                raise ArgumentError("two of the arrays in out share memory")
            return True
        if place[1] == C:
            view[...] = True
    return False
