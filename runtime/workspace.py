"""The memory that a call works in: the arena for values between steps, then each thread's scratch.

Every calling thread has its own, kept from call to call unless it is large, so callers never meet.
"""

import mmap
import threading

import numpy as np

from ..codegen.kernel import CACHE_LINE
from ..core import signals
from ..core.dtypes import Array
from ..core.errors import OutOfMemoryError

HUGE_PAGE = 2 * 2**20
_SMALL = 64 * 1024
_KEPT_ARENA, _KEPT_SCRATCH = 52 * 2**20, 6 * 2**20


class Workspace(threading.local):
    buffer: Array = np.empty(0, np.uint8)

    def grow(self, size: int, most_kept: float) -> Array:
        """One above `most_kept` serves only the call that asked."""
        if size > most_kept:
            return allocate(size)
        self.buffer = Workspace.buffer  # let go of the old one first
        self.buffer = allocate(size)
        return self.buffer


shared = Workspace()


def most_kept(threads: int) -> int:
    """Fresh pages cost a call that needs more than this little, beside all else that it does."""
    return _KEPT_ARENA + threads * _KEPT_SCRATCH


def zeros(size: int) -> Array:
    """Aligned to a cache line, and not rounded up to huge pages."""
    try:
        whole = np.zeros(size + CACHE_LINE, np.uint8)
    except MemoryError as error:
        raise OutOfMemoryError(f"cannot allocate {size / 2**20:,.0f} MiB for packed weights") from error
    return whole[-whole.ctypes.data % CACHE_LINE :][:size]


def allocate(size: int) -> Array:
    # On one huge page a packed block spreads evenly over L2's sets and costs one TLB entry.
    alignment = HUGE_PAGE if size > _SMALL else mmap.PAGESIZE
    size = -(-size // alignment) * alignment
    try:
        memory = mmap.mmap(-1, size + alignment, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        signals.raise_if_timeout(error)
        raise OutOfMemoryError(f"cannot allocate {size / 2**20:,.0f} MiB for intermediate results") from error
    if alignment == HUGE_PAGE:
        with signals.suppress_system_errors(AttributeError):  # only Linux has them, and not every kernel
            memory.madvise(mmap.MADV_HUGEPAGE)
    whole = np.frombuffer(memory, np.uint8)
    start = -whole.ctypes.data % alignment
    return whole[start : start + size]
