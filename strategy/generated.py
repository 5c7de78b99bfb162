"""The rows for generated kernels. Among equal priorities, the earlier row wins."""

from collections.abc import Callable
from typing import Any

from ..codegen.kernel import Launch
from ..core.cpus import CPU
from ..core.target import Target
from ..schedules import blocking, chain, gather, lines, pointwise, rows, small
from ..schedules.attention import single, strips
from ..schedules.groups import drawing, filling
from .row import GENERAL, GROUP_OPS, SPECIALISED, Row


def _row(
    name: str,
    priority: int,
    launch: Callable[[Any, CPU, int], Launch],
    rejects: Callable[[Any, CPU], str | None] = lambda *_: None,
) -> Row:
    def summary(problem: Any, target: Target) -> str:
        return f"{launch(problem, target.cpu, 1).kernel.summary()}, {target.cpu.vector_bytes * 8}-bit vectors"

    return Row(
        name,
        priority,
        lambda problem, target: rejects(problem, target.cpu),
        summary,
        lambda problem, target, threads: launch(problem, target.cpu, threads),
    )


ROWS = (
    _row("batch_matmul.llvm.packed", SPECIALISED, blocking.prepacked, blocking.rejects_prepacked),
    _row("batch_matmul.llvm.rows", SPECIALISED, rows.launch, rows.rejects),
    _row("batch_matmul.llvm.small", SPECIALISED, small.launch, small.rejects),
    _row("batch_matmul.llvm.direct", SPECIALISED, blocking.direct, blocking.rejects_direct),
    _row("batch_matmul.llvm.blocked", GENERAL, blocking.blocked),
    *(_row(f"{op}.llvm", GENERAL, drawing.launch) for op in GROUP_OPS),
    _row("roster.llvm", GENERAL, filling.launch),
    _row("attention.llvm.single", SPECIALISED, single.launch, single.rejects),
    _row("attention.llvm.strips", GENERAL, strips.launch),
    *(_row(f"{op}.llvm", GENERAL, pointwise.launch) for op in ("pointwise", "copy")),
    *(
        _row(f"{op}.llvm", GENERAL, lines.launch)
        for op in ("reduce", "cumsum", "softmax", "layer_norm", "rms_norm")
    ),
    *(_row(f"{op}.llvm", GENERAL, gather.launch) for op in ("gather", "bounds")),
    _row("chain.llvm", GENERAL, chain.launch),
)
