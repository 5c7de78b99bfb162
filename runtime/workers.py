"""The Python half of the thread pool: starting workers, and keeping the pool right across a fork."""

import ctypes
import os
import threading
import time

from ..codegen import machine
from ..codegen.values import WORD
from . import native
from .pool import FIRST_SLOT, SLOT_BYTES, Shared, Slot

_new_lock = native.python_api("PyThread_allocate_lock", ctypes.c_void_p)
_acquire = native.python_api("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
_start_thread = native.python_api(
    "PyThread_start_new_thread", ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p
)


def start(count: int) -> None:
    """Brings the pool up to this many workers. Where the system refuses a thread, steps use fewer."""
    runtime = native.runtime()
    if runtime.pool[Shared.WORKERS] < count:
        _add_workers(runtime, count)


@machine.exclusive  # a worker that was started and not counted would share its number with the next
def _add_workers(runtime: native.Runtime, count: int) -> None:
    words = runtime.pool
    for thread in range(words[Shared.WORKERS] + 1, count + 1):
        lock = _new_lock()
        if not lock:
            return
        _acquire(lock, 1)
        words[(FIRST_SLOT + thread * SLOT_BYTES) // WORD + Slot.LOCK] = lock
        if _start_thread(runtime.worker, thread) == -1:
            return
        words[Shared.WORKERS] = thread


def _hold_library_calls() -> None:
    machine.lock.acquire()  # one fork at a time, and the runtime cannot appear in the middle of it
    if native.loaded:
        native.loaded.pool[Shared.FORKING] = 1
        with threading.Lock():  # a fence: the flag must be seen before the count is read
            pass
        while native.loaded.pool[Shared.LIBRARY_CALLS]:
            time.sleep(0.0005)


def _resume_library_calls() -> None:
    if native.loaded:
        native.loaded.pool[Shared.FORKING] = 0
    machine.lock.release()


def _forget_workers() -> None:
    if native.loaded:
        ctypes.memset(native.loaded.pool, 0, ctypes.sizeof(native.loaded.pool))
    machine.lock.release()


os.register_at_fork(
    before=_hold_library_calls, after_in_parent=_resume_library_calls, after_in_child=_forget_workers
)
