"""The rows for generated kernels. Among equal priorities, the earlier row wins."""

from collections.abc import Callable
from typing import Any

from ..codegen.kernel import Launch
from ..core.cpus import CPU
from ..core.target import Target
from ..graph.ops import reductions, routines
from ..schedules.attention import single, strips
from ..schedules.common.problem import Product, Routine, Solve
from ..schedules.elementwise import flat
from ..schedules.grouped import drawing, filling
from ..schedules.indexing import gather
from ..schedules.linalg import solve
from ..schedules.matmul import blocking, chain, lanes, rows, small
from ..schedules.reduction import kernel as lines
from .implementation import GENERAL, GROUP_OPS, SPECIALISED, Implementation


def _row(
    name: str,
    priority: int,
    launch: Callable[[Any, CPU, int], Launch],
    rejects: Callable[[Any, CPU], str | None] = lambda *_: None,
    **capabilities: Any,
) -> Implementation:
    def summary(problem: Any, target: Target) -> str:
        return f"{launch(problem, target.cpu, 1).kernel.summary()}, {target.cpu.vector_bytes * 8}-bit vectors"

    return Implementation(
        name,
        priority,
        lambda problem, target: rejects(problem, target.cpu),
        summary,
        lambda problem, target, threads: launch(problem, target.cpu, threads),
        **capabilities,
    )


_PRODUCTS = (
    _row("batch_matmul.llvm.lanes", SPECIALISED, lanes.launch, lanes.rejects, vectorises_batch=True),
    _row(
        "batch_matmul.llvm.packed",
        SPECIALISED,
        blocking.prepacked,
        blocking.rejects_prepacked,
        packs_weights=True,
    ),
    _row("batch_matmul.llvm.rows", SPECIALISED, rows.launch, rows.rejects, sums_along_k=True),
    _row("batch_matmul.llvm.small", SPECIALISED, small.launch, small.rejects),
    _row("batch_matmul.llvm.direct", SPECIALISED, blocking.direct, blocking.rejects_direct),
    _row("batch_matmul.llvm.blocked", GENERAL, blocking.blocked),
)


def _routine_row(op: str) -> Implementation:
    """A BLAS routine comes to a product, a solve or a formula, which runs as it would by itself."""
    solving, mapping = _row(op, GENERAL, solve.launch), _row(op, GENERAL, flat.launch)

    def inner(routine: Routine, target: Target) -> Implementation:
        if isinstance(routine.work, Product):
            return next(row for row in _PRODUCTS if row.rejects(routine.work, target) is None)
        return solving if isinstance(routine.work, Solve) else mapping

    def runs(routine: Routine, target: Target, threads: int) -> Launch:
        launch = inner(routine, target).runs
        assert callable(launch)
        return launch(routine.work, target, threads)

    return Implementation(
        f"{op}.llvm",
        GENERAL,
        lambda *_: None,
        lambda routine, target: inner(routine, target).summary(routine.work, target),
        runs,
    )


ROWS = (
    *_PRODUCTS,
    *map(_routine_row, sorted(routines.OPS)),
    *(_row(f"{op}.llvm", GENERAL, drawing.launch) for op in GROUP_OPS),
    _row("roster.llvm", GENERAL, filling.launch),
    _row("attention.llvm.single", SPECIALISED, single.launch, single.rejects),
    _row("attention.llvm.strips", GENERAL, strips.launch),
    *(_row(f"{op}.llvm", GENERAL, flat.launch) for op in ("pointwise", "copy")),
    *(_row(f"{op}.llvm", GENERAL, lines.launch) for op in reductions.OPS),
    *(_row(f"{op}.llvm", GENERAL, gather.launch) for op in ("gather", "bounds")),
    _row("chain.llvm", GENERAL, chain.launch),
)
