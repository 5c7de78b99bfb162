"""Makes up the arrays for a row, and says what its post-ops are, in our operators and in plain NumPy."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from ....core.dtypes import FLOAT32, FLOAT64, INT4, Array, DType, limits, widened
from ....graph.ops import pointwise
from ....graph.ops.pointwise import REFERENCES, apply
from ....graph.value import Value
from ...tracing.jit import Jitted
from ...weights import pack, pack_int4
from .files import STORAGE, Row, Types

PRELU_SLOPE, SWISH_SLOPE, MATRIX_FACTOR, CLIP = 6, 2, 2, (-64, 23)


class PostOp(NamedTuple):
    operands: int
    ours: Callable[..., Value]
    exact: Callable[..., Any]
    gain: Callable[..., Any]  # the most by which it magnifies an error in its first argument


def _activation(ours: str, gain: float = 1) -> PostOp:
    return PostOp(0, functools.partial(apply, ours), REFERENCES[ours], lambda: gain)


POST_OPS = {
    **{name: _activation(name) for name in ("relu", "tanh", "sigmoid")},
    "gelu_tanh": _activation("gelu_tanh", 1.2),
    "gelu_erf": _activation("gelu", 1.2),
    "prelu": PostOp(
        0,
        lambda x: apply("where", x > 0, x, x * PRELU_SLOPE),
        lambda x: np.minimum(x, x * PRELU_SLOPE),
        lambda: PRELU_SLOPE,
    ),
    "swish": PostOp(
        0,
        lambda x: x * apply("sigmoid", x * SWISH_SLOPE),
        lambda x: x / (1 + np.exp(-SWISH_SLOPE * x)),
        lambda: 1.2,
    ),
    "clip": PostOp(0, lambda x: pointwise.clip(x, *CLIP), lambda x: np.clip(x, *CLIP), lambda: 1),
    "bias": PostOp(1, Value.__add__, np.add, lambda _: 1),
    "matrix_add": PostOp(
        1, lambda x, m: x + MATRIX_FACTOR * m, lambda x, m: x + MATRIX_FACTOR * m, lambda _: 1
    ),
    "matrix_mul": PostOp(
        1,
        lambda x, m: x * (MATRIX_FACTOR * m),
        lambda x, m: x * MATRIX_FACTOR * m,
        lambda m: abs(MATRIX_FACTOR * m),
    ),
    "scale": PostOp(
        2, lambda x, scale, zero: x * scale + zero, lambda x, s, zero: x * s + zero, lambda s, _: abs(s)
    ),
}


@functools.lru_cache(maxsize=256)
def epilogue(names: tuple[str, ...]) -> Jitted | None:
    def apply_all(x: Value, *extras: Value) -> Value:
        operands = (extra.astype(FLOAT32) for extra in extras)
        for op in (POST_OPS[name] for name in names):
            x = op.ours(x, *(next(operands) for _ in range(op.operands)))
        return x

    return Jitted(apply_all, "llvm") if names else None


class Problem(NamedTuple):
    a: Array
    b: Any  # perhaps packed
    c: Array
    b_values: Callable[[], Array]  # in float64, and not by way of the packed form
    post_ops: tuple[str, ...]
    extras: tuple[Array, ...]


def footprint(row: Row, types: Types, checks: bool) -> tuple[int, int]:
    """In bytes: what each copy of the problem holds, and what making or checking one needs for a while."""
    a, b, c = (lines * leading for (lines, _), leading in zip(row.stored_shapes(), row.leading, strict=True))
    matrices = sum(name.startswith("matrix") for name, _ in row.post_ops) + 2
    tables = (types.b == INT4) * row.n * (row.k // int(row.settings.get("group_size", row.k or 1)) + 1) * 12
    weights = (row.k + 4) * (row.n + 64) * (row.prepacked or types.b == INT4)
    held = (
        a * types.a.itemsize
        + (b + weights) * types.b.itemsize
        + 4 * c * matrices
        + 16 * row.n
        + tables
        + 4096
    )
    return held, (8 + 16 * checks) * (a + b) + (8 + 72 * checks) * c


def make(row: Row, types: Types, random: np.random.Generator, packs: bool) -> Problem:
    """Sums are kept to some tens, so that activations and 8-bit results are not all at their limits."""
    stages = [
        *row.post_ops,
        *[("scale", None)] * (types.c.itemsize == 1 or not {"scale", "zp"}.isdisjoint(row.settings)),
    ]
    full_range = types.sums.kind == "i" and not stages and row.k < 2**13

    def draw(shape: tuple[int, ...], dtype: DType, size: float) -> Array:
        if widened(dtype).kind == "f":
            return (random.standard_normal(shape, np.float32) * size).astype(dtype)
        low, high = limits(dtype)
        return random.integers(max(low, -int(size)), min(high, int(size)) + 1, shape, np.int16).astype(dtype)

    def matrix(index: int, dtype: DType, size: float, flip: bool = False) -> Array:
        lines, length = row.stored_shapes()[index]
        stored = draw((lines, row.leading[index]), dtype, size)[:, :length]
        return stored.T if flip != row.by_columns else stored

    whole = 255 if full_range else 1
    a = matrix(0, types.a, whole if types.sums.kind == "i" else 8 / max(row.k, 1) ** 0.5, row.transpose_a)
    b = matrix(1, types.b, 8 if types.b == INT4 else whole, row.transpose_b)
    extras: list[Array] = []
    for name, named in stages:
        if name == "scale":
            scale, zero = ((row.n,) * (row.settings.get(key) == "vector") for key in ("scale", "zp"))
            extras.append(
                random.uniform(1, 2, scale).astype(STORAGE.get(row.settings.get("sf_stor_type", ""), FLOAT32))
            )
            extras.append(draw(zero, STORAGE.get(row.settings.get("zp_stor_type", ""), types.c), 5))
        elif POST_OPS[name].operands:
            extras.append(
                draw((row.n,), types.sums if named is None else named, 5)
                if name == "bias"
                else matrix(2, types.c if named is None else named, 2)
            )
    weights, values = _quantised(row, b, random) if types.b == INT4 else (b, lambda: b.astype(FLOAT64))
    if row.prepacked and packs and weights is b:
        weights = pack(b)
    return Problem(
        a,
        weights,
        matrix(2, types.c, 5),
        values,
        tuple(name for name, _ in stages),
        tuple(map(np.asarray, extras)),
    )


def _quantised(row: Row, q: Array, random: np.random.Generator) -> tuple[Any, Callable[[], Array]]:
    size = int(row.settings.get("group_size", 0)) or max(row.k, 1)

    def shape(key: str) -> tuple[int, int]:
        return max(1, -(-row.k // size)), row.n if row.settings.get(key) == "vector" else 1

    scales = random.uniform(0.1, 0.4, shape("pre_op_scale"))
    scales = scales.astype(STORAGE.get(row.settings.get("pre_op_scale_type", ""), FLOAT32))
    zeros = random.integers(-8, 8, shape("pre_op_zp"), np.int8) if "pre_op_zp" in row.settings else None
    groups = np.arange(row.k) // size

    def values() -> Array:
        weights: Array = (q.astype(FLOAT64) - (0 if zeros is None else zeros[groups])) * scales[
            groups
        ].astype(FLOAT64)
        return weights

    return pack_int4(q, scales, zeros, group_size=size), values


def mismatches(problem: Problem, before: Array, alpha: float, beta: float, exact_sums: bool) -> int:
    """How many results are further from a float64 answer than rounding in float32 can explain."""
    a, b, eps = problem.a.astype(FLOAT64), problem.b_values(), float(np.finfo(FLOAT32).eps)
    x = alpha * (a @ b) + (beta * before.astype(FLOAT64) if beta else 0)
    slack = np.zeros(x.shape)
    if not exact_sums:  # the norms bound |A| |B|, at a small part of its cost
        norms = np.outer(np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=0))
        slack += (len(b) + 2) * eps * abs(alpha) * norms + 2 * eps * abs(x)
    operands = (extra.astype(FLOAT64) for extra in problem.extras)
    with np.errstate(over="ignore"):
        for op in (POST_OPS[name] for name in problem.post_ops):
            given = [next(operands) for _ in range(op.operands)]
            slack, x = op.gain(*given) * (slack + 8 * eps * abs(x)), op.exact(x, *given)
            slack += 8 * eps * abs(x) + 1e-30
    dtype, found = problem.c.dtype, problem.c.astype(FLOAT64)
    if dtype.kind in "iu":
        x, slack = np.clip(x, *limits(dtype)), slack + 0.5
    else:
        info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
        x, found = (np.clip(y, float(info.min), float(info.max)) for y in (x, found))  # past that is infinite
        slack += (abs(x) + slack) * float(info.eps) / 2 + float(info.smallest_subnormal)
    return int(np.count_nonzero(~(abs(found - x) <= slack)))
