"""Every operator and example at the sizes that users bring, against NumPy."""

import functools
import runpy

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT, assert_close, normals, traced

import stratagemm as sg
from stratagemm import blas
from stratagemm.graph import reference
from stratagemm.graph.ops import pointwise

pytestmark = pytest.mark.cpu_only


@pytest.fixture(scope="module")
def example():
    return lambda name: runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


def test_stiffness_on_200_000_elements(example):
    names = example("stiffness")
    nodes = names["CORNERS"] + np.random.default_rng(1).uniform(-0.3, 0.3, (200_000, 4, 2))
    K = names["compiled"](nodes)
    np.testing.assert_allclose(K[::997], names["stiffness"](nodes[::997]), atol=1e-12)
    np.testing.assert_allclose(K @ (nodes @ names["TURN"]).reshape(-1, 8, 1), 0, atol=1e-12)


def test_kalman_on_300_000_filters(example):
    names, x, root = example("kalman"), normals((300_000, 4), "f8"), normals((300_000, 4, 4), "f8")
    arguments = x, root @ root.mT + np.eye(4), x[:, :2] + 1
    for found, expected in zip(names["step"](*arguments), names["textbook_step"](*arguments), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-10)


def test_a_gate_on_22_qubits():
    state, gate = normals((2**22,), "complex64"), normals((2, 2, 2, 2), "complex64")
    for control in (0, 11, 20):
        operands = "abcd,icdj->iabj", gate, state.reshape(2**control, 2, 2, -1)
        assert_close(sg.einsum(*operands), np.einsum(*operands, optimize=True))


@pytest.mark.parametrize("elements", [16_385, 300_000])
def test_an_einsum_of_three_terms_over_many_elements(elements):
    a, weights = normals((elements, 4, 3, 2), "f8"), normals((elements, 4), "f8")
    operands = "eqax,eqbx,eq->eab", a, a + 1, weights
    assert_close(sg.einsum(*operands), np.einsum(*operands))


@settings(max_examples=150)
@given(st.data())
def test_an_einsum_of_any_size_and_rank_has_numpys_shape(data):
    labels = "abcdefghijkl"
    sizes = {x: data.draw(st.sampled_from([1, 2, 3, 17, x])) for x in labels}
    sizes["a"] = data.draw(st.sampled_from([300, 16_385, 10**6, "a"]))
    terms = data.draw(
        st.lists(st.lists(st.sampled_from(labels), max_size=9, unique=True), min_size=3, max_size=6)
    )
    output = data.draw(st.permutations(terms[0]))[:4]
    graph = sg.Graph()
    operands = [graph.input(f"x{i}", [sizes[x] for x in term]) for i, term in enumerate(terms)]
    result = sg.einsum(f"{','.join(map(''.join, terms))}->{''.join(output)}", *operands)
    assert [*map(str, result.shape)] == [str(sizes[x]) for x in output]


def data(*shape, dtype="float32"):
    return normals(shape, dtype, len(shape))


def integers(*shape, high=127, dtype="int8"):
    return np.random.default_rng(shape).integers(0, high, shape).astype(dtype)


def lower(batch, n):
    return np.tril(data(batch, n, n, dtype="f8")) / n + np.eye(n)


CASES = {
    "many small products": lambda: (sg.matmul, data(1_000_003, 3, 3), data(1_000_003, 3, 3)),
    "a long sum": lambda: (sg.matmul, data(3, 1_000_003), data(1_000_003, 2)),
    "a large product": lambda: (sg.matmul, data(1500, 1100), data(1300, 1100).T),
    "batch_matmul": lambda: (
        lambda a, b: sg.batch_matmul(a, b, transpose_b=True),
        data(96, 301, 64),
        data(96, 299, 64),
    ),
    "dense": lambda: (sg.dense, data(7, 768), data(50_257, 768)),
    "integer_matmul": lambda: (
        lambda a, b: sg.integer_matmul(a, b, 3, 5),
        integers(700, 3072),
        integers(3072, 770),
    ),
    "segment_matmul": lambda: (
        sg.segment_matmul,
        data(9000, 256),
        data(64, 256, 130),
        np.sort(integers(65, high=9000, dtype="i8")),
    ),
    "grouped_matmul": lambda: (
        lambda a, b: sg.concat(sg.grouped_matmul([a[: 7 * i] for i in range(99)], [b] * 99)),
        data(700, 200),
        data(200, 90),
    ),
    "attention": lambda: (
        lambda q, k: sg.attention(q, k, k, causal=True),
        data(1, 4, 1500, 64),
        data(1, 2, 1500, 64),
    ),
    "decoding": lambda: (lambda q, k: sg.attention(q, k, k), data(1, 8, 1, 64), data(1, 2, 33_000, 64)),
    "softmax": lambda: (sg.softmax, data(64, 50_257)),
    "log_softmax": lambda: (lambda x: sg.log_softmax(x, 0), data(50_257, 33)),
    "layer_norm": lambda: (sg.layer_norm, data(8, 512, 768), data(768), data(768)),
    "rms_norm": lambda: (sg.rms_norm, data(1000, 4096), data(4096)),
    "cumsum": lambda: (lambda x: sg.cumsum(x, 0), data(70_001, 37)),
    "sum": lambda: (lambda x: sg.sum(x, (0, 2)), data(300, 67, 301)),
    "mean": lambda: (lambda x: sg.mean(x, 0), data(1_000_003, 3) + 1),
    "prod": lambda: (lambda x: sg.prod(x, 1), 1 + data(30, 100_003) / 1e3),
    "max and min": lambda: (lambda x: sg.subtract(sg.max(x, 1), sg.min(x, 1)), data(70, 333, 129)),
    "take": lambda: (
        lambda x, i: sg.take(x, i, 0),
        data(30_522, 128),
        integers(64, 512, high=30_522, dtype="i8"),
    ),
    "take_along_axis": lambda: (
        sg.take_along_axis,
        data(2000, 999),
        integers(2000, 700, high=999, dtype="i4"),
    ),
    "concat": lambda: (lambda a, b: sg.concat([a, b, a], 1), data(2000, 999), data(701, 2000).T),
    "requantize": lambda: (lambda x: sg.requantize(x, 0.25, 3), integers(3000, 999, high=999, dtype="i4")),
    "clip and astype": lambda: (lambda x: sg.astype(sg.clip(x, -1, 1), "float16"), data(999, 3001).T),
    "gemm_batch": lambda: (lambda a: blas.gemm_batch(a, a, alpha=2, trans_a="t"), data(70_001, 6, 5)),
    "gemv_batch": lambda: (blas.gemv_batch, data(70_001, 6, 5), data(70_001, 5)),
    "syrk_batch": lambda: (blas.syrk_batch, data(3, 700, 500)),
    "gemmt": lambda: (blas.gemmt, data(20_001, 9, 4), data(20_001, 4, 9)),
    "small solves": lambda: (
        lambda a, b: blas.trsm_batch(a, sg.add(b, 0)),
        lower(100_003, 4),
        data(100_003, 4, 2, dtype="f8"),
    ),
    "a large solve": lambda: (
        lambda a, b: blas.trsm_batch(a, sg.add(b, 0)),
        lower(1, 2100),
        data(1, 2100, 9, dtype="f8"),
    ),
    "dgmm_batch": lambda: (blas.dgmm_batch, data(70_001, 6, 5), data(70_001, 6)),
    "axpby": lambda: (
        lambda x: blas.axpby(x, blas.axpy_batch(x, blas.copy_batch(x, sg.exp(x))), beta=3),
        data(999, 3001),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_each_operator_on_arrays_and_in_a_graph(name):
    function, *arrays = CASES[name]()
    graph = traced(function, *arrays)
    (expected,) = reference.run(graph, *arrays)
    assert_close(function(*arrays), expected)
    assert_close(sg.compile(graph)(*arrays), expected)


@pytest.mark.parametrize("op", sorted(pointwise.SIGNATURES))
def test_each_pointwise_op(op):
    """A short stretch repeats, so that the reference has little to do."""
    signature, shape = pointwise.SIGNATURES[op], (1999, 1013)
    dtype = "float32" if "f" in signature.kinds else "int32"
    short = [np.random.default_rng(i).uniform(0.1, 9, 1009).astype(dtype) for i in range(signature.arity)]
    function = lambda *values: pointwise.apply(op, *values)  # noqa: E731
    (expected,) = reference.run(traced(function, *short), *short)
    arrays = [np.resize(x, shape) for x in short]
    assert_close(sg.compile(traced(function, *arrays))(*arrays), np.resize(expected, shape))


@pytest.mark.parametrize("count", [5000, 70_000])
def test_a_concat_of_thousands_of_arrays(count):
    pieces = [np.full((1, 2), index, "float32" if index else "int64") for index in range(count)]
    np.testing.assert_array_equal(sg.concat(pieces), np.concatenate(pieces), strict=True)
    with pytest.raises(sg.ArgumentError):
        sg.add(*pieces[:5000])


@pytest.mark.parametrize(
    "key", [slice(2**31, None), slice(2**31 - 1, 2**31 + 3), slice(None, -(2**31)), slice(-(2**31), None, -1)]
)
def test_slices_of_a_named_axis_past_32_bits(key):
    x, graph = np.broadcast_to(np.uint8(1), (2**31 + 10,)), sg.Graph()
    graph.output("y", graph.input("x", ("n",), "uint8")[key])
    assert sg.compile(graph)(x).shape == x[key].shape


@pytest.mark.parametrize("key", [slice(-4000, None), slice(1, None), slice(-4000, -1), slice(None, -90, -1)])
def test_a_hundred_nested_slices_of_a_named_axis(key):
    def function(x):
        for _ in range(100):
            x = x[key]
        return x

    module = sg.compile(traced(function, np.ones(7), names={7: "n"}))
    for size in (0, 50, 150, 5000):
        np.testing.assert_array_equal(module(x := np.arange(float(size))), function(x))


def test_a_formula_past_its_limit_is_refused():
    x = sg.Graph().input("x", ("n",))
    with pytest.raises(sg.ShapeError, match="limit of 100"):
        functools.reduce(lambda x, _: x[::2], range(101), x)
