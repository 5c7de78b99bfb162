"""Times or checks each block of a file, for each of its types."""

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ....core import timing
from ....core.errors import OutOfMemoryError
from ....core.target import Target
from ...eager.dispatch import explain
from ...grouped import grouped_matmul
from . import problems
from .files import Block, Types

# A check gives each problem the next of these. Whole ones keep integer results exact.
_FACTORS = {"f": ((1.5, 0.5), (1, 0), (-0.75, 1), (2, 0)), "i": ((2, 1), (1, 0), (-1, 2), (3, 0))}


@dataclass(frozen=True)
class Result:
    line: int
    type: str
    problems: int
    status: str  # timed, ok, mismatch or skipped
    implementation: str = ""
    gops: float | None = None
    seconds: float | None = None
    detail: str = ""


def refuse_what_cannot_fit(blocks: Sequence[Block], checks: bool) -> None:
    limit = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
        limit = min(limit, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    for block in blocks:
        for types in block.types:
            sizes = [
                (row.copies, *problems.footprint(row, types, checks)) for row in block.rows if row.copies
            ]
            needed = sum(copies * held for copies, held, _ in sizes) + max(
                (passing for *_, passing in sizes), default=0
            )
            if needed > limit:
                raise OutOfMemoryError(
                    f"line {block.line}: the {types.name} problems need about {needed / 2**30:,.1f} GiB, "
                    f"and this machine has {limit / 2**30:,.1f} GiB of memory"
                )


def run(blocks: Sequence[Block], target: Target, checks: bool) -> Iterator[Result]:
    for block in blocks:
        count = sum(row.copies for row in block.rows)
        if not (block.types and count):
            reason = "it has no problems" if block.types else "AOCL has dropped this type"
            yield Result(block.line, block.name, count, "skipped", detail=reason)
        for types in block.types if count else ():
            try:
                yield _run(block, types, target, checks)
            except MemoryError as error:
                raise OutOfMemoryError(
                    f"line {block.line}: the problems do not fit in memory: {error}"
                ) from None


def _run(block: Block, types: Types, target: Target, checks: bool) -> Result:
    random, rows = np.random.default_rng(0), [row for row in block.rows for _ in range(row.copies)]
    made = [problems.make(row, types, random, packs=not target.libs) for row in rows]
    cycle = _FACTORS[types.sums.kind] if checks else ((1, 0),)
    factors = [cycle[(block.line + index) % len(cycle)] for index in range(len(made))]
    epilogues = [problems.epilogue(problem.post_ops) for problem in made]
    operands = [problem.a for problem in made], [problem.b for problem in made]
    options = {
        "alpha": [alpha for alpha, _ in factors] if checks else 1,
        "beta": [beta for _, beta in factors] if checks else 0,
        "epilogue": epilogues if len(set(epilogues)) > 1 else epilogues[0],
        "extras": [problem.extras for problem in made],
        "out": [problem.c for problem in made],
        "target": target,
    }
    chosen = explain(grouped_matmul, *operands, **options).nodes[0].chosen  # type: ignore[arg-type]
    call = functools.partial(grouped_matmul, *operands, **options)  # type: ignore[arg-type]
    result = functools.partial(Result, block.line, types.name, len(made), implementation=chosen)
    if not checks:
        seconds = timing.seconds(call, budget=0.1, pick=min)
        return result(
            "timed", gops=sum(2 * row.m * row.n * row.k for row in rows) / seconds / 1e9, seconds=seconds
        )
    before = [problem.c.copy() for problem in made]
    call()
    for index, (problem, old, (alpha, beta)) in enumerate(zip(made, before, factors, strict=True)):
        if wrong := problems.mismatches(problem, old, alpha, beta, types.sums.kind == "i"):
            return result(
                "mismatch", detail=f"problem {index}: {wrong} of {problem.c.size} results are wrong"
            )
    return result("ok")
