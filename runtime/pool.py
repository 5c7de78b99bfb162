"""The native half of the thread pool: how a step is shared out, and what a worker does.

Each thread starts on its own range of a step's tasks, so that repeated calls find their data in the
same core's cache, and then helps with the others' ranges. The caller is thread 0. It never waits for
a worker that has not started, and a caller that finds the pool busy works alone.
"""

import enum

from ..codegen import atomics
from ..codegen.builder import Function, Unit
from ..codegen.values import I32, I64, PTR, VOID, WORD, Index, Value, equal, minimum
from ..core.target import MAX_THREADS
from . import capi
from .program import StepField

POOL, WORKER = "pool", "worker"
SLOT_BYTES = 128  # a pair of cache lines, as CPUs fetch them together
SPINS = 12288  # about 250 us, after which an idle worker sleeps


class Shared(enum.IntEnum):
    """The words before the slots. Spinning workers read RESTING, so it has a cache line to itself."""

    BUSY, WORKERS, LIBRARY_CALLS, FORKING = range(4)
    RESTING = SLOT_BYTES // WORD


class Slot(enum.IntEnum):
    """One thread's words."""

    STATE, NEXT, END, STEP, BUFFERS, SCRATCH, THREADS, LOCK = range(8)


IDLE, POSTED, RUNNING, ASLEEP = range(4)
FIRST_SLOT = 2 * SLOT_BYTES
POOL_BYTES = FIRST_SLOT + MAX_THREADS * SLOT_BYTES


def define(unit: Unit) -> None:
    unit.reserve(POOL, POOL_BYTES)
    _worker(unit.function(WORKER, VOID, [I64]))


def run_step(f: Function, step: Value, buffers: Value, scratch: Value, scratch_bytes: Value) -> Value:
    """Runs one step to its end. Gives the kernel's status, which only steps on one thread can set."""
    status, threads = f.variable(0), f.variable(1)
    for _ in f.when(step.word(StepField.THREADS) > 1):
        for _ in f.when(atomics.replace(_shared(f, Shared.BUSY), 0, 1)):
            threads.set(minimum(step.word(StepField.THREADS), _shared(f, Shared.WORKERS).load() + 1))
            for _ in f.when(equal(threads.get(), 1)):
                atomics.update(_shared(f, Shared.BUSY), "xchg", 0)
    for together in f.branch(threads.get() > 1):
        if together:
            _share_out(f, step, buffers, scratch, scratch_bytes, threads.get())
            atomics.update(_shared(f, Shared.BUSY), "xchg", 0)
            continue
        library = step.word(StepField.CALLS_LIBRARY) > 0
        for _ in f.when(library):
            _enter_library(f)
        status.set(_call_kernel(f, step, buffers, 0, step.word(StepField.TASKS), scratch))
        for _ in f.when(library):
            atomics.update(_shared(f, Shared.LIBRARY_CALLS), "add", -1)
    return status.get()


def _shared(f: Function, field: Shared) -> Value:
    return f.address_of(POOL) + field * WORD


def _slot(f: Function, thread: Index, field: Slot) -> Value:
    return f.address_of(POOL) + thread * SLOT_BYTES + (FIRST_SLOT + field * WORD)


def _call_kernel(
    f: Function, step: Value, buffers: Value, first: Index, last: Index, scratch: Value
) -> Value:
    places, arguments = step + StepField.PLACES * WORD, step + step.word(StepField.ARGUMENTS) * WORD
    return f.call(I64, step.word(StepField.KERNEL, PTR), places, arguments, buffers, first, last, scratch)


def _enter_library(f: Function) -> None:
    """Sends the workers to sleep, and keeps clear of a fork: libraries hang if one comes mid-call."""
    calls = _shared(f, Shared.LIBRARY_CALLS)
    atomics.update(_shared(f, Shared.RESTING), "xchg", 1)
    atomics.update(calls, "add", 1)
    for _ in f.repeat(lambda: atomics.read(_shared(f, Shared.FORKING)) > 0):
        atomics.update(calls, "add", -1)
        for _ in f.repeat(lambda: atomics.read(_shared(f, Shared.FORKING)) > 0):
            capi.call(f, "sched_yield")
        atomics.update(calls, "add", 1)


def _share_out(
    f: Function, step: Value, buffers: Value, scratch: Value, scratch_bytes: Value, threads: Value
) -> None:
    tasks = step.word(StepField.TASKS)
    for _ in f.when(atomics.read(_shared(f, Shared.RESTING)) > 0):
        atomics.update(_shared(f, Shared.RESTING), "xchg", 0)
    for thread in f.range(threads):
        start, end = (tasks // threads * t + minimum(t, tasks % threads) for t in (thread, thread + 1))
        job = {
            Slot.NEXT: start,
            Slot.END: end,
            Slot.STEP: step,
            Slot.BUFFERS: buffers,
            Slot.SCRATCH: scratch + thread * scratch_bytes,
            Slot.THREADS: threads,
        }
        for field, value in job.items():
            _slot(f, thread, field).store(value)
    for thread in f.range(1, threads):
        for _ in f.when(equal(atomics.update(_slot(f, thread, Slot.STATE), "xchg", POSTED), ASLEEP)):
            capi.call(f, "PyThread_release_lock", _slot(f, thread, Slot.LOCK).load(PTR))
    f.call_shared(_work, f.value(0))
    for thread in f.range(1, threads):
        state, spins = _slot(f, thread, Slot.STATE), f.variable(0)
        atomics.replace(state, POSTED, IDLE)
        for _ in f.repeat(lambda: equal(atomics.read(state), RUNNING)):
            spins.set(spins.get() + 1)
            for patient in f.branch(spins.get() < SPINS):
                if patient:
                    atomics.pause(f)
                else:  # the worker may be waiting for this very core
                    capi.call(f, "sched_yield")


def _work(f: Function, me: Value) -> None:
    step, buffers, scratch = (
        _slot(f, me, field).load(PTR) for field in (Slot.STEP, Slot.BUFFERS, Slot.SCRATCH)
    )
    threads, chunk = _slot(f, me, Slot.THREADS).load(), step.word(StepField.CHUNK)
    for turn in f.range(threads):
        owner = (me + turn) % threads
        cursor, end = _slot(f, owner, Slot.NEXT), _slot(f, owner, Slot.END).load()
        for _ in f.repeat(lambda: atomics.read(cursor) < end):
            first = atomics.update(cursor, "add", chunk)
            for _ in f.when(first < end):
                _call_kernel(f, step, buffers, first, minimum(first + chunk, end), scratch)


def _worker(f: Function) -> None:
    (me,) = f.parameters
    state, spins = _slot(f, me, Slot.STATE), f.variable(0)
    for _ in f.repeat(lambda: True):
        tired = (spins.get() > SPINS) | (atomics.read(_shared(f, Shared.RESTING)) > 0)
        for case in f.cases(equal(atomics.read(state), POSTED), tired):
            if case == 0:
                for _ in f.when(atomics.replace(state, POSTED, RUNNING)):
                    f.call_shared(_work, me)
                    atomics.update(state, "xchg", IDLE)
                spins.set(0)
            elif case == 1:
                # Whoever finds ASLEEP here releases the lock, once.
                for _ in f.when(atomics.replace(state, IDLE, ASLEEP)):
                    capi.call(f, "PyThread_acquire_lock", _slot(f, me, Slot.LOCK).load(PTR), f.value(1, I32))
                spins.set(0)
            else:
                atomics.pause(f)
                spins.set(spins.get() + 1)
