import networkx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from support import TARGETS, integers

import stratagemm as sg


def inputs(*shapes, dtype="float32"):
    graph = sg.Graph()
    return [graph.input(f"x{index}", shape, dtype) for index, shape in enumerate(shapes)]


def test_a_graph_prints_each_node_with_its_type():
    graph = sg.Graph()
    q, k = (graph.input(name, ("batch", 128, 64), "float32") for name in "qk")
    graph.output("scores", sg.batch_matmul(q, k, transpose_b=True) @ np.ones((128, 2)))
    assert str(graph).splitlines() == [
        "q: float32 [batch,128,64] = input()",
        "k: float32 [batch,128,64] = input()",
        "batch_matmul_0: float32 [batch,128,128] = batch_matmul(q, k, transpose_b=True)",
        "constant_0: float64 [128,2] = constant()",
        "scores: float64 [batch,128,2] = batch_matmul(batch_matmul_0, constant_0)",
        "output scores = scores",
    ]
    assert networkx.dag_longest_path_length(graph.to_networkx()) == 2


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("transpose_a", [False, True])
@pytest.mark.parametrize("transpose_b", [False, True])
def test_batch_matmul_transposes(transpose_a, transpose_b, target):
    a, b = integers((4, 3, 5), "float64"), integers((1, 5, 7), "float64")
    stored = (a.mT.copy() if transpose_a else a), (b.mT.copy() if transpose_b else b)
    x, y = inputs(("batch", *stored[0].shape[1:]), stored[1].shape, dtype="float64")
    x.graph.output("c", sg.batch_matmul(x, y, transpose_a=transpose_a, transpose_b=transpose_b))
    assert_array_equal(sg.compile(x.graph, target)(*stored), a @ b)


@pytest.mark.parametrize(
    ("operator", "shapes", "message"),
    [
        (sg.batch_matmul, [(2, 3), (3, 2)], "rank 3"),
        (sg.batch_matmul, [(2, 3, 4), (2, 5, 6)], r"\[2,3,4\] x \[2,5,6\].*got 4 and 5"),
        (sg.batch_matmul, [(2, 3, 4), (3, 4, 6)], "equal or 1, got 2 and 3"),
        (sg.matmul, [("p", 3, 4), ("q", 4, 6)], "same name"),
        (sg.matmul, [(), (3,)], "scalar"),
        (sg.matmul, [(2**40, 1), (1, 2**40)], "above the limit"),
        (sg.dense, [(2, 3), (3,)], "rank 2"),
    ],
)
def test_shapes_are_checked_as_nodes_are_added(operator, shapes, message):
    operands = inputs(*shapes)
    with pytest.raises(sg.ShapeError, match=message):
        operator(*operands)
    assert operands[0].graph.nodes == operands


@pytest.mark.parametrize(
    "shape", [3, "batch", (-1, 2), (None, 2), (2.0,), (True,), ("",), ("3",), (1,) * 65, (2**70,)]
)
def test_bad_shapes(shape):
    with pytest.raises(sg.ShapeError, match="input 'x0'"):
        inputs(shape)


@pytest.mark.parametrize("dtype", ["float", np.float64, np.dtype(">f8")])
def test_dtypes_are_spelled_as_in_numpy(dtype):
    assert inputs((1,), dtype=dtype)[0].dtype == np.float64


@pytest.mark.parametrize("dtype", ["flaot32", None, object, "U3", "datetime64[s]", "f4,f4", "(2,", 3])
def test_bad_dtypes(dtype):
    with pytest.raises(sg.DTypeError, match="float32, float64"):
        inputs((1,), dtype=dtype)


def test_misuse_of_a_graph():
    (x,), (stranger,) = inputs((2, 2)), inputs((2, 2))
    for mistake, message in [
        (lambda: x @ stranger, "another graph"),
        (lambda: x.graph.output("y", stranger), "another graph"),
        (lambda: x.graph.output("y", np.ones(2)), "must be a value"),
        (lambda: x.graph.input("x0", (1,)), "already has"),
        (lambda: x.graph.input("out", (1,)), "cannot be named"),
        (lambda: sg.compile(x.graph), "no output"),
        (lambda: sg.compile(x), "expected a Graph"),
        (lambda: sg.matmul(x, x, out=np.ones((2, 2))), "are for arrays"),
        (lambda: sg.transpose(x, (0, 0)), "each axis"),
        (lambda: np.asarray(x), "holds no data"),
    ]:
        with pytest.raises(sg.Error, match=message):
            mistake()


def test_a_module_is_unmoved_by_later_changes_to_its_graph_and_constants():
    (x,), weights = inputs((2, 3)), integers((4, 3), "float32")
    x.graph.output("y", sg.dense(x, weights))
    module, a = sg.compile(x.graph), integers((2, 3), "float32")
    expected = a @ weights.T
    weights[...] = 0
    x.graph.output("z", x.graph.input("more", (1,)))
    assert_array_equal(module(a), expected)


def test_names_are_only_text():
    name = 'a"b\n\x1b[2J %v0 @kernel ../'
    graph = sg.Graph()
    x = graph.input(name, (2, 2))
    graph.output(name + "!", x @ x)
    module = sg.compile(graph)
    assert_array_equal(module(**{name: np.eye(2, dtype="f4")}), np.eye(2))
    assert module.explain().to_dict()["nodes"][0]["name"] == name + "!"
    assert "\x1b" not in f"{graph}{module.explain()}{module!r}{module.source()}"


def test_a_long_chain_meets_no_recursion_limit_and_shares_one_kernel():
    (x,) = inputs((3, 3))
    y = x
    for _ in range(3000):
        y = y @ x
    x.graph.output("y", y)
    module, cycle = sg.compile(x.graph), np.eye(3, dtype="f4")[[1, 2, 0]]
    assert_array_equal(module(cycle), cycle)
    assert module.source().count("define ") == 1


@settings(max_examples=40)
@given(st.data())
def test_random_graphs_agree_with_numpy(data):
    graph, arrays = sg.Graph(), [integers(shape, "int64", 3) for shape in [(2, 3, 3), (3, 3), (3,), (3, 1)]]
    pairs = [(graph.input(f"x{i}", array.shape, "int64"), array) for i, array in enumerate(arrays)]
    pairs.append((graph.constant(arrays[1].T), arrays[1].T))
    for _ in range(data.draw(st.integers(1, 12))):
        (x, a), (y, b) = (pairs[data.draw(st.integers(0, len(pairs) - 1))] for _ in "ab")
        try:
            expected = a @ b
        except ValueError:
            with pytest.raises(sg.ShapeError):
                x @ y
            pairs.append((x.T, a.T))
        else:
            pairs.append((x @ y, np.asarray(expected)))
    chosen = [
        pairs[index] for index in data.draw(st.lists(st.integers(0, len(pairs) - 1), min_size=2, max_size=4))
    ]
    for index, (value, _) in enumerate(chosen):
        graph.output(f"y{index}", value)
    for result, (_, expected) in zip(sg.compile(graph)(*arrays), chosen, strict=True):
        assert_array_equal(result, expected, strict=True)
        assert not any(np.shares_memory(result, array) for array in arrays)


def test_a_named_size_answers_only_what_its_formula_settles():
    graph = sg.Graph()
    x = graph.input("x", ("n", "m", 3))
    n, m, _ = x.shape
    for question in (
        lambda: n == 3,
        lambda: np.int64(3) == n,
        lambda: n != m,
        lambda: n % 2 == 0,
        lambda: x.shape == (2, 2, 3),
        lambda: 1 in x.shape,
        lambda: bool(n),
        lambda: int(n),
        lambda: n == np.array(3),
        lambda: 6 % n == 0,
    ):
        with pytest.raises(sg.ShapeError, match="only at call time"):
            question()
    assert all(
        [n + n == 2 * n, n + 1 != n, n != -1, 2 * n % 2 == 0, n + 1, x.shape == ("n", "m", 3), n != "m"]
    )
    graph.output("y", x)
    assert 3 in sg.compile(graph).inputs["x"][0]


def test_a_small_exponent_is_multiplied_out_even_if_it_is_broadcast():
    graph = sg.Graph()
    x = graph.input("x", ("n", 8))
    graph.output("y", x ** sg.broadcast_to(graph.constant(np.float32(3)), x.shape))
    assert sg.explain(graph).nodes[0].fused == ["multiply", "multiply"]


def test_mistakes_are_named_when_the_graph_is_built():
    x = sg.Graph().input("x", ("n", 4))
    for mistake, message in (
        (lambda: x.reshape(8).reshape(3, 5), "got 8 and 15"),
        (lambda: np.einsum(x, [0, 1]), "subscripts must be a string"),
        (lambda: sg.blas.gemmt(x, x), "summed sizes"),
        (lambda: sg.blas.gemv_batch(x, x[:, 0], x[0]), "summed sizes"),
    ):
        with pytest.raises(sg.Error, match=message):
            mistake()
