"""The rows for generated kernels. Among equal priorities, the earlier row wins."""

from collections.abc import Callable

from ..codegen.kernel import Launch
from ..core.cpus import CPU
from ..core.target import Target
from ..schedules import blocking, copying, rows, small
from ..schedules.problem import Product
from .row import GENERAL, SPECIALISED, Row


def _product_row(
    variant: str,
    priority: int,
    rejects: Callable[[Product, CPU], str | None],
    launch: Callable[[Product, CPU, int], Launch],
) -> Row:
    def summary(product: Product, target: Target) -> str:
        if not product.multiply_adds * product.batch:
            return "nothing to multiply"
        return f"{launch(product, target.cpu, 1).kernel.summary()}, {target.cpu.vector_bytes * 8}-bit vectors"

    return Row(
        f"batch_matmul.llvm.{variant}",
        priority,
        lambda product, target: rejects(product, target.cpu),
        summary,
        lambda product, target, threads: launch(product, target.cpu, threads),
    )


ROWS = (
    _product_row("rows", SPECIALISED, rows.rejects, rows.launch),
    _product_row("small", SPECIALISED, small.rejects, small.launch),
    _product_row("direct", SPECIALISED, blocking.rejects_direct, blocking.direct),
    _product_row("blocked", GENERAL, lambda *_: None, blocking.blocked),
    Row(
        "copy.llvm",
        GENERAL,
        lambda *_: None,
        lambda *_: "strided copy",
        lambda copy, *_: copying.launch(copy),
    ),
)
