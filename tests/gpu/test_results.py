"""Results on a GPU: a real one where there is one, and otherwise the simulator."""

import itertools

import numpy as np
import pytest
from gpu_support import CUBLAS, SHORT, TENSOR, multiplies
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    DTYPES,
    FLOATS,
    LAYOUTS,
    assert_close,
    integers,
    narrow_numbers,
    normals,
    on_gpu,
    reference,
    traced,
)

import stratagemm as sg
from stratagemm.graph import reference as graphs
from stratagemm.strategy import table

pytestmark = [
    pytest.mark.usefixtures("any_gpu"),
    pytest.mark.filterwarnings("ignore::stratagemm.UnusedLibraryWarning"),
]
ROWS = [row.name for row in table.rows("cuda") if row.op == "batch_matmul"]


@pytest.mark.parametrize("name", ROWS)
def test_every_row_in_every_dtype(name):
    served = [
        dtype
        for dtype in (*DTYPES, *SHORT)
        if any([multiplies(name, sizes, dtype) for sizes in ((3, 5, 7, 9), (2, 3, 4, 70))])  # noqa: C419
    ]
    expected = {TENSOR: SHORT, "batch_matmul.cublas": (*FLOATS, *SHORT[:2])}.get(name, (*DTYPES, *SHORT))
    assert served == list(expected)


@pytest.mark.parametrize("name", ROWS)
def test_every_row_in_every_layout(name):
    dtype, sizes = ("float16", (2, 8, 24, 16)) if name == TENSOR else ("float32", (2, 4, 7, 9))
    layouts = {tuple(x if i == place else "c" for i in range(3)) for x in LAYOUTS for place in range(3)}
    for each in sorted(layouts | set(itertools.product(("c", "transposed"), repeat=3))):
        addressable = set(each) <= {"c", "transposed", "padded", "heads"}
        assert multiplies(name, sizes, dtype, each) == (addressable or "cublas" not in name)


@pytest.mark.parametrize(
    ("name", "dtype", "sizes"),
    [
        ("small", "float32", (70, 3, 3, 3)),
        ("small", "float64", (2, 32, 32, 32)),
        ("small", "float32", (4099, 6, 12, 8)),
        ("small", "complex64", (4096, 3, 2, 6)),
        ("small", "float16", (4096, 5, 8, 24)),
        ("rows", "float32", (1, 1, 300, 33)),
        ("rows", "bfloat16", (2, 1, 30, 520)),
        ("rows", "complex64", (2, 70, 2, 100)),
        ("tiled", "float32", (1, 600, 65, 17)),
        ("tiled", "float32", (2, 129, 260, 9)),
        ("tiled", "complex128", (1, 65, 64, 33)),
        ("tensor", "float16", (1, 1100, 136, 8)),
        ("tensor", "bfloat16", (2, 129, 127, 65)),
        ("tensor", "float16", (1, 128, 128, 264)),
        ("tensor", "float8_e4m3fn", (1, 130, 16, 400)),
    ],
)
def test_both_sides_of_each_edge(name, dtype, sizes):
    for layouts in (("c", "transposed", "c"), ("transposed", "c", "c"), ("c", "c", "c")):
        out_dtype = "float32" if dtype in SHORT else None
        assert multiplies(f"batch_matmul.nvptx.{name}", sizes, dtype, layouts, out_dtype)


def test_float8_without_its_conversion_instruction():
    assert multiplies(
        TENSOR, (1, 20, 16, 48), "float8_e4m3fn", ("c", "transposed", "c"), "float16", "cuda -arch=sm_80"
    )


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.integers(1, 3), st.booleans(), st.booleans()), max_size=3),
    st.tuples(*[st.sampled_from([1, 2, 5])] * 3),
    st.tuples(st.booleans(), st.booleans(), st.booleans()),
    st.sampled_from(["cuda", CUBLAS]),
)
def test_every_transpose_and_broadcast(batch, sizes, flips, target):
    m, n, k = sizes
    shapes = [
        (*(size if kept[i] else 1 for size, *kept in batch), *sides)
        for i, sides in enumerate(((m, k), (k, n)))
    ]
    a, b = (integers(shape, "float32", seed) for seed, shape in enumerate(shapes))
    arrays = [
        x.mT.copy().mT if flip else x for x, flip in zip((a, b, np.zeros_like(a @ b)), flips, strict=True)
    ]
    a_there, b_there, c_there = map(on_gpu, arrays)
    explanation = sg.explain(sg.matmul, a_there, b_there, out=c_there, target=target)
    assert ("cublas" in explanation.nodes[0].chosen) == (target == CUBLAS)
    sg.matmul(a_there, b_there, out=c_there, target=target)
    np.testing.assert_array_equal(c_there.whole.numpy(), a @ b)


@pytest.mark.parametrize(("k", "chosen"), [(8, "batch_matmul.cublas"), (7, "batch_matmul.nvptx.small")])
def test_int8_goes_to_cublas_only_in_multiples_of_four(k, chosen):
    a, b = narrow_numbers((2, 4, k), "int8"), narrow_numbers((2, k, 12), "int8")
    assert sg.explain(sg.matmul, a, b, out_dtype="int32", target=CUBLAS).nodes[0].chosen == chosen
    np.testing.assert_array_equal(sg.matmul(a, b, out_dtype="int32", target=CUBLAS), reference(a, b))


@pytest.mark.parametrize("target", ["cuda", CUBLAS])
def test_faults_that_other_libraries_have_had(target):
    exact = np.eye(40, dtype="f4") * np.float32(1 + 2**-20)
    np.testing.assert_array_equal(sg.matmul(exact, np.eye(40, dtype="f4"), target=target), exact)
    assert not sg.matmul(np.ones((4, 0)), np.ones((0, 4)), target=target).any()
    assert sg.matmul(np.ones((0, 4, 8), int), np.ones((1, 8, 4), int), target=target).shape == (0, 4, 4)
    assert sg.matmul(np.full(2, 255, "u1"), np.full(2, 127, "i1"), out_dtype="i4", target=target) == 64770
    for dtype in ("float32", "float16"):
        a = np.ones((50, 50), dtype)
        a[7, 3] = np.nan
        assert (
            np.isnan(sg.matmul(a, np.ones_like(a), target=target)).sum(1).tolist()
            == [0] * 7 + [50] + [0] * 42
        )
    a = integers((50, 50), "f4")
    there = on_gpu(a)
    sg.matmul(there, there, out=there, target=target)
    np.testing.assert_array_equal(there.whole.numpy(), a @ a)
    odd = np.frombuffer(b"\0" + a.astype(">f4").tobytes(), ">f4", offset=1).reshape(a.shape)
    np.testing.assert_array_equal(sg.matmul(odd, a[::-1, ::2], target=target), a @ a[::-1, ::2])


def layer(ids, table, w, bias, mask):
    x = sg.layer_norm(sg.take(table, ids, 0), bias, bias)
    heads = sg.gelu(x @ w + bias).reshape(2, 9, 4, 12).transpose(0, 2, 1, 3)
    mixed = sg.attention(heads, heads, heads, mask, causal=True)
    return sg.softmax(sg.rms_norm(mixed).mean(1) * 2, 1) + 1, sg.cumsum(np.sin(x), 2).max(0)


@pytest.mark.parametrize("target", ["cuda", "cuda -libs=cublas,cudnn"])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_whole_layer_when_launched_and_when_replayed(dtype, target):
    inputs = [normals(shape, dtype, 1) / 4 for shape in ((20, 48), (48, 48), (48,))]
    inputs = [np.zeros((2, 9), int), *inputs, np.arange(9) != 4]
    graph = traced(layer, *inputs)
    module = sg.compile(graph, target)
    for seed in range(3):
        inputs[0] = integers((2, 9), int, seed)
        for result, expected in zip(module(*inputs), graphs.run(graph, *inputs), strict=True):
            assert_close(result, expected)
    inputs[0][1, 2] = 20
    with pytest.raises(sg.OutOfRangeError, match="index 20 is outside"):
        module(*inputs)


@pytest.mark.parametrize("shape", [(3, 5), (3, 70), (2, 3000), (9000, 9)])
@pytest.mark.parametrize("target", ["cuda", "cuda -libs=cudnn"])
def test_lines_of_every_length(shape, target):
    x = normals(shape, "float32")
    graph = traced(
        lambda x: (sg.softmax(x), sg.softmax(x.T, 0), sg.layer_norm(x), x.sum(0), (x > 3).max(1)), x
    )
    for result, expected in zip(sg.compile(graph, target)(x), graphs.run(graph, x), strict=True):
        assert_close(result, expected)


@pytest.mark.parametrize(
    ("dtype", "target", "chosen"),
    [("float32", "cuda", "nvptx.tiled"), ("bfloat16", "cuda", "nvptx.tensor"), ("float32", CUBLAS, "cublas")],
)
def test_groups(dtype, target, chosen):
    sizes = [(162, 8, 16), (0, 8, 16), (5, 136, 8), (3, 8, 0), (70, 16, 24)]
    a, b = [integers((m, k), dtype) for m, _, k in sizes], [integers((k, n), dtype) for _, n, k in sizes]
    old, biases = (
        [integers((m, n), "float32") for m, n, _ in sizes],
        [integers((n,), "f4") for _, n, _ in sizes],
    )
    options = {"alpha": 2, "beta": 3, "epilogue": np.add, "extras": biases, "target": target}
    explanation = sg.explain(sg.grouped_matmul, a, b, out=old, **options)
    assert {node.chosen for node in explanation.nodes if node.op == "grouped_matmul"} == {
        f"grouped_matmul.{chosen}"
    }
    assert "3 grouped products run as one step." in explanation.notes
    for place in (np.copy, on_gpu):
        out = [*map(place, old)]
        sg.grouped_matmul([*map(place, a)], b, out=out, **options)
        for x, y, c, bias, result in zip(a, b, old, biases, out, strict=True):
            expected = 2 * x.astype("f4") @ y.astype("f4") + 3 * c + bias
            np.testing.assert_array_equal(np.asarray(getattr(result, "whole", result)), expected)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_segments(dtype):
    x, w = integers((300, 16), dtype), integers((5, 16, 24), dtype)
    graph = traced(lambda *inputs: sg.segment_matmul(*inputs) + 1, x, w, np.zeros(6, "i4"))
    module = sg.compile(graph, "cuda")
    for offsets in ([0, 162, 162, 217, 217, 300], [3, 3, 10, 150, 151, 290]):
        offsets = np.array(offsets, "i4")
        np.testing.assert_array_equal(module(x, w, offsets), graphs.run(graph, x, w, offsets)[0])
    for offsets, message in (
        ([0, 9, 8, 9, 9, 9], r"offsets\[2\] is less"),
        ([0, 9, 9, 9, 9, 301], "past the 300"),
    ):
        with pytest.raises(sg.ArgumentError, match=message):
            module(x, w, np.array(offsets, "i4"))


@pytest.mark.parametrize("target", ["cuda", CUBLAS])
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_solves_and_vector_products_with_every_flag(dtype, target):
    a = integers((3, 4, 4), dtype) + 9 * np.eye(4, dtype=dtype)
    for side, uplo, trans, unit, flip in itertools.product(
        ("left", "right"), ("lower", "upper"), "nt", *[(False, True)] * 2
    ):
        b = integers((3, 4, 2) if side == "left" else (3, 2, 4), dtype)
        options = {"alpha": 2, "side": side, "uplo": uplo, "trans": trans, "unit_diagonal": unit}
        unread = np.where(np.tri(4, k=-unit, dtype=bool), 0, np.nan).astype(dtype)
        spoilt, there = a + (unread if uplo == "lower" else unread.T), on_gpu(b.mT.copy().mT if flip else b)
        sg.blas.trsm_batch(spoilt, there, **options, target=target)
        assert_close(there.whole.numpy(), sg.blas.trsm_batch(a, b, **options))
    for trans, x in (("n", integers((3, 4), dtype)), ("t", integers((2,), dtype))):
        y = integers((3, 2 if trans == "n" else 4), dtype)
        options = {"alpha": 2, "beta": 3, "trans": trans}
        result = sg.blas.gemv_batch(a[:, :2], x, y.copy(), **options, target=target)
        np.testing.assert_array_equal(result, sg.blas.gemv_batch(a[:, :2], x, y, **options))
    for routine, operands in ((sg.blas.trsm_batch, (a, a.copy())), (sg.blas.gemv_batch, (a, a[0].T[0]))):
        assert (
            sg.explain(routine, *operands, target=target)
            .nodes[-1]
            .chosen.endswith("cublas" if target == CUBLAS else "nvptx")
        )


@pytest.mark.parametrize("n", [5, 70])
def test_a_triangular_product_leaves_the_other_triangle(n):
    a, c = integers((2, n, 6), "float32"), integers((2, n, n), "float32")
    for uplo in ("lower", "upper"):
        expected = sg.blas.syrk_batch(a, c.copy(), beta=2, uplo=uplo)
        np.testing.assert_array_equal(
            sg.blas.syrk_batch(a, c.copy(), beta=2, uplo=uplo, target="cuda"), expected
        )
        results = sg.blas.syrk_batch([*a], [*c.copy()], beta=2, uplo=uplo, target="cuda")
        np.testing.assert_array_equal(results, expected)


def test_cublas_is_never_given_an_epilogue():
    def function(a, b):
        return sg.clip(sg.matmul(a, b.mT, out_dtype="int32"), 0, 9).astype("int8").mT

    a, b = integers((8, 16), "int8"), integers((6, 16), "int8")
    np.testing.assert_array_equal(sg.jit(function, CUBLAS)(a, b), function(a, b))


@pytest.mark.parametrize("dtype", ["float16", "float32", "complex64", "int8"])
@pytest.mark.parametrize("start", [0, 1])
def test_wide_accesses_at_any_address(dtype, start):
    x, y = integers((3, 161), dtype), integers((9, 161), dtype)
    cut = (..., slice(start, start + 160))
    there, other, out = (on_gpu(array, lambda x: x[cut]) for array in (x, y, x))
    np.testing.assert_array_equal(sg.dense(there, other, target="cuda"), x[cut] @ y[cut].T)
    sg.add(there, y[:3, :1], out=out, target="cuda")
    x[cut] += y[:3, :1]
    np.testing.assert_array_equal(out.whole.numpy(), x)


def test_a_function_of_libdevice_in_an_epilogue():
    a = normals((128, 128), "float32") / 8
    assert_close(sg.jit(lambda a: np.sin(a @ a), "cuda")(a), np.sin(a @ a))
