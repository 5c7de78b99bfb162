"""Times a call."""

import time
from collections.abc import Callable

import numpy as np

SAMPLE_SECONDS = 0.002
_LONGEST_SPIN = 0.4  # seconds for which OpenBLAS's and OpenMP's threads may spin after a call


def settle() -> None:
    """Waits until this process's other threads are idle."""
    end = time.monotonic() + _LONGEST_SPIN
    while time.monotonic() < end:
        used = time.process_time()
        time.sleep(0.01)
        if time.process_time() - used < 0.002:
            return


def sample(call: Callable[[], object], count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count


def seconds(
    call: Callable[[], object], budget: float = 0.25, pick: Callable[[list[float]], float] = np.median
) -> float:
    """The time of one call, picked from samples taken over about `budget` seconds."""
    call()
    count = max(1, int(SAMPLE_SECONDS / max(sample(call, 1), 1e-7)))
    samples: list[float] = []
    end = time.perf_counter() + budget
    while len(samples) < 3 or time.perf_counter() < end:
        samples.append(sample(call, count))
    return float(pick(samples))


def duration(seconds: float) -> str:
    for unit, scale in ("ns", 1e9), ("µs", 1e6), ("ms", 1e3), ("s", 1):
        if seconds * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:,.0f} s"
