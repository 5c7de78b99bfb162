"""The jobs for a product: one with its epilogue, a library's call and then that, or a long sum in parts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from ...codegen.dot import SHORT_WEIGHT
from ...codegen.formulas import Formula, Step
from ...core.dtypes import FLOAT32, HALVES, INT8, INT32, DType
from ...core.packing import Scaling
from ...graph.ops.products import BATCH_MATMUL
from ...strategy.selection import Selection
from ..planning.problems import product_of
from ..planning.tensors import Dimension, Tensor, constant_tensor, in_arena
from .context import Context, lowers

# Threads cannot share a small result without each reading a whole operand, so they share its sum.
PARTS, _LEAST_PART, _SMALL_RESULT, _LEAST_BYTES = 8, 1024, 64 * 64, 2**19


@lowers(BATCH_MATMUL)
def lower_product(context: Context) -> None:
    c, attributes = context.result, context.node.attributes
    a, b = context.operands
    a = a.transposed() if attributes.get("transpose_a") else a
    b = b.transposed() if attributes.get("transpose_b") else b
    batch = c.dimensions[:-2]
    extras = context.broadcast_epilogue_inputs
    ProductJobs(context, a.broadcast_to(batch, 2), b.broadcast_to(batch, 2)).add(extras, c)


class ProductJobs:
    def __init__(self, context: Context, a: Tensor, b: Tensor) -> None:
        """The operands are as they are multiplied, with the result's batch."""
        self.jobs, self.name, self.region = context.jobs, context.name, context.region
        self.node = node = context.node
        self.a, self.b = a, b
        self.weights, self.scaling, self.short = weights(b), scaling(b, node.dtype), _is_short(b, node.dtype)

    def add(self, extras: list[Tensor], c: Tensor) -> None:
        a, b, dtype = self.a, self.b, self.node.dtype
        epilogue, k = self.region.after and self.region.after.formula, a.shape[-1]
        reads_c = any(extra.storage is c.storage for extra in extras)
        sums = c if c.dtype == dtype and not reads_c else in_arena(dtype, c.dimensions)
        # A library's call ends at the product, so its epilogue is a job of its own. On a GPU it can round.
        rounds = self.jobs.cpu.is_gpu and c.dtype == a.dtype in HALVES and epilogue == _cast(dtype, c.dtype)
        bare = None if rounds and k else self._select([a, b, sums])
        if bare and bare.winner.wants_k_contiguous(bare.problem):
            a = a if a.matrix().by_rows else self.jobs.staged(self.name, a, True, self.node)
            b = b if b.matrix().by_columns else self.jobs.staged(self.name, b, False, self.node)
        if bare and k == 1 and self._is_free(bare) and a.dimensions[-1].size_fixed and not self.scaling:
            formula = _outer(a.dtype, b.dtype, dtype, epilogue)
            self.jobs.pointwise(
                self.name, formula, [a, b, constant_tensor(np.zeros((), dtype)), *extras], c, self.node
            )
            return
        if bare and self._is_long(bare):
            self._in_parts(sums)
        elif epilogue and k and (not bare or bare.winner.generated):
            self._append(self.name, [a, b, c, *extras], epilogue)
            return
        else:
            self._append(self.name, [a, b, sums])
        if epilogue or not k:
            first = sums if k else constant_tensor(np.zeros((), dtype))
            formula = epilogue or Formula((c.dtype,))
            self.jobs.pointwise(f"{self.name}.epilogue", formula, [first, *extras], c, self.region.root)

    def _select(self, tensors: Sequence[Tensor], epilogue: Formula | None = None) -> Selection:
        known = product_of(tensors, epilogue)
        if tensors[1] is self.b:  # and not a part of it
            known = replace(known, weights=self.weights, scaling=self.scaling, short=self.short)
        return self.jobs.choose(self.name, self.node.op.name, known, self.region)

    def _append(self, name: str, tensors: Sequence[Tensor], epilogue: Formula | None = None) -> None:
        empty, fused = 0 in tensors[2].shape or not tensors[0].shape[-1], epilogue.ops if epilogue else []
        self.jobs.place(name, self.node, self._select(tensors, epilogue), tensors, tensors[2], fused, empty)

    def _is_free(self, bare: Selection) -> bool:
        """Whether it may be computed as other jobs."""
        return bare.winner.generated and not bare.forced and self.node.op is BATCH_MATMUL

    def _is_long(self, bare: Selection) -> bool:
        """It depends on the shapes alone, as the order of a sum must."""
        product = bare.problem.arranged()
        m, n, k = product.m, product.n, product.k
        free = self._is_free(bare) and not bare.winner.packs_weights
        small = product.batch in (1, 3) and 0 < m * n <= _SMALL_RESULT
        long = k >= max(PARTS * _LEAST_PART, 16 * max(m, n))
        return free and small and long and k * (m + n) * product.dtype.itemsize >= _LEAST_BYTES

    def _in_parts(self, sums: Tensor) -> None:
        k, rank, dtype = self.a.shape[-1], sums.rank, sums.dtype
        size = k // PARTS & -64
        *batch, m, n = sums.dimensions
        count = PARTS + (k > size * PARTS)
        partial = in_arena(dtype, (*batch, Dimension(count, 0), m, n))
        rows_inward = (*range(rank - 2), rank - 1, rank - 2, rank)
        for first, parts, depth in ((0, PARTS, size), (PARTS, 1, k - size * PARTS))[: 1 + count - PARTS]:
            a = self.a.cut(rank - 1, first * size, parts, depth).view(rows_inward)
            b = self.b.cut(rank - 2, first * size, parts, depth)
            c = partial.cut(rank - 2, first, parts, 1).view((*range(rank - 1), rank, rank + 1))
            self._append(self.name, [a, b, c])
        terms = [
            partial.with_dimensions(
                (*partial.dimensions[:-3], *partial.dimensions[-2:]), i * partial.strides[-3]
            )
            for i in range(count)
        ]
        steps = (Step("add", (count + i - 2 if i > 1 else 0, i), dtype) for i in range(1, count))
        self.jobs.pointwise(
            f"{self.name}.total", Formula((dtype,) * count, tuple(steps)), terms, sums, self.node
        )


def _cast(source: DType, target: DType) -> Formula:
    return Formula((source,), (Step("cast", (0,), target),))


def _outer(a: DType, b: DType, sums: DType, epilogue: Formula | None) -> Formula:
    """A sum of one term. Its third input is the zero that the sum starts from, which changes a -0."""
    steps, factors = list[Step](), [0, 1]
    for index in (index for index, dtype in enumerate((a, b)) if dtype != sums):
        factors[index] = 3 + len(steps)
        steps.append(Step("cast", (index,), sums))
    steps += Step("multiply", tuple(factors), sums), Step("add", (3 + len(steps), 2), sums)
    product = Formula((a, b, sums), tuple(steps))
    return product.then(epilogue) if epilogue else product


def weights(b: Tensor, stacked: bool = False) -> Literal["no", "own", "shared"]:
    constant = b.storage.constant
    if not (constant and constant.lasting and (stacked or not any(b.strides[:-2]))):
        return "no"
    if constant.is_whole(*b.distinct_matrices()):
        return "own"
    if not all(side.size_fixed for side in b.dimensions[0 if stacked else -2 :]):
        return "no"
    return "own" if constant.only_multiplied else "shared"


def _is_short(b: Tensor, sums: DType) -> bool:
    """As weights quantised to 7 bits are. Those that the user packed keep their format."""
    constant = b.storage.constant
    if not constant or constant.weights or (b.dtype, sums) != (INT8, INT32):
        return False
    return constant.magnitude <= SHORT_WEIGHT


def scaling(b: Tensor, sums: DType) -> Scaling | None:
    """If it is quantised weights that a kernel can unpack."""
    constant = b.storage.constant
    whole = constant and constant.is_whole(*b.distinct_matrices()) and sums == FLOAT32
    return constant.weights.scaling if constant and constant.weights and whole else None
