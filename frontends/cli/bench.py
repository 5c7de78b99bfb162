"""Times every implementation that accepts one product, beside NumPy."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from ...core import timing
from ...core.dtypes import Array, parts, widened
from ...core.errors import Error, OutOfMemoryError, ShapeError
from ...core.sizes import resolve, show
from ...core.target import TargetLike
from ...graph.ir import Graph
from ...graph.value import Value
from ...lowering.module import compile


@dataclass(frozen=True)
class Timing:
    implementation: str
    chosen: bool
    seconds: float
    gflops: float


def time_product(graph: Graph, target: TargetLike, reference: Callable[..., Array]) -> Iterator[Timing]:
    """`reference(a, b, out=None)` is NumPy's way to the graph's one output. It comes last."""
    module = compile(graph, target)
    (decision,) = module.explain().nodes
    try:
        inputs = [_small_integers(value, seed) for seed, value in enumerate(graph.inputs.values())]
        (result,) = graph.outputs.values()
        # NumPy would round each partial sum of 16-bit floats.
        expected = np.asarray(reference(*(x.astype(widened(x.dtype), copy=False) for x in inputs))).astype(
            result.dtype
        )
        out = np.empty(expected.shape, expected.dtype)
    except MemoryError as error:
        raise OutOfMemoryError(f"the arrays do not fit in memory: {error}") from None
    product = next(node for node in graph.nodes if node.op.is_product)
    depth = product.operands[0].shape[-1]
    flops = 2 * math.prod(resolve((*product.shape, depth), {})) * parts(product.dtype) ** 2

    def timed(name: str, function: Callable[..., object]) -> Timing:
        timing.settle()
        out[...] = 1
        function(*inputs, out=out)
        if function is not reference and not np.array_equal(out, expected):
            raise Error(f"{name} gave a result that differs from NumPy's")
        seconds = timing.seconds(partial(function, *inputs, out=out))
        return Timing(name, name == decision.chosen, seconds, flops / seconds / 1e9)

    for candidate in decision.candidates:
        if candidate.status != "rejected":
            yield timed(candidate.name, compile(graph, target, force={decision.name: candidate.name}))
    yield timed("numpy", reference)


def _small_integers(value: Value, seed: int) -> Array:
    """Their sums are exact in every dtype, so results can be compared for equality."""
    if any(isinstance(size, str) for size in value.shape):
        raise ShapeError(f"timing needs a number for every size, got {show(value.shape)}")
    return np.random.default_rng(seed).integers(-2, 3, resolve(value.shape, {}), np.int8).astype(value.dtype)
