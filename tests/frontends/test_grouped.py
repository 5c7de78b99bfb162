"""Products of different sizes in one call, and segments."""

import gc
import itertools
import threading
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    DTYPES,
    FLOATS,
    LAYOUTS,
    STAND_IN,
    TARGETS,
    integers,
    laid_out,
    narrow_numbers,
    needs_mkl,
    normals,
    poison,
    poison_scratch,
    python,
    steps,
    traced,
)

import stratagemm as sg
from stratagemm.codegen import machine

# Between them, these reach every form of the body, with and without cuts.
SHAPES = [
    (3, 5, 7), (0, 4, 4), (4, 0, 4), (4, 5, 0), (1, 1, 1), (13, 29, 31), (33, 70, 40), (1, 300, 90),
    (9, 1100, 50), (300, 1, 90), (200, 3, 300), (70, 90, 1100), (500, 530, 20), (1100, 7, 5),
]  # fmt: skip


def operands(shapes, dtype="f4", draw=integers):
    return [draw((m, k), dtype) for m, _, k in shapes], [draw((k, n), dtype, 1) for _, n, k in shapes]


def exact(a, b):
    wide = complex if a[0].dtype.kind == "c" else float
    return [x.astype(wide) @ np.asarray(y).astype(wide) for x, y in zip(a, b, strict=True)]


def assert_all_equal(results, wanted):
    for index, (result, other) in enumerate(zip(results, wanted, strict=True)):
        np.testing.assert_array_equal(result, other, f"problem {index}")


def check_layouts(shapes, dtypes, layouts, target, at_end=True, **options):
    """Each problem takes the next three layouts. Nothing but the results may change."""
    layouts, memories, matrices = itertools.cycle(layouts), [], []
    for m, n, k in shapes:
        for size, dtype in zip(((m, k), (k, n), (m, n)), dtypes, strict=True):
            memory, (view,) = laid_out((1, *size), dtype, next(layouts), at_end)
            memories.append(memory)
            matrices.append(view)
    a, b, c = (matrices[index::3] for index in range(3))
    for x in a + b:
        x[...] = narrow_numbers(x.shape, x.dtype)
    before = [memory.tobytes() for memory in memories]
    poison_scratch()
    assert sg.grouped_matmul(a, b, out=c, target=target, **options) is c
    assert_all_equal(c, [x * options.get("alpha", 1) for x in exact(a, b)])
    for x in c:
        x[...] = poison(x.dtype)
    assert [memory.tobytes() for memory in memories] == before


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_exact_for_every_storage_order(dtype, target):
    if target != "llvm" and dtype not in FLOATS:
        with pytest.warns(sg.UnusedLibraryWarning, match=f"no {dtype} product"):
            check_layouts(SHAPES, [dtype] * 3, ["c"], target)
        return
    for index, layouts in enumerate(itertools.product(("c", "transposed"), repeat=3)):
        check_layouts(SHAPES, [dtype] * 3, layouts, target, at_end=index % 3 > 0, alpha=1 + index % 2)
    chosen = sg.explain(sg.grouped_matmul, *operands(SHAPES, dtype), target=target).nodes[0].chosen
    assert STAND_IN or chosen == f"grouped_matmul.{target.rpartition('=')[2]}"


sizes = st.one_of(st.integers(0, 9), st.integers(1, 40), st.integers(1, 200))


@pytest.mark.filterwarnings("ignore::stratagemm.UnusedLibraryWarning")
@pytest.mark.parametrize("target", TARGETS)
@settings(max_examples=60)
@given(
    shapes=st.lists(st.tuples(sizes, sizes, sizes), min_size=1, max_size=5),
    dtypes=st.sampled_from(
        ["f4 f4 f4", "c8 c8 c8", "bfloat16 bfloat16 f4", "f2 f2 f8", "u1 i1 i4", "f8 f4 f8"]
    ),
    layouts=st.lists(st.sampled_from(list(LAYOUTS)), min_size=1, max_size=7),
    threads=st.integers(1, 5),
    at_end=st.booleans(),
)
def test_random_groups(target, shapes, dtypes, layouts, threads, at_end):
    sg.set_num_threads(threads)
    check_layouts(shapes, dtypes.split(), layouts, target, at_end)


def test_every_edge_of_the_small_tiles():
    check_layouts(list(itertools.product(range(1, 10), range(1, 67), (1, 5))), ["f4"] * 3, ["padded"], "llvm")


def test_other_instruction_sets(shaped_for):
    check_layouts(SHAPES, ["f4"] * 3, ["c", "c", "c", "c", "transposed"], shaped_for)


@pytest.mark.parametrize("order", "CF")
def test_bits_do_not_depend_on_threads(order):
    a, b = operands([*SHAPES, (4, 2000, 300), (2000, 2, 300), (25, 300, 2100)], "f4", normals)
    b, results = [np.asarray(x, order=order) for x in b], set()
    for threads in (1, 2, 3, 8):
        sg.set_num_threads(threads)
        results.add(b"".join(x.tobytes() for x in sg.grouped_matmul(a, b, epilogue=sg.tanh)))
    assert len(results) == 1


@pytest.mark.cpu_only
def test_new_sizes_and_factors_cause_no_compile(monkeypatch):
    def run(seed):
        shapes = np.random.default_rng(seed).integers(1, 200, (seed + 1, 3)).tolist()
        sg.grouped_matmul(*operands(shapes), alpha=seed + 2, epilogue=lambda y: sg.relu(y) + seed / 3)
        rows, n, k = shapes[0]
        sg.segment_matmul(np.ones((rows, k)), np.ones((2, k, n)), [0, rows // 2, rows])

    run(1)
    monkeypatch.setattr(machine, "object_code", None)
    for seed in range(2, 9):
        run(seed)


@pytest.mark.parametrize("target", TARGETS)
def test_each_problem_has_its_own_flags_factors_and_post_ops(target):
    shapes = [(5, 6, 7), (40, 600, 9), (500, 3, 4), (6, 6, 0), (2, 9, 3)]
    (a, b), c = operands(shapes), [integers((m, n), "f4", 2) for m, n, _ in shapes]
    bias, rows, whole = integers((600,), "bfloat16"), integers((500, 1), "i1"), integers((6, 6), "f4").T
    products, flips = exact(a, b), [True, False, True, False, False]
    wanted = [
        2 * products[0],
        np.maximum(products[1] + c[1] + bias.astype("f4"), 0),
        3 * c[2] * rows + 0.5,
        whole + c[3] * 0,
        -products[4] - c[4] + 1,
    ]
    a[2][0], c[0][0] = np.nan, np.nan  # their factors are 0
    captured = np.ones(9, "f4")
    sg.grouped_matmul(
        [x.T.copy() if flip else x for x, flip in zip(a, flips, strict=True)],
        [x.T.copy() for x in b],
        transpose_a=flips,
        transpose_b=True,
        alpha=np.array([2, 1, 0, 1, -1]),
        beta=[0, 1, 3, 0, -1],
        epilogue=[
            None,
            lambda y, x: sg.relu(y + x),
            lambda y, x, z: y * x + z,
            lambda y, x: x,
            lambda y: y + captured,
        ],
        extras=[None, bias, (rows, 0.5), whole, ()],
        out=c,
        target=target,
    )
    assert_all_equal(c, wanted)


def test_an_epilogue_sees_the_present_values_of_what_it_captures():
    bias, a = np.zeros(2, "f4"), [np.ones((2, 2), "f4")]

    def epilogue(y):
        return y + bias

    for value in (1, 2):
        bias[:] = value
        assert (sg.grouped_matmul(a, a, epilogue=epilogue)[0] == 2 + value).all()


def test_integer_results():
    a, b = [np.full((2, 4099), 255, "u1")], [np.full((4099, 2), 127, "i1")]
    out, total = [np.ones((2, 2), "i4")], 255 * 127 * 4099
    assert (sg.grouped_matmul(a, b, alpha=3, beta=-2, out=out)[0] == 3 * total - 2).all()
    assert (sg.grouped_matmul(a, b, alpha=100, out=out)[0] == 2**31 - 1).all()
    assert (sg.grouped_matmul(a, b, alpha=0.5, out=out)[0] == round(total / 2)).all()
    ties = sg.grouped_matmul(
        [np.array([[1], [3], [5], [-7], [127]], "i1")],
        [np.ones((1, 1), "i1")],
        epilogue=lambda y: y * 2.5,
        out_dtype="u1",
    )
    assert ties[0].ravel().tolist() == [2, 8, 12, 0, 255]


@pytest.mark.parametrize("dtype", ["f4", "c16", "bfloat16", "i1"])
def test_packed_weights_alone_and_among_others(dtype):
    a, b = operands(SHAPES, dtype)
    for weights in ([sg.pack(x) for x in b], [sg.pack(x) if index % 2 else x for index, x in enumerate(b)]):
        assert_all_equal(
            sg.grouped_matmul(a, weights, out_dtype="c16" if dtype == "c16" else "f4"), exact(a, b)
        )
    report = sg.explain(sg.grouped_matmul, a, weights, target="llvm -libs=cblas")
    assert "packed for generated kernels" in str(report)


def test_results_may_interleave_or_overlap_operands_but_not_each_other():
    a, b = operands([(50, 50, 50)] * 3)
    wanted, whole = exact(a, b), np.empty((50, 150), "f4")
    for out in ([whole[:, index::3] for index in range(3)], np.split(whole, 3, 1)):
        for _ in range(2):
            assert_all_equal(sg.grouped_matmul(a, b, out=out), wanted)
    assert_all_equal(sg.grouped_matmul(a, b, out=[a[0], b[2], b[1].T]), wanted)
    whole[...] = 7
    for out in ([whole[:, :50]] * 3, [whole[:, :50], whole[:, 100:], whole[:, 49:99]]):
        with pytest.raises(sg.ArgumentError, match="share memory"):
            sg.grouped_matmul(a, b, out=out)
    assert (whole == 7).all()


def test_arrays_that_need_converting():
    a, b = operands([(3, 4, 5)] * 4, "i8")
    wanted, shifted = exact(a, b), np.zeros(8 * 15 + 1, "u1")[1:].view("i8").reshape(3, 5)
    shifted[...] = a[2]
    out = [np.empty((3, 4), dtype) for dtype in ("i8", ">i8", np.longlong, "i8")]
    sg.grouped_matmul(
        [a[0].tolist(), a[1].astype(">i8"), shifted, a[3].astype(np.longlong)], tuple(b), out=out
    )
    assert_all_equal(out, wanted)
    assert sg.grouped_matmul([], []) == []


X = np.ones((3, 3), "f4")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"b": [X]}, "2 problems, but b has 1"),
        ({"alpha": [1, 2, 3]}, "alpha has 3"),
        ({"a": X}, "must be a list"),
        ({"a": [X, X[0]]}, r"problem 1 of \[3\] x \[3,3\]: both must be matrices"),
        ({"a": [X, X[:, :2]]}, "problem 1.*summed sizes"),
        ({"a": [X, X[:2]]}, r"problem 1: the result is \[2,3\]"),
        ({"a": [X, X.astype(float)]}, "problem 1: a is float64"),
        ({"a": [X, None]}, r"dtype|matrices"),
        ({"out": [X.copy(), np.broadcast_to(X, (3, 3))]}, r"out\[1\] is read-only"),
        ({"out_dtype": "f8"}, "out must be float64"),
        ({"transpose_a": "t"}, "True or False"),
        ({"alpha": "2"}, "numbers"),
        ({"alpha": 1j}, "complex"),
        ({"beta": 1, "out": None}, "beta"),
        ({"epilogue": sg.softmax}, "only pointwise"),
        ({"epilogue": lambda y: 1}, "must return a tensor"),
        ({"epilogue": lambda y: y + np.ones(5)}, "does not broadcast"),
        ({"epilogue": sg.add, "extras": [X[0], X[0, :2]]}, r"problem 1: an extra of \[2\]"),
        ({"extras": [X, X]}, "for an epilogue"),
        ({"alpha": [1, X]}, "numbers"),
        ({"out": [X.astype(">f4")] * 2}, "share memory"),
        ({"a_zero_point": 1}, "int8 and uint8"),
        ({"b": [sg.pack(X)] * 2, "transpose_b": True}, "cannot be transposed"),
    ],
)
@pytest.mark.cpu_only
def test_bad_arguments_are_refused_before_anything_is_written(options, message):
    out = [X * 7, X * 7]
    with pytest.raises(sg.Error, match=message):
        sg.grouped_matmul(**{"a": [X, X], "b": [X, X], "out": out} | options)
    assert (np.array(out) == 7).all()


def test_one_problems_fraction_leaves_the_others_exact():
    a, b = [np.array([[2**60 + 1]])] * 2, [np.array([[1]])] * 2
    assert sg.grouped_matmul(a, b, alpha=[2, 0.5])[0].item() == 2**61 + 2


def test_explaining_runs_and_allocates_nothing(monkeypatch):
    monkeypatch.setattr(machine, "LoadedCode", None)
    huge = np.broadcast_to(np.uint8(1), (2**22, 8))
    assert sg.explain(sg.grouped_matmul, [huge], [huge.T], a_zero_point=1, b_zero_point=1).nodes


def test_a_dropped_epilogue_takes_its_traces_with_it():
    epilogue = sg.jit(lambda y: y + X)
    sg.grouped_matmul([X], [X], epilogue=epilogue)
    gone, epilogue = weakref.ref(epilogue), None
    gc.collect()
    assert gone() is None


def test_many_threads_at_once():
    def work(seed):
        a, b = operands([(20 + seed, 30, 40)] * 9)
        out = [np.empty((20 + seed, 30), "f4") for _ in a]
        right[seed] = all(np.array_equal(sg.grouped_matmul(a, b, out=out), exact(a, b)) for _ in range(200))

    right, threads = {}, [threading.Thread(target=work, args=(seed,)) for seed in range(6)]
    for method in ("start", "join"):
        for thread in threads:
            getattr(thread, method)()
    assert right == dict.fromkeys(range(6), True)


@pytest.mark.parametrize("target", TARGETS)
def test_in_a_graph_the_members_run_as_one_step_with_their_epilogues(target):
    a, b = operands(SHAPES)

    def layer(*xs):
        ys = sg.grouped_matmul(xs[: len(a)], [*xs[len(a) :], *b[7:]], alpha=2, epilogue=sg.relu)
        again = sg.grouped_matmul([ys[0]], [ys[0]], transpose_b=True)
        return (*(y + 1 for y in ys[1:]), *again)

    graph = traced(layer, *a, *b[:7], names={500: "rows"} if target == "llvm" else {})
    first, *others = (np.maximum(2 * x, 0) for x in exact(a, b))
    module = sg.compile(graph, target)
    assert_all_equal(module(*a, *b[:7]), [*(x + 1 for x in others), first @ first.T])
    if not STAND_IN:  # on a GPU only members with the same kernel share a step
        assert {step[0] for step in steps(graph, target)} == {"grouped_matmul"}
        assert "12 grouped products run as one step" in str(module.explain())


def segments(x, w, offsets):
    result = np.zeros((len(x), w.shape[2]))
    for weights, start, end in zip(w, offsets, offsets[1:], strict=False):
        result[start:end] = x[start:end].astype(float) @ weights.astype(float)
    return result


@pytest.mark.parametrize("target", TARGETS)
def test_segments_with_empty_groups_leave_no_row_unwritten(target):
    x, w, bias = integers((2822, 40), "f4"), integers((5, 40, 50), "f4"), integers((50,), "f4")
    graph = sg.Graph()
    rows = sg.segment_matmul(graph.input("x", ("rows", 40)), w, graph.input("offsets", (6,), "i4"))
    graph.output("y", rows + bias)
    module = sg.compile(graph, target)
    assert steps(graph, target) == [("segment_matmul", "add")]
    for offsets in (
        np.cumsum([0, 162, 0, 2577, 0, 83], dtype="i4"),
        np.array([3, 4, 4, 9, 60, 100], "i4"),
        np.zeros(6, "i4"),
    ):
        out = np.full((2822, 50), np.nan, "f4")
        np.testing.assert_array_equal(module(x, offsets, out=out), segments(x, w, offsets) + bias)
        sg.segment_matmul(x, w, offsets.astype("u8"), out=out, target=target)
        np.testing.assert_array_equal(out, segments(x, w, offsets))


def test_segments_with_weights_in_each_form():
    x, q, offsets = integers((90, 70), "bfloat16"), narrow_numbers((3, 70, 37), "int4"), [0, 1, 10, 90]
    shared = np.broadcast_to(q[1].astype("f4"), q.shape)
    for w in (sg.pack_int4(q, 2, group_size=32), sg.pack(q.astype("bfloat16")), q.astype("f2")[::-1], shared):
        np.testing.assert_array_equal(
            sg.segment_matmul(x, w, offsets, out_dtype="f4"), segments(x, np.asarray(w), offsets)
        )
    assert not sg.segment_matmul(x, shared[:0], [5]).any()


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([0, 3, 2], r"offsets\[2\] is less than"),
        ([0, 5, 5], r"offsets\[1\] is past the 4 rows"),
        ([-1, 2, 4], r"offsets\[0\] is negative"),
        (np.array([0, 2, 2**63], "u8"), r"offsets\[2\] is past"),
        ([0, 4], "one more offset"),
        ([0.0, 1, 4], "integers"),
    ],
)
def test_bad_offsets(offsets, message):
    out = np.full((4, 2), 7.0)
    with pytest.raises(sg.Error, match=message):
        sg.segment_matmul(np.ones((4, 3)), np.ones((2, 3, 2)), offsets, out=out)
    assert (out == 7).all()


@needs_mkl
def test_mkl_gets_the_whole_group_in_one_call():
    code = "sg.grouped_matmul(*[[np.ones((n, n), 'f4') for n in (3, 40, 5)]] * 2, target='llvm -libs=mkl')"
    assert python(code, MKL_VERBOSE=1).count("SGEMM_BATCH") == 1
