"""16-bit floats, bytes and int4 weights."""

import ctypes
import gc
import itertools
import pickle
import re
import tracemalloc
import weakref

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from instructions import SPILL, hottest_loop
from support import (
    GENERATED,
    IMPLEMENTATIONS,
    LAYOUTS,
    PACKED,
    STAND_IN,
    TARGETS,
    guarded,
    laid_out,
    narrow_numbers,
    needs_mkl,
    normals,
    poison_scratch,
    product_graph,
    steps,
    target_of,
    traced,
)

import stratagemm as sg
from stratagemm.core import cpus, dlpack

HALVES = ("float16", "bfloat16")
X86 = cpus.host().architecture == "x86_64"
TYPES = [
    *((half, half, c) for half in HALVES for c in (half, "float32")),
    *((a, "int8", c) for a in ("uint8", "int8") for c in ("int32", "int8", "uint8", "float32", "bfloat16")),
    ("float8_e4m3fn", "float8_e4m3fn", "float16"),
    ("uint8", "uint8", "int32"),
    ("int8", "uint8", "int64"),
    ("bfloat16", "int4", "float32"),
]


def expected(a, b, dtype):
    exact = a.astype(float) @ np.asarray(b).astype(float)
    if np.dtype(dtype).kind in "iu":
        exact = exact.clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return exact.astype(dtype)


def same_bits(result, wanted):
    both_nan = np.isnan(result.astype(float)) & np.isnan(wanted.astype(float))
    bits = f"u{result.itemsize}"
    return result.dtype == wanted.dtype and ((result.view(bits) == wanted.view(bits)) | both_nan).all()


@pytest.mark.parametrize("target", ["llvm", *["llvm -mcpu=x86-64"] * X86])
@pytest.mark.parametrize("half", [*HALVES, "float8_e4m3fn"])
def test_conversions_agree_with_numpy_on_every_value_and_tie(half, target):
    size = np.dtype(half).itemsize
    every = np.arange(256**size, dtype=f"u{size}").view(half)
    with np.errstate(all="ignore"):
        wide = every.astype("f4")
        assert same_bits(sg.astype(every, "f4", target=target), wide)
        ties = (wide[:-1].astype(float) + wide[1:]) / 2
        ties = np.append(ties, [464.0, 65520.0, 1e30, -1e30, 3.4e38])
        for dtype in ("f4", "f8"):
            around = np.concatenate(
                [np.nextafter(ties.astype(dtype), np.array(x, dtype)) for x in (-np.inf, np.inf)]
            )
            around = np.concatenate([around, ties.astype(dtype), wide.astype(dtype)])
            if dtype == "f4":  # a double beside a tie goes the same way, but older ml_dtypes round it twice
                wanted = around.astype(half)
            assert same_bits(sg.astype(around, half, target=target), wanted)


def multiplied(name, a, b, dtype, out=None, named=False, target=None):
    """None if the implementation refuses."""
    graph = sg.Graph()
    x = graph.input("a", ("m", "k" if name != PACKED else a.shape[1]) if named else a.shape, a.dtype)
    y = graph.constant(b) if name == PACKED else graph.input("b", ("k", "n") if named else b.shape, b.dtype)
    graph.output("c", sg.matmul(x, y, out_dtype=dtype))
    try:
        module = sg.compile(graph, target or target_of(name), force={"matmul": name})
        return module(a, *[b] * (name != PACKED), out=out)
    except sg.SelectionError:
        return None


@pytest.mark.filterwarnings("ignore::stratagemm.UnusedLibraryWarning")
@pytest.mark.parametrize("types", TYPES, ids=" ".join)
@pytest.mark.cpu_only
def test_every_type_through_every_implementation(types):
    a_type, b_type, c_type = types
    served, past_l1 = set(), cpus.host().l1_bytes // 64 + 89
    for (m, n, k), flip in zip(
        [(3, 5, 7), (2, past_l1, 67), (2, 37, 131), (19, 37, 2051)], (0, 0, 1, 0), strict=True
    ):
        a, b = narrow_numbers((m, k), a_type), narrow_numbers((k, n), b_type)
        b = np.asfortranarray(b) if flip else b
        for name in (
            each.values[0] for each in IMPLEMENTATIONS if not any(mark.args[0] for mark in each.marks)
        ):
            if (result := multiplied(name, a, b, c_type)) is not None:
                np.testing.assert_array_equal(
                    result, expected(a, b, c_type), f"{name} {m} {n} {k}", strict=True
                )
                served.add(name)
    # Converting float8 costs too much to do it again for each row.
    assert served >= {PACKED, GENERATED[-1], *GENERATED[: "float8" not in b_type]}


sizes = st.one_of(st.integers(1, 9), st.integers(1, 70), st.integers(1, 300))


@settings(max_examples=60)
@given(
    shape=st.tuples(sizes, sizes, sizes),
    types=st.sampled_from(TYPES[::3]),
    layouts=st.tuples(*[st.sampled_from(list(LAYOUTS))] * 3),
    at_end=st.booleans(),
)
def test_random_layouts_against_protected_pages(shape, types, layouts, at_end):
    m, n, k = shape
    (_, a), (_, b), (memory, c) = (
        laid_out((1, *size), dtype, layout, at_end)
        for size, dtype, layout in zip(((m, k), (k, n), (m, n)), types, layouts, strict=True)
    )
    a[...], b[...], before = narrow_numbers(a.shape, a.dtype), narrow_numbers(b.shape, b.dtype), memory.copy()
    poison_scratch()
    sg.matmul(a, b, out_dtype=c.dtype, out=c)
    np.testing.assert_array_equal(c, expected(a, b, c.dtype))
    c[...] = before.flat[0]
    assert memory.tobytes() == before.tobytes()


@pytest.mark.filterwarnings("ignore::stratagemm.UnusedLibraryWarning")
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("weight", [127, -128, 65, 64, -64])
def test_byte_products_never_saturate_and_stay_exact_past_2_to_the_24(weight, target):
    for m, n, k in ((1, 1, 2), (1, 64, 4099), (20, 40, 4099)):
        a, b = np.full((m, k), 255, "u1"), np.full((k, n), weight, "i1")
        constant = sg.jit(lambda x: sg.matmul(x, b, out_dtype="int32"), target)
        for result in (
            constant(a),
            sg.matmul(a, b, out_dtype="int32", target=target),
            *sg.grouped_matmul([a], [b], out_dtype="int32", target=target),
        ):
            assert (result == 255 * weight * k).all()


def test_sums_too_long_for_int32_are_still_exact_as_other_types():
    a, b = np.full((2, 70000), 255, "u1"), np.full((70000, 3), -128, "i1")
    for dtype in ("int64", "float32", "int8"):
        for result in (sg.matmul(a, b, out_dtype=dtype), *sg.grouped_matmul([a], [b], out_dtype=dtype)):
            np.testing.assert_array_equal(result, expected(a, b, dtype), strict=True)


@pytest.mark.parametrize(
    "dtypes", [("i1", "i1"), ("u1", "i1"), ("?", "?"), ("u2", "u4"), ("f2", "i1"), ("f2", "f8")]
)
def test_the_default_result_is_numpys(dtypes):
    a, b = (
        narrow_numbers(shape, "i1").astype(dtype)
        for shape, dtype in zip(((5, 3), (3, 4)), dtypes, strict=True)
    )
    a = a / 64 if a.dtype.kind == "f" else a
    np.testing.assert_array_equal(sg.matmul(a, b), a @ b, strict=True)


@pytest.mark.parametrize("half", HALVES)
def test_halves_are_summed_in_float32(half):
    ones = np.ones((1, 5000), half)
    assert sg.matmul(ones, ones.T, out_dtype="float32").item() == 5000
    assert sg.sum(ones) == np.float32(5000).astype(half)


def test_promotion_of_halves():
    x, y = np.ones(2, "bfloat16"), np.ones(2, "float16")
    results = sg.add(x, 0.5), sg.add(x, y), sg.add(x, np.ones(2, "i1")), sg.add(y, np.ones(2, "i4"))
    assert [result.dtype.name for result in results] == ["bfloat16", "float32", "bfloat16", "float64"]


@pytest.mark.parametrize("half", HALVES)
def test_a_fused_layer_rounds_once_and_is_one_kernel(half):
    x, w, bias = (normals(shape, half) for shape in ((40, 50), (50, 70), (70,)))
    graph = traced(lambda a: sg.gelu(a @ w + bias), x)
    assert len(steps(graph)) == 1 + ("-libs" in (STAND_IN or ""))  # a library leaves the epilogue
    exact = sg.gelu(x.astype(float) @ w.astype(float) + bias.astype(float))
    np.testing.assert_allclose(
        sg.compile(graph)(x).astype(float), exact, float(ml_dtypes.finfo(half).eps) / 1.9, 1e-5
    )


@pytest.mark.parametrize("half", HALVES)
def test_a_whole_layer_in_halves(half):
    def layer(x, w):
        heads = (x @ w).reshape(2, 9, 2, 8).swapaxes(1, 2)
        mixed = sg.attention(heads, heads, heads, causal=True).swapaxes(1, 2).reshape(x.shape)
        normed = sg.rms_norm(sg.layer_norm(mixed + x, w[0], w[1]))
        return sg.concat(
            [sg.softmax(normed), sg.take(normed, [0, 3], -1), normed.mean(-1, keepdims=True)], -1
        )

    arrays = normals((2, 9, 16), half), (normals((16, 16), float) / 4).astype(half)
    result, exact = sg.jit(layer)(*arrays), sg.jit(layer)(*(x.astype(float) for x in arrays))
    assert result.dtype == half
    np.testing.assert_allclose(result.astype(float), exact, atol=8 * float(ml_dtypes.finfo(half).eps))


@pytest.mark.parametrize("half", HALVES)
def test_comparisons_and_explicit_casts_see_rounded_values(half):
    x, y = normals((9, 50), half), normals((9, 50), half, 1)
    found = sg.jit(
        lambda a, b: (a * b == (a * b).max(1, keepdims=True), (a * b).astype(half) - a * b, a == 0.1)
    )(x, y)
    np.testing.assert_array_equal(found[0], x * y == (x * y).max(1, keepdims=True))
    assert found[1].any()
    assert sg.equal(np.array([0.1], half), 0.1).all()


def test_bfloat16_arrives_through_dlpack_without_a_copy():
    class Tensor:
        """A capsule as PyTorch gives it, made by relabelling NumPy's."""

        dtype = "bfloat16"

        def __dlpack__(self, **options):
            capsule = data.view("u2").__dlpack__(**options)
            name = dlpack._name(capsule)
            ctypes.c_uint8.from_address(
                dlpack._pointer(capsule, name) + (52 if b"versioned" in name else 20)
            ).value = 4
            return capsule

    data = narrow_numbers((4, 4), "bfloat16")
    wanted = expected(data, data, "bfloat16")
    sg.matmul(data.copy(), Tensor(), out=Tensor())
    np.testing.assert_array_equal(data, wanted)


@pytest.mark.parametrize("library", ["torch", "jax.numpy"])
def test_bfloat16_from_real_libraries(library):
    module = pytest.importorskip(library)
    assert (
        sg.matmul(*[module.ones((3, 3), dtype=module.bfloat16)] * 2) == np.full((3, 3), 3, "bfloat16")
    ).all()


@pytest.mark.parametrize("types", list(itertools.product(("uint8", "int8"), repeat=2)))
def test_zero_points(types):
    a, b = narrow_numbers((2, 19, 301), types[0]), narrow_numbers((301, 37), types[1])
    rows, columns = narrow_numbers((19, 1), types[0]), narrow_numbers((37,), types[1])
    for a_zero, b_zero in ((rows, columns), (7, None), (None, -3), (None, None)):
        wanted = (a.astype(int) - (0 if a_zero is None else a_zero)) @ (
            b.astype(int) - (0 if b_zero is None else b_zero)
        )
        np.testing.assert_array_equal(
            sg.integer_matmul(a, b, a_zero, b_zero), wanted.astype("i4"), strict=True
        )
        np.testing.assert_array_equal(sg.jit(lambda x: sg.integer_matmul(x, b, a_zero, b_zero))(a), wanted)
        options = {"a_zero_point": a_zero, "b_zero_point": b_zero}
        np.testing.assert_array_equal(sg.grouped_matmul(a, [b, sg.pack(b)], **options), wanted)
        np.testing.assert_array_equal(
            sg.jit(lambda x: sg.grouped_matmul([x[0], x[1]], [b, b], **options))(a), wanted
        )


def test_requantising_rounds_ties_to_even_and_saturates():
    x = np.array([1, 3, 5, -1, -3, 10**6, -(10**6)], "i4")
    assert sg.requantize(x, 0.5).tolist() == [0, 2, 2, 0, -2, 127, -128]
    assert sg.requantize(x, 0.5, 1, "uint8").tolist() == [2, 2, 4, 0, 0, 255, 0]


@pytest.mark.parametrize(
    ("group", "scale_type", "zeros"),
    [(32, "bfloat16", True), (32, "f4", False), (5, "f4", True), (None, "f2", False)],
)
@pytest.mark.cpu_only
def test_int4_weights_with_a_partial_group_and_an_odd_width(group, scale_type, zeros):
    k, n = 4304, 37
    q, count = narrow_numbers((k, n), "int4"), -(-k // (group or k))
    scale, zero = (
        2.0 ** narrow_numbers((count, n), "f4"),
        narrow_numbers((count, n), "int4") if zeros else None,
    )
    weights = sg.pack_int4(q, scale.astype(scale_type), zero, group_size=group)
    groups = np.arange(k) // (group or k)
    values = (q.astype(float) - (zero[groups].astype(float) if zeros else 0)) * scale[groups]
    np.testing.assert_array_equal(np.asarray(pickle.loads(pickle.dumps(weights))), values)
    for m in (1, 7, 40):
        x = narrow_numbers((m, k), "bfloat16").clip(-1, 1).astype("bfloat16")
        wanted = expected(x, values, "f4")
        np.testing.assert_array_equal(sg.matmul(x, weights), wanted.astype("bfloat16"), strict=True)
        np.testing.assert_array_equal(sg.grouped_matmul([x], [weights], out_dtype="f4")[0], wanted)
    assert "unpacking int4" in str(sg.explain(sg.matmul, x, weights))
    for other in (x.astype(float), x.astype("c8")):
        np.testing.assert_array_equal(sg.matmul(other, weights), wanted)
        np.testing.assert_array_equal(sg.grouped_matmul([other], [weights])[0], wanted)
    np.testing.assert_array_equal(sg.matmul(x, weights, out_dtype="f4", target="llvm -libs=cblas"), wanted)


@pytest.mark.parametrize("symmetric", [True, False])
def test_quantising_is_within_half_a_step_and_takes_little_memory(symmetric):
    w = normals((2, 1000, 512), "f4") * np.logspace(-20, 20, 512, dtype="f4")
    w[:, :32] = 0
    packed = sg.quantize_int4(w, symmetric=symmetric)
    step = abs(packed.parts().scales.astype("f4"))[:, np.arange(1000) // 32]
    assert (abs(np.asarray(packed) - w) <= 0.5001 * step).all()
    assert (step <= abs(w).max(1, keepdims=True) / 6.9).all()
    assert packed.nbytes < 0.6 * w.size


@pytest.mark.cpu_only
def test_a_module_shares_packed_weights_and_calls_do_not_keep_them():
    weights, x = sg.quantize_int4(normals((2048, 2048), "f4")), normals((1, 2048), "f4")
    sg.matmul(x, weights)
    tracemalloc.start()
    module = sg.compile(traced(lambda a: a @ weights, x))
    np.testing.assert_array_equal(module(x), sg.matmul(x, weights))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < weights.nbytes
    gone, module, weights = weakref.ref(weights), None, None
    gc.collect()
    assert gone() is None


@pytest.mark.parametrize("dtype", ["float32", "complex128", "bfloat16", "int8", "int4", "int16", "bool"])
def test_packed_weights_hold_their_values_and_serve_any_first_operand(dtype):
    for shape in ((0, 3), (3, 0), (1, 1), (1, 5, 3), (3, 67, 35), (67, 35)):
        w = narrow_numbers(shape, dtype)
        packed, x = sg.pack(w), narrow_numbers((5, shape[-2]), "f4")
        np.testing.assert_array_equal(np.asarray(packed), w, strict=True)
        np.testing.assert_array_equal(
            sg.matmul(x, packed), x @ w.astype("c16" if "complex" in dtype else "f4")
        )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w: sg.quantize_int4(w * np.nan), "NaN"),
        (lambda w: sg.quantize_int4(w * 1e9, scale_dtype="f2"), "too large for scales of float16"),
        (lambda w: sg.quantize_int4(w, 0), "group_size"),
        (lambda w: sg.quantize_int4(w.astype(int)), "takes floats"),
        (lambda w: sg.pack(w[0]), "matrix"),
        (lambda w: sg.pack_int4(w.astype(int) * 8, 1.0), "from -8 to 7"),
        (lambda w: sg.pack_int4(w.astype(int), w, group_size=2), r"broadcast to \[2,4\]"),
        (lambda w: sg.dense(w, sg.pack(w)), "matmul"),
        (lambda w: sg.integer_matmul(w, w), "int8 and uint8"),
        (lambda w: sg.integer_matmul(*[w.astype("i1")] * 2, w[0].astype(int)), "a_zero_point"),
        (lambda w: sg.matmul(w, w, out_dtype="int8"), "losing data"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(sg.Error, match=message):
        call(np.ones((4, 4), "f4"))


@needs_mkl
def test_mkl_serves_the_narrow_types_that_it_has():
    for dtype, routine in (("bfloat16", "bf16bf16f32"), ("float16", "f16f16f32")):
        a = np.ones((2, 9, 9), dtype)
        assert routine in str(sg.compile(product_graph(a, a), "llvm -libs=mkl").explain())


@pytest.mark.parametrize(
    ("options", "dtypes", "instruction"),
    [
        ("-mcpu=haswell", "u1 i1", r"vpmaddwd\s.*ymm"),
        ("-mcpu=skylake-avx512", "i1 i1", r"vpmaddwd\s.*zmm"),
        ("-mcpu=alderlake", "i1 i1", r"vpdpbusd\s.*ymm"),
        ("-mcpu=cascadelake", "u1 i1", r"vpdpbusd\s.*zmm"),
        ("-mcpu=znver4", "bfloat16 bfloat16", r"vdpbf16ps\s.*zmm"),
        ("-mcpu=haswell", "f2 f2", r"vfmadd\d+ps\s.*ymm"),
        ("-mtriple=aarch64-linux-gnu -mcpu=neoverse-n1", "u1 i1", r"sdot\s+v\d+\.4s"),
        ("-mtriple=aarch64-linux-gnu -mcpu=neoverse-n1", "u1 u1", r"udot\s+v\d+\.4s"),
        ("-mtriple=aarch64-linux-gnu -mcpu=cortex-a72", "u1 i1", r"mla\w*\s+v\d+\.4s"),
    ],
)
def test_each_instruction_set_uses_its_dot_instruction_with_no_spills(options, dtypes, instruction):
    a, b = (np.ones((256, 256), dtype) for dtype in dtypes.split())
    graph = traced(lambda x, y: sg.matmul(x, y, out_dtype="i4" if x.dtype.itemsize == 1 else None), a, b)
    hottest = hottest_loop(sg.compile(graph, f"llvm {options}").source("asm"), instruction)
    assert len(re.findall(instruction, hottest)) >= 8
    assert not re.search(SPILL, hottest)


@pytest.mark.parametrize(
    "types",
    [
        *((a, b, "int32") for a in ("uint8", "int8") for b in ("uint8", "int8")),
        ("bfloat16", "bfloat16", "f4"),
    ],
    ids=" ".join,
)
def test_other_instruction_sets_with_their_instructions_spelled_out(types, shaped_for):
    a, b = narrow_numbers((9, 139), types[0]), narrow_numbers((139, 70), types[1])
    for name, weights, named in (
        (GENERATED[-1], np.asfortranarray(b), True),
        (GENERATED[-1], b, True),
        (PACKED, b // 2, False),
    ):
        weights = weights.astype(b.dtype)
        result = multiplied(name, a, weights, types[2], guarded((9, 70), types[2], True), named, shaped_for)
        np.testing.assert_array_equal(result, expected(a, weights, types[2]))


def test_weights_packed_here_serve_other_instruction_sets(shaped_for):
    weights = sg.pack_int4(narrow_numbers((70, 75), "int4"), 0.5, 3, group_size=8)
    xs = [narrow_numbers((m, 70), "f4") for m in (1, 30)]
    for x, grouped in zip(xs, sg.grouped_matmul(xs, [weights] * 2, target=shaped_for), strict=True):
        np.testing.assert_array_equal(sg.matmul(x, weights, target=shaped_for), expected(x, weights, "f4"))
        np.testing.assert_array_equal(grouped, expected(x, weights, "f4"))


def test_short_weights_do_not_vouch_for_the_other_operand():
    for m, n, k in ((64, 1, 4), (64, 32, 16)):
        x, w = np.full((m, k), 127, "i1"), np.full((k, n), 64, "i1")
        assert (sg.jit(lambda a: sg.matmul(a, w, out_dtype="i4").mT)(x) == 127 * 64 * k).all()


def test_long_sums_with_zero_points_do_not_wrap():
    a, b = np.full((1, 70000), 255, "u1"), np.full((70000, 1), 127, "i1")
    for dtype in ("int64", "float32", "int8"):
        options, wanted = (
            {"a_zero_point": 1, "b_zero_point": -128, "out_dtype": dtype},
            expected(a - 1, b + 128.0, dtype),
        )
        np.testing.assert_array_equal(sg.grouped_matmul([a], [b], **options)[0], wanted)
        np.testing.assert_array_equal(sg.jit(lambda x: sg.grouped_matmul([x], [b], **options))(a)[0], wanted)
