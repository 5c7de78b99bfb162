"""Simplifying, fusing and chaining, and `jit`."""

import collections
import copy
import gc
import math
import warnings
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import GENERATED, PACKED, TARGETS, assert_close, integers, normals, placed, steps, traced

import stratagemm as sg
from stratagemm.graph import reference
from stratagemm.lowering.backends.linker import Linker
from stratagemm.lowering.planning.planner import Bindings, Planner, Specialization
from stratagemm.runtime.program import Header

X, W, BIAS = normals((3, 10, 40), "float32"), normals((40, 40), "float32") / 6, normals((40,), "float32")


def agrees(graph, *arrays, target="llvm", scale=100, **options):
    results = sg.compile(graph, target, **options)(*arrays)
    for result, expected in zip(
        results if isinstance(results, tuple) else [results], reference.run(graph, *arrays), strict=True
    ):
        assert_close(result, expected, scale)


def layer_norm(x):
    centred = x - x.mean(-1, keepdims=True)
    return centred / sg.sqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * BIAS + BIAS


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: sg.relu(BIAS + x @ W) + x, [("batch_matmul", "add", "relu", "add")]),
        (lambda x: layer_norm(x + 1), [("layer_norm", "add", "multiply", "add")]),
        (lambda x: x * (1 / sg.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)), [("rms_norm",)]),
        (lambda x: x * (sg.erf(x / math.sqrt(2)) + 1) * 0.5, [("pointwise", "gelu")]),
        (
            lambda x: 0.5 * x * (1 + sg.tanh(0.7978845608 * (x + 0.044715 * x**3))),
            [("pointwise", "gelu_tanh")],
        ),
        (
            lambda x: x * (sg.erf(x / 1.5) + 1) * 0.5,
            [("pointwise", "divide", "erf", "add", "multiply", "multiply")],
        ),
        (lambda x: x * sg.sigmoid(x), [("pointwise", "silu")]),
        (lambda x: sg.exp(x) + sg.exp(x), [("pointwise", "exp", "add")]),
        (lambda x: (sg.tanh(x), x + sg.exp(x.graph.constant(BIAS) * 2))[1], [("pointwise", "add")]),
        (lambda x: (x * x).sum((1, 2)), [("reduce", "multiply"), ("reduce",)]),
        (lambda x: (x * x).sum(-1), [("reduce", "multiply")]),
        (
            lambda x: sg.tanh((x.reshape(-1, 40) @ W + BIAS).reshape(x.shape)),
            [("batch_matmul", "add", "tanh")],
        ),
        (
            lambda x: sg.attention(x @ W + BIAS, x @ (W * 2) + -BIAS, x @ W.T + BIAS),
            [("batch_matmul", "add"), ("attention",)],
        ),
        (lambda x: (y := x @ W, y + 1), [("batch_matmul",), ("pointwise", "add")]),
        (lambda x: x @ W > 0, [("batch_matmul", "greater")]),
        (
            lambda x: sg.relu(x[..., :1] @ W[:1] + BIAS) - x,
            [("pointwise", "multiply", "add", "add", "relu", "subtract")],
        ),
        (lambda x: sg.softmax(x, 1) > 0.1, [("softmax", "greater")]),
        (
            lambda x: sg.layer_norm(x.astype("float16")).astype("float16"),
            [("layer_norm", "cast", "cast", "cast")],
        ),
    ],
)
@pytest.mark.parametrize("names", [None, {3: "batch", 10: "length"}])
@pytest.mark.cpu_only
def test_what_is_fused(function, expected, names):
    graph = traced(function, X, names=names)
    assert steps(graph) == expected
    agrees(graph, X)


@pytest.mark.parametrize("target", TARGETS[1:])
def test_fusion_never_takes_a_product_from_a_library(target):
    graph = traced(lambda x: sg.softmax((x @ W + BIAS) @ x.mT) @ x, X)
    found = [(node.op, node.chosen.split(".")[1]) for node in sg.explain(graph, target=target).nodes]
    product = ("batch_matmul", target.partition("=")[2])
    assert found == [product, ("pointwise", "llvm"), product, ("softmax", "llvm"), product]
    agrees(graph, X, target=target)


@pytest.mark.parametrize(
    "epilogue",
    [lambda y, r, c: y + r, lambda y, r, c: sg.gelu(y * c + r) - c.mT[..., :1]],
    ids=["short", "long"],
)
@pytest.mark.parametrize("name", [*GENERATED, pytest.param(PACKED, marks=pytest.mark.cpu_only)])
def test_every_kernel_takes_an_epilogue(name, epilogue):
    served = 0
    for m, n, k, transposed in [
        (5, 2, 3, 0),
        (2, 301, 67, 0),
        (2, 37, 45, 1),
        (19, 37, 33, 1),
        (31, 45, 2100, 0),
    ]:
        b = normals((n, k), "float32").T if transposed else normals((k, n), "float32")
        arrays = [placed(normals(shape, "float32")) for shape in ((2, m, k), (2, m, n), (m, 1))]
        for names in (None, {m: "m"} if m > 2 else {2: "two"}):
            if name == PACKED:
                graph = traced(lambda a, *rest: epilogue(a @ b, *rest), *arrays, names=names)
            else:
                graph = traced(
                    lambda w, a, *rest: epilogue(a @ (w.T if transposed else w), *rest),
                    b.T if transposed else b,
                    *arrays,
                    names=names,
                )
            inputs = arrays if name == PACKED else [b.T if transposed else b, *arrays]
            try:
                agrees(graph, *inputs, force={"y0": name})
                served += 1
            except sg.SelectionError:
                pass
    assert served


@pytest.mark.parametrize("target", TARGETS)
def test_a_sum_of_nothing_is_zeros_and_then_the_epilogue(target):
    a, bias = np.ones((4, 0), "f4"), np.array([-1, 0, 1, 2], "f4")
    assert_close(
        sg.jit(lambda a, b: sg.relu(a @ b + bias), target)(a, a.T), np.tile(np.maximum(bias, 0), (4, 1))
    )


@pytest.mark.cpu_only
def test_packed_weights_serve_every_row_count_and_are_held_once():
    weights = integers((300, 131), "float32")
    graph = traced(lambda x: x @ weights, np.ones((7, 300), "f4"), names={7: "rows"})
    original = weakref.ref(graph.nodes[1].attributes["load"]())
    module = sg.compile(graph)
    del graph
    gc.collect()
    assert original() is None
    for rows in (*range(15), 200):
        x = integers((rows, 300), "float32")
        assert_close(module(x), x @ weights, 0)
        assert module.explain(rows=rows).nodes[0].chosen == PACKED


@pytest.mark.cpu_only
def test_a_tied_embedding_table_is_not_packed():
    graph = sg.Graph()
    table = graph.constant(np.ones((5000, 64), "f4"))
    graph.output("logits", table[graph.input("ids", (20,), "int64")] @ table.T)
    (reason,) = (row.reason for row in sg.explain(graph).nodes[1].candidates if row.name == PACKED)
    assert "twice" in reason


def kalman(F, P, Q):
    return F @ P @ F.mT + Q


def update(F, P, Q):
    predicted = kalman(F, P, Q)
    return 0.5 * (predicted + predicted.mT) @ F, (F - Q)[..., :2, :] @ P @ Q[..., :1]


@pytest.mark.parametrize("function", [kalman, update])
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(("size", "dtype"), [(8, "float64"), (3, "float32"), (17, "complex64")])
@pytest.mark.cpu_only
def test_small_matrices_go_through_in_one_pass(size, dtype, shared, function):
    P, Q = integers((2, 1001, size, size), dtype)
    F = integers(P.shape[shared:], dtype, 1)
    graph = traced(function, F, P, Q, names={1001: "batch"})
    agrees(graph, F, P, Q, scale=4)
    planner = Planner(graph, sg.Target.parse("llvm"))
    words = (
        Linker(planner.target).link(planner, Bindings({"batch": 10000}, Specialization.GRAPH), False)[1].words
    )
    assert (words[Header.STEPS], words[Header.ARENA_BYTES]) == (1, 0)
    assert "one pass" in str(sg.explain(graph))


def test_a_step_that_reads_other_items_is_not_chained():
    P = integers((300, 4, 4), "float32")
    for function in (
        lambda P: (P @ P)[::-1] @ P,
        lambda P: (P @ P)[:1] @ P,
        lambda P: (P @ P).reshape(4, 300, 4).swapaxes(0, 1) @ P,
    ):
        assert_close(sg.jit(function)(P), function(P), 0)


def test_jit_traces_once_for_each_signature_and_keeps_the_results_structure():
    traces, Pair = [], collections.namedtuple("Pair", "low high")

    @sg.jit(target="llvm")
    def spread(x, by=1.0, *, kind=tuple):
        """Its docstring."""
        traces.append(by)
        return {"low": x - by} if kind is dict else Pair(x - by, x + by) if kind is Pair else kind([x - by])

    x = np.arange(3.0)
    assert spread(x, kind=Pair).high.tolist() == spread(x + 1, by=0, kind=list)[0].tolist() == [1, 2, 3]
    assert spread(x, 2, kind=dict)["low"].tolist() == [-2, -1, 0]
    for _ in range(3):
        assert type(spread(x)) is tuple
    assert (traces, spread.__doc__) == ([1.0, 0, 2, 1.0], "Its docstring.")
    assert sg.jit(lambda y: spread(y)[0] * 2)(x, out=x) is x
    assert x.tolist() == [-2, 0, 2]


def test_jit_as_a_method_holds_each_instances_weights():
    class Layer:
        def __init__(self, weight):
            self.weight = weight

        @sg.jit
        def forward(self, x):
            return x * self.weight

    assert [Layer(weight).forward(np.ones(1)).item() for weight in (2, 3)] == [2, 3]


def test_fifty_thousand_nodes_meet_no_limit_and_share_kernels():
    def deep(x):
        for step in range(12500):
            x = sg.relu(x + 1) * 1.0 if step % 100 else x @ np.eye(4)
            x = x - 1 if step % 100 else x
        return x

    x = np.arange(8.0).reshape(2, 4)
    graph = traced(deep, x)
    module = sg.compile(graph)
    assert len(graph.nodes) > 50000
    assert_close(module(x), x, 0)
    assert module.source().count("@kernel") < 10


# Each keeps values near 1, so that errors stay comparable.
OPS = [
    lambda x, y: x + y,
    lambda x, y: x * sg.tanh(y) - 0.5,
    lambda x, y: sg.maximum(x, y),
    lambda x, y: sg.gelu(x),
    lambda x, y: x / (1 + abs(y)),
    lambda x, y: sg.tanh(x @ y),
    lambda x, y: x @ y.mT / 4,
    lambda x, y: x @ (normals((x.shape[-1], 36), "float64") / 6) + normals((36,), "float64"),
    lambda x, y: sg.softmax(x @ y.mT * 0.3) @ y,
    lambda x, y: sg.attention(x, y, y, causal=True),
    lambda x, y: sg.softmax(x, 0),
    lambda x, y: sg.layer_norm(x, eps=0.1),
    lambda x, y: x.mean(-1, keepdims=True),
    lambda x, y: x.max(0),
    lambda x, y: x.mT,
    lambda x, y: x.T,
    lambda x, y: x[::-1],
    lambda x, y: x[..., 1:],
    lambda x, y: x[:1],
    lambda x, y: x.reshape(-1, x.shape[-1]),
    lambda x, y: x.reshape(y.shape),
    lambda x, y: sg.broadcast_to(x, y.shape),
    lambda x, y: sg.concat([x, y], -1),
    lambda x, y: sg.take(x, [0, -1, 0], -1),
    lambda x, y: sg.where(x[..., :1] > 0.123, x, y),
]


@pytest.mark.parametrize("target", ["llvm", "llvm -libs=cblas"])
@settings(max_examples=120)
@given(data=st.data(), named=st.booleans())
def test_random_graphs_agree_with_the_reference(target, data, named):
    arrays = [normals(shape, "float64") for shape in [(3, 6, 6), (3, 6, 36), (6, 6), (3, 1, 6), (6,)]]

    def function(*values):
        values = list(values)
        for _ in range(data.draw(st.integers(3, 25))):
            op, (x, y) = (
                data.draw(st.sampled_from(OPS)),
                (values[-data.draw(st.integers(1, len(values)))] for _ in "xy"),
            )
            conditions = dict(x.graph.conditions)
            try:
                value = op(x, y)
                assert not any(condition.failure({"batch": 3}) for condition in x.graph.conditions)
                assert 0 not in value.shape
                values.append(value)
            except sg.Error, IndexError, AssertionError, TypeError:
                x.graph.conditions = conditions
        return tuple(values[-data.draw(st.integers(1, min(len(values), 6)))] for _ in "abc")

    graph = traced(function, *arrays, names={3: "batch"} if named else None)
    with warnings.catch_warnings(action="ignore", category=sg.UnusedLibraryWarning):
        results = sg.compile(graph, target)(*arrays)
    for result, expected in zip(results, reference.run(graph, *arrays), strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-9, atol=1e-10, strict=True)


def test_traced_methods_keep_to_their_own_class_name_and_instance():
    class Base:
        weight = 2
        times, plus = sg.jit(lambda self, x: x * self.weight), sg.jit(lambda self, x: x + 10)

    class Derived(Base):
        @sg.jit
        def times(self, x):
            return super().times(x) + 100

    one, thing = np.ones(1), Derived()
    assert [call(one).item() for call in (thing.times, thing.times, thing.plus)] == [102, 102, 11]
    twin = copy.copy(thing)
    twin.weight = 5
    assert twin.times(one).item() == 105


def test_arguments_that_are_equal_but_differ_get_their_own_code():
    one, divide = np.ones(1), sg.jit(lambda x, by: x / by[0])
    for function in (sg.divide, lambda x, by: divide(x, (by,))):
        assert [function(one, zero).item() for zero in (0.0, -0.0)] == [np.inf, -np.inf]
    times = sg.jit(lambda x, by: x * by[0])
    assert [times(np.array([3]), by).dtype.kind for by in ((1.0,), (1,))] == ["f", "i"]
    with pytest.raises(sg.ArgumentError, match="within a trace"):
        sg.jit(lambda x: times(x, (1,), out=x))(one)


def test_numpys_functions_trace():
    def function(x, axis):
        joined = np.concatenate([np.where(x > 0, x, 0), np.clip(x, -1, 1)], axis)
        return np.max(np.cumsum(np.swapaxes(joined, 0, 1), 1), axis, keepdims=True) + np.sum(
            np.take(x, [0], 0)
        )

    assert_close(sg.jit(function)(X, np.int64(1)), function(X, 1))
    with pytest.raises(sg.ArgumentError, match=r"np\.sort is not supported"):
        sg.jit(np.sort)(X)
