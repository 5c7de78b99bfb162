"""The BLAS routines, in every form, against loops over NumPy."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    FLOATS,
    HAS_MKL,
    LAYOUTS,
    STAND_IN,
    TARGETS,
    integers,
    laid_out,
    narrow_numbers,
    needs_mkl,
    normals,
    poison_scratch,
    python,
    traced,
)

import stratagemm as sg
from stratagemm import blas
from stratagemm.lowering.planning import tiering

pytestmark = pytest.mark.filterwarnings("ignore::stratagemm.UnusedLibraryWarning")

TRANS, UPLO, SIDE = "ntc", ("lower", "upper"), ("left", "right")
FLAGS = {
    "gemm_batch": {"trans_a": TRANS, "trans_b": TRANS},
    "gemv_batch": {"trans": TRANS},
    "syrk_batch": {"uplo": UPLO, "trans": TRANS},
    "gemmt": {"uplo": UPLO, "trans_a": TRANS, "trans_b": TRANS},
    "trsm_batch": {"side": SIDE, "uplo": UPLO, "trans": TRANS, "unit_diagonal": (False, True)},
    "dgmm_batch": {"side": SIDE},
    "axpy_batch": {},
    "axpby": {},
    "copy_batch": {},
}
FACTORS = [(1, 0), (2, -3), (-1, 1), (0, 2), (2, 0), (0, 0), (1, 1)]
IN_CBLAS = ("gemm_batch", "gemv_batch", "syrk_batch", "trsm_batch", "axpy_batch", "copy_batch")


def every_flag(name):
    return [
        dict(zip(FLAGS[name], values, strict=True)) for values in itertools.product(*FLAGS[name].values())
    ]


def op(x, trans):
    """It is its own inverse."""
    return x if trans == "n" else x.mT if trans == "t" else x.mT.conj()


def problem(name, batch, sizes, dtype, flags, factors):
    """The arguments, the options and the output's new value. NaN lies in all that must not be read."""
    (m, n, k), (alpha, beta), seeds = sizes, factors, itertools.count()
    alpha *= 1 + 1j if "complex" in dtype and alpha == 2 else 1

    def draw(*shape):
        return integers((batch, *shape), dtype, next(seeds))

    kept, options = True, {"alpha": alpha, "beta": beta}
    if name in ("gemm_batch", "gemmt", "syrk_batch"):
        a, b = draw(m, k), draw(k, n if name == "gemm_batch" else m)
        inputs = [op(a, flags.get("trans_a", "n")), op(b, flags.get("trans_b", "n"))]
        if name == "syrk_batch":
            inputs, b = [a if flags["trans"] == "n" else a.mT], a.mT
        new = a @ b
        kept = name == "gemm_batch" or np.tri(m, dtype=bool).transpose(
            (0, 1) if flags["uplo"] == "lower" else (1, 0)
        )
    elif name == "gemv_batch":
        a, x = draw(m, k), draw(k)
        inputs, new = [op(a, flags["trans"]), x], (a @ x[..., None])[..., 0]
    elif name == "trsm_batch":
        new, size = draw(m, n), m if flags["side"] == "left" else n
        held = np.tri(size, k=-1, dtype=bool).transpose((0, 1) if flags["uplo"] == "lower" else (1, 0))
        diagonal = 1 if flags["unit_diagonal"] else 2.0 ** (draw(size, size).real % 3)
        a = (held * draw(size, size) + np.eye(size) * diagonal).astype(dtype)
        old = op(a, flags["trans"]) @ new if flags["side"] == "left" else new @ op(a, flags["trans"])
        a[:, ~(held | np.eye(size, dtype=bool) & (not flags["unit_diagonal"]))] = np.nan
        return (
            [a * (1 if alpha else np.nan), old * (1 if alpha else np.nan)],
            flags | {"alpha": alpha},
            alpha * new,
        )
    elif name == "dgmm_batch":
        a, x = draw(m, n), draw(m if flags["side"] == "left" else n)
        inputs, new, options, (alpha, beta) = (
            [a, x],
            a * (x[..., None] if flags["side"] == "left" else x[:, None]),
            {},
            (1, 0),
        )
    else:
        inputs = [new := draw(m)]
        alpha, beta = {"axpy_batch": (alpha, 1), "axpby": (alpha, beta), "copy_batch": (1, 0)}[name]
        options = {"axpy_batch": {"alpha": alpha}, "axpby": options, "copy_batch": {}}[name]
    old = draw(*new.shape[1:])
    expected = np.where(kept, alpha * new + beta * old, np.nan)
    old = np.where(kept & (beta != 0), old, np.nan).astype(dtype)
    return [*(x if alpha else x * np.nan for x in inputs), old], flags | options, expected


def check(name, batch, sizes, dtype, flags, factors, target, layouts=("c",), form="strided"):
    arrays, options, expected = problem(name, batch, sizes, dtype, flags, factors)
    memories, placed = [], []
    for array, layout in zip(arrays, itertools.cycle(layouts), strict=False):
        memory, view = laid_out(
            array.shape if array.ndim == 3 else (batch, 1, array.shape[1]), dtype, layout, sum(sizes) % 2
        )
        placed.append(view if array.ndim == 3 else view[:, 0])
        placed[-1][...] = array
        memories.append(memory)
    before, routine = [memory.tobytes() for memory in memories], getattr(blas, name)
    poison_scratch()
    if form == "graph":
        result = sg.compile(traced(lambda *values: routine(*values, **options), *placed), target)(*placed)
    else:
        given = placed if form == "strided" else [list(array) for array in placed]
        assert routine(*given, **options, target=target) is given[-1]
        result, placed[-1][...] = placed[-1].copy(), arrays[-1]
    np.testing.assert_array_equal(result, expected, f"{sizes} {options} {layouts} {form}")
    assert [memory.tobytes() for memory in memories] == before


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", FLAGS)
def test_every_flag_and_storage_order(name, dtype, target):
    orders = itertools.cycle(itertools.product(("c", "transposed"), repeat=3))
    sizes, factors = itertools.cycle([(3, 2, 5), (13, 21, 9), (37, 9, 40)]), itertools.cycle(FACTORS)
    cases = every_flag(name)
    for flags in cases * (1 + 16 // len(cases)):
        check(name, 5, next(sizes), dtype, flags, next(factors), target, next(orders))
    arrays, options, _ = problem(name, 5, (3, 3, 3), dtype, cases[0], (2, 1))
    provider = target.rpartition("=")[2] if "cblas" not in target or name in IN_CBLAS else "llvm"
    report = sg.explain(getattr(blas, name), *arrays, **options, target=target)
    assert STAND_IN or provider in [
        node.chosen.split(".")[1] for node in report.nodes if node.op in (name, "batch_matmul")
    ]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", FLAGS)
def test_every_flag_in_the_group_form(name, target):
    cases = every_flag(name) * 2
    sizes = itertools.cycle([(3, 2, 5), (0, 2, 2), (13, 21, 9), (4, 4, 0), (130, 150, 40)])
    made = [
        problem(name, 1, size, "complex64", flags, factors)
        for flags, size, factors in zip(cases, sizes, itertools.cycle(FACTORS), strict=False)
    ]
    lists = [[array[0] for array in each] for each in zip(*(arrays for arrays, _, _ in made), strict=True)]
    getattr(blas, name)(
        *lists, **{key: [options[key] for _, options, _ in made] for key in made[0][1]}, target=target
    )
    for result, (_, options, expected) in zip(lists[-1], made, strict=True):
        np.testing.assert_array_equal(result, expected[0], str(options))


sides = st.one_of(st.integers(0, 4), st.integers(1, 18), st.integers(1, 90))


@pytest.mark.parametrize("name", FLAGS)
@settings(max_examples=40)
@given(
    data=st.data(),
    sizes=st.tuples(sides, sides, sides),
    batch=st.sampled_from([1, 2, 19]),
    threads=st.integers(1, 4),
)
def test_random_problems(name, data, sizes, batch, threads):
    sg.set_num_threads(threads)
    dtype, flags, factors, target, form = (
        data.draw(st.sampled_from(choices))
        for choices in (
            FLOATS,
            every_flag(name),
            FACTORS,
            ["llvm", "llvm", "llvm -libs=cblas", *["llvm -libs=mkl"] * HAS_MKL],
            ["graph", "strided", "lists"],
        )
    )
    layouts = data.draw(st.lists(st.sampled_from(list(LAYOUTS)), min_size=1, max_size=3))
    check(name, batch, sizes, dtype, flags, factors, target, layouts, form)


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("name", FLAGS)
def test_in_place_on_exact_kernels(name, dtype, monkeypatch):
    monkeypatch.setattr(tiering, "COMPILE", 1)
    cases = itertools.cycle(every_flag(name)[::-1])
    for size, layout in zip((1, 3, 8, 11, 32), itertools.cycle(("c", "transposed")), strict=False):
        check(name, 11, (size,) * 3, dtype, next(cases), (2, -3), "llvm", ("c", layout))


@pytest.mark.parametrize("form", ["strided", "lists"])
@pytest.mark.parametrize("name", ["gemm_batch", "syrk_batch", "gemmt", "trsm_batch"])
def test_large_problems_on_several_threads(name, form):
    sg.set_num_threads(3)
    for flags, sizes in zip(
        every_flag(name)[::5], [(600, 550, 30), (90, 70, 2100), (5, 900, 300), (1100, 3, 9)], strict=False
    ):
        check(name, 1, sizes, "float64", flags, (2, -3), "llvm", form=form)


@pytest.mark.parametrize("name", ["syrk_batch", "trsm_batch"])
def test_other_instruction_sets(name, shaped_for):
    for flags, sizes in zip(every_flag(name)[::3], [(3, 2, 5), (21, 70, 9)], strict=False):
        check(name, 19, sizes, "float32", flags, (2, -3), shaped_for)


def test_a_solve_has_a_small_residual():
    a, b = (
        np.tril(normals((3, 200, 200), "complex64")) + 20 * np.eye(200, dtype="f4"),
        normals((3, 200, 30), "complex64"),
    )
    assert abs(a.astype(complex) @ blas.trsm_batch(a, b.copy()) - b).max() < 2e-5


@pytest.mark.parametrize("target", TARGETS)
def test_outputs_that_are_left_out_and_operands_that_are_shared(target):
    a, x, shared = integers((4, 3, 5), "f4"), integers((4, 5), "f4"), integers((5, 3), "f8")
    for form in (lambda x: x, list):
        np.testing.assert_array_equal(blas.syrk_batch(form(a), uplo="U", target=target), np.triu(a @ a.mT))
        np.testing.assert_array_equal(
            blas.gemv_batch(form(a), form(x), alpha=2, target=target), 2 * np.einsum("bij,bj->bi", a, x)
        )
        np.testing.assert_array_equal(
            blas.dgmm_batch(form(a), form(x), side="right", target=target), a * x[:, None]
        )
    np.testing.assert_array_equal(blas.gemmt(a, shared, target=target), np.tril(a @ shared), strict=True)
    np.testing.assert_array_equal(
        blas.gemm_batch(a[0], shared, np.ones((2, 3, 3)), beta=1, target=target), [a[0] @ shared + 1] * 2
    )
    np.testing.assert_array_equal(blas.trsm_batch(2 * np.eye(3, dtype="f4"), a.copy(), target=target), a / 2)
    np.testing.assert_array_equal(blas.axpy_batch(x[0], x.copy(), target=target), x + x[0])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_halves(half, target):
    a, c = integers((3, 9, 9), half), integers((3, 9, 9), half, 1)
    expected = 0.5 * a.astype("f4") @ a.astype("f4") + c.astype("f4")
    for out in (c.copy(), c.astype("f4"), list(c.copy())):
        operand = list(a) if type(out) is list else a
        blas.gemm_batch(operand, operand, out, alpha=0.5, beta=1, target=target)
        np.testing.assert_array_equal(out, expected.astype(out[0].dtype))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("types", list(itertools.product(("int8", "uint8"), repeat=2)))
def test_gemm_bias(types, target):
    a, b, old = (
        narrow_numbers((2, 9, 3001), types[0]),
        narrow_numbers((2, 3001, 21), types[1]),
        integers((2, 9, 21), "i4"),
    )
    product = (a.astype(int) - 100) @ (b.astype(int) + 7)
    for offset, alpha, beta in (
        (5, 1, 0),
        (integers((9, 1), "i4"), 3, -2),
        (integers((21,), "i8"), 0.3, 1.5),
    ):
        options = {
            "alpha": alpha,
            "beta": beta,
            "a_offset": 100,
            "b_offset": -7,
            "c_offset": offset,
            "target": target,
        }
        expected = np.rint(alpha * product + beta * old + offset)
        np.testing.assert_array_equal(blas.gemm_bias(a, b, old.copy(), **options), expected)
        np.testing.assert_array_equal(blas.gemm_bias(list(a), list(b), list(old.copy()), **options), expected)


@pytest.mark.parametrize("target", TARGETS)
def test_an_output_may_be_an_operand_too(target):
    for size, form in itertools.product((4, 50), (lambda x: x, list)):
        a = integers((3, size, size), "f8")
        square, same = a @ a, form(a.copy())
        np.testing.assert_array_equal(blas.gemm_batch(same, same, same, beta=1, target=target), square + a)
        same = form(a.copy())
        np.testing.assert_array_equal(
            blas.syrk_batch(same, same, target=target), np.tril(a @ a.mT) + np.triu(a, 1)
        )
        rows = a[0].copy()
        blas.axpy_batch(form(rows[:-1]), form(rows[1:]), target=target)
        np.testing.assert_array_equal(rows[1:], a[0, 1:] + a[0, :-1])


def test_constants_are_folded_and_old_values_are_left_alone_in_a_graph():
    a, b = np.tril(integers((3, 3), "f8"), -1) + np.eye(3), integers((3, 2), "f8")

    def function(x):
        solved = blas.trsm_batch(x.graph.constant(a), a @ b, alpha=2)
        return solved, blas.syrk_batch(solved, x, beta=1, uplo="upper"), x + 0, blas.syrk_batch(solved)

    results = sg.compile(traced(function, a))(a)
    for result, expected in zip(
        results, (2 * b, a + np.triu(4 * b @ b.T), a, np.tril(4 * b @ b.T)), strict=True
    ):
        np.testing.assert_array_equal(result, expected)


A, V = np.ones((2, 3, 3), "f4"), np.ones((2, 3), "f4")


@pytest.mark.parametrize("target", ["llvm", "llvm -libs=cblas"])
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c, **t: blas.gemm_batch(A, A, c, trans_a="x", **t), "trans_a must be 'n' or 't' or 'c'"),
        (lambda c, **t: blas.gemm_batch(A, A[:, :2], c, **t), "summed sizes"),
        (lambda c, **t: blas.gemm_batch(A[:, :1], A, c, **t), r"the result is \[2,1,3\]"),
        (lambda c, **t: blas.gemm_batch(A, A, c[:1], **t), "sizes must be equal"),
        (lambda c, **t: blas.gemm_batch(A.astype(float), A, c, **t), "cannot hold"),
        (lambda c, **t: blas.gemm_batch(A, A, c, alpha=1j, **t), "complex"),
        (lambda c, **t: blas.gemm_batch(A, A, c, alpha=[1, 2], **t), "must each be a number"),
        (lambda c, **t: blas.gemm_batch(A, A, beta=1, **t), "no output is given"),
        (lambda c, **t: blas.gemm_batch(A, A, list(c), **t), "must be an array"),
        (lambda c, **t: blas.gemm_batch(list(A), list(A), list(c)[:1], **t), "2 problems, but c has 1"),
        (lambda c, **t: blas.gemm_batch(list(A), A, list(c), **t), "b must be one too"),
        (lambda c, **t: blas.gemm_batch(list(A), list(A), [c[0], c[0]], **t), "share memory"),
        (
            lambda c, **t: blas.gemm_batch(A, A, np.lib.stride_tricks.as_strided(c, strides=(4, 12, 4)), **t),
            "share memory",
        ),
        (lambda c, **t: blas.syrk_batch(list(A), list(c), uplo=["lower", "both"], **t), "uplo must be"),
        (lambda c, **t: blas.syrk_batch(list(A), [c[0], c[0].T], **t), "share memory"),
        (lambda c, **t: blas.syrk_batch(A.astype(int), **t), "takes float32"),
        (lambda c, **t: blas.gemmt([A[0], A[0, :2]], list(A), list(c), **t), "problem 1.*square"),
        (lambda c, **t: blas.trsm_batch(A[:, :2], c, **t), "square"),
        (lambda c, **t: blas.trsm_batch([A[0], A[0, :2, :2]], list(c), **t), "problem 1.*fit b's rows"),
        (lambda c, **t: blas.trsm_batch(A, c, unit_diagonal="no", **t), "True or False"),
        (lambda c, **t: blas.trsm_batch(list(A), [c[0], c[0]], **t), "share memory"),
        (lambda c, **t: blas.trsm_batch(A, None, **t), "None"),
        (lambda c, **t: blas.gemv_batch(list(A), list(A), list(c[0, :2]), **t), r"x\[0\] must be a vector"),
        (lambda c, **t: blas.dgmm_batch(list(A), [V[0], V[0, :1]], list(c), **t), "problem 1.*fit a's rows"),
        (lambda c, **t: blas.axpy_batch(V[:, :1], c[0, :2], **t), "sizes must be equal"),
        (lambda c, **t: blas.axpy_batch(list(V), [c[0, 0], c[0, :, 0]], **t), "share memory"),
        (lambda c, **t: blas.copy_batch(list(V), [c[0, 0], np.broadcast_to(V[0], 3)], **t), "read-only"),
        (lambda c, **t: blas.gemm_bias(A, A, **t), "int8 and uint8"),
    ],
)
@pytest.mark.cpu_only
def test_bad_arguments_are_refused_before_anything_is_written(call, message, target):
    c = A * 7
    with pytest.raises(sg.Error, match=message):
        call(c, target=target)
    assert (c == 7).all()


@needs_mkl
def test_mkl_gets_each_stack_in_one_call():
    code = """
        a, v = np.ones((2, 9, 3, 3)), np.ones((2, 9, 3))
        for name, arrays in (("gemv", (a[0], *v)), ("syrk", a), ("trsm", a), ("dgmm", (a[0], v[0]))):
            getattr(sg.blas, name + "_batch")(*arrays, target="llvm -libs=mkl")
    """
    assert python(code, MKL_VERBOSE=1).count("_BATCH_STRIDED") == 4


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("alpha", "k"), [(0, 2), (1, 0)])
def test_a_triangle_with_nothing_to_sum_keeps_its_old_value_for_later_ops(alpha, k, target):
    a, c = integers((3, 2, k), "f8"), integers((3, 2, 2), "f8")
    graph = traced(lambda a, c: sg.blas.syrk_batch(a, c, alpha=alpha, beta=1) + 1, a, c)
    np.testing.assert_array_equal(sg.compile(graph, target)(a, c), c + 1)


def test_a_refused_flag_does_not_spoil_an_equal_good_one():
    with pytest.raises(sg.ArgumentError):
        sg.blas.trsm_batch(np.ones((2, 2)), np.ones((2, 2)), unit_diagonal=1.0)
    assert sg.blas.trsm_batch(np.ones((2, 2)), np.ones((2, 2)), unit_diagonal=True)[1, 0] == 0


def test_values_at_the_edges():
    y, tiny, one = np.ones(1, complex), np.full((1, 1), 1e-40, "c8"), np.ones((1, 1), "i1")
    assert sg.blas.axpy_batch([np.array([complex(np.inf, 1)])], [y])[0] == complex(np.inf, 1)
    if "cublas" not in (STAND_IN or ""):  # its own complex division overflows here
        np.testing.assert_allclose(sg.blas.trsm_batch(tiny, tiny.copy()), 1, 1e-6)
    assert sg.blas.gemm_bias(one, one, alpha=2 + 0j) == 2
    with pytest.raises(sg.ArgumentError, match="c_offset must fit"):
        sg.blas.gemm_bias(one, one, c_offset=2**40)


def test_a_list_with_one_graph_value_writes_nothing():
    a, c = np.ones((2, 2)), np.zeros((2, 2))
    sg.blas.syrk_batch([a, a], [c, sg.Graph().input("c", (2, 2), "f8")])
    assert not c.any()
