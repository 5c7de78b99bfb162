import json
import warnings

import numpy as np
import pytest
from support import DTYPES, FLOATS, GENERATED, PRODUCT_ROWS, integers, needs_mkl, product_graph

import stratagemm as sg
from stratagemm.codegen import machine
from stratagemm.core.target import LIBRARIES
from stratagemm.frontends.eager import operators
from stratagemm.frontends.eager.call_cache import plain
from stratagemm.runtime import callbacks
from stratagemm.strategy import table

LIBRARY_ROWS = [row for row in PRODUCT_ROWS.values() if row.provider in table.LIBRARIES]
SIZES = [(1, 1, 1), (3, 3, 3), (1, 512, 128), (512, 1, 128), (32, 32, 32), (700, 900, 1100), ("m", "n", "k")]
# How each public operator is given an m by k and a k by n operand.
SPELLINGS = {
    sg.batch_matmul: lambda m, n, k: [((5, m, k), (5, k, n)), ((1, m, k), ("b", k, n))],
    sg.matmul: lambda m, n, k: [((m, k), (k, n)), ((k,), (k, n)), ((m, k), (k,)), ((2, 1, m, k), (3, k, n))],
    sg.dense: lambda m, n, k: [((m, k), (n, k)), ((7, m, k), (n, k))],
}


def graph_of(operator, shapes, dtype="float32"):
    graph = sg.Graph()
    graph.output(
        "c", operator(*(graph.input(name, shape, dtype) for name, shape in zip("ab", shapes, strict=True)))
    )
    return graph


def verdicts(explanation):
    return {
        row["name"]: (row["status"], row["reason"]) for row in explanation.to_dict()["nodes"][0]["candidates"]
    }


def test_every_library_that_a_target_can_name_has_rows_and_every_operator_is_covered():
    assert {row.provider for row in (*table.rows("llvm"), *table.rows("cuda")) if not row.generated} == {
        *LIBRARIES["llvm"],
        *LIBRARIES["cuda"],
    }
    multiply = {
        f
        for f in vars(operators).values()
        if "products" in getattr(getattr(plain(f), "__code__", None), "co_names", ())
    }
    assert set(SPELLINGS) == multiply


@pytest.mark.parametrize("row", LIBRARY_ROWS, ids=lambda row: row.name)
@pytest.mark.parametrize("operator", SPELLINGS)
def test_every_operator_reaches_every_named_library(operator, row):
    for dtype in FLOATS:
        for shapes in (shapes for sizes in SIZES for shapes in SPELLINGS[operator](*sizes)):
            explanation = sg.explain(
                graph_of(operator, shapes, dtype), target=f"llvm -mcpu=haswell -libs={row.provider}"
            )
            assert [node.chosen for node in explanation.nodes] == [row.name]


def test_no_generated_kernel_outranks_a_library():
    for library in LIBRARY_ROWS:
        assert all(row.priority < library.priority for row in table.rows("llvm") if row.provider == "llvm")


@pytest.mark.parametrize(("first", "second"), [("mkl", "cblas"), ("cblas", "mkl")])
def test_the_order_of_libs_decides(first, second):
    found = verdicts(
        sg.explain(graph_of(sg.matmul, [(4, 4)] * 2), target=f"llvm -mcpu=haswell -libs={first},{second}")
    )
    assert found[f"batch_matmul.{first}"][0] == "chosen"
    assert found[f"batch_matmul.{second}"] == ("outranked", f"{first} comes first in -libs")
    assert found["batch_matmul.llvm.small"] == ("outranked", "lower priority")


@pytest.mark.parametrize(
    ("shapes", "variant"),
    [
        ([(100, 3, 3)] * 2, "small"),
        ([(32, 1, 512), (32, 512, 128)], "rows"),
        ([(4000, 512), (512,)], "rows"),
        ([(9, 32, 32)] * 2, "direct"),
        ([(1024, 1024)] * 2, "blocked"),
    ],
)
def test_each_size_gets_its_kernel_and_every_candidate_a_reason(shapes, variant):
    explanation = sg.explain(graph_of(sg.matmul, shapes), target="llvm -mcpu=znver3")
    (node,) = json.loads(json.dumps(explanation.to_dict()))["nodes"]
    assert (node["name"], node["op"], node["chosen"]) == ("c", "batch_matmul", f"batch_matmul.llvm.{variant}")
    assert {row["name"] for row in node["candidates"]} == set(PRODUCT_ROWS)
    assert all(row["reason"] and row["name"] in str(explanation) for row in node["candidates"])


def test_explain_compiles_and_opens_nothing(monkeypatch):
    monkeypatch.setenv("STRATAGEMM_MKL_PATH", "/absent")
    monkeypatch.delattr(machine, "object_code")
    monkeypatch.delattr(machine, "LoadedCode")
    a = np.ones((8, 4, 4), "f4")
    assert (
        sg.explain(sg.matmul, a, a, target="llvm -libs=mkl -mcpu=skylake-avx512").nodes[0].chosen
        == "batch_matmul.mkl"
    )
    explanation = sg.explain(sg.batch_matmul, a, a, transpose_b=True)
    assert explanation.nodes[0].chosen == "batch_matmul.llvm.small"
    assert "[8,4,4]^T" in str(explanation)
    assert "batch_matmul.llvm.direct serves it" in explanation.notes[0]


def test_explain_follows_named_sizes():
    module = sg.compile(graph_of(sg.dense, [("rows", 512), (512, 512)]))
    assert "rows=128" in str(module.explain())
    assert [module.explain(rows=rows).nodes[0].chosen.rpartition(".")[2] for rows in (1, 300)] == [
        "rows",
        "blocked",
    ]
    with pytest.raises(sg.ArgumentError, match="Did you mean 'rows'"):
        module.explain(row=1)


@pytest.mark.parametrize("dtype", sorted(set(DTYPES) - set(FLOATS)))
def test_a_library_that_serves_nothing_warns_once_and_says_why(dtype):
    a = integers((2, 3, 3), dtype)
    with pytest.warns(
        sg.UnusedLibraryWarning, match=f"cblas serves no node: it has no {dtype} product"
    ) as caught:
        module = sg.compile(product_graph(a, a), "llvm -libs=cblas")
    assert [warning.filename for warning in caught] == [__file__]
    assert verdicts(module.explain())["batch_matmul.cblas"] == ("rejected", f"it has no {dtype} product")
    np.testing.assert_array_equal(module(a, a), a @ a)


@needs_mkl
def test_a_library_that_serves_some_nodes_or_stands_second_does_not_warn():
    graph = sg.Graph()
    for dtype in ("int32", "float32"):
        x = graph.input(dtype, (3, 3), dtype)
        graph.output(f"{dtype} squared", x @ x)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        module = sg.compile(graph, "llvm -libs=mkl,cblas")
    assert not caught
    assert [node.chosen for node in module.explain().nodes] == ["batch_matmul.llvm.small", "batch_matmul.mkl"]


def test_force_by_node_beats_force_by_op():
    graph = sg.Graph()
    x = graph.input("x", (4, 4))
    graph.output("cube", x @ x @ x)
    module = sg.compile(graph, "llvm -libs=cblas", force={"matmul": GENERATED[-1], "cube": GENERATED[-2]})
    assert [node.chosen for node in module.explain().nodes] == [GENERATED[-1], GENERATED[-2]]
    assert verdicts(module.explain())["batch_matmul.cblas"] == ("outranked", f"{GENERATED[-1]} was forced")


@pytest.mark.parametrize(
    ("force", "message"),
    [
        ({"c": "batch_matmul.llvm.small"}, "m = 128 is above its limit"),
        ({"c": "batch_matmul.cblas"}, "cblas is not in -libs"),
        ({"c": "batch_matmul.llvm.blockd"}, "Did you mean 'batch_matmul.llvm.blocked'"),
        ({"d": "batch_matmul.llvm.blocked"}, "unknown op or node 'd'"),
        ("batch_matmul.llvm.blocked", "force maps"),
    ],
)
def test_a_forced_choice_that_cannot_serve_is_an_error(force, message):
    with pytest.raises(sg.Error, match=message):
        sg.compile(graph_of(sg.matmul, [(128, 128)] * 2), force=force)


def test_a_registered_row_competes_runs_and_can_be_removed():
    calls, a = [], integers((2, 3, 3), "float32")

    def mine(x, y, out):
        calls.append((x.shape, y.shape, x.flags.writeable))
        np.matmul(x, y, out=out)

    sg.matmul(a, a[0])
    with sg.register(
        "batch_matmul.mine", mine, rejects=lambda problem, _: "too big" if problem.m > 8 else None
    ):
        np.testing.assert_array_equal(sg.matmul(a, a[0]), a @ a[0])
        assert verdicts(sg.explain(graph_of(sg.matmul, [(9, 9)] * 2)))["batch_matmul.mine"] == (
            "rejected",
            "too big",
        )
        assert sg.explain(sg.matmul, a, a, target="llvm -libs=cblas").nodes[0].chosen == "batch_matmul.cblas"
    sg.matmul(a, a[0])
    assert calls == [((2, 3, 3), (2, 3, 3), False)]


def test_a_registered_function_may_call_its_own_module_and_its_errors_reach_the_caller():
    graph, a, depth = sg.Graph(), integers((5, 5), "float64"), []
    x = graph.input("x", a.shape, a.dtype)
    graph.output("cube", x @ x @ x)

    def mine(x, y, out):
        if np.isnan(x).any():
            raise KeyError("from the user")
        depth.append(0)
        if len(depth) == 2:
            module(a + 1)
        out[...] = x @ y

    with sg.register("batch_matmul.mine", mine):
        module = sg.compile(graph)
    np.testing.assert_array_equal(module(a), a @ a @ a)
    with pytest.raises(KeyError, match="from the user"):
        module(a * np.nan)
    assert not vars(callbacks._failure)


@pytest.mark.parametrize(
    "name", ["mine", "softmax.mine", "batch_matmul.mkl.fast", "batch_matmul.llvm.mine", 3]
)
def test_bad_names_cannot_be_registered(name):
    with pytest.raises(sg.ArgumentError):
        sg.register(name, print)


def test_sizes_that_compile_guesses_at_never_refuse_a_graph():
    with sg.register(
        "batch_matmul.mine", np.matmul, rejects=lambda p, _: None if p.m == 64 else f"m = {p.m}"
    ):
        module = sg.compile(graph_of(sg.matmul, [("m", 8), (8, 8)]), force={"c": "batch_matmul.mine"})
    assert module(np.ones((64, 8), "f4"), np.ones((8, 8), "f4")).all()
    with pytest.raises(sg.SelectionError, match="m = 3"):
        module(np.ones((3, 8), "f4"), np.ones((8, 8), "f4"))
    stack = np.ones((1,) * 9 + (4, 4), "f4")
    assert sg.compile(graph_of(sg.matmul, [(*"pqrstuvwx", 4, 4)] * 2))(stack, stack).all()
