"""Attention for a query or a few, with a key in each lane."""

import math
from dataclasses import dataclass

from ...codegen import maths
from ...codegen.kernel import Launch
from ...codegen.values import Index, Value, choose, minimum
from ...core.cpus import CPU
from ..common.matrix import Matrix, load_row, spans
from ..common.problem import Attention
from ..matmul.tile import Accumulators, zeros
from .head import Form, Head, launch_form

FEW_QUERIES = 3


def rejects(problem: Attention, cpu: CPU) -> str | None:
    return (
        f"{problem.queries} queries are above its limit of {FEW_QUERIES}"
        if problem.queries > FEW_QUERIES
        else None
    )


def launch(problem: Attention, cpu: CPU, threads: int) -> Launch:
    return launch_form(Single, problem, cpu, 1, 1)


@dataclass(frozen=True)
class Single(Form):
    def summary(self) -> str:
        return "running softmax, a key in each lane"

    def _task(self, head: Head, task: Index) -> None:
        f, s, vectors, dtype = head.f, head.s, head.vectors, head.dtype
        scores, width = Matrix.dense(head.scratch, dtype, 0), vectors.width

        def score(start: Index, keys: Index, top: Value) -> Value:
            tops = f.variable(top)
            for key, filled in spans(f, keys, width):
                rows = [head.k.at(start + key + minimum(i, filled - 1), 0) for i in range(width)]
                dots = Accumulators(f, zeros(f, vectors, 1, width))
                for step, length in spans(f, s.depth, width, unroll=4):
                    q = load_row(vectors, head.q.at(task, step), length)
                    dots.change(
                        lambda _, i, dot: maths.fma(q, load_row(vectors, rows[i].at(0, step), length), dot)
                    )
                masks = [load_row(vectors, mask.at(task, start + key), filled) for mask in head.masks]
                vector = head.masked(vectors.sums(dots.get()[0]) * head.scale(vectors), masks)
                vector = choose(vectors.first(f, filled), vector, -math.inf)
                scores.element(0, key).store(vector)
                tops.set(maths.at_least(tops.get(), vector))
            return vectors.fold(tops.get(), maths.at_least)

        def weigh(keys: Index, shift: Value) -> Value:
            total = f.variable(f.value(0, vectors.type))
            for key in f.range(0, keys, width):
                weights = maths.exp_nonpositive(scores.element(0, key).load(vectors.type) - shift)
                scores.element(0, key).store(weights)
                total.set(total.get() + weights)
            return vectors.fold(total.get(), Value.__add__)

        top, total = f.variable(f.value(-math.inf, vectors.type)), f.variable(f.value(0, vectors.type))
        for start in f.range(0, head.seen(task + 1), s.block):
            block = head.block(start, task + 1)
            raised = score(start, block.keys, top.get())
            sums, factors = head.advance(
                top.get(), total.get(), raised, lambda shift: weigh(block.keys, shift)
            )
            top.set(raised)
            total.set(sums)
            for column, size in head.value_strips(8 * width):
                head.add_values(
                    scores, head.v.at(start, column), head.out.at(task, column), factors, 1, size, block
                )
            head.end_span(block, task, 1, *(Matrix.dense(x.slot, dtype, 0) for x in (top, total)))
