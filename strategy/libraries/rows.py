"""The table's rows for any library with the CBLAS interface."""

from collections.abc import Callable
from dataclasses import dataclass

from ...codegen.kernel import Launch
from ...core.target import Target
from ...schedules.common.problem import Group, Product, Routine
from ..implementation import GROUP_OPS, LIBRARY_PRIORITY, Implementation
from . import calling, gemm, group, routines
from .library import Library


@dataclass(frozen=True)
class Rows:
    library: Library
    spelling: Callable[[str], str | None]  # its usual symbol for a routine such as "sgemv", if it has one
    refusal: Callable[[Target], str | None] = lambda _: None
    thread_control: Callable[[int], tuple[int, ...]] = lambda _: ()

    def all(self) -> list[Implementation]:
        offered = (op for op, (name, _) in routines.SIGNATURES.items() if self.spelling(f"s{name}"))
        return [
            Implementation(
                f"{op}.{self.library.name}", LIBRARY_PRIORITY, self._rejects, self._summary, self._launch
            )
            for op in ("batch_matmul", *GROUP_OPS, *offered)
        ]

    def _rejects(self, problem: Product | Group | Routine, target: Target) -> str | None:
        if reason := self.refusal(target):
            return reason
        binding = self.library.if_open()
        if isinstance(problem, Routine):
            return routines.rejects(problem, binding)
        narrow_types = any(map(self.spelling, calling.NARROW.values()))
        if isinstance(problem, Product):
            return gemm.rejects(problem, binding, narrow_types)
        return group.rejects(problem, binding, narrow_types)

    def _summary(self, problem: Product | Group | Routine, _: Target) -> str:
        binding = self.library.if_open()
        if isinstance(problem, Routine):
            name = routines.name_in(problem, binding)
        elif isinstance(problem, Product):
            name = gemm.routine(problem).name
        else:
            name = group.routine(problem).name
            name += "_group" * bool(self.spelling(f"{name}_group"))
        return f"{binding.symbols[name]}, {binding.title}" if binding else str(self.spelling(name))

    def _launch(self, problem: Product | Group | Routine, target: Target, threads: int) -> Launch:
        file = routines if isinstance(problem, Routine) else gemm if isinstance(problem, Product) else group
        launch: Callable[..., Launch] = file.launch
        return launch(problem, target.cpu, self.library.open(), self.thread_control(threads))
