"""Each rewrite of a graph, on its own pattern and on near misses, against the graph as it was written."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close, normals, steps, traced

import stratagemm as sg
from stratagemm.graph import reference

FLOATS = st.sampled_from(["float32", "float64"])


def check(function, *arrays, scale=60):
    """Gives the ops that ran."""
    graph = traced(function, *arrays)
    results = sg.compile(graph)(*arrays)
    results = results if isinstance(results, tuple) else (results,)
    for result, expected in zip(results, reference.run(graph, *arrays), strict=True):
        assert_close(result, expected, scale)
    return {op for step in steps(graph) for op in step}


def mostly(usual, *others):
    """So that a draw is often just one change away from the pattern."""
    return st.sampled_from([usual] * (3 * len(others)) + list(others))


def near(number):
    return mostly(number, float(np.float32(number)), round(number, 4), number * (1 + 1e-10), -number)


@settings(max_examples=60)
@given(FLOATS, near(math.sqrt(2 / math.pi)), near(0.044715), near(0.5), near(1.0), mostly(3, 2, 4))
def test_the_tanh_gelu(dtype, slope, cubic, half, one, power):
    check(
        lambda x: half * x * (one + sg.tanh(slope * (x + cubic * x**power))), normals((99,), dtype), scale=6
    )


@settings(max_examples=40)
@given(FLOATS, near(math.sqrt(2)), near(0.5), mostly(0, 1, 2, 3))
def test_gelu_and_silu(dtype, root, half, swapped):
    def function(x, y):
        first, second, third = (y if swapped == position else x for position in (1, 2, 3))
        return first * half * (1 + sg.erf(second / root)), third * sg.sigmoid(x)

    check(function, normals((5, 9), dtype), normals((9,), dtype), scale=10)


def test_a_constant_is_matched_to_its_own_dtypes_rounding():
    def gelu(slope):
        return lambda x: 0.5 * x * (1 + sg.tanh(slope * (x + 0.044715 * x**3)))

    single, double = normals((99,), "float32"), normals((99,), "float64")
    assert "gelu_tanh" in check(gelu(0.7978846), single)
    assert "gelu_tanh" not in check(gelu(0.7978846), double, scale=6)
    assert "gelu_tanh" in check(gelu(math.sqrt(2 / math.pi)), double, scale=6)


AXIS = mostly(-1, 0, 1, (1, 2), None)


@settings(max_examples=80)
@given(
    FLOATS,
    AXIS,
    AXIS,
    mostly(True, False),
    mostly(1e-5, -1e-5, np.full((1, 1, 1, 1), 0.5), np.arange(4.0)),
    mostly(0, 1, 2, 3),
    mostly(1, 2),
    st.booleans(),
)
def test_the_norms(dtype, first_axis, second_axis, keepdims, eps, swapped, numerator, centres):
    def function(x, y):
        centred = x - (y if swapped == 1 else x).mean(first_axis, keepdims=keepdims) if centres else x
        square = centred * (abs(centred) if swapped == 2 else centred)
        root = sg.sqrt(square.mean(second_axis, keepdims=keepdims) + eps)
        top = y if swapped == 3 else centred
        return top / root, top * (numerator / root)

    eps = eps.astype(dtype) if isinstance(eps, np.ndarray) else eps
    check(function, normals((4, 4, 4), dtype, 1), normals((4, 4, 4), dtype, 2))


def repeats(heads):
    """Ways to make four heads of so many. Only the first is what grouped heads mean."""
    return [
        lambda x: sg.broadcast_to(x[:, :, None], (1, heads, 4 // heads, 11, 8)),
        lambda x: sg.broadcast_to(x[:, :, None], (4 // heads, heads, 1, 11, 8)),
        lambda x: sg.broadcast_to(x[:, None], (1, 4 // heads, heads, 11, 8)),
        lambda x: sg.broadcast_to(x[:, :, :, None], (1, heads, 11, 4 // heads, 8)),
        lambda x: sg.broadcast_to(x[:, :, None, :1], (1, heads, 4 // heads, 11, 8)),
    ]


@pytest.mark.parametrize("heads", [(2, 2), (1, 1), (1, 2)])
def test_heads_that_are_repeated_in_any_way(heads):
    q, k, v = (normals((1, count, 11, 8), "float32", seed) for seed, count in enumerate((4, *heads)))
    for for_k, for_v in itertools.product(*map(repeats, heads)):

        def function(q, k, v):
            return sg.softmax(q @ for_k(k).reshape(q.shape).mT) @ for_v(v).reshape(q.shape)

        assert "attention" in check(function, q, k, v)


SCORES = {
    "scale": lambda s, mask, bias: s * 0.3,
    "divide": lambda s, mask, bias: s / -2,
    "scale by rows": lambda s, mask, bias: s * bias[..., :1],
    "bias": lambda s, mask, bias: bias + s,
    "less bias": lambda s, mask, bias: s - bias,
    "itself": lambda s, mask, bias: s + s,
    "hide": lambda s, mask, bias: sg.where(mask, s, -np.inf),
    "fill": lambda s, mask, bias: sg.where(mask, -3.0, s),
    "replace": lambda s, mask, bias: sg.where(mask, s, bias),
    "transpose": lambda s, mask, bias: s.mT,
    "all ones": lambda s, mask, bias: s + np.ones(6, s.dtype),
    "none kept": lambda s, mask, bias: sg.where(np.zeros(6, bool), s, 0),
}
BATCHES = mostly((2, 3), (), (3,), (2, 1), (1, 3), (2, 2, 3))


@settings(max_examples=120)
@given(
    st.lists(st.sampled_from(sorted(SCORES)), max_size=3),
    st.tuples(*[BATCHES] * 5),
    mostly(-1, -2),
    mostly(None, 0, 1),
    mostly(1, 1e-15),
)
def test_attention(changes, batches, axis, blank, factor):
    def function(q, k, v, mask, bias):
        scores = (q / factor * factor**2) @ (k / factor).mT
        for name in changes:
            scores = SCORES[name](scores, mask > 0, bias)
        weights = sg.softmax(scores, axis)
        return (weights if blank is None else sg.where(sg.isnan(weights), blank, weights)) @ v

    check(
        function, *(normals((*batch, 6, 6), "float32", seed) for seed, batch in enumerate(batches)), scale=300
    )


def test_factors_that_keep_huge_operands_in_range_stay_where_they_are():
    q, k, v = normals((3, 2, 8), "float32")
    check(lambda q, k, v: sg.softmax((q * 1e-20 * 1e-20) @ k.mT) @ v, q * 1e30, k * 1e10, v)


SHAPES = st.sampled_from(
    [(2, 3, 4), (6, 4), (3, 2, 4), (4, 6), (2, 12), (24,), (1, 6, 4), (2, 3, 2, 2), (6, 2, 2)]
)


@settings(max_examples=120)
@given(
    SHAPES,
    SHAPES,
    SHAPES,
    st.booleans(),
    st.sampled_from([(), (1,), "row", "column", "whole"]),
    st.booleans(),
)
def test_reshapes_round_products_and_formulas(first, second, third, transposes, bias, broadcasts):
    def function(x):
        x = (x.reshape(second).swapaxes(-1, max(-2, -len(second))) if transposes else x).reshape(third)
        y = (x @ normals((third[-1],) * 2, "float64")).reshape(first)
        shape = {"row": first[-1:], "column": (*first[:-1], 1), "whole": first}.get(bias, bias)
        extra = y.graph.constant(normals(shape, "float64", 1))
        return sg.tanh(y + (sg.broadcast_to(extra, first) if broadcasts else extra)) * 1, x * np.ones(
            (1, 1, 1)
        )

    check(function, normals(first, "float64"))


@pytest.mark.parametrize(
    "shapes",
    [
        ((2, 3, 4, 5), (6, 4, 5), (2, 3, 5, 4)),
        ((2, 3, 4, 5), (6, 4, 5), (3, 2, 5, 4)),
        ((2, 3, 4, 4), (6, 2, 8), (2, 3, 4, 4)),
        ((4, 4), (1, 4, 4), (4, 4)),
    ],
)
def test_a_transpose_between_reshapes(shapes):
    check(lambda x: x.reshape(shapes[1]).mT.reshape(shapes[2]) + 0, normals(shapes[0], "float32"))


@settings(max_examples=50)
@given(
    st.lists(
        st.tuples(
            st.integers(1, 5),
            mostly("row", "none", "number", "column", "less"),
            mostly("float32", "float64"),
            st.booleans(),
        ),
        min_size=2,
        max_size=4,
    )
)
def test_products_that_share_an_input(members):
    def function(x):
        results = []
        for seed, (width, bias, dtype, transposes) in enumerate(members):
            w = normals((4, width), dtype, seed)
            y = sg.dense(x, w.T) if transposes else x @ w
            row = normals({"number": (1,), "column": (4, 1)}.get(bias, (width,)), dtype, seed)
            results.append((y if bias == "none" else y - row if bias == "less" else row + y).T[::-1])
        return tuple(results)

    check(function, normals((4, 4), "float32"))


def test_nodes_that_only_look_the_same_stay_apart():
    def function(x):
        zeros = [1 / (x * zero) for zero in (0.0, -0.0)]
        sums = [x.sum(axis) for axis in (0, 1)]
        return (
            *zeros,
            *sums,
            x[::2],
            x[:2],
            x + np.int32(1065353216),
            x + np.float32(1),
            x * np.ones((2, 1, 1), "f"),
        )

    check(function, normals((4, 4), "float32"))


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int64", "float16", "float32", "complex64"])
def test_constants_fold_to_what_the_kernels_compute(dtype):
    x = (normals((4, 4), "float64") * 60).astype(int).astype(dtype)
    functions = [
        lambda x: x * x + x,
        lambda x: x.sum(0),
        lambda x: x @ x,
        lambda x: sg.cumsum(x, 1),
        lambda x: x.mean(),
    ]
    if dtype not in ("bool", "complex64"):
        functions += [
            lambda x: x // x.T,
            lambda x: x % x.T,
            lambda x: (x * 9).astype("int8"),
            lambda x: x.max(1),
            lambda x: x.prod(1),
        ]
    for function in functions:
        folded = sg.compile(traced(lambda y: function(y.graph.constant(x)), x))(x)
        assert_close(folded, sg.compile(traced(function, x))(x), 2)
