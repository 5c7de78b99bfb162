"""Times a call."""

import statistics
import time
from collections.abc import Callable

SAMPLE_SECONDS = 0.002
SETTLE_SECONDS = 0.25  # how long OpenBLAS's and OpenMP's threads may spin after a call


def seconds(
    call: Callable[[], object], budget: float = 0.25, pick: Callable[[list[float]], float] = statistics.median
) -> float:
    """The time of one call, picked from samples taken over about `budget` seconds."""

    def sample(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            call()
        return (time.perf_counter() - start) / calls

    sample(1)
    calls = max(1, int(SAMPLE_SECONDS / max(sample(1), 1e-7)))
    samples: list[float] = []
    end = time.perf_counter() + budget
    while len(samples) < 3 or time.perf_counter() < end:
        samples.append(sample(calls))
    return pick(samples)
