"""Ops along an axis, layout ops and gathers, against NumPy."""

import tracemalloc
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as nps
from numpy.testing import assert_array_equal
from support import (
    CPUS,
    LAYOUTS,
    TARGETS,
    assert_close,
    guarded,
    integers,
    laid_out,
    normals,
    placed,
    steps,
    traced,
)

import stratagemm as sg
from stratagemm.lowering.planning import tiering
from stratagemm.schedules.elementwise import pointwise

shapes = st.lists(st.sampled_from([1, 2, 3, 9, 33, 70]), min_size=1, max_size=3).map(tuple)


@st.composite
def arrays(draw, dtypes):
    shape, dtype = draw(shapes), draw(st.sampled_from(dtypes))
    x = placed((normals if dtype[0] in "fc" else integers)(shape, dtype), draw(st.booleans()))
    return draw(st.sampled_from([x, x, x.T, x[..., ::-1], x[..., ::2]]))


@settings(max_examples=120)
@given(
    arrays(["f4", "f8", "c8", "i4", "u1", "?"]),
    st.sampled_from(["sum", "mean", "max", "min", "prod"]),
    st.data(),
)
def test_reductions(x, kind, data):
    axis, keepdims = data.draw(st.none() | nps.valid_tuple_axes(x.ndim)), data.draw(st.booleans())
    if x.dtype.kind == "c" and kind not in ("sum", "mean"):
        with pytest.raises(sg.DTypeError):
            getattr(sg, kind)(x)
        return
    x = 1 + x / 4096 if kind == "prod" and x.dtype.kind == "f" else x
    expected = np.asarray(getattr(np, kind)(x, axis, keepdims=keepdims))
    assert_close(np.asarray(getattr(sg, kind)(x, axis, keepdims=keepdims)), expected, 2000)


def test_means_of_whole_numbers_are_exact():
    x = np.zeros((4, 20), "i4")
    x[:, 0] = 56, 8, 16, 0
    assert sg.mean(x) == 1
    assert [sg.mean(np.full(length, 7)) for length in range(100_000, 150_000, 7919)] == [7] * 7


def test_a_sum_of_halves_goes_on_unrounded():
    assert (sg.jit(lambda x: sg.sqrt((x * x).sum(-1)))(np.full((4, 32), 100, "f2")) == 565.5).all()


def test_a_long_single_precision_sum_keeps_its_digits():
    assert sg.sum(np.full(10**7, 0.1, "f4")) == pytest.approx(1e6, rel=2e-7)


def test_reductions_of_nothing_and_of_nan():
    empty, x = np.ones((2, 0), "f4"), np.array([[1, np.nan, 3]] * 2, "f4")
    assert [f(empty, 1).tolist() for f in (sg.sum, sg.prod, sg.max)] == [[0, 0], [1, 1], [-np.inf] * 2]
    for axis in (0, 1):
        assert_array_equal(sg.max(x, axis), x.max(axis))
        assert_array_equal(sg.min(x, axis), x.min(axis))


@settings(max_examples=60)
@given(arrays(["f4", "f8"]), st.data())
def test_softmax_and_cumsum_on_any_axis(x, data):
    axis, wide = data.draw(st.integers(-x.ndim, x.ndim - 1)), x.astype(np.longdouble)
    weights = np.exp(wide - wide.max(axis, keepdims=True))
    weights /= weights.sum(axis, keepdims=True)
    out = np.empty(x.shape[::-1], x.dtype).T if data.draw(st.booleans()) else placed(x)
    assert_close(sg.softmax(x, axis, out=out), weights.astype(x.dtype))
    assert_close(sg.log_softmax(x, axis), np.log(weights).astype(x.dtype))
    assert_close(sg.cumsum(x, axis), wide.cumsum(axis).astype(x.dtype))


def test_softmax_at_the_extremes():
    x = np.array([[-np.inf] * 3, [1e30, -np.inf, -3e38], [np.nan, 0, 0], [np.inf, 0, 0], [-3.4e38] * 3], "f4")
    assert_close(
        sg.softmax(x), np.array([[np.nan] * 3, [1, 0, 0], [np.nan] * 3, [np.nan] * 3, [1 / 3] * 3], "f4")
    )


@settings(max_examples=40)
@given(arrays(["f4", "f8"]))
def test_norms(x):
    weight, bias = normals((2, x.shape[-1]), x.dtype)
    wide = x.astype(np.longdouble)
    centred = wide - wide.mean(-1, keepdims=True)
    expected = centred / np.sqrt(wide.var(-1, keepdims=True) + 1e-2) * weight + bias
    assert_close(sg.layer_norm(x, weight, bias, 1e-2), expected.astype(x.dtype))
    expected = wide / np.sqrt((wide**2).mean(-1, keepdims=True) + np.finfo(x.dtype).eps)
    assert_close(sg.rms_norm(x), expected.astype(x.dtype))


def test_layer_norm_of_a_large_mean_loses_nothing_to_cancellation():
    assert_close(sg.layer_norm(np.array([1e6 - 1, 1e6 + 1] * 4, "f4"), eps=0), np.array([-1, 1] * 4, "f4"))


@settings(max_examples=150)
@given(st.data(), st.booleans())
def test_indexing_agrees_with_numpy_for_static_and_named_sizes(data, named):
    x = integers((5, 4, 7), "float32")
    key = data.draw(nps.basic_indices(x.shape, allow_newaxis=True))
    graph = traced(lambda x: x[key], x, names={5: "rows", 7: "columns"} if named else None)
    assert_array_equal(sg.compile(graph)(x), x[key], strict=True)


@settings(max_examples=100)
@given(
    st.permutations(range(4)),
    st.sampled_from([(-1,), (6, -1), (2, -1, 2), (4, 1, 3, -1), (-1, 5)]),
    st.booleans(),
)
def test_reshapes_of_any_view(order, shape, sliced):
    def function(x):
        return (x[:, :, ::2] if sliced else x).transpose(order).reshape(shape) + 1

    x = integers((2, 3, 4, 5), "int32")
    assert_array_equal(sg.jit(function)(x), function(x))


def test_layout_ops_move_no_data():
    x = integers((6, 8, 4), "float32")
    graph = traced(lambda x: x.reshape(-1, 2, 4, 4).swapaxes(1, 2)[1:, :, :1] * 2, x)
    assert steps(graph) == [("pointwise", "multiply")]
    assert np.shares_memory(sg.reshape(sg.expand_dims(x, 0), (48, 4)), x)


def test_named_sizes_take_part_in_shapes_and_arithmetic():
    def function(x):
        rows, columns = x.shape
        return sg.concat([x[1:] - x[:-1], x[-1:]]).reshape(columns * rows // 2, 2) / rows

    module = sg.compile(traced(function, np.ones((5, 6), "f4"), names={5: "rows", 6: "columns"}))
    for shape in ((1, 2), (4, 3), (7, 10)):
        x = integers(shape, "float32")
        assert_close(module(x), np.concatenate([x[1:] - x[:-1], x[-1:]]).reshape(-1, 2) / shape[0])
    with pytest.raises(sg.ShapeError, match=r"reshape.*they are 9 and 8"):
        module(np.ones((3, 3), "f4"))


@pytest.mark.parametrize("dtype", ["float32", "bool", "complex128"])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_gathers_and_concat(axis, dtype):
    x, indices = placed(integers((5, 6, 37), "int8").astype(dtype)), np.array([[4, -5, 0], [-1, 2, 2]], "i4")
    assert_array_equal(sg.take(x, indices, axis), np.take(x, indices, axis), strict=True)
    order = np.argsort(integers(x.shape, "int64"), axis)
    assert_array_equal(sg.take_along_axis(x, order, axis), np.take_along_axis(x, order, axis))
    assert_array_equal(sg.concat([x, x[::-1]], axis), np.concatenate([x, x[::-1]], axis))


@pytest.mark.parametrize("bad", [30, -31, 2**40, 2**63 - 1, -(2**63)])
def test_an_id_past_the_table_names_the_node_the_index_and_the_range(bad):
    graph = sg.Graph()
    graph.output("embedded", graph.constant(np.ones((30, 8), "f4"))[graph.input("ids", ("n",), "int64")])
    module, ids, out = sg.compile(graph), np.zeros(50000, "i8"), np.zeros((50000, 8), "f4")
    ids[-7] = bad
    with pytest.raises(sg.OutOfRangeError, match=f"'embedded': index {bad} is outside the range -30 to 29"):
        module(ids, out=out)
    assert not out.any()
    assert module(ids[:9]).all()


def test_indices_into_nothing_and_huge_unsigned_ones():
    for x, indices in ((np.ones((0, 3)), [0]), (np.ones((2, 3)), np.array([2**64 - 1], "u8"))):
        with pytest.raises(sg.OutOfRangeError, match=f"index {indices[0]} "):
            sg.take(x, indices, 0)


X = np.ones((2, 3), "f4")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: sg.add(X, X.T), r"add of \[2,3\] and \[3,2\]"),
        (lambda: sg.add(X), "takes 2 operands"),
        (lambda: sg.add(X, None), "None"),
        (lambda: sg.add(X.astype("i1"), 300), "outside the range of int8"),
        (lambda: sg.exp(X * 1j), "does not take complex"),
        (lambda: sg.softmax(X, 2), "axis 2"),
        (lambda: sg.sum(X, (0, 0)), "at most once"),
        (lambda: sg.gelu(X, "fast"), "'none' or 'tanh'"),
        (lambda: sg.layer_norm(X, np.ones(2, "f4")), "weight"),
        (lambda: sg.layer_norm(X, eps=-1), "eps"),
        (lambda: sg.take(X, X), "must be integers"),
        (lambda: sg.concat([X, X.T]), "other axes"),
        (lambda: sg.reshape(X, (4, -1)), "element counts"),
        (lambda: sg.jit(lambda x: x[2])(X), "outside an axis"),
        (lambda: sg.jit(lambda x: x[0, 0, 0])(X), "too many"),
        (lambda: sg.jit(lambda x: x[::0])(X), "other than 0"),
        (lambda: sg.jit(lambda x: x.reshape("n", -1))(X), "unknown size 'n'"),
        (lambda: sg.jit(lambda x: x if x > 0 else -x)(X), "holds no data"),
        (lambda: sg.jit(lambda x: None)(X), "must return a tensor"),
    ],
)
def test_mistakes_name_their_cause(mistake, message):
    with pytest.raises(sg.Error, match=message):
        mistake()


def test_integers_compare_exactly_whatever_their_types():
    unsigned, signed, small = (
        np.array([2**53 + 1, 2**64 - 1, 0], "u8"),
        np.array([2**53, -1, 0]),
        np.array([0, 255], "u1"),
    )
    for name in ("equal", "less", "greater_equal"):
        for pair in ((unsigned, signed), (signed, unsigned), (small, 300), (-1, small)):
            assert_array_equal(getattr(sg, name)(*pair), getattr(np, name)(*pair))
    assert_array_equal(sg.clip(small, -1, 300), small, strict=True)


def test_a_named_bound_may_turn_out_negative_and_a_named_size_is_no_fraction():
    graph = traced(lambda x: x.shape[0] * x[x.shape[0] - 8 :], np.ones(5), names={5: "n"})
    module = sg.compile(graph)
    for size in (0, 3, 5, 8, 12):
        assert_array_equal(module(np.arange(size * 1.0)), size * np.arange(size)[size - 8 :])
    (size,) = graph.inputs["x0"].shape
    for mistake in (lambda: size * 0.5, lambda: 1 / size, lambda: size**-0.5, lambda: size > 3):
        with pytest.raises(sg.ShapeError, match="n"):
            mistake()


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "float32", "int64", "complex64", "complex128"])
def test_transposed_operands_of_every_size_of_element(dtype):
    for shape in ((2, 67, 131), (1, 16, 16), (33, 5, 18), (3, 700, 9)):
        x = placed(integers(shape, dtype))
        for view in (x.mT, x.transpose(2, 1, 0), x.transpose(1, 2, 0), x.mT[:, :, ::-1]):
            other, mask = integers(view.shape, dtype, 1), (integers(view.shape[::-1], int) > 0).T
            np.testing.assert_array_equal(sg.where(mask, view, other), np.where(mask, view, other))


@pytest.mark.parametrize("kind", ["sum", "mean", "max"])
def test_long_reductions_go_in_parts_with_the_same_bits_on_any_threads(kind):
    for shape, axis in (((2, 2**17 + 5), 1), ((2**16,), None), ((2, 1100, 300), 1), ((2**17, 3), 0)):
        x = 1 + normals(shape, "float32") / 1e4
        graph = traced(lambda x: getattr(abs(x), kind)(axis), x)
        assert "y0.parts" in [node.name for node in sg.explain(graph).nodes]
        results = [sg.set_num_threads(threads) or sg.compile(graph)(x) for threads in (1, 3)]
        assert results[0].tobytes() == results[1].tobytes()
        assert_close(results[0], np.asarray(getattr(x.astype(float), kind)(axis), "f4"), 2)


def test_a_sum_of_halves_over_several_axes_widens_them_as_it_goes():
    x = integers((6, 7, 80), "float16")
    assert steps(traced(lambda x: x.sum(), x)) == [("reduce", "cast"), ("pointwise", "cast")]
    assert sg.sum(x) == x.sum(dtype="f4").astype("f2")


def test_a_reduction_over_transposed_axes_makes_no_copy():
    x = integers((6, 7, 8), "float32")
    for order, axes in (((2, 0, 1), None), ((0, 2, 1), (1, 2)), ((1, 0, 2), (0, 1))):
        graph = traced(lambda x: x.transpose(order).sum(axes), x)
        assert steps(graph) == [("reduce",)]
        np.testing.assert_array_equal(sg.compile(graph)(x), x.transpose(order).sum(axes))


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "float32", "complex128"])
def test_every_second_element_is_read_up_to_the_end_of_memory(dtype):
    for length in (1, 2, 7, 16, 33, 150):
        for at_end in (False, True):
            x = placed(integers((3, 2 * length - 1), dtype), at_end)[:, ::2]
            assert_array_equal(sg.where(x != 0 if dtype[0] != "c" else True, x, x), x)
            assert_array_equal(sg.sum(x, 1), x.sum(1))


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "float32", "complex128"])
@pytest.mark.cpu_only
def test_results_that_go_past_the_caches(dtype, monkeypatch):
    monkeypatch.setattr(pointwise, "UNCACHED_BYTES", 0)
    x = integers((3, 5003), dtype)
    module = sg.compile(traced(lambda x: x + x, x, names={5003: "n"}))
    assert "!nontemporal" in module.source()
    for offset in (0, 1, 8):  # the last leaves a complex array no element that starts a cache line
        memory = np.zeros(x.nbytes + 4096, "u1")
        out = np.ndarray(x.shape, dtype, memory, offset * x.dtype.alignment, (x.strides[0] + 16, x.itemsize))
        assert_array_equal(module(x, out=out), x + x)


@pytest.mark.cpu_only
def test_a_broadcast_operand_does_not_push_results_past_the_caches():
    rows = pointwise.UNCACHED_BYTES * 3 // 4 // 4096
    x, bias = np.broadcast_to(np.float32(0), (rows, 1024)), np.zeros(1024, "f4")
    assert "!nontemporal" not in sg.compile(traced(sg.add, x[:, :1], bias)).source()
    assert "!nontemporal" in sg.compile(traced(sg.add, x, bias)).source()


@pytest.mark.cpu_only
def test_a_formula_overwrites_its_operand_without_a_copy():
    x, y = integers((500, 500), "float32"), integers((500, 500), "float32", 1)
    expected = x + y + y
    sg.add(x, y, out=x)
    tracemalloc.start()
    sg.add(x, y, out=x)
    assert tracemalloc.get_traced_memory()[1] < x.nbytes / 10
    tracemalloc.stop()
    assert_array_equal(x, expected)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x @ x + x,
        lambda x: x @ x * 2 + x.T,
        lambda x: x @ x - x[:1],
        lambda x: x @ x - x[::-1],
        lambda x: (x @ x).sum(0) + x,
        lambda x: (x @ x).sum(0) + x[:, :1] @ x[:1],
    ],
)
def test_an_output_that_is_the_input_holds_the_result(function, target):
    x = integers((70, 70), "float32")
    expected, module = function(x), sg.compile(traced(function, x), target)
    assert_array_equal(module(x, out=x), expected)


def test_an_output_that_starts_where_an_operand_does_but_differs():
    for view in (lambda x: x.T, lambda x: x[:1], lambda x: x.reshape(-1).view("i2")[:4900].reshape(70, 70)):
        x = integers((70, 70), "int32")
        expected = view(x) + np.ones_like(x)
        assert_array_equal(sg.add(view(x), np.ones_like(x), out=x), expected)
    x = np.arange(5000.0)
    assert_array_equal(sg.negative(x[:-1], out=x[1:]), -np.arange(4999.0))


def test_a_sum_of_one_term_starts_from_zero():
    a, b = np.array([[-1.0], [2]], "f4"), np.arange(40, dtype="f4")[None]
    for right in (b, sg.pack(b), b.astype("int8")):
        assert sg.matmul(a, right).tobytes() == (a * b + 0).tobytes()


@pytest.mark.parametrize("target", CPUS)
@settings(max_examples=30)
@given(
    sides=st.tuples(st.sampled_from([1, 1, 2, 3]), st.integers(1, 13)),
    dtype=st.sampled_from(["bool", "int8", "float16", "float32", "int64", "complex64", "complex128"]),
    layout=st.sampled_from(list(LAYOUTS)),
    kept=st.tuples(*[st.booleans()] * 3),
    at_end=st.booleans(),
)
def test_formulas_on_many_tiny_items(target, sides, dtype, layout, kept, at_end):
    shape = (531, *sides)
    _, x = laid_out(shape, dtype, layout, at_end)
    x[...] = integers(shape, dtype)
    y = placed(integers(tuple(size if keep else 1 for size, keep in zip(shape, kept, strict=True)), dtype, 1))
    with mock.patch.object(tiering, "COMPILE", 0):
        assert_array_equal(sg.add(x, y, out=guarded(shape, dtype, at_end), target=target), x + y)


@pytest.mark.cpu_only
def test_short_rows_share_vectors_if_their_strides_are_whole_elements():
    x, y = integers((999, 3), "complex64"), integers((999, 1), "complex64")
    assert "items of 1x3 at a time" in str(sg.explain(traced(sg.add, x, y)))
    odd = np.zeros(999, [("y", "c8", 1), ("gap", "f4")])["y"]
    odd[...] = y
    with mock.patch.object(tiering, "COMPILE", 0):
        assert_array_equal(sg.add(x, odd), x + y)


@pytest.mark.parametrize("target", CPUS)
@pytest.mark.parametrize("lines", [2, 3, 7, 15])
def test_a_few_interleaved_lines(lines, target):
    for dtype, length in (("float32", 2500), ("float64", 33), ("complex64", 301), ("int8", 64)):
        x = placed(integers((70, length, lines), dtype))
        assert_array_equal(sg.sum(x, 1, target=target), x.sum(1))
        if dtype == "float32":
            x[0, 5, 1], x[1, -1, 0] = np.nan, -np.inf
            assert_array_equal(sg.max(x - 9, 1, target=target), (x - 9).max(1))
            assert_close(sg.mean(x[2:], 1, target=target), x[2:].mean(1))
        if dtype[0] == "f":
            weights = np.exp(x.astype(float))
            assert_close(
                sg.softmax(x, 1, target=target), (weights / weights.sum(1, keepdims=True)).astype(dtype)
            )


@pytest.mark.parametrize("count", [2, 3, 4, 5])
def test_stacking_single_columns(count):
    for dtype, tail in (("float16", ()), ("complex64", (1,)), ("bool", ())):
        pieces = [integers((300, 1, *tail), dtype, seed) for seed in range(count)]
        assert_array_equal(sg.concat(pieces, 1), np.concatenate(pieces, 1))


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int64"])
def test_gathers_of_single_elements(dtype):
    for rows, length, picks in ((3000, 4, 3), (5, 100, 9001), (700, 90, 37)):
        x = integers((rows, length), "float32")
        ids = placed(
            np.random.default_rng(0).integers(-length * (dtype[0] == "i"), length, (rows, picks), dtype)
        )
        assert_array_equal(sg.take_along_axis(x, ids, 1), np.take_along_axis(x, ids, 1))
        assert_array_equal(sg.take(x, ids[0], 1), np.take(x, ids[0], 1))
        assert_array_equal(sg.take(x.T.copy(), ids[:, 0], 0), np.take(x.T, ids[:, 0], 0))
        ids[-1, -1] = length
        with pytest.raises(sg.OutOfRangeError, match=str(length)):
            sg.take_along_axis(x, ids, 1)
