"""A program: everything that one call needs, as words that the native entry reads.

    header | an extent for each array | steps
    step = its fields | a place for each operand | the kernel's arguments

Buffers are numbered: 0 is address zero, 1 the arena, and then come the inputs and the outputs.
"""

import enum
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from ..codegen.kernel import CACHE_LINE, Launch
from ..core.dtypes import Array

ABSOLUTE, ARENA, FIRST_ARRAY = range(3)

# In estimated cycles. Handing work to a spinning thread and back takes about a thousand.
CYCLES_PER_THREAD = 5000
CHUNK_CYCLES = 4000
CHUNKS_PER_THREAD = 32
RELEASE_GIL_CYCLES = 2000  # a shorter call would spend its time waiting to get the GIL back


class Header(enum.IntEnum):
    CALLS_LEFT, RELEASES_GIL, THREADS, WORKSPACE_BYTES, ARENA_BYTES, SCRATCH_BYTES, STEPS, EXTENTS = range(8)


class StepField(enum.IntEnum):
    WORDS, KERNEL, TASKS, CHUNK, THREADS, CALLS_LIBRARY, ARGUMENTS, PLACES = range(8)


class Place(NamedTuple):
    buffer: int
    offset: int


class Extent(NamedTuple):
    """An array's `reach`, and whether an output that starts where it does may overwrite it."""

    start: int
    end: int
    replaceable: bool


class Code(Protocol):
    address: int


@dataclass(frozen=True)
class Step:
    code: Code
    places: tuple[Place, ...]  # in the kernel's order
    launch: Launch | None  # None for a step written in Python
    subroutines: tuple[Code, ...] = ()


class Program(NamedTuple):
    """The native entry reads these by position."""

    words: Array
    allocate: Callable[[], object]  # the outputs, where the caller gave none
    workspace: threading.local
    grow: Callable[[], object]  # the calling thread's workspace
    gives_scalar: bool | None  # None for no
    fail: Callable[[int, int], None]  # raises, given a step's number and its status
    keeps: object  # the code and constants that the words point into


def reach(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> tuple[int, int]:
    """The bytes that an array spans, from its data pointer."""
    if 0 in shape:
        return 2**62, 0  # it starts after all memory, so it meets nothing
    ends = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return sum(end for end in ends if end < 0), sum(end for end in ends if end > 0) + itemsize


def encode(
    steps: Sequence[Step], extents: Sequence[Extent], arena_bytes: int, most_threads: int, calls: int
) -> Array:
    """`calls` is how many calls the program serves before it is made anew; 0 is for ever."""
    encoded = [_encode_step(step, most_threads) for step in steps]
    used = max((words[StepField.THREADS] for words in encoded), default=1)
    launches = [step.launch for step in steps if step.launch]
    scratch_bytes = aligned(max((launch.scratch_bytes for launch in launches), default=0))
    # A library call may wait for a fork, which needs the GIL to finish.
    long = sum(launch.cycles for launch in launches) >= RELEASE_GIL_CYCLES
    header = {
        Header.CALLS_LEFT: calls,
        Header.RELEASES_GIL: long or any(launch.calls_library for launch in launches),
        Header.THREADS: used,
        Header.WORKSPACE_BYTES: arena_bytes + used * scratch_bytes,
        Header.ARENA_BYTES: arena_bytes,
        Header.SCRATCH_BYTES: scratch_bytes,
        Header.STEPS: len(steps),
    }
    return np.array([*header.values(), *(word for part in (*extents, *encoded) for word in part)], np.int64)


def aligned(size: int) -> int:
    return -(-size // CACHE_LINE) * CACHE_LINE


def threads_for(launch: Launch, most: int) -> int:
    alone = launch.calls_library or launch.failure is not None
    return 1 if alone else max(1, min(most, launch.tasks, int(launch.cycles // CYCLES_PER_THREAD)))


def _encode_step(step: Step, most_threads: int) -> list[int]:
    launch = step.launch
    arguments = (*launch.arguments, *[code.address for code in step.subroutines]) if launch else ()
    tasks, cycles = (launch.tasks, launch.cycles) if launch else (1, 0)
    calls_library = launch is not None and launch.calls_library
    used = threads_for(launch, most_threads) if launch else 1
    chunks = max(used, min(used * CHUNKS_PER_THREAD, int(cycles // CHUNK_CYCLES)))
    places = [word for place in step.places for word in place]
    fields = {
        StepField.WORDS: StepField.PLACES + len(places) + len(arguments),
        StepField.KERNEL: step.code.address,
        StepField.TASKS: tasks,
        StepField.CHUNK: max(1, tasks // chunks),
        StepField.THREADS: used,
        StepField.CALLS_LIBRARY: calls_library,
        StepField.ARGUMENTS: StepField.PLACES + len(places),
    }
    return [*fields.values(), *places, *arguments]
