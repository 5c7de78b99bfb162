"""Each pointwise formula against its reference, and the error bounds that the docs give."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from support import assert_close, placed, traced

import stratagemm as sg
from stratagemm.codegen.formulas import FORMULAS
from stratagemm.core import cpus
from stratagemm.core.dtypes import STORED, widened
from stratagemm.graph import reference
from stratagemm.graph.ops import pointwise

# In epsilons: relative to the result, or for the gated functions to |x|.
BOUNDS = {"exp": 2, "log": 2, "tanh": 3, "erf": 16, "sigmoid": 3, "silu": 3, "gelu": 8, "gelu_tanh": 4}
BOUNDS |= {"sin": 2, "cos": 2}
TARGETS = ["llvm", *["llvm -mcpu=x86-64"] * (cpus.host().architecture == "x86_64")]  # with and without FMA


def samples(dtype):
    info, rng = np.finfo(dtype), np.random.default_rng(0)
    edges = [
        0,
        np.inf,
        np.nan,
        info.max,
        info.tiny,
        info.smallest_subnormal,
        np.log(info.max),
        np.log(info.tiny),
        1,
    ]
    with np.errstate(over="ignore"):
        every_scale = np.exp2(rng.uniform(info.minexp - info.nmant, info.maxexp, 20000)).astype(dtype)
    values = np.concatenate(
        [
            edges,
            every_scale,
            np.arange(6000) * np.pi / 2,
            rng.uniform(0, 8, 40000),
            rng.uniform(0, 800, 20000),
        ]
    ).astype(dtype)
    return np.concatenate([values, -values])


def test_every_op_has_a_formula():
    assert set(FORMULAS) == set(pointwise.SIGNATURES)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("op", BOUNDS)
def test_error_bounds(op, dtype, target):
    x, info = samples(dtype), np.finfo(dtype)
    result = sg.compile(traced(lambda x: pointwise.apply(op, x), x), target)(x)
    with np.errstate(all="ignore"):
        exact = pointwise.REFERENCES[op](x.astype(float if "erf" in op or op == "gelu" else np.longdouble))
        finite = np.isfinite(exact.astype(dtype))
        np.testing.assert_array_equal(result[~finite], exact.astype(dtype)[~finite])
        scale = np.where(np.isfinite(x), abs(x), 1) if "gelu" in op else abs(exact)
        # Sigmoid is flushed to 0 within a factor of 2 of the least normal number.
        floor = (
            2 * info.tiny * np.maximum(1, abs(np.nan_to_num(x)))
            if op in ("sigmoid", "silu")
            else 2 * info.smallest_subnormal
        )
        excess = (np.maximum(abs(result - exact) - floor, 0) / (scale * info.eps + info.smallest_subnormal))[
            finite
        ]
    assert np.isfinite(result[finite]).all()
    assert excess.max() <= BOUNDS[op], x[finite][excess.argmax()]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_powers_are_within_an_epsilon(dtype, target):
    x, info, rng = samples(dtype), np.finfo(dtype), np.random.default_rng(1)
    with np.errstate(all="ignore"):
        y = (rng.uniform(-30, 30, x.size) * (np.arange(x.size) % 3 > 0)).astype(dtype)
        y[::5], y[::7] = np.rint(y[::5]), y[::7] / 30
        x[1::4] = rng.uniform(0.6, 1.5, x[1::4].size)  # where the logarithm's error counts for most
        y[1::4] = rng.uniform(-1.1, 1.1, x[1::4].size) * np.log(info.max) / np.log(x[1::4])
        exact = np.power(x.astype(np.longdouble), y).astype(dtype)
    np.testing.assert_allclose(sg.power(x, y, target=target), exact, info.eps, 2 * info.smallest_subnormal)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_powers_that_the_type_holds_are_exact(dtype):
    limit = 2 << np.finfo(dtype).nmant
    pairs = [(x, y) for x in range(-3000, 3000) for y in range(40) if abs(x**y) < limit]
    (x, y), whole = np.array(pairs, dtype).T, np.array([x**y for x, y in pairs], dtype)
    np.testing.assert_array_equal(sg.power(x / 4, y), whole / 4**y)
    np.testing.assert_array_equal(sg.power(x * x, y / 2), abs(whole))


def awkward(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if "int" in dtype.name:
        info = ml_dtypes.iinfo(dtype)
        return np.array([0, 1, 2, 3, 7, info.max, *[info.min, -1, -2, -7] * (info.min < 0)], dtype)
    if dtype.kind == "c":
        return np.array([1, 1j, -2.5 + 3j, 1e-3 - 4j, 7 + 7j], dtype)
    return np.array([0, -0.0, 0.5, 1, -1, 1.5, 2.5, -2.5, 3, -7, np.inf, -np.inf, np.nan], dtype)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("op", pointwise.SIGNATURES)
def test_every_op_on_awkward_values_of_every_kind(op, target):
    signature = pointwise.SIGNATURES[op]
    for dtype in map(np.dtype, ("bool", "int8", "uint32", "int64", "float32", "float64", "complex64")):
        if dtype.kind in signature.kinds:
            pools = [awkward(np.dtype(bool))] * (op == "where") + [awkward(dtype)] * (
                signature.arity - (op == "where")
            )
            arrays = [placed(np.array(column)) for column in zip(*itertools.product(*pools), strict=True)]
            graph = traced(lambda *values: pointwise.apply(op, *values), *arrays)
            assert_close(sg.compile(graph, target)(*arrays), reference.run(graph, *arrays)[0], 8)


@pytest.mark.parametrize("source", STORED, ids=str)
def test_casts(source):
    x = awkward(source)
    wanted = [dtype for dtype in STORED if source.kind != "c" or dtype.kind == "c"]
    graph = traced(lambda x: tuple(x.astype(dtype) for dtype in wanted), x)
    for result, expected in zip(sg.compile(graph)(x), reference.run(graph, x), strict=True):
        assert result.dtype == expected.dtype
        np.testing.assert_array_equal(*(y.astype(widened(y.dtype)) for y in (result, expected)))
    assert sg.astype(np.array([1e30, -1e30, np.nan, -1.9]), "int8").tolist() == [127, -128, 0, -1]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x * 2.5 + 1,
        lambda x, i: i / 2,
        lambda x, i: i * 0.5,
        lambda x, i: x + i,
        lambda x, i: (i + 1) // 2 % 3,
        lambda x, i: x * np.float64(2),
        lambda x, i: 2**i - x**2,
        lambda x, i: (x > 1) & ~(i == 2),
        lambda x, i: np.sqrt(x) + np.exp(i),
        lambda x, i: np.arange(4) - x,
        lambda x, i: x * 1j,
    ],
)
def test_operators_promote_as_numpy_does(function):
    x, i = np.array([0.5, 1, 2, 3], "f4"), np.array([1, 2, 3, 4], "i4")
    assert_close(sg.jit(function)(x, i), function(x, i))
