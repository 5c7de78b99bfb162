"""Constant rows, huge means, very long lines, special values and hidden NaN, against wider arithmetic."""

import itertools
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import CPUS, TARGETS, assert_close, normals, traced

import stratagemm as sg

WIDER = {"float32": np.float64, "float64": np.longdouble}


def layer_norm(x, eps=1e-5):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + eps)


def rms_norm(x, eps=1e-5):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps)


def log_softmax(x):
    shifted = x - x.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


ALONG_AN_AXIS = {
    "layer_norm": (sg.layer_norm, layer_norm),
    "rms_norm": (lambda x, **options: sg.rms_norm(x, eps=1e-5, **options), rms_norm),
    "softmax": (sg.softmax, lambda x: np.exp(log_softmax(x))),
    "log_softmax": (sg.log_softmax, log_softmax),
    "sum": (lambda x, **options: sg.sum(x, -1, **options), lambda x: x.sum(-1)),
    "mean": (lambda x, **options: sg.mean(x, -1, **options), lambda x: x.mean(-1)),
    "max": (lambda x, **options: sg.max(x, -1, **options), lambda x: x.max(-1)),
}


def rows(kind, shape, dtype):
    noise = normals(shape, dtype)
    spike = np.where(np.arange(shape[-1]) == 0, 1e4, 0)
    kinds = {
        "constant": 0 * noise + 0.7,
        "huge mean": noise + 3e5,
        "spike": noise + spike,
        "positive": abs(noise),
    }
    return kinds[kind].astype(dtype)


def check(name, x, scale=8, **options):
    ours, wide = ALONG_AN_AXIS[name]
    expected = wide(np.ascontiguousarray(x, WIDER[x.dtype.name]))
    if name == "layer_norm" and not np.ptp(x):  # even the wider mean is rounded
        expected[...] = 0
    assert_close(ours(x, **options), expected.astype(x.dtype), scale)


@pytest.mark.parametrize("kind", ["constant", "huge mean", "spike", "positive"])
@pytest.mark.parametrize("name", ALONG_AN_AXIS)
@pytest.mark.parametrize(
    ("shape", "order"), [((3, 768), "C"), ((70, 5), "C"), ((21, 3001), "F"), ((3, 5000), "F")]
)
def test_awkward_rows(name, kind, shape, order):
    check(name, rows(kind, shape, "float32").copy(order))


@pytest.mark.cpu_only
@pytest.mark.parametrize("kind", ["constant", "positive"])
@pytest.mark.parametrize("name", ALONG_AN_AXIS)
@pytest.mark.parametrize(
    ("shape", "dtype", "order"),
    [((1, 10**7), "float32", "C"), ((17, 3 * 10**5), "float32", "F"), ((1, 10**6), "float64", "C")],
)
def test_very_long_lines(name, kind, shape, dtype, order):
    check(name, rows(kind, shape, dtype).copy(order))


@pytest.mark.cpu_only
@pytest.mark.parametrize("function", [layer_norm, rms_norm])
def test_a_very_long_line_of_a_norm_that_is_spelled_out(function):
    x = rows("positive", (1, 10**7), "float32")
    assert_close(sg.jit(function)(x), function(x.astype(float)).astype("float32"), 8)


@pytest.mark.cpu_only
def test_a_very_long_running_sum():
    x = rows("constant", (10**7,), "float32")
    assert_allclose(sg.cumsum(x), np.cumsum(x, dtype=float), rtol=1e-7)


@pytest.mark.parametrize("target", CPUS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("shape", "order"), [((2, 768), "C"), ((9, 7), "C"), ((37, 1001), "F"), ((3, 5000), "F")]
)
def test_the_layer_norm_of_a_constant_row_is_zero(shape, order, dtype, target):
    for value, eps in itertools.product(
        (0.7, 123456.7, -1e30, np.finfo(dtype).max / 2, 1e-12), (1e-12, 1e-5)
    ):
        assert not sg.layer_norm(np.full(shape, value, dtype, order), eps=eps, target=target).any()


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(("dtype", "size"), [("float32", 1e30), ("float32", 1e-30), ("float64", 1e200)])
def test_norms_whose_squares_leave_the_range(dtype, size, order):
    x = normals((19, 300), dtype).copy(order)
    scaled = x.copy(order)
    scaled[::2] *= size
    assert_close(sg.layer_norm(scaled, eps=0), layer_norm(x, 0))
    assert_close(sg.rms_norm(scaled, eps=0), rms_norm(x, 0))


def test_the_layer_norm_of_a_row_that_is_constant_but_for_its_last_bit():
    x = np.full((2, 5000), 3e7, "float32")
    x[:, 5] = np.nextafter(x[0, 0], np.float32(np.inf))
    assert_close(sg.layer_norm(x), layer_norm(x.astype(float)).astype("float32"))


@pytest.mark.parametrize("name", ALONG_AN_AXIS)
@pytest.mark.parametrize("order", "CF")
def test_a_nan_spoils_its_own_line_alone(name, order):
    x = normals((19, 1500), "float32").copy(order)
    x[4, 1400] = np.nan
    check(name, x, 100)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("count", [300, 200_000])
def test_a_product_whose_lanes_would_overflow(dtype, count):
    x = np.array([128, 1 / 128] * count, dtype)
    assert sg.prod(x) == 1
    for stack in (np.stack([x[:600]] * 3), np.stack([x[:600]] * 40, 1).T, np.stack([x] * 2, 1).T):
        assert (sg.prod(stack, 1) == 1).all()
    assert_allclose(sg.prod([100, 0.01] * 300), 1, rtol=1e-13)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_product_over_several_axes_whose_parts_would_overflow(dtype):
    x = np.tile(np.array([128, 1 / 128], dtype), (1000, 1)).T
    assert sg.prod(x) == sg.jit(lambda x: abs(x).prod())(x[:, :300]) == 1
    assert sg.prod(np.stack([x, -x, x], 1), (0, 2)).tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("op", "x"),
    [
        (sg.layer_norm, np.full((2, 768), 1.234567e12 + 0.1)),
        (sg.layer_norm, np.full((2, 768), 1e305)),
        (sg.layer_norm, normals((2, 40), "float64") * 1e305),
        (sg.rms_norm, normals((2, 40), "float64") * 1e305),
        (sg.rms_norm, normals((2, 40), "float64") * 1e-200),
        (sg.prod, np.repeat([128, 1 / 128], 3000)),
    ],
)
def test_a_constant_is_folded_as_carefully_as_a_kernel_computes(op, x):
    graph = sg.Graph()
    graph.output("y", op(graph.constant(x)))
    assert_allclose(sg.compile(graph)(), op(x), rtol=1e-12)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_zeros_have_numpys_signs(dtype):
    x = np.array([0.0, -0.0, 2, -2, 89, -89], dtype)
    assert sg.floor_divide(x[:, None], x[2:]).tobytes() == (x[:, None] // x[2:]).tobytes()
    assert sg.sign(x).tobytes() == np.sign(x).tobytes()


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64"])
@pytest.mark.parametrize("count", [2, 300, 100_000])
def test_a_sum_whose_lanes_would_overflow(dtype, count):
    large = 2.0 ** (np.finfo(dtype).maxexp - 1)
    assert sg.sum(np.array([large, -large] * count, dtype)) == 0
    if dtype != "float64":
        assert sg.mean(np.full(count, large, dtype)) == large


def test_products_at_the_ends_of_the_range():
    for factors in (
        [1e300, 1e8],
        [1e300, 1e9],
        [1e-300, 1e-20],
        [-1e-300, 1e-30],
        [5e-324, 1e300],
        [0, np.inf],
    ):
        x = np.array([*factors, *[1] * 70])
        with np.errstate(all="ignore"):
            assert_allclose(sg.prod(x), x.prod(), rtol=1e-3)


SPECIAL = [0.0, -0.0, 1, -1, 0.5, -2.5, 3, np.inf, -np.inf, np.nan]


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
@pytest.mark.parametrize("name", ["add", "subtract", "multiply", "divide"])
def test_complex_arithmetic_on_special_values(name, dtype):
    z = np.array([complex(*parts) for parts in itertools.product([*SPECIAL, 1e30, 1e-30], repeat=2)], dtype)
    x, y = (z[abs(z.real) != 1e30][:, None], z) if name == "multiply" else (z[:, None], z)
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(x, y)
    found = getattr(sg, name)(x, y)
    is_finite = np.isfinite(expected)
    assert_allclose(found[is_finite], expected[is_finite], rtol=1e-6, atol=1e-37)
    assert not np.isfinite(found[~is_finite]).any()
    assert sg.divide([1 + 0j], [np.inf]) == 0


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "name", ["divide", "floor_divide", "remainder", "fmod", "power", "maximum", "minimum", "less_equal"]
)
def test_real_arithmetic_on_special_values(name, dtype):
    x = np.array([*SPECIAL, 1e30, -1e-30, 2**24 + 2], dtype)
    with np.errstate(all="ignore"):
        assert_allclose(getattr(sg, name)(x[:, None], x), getattr(np, name)(x[:, None], x), rtol=1e-6)


def attention(q, k, v, seen):
    """In double precision, over the keys that each query sees."""
    results = np.zeros((*q.shape[:-1], v.shape[-1]))
    for index in np.ndindex(q.shape[:-1]):
        keys, values = (x[index[:-1]][seen[index[-1]]].astype(float) for x in (k, v))
        if len(keys):
            results[index] = np.exp(log_softmax(keys @ q[index] / math.sqrt(q.shape[-1]))) @ values
    return results.astype(q.dtype)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("queries", [1, 3, 70])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
class TestAttention:
    @pytest.fixture
    def qkv(self, queries, dtype):
        return [normals((2, length, 24), dtype, seed) for seed, length in enumerate((queries, 150, 150))]

    @pytest.mark.parametrize("bad", [np.nan, np.inf])
    def test_what_a_mask_hides_has_no_effect(self, qkv, queries, bad, target):
        q, k, v = qkv
        k[:, 100:], v[:, 100:], v[:, 0] = bad, bad, -bad
        seen = np.tile((np.arange(150) < 100) & (np.arange(150) > 0), (queries, 1))
        seen[1:2] = False
        assert_close(sg.attention(q, k, v, seen, target=target), attention(q, k, v, seen))
        k[:, 100:], additive = 1, np.where(seen, 0, -np.inf).astype(q.dtype)
        assert_close(sg.attention(q, k, v, additive, target=target), attention(q, k, v, seen))

    def test_a_later_value_reaches_only_later_queries(self, qkv, queries, target):
        q, k, v = qkv
        v[:, queries:], v[0, queries // 2, 3] = np.nan, np.nan
        found = sg.attention(q, k, v, causal=True, target=target)
        expected = attention(q, k, v, np.tri(queries, 150, dtype=bool))
        assert_close(found[:, : queries // 2], expected[:, : queries // 2])
        assert_close(found[1], expected[1])
        assert np.isnan(found[0, queries // 2 :, 3]).all()

    def test_values_near_the_largest_number(self, qkv, queries, dtype, target):
        q, k, v = qkv
        v = ((1 + abs(v) / 9) / 2 * np.finfo(dtype).max).astype(dtype)
        found = sg.attention(q / 9, k, v, target=target)
        assert_close(found, attention(q / 9, k, v, np.ones((queries, 150), bool)))


@pytest.mark.cpu_only
@pytest.mark.parametrize("target", CPUS)
@pytest.mark.parametrize("queries", [1, 5])
def test_attention_over_very_many_keys(queries, target):
    q, k, v = (
        normals((queries, 4), "float32"),
        normals((10**6 + 3, 4), "float32"),
        rows("constant", (10**6 + 3, 5), "f"),
    )
    v[:, 0], v[-9:] = normals(v.shape[:1], "float32") + 5, np.nan
    for seen in (np.arange(len(k)) < len(k) - 9, np.arange(len(k)) % 5000 == 4999):
        for scale in (0, 1):
            expected = attention(q * scale, k, v, np.tile(seen, (queries, 1)))
            assert_allclose(sg.attention(q * scale, k, v, seen, target=target), expected, rtol=3e-6)
        v[-9:] = 0


@pytest.mark.cpu_only
def test_causal_attention_over_very_many_keys():
    q, k, v = normals((3, 2, 8300, 8), "float32")
    some = [0, 63, 4095, 4096, 4127, 8191, 8192, 8299]
    expected = attention(q[:, some], k, v, np.tri(8300, dtype=bool)[some])
    assert_close(sg.attention(q, k, v, causal=True)[:, some], expected)


def test_attention_that_is_spelled_out_keeps_its_own_nan():
    def function(q, k, v):
        return sg.softmax(sg.where(np.arange(9) < 8, q @ k.mT, -np.inf)) @ v

    q, k, v = normals((3, 9, 4), "float32")
    v[8, 0] = np.nan
    assert_array_equal(np.isnan(sg.compile(traced(function, q, k, v))(q, k, v)), np.isnan(function(q, k, v)))
