"""Whether results share memory with each other, or with what is read to make them."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from ...core.arrays import refuse_self_overlap
from ...core.dtypes import Array
from ...core.errors import ArgumentError


def may_meet(bounds: Array, results: int) -> bool:
    """Given [start or end, operand, problem], with zeros for what is empty. One operand is the results."""
    own = bounds[:, results]
    starts, ends = np.sort(own[:, own[1] > 0])
    first, last = np.sort(bounds.reshape(2, -1))
    # Two stretches meet if each starts before the other ends. Each result meets itself.
    return bool(starts.searchsorted(last).sum() - ends.searchsorted(first, "right").sum() > len(starts))


def refuse_shared(results: Sequence[Array]) -> None:
    """Raises if any element is part of two of them, or of one twice."""
    reads_results(results)
    for index, result in enumerate(results):
        refuse_self_overlap(result, f"output {index}")


def reads_results(results: Sequence[Array], read: Sequence[Array] = ()) -> bool:
    """The exact test, for arrays that interleave. It raises if two results meet."""
    found = False
    for start, end, cluster in _clusters([*((x, True) for x in results), *((x, False) for x in read)]):
        marks = np.zeros(end - start, bool)  # only the pages that are marked take memory
        for array, written in sorted(cluster, key=lambda item: not item[1]):
            shape = [
                size if stride or written else 1
                for size, stride in zip(array.shape, array.strides, strict=True)
            ]
            view = as_strided(
                marks[array.ctypes.data - start :], (*shape, array.itemsize), (*array.strides, 1)
            )
            if not written:
                found = found or bool(view.any())
            elif view.any():
                raise ArgumentError("two of the outputs share memory")
            else:
                view[...] = True
    return found


def _clusters(items: list[tuple[Array, bool]]) -> Iterator[tuple[int, int, list[tuple[Array, bool]]]]:
    """Arrays whose bounds meet, where there are several and one is written, with the bounds of them all."""
    bounded = sorted(
        ((*byte_bounds(item[0]), item) for item in items if item[0].size), key=lambda row: row[0]
    )
    start, end, cluster = 0, 0, list[tuple[Array, bool]]()
    for low, high, item in [*bounded, (2**64, 0, items[0])]:
        if low >= end:
            if len(cluster) > 1 and any(written for _, written in cluster):
                yield start, end, cluster
            start, cluster = low, []
        cluster.append(item)
        end = max(end, high)
