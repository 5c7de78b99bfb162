"""Measured selection, and profiles. No test depends on a real time: rows that sleep are the slow ones."""

import json
import time

import numpy as np
import pytest
from support import assert_close, command, integers, normals, on_gpu, traced

import stratagemm as sg
from stratagemm.graph import reference
from stratagemm.lowering.module import Module
from stratagemm.lowering.planning.planner import Planner
from stratagemm.lowering.tuning import node_tuning
from stratagemm.strategy.measurements import VARIATIONS, Measurement, Tuned, nearest

A = integers((4, 24, 24), "float32")


@pytest.fixture(autouse=True)
def _nothing_remembered(tmp_path, monkeypatch):
    monkeypatch.setenv("STRATAGEMM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(node_tuning, "_ROUNDS", 2)


@pytest.fixture
def measured(monkeypatch):
    """The trials that were measured."""
    trials, measure = [], node_tuning.measure
    monkeypatch.setattr(
        node_tuning, "measure", lambda trial, deadline: trials.append(trial) or measure(trial, deadline)
    )
    return trials


def slow(a, b, out):
    time.sleep(0.003)
    np.matmul(a, b, out=out)


def square(x):
    return sg.relu(x @ x)


def verdicts(module, **sizes):
    return {row.name: row for row in module.explain(**sizes).nodes[0].candidates}


def with_times(graph, times, target="llvm", sizes=None):
    planner = Planner(graph, sg.Target.parse(target))
    planner.tunings = [Tuned(sizes or {}, {"y0": times})]
    return Module(planner)


def test_the_fastest_wins_whatever_its_priority_and_a_wrong_one_never_does():
    with (
        sg.register("batch_matmul.slow", slow, priority=99),
        sg.register("batch_matmul.wrong", lambda a, b, out: out.fill(0), priority=98),
    ):
        module = sg.compile(traced(square, A), tune=True)
    rows = verdicts(module)
    np.testing.assert_array_equal(module(A), square(A))
    assert module.explain().nodes[0].chosen.startswith("batch_matmul.llvm")
    assert (rows["batch_matmul.slow"].status, rows["batch_matmul.slow"].seconds >= 0.003) == (
        "outranked",
        True,
    )
    assert (rows["batch_matmul.wrong"].status, rows["batch_matmul.wrong"].seconds) == ("rejected", None)
    assert "wrong result" in rows["batch_matmul.wrong"].reason
    assert " ms " in str(module.explain())


@pytest.mark.parametrize(
    "after", [lambda y: y > 0, lambda y: sg.floor(y * 100), lambda y: (1 / y).astype("f8")]
)
def test_an_epilogue_that_jumps_neither_hides_a_wrong_row_nor_condemns_a_right_one(after):
    x, w = normals((64, 160), "float32"), normals((160, 160), "float32")
    with sg.register("batch_matmul.wrong", lambda a, b, out: out.fill(0)):
        rows = verdicts(sg.compile(traced(lambda x: after(x @ w), x), "llvm -libs=cblas", tune=True))
    assert [name for name, row in rows.items() if "wrong result" in row.reason] == ["batch_matmul.wrong"]
    assert rows["batch_matmul.cblas"].seconds


def test_a_forced_choice_outranks_tuning(measured):
    with sg.register("batch_matmul.slow", slow):
        module = sg.compile(traced(square, A), tune=True, force={"matmul": "batch_matmul.slow"})
    assert (module.explain().nodes[0].chosen, measured) == ("batch_matmul.slow", [])


def test_a_named_library_that_lost_is_said_to_have():
    graph = traced(square, A)
    names = [
        name
        for name, row in verdicts(sg.compile(graph, "llvm -libs=cblas")).items()
        if row.status != "rejected"
    ]
    times = {name: Measurement(2e-6 if "cblas" in name else 1e-6) for name in names}
    text = str(with_times(graph, times, "llvm -libs=cblas").explain())
    assert "measured 2.00x as long, although cblas is in -libs" in text
    assert "cblas is in -libs, but lost in tuning" in text


def test_records_are_kept_for_a_problem_its_threads_and_its_libraries(measured):
    def count(graph, target="llvm"):
        measured.clear()
        return sg.compile(graph, target, tune=True).explain().to_dict(), len(measured)

    twice = traced(lambda x: square(square(x)), A)
    first, again = count(twice), count(twice)
    assert (first[1], again) == (1, (first[0], 0))
    assert count(traced(square, A))[1] == 0  # the same problem in another graph
    assert count(traced(square, A[:3]))[1] == count(traced(square, A), "llvm -libs=cblas")[1] == 1
    sg.set_num_threads(sg.get_num_threads() + 1)
    assert count(twice)[1] == 1


def test_an_interruption_and_the_budget_both_keep_what_was_learnt(measured, monkeypatch):
    graph = traced(lambda x: (x @ x, x[:, :5] @ x), A)
    module = sg.compile(graph, tune=True, budget=0)
    assert "2 problems did not fit in the budget" in str(module.explain())
    np.testing.assert_array_equal(module(A)[0], A @ A)
    measure = node_tuning.measure

    def interrupted(*arguments):
        if measured:
            raise KeyboardInterrupt
        return measure(*arguments)

    measured.clear()
    with monkeypatch.context() as patch:
        patch.setattr(node_tuning, "measure", interrupted)
        with pytest.raises(KeyboardInterrupt):
            sg.compile(graph, tune=True)
    measured.clear()
    assert all(node.candidates[0].seconds for node in sg.compile(graph, tune=True).explain().nodes)
    assert len(measured) == 1


def test_a_run_that_the_budget_cuts_short_is_finished_by_the_next(measured, monkeypatch):
    """The clock stands still, and the budget ends before any variation could."""
    graph = traced(square, A)
    monkeypatch.setattr(node_tuning, "timed", lambda calls, _: [0.01] * len(calls))
    monkeypatch.setattr(time, "monotonic", lambda: 0)
    assert "did not fit in the budget" in str(sg.compile(graph, tune=True, budget=0.05).explain())
    for _ in range(2):
        assert "did not fit in the budget" not in str(sg.compile(graph, tune=True).explain())
    assert len(measured) == 2


def test_named_sizes_use_the_nearest_that_were_tuned():
    graph = traced(lambda x: x @ A[0], A[0, :5], names={5: "rows"})
    module = sg.compile(graph, tune=[{"rows": 100}, {"rows": 4}])
    assert "rows=100" in module.explain().notes[0]
    seconds = [module.explain(rows=rows).nodes[0].candidates[0].seconds for rows in (100, 60, 4, 8, 20, 0)]
    assert seconds[0] == seconds[1] != seconds[2] == seconds[3] != seconds[4] is seconds[5] is None
    assert "No sizes near these were tuned" in str(module.explain(rows=20))
    assert nearest([Tuned({"n": 4}, {}), Tuned({"n": 8}, {})], {"n": 7}).sizes == {"n": 8}
    for rows in (1, 4, 20, 100):
        x = integers((rows, 24), "float32")
        np.testing.assert_array_equal(module(x), x @ A[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tune": "yes"}, "tune must be"),
        ({"tune": {"row": 3}}, "Did you mean 'rows'"),
        ({"tune": {}}, "give a value for rows"),
        ({"tune": {"rows": -1}}, "not a size"),
        ({"tune": True, "budget": float("nan")}, "number of seconds"),
        (
            {"tune": True, "target": "llvm -mtriple=aarch64-apple-darwin -mcpu=cortex-a53"},
            "cannot be timed here",
        ),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(sg.Error, match=message):
        sg.compile(traced(lambda x: x @ A[0], A[0, :5], names={5: "rows"}), **options)


W = normals((40, 48), "float32")
X = normals((2, 9, 40), "float32")
KINDS = {
    "packed weights": lambda x: sg.gelu(x @ W + W[0]),
    "int4": lambda x: x @ sg.quantize_int4(W),
    "bytes": lambda x: sg.requantize(sg.matmul(x.astype("int8"), W.astype("int8"), out_dtype="int32"), 0.1),
    "halves": lambda x: x.astype("bfloat16") @ W.astype("bfloat16"),
    "heads": lambda x: (lambda h: h @ h.mT)(x.reshape(2, 9, 5, 8).transpose(0, 2, 1, 3)),
    "attention": lambda x: sg.attention(x[:, :2], x, x, x[0, :2, :9] > -1),
    "solve": lambda x: sg.blas.trsm_batch(x[..., :9] + 9, x, alpha=2),
    "triangle": lambda x: sg.blas.syrk_batch(x, x[..., :9], beta=2),
    "group": lambda x: sg.concat(sg.grouped_matmul([x[0], x[1, :4]], [W, W])),
    "segments": lambda x: sg.segment_matmul(
        x[0], W.reshape(2, 40, 24), (x[0, 0, :3] > 99) + np.array([0, 4, 9])
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_node_is_timed_and_stays_right(kind):
    graph, target = (
        traced(KINDS[kind], X),
        "llvm" if kind in ("int4", "bytes", "halves", "attention") else "llvm -libs=cblas",
    )
    module = sg.compile(graph, target, tune=True)
    (node, *_) = (node for node in module.explain().nodes if len(node.candidates) > 1)
    assert all(row.seconds for row in node.candidates if row.status != "rejected")
    assert not any("wrong" in row.reason or "could not" in row.reason for row in node.candidates)
    result, (expected,) = module(X).astype("f4"), reference.run(graph, X)
    assert_close(result, expected.astype("f4"), 1e5 if kind == "halves" else 300)


@pytest.mark.parametrize("variation", VARIATIONS)
def test_every_variation_of_every_row_is_right(variation):
    for a, b in (((300, 700), (700, 130)), ((50, 33, 40), (50, 40, 35)), ((2, 500), (500, 900))):
        a, b = integers(a, "float32"), integers(b, "float32")
        for graph, inputs in ((traced(sg.matmul, a, b), (a, b)), (traced(lambda a: a @ b, a), (a,))):
            names = [name for name, row in verdicts(sg.compile(graph)).items() if row.status != "rejected"]
            for name in names:
                module = with_times(graph, {x: Measurement(1 + (x != name), variation) for x in names})
                assert verdicts(module)[name].reason.endswith(variation)
                np.testing.assert_array_equal(module(*inputs), a @ b)


def test_a_mixture_that_is_slower_as_a_whole_gives_way(monkeypatch):
    """Alone the library is faster for one node, but with it the whole graph is slow."""
    monkeypatch.setattr(
        node_tuning,
        "measure",
        lambda trial, _: (
            {x.name: Measurement(1e-6 if x.generated != ("y0" in trial.names) else 2e-6) for x in trial.rows},
            True,
        ),
    )
    times = iter([2, 3, 3])  # ours, the mixture and cblas
    monkeypatch.setattr(node_tuning, "timed", lambda calls, _: [next(times) for _ in calls])
    module = sg.compile(traced(lambda x: (x @ x, x[:, :5] @ x), A), "llvm -libs=cblas", tune=True)
    assert {node.chosen.split(".")[1] for node in module.explain().nodes} == {"llvm"}
    assert "the whole graph is faster with llvm" in verdicts(module)["batch_matmul.cblas"].reason


def test_a_traced_function_and_a_gpu_can_be_tuned(any_gpu):
    for target, x in (("llvm", A), ("cuda -libs=cublas", on_gpu(A))):
        function = sg.jit(square, target, tune=True)
        np.testing.assert_array_equal(function(x), square(A))
        assert sum(bool(row.seconds) for row in function.explain(x).nodes[0].candidates) >= 2


def layer(x):
    return sg.softmax(sg.attention(x, x, x, causal=True) @ W), x[:, :0] @ W


@pytest.mark.parametrize("target", ["llvm", "llvm -libs=cblas", "cuda"])
def test_a_profile_has_each_step_with_its_arithmetic(target, request):
    if target == "cuda":
        request.getfixturevalue("any_gpu")
    module = sg.compile(traced(layer, X), target)
    before, profile = module(X), module.profile(x0=X)
    flops = [round(step.gflops * step.seconds * 1e9) for step in profile.steps if step.gflops]
    attention = [2 * 2 * 45 * 80] if target == "llvm" else [2 * 2 * 81 * 40] * 2
    assert flops == [*attention, 2 * 18 * 40 * 48]
    assert (profile.steps[-1].op, profile.steps[-1].gflops) == ("softmax", None)
    for step in (step for step in profile.steps if step.gflops and target != "cuda"):
        assert step.share_of_peak == pytest.approx(step.gflops / profile.peak_gflops)
    assert json.loads(json.dumps(profile.to_dict()))["seconds"] == profile.seconds > 0
    assert len(str(profile).splitlines()) == len(profile.steps) + 2 + (target != "cuda")
    assert "<svg" in profile.html()
    np.testing.assert_array_equal(module(X)[0], before[0])


def test_a_profile_shows_where_the_time_goes():
    with sg.register("batch_matmul.slow", slow, rejects=lambda p, _: "small" if p.m < 9 else None):
        module = sg.compile(traced(lambda x: (x[:, :5] @ x, x @ x), A))
    assert [step.seconds >= 0.003 for step in module.profile(A).steps][1]
    with pytest.raises(sg.ShapeError):
        module.profile(A[1:])


def test_the_command_line(tmp_path):
    found = json.loads(command("tune", "4x24x24", "4x24x24", "--target", "llvm -libs=cblas", "--json").stdout)
    assert sum(row["seconds"] is not None for row in found["nodes"][0]["candidates"]) >= 3
    page = tmp_path / "page.html"
    assert command("explain", "4x4", "4x4", "--html", str(page)).stdout == f"Wrote {page}.\n"
    assert "batch_matmul.llvm.small" in page.read_text()
