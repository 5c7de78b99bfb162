"""The rows for kernels that are generated for a GPU. Among equal priorities, the earlier row wins."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ..codegen.grid import Grid
from ..core.gpus import GPU
from ..core.target import Target
from ..graph.ops import reductions, routines
from ..schedules.common.problem import Product, Routine, Solve
from ..schedules.gpu import elements, lines, small, solve, tensor, tiled, warpgroups
from ..schedules.gpu.worklists import Tiled
from .implementation import GENERAL, GROUP_OPS, SPECIALISED, Implementation, OnDevice

Launcher = Callable[[Any, GPU], Grid]


def _on_tensor_cores(problem: Tiled, gpu: GPU) -> Grid:
    if gpu.has_warpgroups and isinstance(problem, Product) and warpgroups.takes(problem):
        return warpgroups.launch(problem, gpu)
    return tensor.launch(problem, gpu)


def _summary(launch: Launcher, problem: Any, target: Target) -> str:
    assert isinstance(target.cpu, GPU)
    return launch(problem, target.cpu).kernel.summary()


_PRODUCTS: dict[str, tuple[int, Launcher, Callable[[Any], str | None]]] = {
    "small": (SPECIALISED, small.launch, small.rejects),
    "rows": (SPECIALISED, small.launch_thin, small.rejects_thin),
    "tensor": (SPECIALISED, _on_tensor_cores, tensor.rejects),
    "tiled": (GENERAL, tiled.launch, lambda _: None),
}


def _row(
    name: str, priority: int, launch: Launcher, rejects: Callable[[Any], str | None] = lambda _: None
) -> Implementation:
    return Implementation(
        name,
        priority,
        lambda problem, _: rejects(problem),
        partial(_summary, launch),
        OnDevice(launch),
        "cuda",
    )


def _routine(routine: Routine, gpu: GPU) -> Grid:
    """It comes to a product, a solve or a formula, which runs as it would by itself."""
    work = routine.work
    if isinstance(work, Product):
        launch = next(launch for _, launch, rejects in _PRODUCTS.values() if rejects(work) is None)
    else:
        launch = solve.launch if isinstance(work, Solve) else elements.launch
    return launch(work, gpu)


ROWS = (
    *(_row(f"batch_matmul.nvptx.{name}", *rest) for name, rest in _PRODUCTS.items()),
    *(_row(f"{op}.nvptx.{name}", *_PRODUCTS[name]) for op in GROUP_OPS for name in ("tensor", "tiled")),
    *(_row(f"{op}.nvptx", GENERAL, _routine) for op in sorted(routines.OPS)),
    *(_row(f"{op}.nvptx", GENERAL, elements.launch) for op in ("pointwise", "copy", "gather", "bounds")),
    *(_row(f"{op}.nvptx", GENERAL, lines.launch) for op in reductions.OPS),
)
