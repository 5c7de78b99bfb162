"""How many threads a call may use."""

import functools
import math
import os
from collections.abc import Iterator
from numbers import Integral
from pathlib import Path

from ..core import signals
from ..core.errors import ArgumentError
from ..core.target import MAX_THREADS

_chosen: int | None = None


def count() -> int:
    return _chosen or default()[0]


def choose(threads: int | None) -> bool:
    """Says whether that was a change."""
    global _chosen
    before, _chosen = _chosen, None if threads is None else _checked(threads, "the thread count")
    return _chosen != before


def origin() -> str:
    return "set_num_threads" if _chosen else default()[1]


@functools.cache
def default(root: Path = Path("/")) -> tuple[int, str]:
    """The count when none is chosen, and where it comes from."""
    if text := os.environ.get("STRATAGEMM_NUM_THREADS", "").strip():
        return _checked(
            int(text) if text.isdecimal() else text, "STRATAGEMM_NUM_THREADS"
        ), "STRATAGEMM_NUM_THREADS"
    # OpenMP's variable may hold a list, and a value that we cannot use is not ours to refuse.
    text = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if text.isdecimal() and int(text) > 0:
        return min(int(text), MAX_THREADS), "OMP_NUM_THREADS"
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = min(_cgroup_quotas(root), default=cpus)
    return (quota, "the cgroup's CPU quota") if quota < cpus else (min(cpus, MAX_THREADS), "available CPUs")


os.register_at_fork(after_in_child=default.cache_clear)  # a child often pins itself to fewer CPUs


def _cgroup_quotas(root: Path) -> Iterator[int]:
    """The CPU quota, rounded up, of this process's control groups and of those above them."""
    try:
        groups = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
    except OSError as error:
        signals.raise_if_timeout(error)
        return
    for _, controllers, name in groups:
        if controllers and "cpu" not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents):
            with signals.suppress_system_errors(ValueError):  # no such file, or "max"
                quota, period = map(
                    int, " ".join((mount / folder / file).read_text() for file in files).split()
                )
                if quota > 0:
                    yield math.ceil(quota / period)


def _checked(threads: object, what: str) -> int:
    if isinstance(threads, bool) or not isinstance(threads, Integral) or not 1 <= int(threads) <= MAX_THREADS:
        raise ArgumentError(f"{what} must be a whole number from 1 to {MAX_THREADS}, got {threads!r}")
    return int(threads)
