"""The jobs for a BLAS routine's node: one for the routine, and the copies that it needs before and after."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...codegen.formulas import Formula, Step
from ...graph.ops.routines import AXPBY, DGMM, OPS, PRODUCTS, SYRK, TRSM
from ...schedules.common.problem import Pointwise, Product, Routine, Solve
from ...strategy.libraries import routines
from ..planning.problems import batch_axes, pointwise_of, product_of
from ..planning.tensors import Tensor, constant_tensor, in_arena
from .context import Context, lowers


@lowers(*OPS.values())
def _routine(context: Context) -> None:
    RoutineJobs(context).add()


class RoutineJobs:
    def __init__(self, context: Context) -> None:
        self.jobs, self.name, self.region = context.jobs, context.name, context.region
        self.node = node = context.node
        self.result = result = context.result
        operands = context.operands
        settings, count = node.attributes, node.attributes["inputs"]
        self.alpha, self.beta, self.triangle = settings["alpha"], settings["beta"], settings["triangle"]
        self.inputs = [x.broadcast_to(result.dimensions[:-2], 2) for x in operands[:count]]
        self.factors, self.old = operands[count], operands[-1] if len(operands) > count + 1 else None
        depth = self.inputs[0].shape[-1] if node.op in PRODUCTS else 1
        sizes, flags = (
            (result.shape[-2], result.shape[-1], depth),
            (
                self.triangle or settings.get("held", 0),
                settings.get("unit", False),
                settings.get("right", False),
            ),
        )
        self.routine = Routine(node.op.name, node.dtype, sizes, *flags)

    def add(self) -> None:
        selection = self.jobs.choose(self.name, self.node.op.name, self.routine, self.region)
        if self.triangle:  # the other triangle must hold its value beforehand
            self.old = self._starting_from(self.old)
        if self.alpha == 0 or 0 in self.routine.sizes:  # libraries differ in what they then read and write
            self._append(self.routine, [self.result], empty=True)
            self.alpha, zero = 1, constant_tensor(np.zeros((), self.node.dtype))
            formula, extras = self._scaling()
            self.jobs.pointwise(
                f"{self.name}.scaling", formula, [zero, *extras], self.result, self.node, self.triangle
            )
        elif selection.winner.generated:
            self._generated()
        else:
            self._by_library()

    def _append(self, problem: Routine, tensors: Sequence[Tensor], empty: bool = False) -> None:
        self.jobs.append(
            self.name, self.node.op.name, problem, tensors, self.result, self.node, self.region, empty=empty
        )

    def _starting_from(self, start: Tensor | None) -> Tensor:
        if start is None or not start.coincides(self.result):
            source = constant_tensor(np.zeros((), self.node.dtype)) if start is None else start
            self.jobs.copy(f"{self.name}.start", source, self.result, self.node)
        return self.result

    def _scaling(self) -> tuple[Formula, list[Tensor]]:
        """alpha times its first input, plus beta times the old value; and its other inputs."""
        dtype, like = self.node.dtype, self.result.dimensions
        alpha, beta = (
            self.factors.with_dimensions((), index * dtype.itemsize).broadcast_to(like) for index in (0, 1)
        )
        extras = (
            [alpha] * (self.alpha is None)
            + [beta] * (self.beta is None)
            + ([self.old] if self.beta != 0 and self.old else [])
        )
        steps, last = list[Step](), len(extras)

        def step(op: str, *operands: int) -> int:
            steps.append(Step(op, operands, dtype))
            return last + len(steps)

        y = step("multiply", 1, 0) if self.alpha is None else 0
        if self.beta != 0:
            step("add", y, step("multiply", last - 1, last) if self.beta is None else last)
        return Formula((dtype,) * (1 + last), tuple(steps)), extras

    def _generated(self) -> None:
        op, result, dtype = self.node.op, self.result, self.node.dtype
        formula, extras = self._scaling()
        work: Product | Pointwise | Solve
        if op in PRODUCTS:
            tensors = [*self.inputs, result, *extras]
            work = replace(
                product_of(tensors, formula if formula.steps or self.triangle else None),
                triangle=self.triangle,
            )
        elif op is TRSM:
            tensors = [*self.inputs, result, *extras]
            a, b, x = (tensor.matrix() for tensor in tensors[:3])
            exact = (
                all(side.size_fixed for side in result.dimensions[-2:]) and a.fixed and b.fixed and x.fixed
            )
            flags = self.routine.triangle, self.routine.unit, bool(extras), exact
            work = Solve(result.shape[-2], result.shape[-1], a, b, x, batch_axes(tensors, 2), *flags)
        else:
            if op is DGMM:
                formula = Formula((dtype, dtype), (Step("multiply", (0, 1), dtype),))
            tensors = [*(x.broadcast_to(result.dimensions) for x in self.inputs), *extras, result]
            work = pointwise_of(formula, tensors)
        self._append(replace(self.routine, work=work), tensors)

    def _by_library(self) -> None:
        op, dtype, result = self.node.op, self.node.dtype, self.result
        inputs = self.inputs[: 1 if op in (SYRK, TRSM) else None]
        start = self.inputs[1] if op is TRSM else self.old
        if not routines.can_address(self.routine, len(inputs), result.matrix(), None):
            self.result = in_arena(dtype, result.dimensions)
        if self.beta == 0 and op in (*PRODUCTS, AXPBY):  # some libraries multiply by it, which keeps a NaN
            zero = constant_tensor(np.zeros((), dtype))
            self.jobs.pointwise(
                f"{self.name}.start", Formula((dtype,)), [zero], self.result, self.node, self.triangle
            )
        elif start:
            self._starting_from(start)
        output = self.result.matrix()
        for index, x in enumerate(inputs):
            if not routines.can_address(self.routine, index, x.matrix(), output):
                inputs[index] = self.jobs.staged(self.name, x, output.by_rows, self.node)
        tensors = [*inputs, self.result, self.factors.with_dimensions(()).broadcast_to(result.dimensions)]
        operands = tuple(tensor.matrix() for tensor in tensors[:-1])
        self._append(replace(self.routine, operands=operands, axes=batch_axes(tensors, -2)), tensors)
        if self.result is not result:
            self.jobs.pointwise(
                f"{self.name}.result", Formula((dtype,)), [self.result], result, self.node, self.triangle
            )
